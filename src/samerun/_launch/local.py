"""Runs a job on this host alone, listening only on loopback."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from samerun._launch import Job

if TYPE_CHECKING:
    from samerun._launch.agent import Agent

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--rendezvous", metavar="HOST:PORT", help="where the nodes meet; one of them must be HOST"
    )
    group.add_argument("--run-id", metavar="ID", help="the job's name, the same on every node")


def launch(job: Job, args: argparse.Namespace) -> int:
    """Run the job to its end and return the exit code. Call it from the main thread."""
    # torch reads these as it loads. Its store would warn whenever DNS cannot name 127.0.0.1.
    with _environment(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR"):
        from samerun._launch.agent import Agent
        from samerun._launch.loopback import LoopbackRendezvous

    # It would warn that it cannot install signal handlers, which is the intent.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    rendezvous = LoopbackRendezvous()
    with _rank_environment(), tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        agent = Agent(job, rendezvous, scratch)
        try:
            _run(agent)
        finally:
            rendezvous.shutdown()
    return agent.exit_code


def _run(agent: Agent) -> None:
    # On the main thread the agent would install handlers that raise wherever it happens to be,
    # and a second SIGTERM would then abandon the ranks in the middle of their save.
    with _signals_to(agent), concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(agent.run)
        # Python runs a handler only when the main thread wakes.
        while not concurrent.futures.wait([running], timeout=0.05).done:
            pass
        running.result()


@contextlib.contextmanager
def _rank_environment() -> Iterator[None]:
    """Set what the ranks inherit. The agent copies this process's variables and adds its own."""
    # At every number of ranks, unlike torchrun: the thread count changes the bits.
    threads = os.environ.get("OMP_NUM_THREADS") or "1"
    with _environment(
        GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE, OMP_NUM_THREADS=threads
    ):
        for name in list(os.environ):
            if name.startswith("TORCHELASTIC_"):  # An outer agent's port, timers and error file.
                del os.environ[name]
        yield


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


@contextlib.contextmanager
def _signals_to(agent: Agent) -> Iterator[None]:
    def handle(number: int, _: object) -> None:
        if agent.request is None or number == signal.SIGINT:
            agent.request = signal.Signals(number)

    numbers = [signal.SIGTERM, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has the last word.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
