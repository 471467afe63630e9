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
from collections.abc import Sequence

from samerun._launch.policy import STOPPED
from samerun._launch.supervise import rank
from samerun._launch.supervise.exits import Exit
from samerun._launch.supervise.hangs import HangWatch, HeartbeatsSeen

_LINGER_S = 30.0
_EXIT_LAG_S = 0.5


def rank_command(command: Sequence[str]) -> list[str]:
    """Return the command line that runs a script and its arguments as a rank of this process."""
    return [sys.executable, "-u", rank.__file__, str(os.getpid()), *command]


class RankProcess:
    """Watches a process that runs `rank_command` in a session of its own. Call `poll` often.

    The rank writes its files beside `error_file`, which it has as TORCHELASTIC_ERROR_FILE.
    """

    def __init__(
        self,
        number: int,
        process: subprocess.Popen[bytes],
        error_file: str,
        hang_timeout_s: float,
        seen: HeartbeatsSeen,
    ) -> None:
        self.number, self.process = number, process
        self.has_ended = False
        self.exit: Exit | None = None
        """How the script ended. It may be set while the process is still shutting down."""
        self.hang = ""
        """The evidence on which it was killed as hung, if it was."""
        self.sent: set[int] = set()
        """The signals that it was sent in order to end the attempt."""
        self._record_path = rank.record_path(error_file)
        self._watch = HangWatch(process.pid, rank.heartbeat_path(error_file), hang_timeout_s, seen)
        self._deadline = self._linger_deadline = math.inf
        self._is_aborted = False
        self._polled_at = time.time()

    @property
    def overdue_s(self) -> float:
        """How long ago the rank should have exited. It is negative before the deadline."""
        return time.monotonic() - self._deadline

    def is_kept_waiting(self) -> bool:
        """Return whether the rank has waited for its peers for the whole hang timeout."""
        return self._watch.is_kept_waiting()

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
            self.process.send_signal(number)  # Not its loader workers: it needs them to save.
        else:
            self._signal_group(number)

    def abort(self, number: signal.Signals, grace_s: float) -> None:
        """Signal the rank because another has failed."""
        self._is_aborted = True
        self.send(number, grace_s)

    def poll(self, *, others_wait: bool) -> bool:
        """Return whether the process has ended. `others_wait`: whether any rank is kept waiting."""
        if self.has_ended:
            return True
        last_seen, self._polled_at = self._polled_at, time.time()
        code = self.process.poll()
        self._watch.look(is_running=code is None)
        self.exit = self.exit or self._recorded_exit()
        if code is None:
            self._kill_if_due(others_wait)
            return False
        if code:
            self._signal_group(signal.SIGKILL)  # Its children would hold on to memory.
        self.exit = self.exit or self._unrecorded_exit(code, last_seen)
        self.has_ended = True
        return True

    def _kill_if_due(self, others_wait: bool) -> None:
        self.hang = self.hang or self._watch.evidence(others_wait=others_wait)
        if self.hang or time.monotonic() > self._linger_deadline:
            self._signal_group(signal.SIGKILL)
        if self.overdue_s > 0:
            self.send(signal.SIGKILL, 0)

    def _recorded_exit(self) -> Exit | None:
        try:
            with open(self._record_path) as file:
                record: rank.ExitRecord = json.load(file)
        except (OSError, ValueError):
            return None
        if record["code"] != STOPPED:  # A thread or an exit handler may keep the process alive.
            self._linger_deadline = record["time"] + _LINGER_S
        when = time.time() - (time.monotonic() - record["time"])
        return Exit(when, self.number, record["code"], record["report"], record["follows"])

    def _unrecorded_exit(self, code: int, last_seen: float) -> Exit:
        # Peers notice a sudden death before the kernel reports it. So it is dated early, unless it
        # may have followed from an earlier failure.
        is_killed_by_others = code == -signal.SIGKILL and signal.SIGKILL not in self.sent
        is_sudden = is_killed_by_others or not self._is_aborted
        when = last_seen - _EXIT_LAG_S if is_sudden else self._polled_at
        if self.hang:
            report = f"Rank {self.number} was hung: {self.hang} (--hang-timeout-s)."
            return Exit(when, self.number, code, report)
        return Exit(when, self.number, code, "", was_signalled=-code in self.sent)

    def _signal_group(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)
