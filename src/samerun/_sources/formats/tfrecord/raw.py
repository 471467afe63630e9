"""TFRecord files whose records are not `Example`s. A row is one record's bytes."""

from __future__ import annotations

import pyarrow as pa

from samerun._samples.types import Sample
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.index import Index, Indexing
from samerun._sources.files.records import RecordFormat
from samerun._sources.formats.tfrecord import framing, wire
from samerun._sources.formats.tfrecord.checksums import FOOTER_BYTES, HEADER, find_damage


class RawRecords(RecordFormat):
    name = "tfrecord"
    grows_at_its_end = True

    @classmethod
    def compression(cls, head: bytes) -> str | None:
        return framing.compression(head)

    def index_options(self) -> object:
        return "raw"

    def index(self, file: Indexing) -> Index:
        for run in framing.find_runs(file.content, self.options.limits):
            file.add_records(run.offsets[:-1], run.offsets[1:])
        schema = pa.schema([pa.field("record", pa.large_binary(), False)])
        return Index(schema, file.record_blocks)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        if bad := find_damage(*wire.joined(records)):
            raise BadRecordError(bad[min(bad)])
        return {"record": [bytes(frame[HEADER.size : -FOOTER_BYTES]) for frame in records]}
