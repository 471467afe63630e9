"""How much of the disk cache an order needs at a time, and refusing one that needs more.

A cache that is too small for the order would fetch and decode the same blocks again and again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from samerun._dataset.recipe.nodes import Node, locate
from samerun._order.block_shuffle import Blocks, BlockShuffle
from samerun._order.mixture import Mixture
from samerun._order.schedule import Schedule
from samerun._order.seeds import Ids
from samerun._sources.base import CachePlan, Source
from samerun._storage.sizes import left_by_eviction, show_size
from samerun._world import placement

Plans = Mapping[Source, CachePlan]


def total_size(plans: Plans) -> int:
    return sum(int(plan.sizes.sum()) for plan in plans.values())


def spare_room(node: Node, plans: Plans, schedule: Schedule, limit: int) -> int:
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
            need = total_size(plans)
        problem = f"shuffle=True needs all the data in the cache, about {show_size(need)}"
        way_out = f"Pass shuffle='blocks', which needs a few blocks at a time; or {way_out}"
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
        all_ranks = np.arange(order.real_rows(step)) + step * order.global_batch_size
        most = max(most, min(size_at(schedule.positions(step)) * ranks, size_at(all_ranks)))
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
