"""One pass over a stream's raw items, matched against the chunks that were made of them before.

A factory's code does not show what it will yield, so stored work is trusted only as far as the
items' digests agree. Chunk sizes depend on the count alone, and one chunk is held at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

import cloudpickle
import numpy as np

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.caching.source import StoredChunk
from samerun._dataset.operations.scan import Chunk
from samerun._samples.types import Sample

_FEWEST_ROWS, _MOST_ROWS = 4, 256


class ItemChunk:
    """A chunk's raw items, indexed by their positions in the stream. It can be a data set."""

    def __init__(self, start: int, items: list[Sample]) -> None:
        self._start, self._items = start, items
        key = cache_key(items)
        self.digest, self.paths = str(key), key.paths

    def __len__(self) -> int:
        return self._start + len(self._items)

    def __getitem__(self, number: int) -> Sample:
        return self._items[number - self._start]

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(vars(self)))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))


class StreamReplay:
    """Reads the stream once, however many stored results are compared with it."""

    def __init__(self, items: Callable[[], Iterator[Sample]]) -> None:
        self._chunks = _chunks(items)
        self._matched: list[str] = []  # the digests of the chunks that some stored work has matched
        self._next: Chunk | None = None

    def follow(self, stored: list[StoredChunk]) -> int:
        """Read on while the items are those of `stored`. Return how many of its chunks match."""
        for count, chunk in enumerate(stored):
            if count == len(self._matched):
                ahead = self._peek()
                if ahead is None or ahead.arguments[0].digest != chunk.items_digest:
                    return count
                self._matched.append(chunk.items_digest)
                self._next = None
            elif self._matched[count] != chunk.items_digest:
                return count
        return len(stored)

    def matches_whole(self, stored: list[StoredChunk]) -> bool:
        """Return whether `stored` was made from exactly the stream's items."""
        return self.follow(stored) == len(stored) == len(self._matched) and self._peek() is None

    def unmatched_chunks(self) -> Iterator[Chunk]:
        while (chunk := self._peek()) is not None:
            self._next = None
            yield chunk

    def _peek(self) -> Chunk | None:
        self._next = self._next or next(self._chunks, None)
        return self._next


def _chunks(items: Callable[[], Iterator[Sample]]) -> Iterator[Chunk]:
    rest, start = items(), 0
    while some := list(islice(rest, min(max(start // 16, _FEWEST_ROWS), _MOST_ROWS))):
        yield Chunk(np.arange(start, start + len(some), dtype=np.int64), (ItemChunk(start, some),))
        start += len(some)
