"""Formats that decode a block at a time.

A *piece* is what one cache entry holds: a block, or all the blocks of a bundle of small files. If a
file of a bundle cannot be decoded, each block becomes a piece, so that only its own rows fail.
"""

from __future__ import annotations

import contextlib
import copy
import os
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from samerun._order.seeds import Ids
from samerun._sources.files import block_layout
from samerun._sources.files.block_layout import BlockLayout, Loaded, Segment, gather_rest
from samerun._sources.files.columns import Gathered
from samerun._sources.files.conform import conform, expanded_size, joined
from samerun._sources.files.format import (
    BadRecordError,
    Block,
    IndexedFormat,
    OpenShard,
    ReadRequest,
    Shard,
)
from samerun._sources.files.indexed_source import IndexedSource, PieceFinder, group
from samerun._sources.files.schema import common_field, observed_field
from samerun._sources.files.shards import ROOM_FOR_BUNDLES, Shards
from samerun._sources.files.source import FileSource
from samerun._storage.cache.open_maps import OpenMaps
from samerun._storage.cache.store import CacheEntry, Write, key_of, protect_prefetched
from samerun._storage.file import ReadError
from samerun._storage.threads import decoding_semaphore

SEGMENT_BYTES = 32 << 20
"""About how much of a block is in memory at a time, if its format can decode it in parts."""
_DECODING_BYTES = 640 << 20  # for the large blocks that a process and its workers decode at once
_GATHERED_BYTES, _GATHERED_ROWS = 3 << 19, 1 << 14
_GATHERED_FROM_A_SEGMENT, _MOST_GATHERED_BYTES = 128 << 10, 8 << 20
_EVERY_ROW = -1


class Decoded(NamedTuple):
    table: pa.Table | pa.RecordBatch
    """Every row of the block. Columns are matched by name, and cast to the data set's types."""
    bad: Mapping[int, str] = {}
    """Why each bad row is bad, by its number in the block. In `table` it may hold anything."""


class DecodedInParts(NamedTuple):
    tables: Iterator[pa.Table | pa.RecordBatch]
    """The block's rows in order, decoded as they are asked for."""
    buffer_bytes: int = 0
    """For a large block, about how much memory decoding takes beside the tables."""


class TableFormat(IndexedFormat):
    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        return TableSource(Shards(cls, request))

    @abstractmethod
    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded | DecodedInParts:
        """Decode at least those columns of `schema` that the file has.

        Several threads call this at once. Raising `BadRecordError` marks the whole block as bad.
        """

    def decode_together(
        self, blocks: Iterator[tuple[Block, OpenShard]], schema: pa.Schema
    ) -> Decoded | None:
        """Decode a bundle's blocks in one go, if that is faster than `decode`, or return None."""
        return None

    def is_in_place(self, shards: list[Shard]) -> bool:
        """Return whether `decode` only points into a mapped file, so a cache would not help."""
        return False


class TableSource(IndexedSource[TableFormat]):
    maps_whole_files = False

    def __init__(self, shards: Shards[TableFormat]) -> None:
        super().__init__(shards)
        self._blocks = [(shards.all[number], block) for number, block in self._pieces]
        self._is_in_place = shards.format.is_in_place(shards.all)
        self._layout = BlockLayout(self.schema, packs=not self._is_in_place)
        self._owner = os.getpid()
        self._apart: TableSource | None = None
        """The same rows without bundles, once one has failed."""
        size = max(sum(block.size for _, block in self._blocks), self._layout.width * self.length)
        fits = ROOM_FOR_BUNDLES * size <= shards.cache.limit
        self._cut_pieces(bundled=fits and not self._is_in_place)
        # Each segment that a gather touches costs the same, however few of its rows are taken.
        segments = len(self._starts) + size // SEGMENT_BYTES if len(self._layout.rest) else 0
        at_once = min(_GATHERED_FROM_A_SEGMENT * segments, _MOST_GATHERED_BYTES)
        at_once = max(at_once, _GATHERED_BYTES) // max(size // self.length, 1)
        self.rows_at_once = min(_GATHERED_ROWS, at_once)
        version, columns = block_layout.VERSION, self.schema.serialize().to_pybytes()
        self._layout_key = key_of("block", version, shards.format.key_parts(), columns)

    def _cut_pieces(self, *, bundled: bool) -> None:
        bundles = [None, *(shard.bundle if bundled else None for shard, _ in self._blocks), None]
        self._starts = [i for i, b in enumerate(bundles[1:]) if b is None or b is not bundles[i]]
        """Each piece's first block, and then the count of blocks."""
        first_ids = np.cumsum([0] + [block.rows for _, block in self._blocks], dtype=np.int64)
        self._boundaries = first_ids[self._starts]
        self._finder = PieceFinder(self._boundaries)

    def _blocks_of(self, number: int) -> list[tuple[Shard, Block]]:
        return self._blocks[self._starts[number] : self._starts[number + 1]]

    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        if self._apart is not None:
            self._apart.start_batch()
            return self._apart.gather_stored(ids)
        numbers, which, rows = self._finder.find(ids)
        blocks = self.mapped(numbers, self._load)
        self._check_files(numbers)
        reasons = {}
        for i, block in enumerate(blocks):
            if _EVERY_ROW in block.bad and len(self._blocks_of(numbers[i])) > 1:
                self._give_up_bundles()
                return self.gather_stored(ids)
            if block.bad:
                for row in np.sort(rows[which == i]).tolist():
                    if reason := block.bad.get(row) or block.bad.get(_EVERY_ROW):
                        reasons[int(self._boundaries[numbers[i]]) + row] = reason
        if reasons:
            raise self.undecodable(reasons)
        columns: dict[str, Gathered] = {}
        if self._layout.packed:
            columns |= self._layout.gather_packed(blocks, which, rows)
        if len(rest := self._layout.rest):
            table = gather_rest(*self._group_by_segment(blocks, ids))
            arrays = conform(table, rest, "a file") if self._is_in_place else table.columns
            columns |= zip(rest.names, arrays, strict=True)
        return columns

    def views_of_first_column(
        self, ids: Ids, view: Callable[[pa.Array], tuple[Any, ...]]
    ) -> tuple[list[Any], list[int], Ids, Ids | None] | None:
        """Return `group`'s result by segment, with `view(its first column)` for each one's number.

        Views are cached for as long as their blocks. Returns None if `view` returns an empty tuple
        or a block has bad rows.
        """

        def load(key: tuple[object, int]) -> tuple[Loaded, CacheEntry | None]:
            block, entry = self._load(key[1])
            views = [] if block.bad else [view(segment.column(0)) for segment in block.segments]
            return block._replace(segments=views), entry

        numbers = self._finder.find(ids)[0]
        self.start_batch()
        blocks = self.mapped([(view, number) for number in numbers], load)
        self._check_files(numbers)
        if not all(block.segments and all(block.segments) for block in blocks):
            return None
        return self._group_by_segment(blocks, ids)

    def _group_by_segment(
        self, blocks: list[Loaded], ids: Ids
    ) -> tuple[list[Any], list[int], Ids, Ids | None]:
        segments = list(chain.from_iterable(block.segments for block in blocks))
        firsts = np.array([*chain.from_iterable(block.firsts for block in blocks), self.length])
        numbers, bounds, rows, positions = group(firsts - firsts[0], ids - firsts[0])
        return [segments[number] for number in numbers], bounds, rows, positions

    def _check_files(self, numbers: list[int]) -> None:
        if self._is_in_place:
            for shard in dict.fromkeys(self._pieces[number][0] for number in numbers):
                self.shards.all[shard].check_map()

    def _give_up_bundles(self) -> None:
        apart = copy.copy(self)  # Not in this object, whose pieces other threads may be fetching.
        apart.open_maps, apart._builds = OpenMaps(self.shards.cache), {}  # noqa: SLF001
        apart._cut_pieces(bundled=False)  # noqa: SLF001
        self._apart = apart

    # Loading a piece. Any thread may do it.

    def _fetch(self, number: int) -> int:
        try:
            return protect_prefetched(self._entry(number))
        except BadRecordError:
            return self._cached_size(number)

    def _cached_size(self, number: int) -> int:
        if self._is_in_place or not len(self.schema):
            return 0
        width, has_rest = self._layout.width, len(self._layout.rest) > 0
        return sum(max(b.rows * width, b.size * has_rest, 1) for _, b in self._blocks_of(number))

    def _load(self, number: int) -> tuple[Loaded, CacheEntry | None]:
        first_id = int(self._boundaries[number])
        try:
            if self._is_in_place:
                [(table, bad)] = self._decode(number)
                return Loaded(bad, [table], [first_id]), None
            entry = self._entry(number)
        except BadRecordError as error:
            # This outcome is not cached: some codecs report a lack of memory as damage.
            return Loaded({_EVERY_ROW: str(error)}), None
        ids = range(first_id, self._boundaries[number + 1])
        return self._layout.read(entry.data, ids), entry

    def _key(self, number: int) -> str:
        blocks = [(shard.file.key, *block) for shard, block in self._blocks_of(number)]
        return key_of("block", self._layout_key, blocks)

    def _entry(self, number: int) -> CacheEntry:
        (shard, _), *others = self._blocks_of(number)

        def build(write: Write) -> None:
            try:
                with decoding_semaphore(self.shards.threads):
                    self._build(number, write)
            except (ValueError, ReadError, pa.ArrowException) as error:
                if others:  # The block at fault raises this again, when it is a piece by itself.
                    raise BadRecordError(str(error)) from None
                raise

        return self.shards.cache.get(self._key(number), build, f"a block of {shard.file.location}")

    def _build(self, number: int, write: Write) -> None:
        with contextlib.closing(self._decode(number)) as parts:
            self._layout.write(self._segments(number, _in_larger_parts(parts)), write)

    def _decode(self, number: int) -> Generator[Decoded]:
        """Yield a piece's rows. The numbers of bad rows count from the start of their part."""
        blocks, format = self._blocks_of(number), self.shards.format
        if len(blocks) > 1 and sum(block.size for _, block in blocks) <= SEGMENT_BYTES:
            files = ((block, self.shards.open(shard)) for shard, block in blocks)
            together = format.decode_together(files, self.schema)
            if together and together.table.num_rows == sum(block.rows for _, block in blocks):
                yield together
                return
        for shard, block in blocks:
            file = self.shards.open(shard, mapped=self._is_in_place)
            decoded, rows = format.decode(block, file, self.schema), 0
            if isinstance(decoded, Decoded):
                if (rows := decoded.table.num_rows) == block.rows:
                    yield decoded
            else:
                with self._turn(number, block, decoded.buffer_bytes):
                    for table in decoded.tables:
                        rows += table.num_rows
                        yield Decoded(table)
                        del table
            if rows != block.rows:
                raise BadRecordError(f"its block has {rows:,} rows instead of {block.rows:,}")

    @contextlib.contextmanager
    def _turn(self, number: int, block: Block, buffer_bytes: int) -> Iterator[None]:
        """Wait until the process that opened the files, with its workers, has memory to spare."""
        if not buffer_bytes:
            yield
            return
        packed = block.rows * self._layout.width
        waiting = min(packed, abs(block.size - packed))  # See `BlockLayout.write`.
        at_once = max(_DECODING_BYTES // (buffer_bytes + waiting + 4 * SEGMENT_BYTES), 1)
        with self.shards.cache.turn((self._owner, number % at_once), "decoding a large block"):
            try:
                yield
            finally:
                pa.default_memory_pool().release_unused()  # The next turn may be another process's.

    def _segments(self, number: int, parts: Iterable[Decoded]) -> Iterator[Segment]:
        file = min((shard.file for shard, _ in self._blocks_of(number)), key=lambda f: f.size)
        where, limits, expanded = file.location, self.shards.options.limits, 0
        for table, bad in parts:
            size = expanded_size(table)
            expanded += size
            limits.check_expanded(f"A block of {where}", file.size, expanded)
            step = -(-table.num_rows // (1 if bad else max(size // SEGMENT_BYTES, 1)))
            for start in range(0, table.num_rows, step or 1):
                yield self._conformed(table.slice(start, step), bad, where)
            del table

    def _conformed(self, table: pa.Table, bad: Mapping[int, str], where: str) -> Segment:
        arrays = conform(table, self.schema, where)
        for array, field in zip(arrays, self.schema, strict=True):
            is_nested = field.type.num_fields and not bad
            if (not field.nullable and array.null_count > len(bad)) or (
                is_nested and common_field(field, observed_field(field, array)) != field
            ):
                raise ValueError(
                    f"The column {field.name!r} of {where} has missing values, though the file's "
                    "own statistics deny it. Write the file again."
                )
        return Segment(table.num_rows, arrays, bad)


def _in_larger_parts(parts: Iterable[Decoded]) -> Iterator[Decoded]:
    """Join small parts that have equal types and no bad rows, since each costs much Python."""
    tables: list[pa.Table] = []
    size = 0

    def take() -> Decoded:
        nonlocal tables, size
        taken, tables, size = tables, [], 0
        return Decoded(joined(taken))

    for table, bad in parts:
        if tables and (bad or not table.schema.equals(tables[0].schema)):
            yield take()
        if bad:
            yield Decoded(table, bad)
            continue
        tables.append(table)
        size += table.get_total_buffer_size()
        del table
        if 2 * size >= SEGMENT_BYTES:
            yield take()
    if tables:
        yield take()
