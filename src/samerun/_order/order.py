"""What decides the global batches. It is the same on every rank, and holds no position."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal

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
    """Whether the sizes came as a dict, even of one size. A resume may then change later ones."""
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
        """Whether all epochs are sure to have `steps_per_epoch` steps, which is then `len()`."""
        return self.kind == "dataset" and not self.has_size_dict

    @cached_property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch, at the size of step 0."""
        full, rest = divmod(self.epoch_order.length, self.global_batch_size)
        return full + 1 if rest and self.last_batch != "drop" else full

    @property
    def can_be_short(self) -> bool:
        """Whether an epoch's last step may have fewer samples than its size."""
        if self.kind == "dataset" and not self.size_changes:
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
