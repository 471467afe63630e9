"""Formats that decode a block at a time.

In the cache, a block's array columns are *packed* into rows, so that a shuffled batch costs one
gather for each block instead of one for each block and column. The other columns follow as an Arrow
batch, and then a JSON trailer with the reasons for any bad rows.
"""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._sources.files.columns import Dense, Gathered, as_indices, to_dense, view_numbers
from samerun._sources.files.conform import conform, expanded_size
from samerun._sources.files.format import (
    BadRecordError,
    Block,
    IndexedFormat,
    OpenShard,
    ReadRequest,
    Shard,
)
from samerun._sources.files.indexed_source import IndexedSource, group
from samerun._sources.files.schema import array_spec, common_field, observed_field, with_nulls
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._storage.cache.store import CacheEntry, Write, key_of, protect_prefetched
from samerun._storage.threads import decoding_semaphore
from samerun._storage.trailer import split_trailer, trailer

_LAYOUT_VERSION = 1
_PACKED_AT_A_TIME = 1 << 19  # bytes, which stay in the processor's cache while they are filled
_ALIGNMENT = 64
_GATHERED_BYTES, _GATHERED_ROWS = 1 << 20, 8192
_EVERY_ROW = -1


class Decoded(NamedTuple):
    table: pa.Table | pa.RecordBatch
    """Every row of the block. Columns are matched by name, and cast to the data set's types."""
    bad: Mapping[int, str] = {}
    """Why each bad row is bad, by its number in the block. In `table` it may hold anything."""


class TableFormat(IndexedFormat):
    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        return TableSource(Shards(cls, request))

    @abstractmethod
    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        """Decode at least those columns of `schema` that the file has.

        Several threads call this at once. Raising `BadRecordError` marks the whole block as bad.
        """

    def is_in_place(self, shards: list[Shard]) -> bool:
        """Return whether `decode` only points into a mapped file, so a cache would not help."""
        return False


class _Loaded(NamedTuple):
    """A block in memory. `packed` or `rest` is None without such columns, or in a bad block."""

    packed: Any
    rest: pa.RecordBatch
    bad: Mapping[int, str]


class TableSource(IndexedSource[TableFormat]):
    maps_whole_files = False

    def __init__(self, shards: Shards[TableFormat]) -> None:
        super().__init__(shards)
        self._blocks = [(shards.all[number], block) for number, block in self._pieces]
        self._is_in_place = shards.format.is_in_place(shards.all)
        specs = [None if self._is_in_place else array_spec(field) for field in self.schema]
        # Array column number i is the field "v<i>" of a packed row, and its null flag is "g<i>".
        parts = [(f"v{i}", *spec) for i, spec in enumerate(specs) if spec]
        parts.sort(key=lambda part: -part[1].itemsize)
        nulls = [(f"g{i}", bool) for i, f in enumerate(self.schema) if specs[i] and f.nullable]
        self._row = np.dtype([*parts, *nulls], align=True)
        self._packed = [(i, field) for i, field in enumerate(self.schema) if specs[i]]
        self._rest = pa.schema(f for f, spec in zip(self.schema, specs, strict=True) if not spec)
        self._rest_stored = pa.schema((field.name, with_nulls(field.type)) for field in self._rest)
        # Each block that a gather touches costs the same, however few of its rows are taken.
        width = max(self._row.itemsize, sum(b.size for _, b in self._blocks) // self.length, 1)
        self.rows_at_once = min(_GATHERED_ROWS, _GATHERED_BYTES // width)
        columns = self.schema.serialize().to_pybytes()
        self._layout_key = key_of("block", _LAYOUT_VERSION, shards.format.key_parts(), columns)

    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        numbers, bounds, rows, positions = group(self._boundaries, ids)
        blocks = self.mapped(numbers, self._load)
        self._check_files(numbers)
        wanted = [rows[start:stop] for start, stop in pairwise(bounds)]
        reasons = {}
        for i, block in enumerate(blocks):
            if block.bad:
                for row in wanted[i].tolist():
                    if reason := block.bad.get(row) or block.bad.get(_EVERY_ROW):
                        reasons[int(self._boundaries[numbers[i]]) + row] = reason
        if reasons:
            raise self.undecodable(reasons)
        columns: dict[str, Gathered] = {}
        if self._packed:
            columns |= self._gather_packed(blocks, wanted, bounds, positions)
        if len(self._rest):
            columns |= self._gather_rest(blocks, wanted, positions)
        return columns

    def views_of_first_column(
        self, ids: Ids, view: Callable[[pa.Array], tuple[Any, ...]]
    ) -> tuple[list[Any], list[int], Ids, Ids | None] | None:
        """Return `group`'s result, with each block's number replaced by `view(its first column)`.

        Views are cached for as long as their blocks. Returns None if `view` returns an empty tuple
        or a block has bad rows.
        """

        def load(key: tuple[object, int]) -> tuple[tuple[object, ...], CacheEntry | None]:
            (_, table, bad), entry = self._load(key[1])
            return () if table is None or bad else view(table.column(0)), entry

        numbers, bounds, rows, positions = group(self._boundaries, ids)
        self.start_batch()
        views = self.mapped([(view, number) for number in numbers], load)
        self._check_files(numbers)
        return (views, bounds, rows, positions) if all(views) else None

    def _check_files(self, numbers: list[int]) -> None:
        if self._is_in_place:
            for shard in dict.fromkeys(self._pieces[number][0] for number in numbers):
                self.shards.all[shard].check_map()

    def _gather_packed(
        self, blocks: list[_Loaded], wanted: list[Ids], bounds: list[int], positions: Ids | None
    ) -> dict[str, Dense]:
        packed = np.empty((bounds[-1], self._row.itemsize), np.uint8)
        for block, rows, start, stop in zip(blocks, wanted, bounds, bounds[1:], strict=False):
            block.packed.take(rows, 0, packed[start:stop], "clip")  # "raise" would buffer
        ordered = packed if positions is None else packed.take(positions, 0)
        table: NDArray[np.void] = np.ndarray(len(ordered), self._row, ordered)
        return {
            field.name: Dense(table[f"v{i}"].copy(), table[f"g{i}"] if field.nullable else None)
            for i, field in self._packed
        }

    def _gather_rest(
        self, blocks: list[_Loaded], wanted: list[Ids], positions: Ids | None
    ) -> dict[str, pa.Array]:
        parts = []
        for block, rows in zip(blocks, wanted, strict=True):
            if len(rows) > 8:
                parts.append(block.rest.take(as_indices(rows)))
            else:
                parts += [block.rest.slice(row, 1) for row in rows.tolist()]
        table = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
        if positions is not None:
            table = table.take(as_indices(positions))
        arrays = conform(table, self._rest, "a file") if self._is_in_place else table.columns
        return dict(zip(self._rest.names, arrays, strict=True))

    # Loading a block. Any thread may do it.

    def _fetch(self, number: int) -> int:
        try:
            return protect_prefetched(self._entry(number))
        except BadRecordError:
            return self._cached_size(number)

    def _cached_size(self, number: int) -> int:
        if self._is_in_place or not len(self.schema):
            return 0
        block = self._blocks[number][1]
        return max(block.rows * self._row.itemsize, block.size if len(self._rest) else 0, 1)

    def _load(self, number: int) -> tuple[_Loaded, CacheEntry | None]:
        try:
            if self._is_in_place:
                return _Loaded(None, *self._decode(number)), None
            entry, rows = self._entry(number), self._blocks[number][1].rows
        except BadRecordError as error:
            # This outcome is not cached: some codecs report a lack of memory as damage.
            return _Loaded(None, None, {_EVERY_ROW: str(error)}), None
        data, reasons = split_trailer(entry.data)
        bad = {int(row): reason for row, reason in json.loads(reasons.tobytes()).items()}
        size = rows * self._row.itemsize
        packed = np.frombuffer(data, np.uint8, size).reshape(rows, self._row.itemsize)
        rest = None
        if len(self._rest):
            message = pa.py_buffer(data[size + -size % _ALIGNMENT :])
            rest = pa.ipc.read_record_batch(message, self._rest_stored)
        return _Loaded(packed, rest, bad), entry

    def _entry(self, number: int) -> CacheEntry:
        shard, block = self._blocks[number]
        key = key_of("block", self._layout_key, shard.file.key, block)

        def build(write: Write) -> None:
            with decoding_semaphore(self.shards.is_local):
                self._build(number, write)

        return self.shards.cache.get(key, build, f"a block of {shard.file.location}")

    def _decode(self, number: int) -> Decoded:
        shard, block = self._blocks[number]
        file = self.shards.open(shard, mapped=self._is_in_place)
        decoded = self.shards.format.decode(block, file, self.schema)
        if (rows := decoded.table.num_rows) != block.rows:
            raise BadRecordError(f"its block has {rows:,} rows instead of {block.rows:,}")
        return decoded

    def _build(self, number: int, write: Write) -> None:
        shard, block = self._blocks[number]
        table, bad = self._decode(number)
        where, limits = shard.file.location, self.shards.options.limits
        limits.check_expanded(f"A block of {where}", shard.file.size, expanded_size(table))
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
        self._write_packed(arrays, block.rows, write)
        if len(self._rest):
            rest = [arrays[self.schema.get_field_index(name)] for name in self._rest.names]
            write(pa.RecordBatch.from_arrays(rest, schema=self._rest_stored).serialize())
        write(trailer(json.dumps(dict(bad)).encode()))

    def _write_packed(self, arrays: list[pa.Array], rows: int, write: Write) -> None:
        width = self._row.itemsize
        if not width:
            return
        at_a_time = max(_PACKED_AT_A_TIME // width, min(len(self._packed), 1024), 1)
        whole = [(i, field) for i, field in self._packed if not arrays[i].null_count]
        views = {i: view_numbers(arrays[i], field) for i, field in whole}
        buffer = np.zeros((min(at_a_time, rows), width), np.uint8)
        for start in range(0, rows, at_a_time):
            packed = buffer[: min(at_a_time, rows - start)]
            table: NDArray[np.void] = np.ndarray(len(packed), self._row, packed)
            for i, field in self._packed:
                if i in views:
                    table[f"v{i}"] = views[i][start : start + len(packed)]
                    continue
                table[f"v{i}"], nulls = to_dense(arrays[i].slice(start, len(packed)), field)
                if field.nullable:
                    table[f"g{i}"] = False if nulls is None else nulls
            write(packed)
        write(bytes(-(rows * width) % _ALIGNMENT))
