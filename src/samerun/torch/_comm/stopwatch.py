"""Timing waits for other ranks, without making the host wait for a GPU."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch


class Stopwatch:
    def __init__(self) -> None:
        self._host_s = 0.0
        self._events: list[tuple[torch.Event, torch.Event]] = []

    @contextlib.contextmanager
    def timing(self, device_type: str) -> Iterator[None]:
        """Wrap a wait. On a GPU it is the stream that waits, between two events."""
        if device_type == "cpu":
            start_s = time.perf_counter()
            yield
            self._host_s += time.perf_counter() - start_s
        else:
            event = torch.get_device_module(device_type).Event
            start, end = event(enable_timing=True), event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((start, end))

    def total_ms(self) -> float:
        """Return the time of the waits that have ended."""
        on_device = sum(start.elapsed_time(end) for start, end in self._events if end.query())
        return 1000 * self._host_s + on_device
