"""Keeping the cache ahead of a loader, and refusing an order that the cache cannot serve.

The order is known, so a thread walks it ahead of the loop and fetches each piece shortly before its
first row is due. That changes speed only: whatever the thread misses or fails on, the reader
fetches itself, and reports.
"""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np

from samerun._dataset.recipe.nodes import Node, locate
from samerun._order.block_shuffle import Blocks, BlockShuffle
from samerun._order.mixture import Mixture
from samerun._order.schedule import Order, Schedule
from samerun._order.seeds import Ids
from samerun._sources.base import CachePlan, Source
from samerun._storage.sizes import left_by_eviction, show_size
from samerun._storage.threads import is_exiting, map_in_threads, start_thread, thread_count
from samerun._world import placement

T = TypeVar("T")

_MOST_BYTES_AHEAD = 2 << 30
_MOST_ROWS_AHEAD = 1 << 22
# Each rank reads ahead into this part of the cache's spare room, since 8 may share the cache.
_SPARE_PARTS = 16
# A footer can understate a decoded size by this much. Nearer the limit, one piece is measured.
_WORST_ESTIMATE = 50


class Supply:
    def __init__(self, node: Node, plans: dict[Source, CachePlan], schedule: Schedule) -> None:
        self._node, self._plans = node, plans
        self._limit = min(plan.limit for plan in plans.values())
        self._room = left_by_eviction(self._limit)
        self._threads = thread_count(all(plan.is_local for plan in plans.values()))
        self._fetched: set[Source] = set()
        self._budget, self._fits = _MOST_BYTES_AHEAD, True
        if self._total() * _WORST_ESTIMATE > self._limit:
            self._plans = {source: _measured(plan) for source, plan in plans.items()}
        if self._total() > self._room:
            self._fits = False
            self._budget = min(self._budget, self._spare_room(schedule) // _SPARE_PARTS)

    @classmethod
    def of(cls, node: Node, schedule: Schedule) -> Supply | None:
        """Return None if the data needs no cache."""
        plans = {source: plan for source in node.sources() if (plan := source.cache_plan())}
        return cls(node, plans, schedule) if plans else None

    def ahead_of(
        self, items: Iterator[T], schedule: Schedule, start: int, stop: int
    ) -> Iterator[T]:
        """Yield one item for each step, and fetch for the steps that follow meanwhile."""
        if stop - start < 2 or (self._fits and len(self._fetched) == len(self._plans)):
            return items
        return self._while_fetching(items, copy.copy(schedule), start, stop)

    def _total(self) -> int:
        return sum(int(plan.sizes.sum()) for plan in self._plans.values())

    def _spare_room(self, schedule: Schedule) -> int:
        order = schedule.order
        if order.shuffle is False:
            return self._room
        way_out = "raise SAMERUN_CACHE_SIZE, with SAMERUN_CACHE_DIR on a disk that has the room"
        if order.shuffle is True:
            need = self._total() if order.mixture else self._size_of_all()
            problem = f"shuffle=True needs all the data in the cache, about {show_size(need)}"
            way_out = f"Pass shuffle='blocks', which needs a few blocks at a time; or {way_out}"
        else:
            if order.mixture is not None:
                need = self._blended_at_once(order.mixture)
            else:
                assert order.epoch_order.blocks is not None
                need = self._mixed_at_once(schedule, order.epoch_order.blocks)
            problem = f"shuffle='blocks' mixes about {show_size(need)} at a time on this host"
            way_out = f"Write smaller shards or row groups; or {way_out}"
        if need > self._room:
            raise ValueError(
                f"{problem}, but the cache is limited to {show_size(self._limit)}, so the same "
                f"blocks would be fetched and decoded again and again. {way_out}."
            )
        return self._room - need

    def _mixed_at_once(self, schedule: Schedule, blocks: Blocks) -> int:
        """Return the most bytes that this host's ranks have in use, at some steps of an epoch."""
        order, cuts = schedule.order, blocks.cuts
        lanes, most = BlockShuffle(blocks, seed=order.seed, epoch=0), 0
        ranks = 1
        with contextlib.suppress(ValueError):  # The user has passed a world for that reason.
            ranks = placement().local_size or 1
        for step in {order.steps_per_epoch * part // 8 for part in range(8)}:
            everyone = np.arange(order.real_rows(step)) + step * order.global_batch_size
            in_use = map(lanes.blocks_in_use, (schedule.positions(step), everyone))
            mine, whole = (self._size_of(cuts[each], cuts[each + 1] - 1) for each in in_use)
            most = max(most, min(mine * ranks, whole))
        return most

    def _blended_at_once(self, mixture: Mixture) -> int:
        """Return the bytes in one window of each source."""
        total, count = 0, len(mixture.sources)
        for number, strand in enumerate(mixture.sources):
            blocks = strand.epoch_order.blocks
            assert blocks is not None
            used = BlockShuffle(blocks, seed=0, epoch=0).blocks_in_use(np.zeros(1, np.int64))
            firsts, lasts = blocks.cuts[used], blocks.cuts[used + 1] - 1
            total += self._size_of(firsts * count + number, lasts * count + number)
        return total

    def _size_of_all(self) -> int:
        cuts = self._node.cuts()
        return self._size_of(cuts[:-1], cuts[1:] - 1)

    def _size_of(self, firsts: Ids, lasts: Ids) -> int:
        """Return the bytes that some blocks take in the cache, given each one's ends."""
        marks = {source: np.zeros(len(plan.cuts), np.int64) for source, plan in self._plans.items()}
        for source, rows, ids in locate(self._node, np.concatenate([firsts, lasts])):
            if source in self._plans:
                pieces = self._plans[source].cuts.searchsorted(ids, side="right") - 1
                ends = pieces[rows.argsort()].reshape(2, -1)
                np.add.at(marks[source], ends.min(axis=0), 1)
                np.add.at(marks[source], ends.max(axis=0) + 1, -1)
        return sum(int(p.sizes[marks[s].cumsum()[:-1] > 0].sum()) for s, p in self._plans.items())

    def _while_fetching(
        self, items: Iterator[T], schedule: Schedule, start: int, stop: int
    ) -> Iterator[T]:
        place = _Place(start)

        def fetch() -> None:
            with contextlib.suppress(Exception):
                self._fetch(self._due(schedule, start, stop, place), place)

        try:
            start_thread(fetch)
            for item, number in zip(items, schedule.numbers(start, stop), strict=False):
                place.step = number + 1
                yield item
        finally:
            place.is_over.set()

    def _due(
        self, schedule: Schedule, start: int, stop: int, place: _Place
    ) -> Iterator[list[tuple[int, CachePlan, int]]]:
        """Yield lists of (step, plan, piece), for each piece at its first use in an epoch."""
        known: dict[Source, Any] = {}
        epoch, per_epoch = -1, _steps_before_repeats(schedule.order)
        for first, ids, _ in schedule.chunks(start, stop):
            while (first - place.step) * ids.shape[1] > _MOST_ROWS_AHEAD and place.wait():
                pass
            now = (first - schedule.order.first_step) // per_epoch
            if not known or (not self._fits and now != epoch):
                epoch = now
                known = {source: plan.sizes == 0 for source, plan in self._plans.items()}
            due = []
            for source, rows, source_ids in locate(self._node, ids.ravel()):
                if (plan := self._plans.get(source)) is not None:
                    every = plan.cuts.searchsorted(source_ids, side="right") - 1
                    is_new = ~known[source][every]
                    pieces, at = np.unique(every[is_new], return_index=True)
                    known[source][pieces] = True
                    steps = first + rows[is_new][at] // ids.shape[1]
                    due += [
                        (s, plan, p) for s, p in zip(steps.tolist(), pieces.tolist(), strict=True)
                    ]
            yield sorted(due, key=lambda each: each[0])
            self._fetched = {source for source, pieces in known.items() if pieces.all()}
            if self._fits and len(self._fetched) == len(self._plans):
                return

    def _fetch(self, lists: Iterator[list[tuple[int, CachePlan, int]]], place: _Place) -> None:
        ahead: deque[tuple[int, int]] = deque()  # the step and size of what is not yet in use
        used, turn = 0, threading.Lock()

        def fetch(due: tuple[int, CachePlan, int]) -> None:
            nonlocal used
            step, plan, piece = due
            with turn:
                size = int(plan.sizes[piece])
                while True:
                    while ahead and ahead[0][0] < place.step:
                        used -= ahead.popleft()[1]
                    if used + size <= self._budget or step <= place.step or not place.wait():
                        break
                ahead.append((step, size))
                used += size
            # It gives 0 if the cache cannot take the piece, and then fetching ahead is wasted.
            if place.is_over.is_set() or (step >= place.step and not plan.fetch(piece)):
                raise InterruptedError

        for due in lists:
            if place.is_over.is_set() or is_exiting():
                return
            map_in_threads(fetch, due, self._threads)


class _Place:
    """Where the loop is. The thread polls it, so that the loop pays for no signal."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.is_over = threading.Event()

    def wait(self) -> bool:
        """Pause, and say whether the loop still runs."""
        if is_exiting():
            self.is_over.set()
        return not self.is_over.wait(0.02)


def _steps_before_repeats(order: Order) -> int:
    if order.mixture is None:
        return order.steps_per_epoch
    strands = order.mixture.sources
    rows = min(s.epoch_order.length / s.weight for s in strands) * sum(s.weight for s in strands)
    return max(1, int(rows) // order.global_batch_size)


def _measured(plan: CachePlan) -> CachePlan:
    piece = int(plan.sizes.argmax())
    if not (size := plan.fetch(piece)):
        return plan
    return plan._replace(sizes=np.ceil(plan.sizes * (size / plan.sizes[piece])).astype(np.int64))
