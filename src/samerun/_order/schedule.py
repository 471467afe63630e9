"""Which samples make up each step, and which of them are one rank's.

The global batch of a step depends on the `Order` alone. The rank only picks slots out of it, and
computes the ids of no others, so the cost per rank does not grow with the global batch. Only to
sort or shuffle within a step does each rank need all of the step's ids.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from samerun._order.epoch_order import IdsAt
from samerun._order.order import Order, Skips
from samerun._order.seeds import Ids

ENDLESS = 2**62
"""A step that is never reached."""

_IDS_AT_A_TIME = 16_384


class Round(NamedTuple):
    """Consecutive micro-batches of a step. Each rank in turn takes a *block* of `width` of them."""

    first: int
    stop: int
    width: int

    @property
    def places(self) -> range:
        """The first micro-batch of each block. The step's last block may be short."""
        return range(self.first, self.stop, self.width)

    @property
    def senders(self) -> int:
        """How many ranks have a block. They are the first ones."""
        return len(self.places)

    @property
    def passes(self) -> int:
        """The length of the longest block, which is rank 0's."""
        return min(self.width, self.stop - self.first)

    def block(self, rank: int) -> range:
        return range(self.first, self.stop)[rank * self.width : (rank + 1) * self.width]


class Dealing(NamedTuple):
    """Which rank gets which micro-batches. `Run` exchanges gradients once for each round."""

    block: int = 1
    is_pairwise: bool = False
    """If so, `block` is a power of two, and is halved where it would give a rank too many.

    Each block is then a subtree of the pairwise sum. There is a round for each binary digit 1 of a
    rank's even share, rounded up, and no rank gets more than that share.
    """

    def rounds(self, count: int, ranks: int) -> list[Round]:
        """Cut a step of `count` micro-batches into rounds.

        >>> Dealing(8, is_pairwise=True).rounds(14, ranks=3)
        [Round(first=0, stop=12, width=4), Round(first=12, stop=14, width=1)]
        """
        rounds, first, width = [], 0, self.block
        while first < count:
            if self.is_pairwise:
                share = -(-(count - first) // ranks)
                width = min(width, 1 << share.bit_length() - 1)
            rounds.append(Round(first, min(first + ranks * width, count), width))
            first += ranks * width
        return rounds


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
    positions: Ids | None = None  # under weights, where in the epoch each row was drawn


class Chunk(NamedTuple):
    """One rank's part of consecutive steps with one layout. Its tables have a row for each step."""

    first: int
    epoch: int
    index_in_epoch: int  # of the first step
    ids: Ids
    layout: ShareLayout
    positions: Ids | None  # as in a `Share`
    items: list[object] | None = None  # as in a `Share`; a stream's chunk has one step

    def shares(self) -> Iterator[Share]:
        first, epoch, index, table, layout, positions, items = self
        for later, ids in enumerate(table):
            drawn_at = None if positions is None else positions[later]
            yield Share(first + later, epoch, index + later, ids, layout, items, drawn_at)


class Schedule:
    """The steps of an `Order`, as one rank sees them."""

    def __init__(
        self, order: Order, micro_batch_size: int | None, per_round: int, rank: int, world_size: int
    ) -> None:
        self.order, self.micro_batch_size = order, micro_batch_size
        self.dealing = Dealing(per_round)
        self._latest: tuple[int, IdsAt] | None = None  # an epoch, and its shuffle
        self._set_rank(rank, world_size)

    def for_rank(self, rank: int, world_size: int) -> Self:
        """Return a copy for another rank, which keeps what is known about a stream's epochs."""
        other: Self = copy.copy(self)
        other._set_rank(rank, world_size)
        return other

    def dealt(self, dealing: Dealing) -> Self:
        """Return the schedule that deals the micro-batches in this way."""
        if dealing == self.dealing:
            return self
        other = self.for_rank(self._rank, self._world_size)
        other.dealing = dealing
        return other

    def unskipped(self) -> Self:
        """Return a schedule that has the skipped steps too."""
        other = copy.copy(self)
        if self.order.skips.pairs:
            other.order = replace(self.order, skips=Skips())
        return other

    def locate(self, number: int) -> tuple[int, int]:
        """Return a step's epoch, and its index there."""
        return self.order.epochs.locate(number)

    def real_rows(self, number: int) -> int:
        """Return the number of samples in a step. That of a stream may turn out to be lower."""
        order = self.order
        offset = order.offset(number, self.locate(number)[1])
        return min(order.sizes.at(number), order.epoch_order.length - offset)

    def epoch_stop(self, number: int) -> int:
        """Return the `stop` with which `shares` ends at the end of this step's epoch."""
        return self.known_epoch_stop(number)

    def known_epoch_stop(self, number: int) -> int:
        """Return the first step of the epoch after this step's, or `ENDLESS`."""
        if self.order.mixture is not None:
            return ENDLESS
        epochs = self.order.epochs
        return epochs.start_of(epochs.locate(number)[0] + 1)

    def numbers(self, start: int, stop: int) -> Iterator[int]:
        """Yield the steps in `range(start, stop)` that are not skipped."""
        return chain.from_iterable(self.order.skips.kept(start, stop))

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        """Yield this rank's share of each step that `numbers` yields."""
        return chain.from_iterable(map(Chunk.shares, self.chunks(start, stop)))

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield what `shares` does, many steps at a time."""
        order = self.order
        for steps in order.skips.kept(start, stop):
            start = steps.start
            while start < steps.stop:
                epoch, index = self.locate(start)
                size, offset = order.sizes.at(start), order.offset(start, index)
                rows_left = order.epoch_order.length - offset
                layout = self.layout(min(size, rows_left), start)
                width = size if order.rearranges_steps else max(1, len(layout.slots))
                same_size = min(steps.stop, order.sizes.next_change(start, ENDLESS)) - start
                count = max(1, min(_IDS_AT_A_TIME // width, same_size, rows_left // size))
                firsts = np.arange(offset, offset + count * size, size, dtype=np.int64)
                yield self._chunk(start, epoch, index, firsts[:, None], layout)
                start += count

    def rows_per_epoch(self) -> int:
        """Return this rank's rows in an epoch, padding included, at the last of the sizes."""
        order = self.order
        number, size = max(order.sizes.by_step.items())
        full, rest = divmod(order.epoch_order.length, size)
        rows = full * len(self.layout(size, number).slots) if full else 0
        if rest and order.last_batch != "drop":
            rows += len(self.layout(rest, number).slots)
        return rows

    def first_rows(self, number: int, count: int) -> Share:
        """Return up to `count` rows from the start of a step's global batch, of whichever rank."""
        (epoch, index), size = self.locate(number), self.real_rows(number)
        slots = np.arange(min(count, size), dtype=np.int64)
        layout = ShareLayout(size, slots, (MicroSpan(0, 0, len(slots)),))
        firsts = np.array([[self.order.offset(number, index)]], np.int64)
        return next(self._chunk(number, epoch, index, firsts, layout).shares())

    def first_ids(self, number: int, count: int) -> Ids:
        return self.first_rows(number, count).ids

    def micro_batch_count(self, size: int, number: int = 0) -> int:
        """Return the micro-batches in a step of `size` samples. Without any, return its rows."""
        return -(-self.order.slot_count(size, number) // (self.micro_batch_size or 1))

    def micro_indices(self, count: int) -> list[int]:
        """Return this rank's micro-batches in a step that has `count` of them."""
        rounds = self.dealing.rounds(count, self._world_size)
        return [index for each in rounds for index in each.block(self._rank)]

    def busy_ranks(self, size: int, number: int) -> int:
        """Return how many ranks a step of `size` samples has rows for."""
        count, ranks = self.micro_batch_count(size, number), self._world_size
        first_round = self.dealing.rounds(min(count, ranks * self.dealing.block), ranks)[:1]
        return sum(each.senders for each in first_round)

    def layout(self, size: int, number: int) -> ShareLayout:
        """Return this rank's part of step `number`, if that has `size` samples."""
        shape = size, self.order.slot_count(size, number)
        if shape not in self._layouts:
            self._layouts[shape] = self._layout(*shape)
        return self._layouts[shape]

    def _set_rank(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._layouts: dict[tuple[int, int], ShareLayout] = {}

    def _chunk(self, first: int, epoch: int, index: int, firsts: Ids, layout: ShareLayout) -> Chunk:
        """Return the steps that begin at the positions in the column `firsts`."""
        order, (size, slots, _) = self.order, layout
        if order.rearranges_steps:
            whole = firsts + np.arange(size)
            ids = self._ids(epoch, whole)
            columns = order.arrangement(whole, ids).take(slots % size, axis=1)
            columns = np.where(slots < size, columns, slots % size)  # Padding stays as it was.
            ids, positions = np.take_along_axis(ids, columns, axis=1), firsts + columns
        else:
            positions = layout.positions(firsts)
            ids = self._ids(epoch, positions)
        return Chunk(first, epoch, index, ids, layout, None if order.weights is None else positions)

    def _ids(self, epoch: int, positions: Ids) -> Ids:
        order = self.order
        if not order.shuffle and order.mixture is None:
            return positions
        latest = self._latest  # Read once, since a prefetching thread may replace it.
        if latest is None or latest[0] != epoch:
            self._latest = latest = epoch, order.ids_at(epoch)
        return latest[1](positions)

    def _layout(self, size: int, rows: int) -> ShareLayout:
        """Return the layout of a step with `size` samples, and `rows` with its padding."""
        if self.micro_batch_size is None:
            # Contiguous, not strided: row order must survive a change of world size.
            start = rows * self._rank // self._world_size
            stop = rows * (self._rank + 1) // self._world_size
            whole = (MicroSpan(self._rank, 0, stop - start),) if stop > start else ()
            return ShareLayout(size, np.arange(start, stop, dtype=np.int64), whole)
        mine = self.micro_indices(-(-rows // self.micro_batch_size))
        return self._layout_of_micro_batches(size, rows, mine, self.micro_batch_size)

    @staticmethod
    def _layout_of_micro_batches(
        size: int, rows: int, indices: list[int], width: int
    ) -> ShareLayout:
        slots = (np.array(indices, np.int64)[:, None] * width + np.arange(width)).ravel()
        slots = slots[slots < rows]
        spans = [
            MicroSpan(index, i * width, min((i + 1) * width, len(slots)))
            for i, index in enumerate(indices)
        ]
        return ShareLayout(size, slots, tuple(spans))
