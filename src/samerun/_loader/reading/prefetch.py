"""Filling the disk cache ahead of a loop, and refusing an order that the cache cannot serve.

The order is known, so a thread walks it ahead of the loop and fetches each piece of a file shortly
before its first row is due. That changes speed only: whatever the thread misses or fails on, the
reader fetches itself, and reports.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from samerun._dataset.recipe.nodes import Node, locate
from samerun._order.block_shuffle import Blocks, BlockShuffle
from samerun._order.mixture import Mixture
from samerun._order.schedule import Schedule
from samerun._order.seeds import Ids
from samerun._sources.base import CachePlan, Source
from samerun._storage.sizes import left_by_eviction, show_size
from samerun._storage.threads import is_exiting, map_in_threads, start_thread, thread_count
from samerun._world import placement

T = TypeVar("T")
Plans = Mapping[Source, CachePlan]
_Due = tuple[int, CachePlan, int]  # the step that first needs a piece, its plan, and its number

_MOST_BYTES_AHEAD = 2 << 30
_MOST_ROWS_AHEAD = 1 << 22
# Each rank reads ahead into this part of the cache's spare room, since 8 may share the cache.
_SPARE_PARTS = 16
# A footer can understate a decoded size by this factor. Nearer the limit, one piece is measured.
_WORST_ESTIMATE = 50


class _LoopPosition:
    """Where the loop is. The thread polls it, so that the loop pays for no signal."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.is_over = threading.Event()

    def wait(self) -> bool:
        """Pause, and say whether the loop still runs."""
        if is_exiting():
            self.is_over.set()
        return not self.is_over.wait(0.02)


class Prefetcher:
    def __init__(self, node: Node, plans: Plans, schedule: Schedule) -> None:
        limit = min(plan.limit for plan in plans.values())
        if _total_size(plans) * _WORST_ESTIMATE > limit:
            plans = {source: _measured(plan) for source, plan in plans.items()}
        self._node, self._plans = node, plans
        self._threads = thread_count(all(plan.is_local for plan in plans.values()))
        self._fetched: set[Source] = set()  # those of which every piece has been due
        self._all_fits = _total_size(plans) <= left_by_eviction(limit)
        self._bytes_ahead = _MOST_BYTES_AHEAD
        if not self._all_fits:
            spare = _spare_room(node, plans, schedule, limit)
            self._bytes_ahead = min(_MOST_BYTES_AHEAD, spare // _SPARE_PARTS)

    @classmethod
    def of(cls, node: Node, schedule: Schedule) -> Prefetcher | None:
        """Return None if the data needs no cache. Raise if the cache is too small for the order."""
        plans = {source: plan for source in node.sources() if (plan := source.cache_plan())}
        return cls(node, plans, schedule) if plans else None

    def ahead_of(
        self, items: Iterator[T], schedule: Schedule, start: int, stop: int
    ) -> Iterator[T]:
        """Yield `items`, one for each step, and fetch for the steps that follow meanwhile."""
        if stop - start < 2 or self._is_all_cached():
            return items
        return self._while_fetching(items, copy.copy(schedule), start, stop)

    def _is_all_cached(self) -> bool:
        return self._all_fits and len(self._fetched) == len(self._plans)

    def _while_fetching(
        self, items: Iterator[T], schedule: Schedule, start: int, stop: int
    ) -> Iterator[T]:
        loop = _LoopPosition(start + 1)  # The reader is fetching for the first step already.

        def fetch() -> None:
            with contextlib.suppress(Exception):
                self._fetch(self._due(schedule, start, stop, loop), loop)

        try:
            start_thread(fetch)
            for item, number in zip(items, schedule.numbers(start, stop), strict=False):
                loop.step = number + 1
                yield item
        finally:
            loop.is_over.set()

    def _due(
        self, schedule: Schedule, start: int, stop: int, loop: _LoopPosition
    ) -> Iterator[list[_Due]]:
        """Yield the pieces in the order of their first use. If not all fit, in each epoch anew."""
        is_seen: dict[Source, NDArray[np.bool_]] = {}  # for each piece
        order, last_epoch = schedule.order, -1
        for first, epoch, _, ids, *_ in schedule.chunks(start, stop):
            width = ids.shape[1]
            while (first - loop.step) * width > _MOST_ROWS_AHEAD and loop.wait():
                pass
            if order.mixture is not None:
                epoch = order.sizes.rows(0, first) // _rows_before_repeats(order.mixture)
            if not is_seen or (not self._all_fits and epoch != last_epoch):
                last_epoch = epoch
                is_seen = {source: plan.sizes == 0 for source, plan in self._plans.items()}
            due: list[_Due] = []
            for source, rows, source_ids in locate(self._node, ids.ravel()):
                if (plan := self._plans.get(source)) is not None:
                    piece_of_row = plan.boundaries.searchsorted(source_ids, side="right") - 1
                    is_new = ~is_seen[source][piece_of_row]
                    pieces, first_uses = np.unique(piece_of_row[is_new], return_index=True)
                    is_seen[source][pieces] = True
                    steps = first + rows[is_new][first_uses] // width
                    due += zip(steps.tolist(), repeat(plan), pieces.tolist())
            yield sorted(due, key=lambda each: each[0])
            self._fetched = {source for source, seen in is_seen.items() if seen.all()}
            if self._is_all_cached():
                return

    def _fetch(self, lists: Iterator[list[_Due]], loop: _LoopPosition) -> None:
        """Fetch on several threads, and wait while too many bytes are ahead of the loop."""
        ahead: deque[tuple[int, int]] = deque()  # the step and size of what is not yet in use
        used, lock = 0, threading.Lock()

        def fetch(due: _Due) -> None:
            nonlocal used
            step, plan, piece = due
            with lock:
                size = int(plan.sizes[piece])
                while True:
                    while ahead and ahead[0][0] < loop.step:
                        used -= ahead.popleft()[1]
                    if used + size <= self._bytes_ahead or step <= loop.step or not loop.wait():
                        break
                ahead.append((step, size))
                used += size
            # `fetch` gives 0 if the cache cannot take the piece, and then fetching ahead is wasted.
            if loop.is_over.is_set() or (step >= loop.step and not plan.fetch(piece)):
                raise InterruptedError

        for due in lists:
            if loop.is_over.is_set() or is_exiting():
                return
            map_in_threads(fetch, due, self._threads)


def _rows_before_repeats(mixture: Mixture) -> int:
    """Return the rows of a `Mix` that hold an epoch of the source that runs out first."""
    sources = mixture.sources
    rows = min(s.epoch_order.length / s.weight for s in sources) * sum(s.weight for s in sources)
    return max(1, int(rows))


def _measured(plan: CachePlan) -> CachePlan:
    """Fetch the largest piece, and scale all the estimated sizes by its real one."""
    piece = int(plan.sizes.argmax())
    size = plan.fetch(piece)
    if not size:
        return plan
    return plan._replace(sizes=np.ceil(plan.sizes * (size / plan.sizes[piece])).astype(np.int64))


# How much of the cache an order needs at a time.


def _total_size(plans: Plans) -> int:
    return sum(int(plan.sizes.sum()) for plan in plans.values())


def _spare_room(node: Node, plans: Plans, schedule: Schedule, limit: int) -> int:
    """Return the bytes that the order leaves free in a cache of `limit` bytes, or raise."""
    order, room = schedule.order, left_by_eviction(limit)
    if order.shuffle is False:
        return room
    way_out = "raise SAMERUN_CACHE_SIZE, with SAMERUN_CACHE_DIR on a disk that has the room"
    if order.shuffle is True:
        if order.mixture is None:
            boundaries = node.boundaries()  # A selection may leave out some of the sources' pieces.
            need = _size_of(node, plans, boundaries[:-1], boundaries[1:] - 1)
        else:
            need = _total_size(plans)
        option = "shuffle=True" if order.weights is None else "weights="
        problem = f"{option} needs all the data in the cache, about {show_size(need)}"
        if order.weights is None and order.lengths is None:
            way_out = f"Pass shuffle='blocks', which needs a few blocks at a time; or {way_out}"
        else:
            way_out = f"Select fewer rows; or {way_out}"
    else:
        if order.mixture is None:
            assert order.epoch_order.blocks is not None
            need = _in_use_on_host(node, plans, schedule, order.epoch_order.blocks)
        else:
            need = _in_use_by_mix(node, plans, order.mixture)
        problem = f"shuffle='blocks' mixes about {show_size(need)} at a time on this host"
        way_out = f"Write smaller shards or row groups; or {way_out}"
    if need > room:
        raise ValueError(
            f"{problem}, but the cache is limited to {show_size(limit)}, so the same "
            f"blocks would be fetched and decoded again and again. {way_out}."
        )
    return room - need


def _in_use_on_host(node: Node, plans: Plans, schedule: Schedule, blocks: Blocks) -> int:
    """Return the most bytes that this host's ranks have in use, among eight steps of an epoch."""
    order, boundaries = schedule.order, blocks.boundaries
    shuffle = BlockShuffle(blocks, seed=order.seed, epoch=0)

    def size_at(positions: Ids) -> int:
        used = shuffle.blocks_in_use(positions)
        return _size_of(node, plans, boundaries[used], boundaries[used + 1] - 1)

    ranks, most = 1, 0
    with contextlib.suppress(ValueError):  # If detection fails, the user has passed a `world=`.
        ranks = placement().local_size or 1
    for step in {order.steps_per_epoch * part // 8 for part in range(8)}:
        rows, offset = order.real_rows(step), step * order.global_batch_size
        need = size_at(np.arange(rows) + offset)
        if not order.size_changes:  # Otherwise a rank's slots may come to lie in any lane.
            slots = schedule.layout(order.real_rows(0), 0).slots
            need = min(need, size_at(slots[slots < rows] + offset) * ranks)
        most = max(most, need)
    return most


def _in_use_by_mix(node: Node, plans: Plans, mixture: Mixture) -> int:
    """Return the bytes in one window of each source."""
    total, count = 0, len(mixture.sources)
    for number, source in enumerate(mixture.sources):
        blocks = source.epoch_order.blocks
        assert blocks is not None
        used = BlockShuffle(blocks, seed=0, epoch=0).blocks_in_use(np.zeros(1, np.int64))
        firsts, lasts = blocks.boundaries[used], blocks.boundaries[used + 1] - 1
        total += _size_of(node, plans, firsts * count + number, lasts * count + number)  # as codes
    return total


def _size_of(node: Node, plans: Plans, firsts: Ids, lasts: Ids) -> int:
    """Return the bytes that some blocks take in the cache, given each one's first and last id."""
    # Each block adds 1 at its first piece and -1 after its last, so sums above 0 are in use.
    marks = {source: np.zeros(len(plan.boundaries), np.int64) for source, plan in plans.items()}
    for source, rows, ids in locate(node, np.concatenate([firsts, lasts])):
        if source in plans:
            pieces = plans[source].boundaries.searchsorted(ids, side="right") - 1
            ends = pieces[rows.argsort()].reshape(2, -1)
            np.add.at(marks[source], ends.min(axis=0), 1)
            np.add.at(marks[source], ends.max(axis=0) + 1, -1)
    in_use = {source: mark.cumsum()[:-1] > 0 for source, mark in marks.items()}
    return sum(int(plan.sizes[in_use[source]].sum()) for source, plan in plans.items())
