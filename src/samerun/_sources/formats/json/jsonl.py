"""JSON Lines and JSON: each object is a row, with the values of `json.loads`.

The objects may be on lines, in one array, or spread over lines. Many .json files are JSON Lines, so
both formats go by what a file holds.
"""

from __future__ import annotations

import bisect
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import show
from samerun._samples.types import Sample
from samerun._sources.files.encodings import head_text, prepare_text
from samerun._sources.files.format import (
    BadRecordError,
    Block,
    Index,
    Indexing,
    OpenShard,
    ReadRequest,
    Shard,
    too_large,
)
from samerun._sources.files.records import RecordFormat, RecordSource
from samerun._sources.files.shards import Shards
from samerun._sources.files.tables import Decoded, TableFormat
from samerun._sources.formats.json import blocks, by_arrow, types
from samerun._sources.formats.json.records import (
    AS_TEXT,
    MOST_VALUES,
    Record,
    find_layout,
    find_records,
    load_rows,
)
from samerun._sources.formats.json.source import JsonSource
from samerun._sources.formats.json.types import MOST_KEYS, JsonColumns, RecordFilter
from samerun._sources.formats.text import Spans
from samerun._storage.content import Content
from samerun._storage.file import LocalFile
from samerun._storage.limits import NO_LIMITS, WAY_OUT, Limits
from samerun._storage.sizes import show_size
from samerun._storage.threads import has_spare_core, thread_count

_NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson|jsonlines|ldjson)\b[^/]*$", re.IGNORECASE)
_FIRST_KEY = re.compile(r'\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_FLOAT, _STRUCT = pa.float64().id, pa.struct([]).id
_FIRST_ROWS = 64  # These rows are always parsed, to build the first `RecordFilter`.
_FILTERED_BYTES = 64 << 10  # A smaller file is parsed in less time than a filter takes to build.
_ROWS_AT_ONCE = 4096
_JOINED_ROWS = 1024  # The text of more would not stay in the CPU's cache.


class JsonLines(RecordFormat, TableFormat):
    name = "jsonl"
    version = 2
    takes = ("encoding",)
    has_sparse_columns = True
    grows_at_its_end = True
    needs_checks = True
    """Whether orjson alone could get a row of this data set wrong. It changes only speed."""
    has_bad_rows = True
    """Whether indexing found a bad row. If not, no record can run into the next, so a batch is
    parsed as one JSON array, which is a third faster."""

    @classmethod
    def open(cls, request: ReadRequest) -> RecordSource:
        shards = Shards(cls, request)
        first, where = shards.all[0], _where(shards.all)
        if not any(len(shard.schema) for shard in shards.all):
            reason = first.details["reason"] or "it is an empty object"
            raise ValueError(
                f"No row of {where} is a JSON object with keys, so there are no columns. As for "
                f"the first, {reason.rstrip('.')}. {AS_TEXT}"
            )
        shards.format.needs_checks = any(shard.details["needs_care"] for shard in shards.all)
        shards.format.has_bad_rows = any(shard.details["reason"] for shard in shards.all)
        # Earlier releases did not record the layout. Decoding then refuses any but lines.
        has_lines = all(shard.details.get("layout", "lines") == "lines" for shard in shards.all)
        if not has_lines or shards.format.needs_checks or shards.format.has_bad_rows:
            return RecordSource(shards)
        return JsonSource(shards)

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        first, *others = re.split(r"[\r\n]+", (head_text(head) or "").strip(), maxsplit=1)
        try:
            return bool(others) and isinstance(json.loads(first), dict)
        except (ValueError, RecursionError):
            return False

    def index(self, file: Indexing) -> Index:
        start = prepare_text(file, self.options.encoding)
        layout = find_layout(file.content, start)
        indexer = _JsonIndexer(file)
        indexer.run(find_records(file.content, start, layout))
        is_row = self.name == "jsonl"  # The format can make clear that a lone object is a row.
        if _NAMED_AS_LINES.search(file.location):  # So can the file's name.
            is_row = layout == "lines"
        if file.line_count == 1 and layout != "array" and not is_row:
            _refuse_wrapper(file.location, indexer.columns.shapes)
        details = {
            "has_objects": indexer.columns.has_rows,
            "layout": layout,
            "needs_care": indexer.needs_checks,
            "reason": indexer.first_reason,
        }
        return Index(indexer.columns.schema(), file.record_blocks, details)

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field:
        return types.merged(a, b)

    def final_schema(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        """Decide again which columns have nulls, ignoring files in which every row is bad."""
        _check_width(len(schema), _where(shards), self.options.limits)
        schemas = {id(s.schema): s.schema for s in shards if s.details["has_objects"]}.values()
        fields = []
        for field in schema:
            found = [(own, own.get_field_index(field.name)) for own in schemas]
            has_nulls = any(i < 0 or own.field(i).nullable for own, i in found)
            fields.append(types.without_bounds(field).with_nullable(has_nulls))
        return pa.schema(fields)

    def parse(self, records: Sequence[Record], schema: pa.Schema) -> dict[str, list[Sample]]:
        if not self.needs_checks:
            try:
                if self.has_bad_rows:
                    return _columns(list(map(orjson.loads, records)), schema)
                starts = range(0, len(records), _JOINED_ROWS)
                texts = (b"[%b]" % b",".join(records[at : at + _JOINED_ROWS]) for at in starts)
                return _columns(list(chain.from_iterable(map(orjson.loads, texts))), schema)
            except (orjson.JSONDecodeError, TypeError):  # TypeError: a row is not an object.
                pass
        rows = load_rows(records, self.options.limits)
        if rows.reasons:
            raise BadRecordError(rows.reasons[0])
        return _columns(rows.good, schema)

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        first = bisect.bisect_left(file.spans()[:, 0], block.start)
        starts, stops = file.spans()[first : first + block.rows].T
        if (size := int((stops - starts).max())) > self.options.limits.record_bytes:
            raise ValueError(too_large(size, self.options.limits))
        text = _mapped(file).view(block.start, block.stop)
        spans = starts - block.start, stops - block.start
        table = by_arrow.read_leaves(text, *spans, blocks.schema_of_rows(schema), schema)
        if table is None:
            raise ValueError("Arrow may not read these rows as Python does.")
        return Decoded(table)


class Json(JsonLines):
    name = "json"

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return bool(_FIRST_KEY.match(head_text(head) or ""))


def _mapped(file: OpenShard) -> Content:
    """Return a file's content in a map, which saves copying a whole block."""
    stored = file.shard.file
    if isinstance(stored, LocalFile) and not file.shard.is_converted:
        return Content(stored, stored.map())
    return file.content


def _where(shards: list[Shard]) -> str:
    first = shards[0].file.location
    return f"{first} and the other files" if len(shards) > 1 else first


def _refuse_wrapper(location: str, shapes: dict[str, types.ValueShape]) -> None:
    """Refuse a file of one object that seems to wrap the rows or columns, like {"data": []}."""

    def holds_rows(shape: types.ValueShape) -> bool:
        inside = [shape.item] if shape.item else list((shape.members or {}).values())
        return bool(inside) and all(inner.kinds & {dict, list} for inner in inside)

    keys = [key for key, shape in shapes.items() if holds_rows(shape)]
    if keys or (shapes and all(shape.kinds & {dict, list} for shape in shapes.values())):
        key = show((keys or list(shapes))[0])
        as_row = "name the file .json and " if _NAMED_AS_LINES.search(location) else ""
        raise ValueError(
            f"{location} is one JSON object, and its rows could be inside it, such as under {key}. "
            f"Save them as an array or as JSON Lines, or use samerun.Dataset(json.load(file)"
            f"[{key}]). If the object is itself one row, {as_row}pass format='jsonl'."
        )


def _columns(rows: list[dict[str, Sample]], schema: pa.Schema) -> dict[str, list[Sample]]:
    columns = {}
    for field in schema:
        name = field.name
        values = (
            [dict.get(r, name) for r in rows]
            if field.nullable
            else list(map(itemgetter(name), rows))
        )
        columns[name] = _with_floats(values, field.type)
    return columns


def _with_floats(values: list[Any], kind: pa.DataType) -> list[Any]:
    """Make floats of the integers in a float column, so that its samples have one type."""
    if isinstance(kind, pa.StructType):
        rows = [row for row in values if row is not None]
        for field in kind:
            name, inner = field.name, field.type
            if inner.id in (_FLOAT, _STRUCT):
                old = [row[name] for row in rows]
                if (new := _with_floats(old, inner)) is not old:
                    for row, value in zip(rows, new, strict=True):
                        row[name] = value
    elif kind.id == _FLOAT and int in set(map(type, values)):
        return [None if value is None else float(value) for value in values]
    return values


class _JsonIndexer:
    """One pass over a file's records, which indexes them and finds their columns."""

    def __init__(self, file: Indexing) -> None:
        self._file, self._limits = file, file.limits
        self.columns = JsonColumns()
        self.needs_checks = False
        self.first_reason: str | None = None
        """Why the first bad record is bad. It is shown if all of them are."""

    def run(self, chunks: Iterable[Spans]) -> None:
        """Run `RecordFilter` on spare cores, ahead of parsing. A stale filter only skips less."""
        if self._file.content.size < _FILTERED_BYTES:
            for spans in chunks:
                self._file.add_lines(spans.starts, spans.stops)
                self._parse(spans)
            return
        threads = thread_count(is_local=True)
        waiting: deque[tuple[Spans, Callable[[], NDArray[np.bool_]] | None]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for spans in chunks:
                first = max(0, _FIRST_ROWS - self._file.line_count)
                self._file.add_lines(spans.starts, spans.stops)
                self._parse(spans.only(slice(first)))
                spans = spans.only(slice(first, None))
                known = RecordFilter.of(self.columns) if len(spans.starts) > 1 else None
                passes = partial(known.passes, spans) if known else None
                ahead = threads if has_spare_core() else 0  # Other files may take all the cores.
                waiting.append((spans, pool.submit(passes).result if passes and ahead else passes))
                while len(waiting) > ahead:
                    self._parse(*waiting.popleft())
            while waiting:
                self._parse(*waiting.popleft())

    def _parse(self, spans: Spans, passes: Callable[[], NDArray[np.bool_]] | None = None) -> None:
        if passes is not None:  # The filter does not count values, so long records are parsed.
            spans = spans.only(~passes() | (spans.stops - spans.starts > MOST_VALUES))
        chunk, base, most = spans.chunk, spans.base, self._limits.record_bytes
        is_long = spans.stops - spans.starts > most
        if is_long.any():
            reason = f"it is past the limit of {show_size(most)}. {WAY_OUT}"
            self.first_reason = self.first_reason or reason
            spans = spans.only(~is_long)
        for at in range(0, len(spans.starts), _ROWS_AT_ONCE):
            part, read = spans.only(slice(at, at + _ROWS_AT_ONCE)), self._file.content.read
            records = [
                read(start, stop) if start < base else chunk[start - base : stop - base]
                for start, stop in zip(part.starts.tolist(), part.stops.tolist(), strict=True)
            ]
            good, reasons, needs_checks = load_rows(records, self._limits)
            self.needs_checks |= needs_checks
            self.first_reason = self.first_reason or next(iter(reasons), None)
            _check_width(max(map(len, good), default=0), self._file.location, self._limits)
            self.columns.add(good)
            _check_width(len(self.columns.shapes), self._file.location, self._limits)


def _check_width(columns: int, where: str, limits: Limits) -> None:
    if columns > MOST_KEYS and limits != NO_LIMITS:
        raise ValueError(
            f"The objects in {where} have more than the limit of {MOST_KEYS:,} different keys, and "
            f"each would be a column. Nest those keys under one. {AS_TEXT} {WAY_OUT}"
        )
