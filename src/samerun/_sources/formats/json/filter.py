"""Skipping the JSON records that cannot change a column's type, without parsing them.

The shapes seen so far make a regular expression. A record that matches it either fits those shapes
or is not valid JSON, and neither affects the types. So only the others are parsed, and the filter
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
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samerun._sources.files.columns import as_binary, as_indices
from samerun._sources.formats.json.spans import find_quotes
from samerun._sources.formats.json.types import EXACT, JsonColumns, ValueShape
from samerun._sources.formats.text import Positions, Spans

_STRING = r'"(?:[^"\\]|\\.)*"'
_FLOAT = r"(?:-?\d{1,15}(?:\.\d+)?(?:[eE]-\d+)?|NaN|-?Infinity)"
_WORDS = {str: _STRING, bool: "true|false", type(None): "null"}
_NOTHING = r"[^\x00-\xff]"
# With more to tell apart, RE2's table of states overflows, and parsing is quicker.
_MOST_VALUES, _MOST_KEY_BYTES = 256, 8192


class RecordFilter(NamedTuple):
    pattern: str
    longest_key: int

    @classmethod
    def of(cls, columns: JsonColumns) -> RecordFilter | None:
        shapes = columns.shapes
        if not 0 < len(shapes) <= _MOST_VALUES or sum(map(_size, shapes.values())) > _MOST_VALUES:
            return None
        keys: list[bytes] = []
        members = []
        for key, shape in shapes.items():
            optional = "?" if type(None) in shape.kinds else ""  # A missing column is a null.
            members.append(f"(?:{_member(key, shape, keys)}){optional}")
        # An empty key is what a long one looks like once its inside is skipped.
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
        if not (quotes.searchsorted(bounds) & 1).any():  # Else a string runs into the next record.
            records = _without_long_strings(data, bounds, quotes, max(self.longest_key, 24))
            matches = pc.match_substring_regex(records, self.pattern).cast(pa.uint8())
            passed[skip:] = np.frombuffer(matches.buffers()[1], bool, len(matches))
        return passed


def _without_long_strings(
    data: NDArray[np.uint8], bounds: Positions, quotes: Positions, longest: int
) -> pa.Array:
    """Return the records between `bounds`, with their long strings emptied."""
    is_long = quotes[1::2] - quotes[::2] > longest
    starts, stops = quotes[::2][is_long] + 1, quotes[1::2][is_long]
    edges = np.concatenate([[0], np.stack([starts, stops], 1).ravel(), [len(data)]])
    kept = as_binary(data, edges).take(as_indices(np.arange(0, len(edges), 2)))
    removed = np.concatenate([[0], np.cumsum(stops - starts)])
    return as_binary(kept.buffers()[2], bounds - removed[stops.searchsorted(bounds)])


def _member(key: str, shape: ValueShape, keys: list[bytes]) -> str:
    spellings = dict.fromkeys(json.dumps(key, ensure_ascii=flag).encode() for flag in (True, False))
    keys += spellings
    choices = "|".join("".join(rf"\x{byte:02x}" for byte in text) for text in spellings)
    return rf"(?:{choices})\s*:\s*{_value(shape, keys)}"


def _value(shape: ValueShape, keys: list[bytes]) -> str:
    """Return the pattern of a value that leaves `shape` as it is, and of any comma after it."""
    choices = [words for kind, words in _WORDS.items() if kind in shape.kinds]
    # Commas are optional, so without \b one number could pass for two.
    if float in shape.kinds:
        choices.append(rf"{_FLOAT}\b")
    elif int in shape.kinds:
        choices.append(rf"{_integer(shape)}\b")
    if shape.item is not None:
        count = f"{{{min(shape.lengths)}}}" if len(shape.lengths) == 1 else "*"
        choices.append(rf"\[\s*(?:{_value(shape.item, keys)}){count}\]")
    if shape.members is not None:
        members = "".join(_member(key, inner, keys) for key, inner in shape.members.items())
        choices.append(rf"\{{\s*{members}\}}")
    if shape.any_member is not None:
        choices.append(rf"\{{\s*(?:{_STRING}\s*:\s*{_value(shape.any_member, keys)})*\}}")
    return rf"(?:{'|'.join(choices) or _NOTHING})\s*(?:,\s*)?"


def _integer(shape: ValueShape) -> str:
    sign = "-?" if shape.low < 0 else ""
    if shape.high >= 2**63 and not sign:
        return r"(?:\d{1,19}|1[0-7]\d{18})"
    if shape.high > EXACT or shape.low < -EXACT:
        return sign + r"(?:\d{1,18}|[1-8]\d{18})"
    return sign + r"\d{1,15}"


def _size(shape: ValueShape) -> int:
    size = 1 + sum(map(_size, (shape.members or {}).values()))
    if shape.item is not None:
        size += _size(shape.item) * (max(1, *shape.lengths) if len(shape.lengths) == 1 else 1)
    return size + (0 if shape.any_member is None else _size(shape.any_member))
