"""Formats whose records are parsed one by one, found through the offsets in the index.

A local file is mapped as it is. A compressed one is unpacked into the cache whole, and a remote one
is copied there a block at a time.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import CachePlan
from samerun._sources.files.columns import Gathered
from samerun._sources.files.conform import conform
from samerun._sources.files.format import BadRecordError, IndexedFormat, ReadRequest, too_large
from samerun._sources.files.index import spans_in
from samerun._sources.files.indexed_source import IndexedSource, group
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._storage.cache.store import CacheEntry, protect_prefetched
from samerun._storage.content import copy_range
from samerun._storage.file import LocalFile

_GATHERED_BYTES, _GATHERED_ROWS = 1 << 20, 1024


class RecordFormat(IndexedFormat):
    """Its `index` must call `Indexing.add_records`."""

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        format = cls(request.options)
        return RecordSource(Shards(request.files, format, request.cache), format)

    @abstractmethod
    def parse(
        self, records: list[memoryview], schema: pa.Schema
    ) -> Mapping[str, list[Sample]] | pa.RecordBatch:
        """Return each column of `schema`, with None for nulls, in memory of its own.

        The records can be of several files. If it raises `BadRecordError`, it is called again
        with each record alone.
        """


class RecordSource(IndexedSource):
    def __init__(self, shards: Shards, format: RecordFormat) -> None:
        super().__init__(shards)
        self._format = format
        self._pieces: list[tuple[int, int, int]] = []
        """The number of each piece's shard, and its start and stop in that shard's content."""
        rows = [0]
        for number, shard in enumerate(shards.all):
            if shards.is_local or shard.is_packed:
                self._pieces.append((number, 0, shard.size))
                rows.append(shard.rows)
            else:
                self._pieces += [(number, block.start, block.stop) for block in shard.blocks]
                rows += [block.rows for block in shard.blocks]
        self._boundaries = np.cumsum(rows, dtype=np.int64)
        if not self.decodes_images:
            width = max(1, sum(shard.size for shard in shards.all) // self.length)
            self.rows_at_once = min(_GATHERED_ROWS, _GATHERED_BYTES // width)

    def cache_plan(self) -> CachePlan | None:
        shards = self.shards.all
        sizes = [0 if shards[n].is_mapped else stop - start for n, start, stop in self._pieces]
        return self.plan(self._boundaries, sizes, self._fetch)

    def _fetch(self, number: int) -> int:
        entry = self._load(number)[1]
        return 0 if entry is None else protect_prefetched(entry)

    def _load(self, number: int) -> tuple[memoryview, CacheEntry | None]:
        shard_number, start, stop = self._pieces[number]
        shard = self.shards.all[shard_number]
        if shard.is_packed:
            entry = self.shards.unpack(shard)
        elif isinstance(shard.file, LocalFile):
            return shard.file.map(), None
        else:
            what = f"a block of {shard.file.location}"
            entry = copy_range(shard.file, start, stop, self.shards.cache, what)
        return entry.data, entry

    def over(self, shards: Shards) -> RecordSource:
        return RecordSource(shards, self._format)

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
        size, limits = max(map(len, records)), self._format.options.limits
        if size > limits.record_bytes:
            raise BadRecordError(too_large(size, limits))
        parsed = self._format.parse(records, self.schema)
        if isinstance(parsed, pa.RecordBatch):
            return dict(zip(self.schema.names, conform(parsed, self.schema, "a file"), strict=True))
        return dict(parsed)

    def _records(self, ids: Ids) -> list[memoryview]:
        numbers, bounds, rows, positions = group(self._boundaries, ids)
        pieces = [self._pieces[number] for number in numbers]
        # Negative keys, to tell a shard's index from the piece with the same number.
        indexes = self.mapped([~shard for shard, _, _ in pieces], self._load_spans)
        records: list[memoryview] = []
        for i, view in enumerate(self.mapped(numbers, self._load)):
            (shard, first_byte, _), mine = pieces[i], rows[bounds[i] : bounds[i + 1]]
            self.shards.all[shard].check_map()
            if first_byte:
                mine = mine + (self._boundaries[numbers[i]] - self.first_ids[shard])
                spans = indexes[i].take(mine, 0) - first_byte
            else:
                spans = indexes[i].take(mine, 0)
            records += [view[start:stop] for start, stop in spans.tolist()]
        return (
            records if positions is None else [records[position] for position in positions.tolist()]
        )

    def _load_spans(self, key: int) -> tuple[NDArray[np.int64], CacheEntry]:
        entry = self.shards.index(self.shards.all[~key])
        return spans_in(entry.data), entry
