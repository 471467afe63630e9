"""How the nodes of an elastic job find the store, or host it, and gather there for each round.

Nothing in the store is needed after the round that wrote it. So when its host goes, the nodes
start afresh with whichever of them binds the address next.
"""

from __future__ import annotations

import contextlib
import json
import signal
import time
from typing import NoReturn

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from samerun._compat.torch.distributed import TCPStore
from samerun._launch.job import JobControl, Nodes
from samerun._launch.local.link import Link, LinkLostError, host_store, wait_for_threads
from samerun._launch.local.membership import Membership, silence_s
from samerun._launch.local.round import CLOSING_KEY, Round
from samerun._launch.output import say
from samerun._network import Endpoint

_POLL_S = 0.05
_FIRST_NOTICE_S = 1.0


class JobOverError(Exception):
    """The job is over, at least for this node."""

    def __init__(self, exit_code: int, message: str = "") -> None:
        self.exit_code, self.message = exit_code, message


class Rendezvous:
    """Finds or hosts the store, and waits until this node is admitted to each round."""

    def __init__(
        self, at: Endpoint, run_id: str, nodes: Nodes, timeout_s: float, control: JobControl
    ) -> None:
        self._at, self._nodes, self._timeout_s = at, nodes, timeout_s
        self._control = control
        self._prefix = f"samerun/job/{json.dumps(run_id)}"
        self._end_key = f"{self._prefix}/end"
        self._server: TCPStore | None = None
        self._connection: tuple[Link, Membership] | None = None
        self._waiting_since: float | None = None
        self._next_notice_s: dict[str, float] = {}  # By what is waited for.
        self._is_spare = False

    def next_round(self) -> Round:
        """Wait until this node is in a round.

        Raises JobOverError, or RendezvousConnectionError, after which `drop` must be called.
        """
        self._connection = self._connection or self._connect()
        link, membership = self._connection

        def meanwhile(alive: int, is_spare: bool) -> None:
            self._raise_if_over(link)
            if alive < self._nodes.min:
                self._note_wait(
                    f"more nodes at {self._at}: {alive} of at least {self._nodes.min} joined"
                )
                return
            self._waiting_since = None
            if is_spare and not self._is_spare:
                self._is_spare = True
                say(f"the job has its {self._nodes.max} nodes. This one waits as a spare.")

        self._raise_if_over(link)
        admission = membership.join(meanwhile)
        self._waiting_since, self._next_notice_s, self._is_spare = None, {}, False
        return Round(link, self._prefix, membership, admission)

    def drop(self, error: Exception) -> None:
        """Give up the connection. The next round makes a new one."""
        if self._connection:
            say(f"lost the store at {self._at} ({error.__cause__ or error}). Looking for it again.")
            self._disconnect()

    def end(self, exit_code: int, message: str) -> NoReturn:
        """Tell the nodes that are in no round how the job ended, and end it here."""
        assert self._connection is not None
        with contextlib.suppress(RendezvousConnectionError):
            self._connection[0].set(self._end_key, json.dumps([exit_code, message]))
        raise JobOverError(exit_code, message)

    def close(self, patience_s: float) -> None:
        """Leave. The store's host first lets the other nodes save, or read how the job ended."""
        if self._connection and self._server:
            link, membership = self._connection
            membership.leave()
            deadline = time.monotonic() + patience_s + silence_s(self._nodes)
            with contextlib.suppress(RendezvousConnectionError):
                link.set(CLOSING_KEY, "1")
                while membership.others() and time.monotonic() < deadline:
                    if self._control.stop_signal == signal.SIGINT:
                        break
                    time.sleep(_POLL_S)
        self._disconnect()
        self._server = None
        wait_for_threads()

    def _connect(self) -> tuple[Link, Membership]:
        while True:
            self._raise_if_asked_to_stop()
            if self._server is None:
                with contextlib.suppress(OSError):
                    self._server = host_store(self._at)
                    say(f"this node hosts the store at {self._at}.")
            link = None
            try:
                link = Link(
                    self._at, silence_s(self._nodes), lambda: bool(self._control.stop_signal)
                )
                self._raise_if_over(link)
                self._require_same_nodes(link)
                return link, Membership(link, self._prefix, self._nodes)
            except BaseException as error:
                if link is not None:
                    link.close()
                if not isinstance(error, RendezvousConnectionError):
                    raise
                self._note_wait(
                    f"a node to host the store at {self._at} ({error.__cause__ or error})"
                )
            time.sleep(2 * _POLL_S)

    def _disconnect(self) -> None:
        if self._connection:
            (link, membership), self._connection = self._connection, None
            membership.leave()
            link.close()

    def _raise_if_asked_to_stop(self) -> None:
        if self._control.stop_signal:
            raise JobOverError(self._control.stop_code)

    def _raise_if_over(self, link: Link) -> None:
        self._raise_if_asked_to_stop()
        is_closing = link.check([CLOSING_KEY])  # Read first, because it is set last.
        if link.check([self._end_key]):
            raise JobOverError(*json.loads(link.get(self._end_key)))
        if is_closing:
            raise LinkLostError("its host is leaving")

    def _require_same_nodes(self, link: Link) -> None:
        ours = f"{self._nodes.min}:{self._nodes.max}"
        theirs = link.compare_set(f"{self._prefix}/nodes", "", ours).decode()
        if theirs != ours:
            raise ValueError(
                f"This node has --nodes {ours}, but the job at {self._at} has --nodes {theirs}. "
                "Pass the same on every node, or another --run-id for another job."
            )

    def _note_wait(self, what: str) -> None:
        """Say now and then what the job cannot go on without, and give up in the end."""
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
