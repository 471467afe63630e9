"""Hosting a store, and a node's connection to the one at the rendezvous address.

torch's store client blocks for many minutes on a link that has gone silent. So every call runs on
a thread that can be abandoned, and a link that has failed once is never used again.
"""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from samerun._compat.torch.distributed import TCPStore
from samerun._launch.job import fulfil
from samerun._network import Endpoint, is_loopback

T = TypeVar("T")

_CONNECT_S = 30.0  # torch asks DNS for the name of the address, which can be slow.


def host_store(at: Endpoint) -> TCPStore:
    """Start a store on that one address. Raises OSError if it is taken or is another host's."""
    family, _, _, _, (address, *_) = socket.getaddrinfo(at.host, 0, type=socket.SOCK_STREAM)[0]
    # If this host resolves its own name to loopback, the others use another of its addresses.
    bound = "" if is_loopback(str(address)) and not at.is_loopback else address
    listener = socket.create_server((bound, at.port), family=family, backlog=socket.SOMAXCONN)
    # Given a bound socket, the store cannot listen on more interfaces, nor lose a race for a port.
    port, fd = listener.getsockname()[1], listener.detach()
    return TCPStore(str(address), port, is_master=True, wait_for_workers=False, master_listen_fd=fd)


class Link:
    """Has the methods of a store. Each answers in `patience_s` or raises a connection error."""

    def __init__(self, at: Endpoint, patience_s: float, is_cancelled: Callable[[], object]) -> None:
        try:
            with socket.create_connection(at, timeout=1) as probe:
                own, peer = probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            raise RendezvousConnectionError(error.strerror or str(error)) from None
        self.own_host: str = at.host if is_loopback(own) and not at.is_loopback else own
        """Where the other nodes reach this one."""
        self._patience_s = patience_s
        self._fault: str | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="samerun-link", daemon=True).start()
        timeout = timedelta(seconds=patience_s)
        connect = partial(TCPStore, peer, at.port, timeout=timeout, wait_for_workers=False)
        self._is_cancelled = is_cancelled
        self._store = self._call(connect, _CONNECT_S)
        self._is_cancelled = lambda: False  # A node that is stopping still has to tell the others.

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._store, name)
        return lambda *values: self._call(partial(method, *values), self._patience_s)

    def close(self, fault: str = "closed") -> None:
        self._fault = self._fault or fault
        self._calls.put(None)

    def _call(self, work: Callable[[], T], limit_s: float) -> T:
        answer: Future[T] = Future()
        self._calls.put(lambda: fulfil(answer, work))
        # Counted in short waits, so that a suspension of this process does not use up the limit.
        for _ in range(round(limit_s / 0.1)):
            if self._fault or self._is_cancelled() or wait([answer], 0.1).done:
                break
        if answer.done() and answer.exception() is None:
            return answer.result()
        self.close("the connection broke" if answer.done() else f"no answer in {limit_s:.0f} s")
        raise RendezvousConnectionError(self._fault)

    def _serve(self) -> None:
        while (call := self._calls.get()) and not self._fault:
            call()


def wait_for_threads() -> None:
    """Let closed links' threads end. One that leaves torch while Python exits would abort it."""
    deadline = time.monotonic() + 1
    for thread in threading.enumerate():
        if thread.name == "samerun-link":
            thread.join(max(0, deadline - time.monotonic()))
