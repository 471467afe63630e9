"""Telling a shuffled sequence of numbers from a regular one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samerun._audit.trace import Array

MIN_SHUFFLED = 8
"""Fewer items than this may well be shuffled into the same order twice."""

_MAX_INTERLEAVED = 128
_MAX_NUMBERS = 20_000


def looks_shuffled(numbers: Sequence[int] | Array) -> bool:
    """Return False for an order that ascends, descends, strides or interleaves, or is too short.

    >>> looks_shuffled([0, 4, 8, 1, 5, 9, 2, 6, 10]), looks_shuffled([5, 2, 8, 0, 3, 7, 1, 6, 4])
    (False, True)
    """
    ordinals = np.unique(np.asarray(numbers[:_MAX_NUMBERS]), return_inverse=True)[1]
    if len(ordinals) < MIN_SHUFFLED or ordinals.max() < len(ordinals) / 2:
        return False
    for lag in range(1, min(len(ordinals) // 3, _MAX_INTERLEAVED) + 1):
        strides = ordinals[lag:] - ordinals[:-lag]
        # A small shuffle buffer leaves many strides equal, but not three in five.
        if np.unique(strides, return_counts=True)[1].max() >= 0.6 * len(strides):
            return False
    return True
