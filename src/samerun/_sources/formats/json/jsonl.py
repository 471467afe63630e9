"""JSON Lines and JSON: each object is a row, read in place, with the values of `json.loads`.

The objects may be on lines, in one array, or spread over lines. Many .json files are JSON Lines, so
both formats go by what a file holds.
"""

from __future__ import annotations

import json
import re
from typing import Any

import orjson
import pyarrow as pa

from samerun._errors import show
from samerun._samples.types import Sample
from samerun._sources.files.encodings import head_text, prepare_text
from samerun._sources.files.format import BadRecordError, ReadRequest
from samerun._sources.files.index import Index, Indexing, Shard
from samerun._sources.files.records import RecordFormat, RecordSource
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.formats.json import types
from samerun._sources.formats.json.indexing import JsonIndexer, check_width
from samerun._sources.formats.json.spans import AS_TEXT, JsonLayout, find_layout, find_records
from samerun._sources.formats.json.values import load_rows

_NAMED_AS_LINES = re.compile(r"\.(jsonl|ndjson|jsonlines|ldjson)\b[^/]*$", re.IGNORECASE)
_FIRST_KEY = re.compile(r'\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_FLOAT = pa.float64().id
_MAY_HOLD_FLOATS = (_FLOAT, pa.struct([]).id)


class JsonLines(RecordFormat):
    name = "jsonl"
    version = 2
    takes = ("encoding",)
    has_sparse_columns = True
    grows_at_its_end = True
    needs_checks = True
    """Whether orjson alone could get a row of this data set wrong. It changes only speed."""
    has_bad_rows = True
    """Whether indexing met one. If not, no record can run into the next, so a batch is parsed as
    one array, which is a third quicker."""

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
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
        return RecordSource(shards)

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
        indexer = JsonIndexer(file, self.options.limits)
        indexer.run(find_records(file.content, start, layout))
        if indexer.rows == 1 and layout != "array" and not self._is_one_row(file.location, layout):
            _refuse_wrapper(file.location, indexer.columns.shapes)
        details = {
            "has_objects": indexer.columns.has_rows,
            "needs_care": indexer.needs_checks,
            "reason": indexer.first_reason,
        }
        return Index(indexer.columns.schema(), file.record_blocks, details)

    def _is_one_row(self, location: str, layout: JsonLayout) -> bool:
        """Return whether the user has made clear that a file's only object is a row."""
        return layout == "lines" if _NAMED_AS_LINES.search(location) else self.name == "jsonl"

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field:
        return types.merged(a, b)

    def final_schema(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        """Decide again which columns have nulls, ignoring files in which every row is bad."""
        check_width(len(schema), _where(shards), self.options.limits)
        schemas = {id(s.schema): s.schema for s in shards if s.details["has_objects"]}.values()
        fields = []
        for field in schema:
            found = [(own, own.get_field_index(field.name)) for own in schemas]
            has_nulls = any(i < 0 or own.field(i).nullable for own, i in found)
            fields.append(types.without_bounds(field).with_nullable(has_nulls))
        return pa.schema(fields)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        if not self.needs_checks:
            try:
                if self.has_bad_rows:
                    return _columns(list(map(orjson.loads, records)), schema)
                return _columns(orjson.loads(b"[%b]" % b",".join(records)), schema)
            except (orjson.JSONDecodeError, TypeError):  # The second: a row that is no object.
                pass
        rows = load_rows(records, self.options.limits)
        if rows.reasons:
            raise BadRecordError(rows.reasons[0])
        return _columns(rows.good, schema)


class Json(JsonLines):
    name = "json"

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return bool(_FIRST_KEY.match(head_text(head) or ""))


def _where(shards: list[Shard]) -> str:
    return shards[0].file.location + " and the other files" * (len(shards) > 1)


def _refuse_wrapper(location: str, shapes: dict[str, types.ValueShape]) -> None:
    """Refuse a file's only object if it seems to hold the rows, or the columns."""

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
        if field.nullable:
            columns[name] = _with_floats([dict.get(row, name) for row in rows], field.type)
        else:
            columns[name] = _with_floats([row[name] for row in rows], field.type)
    return columns


def _with_floats(values: list[Any], kind: pa.DataType) -> list[Any]:
    """Make floats of the integers in a float column, so that its samples have one type."""
    if isinstance(kind, pa.StructType):
        rows = [row for row in values if row is not None]
        for field in kind:
            name, inner = field.name, field.type
            if inner.id in _MAY_HOLD_FLOATS:
                old = [row[name] for row in rows]
                if (new := _with_floats(old, inner)) is not old:
                    for row, value in zip(rows, new, strict=True):
                        row[name] = value
    elif kind.id == _FLOAT and int in set(map(type, values)):
        return [None if value is None else float(value) for value in values]
    return values
