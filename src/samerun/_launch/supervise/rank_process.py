"""One rank's process, seen from its parent: sends it signals, and finds out how it ended.

The rank leads a process group, which holds its loader workers and other children. It is killed,
with that group, if it hangs, misses a deadline, or stays alive long after its script has failed.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from samerun._launch import environment
from samerun._launch.policy import STOPPED, AttemptOutcome
from samerun._launch.supervise import rank
from samerun._launch.supervise.hangs import HangWatch

_LINGER_S = 30.0
_EXIT_LAG_S = 0.5
_OUTER_VARIABLES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")


class Exit(NamedTuple):
    time: float
    """By the wall clock, so that the exits of several hosts can be put in order."""
    rank: int
    code: int
    """If it is negative, the signal that killed the rank."""
    report: str
    """The script's traceback, or why the rank was taken for hung."""
    follows_peer: bool = False
    """Whether the script's error was caused by another rank's failure."""
    was_signalled: bool = False
    """Whether the rank died of a signal that the launcher sent to end the attempt."""

    @property
    def is_failure(self) -> bool:
        return self.code not in (0, STOPPED)

    def outcome(self) -> AttemptOutcome:
        if not self.is_failure:
            return AttemptOutcome("stopped" if self.code else "done")
        return AttemptOutcome(
            "failed",
            is_consequence=self.follows_peer or self.was_signalled,
            failed_at=self.time,
            failure=f"rank {self.rank} failed first ({self._cause()})",
            error=self.report,
            code=self.code,
        )

    def _cause(self) -> str:
        if self.code == -signal.SIGKILL and self.report:
            return "hung"
        if self.code >= 0:
            return f"exit code {self.code}"
        try:
            return f"killed by {signal.Signals(-self.code).name}"
        except ValueError:
            return f"killed by signal {-self.code}"


def rank_command(command: Sequence[str]) -> list[str]:
    """Return the command line that runs a script and its arguments as a rank of this process."""
    return [sys.executable, "-u", rank.__file__, str(os.getpid()), *command]


class RankProcess:
    """Watches a process that runs `rank_command` in a session of its own. Call `poll` often."""

    def __init__(self, number: int, process: subprocess.Popen[bytes], watch: HangWatch) -> None:
        self.number, self.process, self.watch = number, process, watch
        self.has_ended = False
        self.exit: Exit | None = None
        """How the script ended. It may be set while the process is still shutting down."""
        self.hang = ""
        """Why the rank was killed as hung, or "" if it was not."""
        self.sent: set[int] = set()
        """The signals sent to the rank to end the attempt."""
        self.is_aborted = False
        """Whether the rank is being ended because another rank has failed."""
        self._deadline = self._linger_deadline = math.inf
        self._polled_at = time.time()

    @property
    def overdue_s(self) -> float:
        """How long ago the rank should have exited. It is negative before the deadline."""
        return time.monotonic() - self._deadline

    def expect_exit(self, grace_s: float) -> None:
        """Have `poll` kill the rank unless it exits in this time."""
        self._deadline = min(self._deadline, time.monotonic() + grace_s)

    def send(self, number: signal.Signals, grace_s: float) -> None:
        """Signal the rank, once for each kind of signal, and expect it to exit."""
        self.expect_exit(grace_s)
        if self.has_ended or number in self.sent:
            return
        self.sent.add(number)
        if number == signal.SIGTERM:
            self.process.send_signal(number)  # The rank needs its loader workers to save.
        else:
            self._signal_group(number)

    def poll(self, *, others_wait: bool) -> Exit | None:
        """Return the exit, once the process has ended. `others_wait` is as in `HangWatch`."""
        if self.has_ended:
            return self.exit
        last_seen, self._polled_at = self._polled_at, time.time()
        code = self.process.poll()
        self.watch.look(is_running=code is None)
        self.exit = self.exit or self._recorded_exit()
        if code is None:
            self.hang = self.hang or self.watch.evidence(others_wait=others_wait)
            if self.hang or time.monotonic() > self._linger_deadline:
                self._signal_group(signal.SIGKILL)
            if self.overdue_s > 0:
                self.send(signal.SIGKILL, 0)
            return None
        if code:
            self._signal_group(signal.SIGKILL)  # Its children would hold on to memory.
        self.exit = self.exit or self._unrecorded_exit(code, last_seen)
        self.has_ended = True
        return self.exit

    def _recorded_exit(self) -> Exit | None:
        try:
            with open(f"{self.watch.folder}/{rank.RECORD_FILE}") as file:
                when, code, report, follows_peer = json.load(file)
        except (OSError, ValueError):
            return None
        if code != STOPPED:  # A thread or an exit handler may keep the process alive.
            self._linger_deadline = when + _LINGER_S
        age_s = time.monotonic() - when
        return Exit(time.time() - age_s, self.number, code, report, follows_peer)

    def _unrecorded_exit(self, code: int, last_seen: float) -> Exit:
        # Peers notice a sudden death before the kernel reports it. So the exit is backdated,
        # unless an earlier failure may have caused it.
        is_killed_by_others = code == -signal.SIGKILL and signal.SIGKILL not in self.sent
        is_sudden = is_killed_by_others or not self.is_aborted
        when = last_seen - _EXIT_LAG_S if is_sudden else self._polled_at
        if self.hang:
            report = f"Rank {self.number} was hung: {self.hang} (--hang-timeout-s)."
            return Exit(when, self.number, code, report)
        return Exit(when, self.number, code, "", was_signalled=-code in self.sent)

    def _signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


class RankVariables(NamedTuple):
    """A rank's torchrun-style environment variables, by their names in lower case."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    master_addr: str
    master_port: int
    torchelastic_restart_count: int


class ClusterRank(RankProcess):
    """Starts one rank under a Slurm task or a Ray worker. It dies with the calling thread.

    As a child process, the script has a main thread and a `__main__` of its own, and its parent
    can report how it ended.
    """

    def __init__(
        self,
        command: Sequence[str],
        own: RankVariables,
        inherited: Mapping[str, str],
        scratch_folder: str,
        *,
        hang_timeout_s: float,
        cwd: str | None = None,
        output: int | None = None,
    ) -> None:
        variables = {k: v for k, v in inherited.items() if not k.startswith(_OUTER_VARIABLES)}
        variables |= environment.thread_count(inherited)
        variables["TORCHELASTIC_ERROR_FILE"] = os.path.join(scratch_folder, "error.json")
        variables |= {name.upper(): str(value) for name, value in own._asdict().items()}
        process = subprocess.Popen(
            rank_command(command),
            env=variables,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        watch = HangWatch(process.pid, scratch_folder, hang_timeout_s, set())
        super().__init__(own.rank, process, watch)

    def _unrecorded_exit(self, code: int, last_seen: float) -> Exit:
        # Before `Run` has its handler, SIGTERM simply ends the rank. Nothing is lost by that.
        if code == -signal.SIGTERM and signal.SIGTERM in self.sent:
            code = STOPPED
        # A rank that is killed here has missed its deadline to save, which is its own failure.
        return super()._unrecorded_exit(code, last_seen)._replace(was_signalled=False)
