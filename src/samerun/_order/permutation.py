"""A keyed bijection on `range(n)`, in constant memory.

A large n goes through a Feistel network on a (high, low) pair. The low half is a power of two and
the high half is just large enough, so that under 1% of the values land past n. Those are encrypted
again until they are in range (cycle walking). A Feistel network on few bits is visibly biased, so a
small n is sorted by distinct 64-bit hashes instead. Only integer arithmetic is used: NumPy does not
freeze the streams of its generators.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids, derive

_SORTED_UP_TO = 1 << 16
_ROUNDS = 8
# Up to this many low bits, a round function is tabulated. That changes speed, not results.
_TABULATED_BITS = 14

Words = NDArray[np.uint64]
_32 = np.uint64(32)


class Permutation:
    """The order of one epoch. Call it with thousands of positions at a time.

    >>> sorted(Permutation(5, seed=7, epoch=0)(np.arange(5)).tolist())
    [0, 1, 2, 3, 4]
    """

    def __init__(self, length: int, *, seed: int, epoch: int) -> None:
        self._length = length
        self._keys = np.frombuffer(derive("order", seed, epoch, length, size=8 * _ROUNDS), "<u8")
        self._sorted: Ids | None = None
        self._tables: list[Words] = []
        self._low_bits = (length - 1).bit_length() // 2
        self._high_size = -(-length >> self._low_bits)
        if length <= _SORTED_UP_TO:
            counters = np.arange(length, dtype=np.uint64) + self._keys[0]
            self._sorted = np.argsort(mix64(mix64(counters) ^ self._keys[1])).astype(np.int64)
        elif self._low_bits <= _TABULATED_BITS:
            every_half = np.arange(max(self._high_size, 1 << self._low_bits), dtype=np.uint64)
            self._tables = [self._round(number, every_half) for number in range(_ROUNDS)]

    def __call__(self, positions: Ids) -> Ids:
        """Return the sample ids at these positions, which must be in `range(length)`."""
        if self._sorted is not None:
            return self._sorted[positions]
        values = self._encrypt(positions.astype(np.uint64).ravel())
        outside = np.flatnonzero(values >= np.uint64(self._length))
        while len(outside):
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= np.uint64(self._length)]
        return values.view(np.int64).reshape(positions.shape)

    def _encrypt(self, values: Words) -> Words:
        shift, high_size = np.uint64(self._low_bits), np.uint64(self._high_size)
        high = values >> shift
        low = values & np.uint64((1 << self._low_bits) - 1)
        for number in range(0, _ROUNDS, 2):
            high += self._round(number, low)
            # Modulo without a division: where the sum is in range, the difference wraps around.
            np.minimum(high, high - high_size, out=high)
            low ^= self._round(number + 1, high)
        high <<= shift
        high |= low
        return high

    def _round(self, number: int, half: Words) -> Words:
        """Hash one half into the range of the other."""
        if self._tables:
            return self._tables[number].take(half.view(np.int64), mode="wrap")
        words = mix64(half + self._keys[number])
        words >>= _32
        words *= np.uint64(1 << self._low_bits if number % 2 else self._high_size)
        words >>= _32
        return words


def hashes(positions: Ids, purpose: str, *numbers: int) -> Words:
    """Return 64 random bits for each position, under a key. No two positions get the same."""
    first, second = np.frombuffer(derive(purpose, *numbers, size=16), "<u8")
    return mix64(mix64(positions.astype(np.uint64) + first) ^ second)


def mix64(words: Words) -> Words:
    """Hash in place with SplitMix64's finaliser, a bijection on 64 bits."""
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words
