"""`weights=`: each position of an epoch draws a sample, whatever the other positions have drawn.

The weights are made integers and laid end to end. A position's 64-bit hash is a fraction of their
total, and picks the sample that lies there. The only rounding is one IEEE division for each weight,
which every machine does alike. It costs 8 bytes a sample, and a binary search a draw.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from samerun._order.permutation import Words, hashes
from samerun._order.seeds import Ids, array_fingerprint

_MOST_BITS = 40
_32, _LOW = np.uint64(32), np.uint64(2**32 - 1)


class Weights:
    """Made from finite weights, none negative and some positive. It overwrites their array.

    >>> Weights(np.array([0.0, 3.0, 1.0])).draw(7, 0, np.arange(8)).tolist()
    [2, 2, 1, 1, 1, 1, 1, 1]
    """

    def __init__(self, values: NDArray[np.float64]) -> None:
        is_positive = values > 0
        with np.errstate(under="ignore"):
            values /= values.max()
        values *= 2.0 ** min(_MOST_BITS, 63 - len(values).bit_length())  # The total must fit.
        np.rint(values, out=values)
        np.maximum(values, is_positive, out=values)  # A positive weight never rounds to 0.
        self._ends = values.astype(np.int64)
        self.fingerprint = array_fingerprint(self._ends)
        np.cumsum(self._ends, out=self._ends)

    def draw(self, seed: int, epoch: int, positions: Ids) -> Ids:
        """Return the sample ids at these positions of an epoch."""
        points = _scaled(hashes(positions, "draw", seed, epoch), int(self._ends[-1]))
        return self._ends.searchsorted(points.view(np.int64), side="right")


def _scaled(words: Words, total: int) -> Words:
    """Return `words * total >> 64`, in halves. A remainder would favour the first samples."""
    total_high, total_low = np.uint64(total >> 32), np.uint64(total) & _LOW
    high, low = words >> _32, words & _LOW
    middle = high * total_low + (low * total_low >> _32)
    carry = (low * total_high + (middle & _LOW)) >> _32
    scaled: Words = high * total_high + (middle >> _32) + carry
    return scaled
