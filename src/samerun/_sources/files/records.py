"""Formats whose records are parsed one by one, found through the offsets in the index.

A local file is mapped as it is. A compressed one is unpacked into the cache whole, and a remote one
is copied there a block at a time. For many tiny files, see `tiny_files`.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.files.columns import Gathered
from samerun._sources.files.conform import conform
from samerun._sources.files.format import BadRecordError, IndexedFormat, ReadRequest, too_large
from samerun._sources.files.indexed_source import IndexedSource, group
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.files.tiny_files import TinyFiles, are_tiny
from samerun._storage.cache.store import CacheEntry, protect_prefetched

_GATHERED_BYTES, _GATHERED_ROWS = 1 << 20, 1024


class RecordFormat(IndexedFormat):
    """A format that parses single records. Its `index` must call `Indexing.add_records`."""

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        return RecordSource(Shards(cls, request))

    @abstractmethod
    def parse(
        self, records: list[memoryview], schema: pa.Schema
    ) -> Mapping[str, list[Sample]] | pa.RecordBatch:
        """Return each column of `schema`, with None for nulls, sharing no memory with `records`.

        The records can come from several files. If this method raises `BadRecordError`, the source
        calls it again with each record alone, to find the bad ones.
        """


class RecordSource(IndexedSource[RecordFormat]):
    def __init__(self, shards: Shards[RecordFormat]) -> None:
        super().__init__(shards)
        self._tiny = TinyFiles(shards.all) if are_tiny(shards) else None
        if not self.decodes_images:
            width = max(1, sum(shard.size for shard in shards.all) // self.length)
            self.rows_at_once = min(_GATHERED_ROWS, _GATHERED_BYTES // width)

    def _cached_size(self, number: int) -> int:
        shard, piece = self._pieces[number]
        return 0 if self.shards.all[shard].is_mapped else piece.stop - piece.start

    def _fetch(self, number: int) -> int:
        entry = self._load(number)[1]
        return 0 if entry is None else protect_prefetched(entry)

    def _load(self, number: int) -> tuple[memoryview, CacheEntry | None]:
        shard, piece = self._pieces[number]
        return self.shards.load(self.shards.all[shard], piece.start, piece.stop)

    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        records = self._records(ids)
        try:
            return self._parse(records)
        except BadRecordError:
            reasons = {}
            for sample_id, record in zip(ids.tolist(), records, strict=True):
                try:
                    self._parse([record])
                except BadRecordError as error:
                    reasons[sample_id] = str(error)
            assert reasons
        raise self.undecodable(reasons)

    def _parse(self, records: list[memoryview]) -> dict[str, Gathered]:
        size, limits = max(map(len, records)), self.shards.options.limits
        if size > limits.record_bytes:
            raise BadRecordError(too_large(size, limits))
        parsed = self.shards.format.parse(records, self.schema)
        if isinstance(parsed, pa.RecordBatch):
            return dict(zip(self.schema.names, conform(parsed, self.schema, "a file"), strict=True))
        return dict(parsed)

    def _records(self, ids: Ids) -> list[memoryview]:
        if tiny := self._tiny:
            try:
                return tiny.records(self, ids)
            except OSError:  # In place, a file that has changed fails only its own rows.
                self._tiny = None
        numbers, bounds, rows, positions = group(self._boundaries, ids)
        pieces = [self._pieces[number] for number in numbers]
        # Negative keys, to tell a shard's index from the piece with the same number.
        indexes = self.mapped([~shard for shard, _ in pieces], self._load_spans)
        records: list[memoryview] = []
        for i, view in enumerate(self.mapped(numbers, self._load)):
            (shard, piece), mine = pieces[i], rows[bounds[i] : bounds[i + 1]]
            self.shards.all[shard].check_map()
            if piece.start:  # The index counts rows and bytes from the file's start.
                mine = mine + (self._boundaries[numbers[i]] - self.first_ids[shard])
                spans = indexes[i].take(mine, 0) - piece.start
            else:
                spans = indexes[i].take(mine, 0)
            records += [view[start:stop] for start, stop in spans.tolist()]
        return records if positions is None else [records[i] for i in positions.tolist()]

    def _load_spans(self, key: int) -> tuple[NDArray[np.int64], CacheEntry]:
        entry = self.shards.index(self.shards.all[~key])
        return np.frombuffer(entry.data, "<i8").reshape(-1, 2), entry
