"""How the nodes of an elastic job find or host the TCPStore, and rendezvous for each round.

No key in the store is needed after the round that wrote it. So when the store's host leaves, the
nodes start afresh with whichever node binds the address next.

torch's c10d rendezvous tracks members, heartbeats and rounds. But its public handler blocks, polls
once a second, and can only leave by closing the job for all nodes. So we run its steps ourselves,
to poll more often, be interruptible, say who is missing, and let one node leave.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from samerun._compat.torch.distributed import TCPStore
from samerun._compat.torch.elastic import RendezvousNode
from samerun._launch.job import POLL_S, JobControl, Nodes, fulfil, say
from samerun._network import Endpoint, is_loopback

T = TypeVar("T")

_CONNECT_S = 30.0  # torch asks DNS for the name of the address, which can be slow.
CLOSING_KEY = "samerun/closing"
"""Set by the node that hosts the store, before it leaves."""

_FIRST_NOTICE_S = 1.0
_HEARTBEATS_MISSED = 8
_TIMEOUTS = dynamic.RendezvousTimeout(join=timedelta(days=3650), last_call=timedelta(seconds=1))


def host_store(at: Endpoint) -> TCPStore:
    """Start a store bound to `at` only. Raises OSError if `at` is taken or is another host's."""
    family, _, _, _, (address, *_) = socket.getaddrinfo(at.host, 0, type=socket.SOCK_STREAM)[0]
    # If this host's name resolves to loopback here, other nodes use another address: bind all.
    bound = "" if is_loopback(str(address)) and not at.is_loopback else address
    listener = socket.create_server((bound, at.port), family=family, backlog=socket.SOMAXCONN)
    # Given a bound socket, the store cannot listen on more interfaces, nor lose a race for a port.
    port, fd = listener.getsockname()[1], listener.detach()
    return TCPStore(str(address), port, is_master=True, wait_for_workers=False, master_listen_fd=fd)


class Link:
    """A TCPStore client whose methods return within `patience_s` or raise a connection error.

    torch's client blocks for many minutes on a silent connection. So every call runs on a thread
    that can be abandoned, and a `Link` that has failed once is never used again.
    """

    def __init__(self, at: Endpoint, patience_s: float, is_cancelled: Callable[[], object]) -> None:
        try:
            with socket.create_connection(at, timeout=1) as probe:
                own, peer = probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            raise RendezvousConnectionError(error.strerror or str(error)) from None
        self.own_host: str = at.host if is_loopback(own) and not at.is_loopback else own
        """The address at which the other nodes reach this node."""
        self._patience_s, self._is_cancelled = patience_s, is_cancelled
        self._fault: str | None = None
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="samerun-link", daemon=True).start()
        timeout = timedelta(seconds=patience_s)
        connect = partial(TCPStore, peer, at.port, timeout=timeout, wait_for_workers=False)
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


class JobOverError(Exception):
    """The job is over, at least for this node."""

    def __init__(self, exit_code: int, message: str = "") -> None:
        self.exit_code, self.message = exit_code, message


def _silence_s(nodes: Nodes) -> float:
    """Return the heartbeat timeout. It grows with the nodes, whose heartbeats contend."""
    return max(4.0, nodes.max / 4)


class Membership:
    """This node's membership of torch's rendezvous, over one connection to the store."""

    def __init__(self, link: Link, prefix: str, nodes: Nodes, node_id: int) -> None:
        self.link, self.prefix, self._nodes = link, prefix, nodes
        store, beat = cast(Any, link), timedelta(seconds=_silence_s(nodes) / _HEARTBEATS_MISSED)
        settings = dynamic.RendezvousSettings(prefix, *nodes, _TIMEOUTS, beat, _HEARTBEATS_MISSED)
        backend = C10dRendezvousBackend(store, prefix)
        self._torch = RendezvousNode(backend, store, settings, link.own_host, os.getpid(), node_id)

    def join(self, meanwhile: Callable[[int, bool], None]) -> None:
        """Wait for the next round. Set its number, its nodes' hosts, and this node's index.

        `meanwhile` gets the number of live nodes and whether this one is a spare. It may raise.
        """
        self._torch.stop_heartbeats()
        self._torch.exit_round()
        while not self._torch.try_to_join():
            state = self._torch.state
            meanwhile(len(state.last_heartbeats), len(state.participants) >= self._nodes.max)
            time.sleep(POLL_S)
        self.round, self._members = self._torch.state.round, sorted(self._torch.state.participants)
        self.hosts = [member.addr for member in self._members]
        self.index = self._members.index(self._torch.node)
        self._torch.start_heartbeats()

    def changes(self) -> tuple[list[int], bool]:
        """Return the round's nodes that are gone, and whether there is room for a waiting node."""
        with self._torch.heartbeat_lock:
            self._torch.sync()
            state = self._torch.state
            present = state.participants if state.round == self.round else {}
            gone = [index for index, node in enumerate(self._members) if node not in present]
            waiting = state.wait_list.difference(self._members)
            return gone, bool(waiting) and len(self._members) < self._nodes.max

    def others(self) -> int:
        """Return how many other nodes are alive, in the round or waiting. Call it after `leave`."""
        self._torch.sync()
        return len(self._torch.state.last_heartbeats.keys() - {self._torch.node})

    def leave(self) -> None:
        """Withdraw, if still connected, so that other nodes need not wait for a timeout."""
        self._torch.stop_heartbeats()
        with contextlib.suppress(RendezvousConnectionError):
            self._torch.withdraw()


class Rendezvous:
    """Finds or hosts the store, and waits until this node is admitted to each round."""

    def __init__(
        self, at: Endpoint, run_id: str, nodes: Nodes, timeout_s: float, control: JobControl
    ) -> None:
        self._at, self._nodes, self._timeout_s, self._control = at, nodes, timeout_s, control
        self._prefix = f"samerun/job/{json.dumps(run_id)}"
        # Random, because process ids repeat between containers that share an address. The id is
        # kept across connections, so that a node that reconnects replaces its own entry.
        self._node_id = secrets.randbits(48)
        self._server: TCPStore | None = None
        self._membership: Membership | None = None
        self._waiting_since: float | None = None
        self._next_notice_s: dict[str, float] = {}  # By what is waited for.
        self._is_spare = False

    def next_round(self) -> Membership:
        """Wait until this node is in a round. After a connection error, call `drop`."""
        self._membership = self._membership or self._connect()
        link = self._membership.link

        def meanwhile(alive: int, is_spare: bool) -> None:
            self._raise_if_over(link)
            if alive < self._nodes.min:
                joined = f"{alive} of at least {self._nodes.min} joined"
                self._note_wait(f"more nodes at {self._at}: {joined}")
                return
            self._waiting_since = None
            if is_spare and not self._is_spare:
                self._is_spare = True
                say(f"the job has its {self._nodes.max} nodes. This one waits as a spare.")

        self._raise_if_over(link)
        self._membership.join(meanwhile)
        self._waiting_since, self._next_notice_s, self._is_spare = None, {}, False
        return self._membership

    def drop(self, error: Exception) -> None:
        """Give up the connection. The next round makes a new one."""
        if self._membership:
            say(f"lost the store at {self._at} ({error.__cause__ or error}). Looking for it again.")
            self._disconnect()

    def end(self, exit_code: int, message: str) -> NoReturn:
        """Post the job's result for nodes outside the round, and raise `JobOverError`."""
        assert self._membership is not None
        with contextlib.suppress(RendezvousConnectionError):
            self._membership.link.set(f"{self._prefix}/end", json.dumps([exit_code, message]))
        raise JobOverError(exit_code, message)

    def close(self, patience_s: float) -> None:
        """Leave. The store's host first lets the other nodes save, or read how the job ended."""
        if self._membership and self._server:
            self._membership.leave()
            deadline = time.monotonic() + patience_s + _silence_s(self._nodes)
            with contextlib.suppress(RendezvousConnectionError):
                self._membership.link.set(CLOSING_KEY, "1")
                while self._membership.others() and time.monotonic() < deadline:
                    if self._control.stop_signal == signal.SIGINT:
                        break
                    time.sleep(POLL_S)
        self._disconnect()
        self._server = None
        # A `Link` thread that returns from torch's C++ during Python's exit aborts the process.
        deadline = time.monotonic() + 1
        for thread in threading.enumerate():
            if thread.name == "samerun-link":
                thread.join(max(0, deadline - time.monotonic()))

    def _connect(self) -> Membership:
        at, control = self._at, self._control
        while not control.stop_signal:
            if self._server is None:
                with contextlib.suppress(OSError):
                    self._server = host_store(at)
                    say(f"this node hosts the store at {at}.")
            try:
                return self._enrol(Link(at, _silence_s(self._nodes), lambda: control.stop_signal))
            except RendezvousConnectionError as error:
                self._note_wait(f"a node to host the store at {at} ({error.__cause__ or error})")
            time.sleep(2 * POLL_S)
        raise JobOverError(control.stop_code)

    def _enrol(self, link: Link) -> Membership:
        """Join the job, or close the link and raise if the job is over or --nodes differs."""
        try:
            self._raise_if_over(link)
            ours = f"{self._nodes.min}:{self._nodes.max}"
            theirs = link.compare_set(f"{self._prefix}/nodes", "", ours).decode()
            if theirs != ours:
                raise ValueError(
                    f"This node has --nodes {ours}, but the job at {self._at} has --nodes {theirs}."
                    " Pass the same on every node, or another --run-id for another job."
                )
            return Membership(link, self._prefix, self._nodes, self._node_id)
        except BaseException:
            link.close()
            raise

    def _disconnect(self) -> None:
        if self._membership:
            self._membership.leave()
            self._membership.link.close()
            self._membership = None

    def _raise_if_over(self, link: Link) -> None:
        if self._control.stop_signal:
            raise JobOverError(self._control.stop_code)
        is_closing = link.check([CLOSING_KEY])  # The host sets this key last, so read it first.
        if link.check([f"{self._prefix}/end"]):
            raise JobOverError(*json.loads(link.get(f"{self._prefix}/end")))
        if is_closing:
            raise RendezvousConnectionError("its host is leaving")

    def _note_wait(self, what: str) -> None:
        """Say once a minute what this node waits for, and give up after the join timeout."""
        self._waiting_since = self._waiting_since or time.monotonic()
        waited_s = time.monotonic() - self._waiting_since
        if waited_s > self._timeout_s:
            raise JobOverError(
                1,
                f"gave up after {self._timeout_s} s (--join-timeout-s) of waiting for {what}. "
                f"Start the same command on every node, {self._at.host} among them. A run "
                "continues from its newest checkpoint.",
            )
        if waited_s > self._next_notice_s.get(what, _FIRST_NOTICE_S):
            self._next_notice_s[what] = waited_s + 60
            say(f"waiting for {what}.")
