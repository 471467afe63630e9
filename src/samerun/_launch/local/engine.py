"""The local engine's options, and the choice between a single node and elastic nodes."""

from __future__ import annotations

import dataclasses
import logging
import sys
import tempfile
from typing import Annotated

from samerun import _heartbeat
from samerun._compat import TORCH
from samerun._launch import environment
from samerun._launch.job import Engine, Handle, Job, JobControl
from samerun._launch.local.endpoint import Endpoint
from samerun._launch.options import Flag, at_least

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclasses.dataclass(frozen=True)
class LocalOptions:
    rendezvous: Annotated[
        Endpoint | None,
        Flag("where the nodes meet; one of them must be HOST", "HOST:PORT", Endpoint.parse),
    ] = None
    run_id: Annotated[str | None, Flag("the job's name, the same on every node", "ID")] = None
    join_timeout_s: Annotated[
        float, Flag("seconds to wait for MIN nodes, or for the store", "S", at_least(1))
    ] = 600


class LocalEngine(Engine):
    """Runs ranks as children of this process. On Linux they die with it.

    With `rendezvous`, a handle stands for this node: `stop` makes it leave the job, and `resize`
    changes its own number of ranks.
    """

    def __init__(self, options: LocalOptions) -> None:
        super().__init__()
        self._options = options

    def _start(self, job: Job) -> Handle:
        address, run_id = self._options.rendezvous, self._options.run_id
        if (job.nodes.max > 1 or address or run_id) and not (address and run_id):
            raise ValueError(
                "Nodes need both a place to meet and a name for their job. Pass --rendezvous "
                "HOST:PORT and --run-id ID, the same on every node."
            )
        # torch reads these as it loads. Its store would warn whenever DNS cannot name 127.0.0.1.
        quiet = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        with environment.replaced(environment.snapshot() | quiet):
            TORCH.check("samerun launch")
            from samerun._launch.local.agent import Agent
            from samerun._launch.local.elastic import ElasticNode
            from samerun._launch.local.single_node import run_single_node

        # They would warn of signal handlers that are left out on purpose, and repeat a lost store.
        for name in ("multiprocessing.api", "rendezvous.dynamic_rendezvous"):
            logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.ERROR)
        variables = _rank_variables(job, on_loopback=address is None or address.is_loopback)
        job = dataclasses.replace(job, variables=variables)

        def supervise(control: JobControl) -> int:
            with tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
                agent = Agent(job, control, run_id, scratch)
                if address and run_id:
                    return ElasticNode(agent, address, run_id, self._options.join_timeout_s).run()
                return run_single_node(agent)

        return Handle(job.ranks_here(), supervise)


def _rank_variables(job: Job, *, on_loopback: bool) -> dict[str, str]:
    """Return what the ranks inherit. torch's agent adds torchrun's variables."""
    # An outer launcher's attempt, port, timers and error file are not this job's.
    variables = {k: v for k, v in job.variables.items() if not k.startswith("TORCHELASTIC_")}
    variables.pop(_heartbeat.ATTEMPT_VARIABLE, None)
    if on_loopback:
        variables["GLOO_SOCKET_IFNAME"] = variables["NCCL_SOCKET_IFNAME"] = _LOOPBACK_INTERFACE
    return variables | environment.thread_count(variables)
