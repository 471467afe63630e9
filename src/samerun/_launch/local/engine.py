"""Runs a job on this host: alone and on loopback only, or as one of several elastic nodes."""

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

from samerun import _heartbeat
from samerun._launch.job import Job, at_least

if TYPE_CHECKING:
    from samerun._launch.local.agent import Agent

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--rendezvous",
        metavar="HOST:PORT",
        type=_host_and_port,
        help="where the nodes meet; one of them must be HOST",
    )
    group.add_argument("--run-id", metavar="ID", help="the job's name, the same on every node")
    group.add_argument(
        "--join-timeout-s",
        metavar="S",
        type=at_least(1),
        default=600,
        help="seconds to wait for MIN nodes, or for the store (default: %(default)s)",
    )


def launch(job: Job, args: argparse.Namespace) -> int:
    """Run the job to its end and return the exit code. Call it from the main thread."""
    if (job.nodes.max > 1 or args.run_id or args.rendezvous) and not (
        args.rendezvous and args.run_id
    ):
        raise ValueError(
            "Nodes need both a place to meet and a name for their job. Pass --rendezvous HOST:PORT "
            "and --run-id ID, the same on every node."
        )
    # torch reads these as it loads. Its store would warn whenever DNS cannot name 127.0.0.1.
    with _environment(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR"):
        from samerun._compat.torch import TORCH

        TORCH.check("samerun launch")
        from samerun._launch.local.agent import Agent
        from samerun._launch.local.elastic import ElasticAgent
        from samerun._launch.local.link import Endpoint
        from samerun._launch.local.loopback import LoopbackRendezvous

    # They would warn of signal handlers that are left out on purpose, and of a lost store again.
    for name in ("multiprocessing.api", "rendezvous.dynamic_rendezvous"):
        logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.ERROR)
    at = Endpoint(*args.rendezvous) if args.rendezvous else None
    with (
        _rank_environment(on_loopback=at is None or at.is_loopback),
        tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch,
    ):
        if at is not None:
            return _run(ElasticAgent(job, at, args.run_id, args.join_timeout_s, scratch))
        rendezvous = LoopbackRendezvous()
        try:
            return _run(Agent(job, rendezvous, scratch))
        finally:
            rendezvous.shutdown()


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 65536):
        raise argparse.ArgumentTypeError(f"pass a host and a port, like node1:29400, not {text!r}")
    return host.strip("[]"), int(port)


def _run(agent: Agent) -> int:
    # On the main thread the agent would install handlers that raise wherever it happens to be,
    # and a second SIGTERM would then abandon the ranks in the middle of their save.
    with _signals_to(agent), concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(agent.run)
        # Python runs a handler only when the main thread wakes.
        while not concurrent.futures.wait([running], timeout=0.05).done:
            pass
        running.result()
    return agent.exit_code


@contextlib.contextmanager
def _rank_environment(*, on_loopback: bool) -> Iterator[None]:
    """Set what the ranks inherit. The agent copies this process's variables and adds its own."""
    # At every number of ranks, unlike torchrun: the thread count changes the bits.
    threads = os.environ.get("OMP_NUM_THREADS") or "1"
    interfaces = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if on_loopback else ()
    with _environment(**dict.fromkeys(interfaces, _INTERFACE), OMP_NUM_THREADS=threads):
        os.environ.pop(_heartbeat.ATTEMPT_VARIABLE, None)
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
