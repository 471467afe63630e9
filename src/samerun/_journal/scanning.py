"""Many lines of a journal as columns, without a Python object for each value.

A regular expression picks out the lines of steps and logged values that are spelled as `Journal`
writes them. It admits only what `parse` accepts, and no colon or comma but those between values. So
the places of these two give every value's bytes, which Arrow converts. Any other line is left to
`parse`, which alone says what is damage. Nearly all of this runs without the GIL.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from samerun._journal.lines import MAX_LINE_BYTES

Rows = NDArray[Any]
Places = NDArray[np.int64]

STEP = np.dtype(
    [(name, np.int64) for name in ("line", "step", "epoch", "world_size")] + [("loss", float)]
)
POINT = np.dtype([("line", np.int64), ("step", np.int64), ("value", float)])
DIGESTS = '{}, "data": {}, "gradient": {}'
"""How a line spells its three digests."""

_CACHED_BYTES = 256 << 10  # NumPy's temporary arrays then stay in the processor's cache.
_WHOLE = r"(0|[1-9]\d{0,14})"
# Not "-0", which JSON reads as 0.
_NUMBER = rf'(0|-?[1-9]\d{{0,14}}|-?{_WHOLE}(\.\d+|(\.\d+)?e[-+]\d\d)|"nan"|"-?inf")'
_NAME = r'"([ !#-+\--9;-\[\]-~]|\\u[0-9a-cef][0-9a-f]{3})*"'  # without colons, commas or surrogates
_RATES = rf"{_NAME}: \[(({_NUMBER}|null)(, ({_NUMBER}|null))*)?\]"
_STEP = (
    rf'"epoch": {_WHOLE}, "loss": {_NUMBER}, "world_size": {_WHOLE}, "samples": '
    + DIGESTS.format(*[r'"\w*"'] * 3)
    + rf'(, "learning_rate": {_NUMBER})?(, "gradient_norm": {_NUMBER})?'
    + rf'(, "learning_rates": \{{{_RATES}(, {_RATES})*\}})?'
)
_LOG = rf'"event": "log", "values": \{{{_NAME}: {_NUMBER}(, {_NAME}: {_NUMBER})*\}}'
_LINE = rf'^\{{"step": {_WHOLE}, ({_STEP}|{_LOG}), "time": (0|[1-9]\d{{0,9}})(\.\d+)?\}}\n$'


class Columns(NamedTuple):
    """Lines of steps and logged values. Each array is in the order of its field `line`."""

    steps: Rows
    """A `STEP` for each step line."""
    digests: pa.Array
    """For each of those, bytes that are equal if its digests are."""
    times: Rows
    """A `POINT` for each line of both kinds, with its time or NaN."""
    points: list[tuple[str, Rows]]
    """Each name with its `POINT`s. Logged names are in the order in which they first occur."""


class Scan(NamedTuple):
    columns: Columns
    line_count: int
    other_lines: dict[int, bytes]
    """Those that the columns lack, by their number from 0."""


def scan(text: bytes) -> Scan:
    import pyarrow.compute as pc  # It would slow down `import samerun`.

    data = np.frombuffer(text, np.uint8)
    marks = np.concatenate([_marks(data, start) for start in range(0, len(data), _CACHED_BYTES)])
    last_marks = np.flatnonzero(data[marks] == ord("\n"))
    unfinished = np.full(int(not text.endswith(b"\n")), len(text))
    offsets = np.concatenate([[0], marks[last_marks] + 1, unfinished])
    is_usual = to_numpy(pc.match_substring_regex(cut(data, offsets), _LINE).cast("int8"))
    is_usual = (is_usual > 0) & (np.diff(offsets) < MAX_LINE_BYTES)
    lines = np.flatnonzero(is_usual)
    first_marks = np.append(0, last_marks + 1)
    columns = _Values(data, marks).columns(lines, first_marks[lines], last_marks[lines])
    others = np.flatnonzero(~is_usual)
    spans = np.column_stack([others, offsets[others], offsets[others + 1]]).tolist()
    return Scan(columns, len(is_usual), {line: text[start:stop] for line, start, stop in spans})


def _marks(data: NDArray[np.uint8], start: int) -> Places:
    part = data[start : start + _CACHED_BYTES]
    return start + np.flatnonzero((part == ord(":")) | (part == ord(",")) | (part == ord("\n")))


class _Values:
    """The values in a text. `marks` are the places of its colons, commas and newlines.

    A value is known by the index in `marks` of the colon before it.
    """

    def __init__(self, data: NDArray[np.uint8], marks: Places) -> None:
        self._data, self._marks = data, marks

    def columns(self, lines: Places, first: Places, last: Places) -> Columns:
        """Read these lines, given the index of the first and the last mark of each."""
        data, marks = self._data, self._marks
        times = _rows(POINT, lines, self._whole(first), self._float(last - 1))
        is_step = data[marks[first + 1] + 4] == ord("p")  # "epoch", not "event"
        own, at = times[is_step], first[is_step]
        numbers = self._whole(at + 2), self._whole(at + 6), self._float(at + 4)
        steps = _rows(STEP, own["line"], own["step"], *numbers)
        digests = self._spans(marks[at + 8] + 2, marks[at + 13])
        points = [("loss", _rows(POINT, own["line"], own["step"], steps["loss"]))]
        at = at + 14
        for name in ("learning_rate", "gradient_norm"):
            # Of the keys that can follow here, no two have the same length and first letter.
            key = marks[at - 1] + 3
            has = (marks[at] - key == len(name) + 1) & (data[key] == ord(name[0]))
            values = self._float(at[has])
            points.append((name, _rows(POINT, own["line"][has], own["step"][has], values)))
            at = at + 2 * has
        logged = self._logged(times[~is_step], first[~is_step] + 5, last[~is_step] - 1)
        return Columns(steps, digests, times, points + logged)

    def _logged(self, times: Rows, start: Places, stop: Places) -> list[tuple[str, Rows]]:
        counts = (stop - start) // 2
        at = np.repeat(start - 2 * (counts.cumsum() - counts), counts) + 2 * np.arange(counts.sum())
        points, before = np.repeat(times, counts), self._marks[at - 1] + 2
        points["value"] = self._float(at)
        names = self._spans(before + (self._data[before] == ord("{")), self._marks[at])
        encoded = names.dictionary_encode()
        numbers = to_numpy(encoded.indices)
        by_name = points.take(np.argsort(numbers, kind="stable"))
        groups = np.split(by_name, np.bincount(numbers).cumsum())
        return list(zip(map(orjson.loads, encoded.dictionary.to_pylist()), groups, strict=False))

    def _whole(self, at: Places) -> Rows:
        return to_numpy(self._spans(self._marks[at] + 2, self._marks[at + 1]).cast("int64"))

    def _float(self, at: Places) -> Rows:
        start, stop = self._marks[at] + 2, self._marks[at + 1]
        is_quoted, ends_object = self._data[start] == ord('"'), self._data[stop - 1] == ord("}")
        spans = self._spans(start + is_quoted, stop - is_quoted - ends_object)
        return to_numpy(spans.cast("float64"))

    def _spans(self, start: Places, stop: Places) -> pa.Array:
        edges = np.append(np.column_stack([start, stop]), len(self._data))
        return cut(self._data, edges).take(to_arrow(np.arange(0, len(edges) - 1, 2)))


def to_arrow(numbers: Rows, is_valid: Rows | None = None) -> pa.Array:
    """Wrap a NumPy array, without the import of pandas that `pa.array` makes."""
    valid = None if is_valid is None else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [valid, pa.py_buffer(np.ascontiguousarray(numbers))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def to_numpy(array: pa.Array) -> Rows:
    """Unwrap an array that has no nulls and no offset. Its own `to_numpy` imports pandas too."""
    return np.frombuffer(array.buffers()[1], array.type.to_pandas_dtype(), len(array))


def cut(data: bytes | NDArray[np.uint8], edges: Places) -> pa.Array:
    """Return the bytes between each two edges, with no copy."""
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)


def _rows(kind: np.dtype[np.void], *columns: Rows) -> Rows:
    rows = np.empty(len(columns[0]), kind)
    for name, column in zip(kind.names or (), columns, strict=True):
        rows[name] = column
    return rows
