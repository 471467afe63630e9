"""TFRecord shards of `tf.train.Example`s, written without TensorFlow.

A feature is a flat list of int64, float32 or bytes, so a column is flattened: a dict's members
become `name/member`, and ragged axes add `name/lengths0` and so on. Each shard's first record has a
*note* of the columns' types, in a field that TensorFlow skips. `read` restores the types from it.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._dataset.operations.saving.rows import Row, UnfitError, to_array
from samerun._dataset.operations.saving.writer import Groups, SavedColumns, ShardWriter
from samerun._errors import import_extra, show
from samerun._order.seeds import Ids
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.schema import SAVED, describe, is_list, with_nulls
from samerun._sources.formats.tfrecord.examples import message_class
from samerun._sources.formats.tfrecord.framing import framed

_OTHER_FORMAT = "Convert it in map(), or pass format='parquet'"


class _FlatFeature(NamedTuple):
    name: str
    values: pa.Array
    rows: Ids  # the rows that have this feature
    offsets: Ids  # where each of those rows' values start, and where the last one's stop


class TfRecordWriter(ShardWriter):
    suffix = "tfrecord"

    def __init__(self) -> None:
        for module in "crc32c", "google.protobuf.message":
            import_extra(module, "tfrecord", "Saving TFRecord files")

    def inspect(self, rows: list[Row], schema: pa.Schema) -> frozenset[str]:
        """Name the features that float32 would round. Integer columns may yet become floats."""
        features = [feature for field in schema for feature in _features(rows, field)]
        return frozenset(feature.name for feature in features if _would_round(feature.values))

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        # Protobuf reads two messages in a row as one, and `read` expects the note to come first.
        note = _note(columns)
        for rows in groups:
            features = [feature for field in columns.schema for feature in _features(rows, field)]
            [(name, count)] = Counter(feature.name for feature in features).most_common(1)
            if count > 1:
                problem = "part of another column becomes a feature of that name"
                raise UnfitError(name, problem, "Rename one in map()")
            examples = [message_class("Record")() for _ in rows]
            for feature in features:
                _add_feature(examples, feature, is_wide=feature.name in columns.findings)
            for example in examples:
                file.writelines(framed(note + example.SerializeToString()))
                note = b""


def _note(columns: SavedColumns) -> bytes:
    """Serialize the schema. Each field lists its features that store float64 as bytes."""
    fields = []
    for field in columns.schema:
        doubles = [f.name for f in _features([], field) if types.is_float64(f.values.type)]
        wide = [name for name in doubles if name in columns.findings]
        fields.append(field.with_metadata({SAVED: json.dumps(wide)}))
    note = b"samerun-1" + pa.schema(fields).serialize().to_pybytes()
    return bytes(message_class("SavedNote")(note=note).SerializeToString())


def _features(rows: list[Row], field: pa.Field) -> Iterator[_FlatFeature]:
    array = to_array([row.get(field.name) for row in rows], with_nulls(field.type), field.name)
    whole = _FlatFeature(field.name, array, np.arange(len(rows)), np.arange(len(rows) + 1))
    return _flattened(whole, field, None)


def _flattened(whole: _FlatFeature, field: pa.Field, depth: int | None) -> Iterator[_FlatFeature]:
    """`depth` counts the ragged axes above, and is None outside any list."""
    name, array, rows, offsets = whole
    kind = field.type
    if array.null_count:
        if depth is not None:
            raise UnfitError(name, "a TFRecord list cannot have a missing item", _OTHER_FORMAT)
        rows = rows[np.flatnonzero(_numbers(array.is_valid()))]
        array = pa.nulls(0) if types.is_null(kind) else array.drop_null()
        offsets = np.arange(len(rows) + 1)
    if types.is_struct(kind):
        if depth is None:  # This empty feature distinguishes a dict of nulls from a null dict.
            yield _FlatFeature(name, pa.nulls(0), rows, np.zeros_like(offsets))
        for member, values in zip(kind, array.flatten(), strict=True):
            part = _FlatFeature(f"{name}/{member.name}", values, rows, offsets)
            yield from _flattened(part, member, depth)
    elif is_list(kind):
        is_ragged, lengths = types.is_large_list(kind), _numbers(array.value_lengths())
        if is_ragged and (depth is not None or types.is_nested(kind.value_type)):
            yield _FlatFeature(f"{name}/lengths{depth or 0}", pa.array(lengths), rows, offsets)
        items = _FlatFeature(name, array.flatten(), rows, np.append(0, lengths.cumsum())[offsets])
        yield from _flattened(items, kind.value_field, (depth or 0) + int(is_ragged))
    elif types.is_nested(kind) or types.is_interval(kind):
        raise UnfitError(name, f"TFRecord cannot hold {show(describe(field))}", _OTHER_FORMAT)
    else:
        yield _FlatFeature(name, array, rows, offsets)


def _numbers(array: pa.Array) -> NDArray[Any]:
    if types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    return view_numbers(array, pa.field("", array.type))


def _would_round(values: pa.Array) -> bool:
    if not (types.is_float64(values.type) or types.is_integer(values.type)):
        return False
    numbers = _numbers(values)
    with np.errstate(all="ignore"):
        return not np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)


def _add_feature(examples: list[Any], feature: _FlatFeature, *, is_wide: bool) -> None:
    """Add an entry to every example. `is_wide` stores float64 exactly, as 8 bytes a value."""
    key = feature.name.encode()
    entries = [example.context.entry.add(key=key).value for example in examples]
    for entry in entries:  # A row without the feature still gets an entry, with no list.
        entry.SetInParent()
    list_name, values = _list_values(feature.values, is_wide)
    ranges = pairwise(feature.offsets.tolist())
    for row, (start, stop) in zip(feature.rows.tolist(), ranges, strict=True):
        message = getattr(entries[row], list_name)
        message.SetInParent()
        if list_name != "floats":
            message.value.extend(values[start:stop])
        elif start < stop:  # Packed floats are encoded like one value of a `BytesList`.
            packed = message_class("BytesList")(value=[values[start:stop].tobytes()])
            message.MergeFromString(packed.SerializeToString())


def _list_values(values: pa.Array, is_wide: bool) -> tuple[str, Any]:
    """Return the name of the list in a `Feature` that holds these values, and its items."""
    kind = values.type
    if types.is_null(kind):
        return "ints", []
    if types.is_float64(kind) and is_wide:
        return "bytes", _numbers(values).astype("<f8").view("V8").tolist()
    if types.is_floating(kind):
        return "floats", _numbers(values).astype("<f4")
    if types.is_primitive(kind):
        return "ints", _numbers(values).astype(np.int64).tolist()
    texts = values.cast(pa.large_string()) if types.is_decimal(kind) else values
    return "bytes", texts.cast(pa.large_binary()).to_pylist()
