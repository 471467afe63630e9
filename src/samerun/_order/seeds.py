"""Keys and seeds, derived by hashing so that no two (seed, epoch) pairs are related."""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int64]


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


def step_seed(seed: int, epoch: int, index: int) -> int:
    """Return the seed of an epoch's `index`-th step. It has 32 bits, so any library takes it."""
    return int.from_bytes(derive("step", seed, epoch, index, size=4), "little")


def micro_batch_seed(seed: int, epoch: int, index: int, micro_index: int) -> int:
    """Return the 32-bit seed of one micro-batch of an epoch's `index`-th step."""
    return int.from_bytes(derive("micro", seed, epoch, index, micro_index, size=4), "little")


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

    def narrow(self, ids: Ids) -> list[list[int]]:
        """Return, for each stream, one 32-bit seed per id."""
        words = _mix32(ids.astype(np.uint32) ^ self._keys[0])
        words += (ids >> 32).astype(np.uint32) * (self._keys[1] | np.uint32(1)) + self._keys[2]
        seeds: list[list[int]] = _mix32(words).tolist()
        return seeds

    def wide(self, sample_id: int) -> int:
        """Return a seed for NumPy's `SeedSequence` that no other sample has."""
        return self._wide << 64 | sample_id


def _mix32(words: NDArray[np.uint32]) -> NDArray[np.uint32]:
    # MurmurHash3's finaliser, a bijection on 32 bits.
    words ^= words >> np.uint32(16)
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> np.uint32(13)
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> np.uint32(16)
    return words
