"""Runs a job on this host alone, listening only on loopback."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from samerun._launch import Job
from samerun._launch.agent import Agent

_HOST = "127.0.0.1"
_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def launch(job: Job) -> int:
    """Run the job to its end and return the exit code. Call it from the main thread."""
    # It would warn that it cannot install signal handlers, which is the intent.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.ERROR)
    rendezvous = _LoopbackStore()
    with _rank_environment(), tempfile.TemporaryDirectory(prefix="samerun-launch-") as scratch:
        agent = Agent(job, rendezvous, scratch)
        # On the main thread the agent would install handlers that raise wherever it happens to
        # be, and a second SIGTERM would then abandon the ranks in the middle of their save.
        with _signals_to(agent), concurrent.futures.ThreadPoolExecutor(1) as thread:
            running = thread.submit(agent.run)
            # Python runs a handler only when the main thread wakes.
            while not concurrent.futures.wait([running], timeout=0.05).done:
                pass
            rendezvous.shutdown()
            running.result()
    return agent.exit_code


class _LoopbackStore(RendezvousHandler):
    """Gives each attempt a new TCPStore, so that no rank can read a dead peer's address."""

    def __init__(self) -> None:
        self._run_id = uuid.uuid4().hex
        self._store: dist.TCPStore | None = None

    @property
    def use_agent_store(self) -> bool:
        return True  # Otherwise rank 0 would open a store of its own, on every interface.

    def next_rendezvous(self) -> RendezvousInfo:
        # The store takes over a bound socket: it cannot widen it, nor lose a race for the port.
        listener = socket.create_server((_HOST, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            _HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return RendezvousInfo(self._store, 0, 1, RendezvousStoreInfo(_HOST, port))

    def get_backend(self) -> str:
        return "static"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return self._store is None

    def set_closed(self) -> None:
        self._store = None

    def shutdown(self) -> bool:
        self.set_closed()
        return True


@contextlib.contextmanager
def _rank_environment() -> Iterator[None]:
    """Set what the ranks inherit. The agent copies this process's variables and adds its own."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith("TORCHELASTIC_"):  # An outer agent's port, timers and error file.
            del os.environ[name]
    os.environ.update(GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE)
    # At every number of ranks, unlike torchrun: the thread count changes the bits.
    os.environ["OMP_NUM_THREADS"] = saved.get("OMP_NUM_THREADS") or "1"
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
