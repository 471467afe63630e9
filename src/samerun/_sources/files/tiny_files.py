"""Records of many tiny files, read from copies of their bundles in the cache.

A file that is read in place costs a map, and a `stat` in each batch that touches it. For a shuffled
row of a tiny file, that is several times the cost of parsing it.
"""

from __future__ import annotations

from itertools import groupby, pairwise
from typing import Any

import numpy as np

from samerun._order.seeds import Ids
from samerun._sources.files.format import Shard
from samerun._sources.files.indexed_source import IndexedSource, group
from samerun._sources.files.shards import LARGEST_BUNDLED, ROOM_FOR_BUNDLES, Shards
from samerun._storage.cache.store import CacheEntry, Write, key_of

_VERSION = 1
_TINY_BYTES = 64 << 10  # on average


def are_tiny(shards: Shards[Any]) -> bool:
    size = sum(shard.size for shard in shards.all)
    return (
        any(shard.bundle for shard in shards.all)
        and all(shard.is_mapped and shard.size <= LARGEST_BUNDLED for shard in shards.all)
        and size <= min(_TINY_BYTES * len(shards.all), shards.cache.limit // ROOM_FOR_BUNDLES)
    )


class TinyFiles:
    """An entry holds each record's start and stop in that entry, and then the files end to end."""

    def __init__(self, shards: list[Shard]) -> None:
        self._bundles = [list(same) for _, same in groupby(shards, lambda s: s.bundle or id(s))]
        rows = [sum(shard.rows for shard in bundle) for bundle in self._bundles]
        self._boundaries = np.cumsum([0, *rows], dtype=np.int64)

    def records(self, source: IndexedSource[Any], ids: Ids) -> list[memoryview]:
        """Raise OSError if the cache cannot be used, or a file changed before it was copied."""
        numbers, bounds, rows, positions = group(self._boundaries, ids)
        keys = [("tiny", number) for number in numbers]
        copies = source.mapped(keys, lambda key: self._load(source.shards, key[1]))
        firsts, records = (2 * rows).tolist(), []
        for (data, spans), (start, stop) in zip(copies, pairwise(bounds), strict=True):
            records += [data[spans[i] : spans[i + 1]] for i in firsts[start:stop]]
        return records if positions is None else [records[i] for i in positions.tolist()]

    def _load(self, shards: Shards[Any], number: int) -> tuple[tuple[Any, Any], CacheEntry]:
        bundle = self._bundles[number]
        spans_bytes = 16 * int(self._boundaries[number + 1] - self._boundaries[number])

        def build(write: Write) -> None:
            offset = spans_bytes
            for shard in bundle:
                spans = np.frombuffer(shards.index(shard).data, "<i8", 2 * shard.rows)
                write(np.minimum(spans, shard.size) + offset)
                offset += shard.size
            for shard in bundle:
                write(shard.file.read(0, shard.size))

        files = [shard.file.key for shard in bundle]
        key = key_of("block", "tiny", _VERSION, shards.format.key_parts(), files)
        entry = shards.cache.add(key, build, f"a copy of {bundle[0].file.location}")
        return (entry.data, entry.data[:spans_bytes].cast("q")), entry
