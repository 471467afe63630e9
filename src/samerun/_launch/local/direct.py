"""Runs jobs on this host without torch's agent, whose store would listen in this process.

A pool's server opens no port. As on Slurm and Ray, the ranks of a job meet at rank 0.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import tempfile
import time

from samerun._launch.devices import variables_for
from samerun._launch.job import POLL_S, Handle, Job, JobControl
from samerun._launch.local.engine import ON_LOOPBACK, LocalEngine
from samerun._launch.policy import AttemptOutcome
from samerun._launch.supervise.attempt import Attempt
from samerun._launch.supervise.rank_process import ClusterRank, RankVariables
from samerun._network import PORTS

# Ports are taken in turn, so that one stays free until rank 0 binds it.
_turns = itertools.count(int.from_bytes(os.urandom(2)))


class DirectEngine(LocalEngine):
    def _start(self, job: Job) -> Handle:
        def supervise(control: JobControl) -> int:
            return control.run_attempts(lambda n: _attempt(job, control, n), job.max_restarts)

        return Handle(len(job.devices), supervise)


def _attempt(job: Job, control: JobControl, restarts: int) -> list[AttemptOutcome]:
    size, port = len(job.devices), _free_port()
    variables = {**job.variables, **variables_for(job), **ON_LOOPBACK}
    with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        ranks = [
            ClusterRank(
                job.command,
                RankVariables(rank, size, rank, size, 0, "127.0.0.1", port, restarts),
                variables,
                tempfile.mkdtemp(dir=scratch),
                hang_timeout_s=job.hang_timeout_s,
            )
            for rank in range(size)
        ]
        attempt = Attempt(ranks, control, job.stop_timeout_s)
        while not attempt.poll():
            time.sleep(POLL_S)
    return [attempt.outcome()]


def _free_port() -> int:
    for turn in itertools.islice(_turns, len(PORTS)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := PORTS[turn % len(PORTS)]))
            return port
    raise OSError(f"All ports from {PORTS[0]} to {PORTS[-1]} are taken.")
