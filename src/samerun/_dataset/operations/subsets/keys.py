"""From a column's values to 64-bit words, the same for equal values however they are stored.

Splits by key depend on these words, so they are frozen. A whole number in int64's range is its own
word. That of anything else is the XXH3 hash of a letter for its kind, followed by its value.
"""

from __future__ import annotations

import datetime
import decimal
import math
import numbers
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from samerun._dataset.operations.subsets.picking import Values
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._sources.files.columns import to_values, view_numbers
from samerun._sources.files.schema import is_number

_NULL = xxh3_64_intdigest(b"m")
_EPOCH = datetime.datetime(1970, 1, 1)
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def words_of(column: Values, name: str, ids: Ids) -> NDArray[np.uint64]:
    """Return a word for each value. `name` and `ids` are for errors."""
    if not isinstance(column, list):
        field = pa.field("", column.type)
        if is_number(column.type) and not column.null_count:
            values = view_numbers(column, field)
            with np.errstate(invalid="ignore"):
                whole = values.astype(np.int64)
            # What does not fit is cast to one of the two ends, which can then compare as equal.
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
        if value != value:  # NaT
            return _NULL
        return xxh3_64_intdigest(b"d%x" % _nanoseconds(value))
    if isinstance(value, np.timedelta64):  # NumPy counts it among the integers.
        return None
    if isinstance(value, numbers.Integral | np.bool_):
        return _number_word(int(value), 1)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return _fraction_word(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return _word(value[()] if isinstance(value, np.ndarray) else value.item())
    return None


def _fraction_word(value: Any) -> int:
    try:
        return _number_word(*value.as_integer_ratio())
    except (ValueError, OverflowError):
        return _NULL if math.isnan(value) else _number_word(1 if value > 0 else -1, 0)


def _number_word(numerator: int, denominator: int) -> int:
    if denominator == 1 and -(2**63) <= numerator < 2**63:
        return numerator % 2**64
    return xxh3_64_intdigest(b"n%x/%x" % (numerator, denominator))


def _nanoseconds(time: datetime.date | np.datetime64) -> int:
    """Count from 1970. A date is its midnight, and a time without a zone is in UTC."""
    if isinstance(time, np.datetime64):
        unit, _ = np.datetime_data(time.dtype)
        if unit not in _NANOSECONDS:
            unit = "ns" if unit in ("ps", "fs", "as") else "s"
        return int(time.astype(f"M8[{unit}]").astype(np.int64)) * _NANOSECONDS[unit]
    if not isinstance(time, datetime.datetime):
        return int((time - _EPOCH.date()).days) * _NANOSECONDS["D"]
    since = time.replace(tzinfo=None) - _EPOCH - (time.utcoffset() or datetime.timedelta())
    return since // datetime.timedelta(microseconds=1) * 1000 + getattr(time, "nanosecond", 0)
