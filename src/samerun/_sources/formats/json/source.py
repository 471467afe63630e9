"""Reading JSON rows from decoded blocks in the cache, or else in place. This changes speed only.

Rows are read in place if they are few, or if the cache lacks one of their blocks. A block is
decoded only if all its rows are good, so every error comes from reading in place.

Reading pays for decoding. A process decodes nothing until it has read 3% of the rows in place,
then 32 rows for each that it reads, and each block at most once. So a short run writes nothing,
no batch waits long, and a full cache cannot thrash.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from samerun._order.seeds import Ids
from samerun._samples.types import Batch
from samerun._sources.files.columns import Gathered, to_column, to_values
from samerun._sources.files.indexed_source import PieceFinder
from samerun._sources.files.records import RecordFormat, RecordSource
from samerun._sources.files.schema import array_spec, is_number
from samerun._sources.files.shards import Shards
from samerun._sources.files.tables import TableSource
from samerun._sources.formats.json.blocks import nested, sample_type, stored_schema
from samerun._storage.cache.store import CacheEntry
from samerun._storage.threads import map_in_threads

_SHARE_READ_FIRST, _DECODED_PER_READ = 0.03, 32
_BLOCKS_A_THREAD = 4  # With fewer at a time, threads would often wait for the last one.
# The cache would not speed up many smaller files, or rows that lack most of the keys.
_LEAST_FILE_BYTES, _FEW_FILES, _MOST_EXPANSION = 64 << 10, 16, 8
# Each block that a read touches costs as much as parsing so many rows, or so many bytes.
_ROWS_A_BLOCK, _BYTES_A_BLOCK = 32, 16 << 10


class JsonSource(RecordSource):
    def __init__(self, shards: Shards[RecordFormat]) -> None:
        super().__init__(shards)
        # A block drops what a batch does: the order of an object's keys, and which floats of an
        # array were written as integers. A sample keeps both, so one with such columns is parsed.
        self._are_samples_stored = all(sample_type(field) is not None for field in self.schema)
        self._blocks, stored = None, stored_schema(self.schema)
        if stored is not None and _is_worth_decoding(shards, stored, self.length):
            self._blocks = _DecodedBlocks(shards, stored)
        if self._blocks and self._blocks.serves_any_order():
            self.rows_at_once = self._blocks.rows_at_once

    def batch(self, ids: Ids) -> Batch:
        if self._fill or self._partitions or not (self._blocks and self._blocks.is_faster(ids)):
            return super().batch(ids)
        self.start_batch()
        if (found := self._blocks.find(ids)) is None:
            parsed = self._parse_and_pay(ids, self._blocks)
            columns = {field.name: to_column(parsed[field.name], field) for field in self.schema}
        else:
            columns = nested(self.schema, map(to_column, found, self._blocks.schema))
        return {name: columns[name] for name in self._names}

    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        if not (self._are_samples_stored and self._blocks and self._blocks.is_faster(ids)):
            return super().gather_stored(ids)
        if (found := self._blocks.find(ids)) is None:
            return self._parse_and_pay(ids, self._blocks)
        return nested(self.schema, map(to_values, found, self._blocks.schema))

    def _parse_and_pay(self, ids: Ids, blocks: _DecodedBlocks) -> dict[str, Gathered]:
        parsed = super().gather_stored(ids)
        blocks.pay(ids)
        return parsed


def _is_worth_decoding(shards: Shards[RecordFormat], leaves: pa.Schema, rows: int) -> bool:
    """Return whether blocks would be faster, and all would take at most half of the cache."""
    size = sum(shard.size for shard in shards.all)
    unpacked = sum(shard.size for shard in shards.all if shard.is_converted)
    specs = [array_spec(leaf) for leaf in leaves]
    decoded = 8 * rows * sum(math.prod(spec[1]) if spec else 1 for spec in specs)
    if not all(spec or is_number(leaf.type) for spec, leaf in zip(specs, leaves, strict=True)):
        decoded += size
    return (
        (shards.is_local or unpacked == size)  # Otherwise decoding would download them again.
        and size >= _LEAST_FILE_BYTES * (len(shards.all) - _FEW_FILES)
        and 0 < decoded <= _MOST_EXPANSION * size
        and decoded + unpacked + 16 * rows <= shards.cache.limit // 2  # The index: 16 bytes a row.
    )


class _AbsentError(Exception):
    """A block was evicted or damaged."""


class _DecodedBlocks(TableSource):
    """The same files as a table of leaves, whose blocks only `pay` builds."""

    def __init__(self, records: Shards[RecordFormat], stored: pa.Schema) -> None:
        shards: Any = copy.copy(records)
        shards.schema = stored
        shards.options = dataclasses.replace(records.options, columns=(), fill={})
        super().__init__(shards)
        self._files = PieceFinder(self.first_ids)
        self._absent = set(range(len(self._boundaries) - 1))
        """The blocks that this process has not seen in the cache."""
        self._tried: set[int] = set()
        self._credit = -_DECODED_PER_READ * int(_SHARE_READ_FIRST * self.length)
        """How many rows may be decoded now."""
        row_bytes = sum(shard.size for shard in shards.all) / self.length
        self._rows_a_block = min(_ROWS_A_BLOCK, _BYTES_A_BLOCK / row_bytes)
        self._is_packed = all(map(array_spec, self.schema))  # Then blocks cost next to nothing.

    def is_faster(self, ids: Ids) -> bool:
        """Return whether there are enough rows to make up for the cost of each block."""
        most_blocks = len(ids) / self._rows_a_block - 1
        if most_blocks < 1:
            return False
        return self._is_packed or len(self._finder.find(ids)[0]) <= most_blocks

    def serves_any_order(self) -> bool:
        """Return whether `is_faster` holds for any `rows_at_once` rows."""
        blocks = 1 if self._is_packed else len(self._boundaries) - 1
        return self.rows_at_once >= self._rows_a_block * (blocks + 1)

    def find(self, ids: Ids) -> list[Gathered] | None:
        """Return each leaf's values, or None if these rows must be read in place."""
        # While most blocks are absent, the first row settles it.
        if self._absent and any(True for some in (ids[:1], ids) for _ in self._absent_of(some)):
            return None
        self.start_batch()
        for number in self._files.find(ids)[0]:
            self.shards.all[number].check_map()
        try:
            columns = self.gather_stored(ids)
        except _AbsentError:
            return None
        return [columns[name] for name in self.schema.names]

    def pay(self, ids: Ids) -> None:
        """Note that these rows were read in place, and decode their blocks that are due."""
        self._credit += _DECODED_PER_READ * len(ids)
        if self._credit <= 0:
            return
        due: list[int] = []
        least = _BLOCKS_A_THREAD * self.shards.threads
        for number in self._absent_of(ids):
            if number in self._tried or (self._credit <= 0 and len(due) >= least):
                break
            due.append(number)
            self._credit -= int(self._boundaries[number + 1] - self._boundaries[number])
        self._credit = min(self._credit, 0)
        self._tried.update(due)
        try:
            map_in_threads(self._add, due, self.shards.threads)
        except (OSError, ValueError, pa.ArrowException):  # The rows can still be read in place.
            self._tried.update(self._absent)

    def _absent_of(self, ids: Ids) -> Iterator[int]:
        """Yield these rows' blocks that the cache lacks. Other processes add blocks too."""
        numbers = (self._boundaries.searchsorted(ids, "right") - 1).tolist()
        for number in filter(self._absent.__contains__, dict.fromkeys(numbers)):
            if os.path.exists(self.shards.cache.path_of(self._key(number))):
                self._absent.discard(number)
            else:
                yield number

    def _add(self, number: int) -> None:
        what = f"a block of {self.origins(self._boundaries[number])[0].file}"
        self.shards.cache.add(self._key(number), lambda write: self._build(number, write), what)

    def _entry(self, number: int) -> CacheEntry:
        if (entry := self.shards.cache.find(self._key(number))) is None:
            self._absent.add(number)
            raise _AbsentError
        return entry
