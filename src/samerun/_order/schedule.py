"""Which samples make up each step, and which of them are one rank's.

The global batch of a step depends on the `Order` alone. The rank only picks slots out of it, and
computes the ids of no others, so the cost per rank does not grow with the global batch.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, starmap
from typing import Literal, NamedTuple, Self

import numpy as np

from samerun._order.epoch_order import EpochOrder, IdsAt, Shuffle
from samerun._order.mixture import Mixture, MixtureOrder
from samerun._order.seeds import Ids

LastBatch = Literal["keep", "pad", "drop"]
Kind = Literal["dataset", "mix", "stream"]

ENDLESS = 2**62
"""A step that is never reached."""

_IDS_AT_A_TIME = 16_384


@dataclass(frozen=True)
class Skips:
    """Steps that a run leaves out. The others keep their numbers, and so their batches.

    >>> list(Skips.of([range(3, 5), range(2, 4)]).kept(0, 9))
    [range(0, 2), range(5, 9)]
    """

    pairs: tuple[tuple[int, int], ...] = ()  # (start, stop), sorted; none touch or overlap

    @classmethod
    def of(cls, ranges: Iterable[range]) -> Skips:
        pairs: list[tuple[int, int]] = []
        for start, stop in sorted((each.start, each.stop) for each in ranges if each):
            if pairs and start <= pairs[-1][1]:
                pairs[-1] = pairs[-1][0], max(stop, pairs[-1][1])
            else:
                pairs.append((start, stop))
        return cls(tuple(pairs))

    def before(self, step: int) -> list[list[int]]:
        """Return the ranges up to `step`, as a state stores them."""
        return [[start, min(stop, step)] for start, stop in self.pairs if start < step]

    def first_kept(self, step: int) -> int:
        """Return `step`, or the next one that is not left out."""
        for start, stop in self.pairs:
            if start <= step < stop:
                return stop
        return step

    def kept(self, start: int, stop: int) -> Iterator[range]:
        """Yield the parts of `range(start, stop)` that are not left out."""
        for first, after in (*self.pairs, (stop, stop)):
            if steps := range(start, min(first, stop)):
                yield steps
            start = max(start, after)


@dataclass(frozen=True)
class Order:
    """Everything that decides the global batches.

    A `Mix` counts as one epoch that is too long to finish. A `Stream` has such a length here too,
    and its schedule finds the real end of each epoch by reading.
    """

    kind: Kind
    epoch_order: EpochOrder
    global_batch_size: int
    shuffle: Shuffle
    seed: int
    last_batch: LastBatch
    mixture: Mixture | None = None
    first_step: int = 0
    """The step at which `epoch_order.first_epoch` begins."""
    skips: Skips = field(default_factory=Skips)

    @cached_property
    def steps_per_epoch(self) -> int:
        full, rest = divmod(self.epoch_order.length, self.global_batch_size)
        return full + 1 if rest and self.last_batch != "drop" else full

    @property
    def earliest_step(self) -> int:
        """The first step that this order knows. Earlier ones ran on other data or options."""
        return self.mixture.first_step if self.mixture else self.first_step

    @property
    def last_rows(self) -> int:
        """The number of samples in an epoch's last step."""
        return self.real_rows(self.steps_per_epoch - 1)

    def starting_at(self, step: int, epoch: int) -> Order:
        """Return this order with the start of `epoch` at `step`."""
        epoch_order = replace(self.epoch_order, first_epoch=epoch)
        return replace(self, epoch_order=epoch_order, first_step=step)

    def ids_at(self, epoch: int) -> IdsAt:
        """Return a shuffled epoch's function from positions to ids; for a `Mix`, to codes."""
        if self.mixture is None:
            return self.epoch_order.shuffled(self.seed, epoch)
        first_position = self.mixture.first_step * self.global_batch_size
        return MixtureOrder(self.mixture, bool(self.shuffle), self.seed, first_position)

    def real_rows(self, index: int) -> int:
        """Return the number of samples in an epoch's `index`-th step."""
        size = self.global_batch_size
        return min(size, self.epoch_order.length - index * size)

    def slot_count(self, size: int) -> int:
        """Return the number of rows in a step of `size` samples, padding included."""
        return self.global_batch_size if self.last_batch == "pad" else size


class MicroSpan(NamedTuple):
    """A micro-batch: its number in the global batch, and where it lies in the rank's rows."""

    micro_index: int
    start: int
    stop: int


class ShareLayout(NamedTuple):
    """One rank's slots of a global batch of some size, and its micro-batches among them."""

    size: int  # real rows in the global batch
    slots: Ids
    spans: tuple[MicroSpan, ...]

    def positions(self, first: int | Ids) -> Ids:
        """Return each slot's position in the epoch, given that of the global batch's first row.

        Slots past the real rows are padding, which repeats the batch from its start.
        """
        return first + self.slots % self.size


class Share(NamedTuple):
    """One rank's part of one step."""

    number: int
    epoch: int
    index_in_epoch: int
    ids: Ids
    layout: ShareLayout
    items: list[object] | None = None  # a stream's raw items for the whole global batch


class Schedule:
    """The steps of an `Order`, as one rank sees them."""

    def __init__(
        self, order: Order, micro_batch_size: int | None, per_round: int, rank: int, world_size: int
    ) -> None:
        self.order, self.micro_batch_size = order, micro_batch_size
        self.per_round = per_round  # consecutive micro-batches that go to one rank
        self._latest: tuple[int, IdsAt] | None = None  # an epoch, and its shuffle
        self._set_rank(rank, world_size)

    def for_rank(self, rank: int, world_size: int) -> Self:
        """Return a copy for another rank, which keeps what is known about a stream's epochs."""
        other: Self = copy.copy(self)
        other._set_rank(rank, world_size)
        return other

    def unskipped(self) -> Self:
        """Return a schedule that has the skipped steps too."""
        other = copy.copy(self)
        other.order = replace(self.order, skips=Skips())
        return other

    def locate(self, number: int) -> tuple[int, int]:
        """Return a step's epoch, and its index there."""
        epochs, index = divmod(number - self.order.first_step, self.order.steps_per_epoch)
        return self.order.epoch_order.first_epoch + epochs, index

    def epoch_stop(self, number: int) -> int:
        """Return the `stop` with which `shares` ends at the end of this step's epoch."""
        return self.known_epoch_stop(number)

    def known_epoch_stop(self, number: int) -> int:
        """Return the first step of the epoch after this step's, or `ENDLESS`."""
        order = self.order
        if order.mixture is not None:
            return ENDLESS
        return number + order.steps_per_epoch - (number - order.first_step) % order.steps_per_epoch

    def numbers(self, start: int, stop: int) -> Iterator[int]:
        """Yield the steps in `range(start, stop)` that are not skipped."""
        return chain.from_iterable(self.order.skips.kept(start, stop))

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        """Yield this rank's share of each step that `numbers` yields."""
        return chain.from_iterable(starmap(self.shares_in, self.chunks(start, stop)))

    def shares_in(self, first: int, table: Ids, layout: ShareLayout) -> Iterator[Share]:
        epoch, index = self.locate(first)
        for later, ids in enumerate(table):
            yield Share(first + later, epoch, index + later, ids, layout)

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, Ids, ShareLayout]]:
        """Yield runs of steps with one layout, as (first step, ids by step, layout)."""
        per_epoch, size = self.order.steps_per_epoch, self.order.global_batch_size
        at_a_time = max(1, _IDS_AT_A_TIME // max(1, len(self._full.slots)))
        for steps in self.order.skips.kept(start, stop):
            start = steps.start
            while start < steps.stop:
                epoch, index = self.locate(start)
                layout = self._last if index == per_epoch - 1 else self._full
                count = max(1, min(at_a_time, steps.stop - start, per_epoch - 1 - index))
                firsts = np.arange(index, index + count, dtype=np.int64) * size
                yield start, self._ids(epoch, layout.positions(firsts[:, None])), layout
                start += count

    def positions(self, index: int) -> Ids:
        """Return the positions in an epoch of this rank's real rows of its `index`-th step."""
        slots = self._full.slots
        return slots[slots < self.order.real_rows(index)] + index * self.order.global_batch_size

    def rows_per_epoch(self) -> int:
        """Return this rank's rows in an epoch, padding included."""
        return len(self._full.slots) * (self.order.steps_per_epoch - 1) + len(self._last.slots)

    def first_ids(self, number: int, count: int) -> Ids:
        """Return up to `count` ids from the start of a step's global batch, of whichever rank."""
        epoch, index = self.locate(number)
        slots = np.arange(min(count, self.order.real_rows(index)), dtype=np.int64)
        return self._ids(epoch, slots + index * self.order.global_batch_size)

    def micro_batch_count(self, size: int) -> int:
        """Return the micro-batches in a step of `size` samples. Without any, return its rows."""
        return -(-self.order.slot_count(size) // (self.micro_batch_size or 1))

    def micro_indices(self, count: int) -> list[int]:
        """Return this rank's micro-batches: m goes to rank (m // per_round) % world_size."""
        width = self.per_round
        firsts = range(self._rank * width, count, self._world_size * width)
        return [index for first in firsts for index in range(first, min(first + width, count))]

    def busy_ranks(self, size: int) -> int:
        """Return how many ranks a step of `size` samples has rows for, at most."""
        return -(-self.micro_batch_count(size) // self.per_round)

    def layout(self, size: int) -> ShareLayout:
        return self._full if size == self._full.size else self._layout(size)

    def _set_rank(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._full = self._layout(self.order.real_rows(0))
        self._last = self._layout(self.order.last_rows)

    def _ids(self, epoch: int, positions: Ids) -> Ids:
        order = self.order
        if not order.shuffle and order.mixture is None:
            return positions
        latest = self._latest  # Read once, since a prefetching thread may replace it.
        if latest is None or latest[0] != epoch:
            self._latest = latest = epoch, order.ids_at(epoch)
        return latest[1](positions)

    def _layout(self, size: int) -> ShareLayout:
        rows = self.order.slot_count(size)
        if self.micro_batch_size is None:
            # Contiguous, not strided: row order must survive a change of world size.
            start = rows * self._rank // self._world_size
            stop = rows * (self._rank + 1) // self._world_size
            whole = (MicroSpan(self._rank, 0, stop - start),) if stop > start else ()
            return ShareLayout(size, np.arange(start, stop, dtype=np.int64), whole)
        mine = self.micro_indices(self.micro_batch_count(size))
        return self._layout_of_micro_batches(size, mine, self.micro_batch_size)

    def _layout_of_micro_batches(self, size: int, indices: list[int], width: int) -> ShareLayout:
        slots = (np.array(indices, np.int64)[:, None] * width + np.arange(width)).ravel()
        slots = slots[slots < self.order.slot_count(size)]
        spans = [
            MicroSpan(index, i * width, min((i + 1) * width, len(slots)))
            for i, index in enumerate(indices)
        ]
        return ShareLayout(size, slots, tuple(spans))
