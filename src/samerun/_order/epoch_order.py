"""The order of one data set's samples in each epoch, also when it grows in the middle of one.

If rows are appended when `offset` samples of an epoch are done, the positions before `offset` keep
their samples. The later positions are shuffled anew, among the old order's unread positions and the
new rows. That is one more bijection for each growth, so nothing is stored about single samples.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from samerun._order.block_shuffle import Blocks, BlockShuffle
from samerun._order.permutation import Permutation
from samerun._order.seeds import Ids, derived_seed

Shuffle = bool | Literal["blocks"]
IdsAt = Callable[[Ids], Ids]
"""A function from positions to the sample ids there."""


class Growth(NamedTuple):
    """A data set's state just before rows were appended to it, `offset` samples into an epoch."""

    offset: int
    length: int
    fingerprint: str
    blocks: Blocks | None


@dataclass(frozen=True, kw_only=True)
class EpochOrder:
    """What decides the order of one data set's epochs, apart from the seed."""

    length: int
    fingerprint: str
    blocks: Blocks | None = None
    """Set for the block shuffle."""
    first_epoch: int = 0
    """The first epoch on this data. Earlier epochs ran on other data."""
    growths: tuple[Growth, ...] = ()
    """The appends during `first_epoch`, oldest first. Only a shuffled order needs them."""

    def shuffled(self, seed: int, epoch: int) -> IdsAt:
        """Return the function from positions in an epoch to sample ids."""
        growths = self.growths if epoch == self.first_epoch else ()
        stages: list[Growth | EpochOrder] = [*growths, self]
        first = _shuffle(stages[0].length, stages[0].blocks, seed, epoch)
        if not growths:
            return first
        shuffles = []
        for number, (growth, after) in enumerate(zip(growths, stages[1:], strict=True)):
            key = derived_seed("growth", seed, number)
            if (blocks := after.blocks) is None:
                rest = _shuffle(after.length - growth.offset, None, key, epoch)
                shuffles.append((growth.offset, after.length, rest))
            else:
                # The block shuffle finishes the old blocks, and then takes the new ones.
                boundaries = np.maximum(blocks.boundaries - growth.length, 0)
                added = Blocks(boundaries, blocks.batch_size, blocks.micro_batch_size)
                shuffles.append((growth.length, after.length, _shuffle(0, added, key, epoch)))
        return functools.partial(_in_turn, [(0, stages[0].length, first), *shuffles][::-1])


def _shuffle(length: int, blocks: Blocks | None, seed: int, epoch: int) -> IdsAt:
    if blocks is None:
        return Permutation(length, seed=seed, epoch=epoch)
    return BlockShuffle(blocks, seed=seed, epoch=epoch)


def _in_turn(shuffles: list[tuple[int, int, IdsAt]], positions: Ids) -> Ids:
    """Apply each bijection to its range, newest first. An appended row is past all older ranges."""
    values = positions.copy()
    for start, stop, shuffle in shuffles:
        if (inside := (values >= start) & (values < stop)).any():
            values[inside] = start + shuffle(values[inside] - start)
    return values
