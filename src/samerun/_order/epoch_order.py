"""The order of one data set's samples in each epoch, also when it grows in the middle of one.

Rows that are appended when `offset` samples of an epoch are done leave the places before `offset`
alone. The places from there on are dealt anew, among the old order's unseen places and the new
rows. That is one more bijection for each growth, so nothing is stored about single samples.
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


class Growth(NamedTuple):
    """What a data set was until rows were appended to it, `offset` samples into an epoch."""

    offset: int
    length: int
    fingerprint: str
    blocks: Blocks | None


@dataclass(frozen=True, kw_only=True)
class EpochOrder:
    length: int
    fingerprint: str
    blocks: Blocks | None = None
    """Set for the block shuffle."""
    first_epoch: int = 0
    """Earlier epochs ran on other data."""
    growths: tuple[Growth, ...] = ()
    """Those in `first_epoch`, oldest first. Only a shuffled order needs them."""

    def shuffled(self, seed: int, epoch: int) -> IdsAt:
        """Return the function from places in an epoch to sample ids."""
        growths = self.growths if epoch == self.first_epoch else ()
        stages: list[Growth | EpochOrder] = [*growths, self]
        first = _whole(stages[0].length, stages[0].blocks, seed, epoch)
        if not growths:
            return first
        deals = []
        for number, (growth, after) in enumerate(zip(growths, stages[1:], strict=True)):
            key = derived_seed("growth", seed, number)
            if (blocks := after.blocks) is None:
                rest = _whole(after.length - growth.offset, None, key, epoch)
                deals.append((growth.offset, after.length, rest))
            else:
                # The lanes finish the blocks that they were given, and then take the new ones.
                cuts = np.maximum(blocks.cuts - growth.length, 0)
                added = Blocks(cuts, blocks.batch_size, blocks.micro_batch_size)
                deals.append((growth.length, after.length, _whole(0, added, key, epoch)))
        return functools.partial(_dealt, [(0, stages[0].length, first), *deals][::-1])


def _whole(length: int, blocks: Blocks | None, seed: int, epoch: int) -> IdsAt:
    if blocks is None:
        return Permutation(length, seed=seed, epoch=epoch)
    return BlockShuffle(blocks, seed=seed, epoch=epoch)


def _dealt(deals: list[tuple[int, int, IdsAt]], places: Ids) -> Ids:
    """Apply each bijection to its range. A row that was appended is past all the older ranges."""
    values = places.copy()
    for start, stop, deal in deals:
        if (inside := (values >= start) & (values < stop)).any():
            values[inside] = start + deal(values[inside] - start)
    return values
