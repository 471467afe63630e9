"""What every source offers."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from samerun._order.seeds import Ids

_BLOCKS_IN_MEMORY = 256


def fingerprint_of(*parts: str | int | None) -> str:
    """Hash the parts into a fingerprint. States store these, so the recipe is frozen."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


class CachePlan(NamedTuple):
    """The pieces in which a source's rows go through the cache."""

    cuts: Ids
    """Each piece's first id, and then the source's length."""
    sizes: Ids
    """About how many bytes each piece takes there; 0 if it is read in place."""
    fetch: Callable[[int], int]
    """Puts a piece in the cache, and returns its size or else 0. Any thread may call it."""
    limit: int
    is_local: bool


class Source:
    """A fixed number of samples, and a fingerprint that tells them from others."""

    length: int
    fingerprint: str

    def cuts(self) -> Ids:
        """Return each block's first id, and then the length. `shuffle="blocks"` depends on them."""
        count = min(self.length, _BLOCKS_IN_MEMORY)
        return np.array([self.length * i // max(count, 1) for i in range(count + 1)], np.int64)

    def cache_plan(self) -> CachePlan | None:
        """Return None if reading needs no cache."""
        return None

    def column_forms(self) -> dict[str, Any] | None:
        """Return each column's dtype and row shape in a batch (None for a list), if known."""
        return None

    def column_types(self) -> dict[str, str] | None:
        """Describe each column's type, if known. Equal texts mean that batches look alike."""
        return None

    def version(self) -> object:
        """Return a value whose `repr` changes whenever the samples may have, in any process.

        For files it covers the reading options and each file's place, size and times or ETag. It is
        None for an object in memory, which can only be known by its contents.
        """
        return None

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        """Yield what this source was before rows were appended, if it then had `low` to `high`.

        They are all shorter than this one, and the shortest comes first.
        """
        return iter(())


class Outline(Source):
    """All that a saved state knows of a source. It has no rows to read."""

    def __init__(
        self,
        length: int,
        fingerprint: str,
        cuts: Callable[[], Ids] | None = None,
        column_types: dict[str, str] | None = None,
    ) -> None:
        self.length, self.fingerprint = length, fingerprint
        self._cuts, self._column_types = cuts, column_types

    def cuts(self) -> Ids:
        return super().cuts() if self._cuts is None else self._cuts()

    def column_types(self) -> dict[str, str] | None:
        return self._column_types


class BatchSource(Source, ABC):
    """A source that runs none of the user's code, so it draws nothing and reads whole batches."""

    rows_at_once = 0
    """Batches of up to this many rows together are read faster as one, and then cut apart."""
    decodes_images = False
    """If so, reading mostly runs outside the GIL, and can overlap the user's transforms."""

    @abstractmethod
    def batch(self, ids: Ids) -> Any:
        """Return these samples, collated, in memory that the caller owns."""

    def samples(self, ids: Ids) -> list[Any]:
        """Return these samples one by one, in memory that the caller owns."""
        return list(self.batch(ids))
