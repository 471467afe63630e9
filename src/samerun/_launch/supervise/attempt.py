"""One attempt at a job: decides, from how its ranks exit, what it came to and who failed first."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

STOPPED = 128 + signal.SIGTERM
"""The exit code of a rank that was asked to stop, and did."""

_FAILURE_GRACE_S = 5.0
_INTERRUPT_GRACE_S = 2.0
_KILL_GRACE_S = 30.0
LINGER_S = 30.0
EXIT_LAG_S = 0.5


class Exit(NamedTuple):
    """How a rank ended. A negative `code` is the signal that killed it."""

    time: float
    rank: int
    code: int
    report: str

    def describe(self) -> str:
        if self.code == -signal.SIGKILL and self.report:
            return "hung"
        if self.code >= 0:
            return f"exit code {self.code}"
        try:
            return f"killed by {signal.Signals(-self.code).name}"
        except ValueError:
            return f"killed by signal {-self.code}"


def say(message: str) -> None:
    """Tell the user. A terminal that has gone away must not get in the way of a save."""
    with contextlib.suppress(OSError):
        sys.stderr.write(f"samerun launch: {message}\n")
        sys.stderr.flush()


class Attempt:
    """Watches running ranks. Once one fails or stops, the rest get a deadline to follow it."""

    def __init__(
        self,
        processes: Mapping[int, subprocess.Popen[bytes]],
        records: Mapping[int, str],
        stop_timeout_s: float,
    ) -> None:
        self.stopping = False
        """Whether the job was asked to stop, by a signal here or by a rank's exit code."""
        self._running = dict(processes)
        self._pids = {rank: process.pid for rank, process in processes.items()}
        self._records = records
        self._stop_timeout_s = stop_timeout_s
        self._exits: list[Exit] = []
        self._hung: dict[int, str] = {}
        self._followers: set[int] = set()
        self._failing = False
        self._signalled: dict[int, set[int]] = {}  # For each signal, the ranks that were sent it.
        self._deadline = float("inf")
        self._polled_at = time.monotonic()

    def poll(self, request: signal.Signals | None) -> bool:
        """Act on new exits and on the launcher's signal, if any. Return whether all have ended."""
        self._reap()
        if request == signal.SIGINT:
            self.stopping = True
            self._send(signal.SIGINT, _INTERRUPT_GRACE_S)
        elif request is not None:
            if signal.SIGTERM not in self._signalled:
                say(f"got {request.name}. Ranks have {self._stop_timeout_s} s to save and exit.")
            self.stop()
        elif not self._failing and any(end.code == STOPPED for end in self._exits):
            # The others are on their way out too, and a signal now could cut that short.
            self.stopping = True
            self._deadline = min(self._deadline, time.monotonic() + self._stop_timeout_s)
        elif self._failing or self.first_failure():
            self.abort(at_once=False)

        overdue_s = time.monotonic() - self._deadline
        if overdue_s > 0 and self._running and signal.SIGKILL not in self._signalled:
            if request != signal.SIGINT and not self._failing:
                late = ", ".join(f"rank {rank}" for rank in self._running)
                say(f"killing {late}: not stopped in {self._stop_timeout_s} s (--stop-timeout-s).")
            self._send(signal.SIGKILL, 0)
        # A process stuck in the kernel survives SIGKILL, and must not hold the launcher for ever.
        return not self._running or overdue_s > _KILL_GRACE_S

    def stop(self) -> None:
        """Ask the ranks to save and exit."""
        self.stopping = True
        self._send(signal.SIGTERM, self._stop_timeout_s)

    def abort(self, *, at_once: bool) -> None:
        """End the ranks because of a failure, here or on another node."""
        self._failing = True
        self._deadline = min(self._deadline, time.monotonic() + _FAILURE_GRACE_S)
        self._send(signal.SIGKILL if at_once else signal.SIGTERM, _FAILURE_GRACE_S)

    def kill_hung(self, rank: int, evidence: str) -> None:
        if rank not in self._hung:
            self._hung[rank] = f"Rank {rank} was hung: {evidence} (--hang-timeout-s)."
            say(f"rank {rank} is hung: {evidence} (--hang-timeout-s). Killing it.")
            self._signal_group(rank, signal.SIGKILL)

    def running(self) -> dict[int, int]:
        """Return the ranks that have not ended, with their process ids."""
        return {rank: self._pids[rank] for rank in self._running}

    def has_succeeded(self) -> bool:
        return not self._running and not any(end.code for end in self._exits)

    def first_failure(self) -> Exit | None:
        """Return the exit that set off the others, unless the job ended well or on request."""
        failures = [end for end in self._exits if end.code not in (0, STOPPED)]
        if not failures or (self.stopping and self._was_signalled(min(failures))):
            return None
        return min(failures, key=lambda e: (self._was_signalled(e), e.rank in self._followers, e))

    def is_consequence(self, end: Exit) -> bool:
        """Return whether the rank ended only because of the launcher or of another rank."""
        return self._was_signalled(end) or end.rank in self._followers

    def _was_signalled(self, end: Exit) -> bool:
        return end.rank in self._signalled.get(-end.code, ()) and end.rank not in self._hung

    def _reap(self) -> None:
        last_seen, self._polled_at = self._polled_at, time.monotonic()
        for rank, process in list(self._running.items()):
            code = process.poll()
            recorded = self._recorded_exit(rank)
            if code is None:
                if recorded:
                    self._kill_if_stuck(recorded)
                continue
            del self._running[rank]
            if code:
                self._signal_group(rank, signal.SIGKILL)  # Its children would hold on to memory.
            # A sudden death leaves no record, and peers notice it before the kernel reports it.
            # So it is dated early, unless it may have followed from an earlier failure.
            from_outside = code == -signal.SIGKILL and signal.SIGKILL not in self._signalled
            when = last_seen - EXIT_LAG_S if from_outside or not self._failing else self._polled_at
            self._exits.append(recorded or Exit(when, rank, code, self._hung.get(rank, "")))

    def _recorded_exit(self, rank: int) -> Exit | None:
        try:
            with open(self._records[rank]) as file:
                record = json.load(file)
        except (OSError, ValueError):
            return None
        if record.pop("follows", False):
            self._followers.add(rank)
        return Exit(rank=rank, **record)

    def _kill_if_stuck(self, end: Exit) -> None:
        """End a rank whose script has failed, yet which a thread or an exit handler keeps alive."""
        if end.code != STOPPED and self._polled_at - end.time > LINGER_S:
            self._signal_group(end.rank, signal.SIGKILL)

    def _send(self, number: signal.Signals, grace_s: float) -> None:
        """Signal the running ranks, once for each kind of signal."""
        if number in self._signalled:
            return
        self._signalled[number] = set(self._running)
        self._deadline = min(self._deadline, time.monotonic() + grace_s)
        for rank, process in self._running.items():
            if number == signal.SIGTERM:
                process.send_signal(number)  # Not its loader workers: it needs them to finish.
            else:
                self._signal_group(rank, number)

    def _signal_group(self, rank: int, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pids[rank], number)
