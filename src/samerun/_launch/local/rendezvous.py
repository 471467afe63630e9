"""What the nodes of an elastic job tell each other through the store, and how they find it.

Nothing in the store is needed after the round that wrote it. So when its host goes, the nodes
start afresh with whichever of them binds the address next.
"""

from __future__ import annotations

import contextlib
import json
import signal
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from samerun._compat.torch import TCPStore
from samerun._launch.job import Nodes
from samerun._launch.local.link import Endpoint, Link, LinkLostError, host_store, wait_for_threads
from samerun._launch.local.membership import POLL_S, Membership, Seat, silence_s
from samerun._launch.policy import Report, Tally, Verdict
from samerun._launch.supervise.attempt import say

_CLOSING = "samerun/closing"
_FIRST_NOTICE_S = 1.0


class OverError(Exception):
    """The job is over, at least for this node."""

    def __init__(self, exit_code: int, message: str = "") -> None:
        self.exit_code, self.message = exit_code, message


class RoundBrokenError(Exception):
    """A node went away before the round's ranks had started."""


class News(NamedTuple):
    lost: list[int]
    abort: bool
    stop: bool
    resize: str
    others_wait: bool


class Round:
    """One round's keys. It has the methods of a store that torch's agent numbers ranks with."""

    def __init__(self, link: Link, prefix: str, membership: Membership, seat: Seat) -> None:
        self.seat, self._link, self._membership = seat, link, membership
        self._prefix = f"{prefix}/{seat.round}"
        self._announced: set[str] = set()
        self._complaints = 0

    def name(self, index: int) -> str:
        return f"node {index} ({self.seat.hosts[index]})"

    def describe_loss(self, index: int) -> str:
        return f"{self.name(index)} was lost"

    def set(self, key: str, value: str | bytes) -> None:
        self._link.set(self._key(key), value)

    def multi_set(self, keys: Sequence[str], values: Sequence[str]) -> None:
        self._link.multi_set([*map(self._key, keys)], values)

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        while not self._has(*keys):
            if self._membership.roster().gone:
                raise RoundBrokenError
            time.sleep(POLL_S / 5)
        values: list[bytes] = self._link.multi_get([*map(self._key, keys)])
        return values

    def post(self, kind: str, value: tuple[object, ...]) -> None:
        self.set(f"{kind}/{self.seat.node}", json.dumps(value))

    def announce(self, flag: str) -> None:
        if flag not in self._announced:
            self._announced.add(flag)
            self.set(flag, "1")

    def news(self, *, is_kept_waiting: bool) -> News:
        roster = self._membership.roster()
        # A count that keeps rising, since a flag would stay set after its wait had ended.
        before = self._complaints
        self._complaints = self._link.add(self._key("complaints"), int(is_kept_waiting))
        resize = ""
        if self._link.check([_CLOSING]):
            resize = "the store's host is leaving"
        elif roster.has_newcomer and not self._is_ending():
            resize = "a node has joined"
        lost = self._unreported(roster.gone)
        return News(lost, self._has("abort"), self._has("stop"), resize, self._complaints > before)

    def reports(self) -> list[Report] | None:
        """Return every node's report, once each has posted one or is lost."""
        everyone = range(len(self.seat.hosts))
        lost = self._unreported(self._membership.roster().gone)
        keys = [f"report/{index}" for index in everyone if index not in lost]
        if not self._has(*keys):
            return None
        posted = [Report(*json.loads(each)) for each in self.multi_get(keys)]
        return posted + [Report("stopped", loss=self.describe_loss(index)) for index in lost]

    def post_verdict(self, verdict: Verdict) -> None:
        self._link.compare_set(self._key("verdict"), "", json.dumps(verdict))

    def posted_verdict(self) -> Verdict | None:
        if not self._has("verdict"):
            return None
        exit_code, message, tally = json.loads(self.get("verdict"))
        return Verdict(exit_code, message, Tally(*tally))

    def _is_ending(self) -> bool:
        return len(self._unreported(range(len(self.seat.hosts)))) < len(self.seat.hosts)

    def _unreported(self, indexes: Sequence[int]) -> list[int]:
        return [index for index in indexes if not self._has(f"report/{index}")]

    def _has(self, *keys: str) -> bool:
        return bool(self._link.check([*map(self._key, keys)]))

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}"


class Meeting:
    """Finds or hosts the store, and waits for this node's seat in each round."""

    def __init__(
        self,
        at: Endpoint,
        run_id: str,
        nodes: Nodes,
        timeout_s: float,
        request: Callable[[], signal.Signals | None],
    ) -> None:
        self._at, self._nodes, self._timeout_s, self._request = at, nodes, timeout_s, request
        self._prefix = f"samerun/job/{json.dumps(run_id)}"
        self._server: TCPStore | None = None
        self._connection: tuple[Link, Membership] | None = None
        self._short_since: float | None = None
        self._notices: dict[str, float] = {}

    def next_round(self) -> Round:
        """Raises OverError, or RendezvousConnectionError, after which `drop` must be called."""
        link, membership = self._connection = self._connection or self._connect()

        def meanwhile(alive: int, is_spare: bool) -> None:
            self._check(link)
            if alive < self._nodes.min:
                self._lack(
                    f"more nodes at {self._at}: {alive} of at least {self._nodes.min} joined"
                )
                return
            self._short_since = None
            if is_spare and "spare" not in self._notices:
                self._notices["spare"] = 0
                say(f"the job has its {self._nodes.max} nodes. This one waits as a spare.")

        self._check(link)
        seat = membership.join(meanwhile)
        self._short_since, self._notices = None, {}
        return Round(link, self._prefix, membership, seat)

    def drop(self, error: Exception) -> None:
        """Give up the connection. The next round makes a new one."""
        if self._connection:
            say(f"lost the store at {self._at} ({error.__cause__ or error}). Looking for it again.")
            self._disconnect()

    def end(self, exit_code: int, message: str) -> NoReturn:
        """Tell the nodes that have no seat how the job ended, and end it here."""
        assert self._connection is not None
        with contextlib.suppress(RendezvousConnectionError):
            self._connection[0].set(f"{self._prefix}/end", json.dumps([exit_code, message]))
        raise OverError(exit_code, message)

    def close(self, patience_s: float) -> None:
        """Leave. The store's host first lets the other nodes save, or read how the job ended."""
        if self._connection and self._server:
            link, membership = self._connection
            membership.leave()
            deadline = time.monotonic() + patience_s + silence_s(self._nodes)
            with contextlib.suppress(RendezvousConnectionError):
                link.set(_CLOSING, "1")
                while membership.others() and time.monotonic() < deadline:
                    if self._request() == signal.SIGINT:
                        break
                    time.sleep(POLL_S)
        self._disconnect()
        self._server = None
        wait_for_threads()

    def _connect(self) -> tuple[Link, Membership]:
        while True:
            if request := self._request():
                raise OverError(128 + request)
            if self._server is None:
                with contextlib.suppress(OSError):
                    self._server = host_store(self._at)
                    say(f"this node hosts the store at {self._at}.")
            link = None
            try:
                link = Link(self._at, silence_s(self._nodes), lambda: bool(self._request()))
                self._check(link)
                self._require_same_nodes(link)
                return link, Membership(link, self._prefix, self._nodes)
            except BaseException as error:
                if link is not None:
                    link.close()
                if not isinstance(error, RendezvousConnectionError):
                    raise
                self._lack(f"a node to host the store at {self._at} ({error.__cause__ or error})")
            time.sleep(2 * POLL_S)

    def _disconnect(self) -> None:
        if self._connection:
            (link, membership), self._connection = self._connection, None
            membership.leave()
            link.close()

    def _check(self, link: Link) -> None:
        if request := self._request():
            raise OverError(128 + request)
        is_closing = link.check([_CLOSING])  # Read first, because it is set last.
        if link.check([key := f"{self._prefix}/end"]):
            raise OverError(*json.loads(link.get(key)))
        if is_closing:
            raise LinkLostError("its host is leaving")

    def _require_same_nodes(self, link: Link) -> None:
        ours = f"{self._nodes.min}:{self._nodes.max}"
        if (theirs := link.compare_set(f"{self._prefix}/nodes", "", ours).decode()) != ours:
            raise ValueError(
                f"This node has --nodes {ours}, but the job at {self._at} has --nodes {theirs}. "
                "Pass the same on every node, or another --run-id for another job."
            )

    def _lack(self, what: str) -> None:
        """Say now and then what the job cannot go on without, and give up in the end."""
        self._short_since = self._short_since or time.monotonic()
        waited_s = time.monotonic() - self._short_since
        if waited_s > self._timeout_s:
            raise OverError(
                1,
                f"gave up after {self._timeout_s} s (--join-timeout-s) of waiting for {what}. "
                f"Start the same command on every node, {self._at.host} among them. A run "
                "continues from its newest checkpoint.",
            )
        if waited_s > self._notices.get(what, _FIRST_NOTICE_S):
            self._notices[what] = waited_s + 60
            say(f"waiting for {what}.")
