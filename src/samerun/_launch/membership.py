"""Which nodes take part in a round: torch's c10d rendezvous, on a link that can be lost.

torch keeps the roster, the heartbeats and the rounds. Its handler can only block, looks once a
second, and leaves by closing the job for everyone. This is the one module that reaches into it, to
look more often, to be interrupted, to say who is missing, and to leave alone.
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

from samerun._launch import Nodes
from samerun._launch.link import Link

POLL_S = 0.05
_HEARTBEATS_MISSED = 8
_LAST_CALL = timedelta(seconds=1)
_FOR_EVER = timedelta(days=3650)
# Process ids repeat between containers that share an address.
_OWN_NUMBER = secrets.randbits(48)


def silence_s(nodes: Nodes) -> float:
    """Return how long a node may be silent. Heartbeats contend, so more nodes beat more slowly."""
    return max(4.0, nodes.max / 4)


class Seat(NamedTuple):
    """A node's place in a round."""

    round: int
    node: int
    hosts: list[str]
    """Those of all the round's nodes, in order."""


class Roster(NamedTuple):
    gone: list[int]
    """The indexes of the round's nodes that have left it or gone silent."""
    has_newcomer: bool
    """A node waits to join, and there is room for it."""


class _NotYetError(Exception):
    pass


class _Executor(dynamic._DistributedRendezvousOpExecutor):
    def _record(self, *_: Any, **__: Any) -> None:
        pass  # The events go nowhere, yet each walks the stack.


class Membership:
    def __init__(self, link: Link, run_id: str, nodes: Nodes) -> None:
        store, self._nodes = cast(Any, link), nodes
        self._node = dynamic._NodeDesc(link.own_host, os.getpid(), _OWN_NUMBER)
        settings = dynamic.RendezvousSettings(
            run_id,
            nodes.min,
            nodes.max,
            dynamic.RendezvousTimeout(join=_FOR_EVER, last_call=_LAST_CALL),
            keep_alive_interval=timedelta(seconds=silence_s(nodes) / _HEARTBEATS_MISSED),
            keep_alive_max_attempt=_HEARTBEATS_MISSED,
        )
        backend = C10dRendezvousBackend(store, run_id)
        self._holder = dynamic._BackendRendezvousStateHolder(backend, settings, cache_duration=0)
        self._executor = _Executor(self._node, self._holder, settings)
        self._handler = dynamic.DynamicRendezvousHandler(
            self._node, settings, backend.name, store, self._holder
        )
        self._handler._op_executor = self._executor
        self._handler._record = self._executor._record  # type: ignore[method-assign]
        self._members: list[dynamic._NodeDesc] = []
        self._round = -1

    def join(self, meanwhile: Callable[[int, bool], None]) -> Seat:
        """Leave the last round and wait for a seat in the next.

        `meanwhile` gets the number of live nodes and whether this one is a spare. It may raise.
        """
        self._handler._stop_heartbeats()
        self._run(dynamic._RendezvousExitOp())
        while not self._run(dynamic._RendezvousJoinOp()):
            state = self._holder.state
            is_full = len(state.participants) >= self._nodes.max
            meanwhile(len(state.last_heartbeats), is_full)
            time.sleep(POLL_S)
        state = self._holder.state
        self._round, self._members = state.round, sorted(state.participants)
        self._handler._start_heartbeats()
        return Seat(self._round, self._members.index(self._node), [n.addr for n in self._members])

    def roster(self) -> Roster:
        with self._handler._heartbeat_lock:
            self._holder.sync()
            state = self._holder.state
            present = state.participants if state.round == self._round else {}
            gone = [index for index, node in enumerate(self._members) if node not in present]
            waiting = state.wait_list.difference(self._members)
            return Roster(gone, bool(waiting) and len(self._members) < self._nodes.max)

    def others(self) -> int:
        """Return how many other nodes are alive, in the round or waiting. Call it after `leave`."""
        self._holder.sync()
        return len(self._holder.state.last_heartbeats.keys() - {self._node})

    def leave(self) -> None:
        """Spare the others the wait for this node's heartbeats to lapse, if the link allows."""

        def withdraw(context: Any, _: float) -> dynamic._Action:
            if self._node in context.state.participants:
                return dynamic._Action.REMOVE_FROM_PARTICIPANTS
            if self._node in context.state.wait_list:
                return dynamic._Action.REMOVE_FROM_WAIT_LIST
            if self._node in context.state.redundancy_list:
                return dynamic._Action.REMOVE_FROM_REDUNDANCY_LIST
            return dynamic._Action.FINISH

        self._handler._stop_heartbeats()
        with contextlib.suppress(RendezvousConnectionError):
            self._run(withdraw)

    def _run(self, operation: Callable[[Any, float], dynamic._Action]) -> bool:
        """Take an operation as far as it goes without waiting. Return whether it is finished."""

        def step(context: Any, deadline: float) -> dynamic._Action:
            if (action := operation(context, deadline)) == dynamic._Action.SYNC:
                raise _NotYetError
            return action

        try:
            self._executor.run(step, float("inf"))
        except _NotYetError:
            return False
        return True
