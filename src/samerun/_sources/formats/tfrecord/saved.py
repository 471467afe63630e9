"""Rebuilding the columns that `Dataset.save` flattened into features.

A saved shard's first record starts with a note of the columns' types. The layout is a stored
format, which the manual's page on saving describes.
"""

from __future__ import annotations

import json
import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._sources.files.columns import as_arrow, bitmap, view_numbers
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.schema import SAVED, is_list, numpy_dtype, saved_schema, with_nulls
from samerun._sources.formats.tfrecord import checksums, wire
from samerun._sources.formats.tfrecord.columns import feature_lists
from samerun._sources.formats.tfrecord.examples import Examples
from samerun._sources.formats.tfrecord.wire import Ints
from samerun._storage.content import Content
from samerun._storage.limits import Limits

_NOTE = re.compile(rb"\xc2\x3e([\x80-\xff]{0,4}[\x00-\x7f])(?=samerun-1)")  # field 1000
_UNLIKE = "its features are not those that save() wrote"


def noted_schema(content: Content, limits: Limits) -> pa.Schema | None:
    """Return the columns of a file that `save` wrote, or None for any other."""
    start = checksums.HEADER.size
    head = content.read(0, min(content.size, start + 32))
    if not (match := _NOTE.match(head, start)):
        return None
    stop = checksums.HEADER.unpack_from(head)[0] + checksums.FRAME_BYTES
    if stop > min(content.size, limits.record_bytes):
        return None
    frame = content.read(0, stop)
    if checksums.find_damage(np.frombuffer(frame, np.uint8), np.array([0, stop])):
        return None
    size = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(match[1]))
    return saved_schema(frame[match.end() : match.end() + size].removeprefix(b"samerun-1"))


def column(examples: Examples, field: pa.Field) -> pa.Array:
    try:
        return _Assembly(examples, json.loads(field.metadata[SAVED])).by_row(field.name, field)
    except (pa.ArrowException, ValueError, TypeError):
        raise BadRecordError(_UNLIKE) from None


class _Assembly:
    """Builds one column. `wide` names the features whose numbers are stored as 8 raw bytes."""

    def __init__(self, examples: Examples, wide: list[str]) -> None:
        self._examples, self._wide = examples, wide

    def by_row(self, name: str, field: pa.Field) -> pa.Array:
        """Return one value for each row, of a column or a struct's member that is in no list."""
        kind, rows = with_nulls(field.type), self._examples.rows
        if types.is_null(kind):
            return pa.nulls(rows)
        if types.is_struct(kind):
            members = [self.by_row(f"{name}/{member.name}", member) for member in field.type]
            valid = bitmap(self._has(name, pa.null()))
            return pa.Array.from_buffers(kind, rows, [valid], children=members)
        present = self._has(name, kind)
        values = self._items(name, kind, present.astype(np.int64), None)
        if present.all():
            return values
        return values.take(as_arrow(np.maximum(present.cumsum() - 1, 0), present))

    def _has(self, name: str, kind: pa.DataType) -> NDArray[np.bool_]:
        """Return which rows have a value, judged by the first feature that it is written to."""
        while types.is_fixed_size_list(kind) or (types.is_struct(kind) and kind.num_fields):
            if types.is_struct(kind):
                name += f"/{kind[0].name}"
            kind = kind.field(0).type
        if is_list(kind) and (lengths := f"{name}/lengths0") in self._examples.features:
            return view_numbers(self._lists(lengths, pa.int64()).is_valid())
        return view_numbers(self._lists(name, getattr(kind, "value_type", kind)).is_valid())

    def _items(self, name: str, kind: pa.DataType, counts: Ints, depth: int | None) -> pa.Array:
        """Return the values of all rows end to end, of which each row has `counts`."""
        total = int(counts.sum())
        if types.is_struct(kind):
            members = [self._items(f"{name}/{f.name}", f.type, counts, depth) for f in kind]
            return pa.Array.from_buffers(kind, total, [None], children=members)
        if types.is_fixed_size_list(kind):
            items = self._items(name, kind.value_type, counts * kind.list_size, depth or 0)
            return pa.Array.from_buffers(kind, total, [None], children=[items])
        if not is_list(kind):
            return self._leaves(name, kind, counts)
        if depth is None and not types.is_nested(kind.value_type):
            lengths = _lengths(self._lists(name, kind.value_type))[counts > 0]
        else:
            lengths = view_numbers(self._leaves(f"{name}/lengths{depth or 0}", pa.int64(), counts))
        if (lengths < 0).any():
            raise BadRecordError(_UNLIKE)
        offsets = wire.offsets_of(lengths)
        inner = np.diff(offsets[wire.offsets_of(counts)])
        items = self._items(name, kind.value_type, inner, (depth or 0) + 1)
        return pa.Array.from_buffers(kind, total, [None, pa.py_buffer(offsets)], children=[items])

    def _leaves(self, name: str, kind: pa.DataType, counts: Ints) -> pa.Array:
        lists = self._lists(name, kind)
        if not np.array_equal(_lengths(lists), counts):
            raise BadRecordError(_UNLIKE)
        values = lists.flatten()
        if not len(values):
            return pa.nulls(0, kind)
        if name in self._wide:
            values = values.cast(pa.binary(8))
        elif types.is_temporal(kind):
            values = values.cast(pa.int64() if kind.bit_width == 64 else pa.int32())
        elif types.is_decimal(kind):
            return values.cast(pa.large_string()).cast(kind)
        elif kind == pa.float16():
            return as_arrow(view_numbers(values).astype(numpy_dtype(kind)))
        elif kind != pa.uint64():
            return values.cast(kind)
        return values.view(kind)

    def _lists(self, name: str, kind: pa.DataType) -> pa.Array:
        if name in self._wide or not types.is_primitive(kind):
            stored = pa.large_binary()
        else:
            stored = pa.float32() if types.is_floating(kind) else pa.int64()
        return feature_lists(self._examples, name, stored)


def _lengths(lists: pa.Array) -> Ints:
    lengths: Ints = np.diff(view_numbers(lists.offsets)) * view_numbers(lists.is_valid())
    return lengths
