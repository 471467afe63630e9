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
from itertools import pairwise
from typing import Any

import numpy as np

from samerun._order.course import Course, EpochOrder
from samerun._order.seeds import Ids, source_seed

FINEST = 2**31
"""No share is finer than one in this many, so that products stay within 64 bits."""

# The left side's share as a numerator and a denominator, and the two sides; or a source's number.
Tree = tuple[int, int, "Tree", "Tree"] | int


@dataclass(frozen=True, kw_only=True)
class Strand:
    """One source, as it stood when the blend began: `offset` samples into its first epoch."""

    name: str
    weight: float
    course: Course
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class Mixture:
    strands: tuple[Strand, ...]
    """Sorted by name."""
    first_step: int = 0
    resting: Mapping[str, Any] = field(default_factory=dict)
    """The saved states of dropped sources, which go on from there if they come back."""

    @cached_property
    def tree(self) -> Tree:
        return tree_of([strand.weight for strand in self.strands])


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
    """The function from places in the stream to codes. It is fastest on rising places."""

    def __init__(self, mixture: Mixture, shuffle: bool, seed: int, first_place: int) -> None:
        self._mixture, self._shuffle, self._seed = mixture, shuffle, seed
        self._first_place = first_place
        self._latest: dict[str, tuple[int, EpochOrder]] = {}

    def __call__(self, places: Ids) -> Ids:
        strands, codes = self._mixture.strands, np.empty(places.size, np.int64)
        rows = np.arange(places.size)
        for number, mine, turns in _deal(
            self._mixture.tree, rows, places.ravel() - self._first_place
        ):
            strand = strands[number]
            length = strand.course.length
            turns = turns + (strand.course.first_epoch * length + strand.offset)
            if self._shuffle:
                epochs = turns // length
                edges = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(turns)]
                for start, stop in pairwise(edges):
                    epoch = int(epochs[start])
                    ids = self._order(strand, epoch)(turns[start:stop] - epoch * length)
                    turns[start:stop] = ids + epoch * length
            codes[mine] = turns * len(strands) + number
        return codes.reshape(places.shape)

    def _order(self, strand: Strand, epoch: int) -> EpochOrder:
        latest = self._latest.get(strand.name)
        if latest is None or latest[0] != epoch:
            latest = epoch, strand.course.shuffled(source_seed(self._seed, strand.name), epoch)
            self._latest[strand.name] = latest
        return latest[1]


def _deal(tree: Tree, rows: Ids, places: Ids) -> Iterator[tuple[int, Ids, Ids]]:
    """Yield each source's number, its rows, and how many places it has filled before each."""
    if not len(rows):
        return
    if isinstance(tree, int):
        yield tree, rows, places
        return
    top, bottom, left, right = tree
    laps = places // bottom
    scaled = (places - laps * bottom) * top + bottom // 2
    extra = scaled // bottom
    is_left, before = scaled - extra * bottom + top >= bottom, laps * top + extra
    on_left, on_right = np.flatnonzero(is_left), np.flatnonzero(~is_left)
    yield from _deal(left, rows.take(on_left), before.take(on_left))
    yield from _deal(right, rows.take(on_right), (places - before).take(on_right))
