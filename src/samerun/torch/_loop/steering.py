"""What `run.save` and `run.stop` have asked for, and what a stop means for later loops.

A call in a loop's body only notes a *request*. The ranks' next message carries it, so a call on one
rank counts for all, and a step without one costs nothing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from samerun._notices import notify
from samerun._order.schedule import ENDLESS
from samerun._run_folder.checkpoints import check_name
from samerun.torch._comm.communicator import Communicator

OTHERS_CALL_WITHIN_S = 20.0
_ALL_MUST_CALL = (
    "Outside a loop, or before a `break`, every rank must call run.save() or run.stop() if one "
    "does. If some rank is only late, add a barrier."
)


class Request(NamedTuple):
    """Asks for a checkpoint. It may also name that checkpoint, or stop the run."""

    name: str | None = None
    stops: bool = False
    has_left: bool = False
    """Whether a `break` or an exception has ended the loop since the call."""


class Grant(NamedTuple):
    """The checkpoint that a step's requests add up to."""

    names: list[str]
    is_new_stop: bool
    is_numbered: bool
    """Whether it is also `step-NUMBER`, from which the run resumes."""


class Steering:
    """Every rank holds the same facts, apart from the requests that it has not yet sent."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.stops: list[list[int]] = []
        """For each stop: its step, and the largest `until` that does not continue the run."""
        self.unsent: list[Request] = []
        self.agreed: list[Request] = []
        self.until: int | None = None
        """That of the latest loop, if there has been one."""
        self.is_stopping = False
        """Whether a stop has ended the latest loop."""
        self.is_final = False
        """After a stop between loops, no loop of this `Run` takes a step."""
        self.ranks_that_left: list[int] = []
        """Those that have left the latest loop with a request."""

    def ask(self, request: Request) -> None:
        """Note a request. With several ranks, `send` refuses a bad name, so that all raise."""
        self.unsent.append(_check(request) if self._comm.size == 1 else request)

    @property
    def ends_loop(self) -> bool:
        """Whether the ranks have agreed that the loop takes no further step."""
        return self.is_stopping or bool(self.ranks_that_left)

    @property
    def needs_a_step(self) -> bool:
        return not (self.ends_loop or any(each.stops or each.has_left for each in self.unsent))

    @property
    def agreed_names(self) -> list[str]:
        return [request.name for request in self.agreed if request.name is not None]

    @property
    def agreed_to_stop(self) -> bool:
        return any(request.stops for request in self.agreed)

    def send(self) -> list[Request]:
        """Return this rank's requests for a message. Call this inside `on_all`."""
        unsent, self.unsent = self.unsent, []
        return [_check(request) for request in unsent]

    def receive(self, by_rank: Iterable[list[Request]]) -> None:
        for rank, requests in enumerate(by_rank):
            self.agreed += requests
            if any(request.has_left for request in requests):
                self.ranks_that_left.append(rank)

    @contextlib.contextmanager
    def limited_wait(self) -> Iterator[None]:
        """Bound the wait for the next message, where the other ranks may not be about to send it.

        If they are in a barrier of the script's, the wait would never end. That happens after a
        call under `if rank == 0`, or an exception that follows a `save`. In all other cases only
        rank 0 gives up, because it often has long work of its own to do first.
        """
        only_saves_and_leaves = all(each.has_left and not each.stops for each in self.unsent)
        may_give_up = self._comm.rank == 0 or only_saves_and_leaves
        limit_s = OTHERS_CALL_WITHIN_S if may_give_up else math.inf
        try:
            with self._comm.limited_wait(limit_s, _ALL_MUST_CALL):
                yield
        finally:
            self.unsent, self.agreed = [], []

    def grant(self, step: int) -> Grant:
        """Turn the agreed requests into the checkpoint of `step`."""
        names, is_new_stop = self.agreed_names, self.agreed_to_stop and not self.has_stop_at(step)
        if is_new_stop:
            until = step if self.until is None or self.until == ENDLESS else self.until
            self.stops.append([step, until])
            self.is_stopping = True
        # An exception looks like a `break`, and a resume must then repeat this step.
        has_left = any(request.has_left for request in self.agreed)
        is_numbered = not has_left or any(request.name is None for request in self.agreed)
        self.agreed = []
        return Grant(sorted(set(names)), is_new_stop, is_numbered)

    def has_stop_at(self, step: int) -> bool:
        return any(stopped_at == step for stopped_at, _ in self.stops)

    def begin_loop(self, position: int, until: int, *, has_until: bool) -> int:
        """Return where a loop ends. `until` is the epoch's end if the script has not given one."""
        self.until, self.is_stopping, self.ranks_that_left = until, False, []
        stops_that_hold = [
            step
            for step, its_until in self.stops
            if (until <= its_until if has_until else step == position)
        ]
        stop = min(until, *stops_that_hold, position if self.is_final else until)
        if self._comm.rank == 0 and self.has_stop_at(position) and position < until:
            ended = f"run.stop() ended this run at step {position}"
            if stop > position:
                notify(f"{ended}, but the larger until={until} continues it.")
            else:
                way_out = "A new Run with a larger" if self.is_final else "A larger"
                notify(f"{ended}. {way_out} until= continues it.")
        return stop


def _check(request: Request) -> Request:
    if request.name is not None:
        check_name(request.name)
    return request
