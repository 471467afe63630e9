"""Inferring each column's type from the counts of its feature's values, and building its arrays.

A field's type keeps enough of the counts for `common_field`, so the type is the same however the
records are divided among files. In a shard that `Dataset.save` wrote, the first record starts with
the schema instead. That layout is a stored format, which the manual's page on saving describes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._errors import show
from samerun._sources.files import schema as schemas
from samerun._sources.files.columns import as_arrow, bitmap, view_numbers
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.schema import SAVED, with_nulls
from samerun._sources.formats.tfrecord import framing, wire
from samerun._sources.formats.tfrecord.examples import Examples, Features, NamedFeature
from samerun._sources.formats.tfrecord.wire import BYTES, FLOATS, INTS, NO_KIND, Ints
from samerun._storage.content import Content
from samerun._storage.limits import Limits

_CHANGED = "its features differ from those that were indexed"
_KINDS = {NO_KIND: pa.null(), BYTES: pa.large_binary(), FLOATS: pa.float32(), INTS: pa.int64()}
_WORDS = {BYTES: "bytes", FLOATS: "floats", INTS: "integers"}
_STEP = "step"  # The name of a list's items, which tells a feature list from a feature.
_NOTE = re.compile(rb"\xc2\x3e([\x80-\xff]{0,4}[\x00-\x7f])(?=samerun-1)")  # field 1000
_NOT_AS_SAVED = "its features are not those that save() wrote"


class _FeatureShape(NamedTuple):
    """The type and the range of counts of a feature's values. Empty features have no type."""

    item: pa.DataType
    least: int
    most: int

    def merge(self, other: _FeatureShape) -> _FeatureShape:
        item = self.item if self.most else other.item
        return _FeatureShape(item, min(self.least, other.least), max(self.most, other.most))

    def as_type(self, *, may_be_fixed: bool) -> pa.DataType:
        if self.most <= 1:
            return self.item
        if may_be_fixed and self.least == self.most and self.item != _KINDS[BYTES]:
            return pa.list_(pa.field("item", self.item, nullable=False), self.most)
        return pa.large_list(self.item)


_Shapes = dict[bool, _FeatureShape]
"""What a name holds as a feature list (True) and as a feature (False)."""


def common_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    shapes = _shapes_of(a.type)
    for is_list, shape in _shapes_of(b.type).items():
        known = shapes.get(is_list, shape)
        if known.most and shape.most and known.item != shape.item:
            return None
        shapes[is_list] = known.merge(shape)
    return _field(a.name, shapes, a.nullable or b.nullable)


def _is_steps(kind: pa.DataType) -> bool:
    return bool(types.is_large_list(kind) and kind.value_field.name == _STEP)


def _shapes_of(kind: pa.DataType) -> _Shapes:
    if types.is_struct(kind):
        return _shapes_of(kind[0].type) | _shapes_of(kind[1].type)
    if _is_steps(kind):
        return {True: _shapes_of(kind.value_type)[False]}
    if types.is_large_list(kind):
        return {False: _FeatureShape(kind.value_type, 0, 2)}
    count = getattr(kind, "list_size", 0 if types.is_null(kind) else 1)
    return {False: _FeatureShape(getattr(kind, "value_type", kind), count, count)}


def _field(name: str, shapes: _Shapes, has_nulls: bool) -> pa.Field:
    if len(shapes) == 2:
        context = shapes[False].as_type(may_be_fixed=False)
        steps = _field(name, {True: shapes[True]}, True).type
        return pa.field(name, pa.struct([("context", context), ("feature_list", steps)]))
    [(is_list, shape)] = shapes.items()
    kind = shape.as_type(may_be_fixed=not is_list)
    if is_list:
        return pa.field(name, pa.large_list(pa.field(_STEP, kind)), has_nulls)
    return pa.field(name, kind, has_nulls or not shape.least)


class SchemaBuilder:
    """Takes a file's records in order, and gives its columns."""

    def __init__(self, location: str, wants: Callable[[str], bool]) -> None:
        self._location, self._wants = location, wants
        self._fields: dict[str, pa.Field] = {}
        self._shapes: dict[str, _Shapes] = {}
        self._rows_with: dict[str, int] = {}
        self._first_rows: dict[tuple[str, bool], dict[int, int]] = {}
        """The first row that has values of each kind."""
        self._rows = self._good_rows = self._integers = 0

    def add(self, examples: Examples) -> None:
        for is_list, by_name in (False, examples.features), (True, examples.feature_lists):
            self._fields.update((name, pa.field(name, pa.null())) for name in by_name)
            for name in filter(self._wants, by_name):
                self._add(name, is_list, by_name[name])
        self._rows += examples.rows
        self._good_rows += examples.rows - len(examples.bad)

    @property
    def growth(self) -> int:
        """About how many bytes decoding adds: every cell and every integer takes eight."""
        return 8 * (self._rows * len(self._shapes) + self._integers)

    def schema(self) -> pa.Schema:
        for name, shapes in self._shapes.items():
            self._fields[name] = _field(name, shapes, self._rows_with[name] < self._good_rows)
        return pa.schema(self._fields[name] for name in sorted(self._fields))

    def _add(self, name: str, is_list: bool, named: NamedFeature) -> None:
        counts = named.features.counts[named.which]
        kinds = named.features.kinds[named.which] * (counts > 0)
        first_rows = self._first_rows.setdefault((name, is_list), {})
        for kind in _WORDS.keys() - first_rows.keys():
            if (is_kind := kinds == kind).any():
                rows = named.rows if named.steps is None else np.repeat(named.rows, named.steps)
                first_rows[kind] = self._rows + int(rows[is_kind.argmax()])
        if len(first_rows) > 1:
            (a, a_row), (b, b_row), *_ = sorted(first_rows.items(), key=lambda pair: pair[::-1])
            raise ValueError(
                f"The feature {show(name)} of {self._location} holds {_WORDS[a]} in row {a_row} "
                f"and {_WORDS[b]} in row {b_row} (counting from 0). Leave it out with columns=, or "
                "write it with one kind."
            )
        least, most = (int(counts.min()), int(counts.max())) if len(counts) else (0, 0)
        shape = _FeatureShape(_KINDS[next(iter(first_rows), NO_KIND)], least, most)
        shapes = self._shapes.setdefault(name, {})
        shapes[is_list] = shapes.get(is_list, shape).merge(shape)
        self._rows_with[name] = self._rows_with.get(name, 0) + len(named.rows)
        if INTS in first_rows:
            self._integers += int(counts.sum())


def to_batch(examples: Examples, schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([_column(examples, field) for field in schema], schema.names)


def _column(examples: Examples, field: pa.Field) -> pa.Array:
    if schemas.is_saved(field):
        try:
            wide = json.loads(field.metadata[SAVED])
            return _SavedColumn(examples, wide).by_row(field.name, field)
        except (pa.ArrowException, ValueError, TypeError):
            raise BadRecordError(_NOT_AS_SAVED) from None
    name, kind = field.name, with_nulls(field.type)
    feature, feature_list = examples.features.get(name), examples.feature_lists.get(name)
    if not types.is_struct(kind):
        return _rows(feature_list if _is_steps(kind) else feature, kind, examples.rows)
    has_either, children = np.zeros(examples.rows, bool), []
    for named, field in zip((feature, feature_list), kind, strict=True):
        children.append(_rows(named, field.type, examples.rows))
        has_either[named.rows if named else []] = True
    return pa.Array.from_buffers(kind, examples.rows, [bitmap(has_either)], children=children)


def _rows(named: NamedFeature | None, kind: pa.DataType, rows: int) -> pa.Array:
    if named is None:
        return pa.nulls(rows, kind)
    if named.steps is None:
        return _spread(_features(named.features, named.which, kind), named.rows, rows)
    steps = _features(named.features, named.which, kind.value_type)
    return _spread(_lists(steps, named.steps, kind), named.rows, rows)


def _features(features: Features, which: Ints, kind: pa.DataType) -> pa.Array:
    kinds, counts = features.kinds[which], features.counts[which]
    filled, item = np.flatnonzero(counts), getattr(kind, "value_type", kind)
    if any(_KINDS[found] != item for found in np.flatnonzero(np.bincount(kinds[filled])).tolist()):
        raise BadRecordError(_CHANGED)
    values = features.values(which[filled]) if len(filled) else pa.nulls(0, item)
    if types.is_large_list(kind):
        present = np.flatnonzero(kinds != NO_KIND)
        return _spread(_lists(values, counts[present], kind), present, len(which))
    if (counts[filled] != getattr(kind, "list_size", 1)).any():
        raise BadRecordError(_CHANGED)
    if types.is_fixed_size_list(kind):
        values = pa.Array.from_buffers(kind, len(filled), [None], children=[values])
    return _spread(values, filled, len(which))


def _lists(values: pa.Array, counts: Ints, kind: pa.DataType) -> pa.Array:
    buffers = [None, pa.py_buffer(wire.offsets_of(counts))]
    return pa.Array.from_buffers(kind, len(counts), buffers, children=[values])


def _spread(array: pa.Array, positions: Ints, length: int) -> pa.Array:
    """Return an array that has these items at these ascending positions, and nulls between."""
    if len(positions) == length:
        return array
    if not len(positions):
        return pa.nulls(length, array.type)
    sources = np.full(length, -1, np.int64)
    sources[positions] = np.arange(len(positions))
    return array.take(as_arrow(sources, sources >= 0))


def noted_schema(content: Content, limits: Limits) -> pa.Schema | None:
    """Return the columns of a file that `save` wrote, or None for any other."""
    head = content.read(0, framing.HEADER.size + 32)
    if not (match := _NOTE.match(head, framing.HEADER.size)):
        return None
    stop = framing.HEADER.unpack_from(head)[0] + framing.FRAME_BYTES
    if stop > min(content.size, limits.record_bytes):
        return None
    frame = content.read(0, stop)
    if framing.find_damage(np.frombuffer(frame, np.uint8), np.array([0, stop])):
        return None
    size = sum((byte & 0x7F) << 7 * i for i, byte in enumerate(match[1]))
    return schemas.saved_schema(frame[match.end() : match.end() + size].removeprefix(b"samerun-1"))


class _SavedColumn:
    """Builds one saved column. `wide` names the features whose numbers are stored as 8 bytes."""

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
        return _spread(values, np.flatnonzero(present), rows)

    def _has(self, name: str, kind: pa.DataType) -> NDArray[np.bool_]:
        """Return which rows have a value, judged by the first feature that it is written to."""
        while types.is_fixed_size_list(kind) or (types.is_struct(kind) and kind.num_fields):
            if types.is_struct(kind):
                name += f"/{kind[0].name}"
            kind = kind.field(0).type
        if schemas.is_list(kind) and (lengths := f"{name}/lengths0") in self._examples.features:
            return view_numbers(self._lists(lengths, pa.int64()).is_valid())
        return view_numbers(self._lists(name, getattr(kind, "value_type", kind)).is_valid())

    def _items(self, name: str, kind: pa.DataType, counts: Ints, depth: int | None) -> pa.Array:
        """Return all rows' values, concatenated. `counts` has the number of values in each row."""
        total = int(counts.sum())
        if types.is_struct(kind):
            members = [self._items(f"{name}/{f.name}", f.type, counts, depth) for f in kind]
            return pa.Array.from_buffers(kind, total, [None], children=members)
        if types.is_fixed_size_list(kind):
            items = self._items(name, kind.value_type, counts * kind.list_size, depth or 0)
            return pa.Array.from_buffers(kind, total, [None], children=[items])
        if not schemas.is_list(kind):
            return self._leaves(name, kind, counts)
        if depth is None and not types.is_nested(kind.value_type):
            lengths = _lengths(self._lists(name, kind.value_type))[counts > 0]
        else:
            lengths = view_numbers(self._leaves(f"{name}/lengths{depth or 0}", pa.int64(), counts))
        if (lengths < 0).any():
            raise BadRecordError(_NOT_AS_SAVED)
        inner = np.diff(wire.offsets_of(lengths)[wire.offsets_of(counts)])
        return _lists(self._items(name, kind.value_type, inner, (depth or 0) + 1), lengths, kind)

    def _leaves(self, name: str, kind: pa.DataType, counts: Ints) -> pa.Array:
        lists = self._lists(name, kind)
        if not np.array_equal(_lengths(lists), counts):
            raise BadRecordError(_NOT_AS_SAVED)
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
            return as_arrow(view_numbers(values).astype(schemas.numpy_dtype(kind)))
        elif kind != pa.uint64():
            return values.cast(kind)
        return values.view(kind)

    def _lists(self, name: str, kind: pa.DataType) -> pa.Array:
        """Return each row's values of a feature, however many they are."""
        if name in self._wide or not types.is_primitive(kind):
            stored = pa.large_binary()
        else:
            stored = pa.float32() if types.is_floating(kind) else pa.int64()
        return _rows(self._examples.features.get(name), pa.large_list(stored), self._examples.rows)


def _lengths(lists: pa.Array) -> Ints:
    return np.where(view_numbers(lists.is_valid()), np.diff(view_numbers(lists.offsets)), 0)
