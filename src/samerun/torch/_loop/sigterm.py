"""Putting SIGTERM off until a step boundary, where the run can save.

A rank that waits for its next batch is at a boundary already, so there SIGTERM interrupts a long
wait. The signal may also have gone to another rank only, whose message a rank that is stuck in its
loader cannot receive. So a rank that gets SIGTERM leaves a stop file in the run's folder, and a
thread on each stuck rank looks for that file.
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
    """Like KeyboardInterrupt, it passes through code that catches errors."""


class DeferredSigterm:
    """A block in which SIGTERM is only noted. Python allows that on the main thread only."""

    def __init__(self, stop_file: Path) -> None:
        """`stop_file` has the same name on all ranks of this run, and on no other's."""
        self.received = False
        self._stop_file = stop_file
        self._users_handler: Callable[[int, FrameType | None], object] | int | None = None
        self._waiting_since: float | None = None
        self._is_over = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._users_handler = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
            threading.Thread(target=self._watch, name="samerun-sigterm", daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over = True
        if self.received:
            with contextlib.suppress(OSError):
                self._stop_file.unlink()
        if self._users_handler is None or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._users_handler)
        if self.received and kind in (None, GeneratorExit):
            signal.raise_signal(signal.SIGTERM)  # It came after the last boundary: pass it on.

    def unless_received(self, load: Callable[[], T]) -> T | None:
        """Return what `load` does, or None if SIGTERM comes before it or while it is stuck."""
        try:
            try:
                self._waiting_since = time.monotonic()
                return None if self.received else load()
            finally:
                self._waiting_since = None
        except _StopWaiting:
            return None

    def exit(self) -> NoReturn:
        """Let the user's own handler have the signal too, and leave."""
        if self.received and callable(self._users_handler):
            self._users_handler(signal.SIGTERM, None)
        raise SystemExit(128 + signal.SIGTERM)

    def _note(self, *_: object) -> None:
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
                # A listing, because NFS would remember that a look-up has failed.
                if self._is_stuck() and (self.received or file.name in os.listdir(file.parent)):
                    signal.pthread_kill(main, signal.SIGTERM)
                if self.received:
                    file.touch()
            time.sleep(_LOOK_EVERY_S)
