"""The progress bar of a loop over the steps, on the terminal.

While the bar is open, `sys.stdout` and `sys.stderr` erase it before they write. Other writers, such
as other ranks, cannot. So the bar fills its line, and their text starts on the next one.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

from samerun._order.schedule import ENDLESS

_REFRESH_S = 0.1
_ERASE = "\r\x1b[K"


class ProgressBar:
    """Counts from `start` to `stop`. Create it only if stderr is a terminal, and close it."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._total = start, None if stop == ENDLESS else stop
        self._step, self._loss = start, ""
        self._terminal, self._began, self._due = sys.stderr, time.monotonic(), 0.0
        self._is_open, self._is_shown, self._is_in_line = True, False, False
        self._streams = {
            name: _ErasingStream(stream, self)
            for name in ("stdout", "stderr")
            if (stream := getattr(sys, name)) is not None and stream.isatty()
        }
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
        self._draw()

    def update(self, step: int, loss: float | None) -> None:
        self._step = step
        if loss is not None:
            self._loss = f"loss {loss:.4g}"
        if time.monotonic() >= self._due or not self._is_shown:
            self._draw()

    def make_way_for(self, text: str) -> None:
        """Erase the bar, and keep it away until the line that `text` is part of has ended."""
        if self._is_open and self._is_shown:
            self._is_shown = False
            self._write(_ERASE)
        if text.strip("\r"):
            is_blanked = text.startswith("\r") and text.isspace()  # as by another bar that closes
            self._is_in_line = not (text.endswith("\n") or is_blanked)

    def close(self) -> None:
        """Leave the bar's last state on a line of its own."""
        self._draw(end="\n")
        self._is_open = False
        for name, stream in self._streams.items():
            if getattr(sys, name) is stream:  # The script may have put another in its place.
                setattr(sys, name, stream.wrapped)

    def _draw(self, end: str = "") -> None:
        if self._is_in_line:
            return
        now, width = time.monotonic(), 80
        with contextlib.suppress(OSError, ValueError):
            width = os.get_terminal_size(self._terminal.fileno()).columns or width
        text = tqdm.format_meter(
            self._step,
            self._total,
            now - self._began,
            ncols=width,
            ascii="utf" not in self._terminal.encoding.lower(),
            unit="step",
            postfix=self._loss,
            initial=self._start,
        )
        self._write(f"\r{text:{width}}{end}")
        self._is_shown, self._due = True, now + _REFRESH_S

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed terminal must not stop the run.
            self._terminal.write(text)
            self._terminal.flush()


class _ErasingStream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, wrapped: TextIO, bar: ProgressBar) -> None:
        self.wrapped, self._bar = wrapped, bar

    def write(self, text: str) -> int:
        self._bar.make_way_for(text)
        return self.wrapped.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)
