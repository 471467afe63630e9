"""Rows of formats whose records can be parsed one by one, read in place through their offsets.

A local file is mapped as it is. A compressed one is unpacked into the cache whole, and a remote one
is copied there a block at a time.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from samerun._order.seeds import Ids
from samerun._sources.base import CachePlan
from samerun._sources.files.columns import Gathered
from samerun._sources.files.conform import conform
from samerun._sources.files.format import BadRecordError, RecordFormat, spans_in
from samerun._sources.files.index import Shard
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import IndexedSource, group
from samerun._storage.cache.store import CacheEntry, protect_prefetched
from samerun._storage.content import copy_range
from samerun._storage.file import LocalFile
from samerun._storage.limits import WAY_OUT
from samerun._storage.sizes import show_size

_GATHERED_BYTES, _GATHERED_ROWS = 1 << 20, 1024


class MappedSource(IndexedSource):
    """Gives subclasses the bytes of each piece. A block's `start` and `stop` are in bytes."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(shards)
        self.pieces: list[tuple[int, int, int]] = []
        """The number of each piece's shard, and its start and stop in that shard's content."""
        rows = [0]
        for number, shard in enumerate(shards.all):
            if shards.is_local or shard.is_packed:
                self.pieces.append((number, 0, shard.size))
                rows.append(shard.rows)
            else:
                self.pieces += [(number, block.start, block.stop) for block in shard.blocks]
                rows += [block.rows for block in shard.blocks]
        self.piece_boundaries = np.cumsum(rows, dtype=np.int64)
        if not self.decodes_images:
            width = max(1, sum(shard.size for shard in shards.all) // self.length)
            self.rows_at_once = min(_GATHERED_ROWS, _GATHERED_BYTES // width)

    def cache_plan(self) -> CachePlan | None:
        shards = self.shards.all
        sizes = [0 if _is_in_place(shards[n]) else stop - start for n, start, stop in self.pieces]
        return self.plan(self.piece_boundaries, sizes, self._fetch)

    def piece_bytes(self, numbers: list[int]) -> list[memoryview]:
        views = self.hold(numbers, self._load)
        for number in numbers if self.shards.is_local else ():
            shard = self.shards.all[self.pieces[number][0]]
            if not shard.is_packed:
                assert isinstance(shard.file, LocalFile)
                shard.file.check()
        return views

    def _fetch(self, number: int) -> int:
        entry = self._load(number)[1]
        return 0 if entry is None else protect_prefetched(entry)

    def _load(self, number: int) -> tuple[memoryview, CacheEntry | None]:
        shard_number, start, stop = self.pieces[number]
        shard = self.shards.all[shard_number]
        if shard.is_packed:
            entry = self.shards.unpack(shard)
        elif isinstance(shard.file, LocalFile):
            return shard.file.map(), None
        else:
            what = f"a block of {shard.file.location}"
            entry = copy_range(shard.file, start, stop, self.shards.cache, what)
        return entry.data, entry


class RecordSource(MappedSource):
    def __init__(self, shards: Shards, format: RecordFormat) -> None:
        super().__init__(shards)
        self._format = format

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
        if (size := max(map(len, records))) > (most := self._format.options.limits.record_bytes):
            raise BadRecordError(
                f"it is {show_size(size)}, past the limit of {show_size(most)}. {WAY_OUT}"
            )
        parsed = self._format.parse(records, self.schema)
        if isinstance(parsed, pa.RecordBatch):
            return dict(zip(self.schema.names, conform(parsed, self.schema, "a file"), strict=True))
        return dict(parsed)

    def _records(self, ids: Ids) -> list[memoryview]:
        numbers, bounds, rows, positions = group(self.piece_boundaries, ids)
        pieces = [self.pieces[number] for number in numbers]
        # Negative keys, to tell a shard's index from the piece with the same number.
        indexes = self.hold([~shard for shard, _, _ in pieces], self._load_spans)
        records: list[memoryview] = []
        for i, view in enumerate(self.piece_bytes(numbers)):
            (shard, first_byte, _), mine = pieces[i], rows[bounds[i] : bounds[i + 1]]
            if first_byte:
                mine = mine + (self.piece_boundaries[numbers[i]] - self.first_ids[shard])
                spans = indexes[i].take(mine, 0) - first_byte
            else:
                spans = indexes[i].take(mine, 0)
            records += [view[start:stop] for start, stop in spans.tolist()]
        return (
            records if positions is None else [records[position] for position in positions.tolist()]
        )

    def _load_spans(self, key: int) -> tuple[Any, CacheEntry]:
        entry = self.shards.index(self.shards.all[~key])
        return spans_in(entry.data), entry


def _is_in_place(shard: Shard) -> bool:
    return shard.file.is_local and not shard.is_packed
