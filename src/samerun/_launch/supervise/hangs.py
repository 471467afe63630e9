"""Tells whether a rank is hung, from its heartbeat and the state of its process.

A rank is hung if its process is stopped, or if it is in the midst of a step while another rank has
waited for the whole timeout. A rank that nobody waits for gets ten timeouts, since the evidence is
weaker. Work outside the loop, before the first step or in a checkpoint may take any time.

A rank cannot report that it waits inside FSDP or in a user's collective. So a rank whose heartbeat
has not changed is asked for its stack, twenty times per timeout.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
import time
from typing import NamedTuple

from samerun import _heartbeat
from samerun._launch.supervise.rank import HEARTBEAT_FILE, STACK_FILE, STACK_SIGNAL

_STOPPED_LIMIT_S = 60.0  # A stopped process is not slow, so it needs no long timeout.
_LONGEST_TICK_S = 1.0
_UNAWAITED_TIMEOUTS = 10
_STACKS_PER_TIMEOUT = 20  # Two requests delay the kill, which must precede gloo's own timeout.


class _RankState(NamedTuple):
    heartbeat: _heartbeat.Heartbeat = _heartbeat.Heartbeat()
    is_stopped: bool = False
    is_in_collective: bool = False

    @property
    def is_in_a_step(self) -> bool:
        return self.heartbeat.phase == "training" and not self.heartbeat.waits_in

    @property
    def is_waiting(self) -> bool:
        return self.is_in_collective or bool(self.heartbeat.waits_in)


class HangWatch:
    """Watches a child process, whose files are in `folder`. A timeout of 0 turns detection off.

    `runs` collects each heartbeat's run folder, and is shared by all of a job's watches on a host.
    It stays empty for a script that does not use `samerun.torch`, whose ranks are not watched.
    """

    def __init__(self, pid: int, folder: str, timeout_s: float, runs: set[str | None]) -> None:
        self._pid, self.folder, self._runs = pid, folder, runs
        self._timeout_s = timeout_s or math.inf
        self._stopped_limit_s = min(timeout_s, _STOPPED_LIMIT_S) or math.inf
        self._state = _RankState()
        self._unchanged_s = 0.0  # How long the rank has been in that state.
        self._looked_at = time.monotonic()
        self._stack: list[str] = []  # The rank's last stack dump, innermost frame first.
        self._has_asked_for_stack = False
        self._stack_age_s = 0.0

    def look(self, *, is_running: bool) -> None:
        # Time in which the launcher itself was suspended, with the whole job, does not count.
        before, self._looked_at = self._looked_at, time.monotonic()
        tick_s = min(self._looked_at - before, _LONGEST_TICK_S)
        if heartbeat := _heartbeat.read(f"{self.folder}/{HEARTBEAT_FILE}"):
            self._runs.add(heartbeat.folder)
        if is_running and heartbeat == self._state.heartbeat and self._state.is_in_a_step:
            self._refresh_stack(tick_s)
        else:
            self._stack, self._has_asked_for_stack, self._stack_age_s = [], False, 0.0
        state = _RankState()
        if is_running:
            heartbeat = heartbeat or _heartbeat.Heartbeat()
            state = _RankState(heartbeat, _is_stopped(self._pid), _is_in_collective(self._stack))
        self._unchanged_s = self._unchanged_s + tick_s if state == self._state else 0.0
        self._state = state

    def is_kept_waiting(self) -> bool:
        """Return whether the rank has waited for its peers for the whole timeout."""
        return self._state.is_waiting and self._unchanged_s > self._timeout_s

    def evidence(self, *, others_wait: bool) -> str:
        """Say why the rank is hung, if it is. `others_wait`: whether any rank is kept waiting."""
        state, is_watched = self._state, self._runs or others_wait
        if state.is_stopped and is_watched and self._unchanged_s > self._stopped_limit_s:
            return f"its process has been stopped for {self._stopped_limit_s:.0f} s"
        limit_s = self._timeout_s * (1 if others_wait else _UNAWAITED_TIMEOUTS)
        if state.is_in_a_step and not state.is_waiting and self._unchanged_s > limit_s:
            what = "kept the other ranks waiting" if others_wait else "been in one step"
            where = f", at {self._stack[0]}" if self._stack else ""
            return f"it has {what} for {limit_s:.0f} s{where}"
        return ""

    def _refresh_stack(self, tick_s: float) -> None:
        """Periodically read the rank's last stack dump, and request the next."""
        self._stack_age_s += tick_s
        if self._stack_age_s <= self._timeout_s / _STACKS_PER_TIMEOUT:
            return
        with contextlib.suppress(OSError), open(f"{self.folder}/{STACK_FILE}", "r+") as file:
            if self._has_asked_for_stack:  # Otherwise the file is older than the heartbeat.
                self._stack = re.findall("File (.*)", file.read())
            file.truncate(0)
            os.kill(self._pid, STACK_SIGNAL)
        self._has_asked_for_stack, self._stack_age_s = True, 0.0


def _is_in_collective(stack: list[str]) -> bool:
    """Return whether the innermost frames are torch's, with torch.distributed among them.

    Frames further out do not count, because FSDP is also on the stack of the user's own code.
    """
    in_torch = itertools.takewhile(lambda frame: "/torch/" in frame, stack)
    return any("/torch/distributed/" in frame for frame in in_torch)


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(AttributeError, ChildProcessError):  # macOS may have no waitid.
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
