"""Which nodes take part in a round: torch's c10d rendezvous, on a link that can be lost.

torch keeps the roster, the heartbeats and the rounds. But its public handler blocks, polls once
a second, and can only leave by closing the job for all nodes. So this module drives it step by
step: to poll more often, to be interruptible, to say who is missing, and to let one node leave.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, cast

from torch.distributed.elastic.rendezvous import RendezvousConnectionError
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as dynamic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from samerun._compat.torch.elastic import RendezvousNode
from samerun._launch.job import Nodes
from samerun._launch.local.link import Link

_POLL_S = 0.05
_HEARTBEATS_MISSED = 8
_LAST_CALL = timedelta(seconds=1)
_FOR_EVER = timedelta(days=3650)


def silence_s(nodes: Nodes) -> float:
    """Return how long a node may be silent. Heartbeats contend, so more nodes beat more slowly."""
    return max(4.0, nodes.max / 4)


class Admission(NamedTuple):
    """The round that a node has joined, and its index among that round's nodes."""

    round: int
    node: int
    hosts: list[str]
    """Those of all the round's nodes, in order."""


class Roster(NamedTuple):
    gone: list[int]
    """The indexes of the round's nodes that have left it or gone silent."""
    has_newcomer: bool
    """A node waits to join, and there is room for it."""


class Membership:
    """This node's standing in torch's rendezvous, for as long as one link lasts."""

    def __init__(self, link: Link, run_id: str, nodes: Nodes) -> None:
        store, self._nodes = cast(Any, link), nodes
        settings = dynamic.RendezvousSettings(
            run_id,
            nodes.min,
            nodes.max,
            dynamic.RendezvousTimeout(join=_FOR_EVER, last_call=_LAST_CALL),
            keep_alive_interval=timedelta(seconds=silence_s(nodes) / _HEARTBEATS_MISSED),
            keep_alive_max_attempt=_HEARTBEATS_MISSED,
        )
        backend = C10dRendezvousBackend(store, run_id)
        # The process id alone would repeat between containers that share an address.
        ids = os.getpid(), secrets.randbits(48)
        self._rendezvous = RendezvousNode(backend, store, settings, link.own_host, *ids)
        self._node = self._rendezvous.node
        self._members: list[object] = []
        self._round = -1

    def join(self, meanwhile: Callable[[int, bool], None]) -> Admission:
        """Leave the last round and wait to be admitted to the next.

        `meanwhile` is called while it waits, with the number of live nodes and whether this one is
        a spare. It may raise.
        """
        self._rendezvous.stop_heartbeats()
        self._rendezvous.exit_round()
        while not self._rendezvous.try_to_join():
            state = self._rendezvous.state
            is_full = len(state.participants) >= self._nodes.max
            meanwhile(len(state.last_heartbeats), is_full)
            time.sleep(_POLL_S)
        state = self._rendezvous.state
        members = sorted(state.participants)
        self._round, self._members = state.round, members
        self._rendezvous.start_heartbeats()
        return Admission(self._round, members.index(self._node), [each.addr for each in members])

    def roster(self) -> Roster:
        with self._rendezvous.heartbeat_lock:
            self._rendezvous.sync()
            state = self._rendezvous.state
            present = state.participants if state.round == self._round else {}
            gone = [index for index, node in enumerate(self._members) if node not in present]
            waiting = state.wait_list.difference(self._members)
            return Roster(gone, bool(waiting) and len(self._members) < self._nodes.max)

    def others(self) -> int:
        """Return how many other nodes are alive, in the round or waiting. Call it after `leave`."""
        self._rendezvous.sync()
        return len(self._rendezvous.state.last_heartbeats.keys() - {self._node})

    def leave(self) -> None:
        """Spare the others the wait for this node's heartbeats to lapse, if the link allows."""
        self._rendezvous.stop_heartbeats()
        with contextlib.suppress(RendezvousConnectionError):
            self._rendezvous.withdraw()
