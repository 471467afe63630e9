"""The heartbeat, by which the launcher tells a hung rank from a slow one.

The heartbeat is a small file. It is rewritten when the rank changes its phase, when other ranks
keep it waiting, and up to four times a second while it trains. A process that `samerun launch` did
not start writes nothing. Only the main thread reports: the thread that writes a checkpoint also
waits for other ranks, but holds up no step.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

PATH_VARIABLE = "SAMERUN_PULSE_FILE"
ATTEMPT_VARIABLE = "SAMERUN_ATTEMPT"
"""On elastic nodes: the job's key, a space, and a number that grows with each attempt."""

Phase = Literal["outside", "starting", "training", "saving"]
"""Outside any loop over `Run.steps`, before its first step, in a step, or in a checkpoint.

Only a rank that is training can be taken for hung. The other phases may take any time.
"""

_BEAT_S = 0.25


class Heartbeat(NamedTuple):
    phase: Phase = "outside"
    waits_in: str | None = None
    """The call in which this rank is waiting for the other ranks, or None."""
    folder: str | None = None
    """The folder of the rank's latest `Run`."""
    changes: int = 0
    """Counts the writes, so that two beats or two waits in a row differ."""


_now = Heartbeat()
_next_beat_at = 0.0


def enter(phase: Phase, *, if_in: Phase | None = None) -> None:
    """Report a new phase. With `if_in`, do so only if that is the present one."""
    if if_in in (None, _now.phase):
        _report(_now._replace(phase=phase))


@contextlib.contextmanager
def during_loop() -> Iterator[None]:
    enter("starting")
    try:
        yield
    finally:
        enter("outside")


def beat() -> None:
    """Report that training makes progress."""
    if _now.phase == "training" and time.monotonic() > _next_beat_at:
        _report(_now._replace(changes=_now.changes + 1))


def wait_in(call: str | None) -> None:
    """Report that this rank waits for the others in `call`. None means the wait is over."""
    _report(_now._replace(waits_in=call))


def use_folder(folder: os.PathLike[str]) -> None:
    _report(_now._replace(folder=os.fspath(folder)))


def read(path: str) -> Heartbeat | None:
    """Return a rank's heartbeat, if any. A read during a write may give None, or a mix of two."""
    with contextlib.suppress(OSError, ValueError):
        return Heartbeat(*json.loads(Path(path).read_text()))
    return None


def _report(heartbeat: Heartbeat) -> None:
    global _now, _next_beat_at
    if heartbeat == _now or threading.current_thread() is not threading.main_thread():
        return
    _now = heartbeat._replace(changes=_now.changes + 1)
    _next_beat_at = time.monotonic() + _BEAT_S
    if not (path := os.environ.get(PATH_VARIABLE)):
        return
    try:
        # In place, since ext4 takes 0.5 ms of the step to rename over a file.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(json.dumps(_now).encode().ljust(os.fstat(file.fileno()).st_size))
    except OSError:
        with contextlib.suppress(OSError):  # A stale heartbeat could get a live rank killed.
            os.unlink(path)
