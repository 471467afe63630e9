"""Which samples make up each step, and which of them are one rank's.

The global batch of a step depends on the `Order` alone. The rank only picks slots out of it, and
computes the ids of no others, so the cost per rank does not grow with the global batch. Only to
sort or shuffle within a step does each rank need all of the step's ids.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from samerun._order.epoch_order import EpochOrder, IdsAt, Shuffle
from samerun._order.lengths import Lengths
from samerun._order.mixture import Mixture, MixtureOrder
from samerun._order.permutation import hashes
from samerun._order.seeds import Ids
from samerun._order.sizes import Epochs, Sizes
from samerun._order.weights import Weights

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
    """The size of step 0, and of every step unless there are `size_changes`."""
    shuffle: Shuffle
    seed: int
    last_batch: LastBatch
    mixture: Mixture | None = None
    first_step: int = 0
    """The step at which `epoch_order.first_epoch` begins."""
    skips: Skips = field(default_factory=Skips)
    size_changes: tuple[tuple[int, int], ...] = ()
    """Each later step whose size differs from the one before, with that size."""
    has_size_dict: bool = False
    """Whether the sizes came as a dict, even of one size. A resume is stricter with an integer."""
    weights: Weights | None = None
    """If set, epochs are drawn and not permuted, and `shuffle` is True."""
    lengths: Lengths | None = None
    shuffle_within_step: bool = False

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes([(0, self.global_batch_size), *self.size_changes])

    @cached_property
    def epochs(self) -> Epochs:
        data, drops = self.epoch_order, self.last_batch == "drop"
        return Epochs(self.sizes, data.length, drops, self.first_step, data.first_epoch)

    @property
    def has_equal_epochs(self) -> bool:
        """Whether every epoch has `steps_per_epoch` steps, of which the last has `last_rows`."""
        return self.kind == "dataset" and not self.size_changes

    @cached_property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch, at the size of step 0."""
        full, rest = divmod(self.epoch_order.length, self.global_batch_size)
        return full + 1 if rest and self.last_batch != "drop" else full

    @property
    def can_be_short(self) -> bool:
        """Whether an epoch's last step may have fewer samples than its size."""
        if self.has_equal_epochs:
            return self.epoch_order.length % self.global_batch_size > 0
        return self.kind != "mix"

    @property
    def rearranges_steps(self) -> bool:
        """Whether a step's rows are in another order than their positions in the epoch."""
        return self.lengths is not None or self.shuffle_within_step

    @property
    def earliest_step(self) -> int:
        """The first step that this order knows. Earlier ones ran on other data or options."""
        return self.mixture.first_step if self.mixture else self.first_step

    @property
    def last_rows(self) -> int:
        """The number of samples in an epoch's last step, at the size of step 0."""
        return self.real_rows(self.steps_per_epoch - 1)

    def starting_at(self, step: int, epoch: int) -> Order:
        """Return this order with the start of `epoch` at `step`."""
        epoch_order = replace(self.epoch_order, first_epoch=epoch)
        return replace(self, epoch_order=epoch_order, first_step=step)

    def ids_at(self, epoch: int) -> IdsAt:
        """Return a shuffled epoch's function from positions to ids; for a `Mix`, to codes."""
        if self.weights is not None:
            return partial(self.weights.draw, self.seed, epoch)
        if self.mixture is None:
            return self.epoch_order.shuffled(self.seed, epoch)
        first_position = self.sizes.rows(0, self.mixture.first_step)
        return MixtureOrder(self.mixture, bool(self.shuffle), self.seed, first_position)

    def arrangement(self, positions: Ids, ids: Ids) -> Ids:
        """Return which column each slot takes, given whole global batches as a table's rows."""
        keys: list[NDArray[np.generic]] = []  # The last decides first, and ties keep their order.
        if self.shuffle_within_step:
            keys.append(hashes(positions, "within step", self.seed))
        if self.lengths is not None:
            keys.append(self.lengths.of(ids))
        columns: Ids = np.lexsort(keys)
        return columns

    def offset(self, number: int, index: int) -> int:
        """Return the position in its epoch at which a step begins, given its index there."""
        return self.sizes.rows(number - index, number)

    def real_rows(self, index: int) -> int:
        """Return the number of samples in an epoch's `index`-th step, at the size of step 0."""
        size = self.global_batch_size
        return min(size, self.epoch_order.length - index * size)

    def slot_count(self, size: int, number: int = 0) -> int:
        """Return the rows of step `number`, padding included, if it has `size` samples."""
        return self.sizes.at(number) if self.last_batch == "pad" else size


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
    ids: Ids
    layout: ShareLayout
    positions: Ids | None  # as in a `Share`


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
        return chain.from_iterable(map(self.shares_in, self.chunks(start, stop)))

    def shares_in(self, chunk: Chunk) -> Iterator[Share]:
        first, table, layout, positions = chunk
        epoch, index = self.locate(first)
        for later, ids in enumerate(table):
            drawn_at = None if positions is None else positions[later]
            yield Share(first + later, epoch, index + later, ids, layout, None, drawn_at)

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
                alike = min(steps.stop, order.sizes.next_change(start, ENDLESS)) - start
                count = max(1, min(_IDS_AT_A_TIME // width, alike, rows_left // size))
                firsts = np.arange(count, dtype=np.int64) * size + offset
                yield self._chunk(start, epoch, firsts[:, None], layout)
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
        return next(self.shares_in(self._chunk(number, epoch, firsts, layout)))

    def first_ids(self, number: int, count: int) -> Ids:
        return self.first_rows(number, count).ids

    def micro_batch_count(self, size: int, number: int = 0) -> int:
        """Return the micro-batches in a step of `size` samples. Without any, return its rows."""
        return -(-self.order.slot_count(size, number) // (self.micro_batch_size or 1))

    def micro_indices(self, count: int) -> list[int]:
        """Return this rank's micro-batches: m goes to rank (m // per_round) % world_size."""
        width = self.per_round
        firsts = range(self._rank * width, count, self._world_size * width)
        return [index for first in firsts for index in range(first, min(first + width, count))]

    def busy_ranks(self, size: int, number: int) -> int:
        """Return how many ranks a step of `size` samples has rows for, at most."""
        return -(-self.micro_batch_count(size, number) // self.per_round)

    def layout(self, size: int, number: int) -> ShareLayout:
        """Return this rank's part of step `number`, if that has `size` samples."""
        shape = size, self.order.slot_count(size, number)
        if shape not in self._layouts:
            self._layouts[shape] = self._layout(*shape)
        return self._layouts[shape]

    def _set_rank(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._layouts: dict[tuple[int, int], ShareLayout] = {}

    def _chunk(self, first: int, epoch: int, firsts: Ids, layout: ShareLayout) -> Chunk:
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
        return Chunk(first, ids, layout, None if order.weights is None else positions)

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
