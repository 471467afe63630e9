"""An endless blend: which source fills each place of the stream, and with which of its samples.

The sources, sorted by name, are halved again and again. Each halving deals its places to the two
sides as Bresenham's line does, which is within one place of the weights over any stretch. So with k
sources a stretch is within ceil(log2 k) samples of them, and any place follows from its number.

A sample of the stream is one integer, its *code*: `source + k * (epoch * length + id)`.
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


@dataclass(frozen=True, kw_only=True)
class MixSource:
    """One source, as it stood when the blend began: `offset` samples into its first epoch."""

    name: str
    weight: float
    epoch_order: EpochOrder
    offset: int = 0

    @property
    def course(self) -> EpochOrder:  # TRANSITION
        return self.epoch_order


@dataclass(frozen=True, kw_only=True)
class Mixture:
    sources: tuple[MixSource, ...]
    """Sorted by name."""
    first_step: int = 0
    inactive: Mapping[str, Any] = field(default_factory=dict)
    """The saved states of dropped sources, which go on from there if they come back."""

    @property
    def strands(self) -> tuple[MixSource, ...]:  # TRANSITION
        return self.sources

    @cached_property
    def tree(self) -> Tree:
        return tree_of([strand.weight for strand in self.sources])


def tree_of(weights: Sequence[float], first: int = 0) -> Tree:
    """Return the halvings, which are equal for weights in equal proportions.

    >>> tree_of([3, 1]) == tree_of([0.3, 0.1]) == (3, 4, 0, 1)
    True
    """
    if len(weights) == 1:
        return first
    half, exact = len(weights) // 2, list(map(Fraction, weights))
    share = (sum(exact[:half], Fraction()) / sum(exact)).limit_denominator(FINEST)
    sides = tree_of(weights[:half], first), tree_of(weights[half:], first + half)
    return share.numerator, share.denominator, *sides


def counts(tree: Tree, places: int) -> list[int]:
    """Return how many of the first `places` each source fills."""
    if isinstance(tree, int):
        return [places]
    top, bottom, left, right = tree
    on_left = (places * top + bottom // 2) // bottom
    return counts(left, on_left) + counts(right, places - on_left)


class MixtureOrder:
    """The function from places in the stream to codes. The places must not fall."""

    def __init__(self, mixture: Mixture, shuffle: bool, seed: int, first_place: int) -> None:
        self._mixture, self._shuffle, self._seed = mixture, shuffle, seed
        self._first_place = first_place
        self._latest: dict[str, tuple[int, IdsAt]] = {}

    def __call__(self, places: Ids) -> Ids:
        strands, codes = self._mixture.sources, np.empty(places.size, np.int64)
        since_start = places.ravel() - self._first_place
        for number, mine, turns in _deal(self._mixture.tree, None, since_start):
            strand = strands[number]
            length = strand.epoch_order.length
            turns += strand.epoch_order.first_epoch * length + strand.offset
            if self._shuffle:
                self._shuffle_turns(strand, turns)
            turns *= len(strands)
            turns += number
            codes[mine] = turns
        return codes.reshape(places.shape)

    def _shuffle_turns(self, strand: MixSource, turns: Ids) -> None:
        """Turn `epoch * length + place` into `epoch * length + id`."""
        length, start = strand.epoch_order.length, 0
        while start < len(turns):
            epoch = int(turns[start]) // length
            stop = start + int(turns[start:].searchsorted((epoch + 1) * length))
            ids = self._order(strand, epoch)(turns[start:stop] - epoch * length)
            np.add(ids, epoch * length, out=turns[start:stop])
            start = stop

    def _order(self, strand: MixSource, epoch: int) -> IdsAt:
        latest = self._latest.get(strand.name)
        if latest is None or latest[0] != epoch:
            latest = epoch, strand.epoch_order.shuffled(source_seed(self._seed, strand.name), epoch)
            self._latest[strand.name] = latest
        return latest[1]


def _deal(tree: Tree, rows: Ids | None, places: Ids) -> Iterator[tuple[int, Any, Ids]]:
    """Yield each source's number, its rows, and how many places it has filled before each."""
    if not len(places):
        return
    if isinstance(tree, int):
        yield tree, slice(None) if rows is None else rows, places
        return
    top, bottom, left, right = tree
    # Counted from a whole number of laps, the products fit. Close places can share that number.
    laps = (places[0] if places[-1] - places[0] < FINEST else places) // bottom
    scaled = (places - laps * bottom) * top + bottom // 2
    before = scaled // bottom
    is_left = scaled - before * bottom >= bottom - top
    before += laps * top
    for side, is_mine, counted in ((left, is_left, before), (right, ~is_left, places - before)):
        mine = np.flatnonzero(is_mine)
        yield from _deal(side, mine if rows is None else rows.take(mine), counted.take(mine))
