"""For adapters: letting a framework read ahead of a loader, whose position moves only when told.

Frameworks prefetch, peek and sanity-check. So an adapter reads with `read_ahead`, which never moves
the loader, and calls `consume` when training has taken a step. `state_dict()` is then always the
position that training has reached.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator

from samerun._errors import show
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._world import World

# A framework's prefetching thread can outlive its iterator, and meet the next one at the workers.
_turn = threading.RLock()


def _reset_turn() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_reset_turn)


def check_loader(loader: object, *, for_run: bool = False) -> None:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"loader={show(loader)} is not a samerun.Loader. Wrap the data set in one: "
            "samerun.Loader(data, global_batch_size=..., micro_batch_size=...)."
        )
    if loader._per_round > 1 and not for_run:
        raise ValueError(
            "micro_batches_per_round shapes the sums of samerun.torch.Run, and would only "
            "unbalance the ranks of another framework. Leave it out."
        )


def read_ahead(
    loader: Loader, *, start: int | None = None, until: int | None = None, allow_empty: bool = False
) -> Iterator[Step]:
    """Return the steps from `start`, by default the committed position, without moving.

    They end before `until`, by default with that epoch. Unless `allow_empty`, a step that leaves
    some rank without rows is refused on all ranks: at once, or for a stream when it is reached.
    """
    loader._check_world()
    schedule, order = loader._schedule, loader._order
    start = loader._committed if start is None else start
    stop = schedule.epoch_stop(start) if until is None else until
    if not allow_empty:
        loader._check_no_rank_is_empty(order.real_rows(order.steps_per_epoch - 1))
    return _in_turn(loader, loader._feed.steps(schedule, start, stop), allow_empty)


def consume(loader: Loader, count: int = 1) -> None:
    """Move the position past the next `count` steps, which `read_ahead` has yielded."""
    schedule, position = loader._schedule, loader._committed
    first_kept = schedule.order.skips.first_kept
    for _ in range(count):
        position = first_kept(position) + 1
        stop = schedule.known_epoch_stop(position - 1)
        position = stop if first_kept(position) >= stop else position
    loader._committed = loader._delivered = position


def steps_left(loader: Loader) -> int | None:
    """Return how many steps `read_ahead` yields by default, or None for a `Mix` or a `Stream`."""
    stop = loader._schedule.epoch_stop(loader._committed)
    if stop == ENDLESS:
        return None
    return sum(map(len, loader._order.skips.kept(loader._committed, stop)))


def serve(loader: Loader, world: World) -> None:
    """Make a loader serve the rank that a framework has started this process as.

    A loader that was given a `world=` keeps it: groups of ranks may be meant to share rows.
    """
    if loader._world_is_detected:
        loader._world_is_detected = world == World.detect()
        if world != loader._world:
            loader._serve(world)


def _in_turn(loader: Loader, steps: Iterator[Step], allow_empty: bool) -> Iterator[Step]:
    while True:
        with _turn:
            step = next(steps, None)
        if step is None:
            return
        if not allow_empty:
            loader._check_no_rank_is_empty(step.size)
        yield step
