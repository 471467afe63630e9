"""The numbers that we need from a footer and from the headers of pages.

pyarrow exposes the footer's, but aborts the whole process on some damaged footers. Both are
Thrift's compact encoding of the structs in parquet-format's `parquet.thrift`.
"""

from __future__ import annotations

import re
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
_ROW_GROUPS = 4
_WIDTHS = {0: 1, 1: 4, 4: 4}  # boolean, int32 and float; the rest take at least 8 bytes a value
_DICTIONARY_ENCODINGS, _DELTA_ENCODINGS = {2, 8}, {5, 6, 7}
_DICTIONARY_PAGE = b"\x15\x04"
_MALFORMED = (LookupError, TypeError, ValueError, OverflowError, RecursionError, AttributeError)
# A struct of integers alone, in one of the lists that only need skipping.
_INTEGERS = re.compile(rb"(?:[\x15\x16][\x80-\xff]{0,9}[\x00-\x7f])*+\x00")

_Struct = dict[int, Any]
"""A Thrift struct's values, by the fields' numbers in `parquet.thrift`."""


def read_chunks(footer: bytes, leaves: int) -> Chunks:
    """Return a `CHUNK` for each row group and flat column, or raise OSError."""
    try:
        groups = _struct(footer, 0, is_footer=True)[0].get(_ROW_GROUPS, [])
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


def _chunks_of(group: _Struct) -> Chunks:
    """Return a `CHUNK` for each `ColumnMetaData` of a `RowGroup`."""
    chunks = []
    for column in group[1]:
        meta = column[3]
        values, start, dictionary = meta[5], meta[9], meta.get(11, 0)
        if dictionary > 0 and (dictionary < start or not start):
            start = dictionary
        size = max(meta[6], values * _WIDTHS.get(meta[1], 8))
        nulls = meta.get(12, {}).get(3, -1) if values else 0
        # Some writers give no offset for the dictionary, but all name its encoding.
        has_dictionary = not _DICTIONARY_ENCODINGS.isdisjoint(meta[2])
        repeats = has_dictionary and _DELTA_ENCODINGS.isdisjoint(meta[2])
        chunks.append((group[3], values, start, start + meta[7], size, nulls, repeats))
    return np.array(chunks, CHUNK)


def _struct(data: bytes, at: int, is_footer: bool = False) -> tuple[_Struct, int]:
    """Return a struct and where it ends. Row groups become chunks at once, to save memory."""
    fields: _Struct = {}
    number = 0
    while header := data[at]:
        kind = header & 15
        if header > 15:
            number, at = number + (header >> 4), at + 1
        else:
            number, at = _value(data, at + 1, _I32)
        # Most fields are small integers or short strings, and a call costs more than either.
        if 3 < kind < 7:
            if (value := data[at]) < 128:
                at += 1
            elif (high := data[at + 1]) < 128:
                value, at = value & 127 | high << 7, at + 2
            else:
                value, at = _varint(data, at)
            fields[number] = (value >> 1) ^ -(value & 1)
        elif kind == _BINARY and data[at] < 128:
            fields[number], at = None, at + 1 + data[at]
        elif kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind == _LIST:
            fields[number], at = _list(data, at, is_footer and number == _ROW_GROUPS)
        elif kind > 2:  # A boolean's value is its kind.
            fields[number], at = _value(data, at, kind)
    return fields, at + 1


def _list(data: bytes, at: int, of_groups: bool = False) -> tuple[list[object], int]:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _varint(data, at)
    if count > len(data) - at:
        raise ValueError
    if 3 < kind < 7 and not of_groups and (small := data[at : at + count]).isascii():
        return [(byte >> 1) ^ -(byte & 1) for byte in small], at + count
    items: list[object] = []
    for _ in range(count):
        if kind != _STRUCT:
            value, at = _value(data, at, kind)
        elif skipped := _INTEGERS.match(data, at):
            value, at = None, skipped.end()
        else:
            value, at = _struct(data, at)
        items.append(_chunks_of(value) if of_groups else value)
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
