"""Text files: each line is a row, blank or not, and is read in place."""

from __future__ import annotations

import pyarrow as pa

from samerun._samples.types import Sample
from samerun._sources.files.encodings import NOT_UTF8, head_text, prepare_text
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.index import Index, Indexing
from samerun._sources.files.records import RecordFormat
from samerun._sources.formats.lines import check_index, find_lines


class Text(RecordFormat):
    name = "text"
    takes = ("encoding",)
    grows_at_its_end = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return bool(head_text(head))

    def index(self, file: Indexing) -> Index:
        start, rows = prepare_text(file, self.options.encoding), 0
        for lines in find_lines(file.content, start):
            rows += len(lines.starts)
            check_index(file, rows, self.options.limits)
            file.add_records(lines.starts, lines.stops)
        return Index(pa.schema([pa.field("text", pa.large_string(), False)]), file.record_blocks)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        try:
            return {"text": [str(record, "utf-8") for record in records]}
        except UnicodeDecodeError:
            raise BadRecordError(NOT_UTF8) from None
