"""Deferring SIGTERM until a step boundary, where the run can save a checkpoint.

A rank that waits for its next batch is between steps already, so SIGTERM interrupts a long wait for
data. The signal may also reach only some ranks, and a rank that is stuck in its loader cannot
receive their message. So a rank that gets SIGTERM creates a stop file in the run's folder, and a
thread on each stuck rank polls for that file.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn, Self, TypeVar

T = TypeVar("T")

_LONG_WAIT_S, _LOOK_EVERY_S = 1.0, 0.5


class _StopWaiting(BaseException):
    """Interrupts a wait for data. As a BaseException, it passes through `except Exception`."""


class DeferredSigterm:
    """Inside this context, SIGTERM only sets `received`. It works on the main thread only."""

    def __init__(self, stop_file: Path) -> None:
        """`stop_file` must be the same on all ranks, and unique to this run."""
        self.received = False
        self._stop_file = stop_file
        self._users_handler: Callable[[int, FrameType | None], object] | int | None = None
        self._waiting_since: float | None = None
        self._is_over = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._users_handler = signal.signal(signal.SIGTERM, self._on_signal) or signal.SIG_DFL
            threading.Thread(target=self._watch, name="samerun-sigterm", daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over = True
        if self.received:
            with contextlib.suppress(OSError):
                self._stop_file.unlink()
        if self._users_handler is None or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._users_handler)
        if self.received and kind in (None, GeneratorExit):
            signal.raise_signal(signal.SIGTERM)  # It came after the last step, so deliver it now.

    def unless_received(self, load: Callable[[], T]) -> T | None:
        """Return `load()`, or None if SIGTERM arrives before the call or while it is stuck."""
        try:
            try:
                self._waiting_since = time.monotonic()
                return None if self.received else load()
            finally:
                self._waiting_since = None
        except _StopWaiting:
            return None

    def exit(self) -> NoReturn:
        """Call the user's SIGTERM handler, if this rank got the signal, and exit with 143."""
        if self.received and callable(self._users_handler):
            self._users_handler(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)

    def _on_signal(self, *_: object) -> None:
        self.received = True
        if self._is_stuck():
            self._waiting_since = time.monotonic()  # Leaves the loader time to end its workers.
            raise _StopWaiting

    def _is_stuck(self) -> bool:
        """Return whether the main thread has waited long for its next batch."""
        since = self._waiting_since
        return since is not None and time.monotonic() - since > _LONG_WAIT_S

    def _watch(self) -> None:
        """Signal the main thread while it is stuck and any rank has been told to stop."""
        main, file = threading.main_thread().ident, self._stop_file
        assert main is not None
        while not self._is_over:
            with contextlib.suppress(OSError):
                # List the folder, because NFS would cache a failed look-up of the file.
                if self._is_stuck() and (self.received or file.name in os.listdir(file.parent)):
                    signal.pthread_kill(main, signal.SIGTERM)
                if self.received:
                    file.touch()
            time.sleep(_LOOK_EVERY_S)
