"""One rank as the child of a process that a cluster started, and who failed first across hosts.

Slurm and Ray each start one process per rank. That process keeps the script as its child, so the
script has a main thread and a `__main__` of its own, and someone is left to say how it ended.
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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from samerun._launch.supervise import rank
from samerun._launch.supervise.attempt import EXIT_LAG_S, LINGER_S, STOPPED, Exit
from samerun._launch.supervise.hangs import Watch

_OUTER_VARIABLES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")


class Place(NamedTuple):
    """Where a rank stands in its attempt. Each field is the variable of that name."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    master_addr: str
    master_port: int
    torchelastic_restart_count: int


class Keeper:
    """Starts a rank, which dies with the thread that made the keeper."""

    def __init__(
        self,
        command: Sequence[str],
        place: Place,
        variables: Mapping[str, str],
        scratch_folder: str,
        *,
        hang_timeout_s: float,
        folder: str | None = None,
        output: int | None = None,
    ) -> None:
        self.exit: Exit | None = None
        """How the script ended, dated by the wall clock. Set even while its process lingers."""
        self._rank = place.rank
        self._is_stopping = False
        self._deadline = float("inf")
        error_file = os.path.join(scratch_folder, "error.json")
        self._record = rank.record_path(error_file)
        self._why_killed = ""
        self._watch = Watch(hang_timeout_s)
        self._watch.follow({place.rank: rank.pulse_path(error_file)})
        self.process = subprocess.Popen(
            [sys.executable, "-u", rank.__file__, str(os.getpid()), *command],
            env=_environment(variables, place) | {"TORCHELASTIC_ERROR_FILE": error_file},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def stop(self, timeout_s: float) -> None:
        """Ask the rank, once, to save and exit."""
        if not self._is_stopping:
            self._is_stopping = True
            self._deadline = min(self._deadline, time.monotonic() + timeout_s)
            self.process.send_signal(signal.SIGTERM)

    def is_kept_waiting(self) -> bool:
        """Return whether the rank has waited for the others for the whole hang timeout."""
        return self._watch.is_kept_waiting()

    def poll(self, *, others_wait: bool) -> bool:
        """Return whether the rank has ended. `others_wait` is whether any is kept waiting."""
        code = self.process.poll()
        self._watch.look({self._rank: self.process.pid} if code is None else {})
        if evidence := self._watch.hung(others_wait=others_wait).get(self._rank):
            self._why_killed = f"Rank {self._rank} was hung: {evidence} (--hang-timeout-s)."
            self._kill_group()
        self.exit = self.exit or self._recorded_exit()
        if code is None and time.monotonic() > self._deadline:
            self._kill_group()
        if code:
            self._kill_group()  # Its children would hold on to memory.
        if code is not None and self.exit is None:
            # Before `Run` has its handler, SIGTERM simply ends the rank. Nothing is lost by that.
            code = STOPPED if self._is_stopping and code == -signal.SIGTERM else code
            # Peers notice a sudden death before the kernel reports it.
            self.exit = Exit(time.time() - EXIT_LAG_S, self._rank, code, self._why_killed)
        return code is not None

    def _recorded_exit(self) -> Exit | None:
        try:
            with open(self._record) as file:
                record = json.load(file)
        except (OSError, ValueError):
            return None
        if record["code"] != STOPPED:
            self._deadline = min(self._deadline, time.monotonic() + LINGER_S)
        when = time.time() - (time.monotonic() - record["time"])
        if record["follows"]:  # Hosts' clocks differ, but an echo never comes before its cause.
            when = math.inf
        return Exit(when, self._rank, record["code"], record["report"])

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)


def _environment(inherited: Mapping[str, str], place: Place) -> dict[str, str]:
    variables = {k: v for k, v in inherited.items() if not k.startswith(_OUTER_VARIABLES)}
    # At every number of ranks: the thread count changes the bits.
    variables["OMP_NUM_THREADS"] = variables.get("OMP_NUM_THREADS") or "1"
    return variables | {name.upper(): str(value) for name, value in place._asdict().items()}


def first_failure(exits: Iterable[Exit]) -> Exit | None:
    """Return the exit that set off the others, unless all finished or stopped."""
    return min((end for end in exits if end.code not in (0, STOPPED)), default=None)


def blame(failure: Exit, restarts: int, max_restarts: int, *, is_stopping: bool) -> str:
    """Say who failed first and what follows. Unless that is a restart, repeat the rank's error."""
    opening = f"rank {failure.rank} failed first ({failure.describe()})."
    if not is_stopping and restarts < max_restarts:
        return f"{opening} Restarting all ranks (restart {restarts + 1} of {max_restarts})."
    why = f"No restarts are left (--max-restarts {max_restarts})."
    report = f" Its error was:\n{failure.report.rstrip()}" if failure.report else ""
    return f"{opening} {'The job was stopping.' if is_stopping else why}{report}"


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """List the signals that would end this process, instead of dying of them."""
    signals: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has the last word.
        numbers.append(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda number, _: signals.append(number)) for n in numbers}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
