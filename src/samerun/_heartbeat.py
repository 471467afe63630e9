"""What a rank tells its launcher, so that the launcher can tell a hang from slow work.

The pulse is a small file that is rewritten when the rank enters or leaves its loop or a checkpoint,
when it has been kept waiting, and up to four times a second while it trains. A process that
`samerun launch` did not start writes nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Literal, NamedTuple

PATH_VARIABLE = "SAMERUN_PULSE_FILE"
ATTEMPT_VARIABLE = "SAMERUN_ATTEMPT"
"""On elastic nodes: the job's key, a space, and a number that grows with each attempt."""

Phase = Literal["outside", "starting", "training", "saving"]

_BEAT_S = 0.25


class Pulse(NamedTuple):
    phase: Phase = "outside"
    waits_in: str | None = None
    """The call in which the other ranks keep this one waiting."""
    folder: str | None = None
    changes: int = 0
    """Tells one wait, or one beat, from the next."""


_now = Pulse()
_next_beat_at = 0.0


def phase() -> Phase:
    return _now.phase


def enter(phase: Phase) -> None:
    _tell(phase=phase)


def beat() -> None:
    """Say that the loop is getting on."""
    global _next_beat_at
    if _now.phase == "training" and _on_main_thread() and time.monotonic() > _next_beat_at:
        _next_beat_at = time.monotonic() + _BEAT_S
        _tell(changes=_now.changes + 1)


def wait_in(call: str | None) -> None:
    _tell(waits_in=call)


def use_folder(folder: os.PathLike[str]) -> None:
    _tell(folder=os.fspath(folder))


def read(path: str) -> Pulse | None:
    """Return a rank's pulse, or None if it has not written one."""
    try:
        with open(path) as file:
            return Pulse(*json.load(file))
    except (OSError, ValueError):
        return None


def _on_main_thread() -> bool:
    # The thread that writes a checkpoint waits for other ranks too, and holds up no step.
    return threading.current_thread() is threading.main_thread()


def _tell(**news: Any) -> None:
    global _now
    if not _on_main_thread() or _now._replace(**news) == _now:
        return
    _now = _now._replace(**news)._replace(changes=_now.changes + 1)
    if not (path := os.environ.get(PATH_VARIABLE)):
        return
    try:
        with open(f"{path}.draft", "w") as file:
            json.dump(_now, file)
        os.replace(f"{path}.draft", path)
    except OSError:
        with contextlib.suppress(OSError):  # An old pulse could get a live rank killed.
            os.unlink(path)
