"""From a column's text to numbers and booleans, without changing what any cell says."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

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


def _number_pattern(mark: str) -> str:
    other = "." if mark == "," else ","
    whole = f"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:[{other}{_GROUPERS}][0-9]{{3}})+"
    plain = f"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    # Spaces group digits only before a fraction: "101 202" is as likely a list.
    spaced = f"[1-9][0-9]{{0,2}}(?: [0-9]{{3}})+[{mark}][0-9]+"
    return f"^[-+\u2212]?(?:{plain}|{spaced}|{_NOT_FINITE})$"


_NUMBER = {mark: _number_pattern(mark) for mark in ".,"}
_ANY_NUMBER = re.compile("|".join(_NUMBER.values()))


class Numbers(NamedTuple):
    array: pa.Array
    """Of int64, uint64 or float64."""
    is_wide: bool
    """Whether it has an integer that a float could not hold."""


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.match(cell))


def texts(cells: Iterable[str]) -> pa.Array:
    encoded = [cell.encode() for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return as_binary(b"".join(encoded), offsets, pa.large_string())


def mask(flags: NDArray[np.bool_]) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, bitmap(flags)])


def lengths(cells: pa.Array) -> NDArray[np.int64]:
    return np.diff(_offsets(cells))


def joined(cells: pa.Array) -> bytes:
    """Return all the cells' bytes, to look for a character in them at once."""
    offsets = _offsets(cells)
    return bytes(memoryview(cells.buffers()[2] or b"")[offsets[0] : offsets[-1]])


def matches(cells: pa.Array, pattern: str) -> int:
    return int(pc.match_substring_regex(cells, pattern).true_count)


def present(cells: pa.Array) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Return the cells that are not `MISSING`, trimmed, and a mask of where they were."""
    if joined(cells).translate(None, b"0123456789-+.,eE"):
        cells = pc.utf8_trim(cells, SPACES)
        flags = ~view_numbers(pc.is_in(cells, texts(MISSING)))
    else:
        flags = lengths(cells) > 0
    return cells if flags.all() else cells.filter(mask(flags)), flags


def spread(array: pa.Array, flags: NDArray[np.bool_]) -> pa.Array:
    """Return `array`'s values where `flags` are set, and nulls between them."""
    if len(array) == len(flags):
        return array
    # Not replace_with_mask, which can abort the process in pyarrow 21.
    return array.take(as_arrow(np.cumsum(flags, dtype=np.int64) - flags, flags))


def booleans(cells: pa.Array) -> pa.Array | None:
    if lengths(cells).max(initial=0) > len("false"):
        return None
    is_boolean = pc.is_in(pc.ascii_lower(cells), texts(BOOLEANS)).true_count == len(cells)
    return cells.cast(pa.bool_()) if is_boolean else None


def numbers(cells: pa.Array, mark: str, as_floats: bool = False) -> Numbers | None:
    """Parse cells from `present` with this decimal mark. Return None unless all are numbers."""
    if not is_number(cells[0].as_py()):
        return None
    others = joined(cells).translate(None, b"0123456789-")
    if others.translate(None, b".eE" if mark == "." else b"") or _has_leading_zero(cells):
        # A plus before many digits starts a telephone number.
        if matches(cells, _NUMBER[mark]) < len(cells) or (
            b"+" in others and matches(cells, r"^\+[0-9]{7,}$")
        ):
            return None
        changes = dict.fromkeys(f"+ {_GROUPERS}", "")
        changes |= {".": "", ",": "."} if mark == "," else {",": ""}
        for old, new in (changes | {"\u2212": "-"}).items():
            if old.encode() in others:
                cells = pc.replace_substring(cells, old, new)
        others = joined(cells).translate(None, b"0123456789-")
    try:
        return _floats(cells) if others or as_floats else _integers(cells)
    except pa.ArrowInvalid:
        return None


def _integers(cells: pa.Array) -> Numbers:
    try:
        array = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        array = cells.cast(pa.uint64())
    view = view_numbers(array)
    return Numbers(array, max(-int(view.min()), int(view.max())) > 2**53)


def _floats(cells: pa.Array) -> Numbers | None:
    """Return None if a float would overflow, or would round an integer."""
    array = cells.cast(pa.float64())
    is_large = np.abs(view_numbers(array)) >= 2**53
    if is_large.any():
        large = cells.filter(mask(is_large))
        is_overflow = np.isinf(view_numbers(array)).sum() > matches(large, _NOT_FINITE)
        if is_overflow or matches(large, "^-?[0-9]+$") > matches(large, f"^-?{2**53}$"):
            return None
    return Numbers(array, False)


def _has_leading_zero(cells: pa.Array) -> bool:
    codes, offsets = np.frombuffer(cells.buffers()[2], np.uint8), _offsets(cells)
    firsts = offsets[:-1] + (codes.take(offsets[:-1]) == ord("-"))
    is_zero = codes.take(firsts, mode="clip") == ord("0")
    zeros = np.flatnonzero(is_zero & (firsts + 1 < offsets[1:]))
    return bool((codes.take(firsts[zeros] + 1) - np.uint8(ord("0")) < 10).any())


def _offsets(cells: pa.Array) -> NDArray[np.int64]:
    return np.frombuffer(cells.buffers()[1], np.int64, len(cells) + 1, cells.offset * 8)
