"""TFRecord files of `Example`s and `SequenceExample`s.

Indexing checks and parses every record, because any of them can change a column's type. A row's
span is its whole frame, so both checksums are checked again whenever it is decoded.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from samerun._samples.types import Sample
from samerun._sources.files.format import Block, Index, Indexing, OpenShard, ReadRequest, Shard
from samerun._sources.files.records import RecordFormat, RecordSource
from samerun._sources.files.schema import common_saved_field, is_saved
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.files.tables import SEGMENT_BYTES, Decoded, TableFormat, TableSource
from samerun._sources.formats.tfrecord import columns, examples, framing, wire
from samerun._storage.content import Content

# From this mean size on, records are mostly images, so cached blocks would only duplicate them.
LARGE_RECORD_BYTES = 16 << 10


class RawRecords(RecordFormat):
    """Reads files whose records are not Examples. A row is one record's bytes."""

    name = "tfrecord"
    grows_at_its_end = True
    compression = staticmethod(framing.compression)

    def index_options(self) -> object:
        return "raw"

    def index(self, file: Indexing) -> Index:
        for run in framing.find_runs(file.content, self.options.limits):
            file.add_records(run.offsets[:-1], run.offsets[1:])
        return Index(pa.schema([pa.field("record", pa.large_binary(), False)]), file.record_blocks)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        framing.raise_first(framing.find_damage(*wire.joined(records)))
        data = slice(framing.HEADER.size, -framing.FOOTER_BYTES)
        return {"record": [bytes(frame[data]) for frame in records]}


class TfRecord(RecordFormat, TableFormat):
    name = "tfrecord"
    has_sparse_columns = True
    indexes_wanted_columns = True
    grows_at_its_end = True
    compression = staticmethod(framing.compression)

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        examples.protobuf("message")  # If it is not installed, fail now and not at a late record.
        shards = Shards(cls, request)
        if not any(len(shard.schema) for shard in shards.all):
            faults = [shard.details["first_fault"] or "" for shard in shards.all]
            if any(fault.startswith(examples.NOT_AN_EXAMPLE) for fault in faults):
                return RawRecords.open(request)
            # With no column to decode, every row would pass as an empty sample.
            fault = faults[0].rstrip(".")
            others = " or the other files" if len(request.files) > 1 else ""
            cause = f"Its first bad record fails as {fault}" if fault else "They are empty"
            raise ValueError(
                f"No record of {shards.all[0].file.location}{others} has a feature. {cause}. Pass "
                "files of tf.train.Example or SequenceExample records."
            )
        rows = sum(shard.rows for shard in shards.all)
        if sum(shard.size for shard in shards.all) >= LARGE_RECORD_BYTES * rows:
            return RecordSource(shards)  # The choice changes only speed.
        return TableSource(shards)

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return framing.is_header(head)

    def index(self, file: Indexing) -> Index:
        limits = self.options.limits
        runs = framing.find_runs(file.content, limits)
        return self._index(file, ((run.offsets, examples.examples_of(run, limits)) for run in runs))

    def index_each(self, files: list[Indexing]) -> Iterator[Index]:
        """Parse small files as one, unless a frame is damaged or does not end with its file."""
        limits, bounds = self.options.limits, np.cumsum([0, *(f.content.size for f in files)])
        if len(files) > 1 and bounds[-1] <= SEGMENT_BYTES:
            data = b"".join(file.content.view(0, file.content.size) for file in files)
            offsets = (
                framing.valid_offsets(memoryview(data)) if framing.is_header(data) else bounds[:1]
            )
            if np.isin(bounds, offsets).all():
                found = examples.read_examples(np.frombuffer(data, np.uint8), offsets, limits)
                if not found.bad:
                    rows = pairwise(offsets.searchsorted(bounds).tolist())
                    for file, (first, stop) in zip(files, rows, strict=True):
                        own = offsets[first : stop + 1] - offsets[first]
                        yield self._index(file, [(own, found.some(first, stop))])
                    return
        yield from map(self.index, files)

    def _index(self, file: Indexing, runs: Iterable[tuple[wire.Ints, examples.Examples]]) -> Index:
        limits, size = self.options.limits, file.content.size
        noted = columns.noted_schema(file.content, limits)
        wants = self.options.wants if noted is None else lambda name: True
        builder, first_fault = columns.SchemaBuilder(file.location, wants), None
        for offsets, found in runs:
            file.add_records(offsets[:-1], offsets[1:])
            builder.add(found)
            if found.bad and not first_fault:
                first_fault = found.bad[min(found.bad)]
            limits.check_expanded(f"The table of {file.location}", size, builder.growth)
        growth = builder.growth
        blocks = [b._replace(size=b.size + b.size * growth // size) for b in file.record_blocks]
        return Index(noted or builder.schema(), blocks, {"first_fault": first_fault})

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        return (common_saved_field if is_saved(a) or is_saved(b) else columns.common_field)(a, b)

    def final_schema(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        if all(map(is_saved, schema)):
            return schema
        return pa.schema(sorted(schema, key=lambda field: field.name))

    def parse(self, records: list[memoryview], schema: pa.Schema) -> pa.RecordBatch:
        found = examples.read_examples(*wire.joined(records), self.options.limits)
        framing.raise_first(found.bad)
        return columns.to_batch(found, schema)

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        return self._decode(file.content, _offsets_of(block, file), schema)

    def decode_together(
        self, blocks: Iterator[tuple[Block, OpenShard]], schema: pa.Schema
    ) -> Decoded:
        views, sizes = [], []
        for block, file in blocks:
            views.append(file.content.view(block.start, block.stop))
            sizes.append(np.diff(_offsets_of(block, file)))
        content = Content(file.content.file, memoryview(b"".join(views)))
        return self._decode(content, wire.offsets_of(np.concatenate(sizes)), schema)

    def _decode(self, content: Content, offsets: wire.Ints, schema: pa.Schema) -> Decoded:
        batches, bad, rows = [], dict[int, str](), 0
        for run in framing.read_runs(content, offsets, self.options.limits):
            found = examples.examples_of(run, self.options.limits)
            batches.append(columns.to_batch(found, schema))
            bad |= {rows + row: reason for row, reason in found.bad.items()}
            rows += found.rows
        return Decoded(pa.Table.from_batches(batches), bad)


def _offsets_of(block: Block, file: OpenShard) -> wire.Ints:
    """Return where each of a block's frames starts, and where the last stops."""
    starts = file.spans()[:, 0]
    first = bisect.bisect_left(starts, block.start)
    return np.append(starts[first : first + block.rows], block.stop)
