"""The memory maps that one process keeps open for a data set.

Their number and their private memory are bounded. A map also keeps an evicted entry's disk space in
use. So before anything new is mapped, the cache is told when the open entries were last used, and
those that it has evicted are closed.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from samerun._storage.cache.store import MOST_IN_MEMORY, Cache, CacheEntry, note_use

# Half of what Linux allows a process by default.
_MOST_MAPS = 32_000
_POLL_EVERY_NS = 500_000_000
_instances: weakref.WeakSet[OpenMaps] = weakref.WeakSet()


@dataclass(slots=True, eq=False)
class _OpenMap:
    value: object
    used_ns: int
    path: str | None  # of the cache entry
    memory_bytes: int  # of an entry that the cache could not take


class OpenMaps:
    """Values that live in maps, such as arrays, by key. A copy in another process starts empty."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._maps: dict[Hashable, _OpenMap] = {}
        self._recently_used: set[_OpenMap] = set()
        self._now_ns = self._polled_ns = self._memory_bytes = self._evictions = 0
        self._has_made_room = False
        _instances.add(self)

    def __reduce__(self) -> tuple[type, tuple[Cache]]:
        return OpenMaps, (self._cache,)

    def count(self) -> int:
        return len(self._maps)

    def start_batch(self) -> None:
        self._now_ns, self._has_made_room = time.time_ns(), False
        # Over NFS, what another host evicts is gone from our maps too, and reading it is fatal.
        if abs(self._now_ns - self._polled_ns) > _POLL_EVERY_NS:
            self._polled_ns = self._now_ns
            if self._maps and self._cache.has_another_host_evicted():
                self._drop_evicted()

    def get(self, key: Hashable) -> Any:
        if (found := self._maps.get(key)) is None:
            return None
        found.used_ns = self._now_ns
        self._recently_used.add(found)
        return found.value

    def before_loading(self) -> None:
        """Close stale maps, once a batch. First `get` the batch's maps, so they count as used."""
        if self._has_made_room:
            return
        self._has_made_room = True
        used, self._recently_used = self._recently_used, set()
        # The indexes of a bundle's files share one entry.
        latest = dict(sorted((each.path, each.used_ns) for each in list(used) if each.path))
        for path, used_ns in latest.items():
            note_use(path, used_ns)
        self._drop_evicted()
        if sum(maps.count() for maps in list(_instances)) > _MOST_MAPS:
            largest = max(_instances, key=OpenMaps.count)
            largest.drop_oldest(largest.count() // 4)

    def put(self, key: Hashable, value: object, entry: CacheEntry | None = None) -> None:
        """Keep a value that lives in `entry`, or else in a map of the user's own file."""
        memory_bytes = len(entry.data) if entry and not entry.path else 0
        self._maps[key] = _OpenMap(value, self._now_ns, entry.path if entry else None, memory_bytes)
        self._memory_bytes += memory_bytes
        while self._memory_bytes > MOST_IN_MEMORY:
            self.drop_oldest(1, in_memory_only=True)

    def _drop_evicted(self) -> None:
        if (evictions := self._cache.evictions()) != self._evictions:
            self._evictions = evictions
            for key, each in list(self._maps.items()):
                if each.path and not os.path.exists(each.path):
                    self._maps.pop(key, None)
                    self._recently_used.discard(each)

    def drop_oldest(self, count: int, *, in_memory_only: bool = False) -> None:
        maps = self._maps.copy()  # Other threads may be adding to it.
        keys = [key for key, each in maps.items() if each.memory_bytes or not in_memory_only]
        for key in sorted(keys, key=lambda key: maps[key].used_ns)[:count]:
            self._maps.pop(key, None)
            self._recently_used.discard(maps[key])
        self._memory_bytes = sum(each.memory_bytes for each in list(self._maps.values()))
