"""What the nodes of an elastic job tell each other during one round, through keys in the store."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from samerun._launch.local.link import Link
from samerun._launch.local.membership import Admission, Membership
from samerun._launch.policy import AttemptOutcome, RestartCounts, RestartDecision
from samerun._launch.supervise.attempt import Attempt

CLOSING_KEY = "samerun/closing"
"""Set by the node that hosts the store, before it leaves."""

_KEY_POLL_S = 0.01


class RoundBrokenError(Exception):
    """A node went away before the round's ranks had started."""


class Hello(NamedTuple):
    """What each node posts before the ranks start. Node 0's port and time are the ones used."""

    counts: RestartCounts
    store_port: int
    time_ns: int


class Round:
    """One round, as one node sees it. It is also the store with which torch numbers the ranks."""

    def __init__(
        self, link: Link, prefix: str, membership: Membership, admission: Admission
    ) -> None:
        self.node, self.hosts = admission.node, admission.hosts
        self.loss = ""
        """If a node was lost while this one's ranks ran: which."""
        self._link, self._membership = link, membership
        self._prefix = f"{prefix}/{admission.round}"
        self._announced: set[str] = set()
        self._waits = 0

    def name(self, node: int) -> str:
        return f"node {node} ({self.hosts[node]})"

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
            time.sleep(_KEY_POLL_S)
        values: list[bytes] = self._link.multi_get([*map(self._key, keys)])
        return values

    def exchange(self, hello: Hello) -> list[Hello]:
        """Post this node's hello, and return those of all nodes."""
        self.set(f"hello/{self.node}", json.dumps(hello))
        posted = self.multi_get([f"hello/{node}" for node in range(len(self.hosts))])
        return [Hello(RestartCounts(*counts), *rest) for counts, *rest in map(json.loads, posted)]

    def announce(self, flag: Literal["abort", "stop"]) -> None:
        """Tell all nodes to end their ranks: because of a failure, or with time to save."""
        if flag not in self._announced:
            self._announced.add(flag)
            self.set(flag, "1")

    def others_wait(self, is_kept_waiting: bool) -> bool:
        """Say whether a rank here is kept waiting by its peers. Return whether any node's is."""
        # A count that keeps rising, since a flag would stay set after its wait had ended.
        before = self._waits
        self._waits = self._link.add(self._key("complaints"), int(is_kept_waiting))
        return bool(self._waits > before)

    def steer(self, attempt: Attempt) -> None:
        """Tell the other nodes if this one's ranks are ending, and follow theirs if they are."""
        if attempt.first_failure():
            self.announce("abort")
        elif attempt.is_stopping:
            self.announce("stop")
        roster = self._membership.roster()
        if lost := [node for node in roster.gone if not self._has_outcome(node)]:
            self.loss = self.loss or f"{self.name(lost[0])} was lost"
            self.announce("abort")
            attempt.abort(at_once=True)
        elif self._has("abort"):
            attempt.abort(at_once=False)
        elif self._has("stop"):
            attempt.stop()
        elif self._link.check([CLOSING_KEY]):
            attempt.stop_for_resize("the store's host is leaving")
        elif roster.has_newcomer and not any(map(self._has_outcome, range(len(self.hosts)))):
            attempt.stop_for_resize("a node has joined")

    def post_outcome(self, outcome: AttemptOutcome) -> None:
        self.set(f"report/{self.node}", json.dumps(outcome))

    def outcomes(self) -> list[AttemptOutcome] | None:
        """Return every node's outcome, once each has posted one or is lost."""
        lost = [node for node in self._membership.roster().gone if not self._has_outcome(node)]
        keys = [f"report/{node}" for node in range(len(self.hosts)) if node not in lost]
        if not self._has(*keys):
            return None
        posted = [AttemptOutcome(*json.loads(each)) for each in self.multi_get(keys)]
        return posted + [AttemptOutcome("stopped", loss=f"{self.name(n)} was lost") for n in lost]

    def post_decision(self, decision: RestartDecision) -> None:
        """Post it, unless another node was first."""
        self._link.compare_set(self._key("verdict"), "", json.dumps(decision))

    def posted_decision(self) -> RestartDecision | None:
        if not self._has("verdict"):
            return None
        exit_code, message, counts = json.loads(self.get("verdict"))
        return RestartDecision(exit_code, message, RestartCounts(*counts))

    def _has_outcome(self, node: int) -> bool:
        return self._has(f"report/{node}")

    def _has(self, *keys: str) -> bool:
        return bool(self._link.check([*map(self._key, keys)]))

    def _key(self, key: str) -> str:
        return f"{self._prefix}/{key}"
