"""Inferring the types of JSON columns from every value that they hold.

A `ValueShape` summarises one file's values, and gives a field. Merging several files' fields gives
the field that one file with all their rows would have had.

`RecordFilter` turns the shapes seen so far into a regular expression. A record that matches either
fits them or is not valid JSON, and neither affects the types, so it need not be parsed. The filter
changes speed only. It runs outside the GIL, and skips the inside of long strings.

pyarrow's JSON reader cannot replace it. It fails on one bad line or a column of mixed types, makes
floats of large integers and timestamps of some text, and finds no fixed-size lists. Nor is it
always as fast. These are megabytes per CPU second for 20 to 30 MB files, with pyarrow 27:

    rows of          indexing   without the filter   pyarrow, parsing only
    long text        490        340                  1,020
    four scalars     140         42                    140
    lists of tokens  240         48                     97
"""

from __future__ import annotations

import json
from collections import defaultdict
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from samerun._sources.files.columns import as_binary, as_indices, view_numbers
from samerun._sources.files.schema import LABEL, is_number
from samerun._sources.formats.json.blocks import ITEM_TYPES, ITEMS
from samerun._sources.formats.json.records import find_quotes, is_unicode, of_type
from samerun._sources.formats.text import Spans

MOST_KEYS = 10_000
# Lists and objects below this depth are left as they are. Arrow and NumPy have limits near it.
_DEEPEST = 16
# Integers up to this size are exact as float64.
_EXACT = 2**53
# In an integer field's metadata, until all files are merged: bounds on its values.
_BOUNDS = b"samerun.bounds"
# Longer lists, such as a document's tokens, are parsed as fast as they are built from a block.
_SHORT_LIST = 16
_STRING = r'"(?:[^"\\]|\\.)*"'
_FRACTION = r"(?:-?\d{1,15}(?:\.\d+)?(?:[eE]-\d+)?|NaN|-?Infinity)"
_WORDS = {str: _STRING, bool: "true|false", type(None): "null"}
_NOTHING = r"[^\x00-\xff]"
# With larger patterns, RE2's table of states overflows, and parsing is faster than matching.
_MOST_SHAPES, _MOST_KEY_BYTES = 256, 8192


class ValueShape:
    """A summary of the values at one path in the rows. Adding values only ever widens it."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.kinds: set[type] = set()
        self.count = 0
        """How many values were added. It leaves out those of records that a filter passed."""
        self.low = self.high = 0
        """Bounds on the integers."""
        self.lengths: set[int] = set()
        """The lists' lengths: two at most, which is enough to know that they differ."""
        self.item: ValueShape | None = None
        self.members: dict[str, ValueShape] | None = None
        """The objects' members, for as long as all objects have the same keys."""
        self.any_member: ValueShape | None = None
        """Once keys differ, one shape for all members, so that memory does not grow with keys."""

    def add(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        self.kinds |= kinds
        self.count += len(values)
        if integers := of_type(int, values, kinds):
            self.low, self.high = min(self.low, min(integers)), max(self.high, max(integers))
        if self.depth == _DEEPEST:
            return
        if lists := of_type(list, values, kinds):
            self.lengths = set(sorted(self.lengths.union(map(len, lists)))[:2])
            self.item = self.item or ValueShape(self.depth + 1)
            self.item.add(list(chain.from_iterable(lists)))
        if objects := of_type(dict, values, kinds):
            self._add_objects(objects)

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        if self.any_member is None:
            keys = (objects[0] if self.members is None else self.members).keys()
            is_fit = len(keys) <= MOST_KEYS and is_unicode("".join(keys))
            if is_fit and all(row.keys() == keys for row in objects):
                self.members = self.members or {key: ValueShape(self.depth + 1) for key in keys}
                for key, shape in self.members.items():
                    shape.add([row[key] for row in objects])
                return
            self.members, self.any_member = None, ValueShape(self.depth + 1)
        self.any_member.add(list(chain.from_iterable(map(dict.values, objects))))

    def field(self, name: str) -> pa.Field:
        kinds = self.kinds - {type(None)}
        if not kinds:
            return pa.field(name, pa.null())
        if kinds <= {int, float}:
            field = _number(name, self.low, self.high, float in kinds)
        elif len(kinds) > 1:
            field = _as_parsed(name, "mixed")
        elif list in kinds:
            item = self.item.field("item") if self.item else None
            is_short = self.item and self.item.count <= _SHORT_LIST * self.count
            field = _list(name, item, self.lengths, {item.type if item and is_short else None})
        elif dict in kinds:
            field = _object(name, [shape.field(key) for key, shape in (self.members or {}).items()])
        else:
            field = pa.field(name, pa.bool_() if bool in kinds else pa.large_string())
        return field.with_nullable(type(None) in self.kinds)


class JsonColumns:
    """The shape of each key of the rows, in the order of their first use."""

    def __init__(self) -> None:
        self.shapes: dict[str, ValueShape] = {}
        self.has_rows = False

    def add(self, rows: list[dict[str, Any]]) -> None:
        if not rows:
            return
        columns: dict[str, list[Any]] = defaultdict(list)
        keys = rows[0].keys()
        if all(row.keys() == keys for row in rows):
            columns = {key: [row[key] for row in rows] for key in keys}
        else:
            for key, value in chain.from_iterable(map(dict.items, rows)):
                columns[key].append(value)
        for key in self.shapes.keys() - columns.keys():
            self.shapes[key].kinds.add(type(None))
        for key, values in columns.items():
            is_late = self.has_rows and key not in self.shapes
            shape = self.shapes.setdefault(key, ValueShape())
            shape.add([*values, None] if is_late or len(values) < len(rows) else values)
        self.has_rows = True

    def schema(self) -> pa.Schema:
        return pa.schema(shape.field(key) for key, shape in self.shapes.items())


def merged(a: pa.Field, b: pa.Field) -> pa.Field:
    if types.is_null(a.type) or types.is_null(b.type):
        return (b if types.is_null(a.type) else a).with_nullable(True)
    family = _family(a)
    if family != _family(b):
        field = _as_parsed(a.name, "mixed")
    elif family == "number":
        bounds = [int(n) for f in (a, b) for n in (f.metadata or {}).get(_BOUNDS, b"0").split()]
        field = _number(a.name, min(bounds), max(bounds), pa.float64() in (a.type, b.type))
    elif family == "list":
        is_fixed = types.is_fixed_size_list(a.type) and types.is_fixed_size_list(b.type)
        item = merged(a.type.value_field, b.type.value_field) if is_fixed else None
        lengths = {getattr(f.type, "list_size", 0) for f in (a, b)}
        field = _list(a.name, item, lengths, {_short_item_type(a), _short_item_type(b)})
    elif family == "object":
        first, second = ({m.name: m for m in f.type} if f.type.num_fields else {} for f in (a, b))
        keys = first if first.keys() == second.keys() else {}
        field = _object(a.name, [merged(first[key], second[key]) for key in keys])
    else:
        field = a
    return field.with_nullable(a.nullable or b.nullable)


def without_bounds(field: pa.Field) -> pa.Field:
    """Return a field without the metadata that only merging needs."""
    kind = field.type
    if types.is_fixed_size_list(kind):
        return field.with_type(pa.list_(without_bounds(kind.value_field), kind.list_size))
    if types.is_struct(kind):
        return field.with_type(pa.struct(map(without_bounds, kind)))
    return field.remove_metadata() if is_number(kind) else field


def _number(name: str, low: int, high: int, has_floats: bool) -> pa.Field:
    is_exact = low >= -_EXACT and high <= _EXACT
    if has_floats:
        return pa.field(name, pa.float64()) if is_exact else _as_parsed(name, "mixed")
    # Widen the bounds to a few fixed values, so that most files have equal schemas and share one.
    lows = (0, -_EXACT) if is_exact else (0, -(2**63))
    highs = (_EXACT,) if is_exact else (2**63 - 1, 2**64 - 1)
    low = next((bound for bound in lows if bound <= low), -(2**64))
    high = next((bound for bound in highs if bound >= high), 2**64)
    metadata = {_BOUNDS: f"{low} {high}".encode()}
    if low >= -(2**63) and high < 2**63:
        return pa.field(name, pa.int64(), metadata=metadata)
    if low == 0 and high < 2**64:
        return pa.field(name, pa.uint64(), metadata=metadata)
    return pa.field(name, pa.large_binary(), metadata={**metadata, LABEL: b"long integer"})


def _list(name: str, item: pa.Field | None, lengths: set[int], items: set[Any]) -> pa.Field:
    """Return a list's field. `items` has each part's item type, or None if its lists are long."""
    is_dense = item is not None and (is_number(item.type) or types.is_fixed_size_list(item.type))
    if item is not None and is_dense and not item.nullable and len(lengths) == 1:
        return pa.field(name, pa.list_(item, min(lengths)))
    field, (kind, *others) = _as_parsed(name, "list"), items - {pa.null()} or items
    if others or str(kind).encode() not in ITEM_TYPES:
        return field
    return field.with_metadata({**field.metadata, ITEMS: str(kind)})


def _short_item_type(field: pa.Field) -> pa.DataType | None:
    if types.is_fixed_size_list(field.type):
        return field.type.value_type if field.type.list_size <= _SHORT_LIST else None
    return ITEM_TYPES.get(field.metadata.get(ITEMS, b""))


def _object(name: str, members: list[pa.Field]) -> pa.Field:
    return pa.field(name, pa.struct(members)) if members else _as_parsed(name, "object")


def _as_parsed(name: str, label: str) -> pa.Field:
    """Return a field whose values stay as they were parsed. Its Arrow type is never used."""
    return pa.field(name, pa.large_binary(), metadata={LABEL: label.encode()})


def _family(field: pa.Field) -> str:
    metadata = field.metadata or {}
    if _BOUNDS in metadata or types.is_floating(field.type):
        return "number"
    if types.is_fixed_size_list(field.type):
        return "list"
    if types.is_struct(field.type):
        return "object"
    return str(metadata[LABEL].decode() if LABEL in metadata else field.type)


class RecordFilter(NamedTuple):
    pattern: str
    longest_key: int

    @classmethod
    def of(cls, columns: JsonColumns) -> RecordFilter | None:
        shapes = columns.shapes
        if not 0 < len(shapes) <= _MOST_SHAPES or sum(map(_count, shapes.values())) > _MOST_SHAPES:
            return None
        keys: list[bytes] = []
        members = []
        for key, shape in shapes.items():
            optional = "?" if type(None) in shape.kinds else ""  # A missing column is a null.
            members.append(f"(?:{_member_pattern(key, shape, keys)}){optional}")
        # `passes` empties long strings before matching, so any long key would match an empty one.
        if b'""' in keys or sum(map(len, keys)) > _MOST_KEY_BYTES:
            return None
        return cls(rf"^\s*\{{\s*{''.join(members)}\}}[\s,]*$", max(map(len, keys)))

    def passes(self, spans: Spans) -> NDArray[np.bool_]:
        """Return a mask of the records that need not be parsed."""
        passed = np.zeros(len(spans.starts), bool)
        skip = int(spans.starts[0] < spans.base)
        # Each record is taken with the white space or the comma after it.
        bounds = np.append(spans.starts[skip:], spans.stops[-1]) - spans.base
        data = np.frombuffer(spans.chunk, np.uint8)[bounds[0] : bounds[-1]]
        bounds -= bounds[0]
        quotes = find_quotes(data)
        if (quotes.searchsorted(bounds) & 1).any():  # A string runs into the next record.
            return passed
        # Match a copy in which the long strings are empty.
        is_long = quotes[1::2] - quotes[::2] > max(self.longest_key, 24)
        starts, stops = quotes[::2][is_long] + 1, quotes[1::2][is_long]
        edges = np.concatenate([[0], np.stack([starts, stops], 1).ravel(), [len(data)]])
        kept = as_binary(data, edges).take(as_indices(np.arange(0, len(edges), 2)))
        removed = np.concatenate([[0], np.cumsum(stops - starts)])
        records = as_binary(kept.buffers()[2], bounds - removed[stops.searchsorted(bounds)])
        passed[skip:] = view_numbers(pc.match_substring_regex(records, self.pattern))
        return passed


def _member_pattern(key: str, shape: ValueShape, keys: list[bytes]) -> str:
    spellings = dict.fromkeys(json.dumps(key, ensure_ascii=flag).encode() for flag in (True, False))
    keys += spellings
    choices = "|".join("".join(rf"\x{byte:02x}" for byte in text) for text in spellings)
    return rf"(?:{choices})\s*:\s*{_pattern(shape, keys)}"


def _pattern(shape: ValueShape, keys: list[bytes]) -> str:
    """Return a regex for a value that would not widen `shape`, and for any comma after it."""
    choices = [words for kind, words in _WORDS.items() if kind in shape.kinds]
    # Commas are optional, so without \b one number could pass for two.
    if float in shape.kinds:
        choices.append(rf"{_FRACTION}\b")
    elif int in shape.kinds:
        digits = r"\d{1,15}"
        if shape.high >= 2**63 and shape.low >= 0:
            digits = r"(?:\d{1,19}|1[0-7]\d{18})"
        elif shape.high > _EXACT or shape.low < -_EXACT:
            digits = r"(?:\d{1,18}|[1-8]\d{18})"
        choices.append(rf"{'-?' if shape.low < 0 else ''}{digits}\b")
    if shape.item is not None:
        count = f"{{{min(shape.lengths)}}}" if len(shape.lengths) == 1 else "*"
        choices.append(rf"\[\s*(?:{_pattern(shape.item, keys)}){count}\]")
    if shape.members is not None:
        members = "".join(_member_pattern(key, each, keys) for key, each in shape.members.items())
        choices.append(rf"\{{\s*{members}\}}")
    if shape.any_member is not None:
        choices.append(rf"\{{\s*(?:{_STRING}\s*:\s*{_pattern(shape.any_member, keys)})*\}}")
    return rf"(?:{'|'.join(choices) or _NOTHING})\s*(?:,\s*)?"


def _count(shape: ValueShape) -> int:
    """Return how many values the pattern of a shape spells out."""
    size = 1 + sum(map(_count, (shape.members or {}).values()))
    if shape.item is not None:
        size += _count(shape.item) * (max(1, *shape.lengths) if len(shape.lengths) == 1 else 1)
    return size + (0 if shape.any_member is None else _count(shape.any_member))
