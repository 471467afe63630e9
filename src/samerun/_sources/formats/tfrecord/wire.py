"""Protobuf's wire format, read from thousands of messages at once.

Every part of an `Example` is a tag of one byte, a length, and that many bytes. So one NumPy step
reads the next field of every message, whatever their sizes, and a level of nesting costs a few
steps. Nothing here raises on bad bytes: it reports which messages it did not understand.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._sources.files.columns import as_arrow, as_binary

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

FIRST, SECOND, THIRD = 0x0A, 0x12, 0x1A
"""The tags of fields 1 to 3, when they hold bytes or a message."""
NO_KIND, BYTES, FLOATS, INTS = 0, FIRST, SECOND, THIRD
"""A feature's kind is the tag of its list."""

_LONGEST_VARINT, _LONGEST_LENGTH = 10, 5  # bytes
_FEW = 48  # messages, below which a NumPy step costs more than a Python loop over them


class TooManyFieldsError(Exception):
    pass


class ByteRanges(NamedTuple):
    """Ranges of bytes, in order and without overlap."""

    starts: Ints
    stops: Ints
    parents: Ints
    """The row or the message that each belongs to."""

    def pick(self, which: Ints | list[int]) -> ByteRanges:
        return ByteRanges(self.starts[which], self.stops[which], self.parents[which])

    def where(self, mask: NDArray[np.bool_]) -> ByteRanges:
        return self if mask.all() else self.pick(np.flatnonzero(mask))


def field_at(data: Bytes, at: Ints) -> tuple[Bytes, Ints, Ints]:
    """Return the tag, start and stop of the field at each offset. A stop may be past the data."""
    tags, first = data.take(at, mode="clip"), data[1:].take(at, mode="clip")
    starts, lengths, goes_on = at + 2, (first & 0x7F).astype(np.int64), first >> 7
    for position in range(1, _LONGEST_LENGTH):
        if not goes_on.any():
            break
        byte = data.take(starts, mode="clip") * goes_on
        lengths |= (byte & 0x7F).astype(np.int64) << 7 * position
        starts += goes_on
        goes_on = byte >> 7
    else:
        lengths[goes_on > 0] = len(data)
    lengths += starts
    return tags, starts, lengths


def fields(data: Bytes, messages: ByteRanges, most: int) -> tuple[Bytes, ByteRanges, Ints]:
    """Return the tags and the ranges of these messages' fields, with the messages as parents.

    The last result is the indices of the messages that a field overruns. That field is left out.
    Past `most` fields, it raises `TooManyFieldsError`.
    """
    left = messages._replace(parents=np.arange(len(messages.starts)))
    left = left.where(left.starts < left.stops)
    parts: list[tuple[NDArray[Any], ...]] = []
    overrun = []
    while len(left.starts) >= _FEW:
        tags, starts, stops = field_at(data, left.starts)
        part = tags, starts, stops, left.parents
        if not (fits := stops <= left.stops).all():
            overrun += left.parents[~fits].tolist()
            part = tags[fits], starts[fits], stops[fits], left.parents[fits]
        parts.append(part)
        most -= len(part[0])
        if most < 0:
            raise TooManyFieldsError
        left = left._replace(starts=stops).where(stops < left.stops)
    if len(left.starts) or not parts:
        parts.append(_fields_in_python(data.data, left, overrun, most))
    columns = parts[0]
    if len(parts) > 1:
        joined = [np.concatenate(column) for column in zip(*parts, strict=True)]
        order = joined[1].argsort(kind="stable")
        columns = tuple(column.take(order) for column in joined)
    return columns[0], ByteRanges(*columns[1:]), np.array(overrun, np.int64)


def _fields_in_python(
    data: memoryview, messages: ByteRanges, overrun: list[int], most: int
) -> tuple[NDArray[Any], ...]:
    found = array("q")
    for at, end, parent in zip(*(column.tolist() for column in messages), strict=True):
        while at < end:
            start, length, shift, byte = at + 1, 0, 0, 0x80
            while byte > 0x7F and start < end and shift < 7 * _LONGEST_LENGTH:
                byte = data[start]
                length |= (byte & 0x7F) << shift
                start, shift = start + 1, shift + 7
            if byte > 0x7F or start + length > end:
                overrun.append(parent)
                break
            found.extend((data[at], start, start + length, parent))
            most -= 1
            if most < 0:
                raise TooManyFieldsError
            at = start + length
    tags, *spans = np.asarray(found, np.int64).reshape(-1, 4).T.copy()
    return tags.astype(np.uint8), *spans


def gather(data: Bytes, starts: Ints, stops: Ints) -> pa.LargeBinaryArray:
    """Copy ascending byte ranges, by taking every other value of an Arrow binary array."""
    offsets = np.zeros(2 * len(starts) + 1, np.int64)
    offsets[1::2], offsets[2::2] = starts, stops
    return as_binary(data, offsets).take(as_arrow(np.arange(1, len(offsets) - 1, 2)))


def gather_joined(data: Bytes, starts: Ints, stops: Ints) -> Bytes:
    """Copy ranges that are not empty, end to end."""
    sizes = stops - starts
    if (sizes == sizes[0]).all():
        return at_every_byte(data, f"V{sizes[0]}")[starts].view(np.uint8)
    return np.frombuffer(gather(data, starts, stops).buffers()[2], np.uint8, int(sizes.sum()))


def at_every_byte(data: Bytes, dtype: str) -> NDArray[Any]:
    """Return a view with a value at every offset. Index it with brackets: `take` would copy it."""
    count = max(len(data) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray(count, dtype, data, strides=(1,))


def varints(packed: Bytes) -> Ints:
    """Return the numbers in bytes that are known to hold whole varints."""
    ends = np.flatnonzero(packed < 0x80)
    values = packed.take(ends).astype(np.int64)
    # From each one's last byte, which is its highest, back to its first.
    digits = np.concatenate([np.zeros(_LONGEST_VARINT, np.uint8), packed])
    goes_on = np.ones(len(ends), np.uint8)
    for back in range(1, _LONGEST_VARINT):
        byte = digits[_LONGEST_VARINT - back :].take(ends)
        goes_on &= byte >> 7
        if not goes_on.any():
            break
        values <<= goes_on * 7
        values |= (byte & 0x7F) * goes_on
    return values


def offsets_of(counts: Ints) -> Ints:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def joined(records: Sequence[bytes | memoryview]) -> tuple[Bytes, Ints]:
    """Return records end to end, and their offsets."""
    offsets = offsets_of(np.array(list(map(len, records)), np.int64))
    return np.frombuffer(b"".join(records), np.uint8), offsets


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """Concatenate `range(first, first + count)` for each first and count.

    >>> ranges(np.array([5, 2, 9]), np.array([2, 0, 1])).tolist()
    [5, 6, 9]
    """
    offsets = offsets_of(counts)
    return np.repeat(firsts - offsets[:-1], counts) + np.arange(offsets[-1], dtype=np.int64)
