"""From a column's cells to its type and values, without changing what any cell says.

The type is the narrowest that holds every cell, or else text. A field's metadata records facts,
such as "has negatives", that are needed to merge it with the same column of another file.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samerun._errors import show
from samerun._sources.files.columns import as_arrow, as_binary, bitmap, view_numbers

SPACES = " \t\u00a0"
MISSING = frozenset(
    {"", "NA", "na", "N/A", "n/a", "<NA>", "NULL", "null", "None", "\\N", "?"}
    | {"#N/A", "#DIV/0!", "#NUM!", "#REF!", "#VALUE!"}
)
"""What stands for a null among numbers and booleans. In text, only an empty field does."""
BOOLEANS = ("true", "false")
_NOT_FINITE = "nan|NaN|NAN|inf|Inf|INF|[Ii]nfinity"
_GROUPERS = "'\u2019\u00a0\u202f"
_TEXT, _FLOAT, _SIGNED, _UNSIGNED = pa.large_string(), pa.float64(), pa.int64(), pa.uint64()
_NEGATIVE, _WIDE, _ONLY_NULLS = b"csv.negative", b"csv.wide", b"csv.only_gaps"


def _number_pattern(mark: str) -> str:
    other = "." if mark == "," else ","
    whole = f"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPERS}][0-9]{{3}})+"
    plain = f"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    # Spaces group digits only before a fraction: "101 202" is as likely a list.
    spaced = f"[1-9][0-9]{{0,2}}(?: [0-9]{{3}})+[{mark}][0-9]+"
    return f"^[-+\u2212]?(?:{plain}|{spaced}|{_NOT_FINITE})$"


_NUMBER = {mark: _number_pattern(mark) for mark in ".,"}
_ONE_NUMBER = {mark: re.compile(pattern) for mark, pattern in _NUMBER.items()}
_ANY_NUMBER = re.compile("|".join(_NUMBER.values()))
_MARK = re.compile(b"[.,]")


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.match(cell))


def texts(cells: Iterable[str]) -> pa.Array:
    encoded = [cell.encode() for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return as_binary(b"".join(encoded), offsets, pa.large_string())


_MISSING, _BOOLEANS = texts(MISSING), texts(BOOLEANS)


def mask(flags: NDArray[np.bool_]) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bitmap(flags)])


def lengths(cells: pa.Array) -> NDArray[np.int64]:
    offsets = _offsets(cells)
    return offsets[1:] - offsets[:-1]


def _joined(cells: pa.Array) -> bytes:
    """Return all the cells' bytes, to look for a character in them at once."""
    offsets = _offsets(cells)
    return bytes(memoryview(cells.buffers()[2] or b"")[offsets[0] : offsets[-1]])


def _matches(cells: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(cells, pattern).true_count)


def _present(cells: pa.Array) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Return the cells that are not `MISSING`, trimmed, and a mask of where they were."""
    if _joined(cells).translate(None, b"0123456789-+.,eE"):
        cells = pc.utf8_trim(cells, SPACES)
        flags = ~view_numbers(pc.is_in(cells, _MISSING))
    else:
        flags = lengths(cells) > 0
    return cells if flags.all() else cells.filter(mask(flags)), flags


def spread(array: pa.Array, flags: NDArray[np.bool_]) -> pa.Array:
    """Return `array`'s values where `flags` are set, and nulls between them."""
    if len(array) == len(flags):
        return array
    if not len(array):
        return pa.nulls(len(flags), array.type)
    # Not replace_with_mask, which can abort the process in pyarrow 21.
    return array.take(as_arrow(np.cumsum(flags, dtype=np.int64) - flags, flags))


def _are_booleans(cells: pa.Array) -> bool:
    if lengths(cells).max(initial=0) > len("false"):
        return False
    return bool(pc.is_in(pc.ascii_lower(cells), _BOOLEANS).true_count == len(cells))


def numbers(cells: pa.Array, mark: str, as_floats: bool = False) -> pa.Array | None:
    """Parse cells from `_present` as int64, uint64 or float64. Return None unless all fit one."""
    if not _ONE_NUMBER[mark].match(cells[0].as_py()):
        return None
    others = _joined(cells).translate(None, b"0123456789-")
    if others.translate(None, b".eE" if mark == "." else b"") or _has_leading_zero(cells):
        # A plus before many digits starts a telephone number.
        if _matches(cells, _NUMBER[mark]) < len(cells) or (
            b"+" in others and _matches(cells, r"^\+[0-9]{7,}$")
        ):
            return None
        changes = dict.fromkeys(f"+ {_GROUPERS}", "")
        changes |= {".": "", ",": "."} if mark == "," else {",": ""}
        for old, new in (changes | {"\u2212": "-"}).items():
            if old.encode() in others:
                cells = pc.replace_substring(cells, old, new)
        others = _joined(cells).translate(None, b"0123456789-")
    for kind in [_FLOAT] if others or as_floats else [_SIGNED, _UNSIGNED]:
        with contextlib.suppress(pa.ArrowInvalid):
            parsed = cells.cast(kind)
            return None if kind == _FLOAT and _is_lossy(cells, view_numbers(parsed)) else parsed
    return None


def _is_lossy(cells: pa.Array, floats: NDArray[np.float64]) -> bool:
    """Return whether a cell overflowed, or was an integer and got rounded."""
    if not (is_large := np.abs(floats) >= 2**53).any():
        return False
    large = cells.filter(mask(is_large))
    is_overflow = int(np.isinf(floats).sum()) > _matches(large, _NOT_FINITE)
    return is_overflow or _matches(large, "^-?[0-9]+$") > _matches(large, f"^-?{2**53}$")


def _has_leading_zero(cells: pa.Array) -> bool:
    codes, offsets = np.frombuffer(cells.buffers()[2], np.uint8), _offsets(cells)
    firsts = offsets[:-1] + (codes.take(offsets[:-1]) == ord("-"))
    is_zero = codes.take(firsts, mode="clip") == ord("0")
    [zeros] = (is_zero & (firsts + 1 < offsets[1:])).nonzero()
    return bool((codes.take(firsts[zeros] + 1) - np.uint8(ord("0")) < 10).any())


def _offsets(cells: pa.Array) -> NDArray[np.int64]:
    return np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1, cells.offset * 8)


def common_field(a: pa.Field, b: pa.Field) -> pa.Field:
    """Return the type of a column of which `a` and `b` describe two parts."""
    if pa.types.is_null(a.type) or pa.types.is_null(b.type):
        return (b if pa.types.is_null(a.type) else a).with_nullable(True)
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
        """Whether some cell has a comma; has none; or has one that must be decimal, as in 3,05."""
        self.is_sure_by_neighbour = False
        """Whether only a cell such as -5, in the same call of `add`, made a comma decimal."""
        self._has_values = self._has_empty = self._has_nulls = self._has_null_words = False

    def add(self, cells: pa.Array) -> None:
        sizes = lengths(cells)
        self._has_empty |= not sizes.all()
        if not self._marks:
            return
        cells, flags = _present(cells)
        self._has_nulls |= len(cells) < len(flags)
        self._has_null_words |= not len(cells) and bool(sizes.any())
        if not len(cells):
            return
        self._has_values = True
        text = _joined(cells)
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
        if "," not in self._marks:
            return
        has_commas = b"," in text
        if self.example is None and has_marks and (first := _MARK.search(text)):
            offsets = _offsets(cells)
            row = int(offsets.searchsorted(offsets[0] + first.start(), "right")) - 1
            self.example = cells[row].as_py()
        self.has_comma |= has_commas
        self.has_bare = self.has_bare or not has_commas or _matches(cells, ",") < len(cells)
        if has_commas and not self.has_sure_fraction:
            self.has_sure_fraction = _matches(cells, ",0[0-9]|[^0-9,]") > 0
            by_itself = ",0[0-9]|,.*[^0-9,]|[^0-9,].*,"
            self.is_sure_by_neighbour = self.has_sure_fraction and not _matches(cells, by_itself)

    def field(self, mark: str | None) -> pa.Field:
        if mark in self.readings:
            return self.readings[mark].field.with_nullable(self._has_nulls)
        if self._has_values or not self._marks:
            return pa.field(self.name, _TEXT, self._has_empty)
        if self._has_null_words:
            return pa.field(self.name, _TEXT, True, {_ONLY_NULLS: b""})
        return pa.field(self.name, pa.null())


def _read(name: str, cells: pa.Array, mark: str) -> _Reading | None:
    if (parsed := numbers(cells, mark)) is None:
        return _Reading(pa.field(name, pa.bool_()), np.nan) if _are_booleans(cells) else None
    view, notes = view_numbers(parsed), None
    if parsed.type == _SIGNED:
        low, high = int(view.min()), int(view.max())
        facts = {_NEGATIVE: low < 0, _WIDE: max(-low, high) > 2**53}  # Wide: inexact as a float.
        notes = {note: b"" for note, is_so in facts.items() if is_so} or None
    with np.errstate(all="ignore"):
        return _Reading(pa.field(name, parsed.type, metadata=notes), float(view.sum(dtype=float)))


def decimal_marks(
    columns: list[CsvColumn], wanted: list[bool], delimiter: str, given: str | None, location: str
) -> list[str | None]:
    """Return each column's decimal mark, or None for text. Ambiguous columns follow clear ones."""
    if given:
        return [given] * len(columns)
    commas = [c for c in columns if list(c.readings) == [","] and c.has_comma]
    has_points = any(list(column.readings) == ["."] for column in columns)
    # Unless the delimiter is a semicolon, "3,12" in a column with "7" may be a list.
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
        flags = lengths(cells) > 0
        return cells if flags.all() else spread(cells.filter(mask(flags)), flags)
    cells, flags = _present(cells)
    if not len(cells):
        return pa.nulls(len(flags), kind)
    if kind == pa.bool_():
        return spread(cells.cast(kind), flags)
    parsed = numbers(cells, mark or ".", as_floats=kind == _FLOAT)
    assert parsed is not None
    return spread(parsed.cast(kind), flags)
