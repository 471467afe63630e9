"""How parsed JSON rows are stored in a decoded block, so that they come back exactly.

A *leaf* is a column of a batch that is not a dict of columns. A block has a column for each leaf.
Text and numbers keep their Arrow type. Any other value, such as a chat's messages, is stored by
`marshal`, which keeps key order, big integers and NaN, and loads faster than JSON.
"""

from __future__ import annotations

import marshal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._sources.files.columns import Gathered, as_indices, bitmap, to_values
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.schema import array_spec, is_dict_of_columns, numpy_dtype
from samerun._sources.files.tables import Decoded
from samerun._sources.formats.text import Positions
from samerun._storage.content import Content

Parse = Callable[[list[bytes], pa.Schema], Mapping[str, list[Any]]]

# A block's cache key covers its schema, and so this. `marshal` may change with Python's version.
_VERSION = f"1 {sys.version_info[:2]}"
_ROWS_AT_ONCE = 512
_TEXT, MARSHALLED = pa.large_string(), pa.large_binary()
_PLAIN = (_TEXT, pa.bool_(), pa.int64(), pa.float64())


def leaves_of(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        yield from leaves_of(field.type) if is_dict_of_columns(field) else [field]


def nested(fields: Iterable[pa.Field], leaves: Iterator[Any]) -> dict[str, Any]:
    """Return the columns of `fields`, given those of their leaves."""
    return {
        field.name: nested(field.type, leaves) if is_dict_of_columns(field) else next(leaves)
        for field in fields
    }


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return the columns of a block. Its metadata holds `schema`, for `decode`."""
    fields = []
    for i, leaf in enumerate(leaves_of(schema)):
        is_exact = leaf.type in _PLAIN or (leaf.type.num_fields and array_spec(leaf))
        fields.append(leaf.with_name(str(i)) if is_exact else pa.field(str(i), MARSHALLED, False))
    return pa.schema(fields, {"version": _VERSION, "rows": schema.serialize().to_pybytes()})


def schema_of_rows(stored: pa.Schema) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(stored.metadata[b"rows"]))


def loaded(column: Gathered, stored: pa.Field) -> Gathered:
    """Return a leaf's values, given its column of a block."""
    if stored.type == MARSHALLED:
        return list(map(marshal.loads, to_values(column, stored)))
    return column


def decode(
    content: Content, starts: Positions, stops: Positions, stored: pa.Schema, parse: Parse
) -> Decoded:
    """Return a block. A row is marked as bad if it is, or if its text has a lone surrogate."""
    schema = schema_of_rows(stored)
    rows, encoders = len(starts), [_encoder(field) for field in stored]
    parts: list[list[_Part]] = []
    bad: list[int] = []

    def add(start: int, stop: int) -> None:
        base = int(starts[start])
        text = content.read(base, int(stops[stop - 1]))
        firsts, lasts = (starts[start:stop] - base).tolist(), (stops[start:stop] - base).tolist()
        try:
            columns = parse([text[a:b] for a, b in zip(firsts, lasts, strict=True)], schema)
            leaves = zip(encoders, _leaf_values(schema, columns), strict=True)
            parts.append([encode(values) for encode, values in leaves])
        except (BadRecordError, UnicodeEncodeError):
            if stop - start > 1:
                add(start, (start + stop) // 2)
                add((start + stop) // 2, stop)
                return
            bad.append(start)
            if len(bad) == rows or len(bad) > 1 + rows // 100:  # Most batches would hold one.
                raise ValueError("Too many rows must be read in place.") from None

    for start in range(0, rows, _ROWS_AT_ONCE):
        add(start, min(start + _ROWS_AT_ONCE, rows))
    table = pa.record_batch(list(map(_joined, zip(*parts, strict=True), stored)), stored.names)
    if bad:  # Each gets the values of the good row before it.
        good_so_far = np.isin(np.arange(rows), bad, invert=True).cumsum()
        table = table.take(as_indices((good_so_far - 1).clip(0)))
    return Decoded(table, dict.fromkeys(bad, "it must be read in place"))


def _leaf_values(fields: Iterable[pa.Field], columns: Mapping[str, Any]) -> Iterator[list[Any]]:
    for field in fields:
        values = columns[field.name]
        if is_dict_of_columns(field):
            members = {inner.name: [row[inner.name] for row in values] for inner in field.type}
            yield from _leaf_values(field.type, members)
        else:
            yield values


# Arrays are made from buffers, because `pyarrow.array` imports pandas.


class _Part(NamedTuple):
    """Some rows of a block's column."""

    numbers: NDArray[Any]
    """The values, or how many bytes each has in `data`."""
    data: bytes
    is_valid: list[bool]
    """Empty unless the column has nulls."""


def _encoder(stored: pa.Field) -> Callable[[list[Any]], _Part]:
    kind, has_nulls = stored.type, stored.nullable
    dtype, _ = array_spec(stored) or (numpy_dtype(kind), ())
    as_bytes, blank = (str.encode, "") if kind == _TEXT else (marshal.dumps, 0)

    def encode(values: list[Any]) -> _Part:
        is_valid = []
        if has_nulls:
            is_valid = [value is not None for value in values]
            values = [blank if value is None else value for value in values]
        if dtype is not None:
            return _Part(np.array(values, dtype), b"", is_valid)
        pieces = list(map(as_bytes, values))
        return _Part(np.fromiter(map(len, pieces), np.int64), b"".join(pieces), is_valid)

    return encode


def _joined(parts: tuple[_Part, ...], stored: pa.Field) -> pa.Array:
    numbers = np.concatenate([part.numbers for part in parts])
    flags = list(chain.from_iterable(part.is_valid for part in parts))
    nulls = bitmap(np.array(flags)) if flags else None
    if stored.type in (_TEXT, MARSHALLED):
        offsets, data = np.append(0, numbers.cumsum()), b"".join(part.data for part in parts)
        buffers = [nulls, pa.py_buffer(offsets), pa.py_buffer(data)]
        return pa.Array.from_buffers(stored.type, len(numbers), buffers)
    buffers = [nulls, bitmap(numbers.ravel()) if numbers.dtype == bool else pa.py_buffer(numbers)]
    array = pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), numbers.size, buffers)
    for size in numbers.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
