"""What one process has mapped of a data set, within bounds.

A map keeps an evicted entry's disk space in use. So whenever something new is mapped, the cache is
told when the rest was last used, and whatever it has evicted is let go.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Hashable
from typing import Any

from samerun._storage.cache.store import MOST_IN_MEMORY, Cache, CacheEntry, note_use

# Half of what Linux allows a process by default.
_MOST_MAPS = 32_000
_LOOK_EVERY_NS = 500_000_000
_everyone: weakref.WeakSet[OpenMaps] = weakref.WeakSet()


class _Holding:
    __slots__ = ("memory", "path", "used_ns", "value")

    def __init__(self, value: Any, entry: CacheEntry | None, used_ns: int) -> None:
        self.value, self.used_ns = value, used_ns
        self.path = entry.path if entry else None
        self.memory = len(entry.data) if entry and not entry.path else 0


class OpenMaps:
    """Values made from maps, by key. A copy in another process starts empty."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._holdings: dict[Hashable, _Holding] = {}
        self._used: set[_Holding] = set()
        self._now_ns = self._looked_ns = self._memory = self._evictions = 0
        self._is_tidy = False
        _everyone.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenMaps, (self._cache,)

    def start_batch(self) -> None:
        self._now_ns, self._is_tidy = time.time_ns(), False
        # Over NFS, what another host evicts is gone from our maps too, and reading it is fatal.
        if abs(self._now_ns - self._looked_ns) > _LOOK_EVERY_NS:
            self._looked_ns = self._now_ns
            if self._holdings and self._cache.has_another_host_evicted():
                self.drop_evicted()

    def get(self, key: Hashable) -> Any:
        if (holding := self._holdings.get(key)) is None:
            return None
        holding.used_ns = self._now_ns
        self._used.add(holding)
        return holding.value

    def before_loading(self) -> None:
        """Make room for more. Call it after getting what the batch needs and already has."""
        if self._is_tidy:
            return
        self._is_tidy = True
        used, self._used = self._used, set()
        for holding in list(used):
            if holding.path:
                note_use(holding.path, holding.used_ns)
        self.drop_evicted()
        if sum(len(held._holdings) for held in list(_everyone)) > _MOST_MAPS:
            largest = max(_everyone, key=lambda held: len(held._holdings))
            largest._drop_oldest(list(largest._holdings), len(largest._holdings) // 4)

    def put(self, key: Hashable, value: Any, entry: CacheEntry | None = None) -> None:
        """Hold a value that lives in `entry`, or else in a map of the user's own file."""
        self._holdings[key] = holding = _Holding(value, entry, self._now_ns)
        self._memory += holding.memory
        while self._memory > MOST_IN_MEMORY:
            self._drop_oldest([k for k, h in list(self._holdings.items()) if h.memory], 1)

    def drop_evicted(self) -> None:
        if (evictions := self._cache.evictions()) != self._evictions:
            self._evictions = evictions
            for key, holding in list(self._holdings.items()):
                if holding.path and not os.path.exists(holding.path):
                    self._drop(key)

    def _drop_oldest(self, keys: list[Hashable], count: int) -> None:
        ages = [(h.used_ns, i) for i, key in enumerate(keys) if (h := self._holdings.get(key))]
        for _, i in sorted(ages)[:count]:
            self._drop(keys[i])
        self._memory = sum(holding.memory for holding in list(self._holdings.values()))

    def _drop(self, key: Hashable) -> None:
        if (holding := self._holdings.pop(key, None)) is not None:
            self._used.discard(holding)


Held = OpenMaps  # TRANSITION
