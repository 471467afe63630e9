"""Putting SIGTERM off until a step boundary, where the run can save."""

from __future__ import annotations

import signal
import threading
from typing import Any, NoReturn, Self

from samerun import _pulse

EXIT_CODE = 128 + signal.SIGTERM


class Sigterm:
    """Notes SIGTERM instead of dying of it. Python allows that on the main thread only.

    It spans a loop over `steps`, which is also when the launcher may take a rank for hung.
    """

    def __init__(self) -> None:
        self.received = False
        self._previous: Any = None

    def __enter__(self) -> Self:
        _pulse.enter("starting")
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _pulse.enter("outside")
        if self._previous is None or threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) == self._note:
            signal.signal(signal.SIGTERM, self._previous)
        if self.received and kind in (None, GeneratorExit):
            signal.raise_signal(signal.SIGTERM)  # It came after the last boundary: pass it on.

    def exit(self) -> NoReturn:
        """Let the user's own handler have the signal too, and leave."""
        if self.received and callable(self._previous):
            self._previous(signal.SIGTERM, None)
        raise SystemExit(EXIT_CODE)

    def _note(self, *_: object) -> None:
        self.received = True
