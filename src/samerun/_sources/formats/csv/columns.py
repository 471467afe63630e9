"""A column's type, from all of its cells: the narrowest that changes none of them, or else text.

A field's metadata holds what else is needed to merge it with another file's.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from samerun._errors import show
from samerun._sources.files.columns import view_numbers
from samerun._sources.formats.csv import values

_TEXT, _FLOAT, _SIGNED, _UNSIGNED = pa.large_string(), pa.float64(), pa.int64(), pa.uint64()
_NEGATIVE, _WIDE, _ONLY_NULLS = b"csv.negative", b"csv.wide", b"csv.only_gaps"


def common_field(a: pa.Field, b: pa.Field) -> pa.Field:
    """Return the type of a column of which `a` and `b` describe two parts."""
    for one, other in ((a, b), (b, a)):
        if pa.types.is_null(one.type):
            return other.with_nullable(True)
    for one, other in ((a, b), (b, a)):
        if _ONLY_NULLS in (one.metadata or {}):
            return other.with_nullable(True)
    kinds, notes = {a.type, b.type}, (a.metadata or {}) | (b.metadata or {})
    if len(kinds) == 1:
        kind = a.type
    elif kinds == {_SIGNED, _UNSIGNED} and _NEGATIVE not in notes:
        kind = _UNSIGNED
    else:
        kind = _FLOAT if kinds == {_SIGNED, _FLOAT} and _WIDE not in notes else _TEXT
    return pa.field(a.name, kind, a.nullable or b.nullable, notes if kind == _SIGNED else None)


class _Reading(NamedTuple):
    """A column's type and sum so far, if it is read with one decimal mark."""

    field: pa.Field
    total: float


class CsvColumn:
    def __init__(self, name: str, marks: str) -> None:
        """`marks` are the decimal marks to try. Without any, the column is text."""
        self.name, self._marks = name, marks
        self.readings: dict[str, _Reading] = {}
        """By decimal mark, for the marks that make every cell so far a number, or a boolean."""
        self.example: str | None = None
        """A cell with a point or a comma."""
        self.has_comma = self.has_bare = self.has_sure_fraction = False
        """Whether a cell has a comma; lacks one; or has one that cannot separate a list."""
        self._has_values = self._has_empty = self._has_nulls = self._has_null_words = False

    def add(self, cells: pa.Array) -> None:
        sizes = values.lengths(cells)
        self._has_empty |= not sizes.all()
        if not self._marks:
            return
        cells, flags = values.present(cells)
        self._has_nulls |= len(cells) < len(flags)
        self._has_null_words |= not len(cells) and bool(sizes.any())
        if not len(cells):
            return
        self._has_values = True
        text = values.joined(cells)
        has_marks, reading = b"." in text or b"," in text, None
        for i, mark in enumerate(self._marks):
            if has_marks or i == 0:  # Without points or commas, both marks read alike.
                reading = _read(self.name, cells, mark)
            known = self.readings.pop(mark, None)
            if reading and known:
                field = common_field(known.field, reading.field)
                if field.type != _TEXT:
                    self.readings[mark] = _Reading(field, known.total + reading.total)
            elif reading:
                self.readings[mark] = reading
        self._marks = "".join(self.readings)
        if "," in self._marks:
            self._note_marks(cells, has_marks, b"," in text)

    def _note_marks(self, cells: pa.Array, has_marks: bool, has_comma: bool) -> None:
        if has_marks and self.example is None:
            texts = (cell.as_py() for cell in cells)
            self.example = next(text for text in texts if "." in text or "," in text)
        self.has_comma |= has_comma
        self.has_bare = self.has_bare or not has_comma or values.matches(cells, ",") < len(cells)
        if has_comma and not self.has_sure_fraction:
            self.has_sure_fraction = values.matches(cells, ",0[0-9]|[^0-9,]") > 0

    def field(self, mark: str | None) -> pa.Field:
        if mark in self.readings:
            return self.readings[mark].field.with_nullable(self._has_nulls)
        if self._has_values or not self._marks:
            return pa.field(self.name, _TEXT, self._has_empty)
        if self._has_null_words:
            return pa.field(self.name, _TEXT, True, {_ONLY_NULLS: b""})
        return pa.field(self.name, pa.null())


def _read(name: str, cells: pa.Array, mark: str) -> _Reading | None:
    if (numbers := values.numbers(cells, mark)) is None:
        is_boolean = values.booleans(cells) is not None
        return _Reading(pa.field(name, pa.bool_()), np.nan) if is_boolean else None
    view, kind = view_numbers(numbers.array), numbers.array.type
    facts = {_NEGATIVE: view.min() < 0, _WIDE: numbers.is_wide} if kind == _SIGNED else {}
    notes = {note: b"" for note, is_so in facts.items() if is_so}
    with np.errstate(all="ignore"):
        return _Reading(pa.field(name, kind, metadata=notes or None), float(view.sum(dtype=float)))


def decimal_marks(
    columns: list[CsvColumn], wanted: list[bool], delimiter: str, given: str | None, location: str
) -> list[str | None]:
    """Return each column's decimal mark, or None for text. Clear columns decide for the others."""
    if given:
        return [given] * len(columns)
    commas = [c for c in columns if list(c.readings) == [","] and c.has_comma]
    has_points = any(list(column.readings) == ["."] for column in columns)
    # Between other delimiters than semicolons, "3,12" next to "7" may be a list.
    is_sure = delimiter == ";" or (
        not has_points and any(c.has_sure_fraction or not c.has_bare for c in commas)
    )
    has_commas = bool(commas) and is_sure
    marks: list[str | None] = []
    for column, is_wanted in zip(columns, wanted, strict=True):
        if not is_wanted:
            marks.append(None)
        elif list(column.readings) == [","]:
            if column.has_comma and not is_sure:
                raise _ambiguous(column, "a decimal comma or a list", "decimal=','", location)
            marks.append("," if is_sure else None)  # With only points, it may be an IP address.
        elif len(column.readings) < 2 or column.example is None:
            marks.append(".")
        elif has_points != has_commas:
            marks.append("." if has_points else ",")
        elif not column.has_comma and delimiter != ";":
            marks.append(".")
        else:
            options = "decimal='.' or decimal=','"
            raise _ambiguous(column, "a decimal mark or a thousands separator", options, location)
    return marks


def _ambiguous(column: CsvColumn, readings: str, options: str, location: str) -> ValueError:
    return ValueError(
        f"The column {column.name!r} of {location} has values like {show(column.example)}, which "
        f"could hold {readings}. Pass {options}, or text_columns=[{column.name!r}] to keep them "
        "as written."
    )


def convert(cells: pa.Array, kind: pa.DataType, mark: str | None) -> pa.Array:
    """Return cells as the type that indexing found for them, in all files together."""
    if kind == _TEXT:
        flags = values.lengths(cells) > 0
        return cells if flags.all() else values.spread(cells.filter(values.mask(flags)), flags)
    cells, flags = values.present(cells)
    if not len(cells):
        return pa.nulls(len(flags), kind)
    if kind == pa.bool_():
        return values.spread(cells.cast(kind), flags)
    numbers = values.numbers(cells, mark or ".", as_floats=kind == _FLOAT)
    assert numbers is not None
    return values.spread(numbers.array.cast(kind), flags)
