"""torch's elastic agent, taught the difference between a rank that fails and one that stops.

The stock agent treats every non-zero exit as a failure and signals the other ranks at once. This
one leaves that decision to an `Attempt`. Rendezvous, rank numbers, variables and restarts are
torch's.
"""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousHandler

from samerun._compat.torch import LocalAgent
from samerun._launch.job import Job
from samerun._launch.supervise import rank
from samerun._launch.supervise.attempt import STOPPED, Attempt, Exit, say
from samerun._launch.supervise.hangs import Watch


class Agent(LocalAgent):
    """Runs a job on this host. Set `request` to a signal to stop it; read `exit_code` after."""

    def __init__(self, job: Job, rendezvous: RendezvousHandler, scratch_folder: str) -> None:
        command = ("-u", rank.__file__, str(os.getpid()), job.script, *job.arguments)
        spec = WorkerSpec(
            role="default",
            local_world_size=job.ranks_here(),
            rdzv_handler=rendezvous,
            entrypoint=sys.executable,
            # The agent expands each argument as a string.Template.
            args=tuple(word.replace("$", "$$") for word in command),
            max_restarts=job.max_restarts,
            monitor_interval=0.05,
        )
        super().__init__(spec, DefaultLogsSpecs(scratch_folder))
        self.request: signal.Signals | None = None
        self.exit_code = 1
        self._job = job
        self._watch = Watch(job.hang_timeout_s)

    def on_start(self, processes: dict[int, Any], error_files: dict[int, str]) -> None:
        ranks = {worker.local_rank: worker.global_rank for worker in self.group.workers}
        files = {ranks[local]: path for local, path in error_files.items()}
        self._attempt = Attempt(
            {ranks[local]: process for local, process in processes.items()},
            {number: rank.record_path(path) for number, path in files.items()},
            self._job.stop_timeout_s,
        )
        self._watch.follow({number: rank.pulse_path(path) for number, path in files.items()})

    def _poll(self, request: signal.Signals | None, *, others_wait: bool = False) -> bool:
        """Look after the ranks once. Return whether all have ended."""
        have_ended = self._attempt.poll(request)
        self._watch.look(self._attempt.running())
        for hung, evidence in self._watch.hung(others_wait=others_wait).items():
            self._attempt.kill_hung(hung, evidence)
        return have_ended

    def monitor(self) -> RunResult:
        request = self.request
        if not self._poll(request):
            return RunResult(WorkerState.HEALTHY)
        failure = self._attempt.first_failure()
        if self._attempt.stopping:
            self.restarts_left = 0
            if failure and request != signal.SIGINT:
                self._give_up(failure, "The job was stopping, so it is not restarted.")
            else:
                self.exit_code = 128 + request if request else STOPPED
        elif failure is None:
            self.exit_code = 0
            ranks = [worker.global_rank for worker in self.group.workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        elif self.restarts_left:
            allowed = self._job.max_restarts
            say(
                f"rank {failure.rank} failed first ({failure.describe()}). Restarting all ranks "
                f"(restart {allowed - self.restarts_left + 1} of {allowed})."
            )
        else:
            self._give_up(
                failure, f"No restarts are left (--max-restarts {self._job.max_restarts})."
            )
        return RunResult(WorkerState.FAILED)

    def _give_up(self, failure: Exit, why: str) -> None:
        # The rank has printed this already, but its peers' errors have come after it.
        report = f" Its error was:\n{failure.report.rstrip()}" if failure.report else ""
        say(f"rank {failure.rank} failed first ({failure.describe()}). {why}{report}")
