"""Global batch sizes that change from step to step, and where the epochs then begin.

Each step takes the next samples of its epoch, as many as its size. While the size stays the same,
that is a division, so any step is found by a search among the changes of size.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

_FIRST_STEP, _EPOCH = attrgetter("first_step"), attrgetter("epoch")


class Sizes:
    """The size of every step, from ascending (first step, size) pairs that begin with step 0.

    >>> sizes = Sizes([(0, 2), (3, 10)])
    >>> sizes.at(2), sizes.at(3), sizes.rows(1, 5)
    (2, 10, 24)
    """

    def __init__(self, pairs: Iterable[Sequence[int]]) -> None:
        self.by_step = {pair[0]: pair[1] for pair in pairs}
        self._steps, self._sizes = list(self.by_step), list(self.by_step.values())
        rows = ((stop - step) * self.by_step[step] for step, stop in pairwise(self._steps))
        self._rows_before = [0, *accumulate(rows)]

    def __str__(self) -> str:
        return str(self.by_step if len(self._steps) > 1 else self._sizes[0])

    def at(self, step: int) -> int:
        return self._sizes[bisect_right(self._steps, step) - 1]

    def rows(self, start: int, stop: int) -> int:
        """Return the sum of the sizes of the steps in `range(start, stop)`."""
        return self._rows_until(stop) - self._rows_until(start)

    def next_change(self, step: int, default: int) -> int:
        """Return the first later step that has another size."""
        later = bisect_right(self._steps, step)
        return self._steps[later] if later < len(self._steps) else default

    def first_difference(self, other: Sizes) -> int | None:
        """Return the first step whose size is another one there."""
        steps = sorted({*self.by_step, *other.by_step})
        return next((step for step in steps if self.at(step) != other.at(step)), None)

    def _rows_until(self, step: int) -> int:
        last = bisect_right(self._steps, step) - 1
        return self._rows_before[last] + (step - self._steps[last]) * self._sizes[last]


class _Stretch(NamedTuple):
    """Steps of one size. The first few of them finish the epoch that they find under way."""

    first_step: int
    epoch: int
    steps_done: int  # of that epoch
    steps_left: int  # of that epoch, were the size to stay
    steps_per_epoch: int


class Epochs:
    """Which steps make up each epoch of `length` samples, from `first_step` on.

    With `drops`, an epoch ends before a step that its remaining samples cannot fill.

    >>> epochs = Epochs(Sizes([(0, 2), (3, 5)]), 10, drops=False)
    >>> epochs.locate(3), epochs.locate(4), epochs.start_of(2)
    ((0, 3), (1, 0), 6)
    """

    def __init__(
        self, sizes: Sizes, length: int, drops: bool, first_step: int = 0, first_epoch: int = 0
    ) -> None:
        def steps_in(rows: int, size: int) -> int:
            return max(0, rows // size if drops else -(-rows // size))

        per_epoch = steps_in(length, sizes.at(first_step))
        self._stretches = [_Stretch(first_step, first_epoch, 0, per_epoch, per_epoch)]
        for step, size in sizes.by_step.items():
            if step > first_step:
                epoch, index = self.locate(step - 1)
                left = steps_in(length - sizes.rows(step - 1 - index, step), size)
                per_epoch = steps_in(length, size)
                self._stretches.append(_Stretch(step, epoch, index + 1, left, per_epoch))

    def locate(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and its index there."""
        later = bisect_right(self._stretches, step, lo=1, key=_FIRST_STEP)
        first, epoch, done, left, per_epoch = self._stretches[later - 1]
        if 0 <= step - first < left:
            return epoch, done + step - first
        epochs, index = divmod(step - first - left, per_epoch)
        return epoch + 1 + epochs, index

    def start_of(self, epoch: int) -> int:
        """Return an epoch's first step. Before the first epoch, it is below `first_step`."""
        stretch = self._stretches[bisect_left(self._stretches, epoch, lo=1, key=_EPOCH) - 1]
        whole_epochs = epoch - stretch.epoch - 1
        return stretch.first_step + stretch.steps_left + whole_epochs * stretch.steps_per_epoch
