"""`split`: each row gets a number, and the sides divide the range of those numbers among them.

Without a key the number is the row's place in a keyed permutation, so the sizes are exact. With
one it is a keyed hash of that column's value. The sides take their ranges in the order of their
names. Users store runs that depend on all this, so it is integer arithmetic, and frozen.
"""

from __future__ import annotations

import decimal
import functools
import math
import numbers
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._dataset.cache_key.key import identity
from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.operations.scan import remembered, scan_ids
from samerun._dataset.operations.subsets.keys import words_of
from samerun._dataset.operations.subsets.picking import Picker, chunks
from samerun._dataset.recipe.nodes import Selected
from samerun._errors import check_int, show
from samerun._order.permutation import Permutation, mix64
from samerun._order.seeds import Ids, derive
from samerun._storage.cache.store import Write

Owners = NDArray[Any]  # for each row, the number of its side

_MOST_ROWS = 500_000_000  # The sides' ids take 8 bytes a row.
_POSITIONS_AT_A_TIME = 1 << 14
_ROUNDING = Fraction(1, 10**6)  # enough for shares that were computed in float32
_EXAMPLE = "{'train': 0.9, 'validation': 0.1}"


def sides(
    data: Dataset, fractions: Mapping[str, float], seed: int, key: str | None
) -> dict[str, Dataset]:
    shares, seed = _checked_shares(fractions), check_int("seed", seed, minimum=0)
    if not isinstance(key, str | None):
        raise TypeError(f"key={show(key)} is not text. Pass the name of a column, like 'user'.")
    if len(data) > _MOST_ROWS:
        raise ValueError(
            f"split() keeps 8 bytes for each sample, and takes at most {_MOST_ROWS:,}, not "
            f"{len(data):,}. Split by files, or with select(range(...)), which keeps no index."
        )
    names = sorted(name for name, share in shares.items() if share)
    ordered = [shares[name] for name in names]
    owners = (
        _by_place(len(data), ordered, seed) if key is None else _by_key(data, ordered, seed, key)
    )
    ids = {name: np.flatnonzero(owners == number) for number, name in enumerate(names)}
    nodes = {
        name: Selected(data._node, ids.get(name, range(0)), is_sieve=key is not None)
        for name in shares
    }
    return {name: from_node(node, data._batch_functions) for name, node in nodes.items()}


def _sizes(length: int, shares: list[Fraction]) -> list[int]:
    """Round down, and give the rows left over to the largest remainders, the first on a tie.

    >>> _sizes(10, [Fraction(1, 3)] * 3)
    [4, 3, 3]
    """
    sizes = [math.floor(share * length) for share in shares]
    neediest = sorted(range(len(shares)), key=lambda side: sizes[side] - shares[side] * length)
    for side in neediest[: length - sum(sizes)]:
        sizes[side] += 1
    return sizes


def _by_place(length: int, shares: list[Fraction], seed: int) -> Owners:
    owners = np.empty(length, np.min_scalar_type(len(shares)))
    if length:
        # With `seed` itself, a side would be tied to the order of a loader that has the same one.
        own_seed = int.from_bytes(derive("split", seed, size=16), "little")
        place_of = Permutation(length, seed=own_seed, epoch=0)
        stops = np.cumsum(_sizes(length, shares))
        for ids in chunks(length, _POSITIONS_AT_A_TIME):
            owners[ids[0] : ids[-1] + 1] = stops.searchsorted(place_of(ids), side="right")
    return owners


def _by_key(data: Dataset, shares: list[Fraction], seed: int, key: str) -> Owners:
    starts = [math.floor(total * 2**64) for total in accumulate(shares[:-1])]
    picker = Picker(data, [key], "key=")
    work = functools.partial(_owners, picker, key, seed, starts)

    def build(write: Write) -> None:
        for owners in scan_ids(
            work, picker.chunks(), workers=None, what="split()", total=len(data)
        ):
            write(owners)

    stored = remembered(identity("split", data, key, seed, starts), build, "split()")
    return np.frombuffer(stored, np.min_scalar_type(len(starts)))


def _owners(picker: Picker, key: str, seed: int, starts: list[int], ids: Ids) -> Owners:
    words = np.empty(len(ids), np.uint64)
    for rows, columns in picker.pieces(ids):
        words[rows] = words_of(columns[key], key, ids[rows])
    keys = np.frombuffer(derive("split by key", seed, size=16), "<u8")
    hashes = mix64(mix64(words + keys[0]) ^ keys[1])
    owners = np.array(starts, np.uint64).searchsorted(hashes, side="right")
    return owners.astype(np.min_scalar_type(len(starts)))


def _checked_shares(fractions: Any) -> dict[str, Fraction]:
    """Return the shares as they were written, in decimal, scaled to add up to exactly 1."""
    if not isinstance(fractions, Mapping) or not all(isinstance(name, str) for name in fractions):
        raise TypeError(
            f"split() takes a dict from names to shares, like {_EXAMPLE}, not {show(fractions)}."
        )
    shares = {}
    for name, share in fractions.items():
        if isinstance(share, bool) or not isinstance(share, numbers.Real | decimal.Decimal):
            raise TypeError(f"The share of {name!r} is {show(share)}. Give a number from 0 to 1.")
        try:
            shares[name] = Fraction(str(share))
        except ValueError:
            shares[name] = Fraction(-1)  # NaN or infinite
        if not 0 <= shares[name] <= 1 + _ROUNDING:
            raise ValueError(f"The share of {name!r} is {share}. Give a fraction from 0 to 1.")
    total = sum(shares.values(), Fraction())
    if abs(total - 1) > _ROUNDING:
        raise ValueError(
            f"The shares in {show(dict(fractions))} add up to {float(total):.7g}, not 1. Give "
            f"every sample a side, as in {_EXAMPLE}."
        )
    return {name: share / total for name, share in shares.items()}
