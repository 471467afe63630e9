"""Starts the ranks of each attempt with torch's elastic agent.

torch numbers the ranks, sets torchrun's variables and starts the processes. An `Attempt` watches
them, because torch's own loop takes every exit code but 0 for a failure, and signals the other
ranks at once, even if they are saving.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
import urllib.parse
import uuid
from collections.abc import Iterator

from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from samerun._compat.torch.distributed import HashStore
from samerun._compat.torch.elastic import LocalAgent
from samerun._launch import environment
from samerun._launch.job import POLL_S, Job, JobControl
from samerun._launch.local.rendezvous import host_store
from samerun._launch.policy import AttemptOutcome
from samerun._launch.supervise.attempt import Attempt
from samerun._launch.supervise.hangs import HangWatch
from samerun._launch.supervise.rank_process import RankProcess, rank_command
from samerun._network import Endpoint

_LOOPBACK = "127.0.0.1"


class Agent(LocalAgent):
    """Runs a job's attempts on this host, one after another."""

    def __init__(
        self, job: Job, control: JobControl, run_id: str | None, scratch_folder: str
    ) -> None:
        self.job, self.control = job, control
        self.variables = dict(job.variables)
        """What the ranks of the next attempt inherit."""
        self.run_folders: set[str | None] = set()
        # torch names a folder after the run id.
        run_id = urllib.parse.quote(run_id or uuid.uuid4().hex, "", errors="replace")[:200]
        self._rendezvous = _DecidedRendezvous(_LOOPBACK, 0, 0, 1, run_id, timeout=0)
        self._ranks: list[RankProcess] = []
        program, *arguments = rank_command(job.command)
        self._spec = WorkerSpec(
            role="default",
            local_world_size=control.wanted_ranks,
            rdzv_handler=self._rendezvous,
            entrypoint=program,
            # torch expands each argument as a string.Template.
            args=tuple(word.replace("$", "$$") for word in arguments),
            max_restarts=job.max_restarts,
        )
        super().__init__(self._spec, DefaultLogsSpecs(scratch_folder))

    @contextlib.contextmanager
    def attempt(self, rendezvous: RendezvousInfo, restarts: int) -> Iterator[Attempt]:
        """Start as many ranks as the handle asks for. Any that outlive the block are ended."""
        self._rendezvous.info = rendezvous
        self._spec.local_world_size = self.control.wanted_ranks
        self.restarts_left = self.job.max_restarts - restarts
        try:
            self.start_ranks()
            self.control.running_ranks = len(self._ranks)
            yield Attempt(self._ranks, self.control, self.job.stop_timeout_s)
        finally:
            self.end_ranks()
            self.control.running_ranks = 0

    def attempt_alone(self, restarts: int) -> list[AttemptOutcome]:
        """Run one attempt on this host only, with nothing listening beyond loopback."""
        # A new store each time, so that no rank can read a dead peer's address.
        store = host_store(Endpoint(_LOOPBACK, 0))
        only_node = RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(_LOOPBACK, store.port))
        with self.attempt(only_node, restarts) as attempt:
            while not attempt.poll():
                time.sleep(POLL_S)
        outcome, stopped = attempt.outcome(), AttemptOutcome("stopped", attempt.resize)
        if outcome.ending == "failed":
            return [outcome, stopped] if attempt.is_stopping else [outcome]
        # A script may answer SIGTERM by exiting 0, and has then not finished.
        return [stopped if self.control.stop_signal else outcome]

    def while_starting(self) -> contextlib.AbstractContextManager[None]:
        return environment.replaced(self.variables)

    def on_start(
        self, processes: dict[int, subprocess.Popen[bytes]], error_files: dict[int, str]
    ) -> None:
        self._ranks = []
        for worker in self.group.workers:
            process, error_file = processes[worker.local_rank], error_files[worker.local_rank]
            folder = os.path.dirname(error_file)
            watch = HangWatch(process.pid, folder, self.job.hang_timeout_s, self.run_folders)
            self._ranks.append(RankProcess(worker.global_rank, process, watch))


class _DecidedRendezvous(StaticTCPRendezvous):
    """Hands torch's agent the result of a rendezvous that has taken place without it.

    With this base class, ranks use our store. Otherwise rank 0 would open one on every interface.
    """

    info: RendezvousInfo

    def next_rendezvous(self) -> RendezvousInfo:
        return self.info
