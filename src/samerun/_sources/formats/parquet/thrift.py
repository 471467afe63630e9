"""The numbers that we need from a footer and from the headers of pages.

pyarrow exposes the footer's, but aborts the whole process on some damaged footers. Both are
Thrift's compact encoding of the structs in parquet-format's `parquet.thrift`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK = np.dtype(
    [(name, "<i8") for name in ("rows", "values", "start", "stop", "size", "nulls", "repeats")]
)
"""A column chunk. `size` is about its decoded bytes. `nulls` is -1 if unknown. `repeats` is 1 if
its values can be read as a dictionary."""
Chunks = NDArray[np.void]
PAGE_HEAD_BYTES = 64

_STRUCT, _LIST, _SET, _BINARY, _DOUBLE, _I32, _BYTE = 12, 9, 10, 8, 7, 5, 3
_ROW_GROUPS, _COLUMNS = 4, 1
_WIDTHS = {0: 1, 1: 4, 4: 4}  # boolean, int32 and float; the rest take at least 8 bytes a value
_DICTIONARY_ENCODINGS, _DELTA_ENCODINGS = {2, 8}, {5, 6, 7}
_DICTIONARY_PAGE = b"\x15\x04"
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, RecursionError, AttributeError)

# A `ColumnChunk` as most writers store it. Small files are mostly these, and `_struct` is several
# times slower. A field starts with a byte: the step to its number, and then its kind.
_USUAL_COLUMN = re.compile(
    rb"""
    \x26 INT \x1c \x15 (INT)                    # file_offset; meta_data and its type
    \x19 (\x15 SMALL | \x25 SMALL{2} | \x35 SMALL{3} | \x45 SMALL{4})   # encodings
    \x19 (?: \x18 | \x38 TEXT{2}) TEXT \x15 INT # path_in_schema, codec
    \x16 (INT) \x16 (INT) \x16 (INT) \x26 (INT) # num_values, two sizes, data_page_offset
    (?: \x26 (INT) \x1c | \x3c)                 # dictionary_page_offset; statistics
    (?: (?: \x18 TEXT){2} \x16 | \x36) (INT)    # max, min, null_count
    (?: [\x18\x28] TEXT | [\x11\x12])* \x00    # max_value, min_value, whether they are exact
    \x19 (?: \x1c | \x2c INTS | \x3c INTS{2}) INTS                      # encoding_stats
    (?: \x3c (?: \x16 INT)?                     # size_statistics, with histograms of levels
        (?: [\x19\x29] (?: \x06 | \x16 INT | \x26 INT{2} | \x36 INT{3} | \x46 INT{4}))* \x00
    )? \x00 INTS                                # where the page indexes are
    """.replace(b"INTS", rb"(?: (?: [\x15\x16] INT)* \x00)")
    .replace(b"INT", rb"(?: [\x80-\xff]{0,9} SMALL)")
    .replace(b"SMALL", rb"[\x00-\x7f]")
    .replace(b"TEXT", b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (n, n) for n in range(40))),
    re.VERBOSE | re.DOTALL,
)

_Struct = dict[int, Any]
"""A Thrift struct's values, by the fields' numbers in `parquet.thrift`."""
_Parse = Callable[[bytes, int], tuple[Any, int]]
"""Returns the value that starts at an offset, and where it ends."""


def read_chunks(footer: bytes, leaves: int) -> Chunks:
    """Return a `CHUNK` for each row group and flat column, or raise OSError."""
    try:
        groups = _struct(footer, 0, _ROW_GROUPS, _row_group)[0].get(_ROW_GROUPS, [])
        return np.array(groups, CHUNK).reshape(len(groups), leaves)
    except _MALFORMED:
        raise OSError("its row groups do not match its schema") from None


def read_page(head: bytes) -> tuple[int, int]:
    """Return a page's decompressed bytes, and its count of values if it is a dictionary, or 0."""
    try:
        if head.startswith(_DICTIONARY_PAGE):
            page = _struct(head, 0)[0]
            return max(page[2], page[3], 0), max(page[7][1], 0)
        return max(_value(head, 3, _I32)[0], 0), 0
    except _MALFORMED:
        return 0, 0  # pyarrow reports the damage.


def _row_group(data: bytes, at: int) -> tuple[Chunks, int]:
    group, at = _struct(data, at, _COLUMNS, _column)
    return np.array([(group[3], *column) for column in group[_COLUMNS]], CHUNK), at


def _column(data: bytes, at: int) -> tuple[tuple[int, ...], int]:
    """Parse a `ColumnChunk` into a `CHUNK` without its rows."""
    encodings: Iterable[int]
    if usual := _USUAL_COLUMN.match(data, at):
        encodings, at = _encodings(usual[2]), usual.end()
        numbers = map(_integer, usual.group(1, 3, 4, 5, 6, 7, 8))
        kind, values, size, stored, start, dictionary, nulls = numbers
    else:
        column, at = _struct(data, at)
        meta = column[3]
        kind, encodings, values, size, stored, start = (meta[n] for n in (1, 2, 5, 6, 7, 9))
        dictionary, nulls = meta.get(11, 0), meta.get(12, {}).get(3, -1)
    if dictionary > 0 and (dictionary < start or not start):
        start = dictionary
    size = max(size, values * _WIDTHS.get(kind, 8))
    # Some writers give no offset for the dictionary, but all name its encoding.
    has_dictionary = not _DICTIONARY_ENCODINGS.isdisjoint(encodings)
    repeats = has_dictionary and _DELTA_ENCODINGS.isdisjoint(encodings)
    return (values, start, start + stored, size, nulls if values else 0, repeats), at


@functools.lru_cache(maxsize=4096)
def _integer(stored: bytes | None) -> int:
    return int(_value(stored, 0, _I32)[0]) if stored else 0


@functools.lru_cache
def _encodings(stored: bytes) -> list[int]:
    return _list(stored, 0)[0]


def _struct(
    data: bytes, at: int, listed: int = 0, parse_item: _Parse | None = None
) -> tuple[_Struct, int]:
    """Parse a struct. `parse_item` parses the items of the list in its field number `listed`."""
    fields: _Struct = {}
    number = 0
    while header := data[at]:
        kind, at = header & 15, at + 1
        if header > 15:
            number += header >> 4
        else:
            number, at = _value(data, at, _I32)
        if 3 < kind < 7 and (byte := data[at]) < 128:  # Most fields are small integers.
            fields[number], at = (byte >> 1) ^ -(byte & 1), at + 1
        elif kind == _LIST and number == listed:
            fields[number], at = _list(data, at, parse_item)
            if parse_item is _row_group:  # We need nothing more of a footer.
                break
        elif kind > 2:  # A boolean's value is its kind.
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _list(data: bytes, at: int, parse_item: _Parse | None = None) -> tuple[list[Any], int]:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _varint(data, at)
    if count > len(data) - at:
        raise ValueError
    items = []
    for _ in range(count):
        item, at = parse_item(data, at) if parse_item else _value(data, at, kind)
        items.append(item)
    return items, at


def _value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if 3 < kind < 7:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _BINARY:
        size, at = _varint(data, at)
        return None, at + size
    if kind == _STRUCT:
        return _struct(data, at)
    if kind in (_LIST, _SET):
        return _list(data, at)
    if kind <= _BYTE or kind == _DOUBLE:
        return None, at + (8 if kind == _DOUBLE else 1)
    raise ValueError


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        shift, at = shift + 7, at + 1
        if shift > 63:
            raise ValueError
    return number | byte << shift, at + 1
