"""Which samples make up each step, and which of them are one rank's.

The global batch of a step depends on the `Order` alone. The rank only picks slots out of it, and
computes the ids of no others, so the cost per rank does not grow with the global batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from samerun._order.lanes import Blocks, LaneOrder
from samerun._order.permutation import Permutation
from samerun._order.seeds import Ids

Shuffle = bool | Literal["blocks"]
LastBatch = Literal["keep", "pad", "drop"]

_IDS_AT_A_TIME = 16_384


@dataclass(frozen=True, kw_only=True)
class Order:
    """Everything that decides the global batches."""

    length: int
    global_batch_size: int
    shuffle: Shuffle
    seed: int
    last_batch: LastBatch
    blocks: Blocks | None = None
    """Set for the block shuffle."""

    @cached_property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.length, self.global_batch_size)
        return full + (rest > 0 and self.last_batch != "drop")

    def real_rows(self, index: int) -> int:
        """Return the number of samples in an epoch's `index`-th step."""
        return min(self.global_batch_size, self.length - index * self.global_batch_size)

    def slot_count(self, index: int) -> int:
        """Return the number of rows in an epoch's `index`-th step, filler included."""
        return self.global_batch_size if self.last_batch == "pad" else self.real_rows(index)


class Cut(NamedTuple):
    """A micro-batch: its number in the global batch, and where it lies in the rank's rows."""

    micro_index: int
    start: int
    stop: int


class Layout(NamedTuple):
    """One rank's part of a global batch of some size."""

    size: int  # real rows in the global batch
    slots: Ids
    cuts: tuple[Cut, ...]


class Share(NamedTuple):
    """One rank's part of one step."""

    number: int
    epoch: int
    ids: Ids
    layout: Layout


class Schedule:
    """The steps of an `Order`, as one rank sees them."""

    def __init__(
        self, order: Order, *, micro_batch_size: int | None, rank: int, world_size: int
    ) -> None:
        self.order = order
        self.micro_batch_size = micro_batch_size
        self._rank = rank
        self._world_size = world_size
        self._full = self._layout(0)
        self._last = self._layout(order.steps_per_epoch - 1)
        self._permutation: tuple[int, Permutation | LaneOrder] | None = None

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        """Yield this rank's share of the steps in `range(start, stop)`."""
        for first, chunk, layout in self.chunks(start, stop):
            epoch = first // self.order.steps_per_epoch
            for number, ids in enumerate(chunk, first):
                yield Share(number, epoch, ids, layout)

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, Ids, Layout]]:
        """Yield runs of like steps: the first one's number, a row of ids for each, their layout."""
        per_epoch = self.order.steps_per_epoch
        at_a_time = max(1, _IDS_AT_A_TIME // max(1, len(self._full.slots)))
        while start < stop:
            epoch, index = divmod(start, per_epoch)
            layout = self._last if index == per_epoch - 1 else self._full
            count = max(1, min(at_a_time, stop - start, per_epoch - 1 - index))
            firsts = np.arange(index, index + count, dtype=np.int64) * self.order.global_batch_size
            # Slots past the real rows are filler, which repeats the batch from its start.
            positions = firsts[:, None] + layout.slots % layout.size
            yield start, self._ids(epoch, positions), layout
            start += count

    def positions(self, index: int) -> Ids:
        """Return the places in an epoch of this rank's real rows of its `index`-th step."""
        slots = self._full.slots
        return slots[slots < self.order.real_rows(index)] + index * self.order.global_batch_size

    def rows_per_epoch(self) -> int:
        return len(self._full.slots) * (self.order.steps_per_epoch - 1) + len(self._last.slots)

    def first_ids(self, number: int, count: int) -> Ids:
        """Return up to `count` ids from the start of a step's global batch, whoever owns them."""
        epoch, index = divmod(number, self.order.steps_per_epoch)
        slots = np.arange(min(count, self.order.real_rows(index)), dtype=np.int64)
        return self._ids(epoch, slots + index * self.order.global_batch_size)

    def micro_batch_count(self, number: int) -> int:
        """Return how many parts a step has to hand out: micro-batches, or else single rows."""
        rows = self.order.slot_count(number % self.order.steps_per_epoch)
        return -(-rows // (self.micro_batch_size or 1))

    def _ids(self, epoch: int, positions: Ids) -> Ids:
        if not self.order.shuffle:
            return positions
        cached = self._permutation
        if cached is None or cached[0] != epoch:
            seed, blocks = self.order.seed, self.order.blocks
            if blocks is None:
                cached = epoch, Permutation(self.order.length, seed=seed, epoch=epoch)
            else:
                cached = epoch, LaneOrder(blocks, seed=seed, epoch=epoch)
            self._permutation = cached
        return cached[1](positions)

    def _layout(self, index: int) -> Layout:
        rows, size = self.order.slot_count(index), self.order.real_rows(index)
        if self.micro_batch_size is None:
            # Contiguous, not strided: row order must survive a change of world size.
            start = rows * self._rank // self._world_size
            stop = rows * (self._rank + 1) // self._world_size
            whole = (Cut(self._rank, 0, stop - start),) if stop > start else ()
            return Layout(size, np.arange(start, stop, dtype=np.int64), whole)
        width = self.micro_batch_size
        mine = range(self._rank, self.micro_batch_count(index), self._world_size)
        slots = (np.array(mine, np.int64)[:, None] * width + np.arange(width)).ravel()
        slots = slots[slots < rows]
        cuts = (Cut(m, i * width, min((i + 1) * width, len(slots))) for i, m in enumerate(mine))
        return Layout(size, slots, tuple(cuts))
