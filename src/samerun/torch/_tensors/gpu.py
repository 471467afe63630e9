"""Reading values from a GPU without leaving it idle. On other devices, they are read at once.

The host runs ahead of a GPU until it reads a value, which waits for all that is queued. These reads
wait only for the work that they need.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch


def fetch_later(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start copying a tensor to the host. Return a function that waits for the copy alone."""
    copy, copied = tensor.to("cpu", non_blocking=tensor.is_cuda), mark(tensor.device)

    def fetch() -> torch.Tensor:
        if copied is not None:
            copied.synchronize()
        return copy

    return fetch


def mark(device: torch.device) -> torch.cuda.Event | None:
    """Mark the end of the work that has been queued on a GPU so far."""
    if device.type != "cuda":
        return None
    return torch.cuda.current_stream(device).record_event()  # type: ignore[no-any-return]


@contextlib.contextmanager
def reading_up_to(event: torch.cuda.Event | None, device: torch.device) -> Iterator[None]:
    """Within this, reading a tensor waits for the work up to a `mark`, and for none after it."""
    if event is None:
        yield
        return
    _side_stream(device).wait_event(event)
    with torch.cuda.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
