"""Decoding a block with Arrow's JSON reader, which runs outside the GIL.

It is for files in which indexing found no bad row, so that each record is one object whose values
have the columns' types, or is not valid JSON. Arrow then differs from `json.loads` in four ways,
and each is checked. It takes invalid UTF-8 and half of a surrogate pair, reads `-0` as -0.0, and
stops without an error at anything between two objects.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import types

from samerun._sources.files.columns import as_binary, view_numbers
from samerun._sources.files.schema import is_dict_of_columns, with_nulls
from samerun._sources.formats.text import Positions

_CHUNK_BYTES = 1 << 19
_INTEGER_MINUS_ZERO = re.compile(rb"-(?<=[\s,\[:]-)0[\s,\]}]")


def read_leaves(
    text: memoryview, starts: Positions, stops: Positions, schema: pa.Schema, stored: pa.Schema
) -> pa.Table | None:
    """Return the columns of `stored`, or None unless they are surely what `json.loads` gives."""
    codes, longest = np.frombuffer(text, np.uint8), int((stops - starts).max())
    if (codes[starts] != ord("{")).any() or (codes[stops - 1] != ord("}")).any():
        return None
    asked = pa.schema(_readable(schema, iter(stored.types)))
    try:
        as_binary(text, np.array([0, len(text)]), pa.large_string()).validate(full=True)
        table = pyarrow.json.read_json(
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(False, max(_CHUNK_BYTES, 2 * longest)),
            pyarrow.json.ParseOptions(asked, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
        leaves = zip(_leaves(schema, table.columns), stored, strict=True)
        arrays = [leaf.cast(with_nulls(field.type)) for leaf, field in leaves]
    except pa.ArrowException:
        return None
    if any(map(_has_minus_zero, arrays)) and _INTEGER_MINUS_ZERO.search(text):
        return None
    return pa.table(arrays, stored.names) if table.num_rows == len(starts) else None


def _readable(fields: Iterable[pa.Field], kinds: Iterator[pa.DataType]) -> Iterator[pa.Field]:
    """Yield the fields to ask Arrow for, given the stored types of their leaves."""
    for field in fields:
        if is_dict_of_columns(field):
            yield pa.field(field.name, pa.struct(_readable(field.type, kinds)))
        else:
            yield pa.field(field.name, _with_plain_lists(next(kinds)))


def _with_plain_lists(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_with_plain_lists(kind.value_type)) if kind.num_fields else kind


def _leaves(
    fields: Iterable[pa.Field], columns: list[pa.ChunkedArray]
) -> Iterator[pa.ChunkedArray]:
    for field, column in zip(fields, columns, strict=True):
        yield from _leaves(field.type, column.flatten()) if is_dict_of_columns(field) else [column]


def _has_minus_zero(column: pa.ChunkedArray) -> bool:
    for array in column.chunks:
        while types.is_fixed_size_list(array.type):
            array = array.flatten()
        if array.type == pa.float64() and (view_numbers(array).view(np.uint64) == 1 << 63).any():
            return True
    return False
