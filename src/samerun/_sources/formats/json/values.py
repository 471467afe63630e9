"""Parsing JSON records to what `json.loads` gives, at orjson's speed where the two agree.

orjson refuses NaN, Infinity and lone surrogates, and silently rounds integers past 64 bits.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson

from samerun._errors import show
from samerun._sources.files.encodings import NOT_UTF8
from samerun._sources.files.format import BadRecordError
from samerun._storage.limits import NO_LIMITS, WAY_OUT, Limits

Record = bytes | memoryview

MOST_VALUES = 1 << 23
"""The limit for one record. Parsed, a value takes up to 30 times the bytes of its text."""

_CHUNK = 1 << 20
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


class ParsedRows(NamedTuple):
    good: list[dict[str, Any]]
    reasons: list[str]
    """Why the other records are bad."""
    needs_checks: bool
    """Whether orjson alone might have let a wrong row through."""


def load_rows(records: Sequence[Record], limits: Limits) -> ParsedRows:
    nesting = limits.nesting
    try:
        if max(map(len, records), default=0) > MOST_VALUES:
            for record in records:
                check_values(record, limits)
        values = list(map(orjson.loads, records))
        if set(map(type, values)) <= {dict} and not any(_examine(values, nesting)):
            return ParsedRows(values, [], False)
    except (orjson.JSONDecodeError, BadRecordError):
        pass
    good, reasons, needs_checks = [], [], False
    for record in records:
        try:
            needs_checks |= len(record) > MOST_VALUES
            check_values(record, limits)
            row = _load_object(record)
            is_deep, has_huge = _examine([row], nesting)
            needs_checks |= is_deep or has_huge
            if is_deep:
                raise BadRecordError(f"it is nested past the limit of {nesting} levels. {WAY_OUT}")
            good.append(_load_slowly(record) if has_huge else row)
        except BadRecordError as error:
            reasons.append(str(error))
    return ParsedRows(good, reasons, needs_checks)


def check_values(record: Record, limits: Limits) -> None:
    """Refuse a record of too many values before parsing it, by counting commas and brackets."""
    if len(record) <= MOST_VALUES or limits == NO_LIMITS:
        return
    count, is_inside, escape = 0, False, b""
    for at in range(0, len(record), _CHUNK):
        text = (escape + record[at : at + _CHUNK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        codes = np.frombuffer(text, np.uint8)
        outside = codes[np.logical_xor.accumulate(codes == ord('"')) == is_inside].tobytes()
        is_inside ^= bool(text.count(b'"') % 2)
        count += sum(map(outside.count, b",[{"))
        if count > MOST_VALUES:
            raise BadRecordError(f"it has more than the limit of {MOST_VALUES:,} values. {WAY_OUT}")


def of_type(kind: type, values: list[Any], kinds: set[type]) -> list[Any]:
    """Return the values of one type. `kinds` has the types of them all."""
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is kind]


def is_unicode(text: str) -> bool:
    """Return whether text is free of lone surrogates, which a column's name cannot hold."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _load_object(record: Record) -> dict[str, Any]:
    try:
        value = orjson.loads(record)
    except orjson.JSONDecodeError:
        value = _load_slowly(record)
    if not isinstance(value, dict):
        raise BadRecordError(f"it is {_KINDS.get(type(value), 'a number')}, not a JSON object")
    if not is_unicode("".join(value)):
        raise BadRecordError("one of its keys has half of a surrogate pair, so names no column")
    return value


def _load_slowly(record: Record) -> Any:
    try:
        # Files that were joined keep the byte-order mark of each.
        return json.loads(str(record, "utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UTF8) from None
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos:,}"
        raise BadRecordError(f"it is not valid JSON ({cause}, in {show(near)})") from None
    except RecursionError:
        raise BadRecordError("it is nested past the limit of what Python can parse") from None
    except ValueError as error:
        raise BadRecordError(f"it has an integer that Python refuses ({error})") from None


def _examine(level: list[Any], nesting: int) -> tuple[bool, bool]:
    """Return whether values are nested too deeply, and whether a float may be a rounded integer."""
    has_huge = False
    for depth in range(nesting + 1):
        kinds = set(map(type, level))
        if floats := of_type(float, level, kinds):
            has_huge = has_huge or min(floats) <= -(2**63) or max(floats) >= 2**63
        if dict not in kinds and list not in kinds:
            return False, has_huge
        if depth < nesting:
            inside = map(dict.values, of_type(dict, level, kinds))
            level = list(chain.from_iterable(chain(inside, of_type(list, level, kinds))))
    return True, has_huge
