"""The endless order of a `Mix`: which source fills each position, and with which of its samples.

The sources, sorted by name, are halved recursively into a binary tree. Each node divides its
positions between its two children by Bresenham's line algorithm, within one position of the weights
over any range. So with k sources, any range of positions is within ceil(log2 k) samples of the
weights, and any position is computed without the earlier ones.

A sample of a `Mix` is one integer, its *code*: `source + k * (epoch * length + id)`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from samerun._order.epoch_order import EpochOrder, IdsAt
from samerun._order.seeds import Ids, source_seed

FINEST = 2**31
"""No share is finer than one in this many, so that products stay within 64 bits."""

# The left side's share as a numerator and a denominator, and the two sides; or a source's number.
Tree = tuple[int, int, "Tree", "Tree"] | int


@dataclass(frozen=True)
class MixSource:
    """One source, as it stood when the mixture began: `offset` samples into its first epoch."""

    name: str
    weight: float
    epoch_order: EpochOrder
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class Mixture:
    sources: tuple[MixSource, ...]
    """Sorted by name."""
    first_step: int = 0
    """The step at which these weights began."""
    inactive: Mapping[str, Any] = field(default_factory=dict)
    """The saved states of removed sources, from which they resume if they are added again."""

    @cached_property
    def tree(self) -> Tree:
        return tree_of([source.weight for source in self.sources])


def tree_of(weights: Sequence[float], first: int = 0) -> Tree:
    """Return the tree, which is the same for weights in equal proportions.

    >>> tree_of([3, 1]) == tree_of([0.3, 0.1]) == (3, 4, 0, 1)
    True
    """
    if len(weights) == 1:
        return first
    half, exact = len(weights) // 2, list(map(Fraction, weights))
    share = (sum(exact[:half], Fraction()) / sum(exact)).limit_denominator(FINEST)
    sides = tree_of(weights[:half], first), tree_of(weights[half:], first + half)
    return share.numerator, share.denominator, *sides


def counts(tree: Tree, positions: int) -> list[int]:
    """Return how many of the first `positions` each source fills."""
    if isinstance(tree, int):
        return [positions]
    numerator, denominator, left, right = tree
    on_left = (positions * numerator + denominator // 2) // denominator
    return counts(left, on_left) + counts(right, positions - on_left)


class MixtureOrder:
    """The function from positions to codes. It must be given its positions in ascending order."""

    def __init__(self, mixture: Mixture, shuffle: bool, seed: int, first_position: int) -> None:
        self._mixture, self._shuffle, self._seed = mixture, shuffle, seed
        self._first_position = first_position
        self._latest: dict[str, tuple[int, IdsAt]] = {}

    def __call__(self, positions: Ids) -> Ids:
        sources, codes = self._mixture.sources, np.empty(positions.size, np.int64)
        since_start = positions.ravel() - self._first_position
        for number, mine, counted in _deal(self._mixture.tree, None, since_start):
            source = sources[number]
            length = source.epoch_order.length
            counted += source.epoch_order.first_epoch * length + source.offset
            if self._shuffle:
                self._shuffle_in_place(source, counted)
            counted *= len(sources)
            counted += number
            codes[mine] = counted
        return codes.reshape(positions.shape)

    def _shuffle_in_place(self, source: MixSource, counted: Ids) -> None:
        """Turn `epoch * length + position` into `epoch * length + id`."""
        length, start = source.epoch_order.length, 0
        while start < len(counted):
            epoch = int(counted[start]) // length
            stop = start + int(counted[start:].searchsorted((epoch + 1) * length))
            ids = self._order(source, epoch)(counted[start:stop] - epoch * length)
            np.add(ids, epoch * length, out=counted[start:stop])
            start = stop

    def _order(self, source: MixSource, epoch: int) -> IdsAt:
        latest = self._latest.get(source.name)
        if latest is None or latest[0] != epoch:
            latest = epoch, source.epoch_order.shuffled(source_seed(self._seed, source.name), epoch)
            self._latest[source.name] = latest
        return latest[1]


def _deal(tree: Tree, rows: Ids | None, positions: Ids) -> Iterator[tuple[int, Ids | slice, Ids]]:
    """Yield each source's number, its rows, and for each row how many samples it gave before."""
    if not len(positions):
        return
    if isinstance(tree, int):
        yield tree, slice(None) if rows is None else rows, positions
        return
    numerator, denominator, left, right = tree
    # Subtract whole periods, so that the products fit in 64 bits. Close positions share one count.
    periods = (positions[0] if positions[-1] - positions[0] < FINEST else positions) // denominator
    scaled = (positions - periods * denominator) * numerator + denominator // 2
    before = scaled // denominator
    is_left = scaled - before * denominator >= denominator - numerator
    before += periods * numerator
    for side, is_mine, counted in ((left, is_left, before), (right, ~is_left, positions - before)):
        mine = np.flatnonzero(is_mine)
        yield from _deal(side, mine if rows is None else rows.take(mine), counted.take(mine))
