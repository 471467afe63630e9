"""Finds the ranks of this node that are hung, from their pulses and their processes' states.

A rank is hung if it is stopped, or if it is in the midst of a step while another rank has waited
for the whole timeout. So work that all ranks do at once may take any time, and so may whatever a
rank does outside the loop, before its first step or in a checkpoint.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from samerun import _pulse

_STOPPED_LIMIT_S = 60.0  # A stopped process is not slow, so it needs no long timeout.
_LONGEST_GLANCE_S = 1.0


class _Sighting(NamedTuple):
    pulse: _pulse.Pulse | None
    is_stopped: bool
    since_s: float


class Watch:
    """Follows a job's ranks through all its attempts."""

    def __init__(self, timeout_s: float) -> None:
        self.folders: set[str] = set()
        """The folders of the runs that the ranks have made."""
        self._timeout_s = timeout_s or float("inf")
        self._stopped_limit_s = min(timeout_s, _STOPPED_LIMIT_S) or float("inf")
        self._paths: Mapping[int, str] = {}
        self._seen: dict[int, _Sighting] = {}
        self._has_pulsed = False
        self._clock_s, self._looked_at = 0.0, time.monotonic()

    def follow(self, paths: Mapping[int, str]) -> None:
        """Begin an attempt, whose ranks write their pulses to these files."""
        self._paths, self._seen = paths, {}

    def look(self, running: Mapping[int, int]) -> None:
        """Note the state of these ranks, given with their process ids."""
        # Time in which the launcher itself was suspended, with the whole job, does not count.
        before, self._looked_at = self._looked_at, time.monotonic()
        self._clock_s += min(self._looked_at - before, _LONGEST_GLANCE_S)
        earlier, self._seen = self._seen, {}
        for rank, path in self._paths.items():
            if pulse := _pulse.read(path):
                self._has_pulsed = True
                self.folders |= {pulse.folder} if pulse.folder else set()
            if rank in running:
                now, last = (
                    _Sighting(pulse, _is_stopped(running[rank]), self._clock_s),
                    earlier.get(rank),
                )
                self._seen[rank] = last if last and last[:2] == now[:2] else now

    def is_kept_waiting(self) -> bool:
        """Return whether a rank here has waited for the others for the whole timeout."""
        return any(
            seen.pulse and seen.pulse.waits_in and self._clock_s - seen.since_s > self._timeout_s
            for seen in self._seen.values()
        )

    def hung(self, *, others_wait: bool = False) -> dict[int, str]:
        """Return the hung ranks and the evidence. `others_wait` is the news from other nodes."""
        others_wait = others_wait or self.is_kept_waiting()
        found = {}
        for rank, (pulse, is_stopped, since_s) in self._seen.items():
            for_s = self._clock_s - since_s
            in_a_step = pulse and pulse.phase == "training" and not pulse.waits_in
            if is_stopped and (self._has_pulsed or others_wait) and for_s > self._stopped_limit_s:
                found[rank] = f"its process has been stopped for {self._stopped_limit_s:.0f} s"
            elif in_a_step and others_wait and for_s > self._timeout_s:
                found[rank] = f"it has kept the other ranks waiting for {self._timeout_s:.0f} s"
        return found


def _is_stopped(pid: int) -> bool:
    if not hasattr(os, "waitid"):
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
