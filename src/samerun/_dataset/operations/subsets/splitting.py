"""`split`: each row gets a number, and the splits divide the range of those numbers among them.

Without a key the number is the row's position in a seeded permutation, so the sizes are exact. With
a key it is a seeded hash of that column's value. The splits take their ranges in the order of their
names. Users store runs that depend on all this, so it is integer arithmetic, and frozen.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import math
import numbers
import uuid
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.scan import cached_bytes, chunks_of, scan_all
from samerun._dataset.operations.subsets.picking import ColumnPicker, Values
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_int, show
from samerun._order.permutation import Permutation, mix64
from samerun._order.seeds import Ids, derive
from samerun._sources.files.columns import to_values, view_numbers
from samerun._sources.files.schema import is_number

Assignment = NDArray[np.unsignedinteger]  # for each row, the number of its split

_MOST_ROWS = 500_000_000  # The splits' ids take 8 bytes a row.
_POSITIONS_AT_A_TIME = 1 << 14
_ROUNDING = Fraction(1, 10**6)  # enough for shares that were computed in float32
_EXAMPLE = "{'train': 0.9, 'validation': 0.1}"
_NULL = xxh3_64_intdigest(b"m")
_EPOCH = datetime.datetime(1970, 1, 1)
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def split(
    recipe: Recipe, length: int, fractions: Mapping[str, float], seed: int, key: str | None
) -> dict[str, Recipe]:
    shares, seed = _checked_shares(fractions), check_int("seed", seed, minimum=0)
    if not isinstance(key, str | None):
        raise TypeError(f"key={show(key)} is not text. Pass the name of a column, like 'user'.")
    if length > _MOST_ROWS:
        raise ValueError(
            f"split() keeps 8 bytes for each sample, and takes at most {_MOST_ROWS:,}, not "
            f"{length:,}. Split by files, or with select(range(...)), which keeps no index."
        )
    names = sorted(name for name, share in shares.items() if share)
    ordered = [shares[name] for name in names]
    if key is None:
        assignment = _by_position(length, ordered, seed)
    else:
        assignment = _by_key(recipe, length, ordered, seed, key)
    ids = {name: np.flatnonzero(assignment == number) for number, name in enumerate(names)}
    is_filter = key is not None
    return {name: recipe.select(ids.get(name, range(0)), is_filter=is_filter) for name in shares}


def _sizes(length: int, shares: list[Fraction]) -> list[int]:
    """Round down, and give the rows left over to the largest remainders, the first on a tie.

    >>> _sizes(10, [Fraction(1, 3)] * 3)
    [4, 3, 3]
    """
    sizes = [math.floor(share * length) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: sizes[i] - shares[i] * length)
    for i in by_remainder[: length - sum(sizes)]:
        sizes[i] += 1
    return sizes


def _by_position(length: int, shares: list[Fraction], seed: int) -> Assignment:
    assignment = np.empty(length, np.min_scalar_type(len(shares)))
    if length:
        # With `seed` itself, a split would be tied to the order of a loader that has the same one.
        own_seed = int.from_bytes(derive("split", seed, size=16), "little")
        position_of = Permutation(length, seed=own_seed, epoch=0)
        stops = np.cumsum(_sizes(length, shares))
        for ids, *_ in chunks_of(length, _POSITIONS_AT_A_TIME):
            assignment[ids[0] : ids[-1] + 1] = stops.searchsorted(position_of(ids), side="right")
    return assignment


def _by_key(recipe: Recipe, length: int, shares: list[Fraction], seed: int, key: str) -> Assignment:
    starts = [math.floor(total * 2**64) for total in accumulate(shares[:-1])]
    picker = ColumnPicker(recipe, [key], "key=")
    work = functools.partial(_assign, picker, key, seed, starts)
    run = functools.partial(scan_all, work, length, picker.chunk_size, None, "split()")
    stored = cached_bytes(cache_key("split", recipe, length, key, seed, starts), run, "split()")
    return np.frombuffer(stored, np.min_scalar_type(len(starts)))


def _assign(picker: ColumnPicker, key: str, seed: int, starts: list[int], ids: Ids) -> Assignment:
    words = np.empty(len(ids), np.uint64)
    for rows, columns in picker.pick(ids):
        words[rows] = _words_of(columns[key], key, ids[rows])
    salts = np.frombuffer(derive("split by key", seed, size=16), "<u8")
    hashes = mix64(mix64(words + salts[0]) ^ salts[1])
    assignment = np.array(starts, np.uint64).searchsorted(hashes, side="right")
    return assignment.astype(np.min_scalar_type(len(starts)))


def _checked_shares(fractions: object) -> dict[str, Fraction]:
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
            f"every sample a split, as in {_EXAMPLE}."
        )
    return {name: share / total for name, share in shares.items()}


def _words_of(column: Values, name: str, ids: Ids) -> NDArray[np.uint64]:
    """Return a 64-bit word for each value, the same for equal values however they are stored.

    A whole number in int64's range is its own word. Any other value's word is the XXH3 hash of a
    letter for its kind, followed by its value. `name` and `ids` are for errors.
    """
    if not isinstance(column, list):
        field = pa.field("", column.type)
        if is_number(column.type) and not column.null_count:
            values = view_numbers(column, field)
            with np.errstate(invalid="ignore"):
                whole = values.astype(np.int64)
            # An overflow is cast to int64's minimum or maximum, which can then compare as equal.
            if ((whole == values) & (whole > -(2**63)) & (whole < 2**63 - 1)).all():
                return whole.view(np.uint64)
        column = to_values(column, field)
    words = list(map(_word, column))
    if None in words:
        row = words.index(None)
        raise TypeError(
            f"key={name!r} is {show(column[row])} in sample {ids[row]:,}, which has no stable "
            "encoding. Use a column of numbers, text, bytes, dates or UUIDs."
        )
    return np.array(words, np.uint64)


def _word(value: Any) -> int | None:
    if isinstance(value, str):  # Some formats, such as TFRecord, keep text as bytes.
        return xxh3_64_intdigest(b"t" + value.encode(errors="surrogatepass"))
    if isinstance(value, bytes | bytearray | uuid.UUID):
        return xxh3_64_intdigest(b"t" + (value.bytes if isinstance(value, uuid.UUID) else value))
    if value is None:
        return _NULL
    if isinstance(value, datetime.date | np.datetime64):
        is_nat = value != value
        return _NULL if is_nat else xxh3_64_intdigest(b"d%x" % _nanoseconds(value))
    if isinstance(value, np.timedelta64):  # NumPy counts it among the integers.
        return None
    if isinstance(value, numbers.Integral | np.bool_):
        return _number_word(int(value), 1)
    if issubclass(type(value), numbers.Real | decimal.Decimal):
        try:
            return _number_word(*value.as_integer_ratio())
        except (ValueError, OverflowError):
            return _NULL if math.isnan(value) else _number_word(1 if value > 0 else -1, 0)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return _word(value[()] if isinstance(value, np.ndarray) else value.item())
    return None


def _number_word(numerator: int, denominator: int) -> int:
    if denominator == 1 and -(2**63) <= numerator < 2**63:
        return numerator % 2**64
    return xxh3_64_intdigest(b"n%x/%x" % (numerator, denominator))


def _nanoseconds(time: datetime.date | np.datetime64) -> int:
    """Return nanoseconds since 1970. A date means midnight, and a naive time means UTC."""
    if isinstance(time, np.datetime64):
        unit, _ = np.datetime_data(time.dtype)
        if unit not in _NANOSECONDS:
            unit = "ns" if unit in ("ps", "fs", "as") else "s"
        return int(time.astype(f"M8[{unit}]").astype(np.int64)) * _NANOSECONDS[unit]
    if not isinstance(time, datetime.datetime):
        return int((time - _EPOCH.date()).days) * _NANOSECONDS["D"]
    since = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or datetime.timedelta())
    return since // datetime.timedelta(microseconds=1) * 1000 + getattr(time, "nanosecond", 0)
