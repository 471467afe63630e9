"""TFRecord shards of `tf.train.Example`s, written without TensorFlow.

A feature is a flat list of int64, float32 or bytes, so a column is taken apart: a dict's members
become `name/member`, and ragged axes add `name/lengths0` and so on. Each shard's first record has
the columns' types in a field that TensorFlow skips. `read` puts the columns together by them.
"""

from __future__ import annotations

import json
import struct
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._dataset.operations.saving.arrays import to_array
from samerun._dataset.operations.saving.rows import Row, UnfitError
from samerun._dataset.operations.saving.writer import Columns, Writer
from samerun._errors import import_extra, show
from samerun._order.seeds import Ids
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.schema import describe, is_list, with_gaps
from samerun._sources.formats.tfrecord import checksums

_NOTE_FIELD, _NOTE_START, _SAVED = 1000, b"samerun-1", b"samerun.saved"
_BYTES, _FLOATS, _INTS = 1, 2, 3  # the fields of a Feature
_OTHER_FORMAT = "Convert it in map(), or pass format='parquet'"
_VARINTS_AT_A_TIME = 1 << 16


class _Feature(NamedTuple):
    name: str
    values: pa.Array
    rows: Ids
    """The rows that have it."""
    cuts: Ids
    """Where each of those rows' values start, and where the last one's stop."""


class TfRecord(Writer):
    suffix = "tfrecord"

    def __init__(self) -> None:
        import_extra("crc32c", "tfrecord", "Saving TFRecord files")

    def survey(self, rows: list[Row], schema: pa.Schema) -> set[str]:
        """Name the features that float32 would round. Integers count: floats may join them."""
        features = [feature for field in schema for feature in _features(rows, field)]
        return {feature.name for feature in features if _would_round(feature.values)}

    def write(self, file: BinaryIO, groups: Iterator[list[Row]], columns: Columns, at: int) -> None:
        note, wide = _note(columns), columns.remarks
        for rows in groups:
            features = [feature for field in columns.schema for feature in _features(rows, field)]
            [(name, count)] = Counter(feature.name for feature in features).most_common(1)
            if count > 1:
                problem = "part of another column becomes a feature of that name"
                raise UnfitError(name, problem, "Rename one in map()")
            entries = [_entries(feature, len(rows), feature.name in wide) for feature in features]
            for row in zip(*entries, strict=True):
                record = note + _field(1, b"".join(row))
                length, note = struct.pack("<Q", len(record)), b""
                file.writelines((length, _checksum(length), record, _checksum(record)))


def _note(columns: Columns) -> bytes:
    fields = []
    for field in columns.schema:
        doubles = [f.name for f in _features([], field) if types.is_float64(f.values.type)]
        wide = [name for name in doubles if name in columns.remarks]
        fields.append(field.with_metadata({_SAVED: json.dumps(wide)}))
    return _field(_NOTE_FIELD, _NOTE_START + pa.schema(fields).serialize().to_pybytes())


def _features(rows: list[Row], field: pa.Field) -> Iterator[_Feature]:
    array = to_array([row.get(field.name) for row in rows], with_gaps(field.type), field.name)
    whole = _Feature(field.name, array, np.arange(len(rows)), np.arange(len(rows) + 1))
    return _taken_apart(whole, field, None)


def _taken_apart(whole: _Feature, field: pa.Field, depth: int | None) -> Iterator[_Feature]:
    """`depth` counts the ragged axes above, and is None outside any list."""
    name, array, rows, cuts = whole
    kind = field.type
    if array.null_count:
        if depth is not None:
            raise UnfitError(name, "a TFRecord list cannot have a missing item", _OTHER_FORMAT)
        rows = rows[np.flatnonzero(_numbers(array.is_valid()))]
        array = pa.nulls(0) if types.is_null(kind) else array.drop_null()
        cuts = np.arange(len(rows) + 1)
    if types.is_struct(kind):
        if depth is None:  # An empty feature tells a dict of gaps from a missing one.
            yield _Feature(name, pa.nulls(0), rows, np.zeros_like(cuts))
        for member, values in zip(kind, array.flatten(), strict=True):
            part = _Feature(f"{name}/{member.name}", values, rows, cuts)
            yield from _taken_apart(part, member, depth)
    elif is_list(kind):
        is_ragged, lengths = types.is_large_list(kind), _numbers(array.value_lengths())
        if is_ragged and (depth is not None or types.is_nested(kind.value_type)):
            yield _Feature(f"{name}/lengths{depth or 0}", pa.array(lengths), rows, cuts)
        items = _Feature(name, array.flatten(), rows, np.append(0, lengths.cumsum())[cuts])
        yield from _taken_apart(items, kind.value_field, (depth or 0) + is_ragged)
    elif types.is_nested(kind) or types.is_interval(kind):
        raise UnfitError(name, f"TFRecord cannot hold {show(describe(field))}", _OTHER_FORMAT)
    else:
        yield _Feature(name, array, rows, cuts)


def _numbers(array: pa.Array) -> Any:
    if types.is_temporal(array.type):
        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    return view_numbers(array, pa.field("", array.type))


def _would_round(values: pa.Array) -> bool:
    if not (types.is_float64(values.type) or types.is_integer(values.type)):
        return False
    numbers = _numbers(values)
    with np.errstate(all="ignore"):
        return not np.array_equal(numbers.astype(np.float32), numbers, equal_nan=True)


def _entries(feature: _Feature, count: int, is_wide: bool) -> list[bytes]:
    """Return each row's entry in the map of features. A missing one has no kind."""
    key = _field(1, feature.name.encode())
    entries = [_field(1, key + _field(2, b""))] * count
    for row, body in zip(feature.rows.tolist(), _bodies(feature, is_wide), strict=True):
        entries[row] = _field(1, key + _field(2, body))
    return entries


def _bodies(feature: _Feature, is_wide: bool) -> list[bytes]:
    values, cuts, kind = feature.values, feature.cuts, feature.values.type
    if types.is_null(kind):
        return [_field(_INTS, b"")] * len(feature.rows)
    if types.is_float64(kind) and is_wide:
        items = np.empty(len(values), [("head", "S2"), ("value", "<f8")])
        items["head"], items["value"] = b"\n\x08", _numbers(values)
        data, number, cuts = items.tobytes(), _BYTES, cuts * 10
    elif types.is_floating(kind):
        data, number, cuts = _numbers(values).astype("<f4").tobytes(), _FLOATS, cuts * 4
    elif types.is_primitive(kind):
        data, sizes = _varints(_numbers(values).astype(np.int64).view(np.uint64))
        number, cuts = _INTS, np.append(0, sizes.cumsum(dtype=np.int64))[cuts]
    else:
        texts = values.cast(pa.large_string()) if types.is_decimal(kind) else values
        parts = [_field(1, value) for value in texts.cast(pa.large_binary()).to_pylist()]
        return [_field(_BYTES, b"".join(parts[a:b])) for a, b in pairwise(cuts.tolist())]
    lists = [data[start:stop] for start, stop in pairwise(cuts.tolist())]
    is_packed = number != _BYTES
    return [_field(number, _field(1, body) if body and is_packed else body) for body in lists]


def _varints(numbers: Any) -> tuple[bytes, Any]:
    """Return unsigned numbers as varints, end to end, and the size of each."""
    parts, sizes = [], np.ones(len(numbers), np.uint8)
    for start in range(0, len(numbers), _VARINTS_AT_A_TIME):
        some = numbers[start : start + _VARINTS_AT_A_TIME]
        width = max(1, -(-int(some.max()).bit_length() // 7))
        shifted = some[:, None] >> np.arange(0, 7 * width, 7, dtype=np.uint64)
        is_needed = shifted > 0
        is_needed[:, 0] = True
        digits = shifted.astype(np.uint8) & 0x7F
        digits[:, :-1] |= is_needed[:, 1:].view(np.uint8) << 7
        parts.append(digits[is_needed].tobytes())
        sizes[start : start + len(some)] = is_needed.sum(1)
    return b"".join(parts), sizes


def _field(number: int, body: bytes) -> bytes:
    if number < 16 and len(body) < 128:
        return bytes((number << 3 | 2, len(body))) + body
    head = bytearray()
    for value in number << 3 | 2, len(body):
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head) + body


def _checksum(data: bytes) -> bytes:
    crc = checksums.crc(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
