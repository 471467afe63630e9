"""Reading the offsets and statistics of a Parquet file's column chunks from its footer.

pyarrow has this too, but its accessors abort the whole process on some damaged footers. The footer
is Thrift's compact encoding of the structs in parquet-format's `parquet.thrift`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK = np.dtype(
    [(name, "<i8") for name in ("rows", "values", "start", "stop", "size", "nulls", "repeats")]
)
"""`size` is about its bytes decoded. `nulls` is -1 if unknown. `repeats` is 1 if its values can be
read as a dictionary."""

_STRUCT, _LIST, _SET, _BINARY, _DOUBLE, _BYTE = 12, 9, 10, 8, 7, 3
_ROW_GROUPS = 4
_WIDTHS = {0: 1, 1: 4, 4: 4}  # boolean, int32 and float; the rest take at least 8 bytes a value
_DELTA_ENCODINGS = {5, 6, 7}

_Struct = dict[int, Any]
"""A Thrift struct's values, by the fields' numbers in `parquet.thrift`."""
_Add = Callable[[Any], None]


def read_chunks(footer: bytes, leaves: int) -> NDArray[np.void]:
    """Return a `CHUNK` for each row group and flat column, or raise OSError."""
    groups: list[NDArray[np.void]] = []

    def add(group: _Struct) -> None:
        groups.append(np.array([_chunk(column[3], group[3]) for column in group[1]], CHUNK))

    try:
        _struct(footer, 0, add)
        return np.array(groups, CHUNK).reshape(len(groups), leaves)
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError, AttributeError):
        raise OSError("its row groups do not match its schema") from None


def _chunk(meta: _Struct, rows: int) -> tuple[int, ...]:
    """Return a `CHUNK` from a `ColumnMetaData`."""
    values, start, dictionary = meta[5], meta[9], meta.get(11, 0)
    has_dictionary = dictionary > 0 and (dictionary < start or not start)
    start = dictionary if has_dictionary else start
    size = max(meta[6], values * _WIDTHS.get(meta[1], 8))
    nulls = meta.get(12, {}).get(3, -1) if values else 0
    # Some writers give no offset for the dictionary, but all name its encoding.
    repeats = not {2, 8}.isdisjoint(meta[2]) and _DELTA_ENCODINGS.isdisjoint(meta[2])
    return rows, values, start, start + meta[7], size, nulls, repeats


def _struct(data: bytes, at: int, on_group: _Add | None = None) -> tuple[_Struct, int]:
    """Return a struct and where it ends. Row groups go to `on_group`, so that none is kept."""
    fields: _Struct = {}
    number = 0
    while header := data[at]:
        kind, at = header & 15, at + 1
        if header > 15:
            number += header >> 4
        else:
            number, at = _value(data, at, 4)
        if 3 < kind < 7 and (byte := data[at]) < 128:  # Most fields are small integers.
            fields[number], at = (byte >> 1) ^ -(byte & 1), at + 1
        elif on_group and number == _ROW_GROUPS and kind == _LIST:
            at = _list(data, at, on_group)
        elif kind > 2:  # A boolean's value is its kind.
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _list(data: bytes, at: int, add: _Add) -> int:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _unsigned(data, at)
    if count > len(data) - at:
        raise ValueError
    for _ in range(count):
        value, at = _value(data, at, kind)
        add(value)
    return at


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if 3 < kind < 7:
        number, at = _unsigned(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _STRUCT:
        return _struct(data, at)
    if kind == _BINARY:
        size, at = _unsigned(data, at)
        return None, at + size
    if kind in (_LIST, _SET):
        items: list[object] = []
        return items, _list(data, at, items.append)
    if kind <= _BYTE or kind == _DOUBLE:
        return None, at + (8 if kind == _DOUBLE else 1)
    raise ValueError


def _unsigned(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        shift, at = shift + 7, at + 1
        if shift > 63:
            raise ValueError
    return number | byte << shift, at + 1
