"""Steps that a run leaves out. The others keep their numbers, and so their batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Skips:
    """Sorted (start, stop) pairs that neither touch nor overlap.

    >>> list(Skips.of([range(3, 5), range(2, 4)]).kept(0, 9))
    [range(0, 2), range(5, 9)]
    """

    pairs: tuple[tuple[int, int], ...] = ()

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
