"""Finds the ranks of this node that are hung, from their pulses and their processes' states.

A rank is hung if it is stopped, or if it is in the midst of a step while another rank has waited
for the whole timeout. If nobody waits for it, that is weaker evidence, and it gets ten timeouts.
Whatever a rank does outside the loop, before its first step or in a checkpoint may take any time.

A rank cannot report a wait inside FSDP or in a collective of the user's. So one that has gone quiet
is asked for its stack, twenty times in a timeout.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from samerun import _heartbeat
from samerun._launch.supervise.rank import STACK_SIGNAL, stack_path

_STOPPED_LIMIT_S = 60.0  # A stopped process is not slow, so it needs no long timeout.
_LONGEST_GLANCE_S = 1.0
_UNAWAITED_TIMEOUTS = 10
_STACKS_PER_TIMEOUT = 20  # The first two delay the verdict, which must come before gloo gives up.


class _Sighting(NamedTuple):
    pulse: _heartbeat.Pulse | None
    is_stopped: bool
    is_in_collective: bool
    since_s: float

    @property
    def is_in_a_step(self) -> bool:
        return bool(self.pulse and self.pulse.phase == "training" and not self.pulse.waits_in)

    @property
    def is_waiting(self) -> bool:
        return self.is_in_collective or bool(self.pulse and self.pulse.waits_in)


class Watch:
    """Follows a job's ranks through all its attempts."""

    def __init__(self, timeout_s: float) -> None:
        self.folders: set[str] = set()
        """The folders of the runs that the ranks have made."""
        self._timeout_s = timeout_s or float("inf")
        self._stopped_limit_s = min(timeout_s, _STOPPED_LIMIT_S) or float("inf")
        self._paths: Mapping[int, str] = {}
        self._seen: dict[int, _Sighting] = {}
        self._stacks: dict[int, tuple[float, list[str]]] = {}  # With when each was asked for.
        self._has_pulsed = False
        self._clock_s, self._looked_at = 0.0, time.monotonic()

    def follow(self, paths: Mapping[int, str]) -> None:
        """Begin an attempt, whose ranks write their pulses to these files."""
        self._paths, self._seen, self._stacks = paths, {}, {}

    def look(self, running: Mapping[int, int]) -> None:
        """Note the state of these ranks, given with their process ids."""
        # Time in which the launcher itself was suspended, with the whole job, does not count.
        before, self._looked_at = self._looked_at, time.monotonic()
        self._clock_s += min(self._looked_at - before, _LONGEST_GLANCE_S)
        earlier, self._seen = self._seen, {}
        for rank, path in self._paths.items():
            if pulse := _heartbeat.read(path):
                self._has_pulsed = True
                self.folders |= {pulse.folder} if pulse.folder else set()
            if rank in running:
                pid, last = running[rank], earlier.get(rank)
                now = _Sighting(pulse, _is_stopped(pid), False, self._clock_s)
                if last and last.pulse == pulse and last.is_in_a_step:
                    stack = self._stack(rank, pid, last.since_s)
                    now = now._replace(is_in_collective=_is_in_collective(stack))
                else:
                    self._stacks.pop(rank, None)
                self._seen[rank] = last if last and last[:3] == now[:3] else now

    def is_kept_waiting(self) -> bool:
        """Return whether a rank here has waited for the others for the whole timeout."""
        return any(
            seen.is_waiting and self._clock_s - seen.since_s > self._timeout_s
            for seen in self._seen.values()
        )

    def hung(self, *, others_wait: bool = False) -> dict[int, str]:
        """Return the hung ranks and the evidence. `others_wait` is the news from other nodes."""
        others_wait = others_wait or self.is_kept_waiting()
        limit_s = self._timeout_s * (1 if others_wait else _UNAWAITED_TIMEOUTS)
        found = {}
        for rank, seen in self._seen.items():
            for_s, is_watched = self._clock_s - seen.since_s, self._has_pulsed or others_wait
            if seen.is_stopped and is_watched and for_s > self._stopped_limit_s:
                found[rank] = f"its process has been stopped for {self._stopped_limit_s:.0f} s"
            elif seen.is_in_a_step and not seen.is_waiting and for_s > limit_s:
                what = "kept the other ranks waiting" if others_wait else "been in one step"
                _, stack = self._stacks.get(rank, (0, []))
                place = f", at {stack[0]}" if stack else ""
                found[rank] = f"it has {what} for {limit_s:.0f} s{place}"
        return found

    def _stack(self, rank: int, pid: int, quiet_since_s: float) -> list[str]:
        """Return where a quiet rank last said it was, innermost first. Now and then, ask again."""
        asked_at_s, stack = self._stacks.get(rank, (quiet_since_s, []))
        if self._clock_s - asked_at_s > self._timeout_s / _STACKS_PER_TIMEOUT:
            with contextlib.suppress(OSError), open(stack_path(self._paths[rank]), "r+") as file:
                # The first answer after a beat may be one from before it.
                stack = re.findall("File (.*)", file.read()) if rank in self._stacks else []
                file.truncate(0)
                os.kill(pid, STACK_SIGNAL)
            self._stacks[rank] = self._clock_s, stack
        return stack


def _is_in_collective(stack: list[str]) -> bool:
    """Return whether torch.distributed is at work. FSDP is also on the stack of the user's code."""
    in_torch = itertools.takewhile(lambda frame: "/torch/" in frame, stack)
    return any("/torch/distributed/" in frame for frame in in_torch)


def _is_stopped(pid: int) -> bool:
    if not hasattr(os, "waitid"):
        return False
    try:
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
