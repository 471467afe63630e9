"""Runs a job on this host alone, with nothing listening beyond loopback."""

from __future__ import annotations

import signal
import time

from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo

from samerun._compat.torch.distributed import HashStore
from samerun._launch.local.agent import POLL_S, Agent
from samerun._launch.local.endpoint import Endpoint
from samerun._launch.local.link import host_store
from samerun._launch.output import say
from samerun._launch.policy import RestartCounts, decide
from samerun._launch.supervise.attempt import Attempt

_HOST = "127.0.0.1"


def run_single_node(agent: Agent) -> int:
    """Run attempts until the job ends, and return its exit code."""
    control, counts = agent.control, RestartCounts()
    while not control.stop_signal:
        attempt = _run_attempt(agent, counts.failures)
        outcome = attempt.outcome()
        # A script may answer SIGTERM by exiting 0, and has then not finished.
        if control.stop_signal and outcome.ending != "failed":
            break
        if control.stop_signal == signal.SIGINT:
            break
        is_stopping = bool(control.stop_signal) or (attempt.is_stopping and not attempt.resize)
        exit_code, message, counts = decide(
            [outcome], counts, agent.job.max_restarts, is_stopping=is_stopping
        )
        say(message)
        if exit_code is not None:
            return exit_code
    return control.stop_code


def _run_attempt(agent: Agent, restarts: int) -> Attempt:
    # A new store each time, so that no rank can read a dead peer's address.
    store = host_store(Endpoint(_HOST, 0))
    only_node = RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(_HOST, store.port))
    with agent.attempt(only_node, restarts) as attempt:
        while not attempt.poll():
            time.sleep(POLL_S)
    return attempt
