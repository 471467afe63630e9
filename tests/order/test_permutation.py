import hashlib
import itertools
import math
import struct
from collections import Counter

import numpy as np
import pytest

from samerun._order.permutation import Permutation

# Both sides of each switch: sorting to Feistel at 2**16, tables to hashing at 2**29.
SIZES = [1, 2, 3, 7, 100, 65_535, 65_536, 65_537, 100_003, 2**17, 2**17 + 1, 1_000_003]
HUGE = [2**29, 2**29 + 1, 2**32, 2**32 + 1, 10**10, 10**12, 2**62, 2**62 + 1, 2**63 - 1]


def order(n, *, seed=0, epoch=0, positions=None):
    positions = np.arange(n) if positions is None else np.array(positions, np.int64)
    return Permutation(n, seed=seed, epoch=epoch)(positions)


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def reference(n, seed, epoch, positions):
    """The algorithm "samerun-1" in Python's own integers, with no table and no NumPy."""
    keys = struct.unpack("<8Q", hashlib.shake_128(f"order:{seed}:{epoch}:{n}".encode()).digest(64))
    if n <= 65_536:
        ids = sorted(range(n), key=lambda i: mix(mix(i + keys[0]) ^ keys[1]))
        return [ids[position] for position in positions]
    lows = 2 ** ((n - 1).bit_length() // 2)
    highs = (n + lows - 1) // lows

    def encrypt(value):
        high, low = divmod(value, lows)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high = (high + (mix(low + first) // 2**32 * highs // 2**32)) % highs
            low ^= mix(high + second) // 2**32 * lows // 2**32
        value = high * lows + low
        return value if value < n else encrypt(value)

    return [encrypt(position) for position in positions]


def chi_square_is_plausible(counts, cells):
    """Two-sided, at four standard deviations of the Wilson-Hilferty transform."""
    expected = sum(counts) / cells
    statistic = sum(count**2 for count in counts) / expected - sum(counts)
    variance = 2 / (9 * (cells - 1))
    return abs((statistic / (cells - 1)) ** (1 / 3) - (1 - variance)) < 4 * math.sqrt(variance)


def test_every_small_order_is_a_permutation():
    for n in range(1, 300):
        assert sorted(order(n, seed=n).tolist()) == list(range(n))


@pytest.mark.parametrize("n", SIZES)
def test_an_order_holds_every_sample_once(n):
    assert np.array_equal(np.sort(order(n, seed=3, epoch=1)), np.arange(n))


@pytest.mark.parametrize("n", HUGE)
def test_a_huge_order_has_distinct_ids_from_the_whole_range(n):
    ids = order(n, positions=[*range(10_000), *range(n - 10_000, n)]).tolist()
    assert len(set(ids)) == len(ids)
    sixteenths = Counter(16 * i // n for i in ids)
    assert sorted(sixteenths) == list(range(16))
    assert chi_square_is_plausible(sixteenths.values(), 16)


@pytest.mark.parametrize("n", SIZES + HUGE)
def test_the_order_equals_a_pure_python_reference(n):
    positions = [(n - 1) * i // 999 for i in range(1000)]
    found = order(n, seed=2**64 - 1, epoch=5, positions=positions)
    assert found.dtype == np.int64
    assert found.tolist() == reference(n, 2**64 - 1, 5, positions)


@pytest.mark.parametrize("n", [1000, 65_537])
def test_an_id_does_not_depend_on_which_positions_are_asked_with_it(n):
    whole = order(n)
    positions = np.arange(990).reshape(33, 30)[::-1, ::3]
    assert order(n, positions=positions).tolist() == whole[positions].tolist()
    assert order(n, positions=[]).tolist() == []


@pytest.mark.parametrize("n", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_all_orders_of_a_few_samples_are_equally_likely(n, varied):
    cells = math.factorial(n)
    seen = Counter(tuple(order(n, **{varied: key}).tolist()) for key in range(1000 + 40 * cells))
    assert sorted(seen) == list(itertools.permutations(range(n)))
    assert chi_square_is_plausible(seen.values(), cells)


@pytest.mark.parametrize("n", [65_536, 65_537, 300_000])
def test_an_id_says_nothing_of_its_position_or_its_neighbour(n):
    ids = order(n, seed=1)
    coarse, fine = ids * 16 // n, ids % 16
    pairs = [
        (np.arange(n) * 16 // n, coarse),
        (np.arange(n) % 16, fine),
        (coarse[:-1:2], coarse[1::2]),
        (fine[:-1:2], fine[1::2]),
    ]
    for first, second in pairs:
        assert chi_square_is_plausible(np.bincount(first * 16 + second).tolist(), 256)


def test_seed_and_epoch_are_not_added_or_joined():
    keys = [(0, 1), (1, 0), (1, 1), (2, 0), (1, 11), (11, 1)]
    assert len({tuple(order(50, seed=seed, epoch=epoch)) for seed, epoch in keys}) == len(keys)
