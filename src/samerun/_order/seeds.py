"""Keys and seeds, derived by hashing so that no two (seed, epoch) pairs are related."""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int64]

# NumPy takes an array as an operand twice as fast as a scalar.
_13, _16, _FIRST, _SECOND = (np.array(n, np.uint32) for n in (13, 16, 0x85EBCA6B, 0xC2B2AE35))


def derive(purpose: str, *numbers: int, size: int) -> bytes:
    """Return `size` bytes that depend on the purpose and on each number."""
    return hashlib.shake_128(":".join([purpose, *map(str, numbers)]).encode()).digest(size)


def array_fingerprint(values: NDArray[np.int64] | NDArray[np.float64]) -> str:
    """Return a digest of an array's values, which is the same in either byte order."""
    little = values.astype(values.dtype.newbyteorder("<"), copy=False)
    return xxhash.xxh3_128_hexdigest(little.data)


def derived_seed(purpose: str, *numbers: int) -> int:
    return int.from_bytes(derive(purpose, *numbers, size=8), "little")


@functools.lru_cache(maxsize=1024)
def source_seed(seed: int, name: str) -> int:
    """Return the seed of the order and the random numbers of one source of a `Mix`."""
    return derived_seed(f"source:{name.encode(errors='surrogatepass').hex()}", seed)


def seed_pattern(seed: int, epoch: int, micro_index: int | None = None) -> bytes:
    """Return what `seed_at` needs for the steps of an epoch, or for one micro-batch of each."""
    if micro_index is None:
        return b"step:%d:%d:%%d" % (seed, epoch)
    return b"micro:%d:%d:%%d:%d" % (seed, epoch, micro_index)


def seed_at(pattern: bytes, index: int) -> int:
    """Return the seed for an epoch's `index`-th step. It has 32 bits, so any library takes it.

    >>> seed_at(seed_pattern(7, 0, 2), 5).to_bytes(4, "little") == derive("micro:7:0:5:2", size=4)
    True
    """
    return int.from_bytes(hashlib.shake_128(pattern % index).digest(4), "little")


class SampleSeeds:
    """The seeds of every sample under one key, such as a seed and an epoch.

    The global generators take 32-bit seeds. Hashed seeds would give two of 80,000 samples the same
    random numbers more often than not, so each of the three streams (for `random`, NumPy and torch)
    is a keyed *bijection* of the id's low 32 bits.
    """

    STREAMS = 3

    def __init__(self, purpose: str, *numbers: int) -> None:
        key = derive(purpose, *numbers, size=16 + 12 * self.STREAMS)
        self._wide = int.from_bytes(key[:16], "little")
        self._keys = np.frombuffer(key, "<u4", offset=16).reshape(3, self.STREAMS, 1)

    def narrow(self, ids: Ids) -> NDArray[np.uint32]:
        """Return a row for each stream, with one 32-bit seed per id."""
        words = _mix32(ids.astype(np.uint32) ^ self._keys[0])
        words += (ids >> 32).astype(np.uint32) * (self._keys[1] | np.uint32(1)) + self._keys[2]
        return _mix32(words)

    def wide(self, sample_id: int) -> int:
        """Return a seed for NumPy's `SeedSequence` that no other sample has."""
        return self._wide << 64 | sample_id


def _mix32(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    # MurmurHash3's finaliser, a bijection on 32 bits.
    words ^= words >> _16
    words *= _FIRST
    words ^= words >> _13
    words *= _SECOND
    words ^= words >> _16
    return words
