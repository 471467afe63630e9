"""One pass over a stream's raw items, matched against the chunks that were made of them before.

A factory's code does not show what it will yield, so stored work is trusted only as far as the
items' digests agree. Chunks are cut by count alone, and only one of them is held at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np

from samerun._dataset.cache_key.key import identity
from samerun._dataset.operations.caching.source import Stored
from samerun._dataset.operations.scan import Chunk
from samerun._storage.cache import inputs

_FEWEST_ROWS, _MOST_ROWS = 4, 256


class Items:
    """A chunk's raw items, under their numbers in the stream."""

    def __init__(self, start: int, items: list[Any]) -> None:
        self._start, self._items = start, items
        key = identity(items)
        self.digest, self._paths = str(key), key.paths

    @property
    def named(self) -> inputs.Inputs:
        return inputs.Inputs.naming(self._paths)

    def __len__(self) -> int:
        return self._start + len(self._items)

    def __getitem__(self, number: int) -> Any:
        return self._items[number - self._start]

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # type: ignore[no-any-return]

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


class Replay:
    def __init__(self, items: Callable[[], Iterator[Any]]) -> None:
        self._chunks = _chunks(items)
        self._passed: list[str] = []  # the digests of the chunks that some stored work has matched
        self._next: Chunk | None = None

    def follow(self, stored: list[Stored]) -> int:
        """Read on while the items are those of `stored`. Return how many of its chunks match."""
        for count, chunk in enumerate(stored):
            if count == len(self._passed):
                if (ahead := self._peek()) is None or ahead.given[0].digest != chunk.origin:
                    return count
                self._passed.append(chunk.origin)
                self._next = None
            elif self._passed[count] != chunk.origin:
                return count
        return len(stored)

    def is_all(self, stored: list[Stored]) -> bool:
        return self.follow(stored) == len(stored) == len(self._passed) and self._peek() is None

    def rest(self) -> Iterator[Chunk]:
        while (chunk := self._peek()) is not None:
            self._next = None
            yield chunk

    def _peek(self) -> Chunk | None:
        self._next = self._next or next(self._chunks, None)
        return self._next


def _chunks(items: Callable[[], Iterator[Any]]) -> Iterator[Chunk]:
    rest, start = items(), 0
    while some := list(islice(rest, min(max(start // 16, _FEWEST_ROWS), _MOST_ROWS))):
        yield Chunk(np.arange(start, start + len(some), dtype=np.int64), (Items(start, some),))
        start += len(some)
