"""TFRecord files of `Example`s and `SequenceExample`s, read without TensorFlow.

Indexing checks and parses every record, because any of them can change a column's type. A row's
span is its whole frame, so both checksums are checked again whenever it is decoded.
"""

from __future__ import annotations

import bisect

import numpy as np
import pyarrow as pa

from samerun._sources.files.format import (
    BadRecordError,
    Block,
    Decoded,
    Index,
    OpenShard,
    RecordFormat,
    TableFormat,
)
from samerun._sources.files.index import Indexing, Shard
from samerun._sources.files.options import Options
from samerun._sources.files.records import RecordSource
from samerun._sources.files.schema import common_saved_field, is_saved
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.files.tables import TableSource
from samerun._sources.formats.tfrecord import checksums, columns, framing, saved, shapes, wire
from samerun._sources.formats.tfrecord.examples import Examples, read_examples
from samerun._sources.formats.tfrecord.messages import NOT_AN_EXAMPLE, require_protobuf
from samerun._sources.formats.tfrecord.raw import RawRecords
from samerun._storage.cache.store import Cache
from samerun._storage.file import File

# Records of this mean size are mostly images, which a decoded copy would only repeat.
LARGE_RECORD_BYTES = 16 << 10


class TfRecord(RecordFormat, TableFormat):
    name = "tfrecord"
    has_sparse_columns = True
    grows_at_its_end = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return checksums.is_header(head)

    @classmethod
    def compression(cls, head: bytes) -> str | None:
        return framing.compression(head)

    def index_options(self) -> object:
        return self.options.columns

    def index(self, file: Indexing) -> Index:
        limits, size = self.options.limits, file.content.size
        noted = saved.noted_schema(file.content, limits)
        wants = self.options.wants if noted is None else lambda name: True
        builder, first_fault = shapes.SchemaBuilder(file.location, wants), None
        for run in framing.find_runs(file.content, limits):
            file.add_records(run.offsets[:-1], run.offsets[1:])
            builder.add(examples := self._examples(run))
            if examples.bad and not first_fault:
                first_fault = examples.bad[min(examples.bad)]
            limits.check_expanded(f"The table of {file.location}", size, builder.growth)
        blocks = [
            block._replace(size=block.size + block.size * builder.growth // size)
            for block in file.record_blocks()
        ]
        return Index(noted or builder.schema(), blocks, {"first_fault": first_fault})

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        return (common_saved_field if is_saved(a) or is_saved(b) else shapes.common_field)(a, b)

    def settled(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        if all(map(is_saved, schema)):
            return schema
        return pa.schema(sorted(schema, key=lambda field: field.name))

    def prefers_records(self, shards: Shards) -> bool:
        rows = sum(shard.rows for shard in shards.all)
        return sum(shard.size for shard in shards.all) >= LARGE_RECORD_BYTES * rows

    def parse(self, records: list[memoryview], schema: pa.Schema) -> pa.RecordBatch:
        offsets = wire.offsets_of(np.array(list(map(len, records)), np.int64))
        data = np.frombuffer(b"".join(records), np.uint8)
        examples = read_examples(data, offsets, self.options.limits)
        if examples.bad:
            raise BadRecordError(examples.bad[min(examples.bad)])
        return _to_batch(examples, schema)

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        starts = file.spans()[:, 0]
        first = bisect.bisect_left(starts, block.start)
        offsets = np.append(starts[first : first + block.rows], block.stop)
        batches, bad, rows = [], dict[int, str](), 0
        for run in framing.read_runs(file.content, offsets, self.options.limits):
            examples = self._examples(run)
            batches.append(_to_batch(examples, schema))
            bad |= {rows + row: reason for row, reason in examples.bad.items()}
            rows += examples.rows
        return Decoded(pa.Table.from_batches(batches), bad)

    def _examples(self, run: framing.FrameRun) -> Examples:
        if run.data is None:
            return Examples(1, {}, {}, {0: framing.too_large(run, self.options.limits)})
        return read_examples(run.data, run.offsets - run.offsets[0], self.options.limits)


def open_files(files: list[File], options: Options, cache: Cache) -> FileSource:
    require_protobuf()
    shards = Shards(files, format := TfRecord(options), cache)
    if not any(len(shard.schema) for shard in shards.all):
        if any((s.details["first_fault"] or "").startswith(NOT_AN_EXAMPLE) for s in shards.all):
            return RecordSource(Shards(files, raw := RawRecords(options), cache), raw)
        # Without a column nothing would be decoded, and every row would pass as an empty sample.
        shard = shards.all[0]
        fault = shard.details["first_fault"]
        cause = f"Its first bad record fails as {fault.rstrip('.')}" if fault else "They are empty"
        raise ValueError(
            f"No record of {shard.file.location}{' or the other files' * (len(files) > 1)} has a "
            f"feature. {cause}. Pass files of tf.train.Example or SequenceExample records."
        )
    return (RecordSource if format.prefers_records(shards) else TableSource)(shards, format)


def _to_batch(examples: Examples, schema: pa.Schema) -> pa.RecordBatch:
    arrays = [(saved if is_saved(f) else columns).column(examples, f) for f in schema]
    return pa.RecordBatch.from_arrays(arrays, schema.names)
