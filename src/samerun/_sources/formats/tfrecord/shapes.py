"""Inferring a column's type from how many values its feature has in every record.

A field keeps enough of that for `common_field`, so the type is the same however the records are
divided among files.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._errors import show
from samerun._sources.formats.tfrecord.examples import (
    BYTES,
    FLOATS,
    INTS,
    NO_KIND,
    Examples,
    NamedFeature,
)

KINDS = {NO_KIND: pa.null(), BYTES: pa.large_binary(), FLOATS: pa.float32(), INTS: pa.int64()}

_WORDS = {BYTES: "bytes", FLOATS: "floats", INTS: "integers"}
_STEP = "step"  # The name of a list's items, which tells a feature list from a feature.


def is_steps(kind: pa.DataType) -> bool:
    return bool(types.is_large_list(kind) and kind.value_field.name == _STEP)


class _FeatureShape(NamedTuple):
    """The type and the range of counts of a feature's values. Empty features have no type."""

    item: pa.DataType
    least: int
    most: int

    @classmethod
    def of(cls, kind: pa.DataType) -> _FeatureShape:
        if types.is_fixed_size_list(kind):
            return cls(kind.value_type, kind.list_size, kind.list_size)
        if types.is_large_list(kind):
            return cls(kind.value_type, 0, 2)
        return cls(kind, 0, 0) if types.is_null(kind) else cls(kind, 1, 1)

    def merge(self, other: _FeatureShape) -> _FeatureShape:
        item = self.item if self.most else other.item
        return _FeatureShape(item, min(self.least, other.least), max(self.most, other.most))

    def as_type(self, *, may_be_fixed: bool) -> pa.DataType:
        if self.most <= 1:
            return self.item
        if may_be_fixed and self.least == self.most and self.item != KINDS[BYTES]:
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


def _shapes_of(kind: pa.DataType) -> _Shapes:
    if types.is_struct(kind):
        return _shapes_of(kind[0].type) | _shapes_of(kind[1].type)
    return (
        {True: _FeatureShape.of(kind.value_type)}
        if is_steps(kind)
        else {False: _FeatureShape.of(kind)}
    )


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
        self._names: set[str] = set()
        self._shapes: dict[str, _Shapes] = {}
        self._rows_with: dict[str, int] = {}
        self._first_rows: dict[tuple[str, bool], dict[int, int]] = {}
        """The first row that has values of each kind."""
        self._rows = self._good_rows = self._integers = 0

    def add(self, examples: Examples) -> None:
        for is_list, by_name in (False, examples.features), (True, examples.feature_lists):
            self._names.update(by_name)
            for name in filter(self._wants, by_name):
                self._add(name, is_list, by_name[name])
        self._rows += examples.rows
        self._good_rows += examples.rows - len(examples.bad)

    @property
    def growth(self) -> int:
        """About how many bytes decoding adds: every cell and every integer takes eight."""
        return 8 * (self._rows * len(self._shapes) + self._integers)

    def schema(self) -> pa.Schema:
        return pa.schema(
            _field(name, self._shapes[name], self._rows_with[name] < self._good_rows)
            if name in self._shapes
            else pa.field(name, pa.null())
            for name in sorted(self._names)
        )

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
        shape = _FeatureShape(KINDS[next(iter(first_rows), NO_KIND)], least, most)
        shapes = self._shapes.setdefault(name, {})
        shapes[is_list] = shapes.get(is_list, shape).merge(shape)
        self._rows_with[name] = self._rows_with.get(name, 0) + len(named.rows)
        if INTS in first_rows:
            self._integers += int(counts.sum())
