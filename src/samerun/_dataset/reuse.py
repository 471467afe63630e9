"""Copying what the user's function returns, if it fills the same buffer again for its next result.

Copying everything would double the cost of a cheap sample. So a function's first results are copied
as they come and checked at the end of their batch, and later batches as often as 0.2% of the time
allows. Only a function that is seen to reuse memory has all of its results copied.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from samerun._samples.values import differ, places, snapshot
from samerun._workers import notices

_FIRST_ROWS, _FIRST_BATCHES = 256, 2
_FEW = 4  # A batch with fewer results than this shows too little, and is checked with earlier ones.
_PAUSE_PER_SECOND_SPENT = 500


class Kept(NamedTuple):
    result: Any
    copy: Any


class Reuse:
    """What is known of one function. While `is_due`, pass its results to `keep` and `settle`."""

    def __init__(self) -> None:
        self.is_reused = False
        self._due_at = -math.inf
        self._rows = self._batches = self._results = 0
        self._recent: deque[tuple[Hashable, Any]] = deque(maxlen=_FEW)
        self._copying_s = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    @property
    def knows_little(self) -> bool:
        """Whether the results so far are too few to show reuse, so that they must be copied."""
        return self._results < _FEW

    def trust(self) -> None:
        self._due_at = math.inf

    def keep(self, result: Any) -> Kept:
        start = time.monotonic()
        kept = Kept(result, snapshot(result))
        self._copying_s += time.monotonic() - start
        return kept

    def settle(self, kept: list[Kept], keys: Sequence[Hashable], rows: int) -> list[Any]:
        """Return a batch's results. Those with equal `keys` are for the same sample."""
        if self.is_reused:
            return [each.copy for each in kept]
        start, is_late = time.monotonic(), self._due_at > -math.inf
        was_overwritten = any(differ(each.result, each.copy) for each in kept[:-1])
        if was_overwritten and is_late:
            notices.warn(
                "A __getitem__ or a transform has begun to return memory that it fills again for "
                "later samples. Its results are copied from now on, but earlier batches may have "
                "held one sample's values in place of another's. Return a copy of the buffer."
            )
        self.is_reused = self.shares_memory([each.result for each in kept], keys, rows, start)
        if was_overwritten or self.is_reused:
            self.is_reused, self._due_at = True, -math.inf
        return [each.copy if self.is_reused or self.knows_little else each.result for each in kept]

    def shares_memory(
        self, results: list[Any], keys: Sequence[Hashable], rows: int, since: float
    ) -> bool:
        """Tell whether many results lie in one place, even if their values are equal so far."""
        by_key = dict(zip(keys, results, strict=True))
        self._rows, self._batches = self._rows + rows, self._batches + 1
        self._results += len(by_key)
        if len(by_key) < _FEW:
            earlier = dict(self._recent)
            self._recent.extend(by_key.items())
            by_key = earlier | by_key
        counts = Counter(place for result in by_key.values() for place in set(places(result)))
        if self._rows >= _FIRST_ROWS and self._batches >= _FIRST_BATCHES and self._results > _FEW:
            spent_s = time.monotonic() - since + self._copying_s
            self._due_at = since + _PAUSE_PER_SECOND_SPENT * spent_s
            self._recent.clear()
        self._copying_s = 0.0
        return max(counts.values(), default=0) >= max(2, len(by_key) // _FEW)


class Reuses(defaultdict[Hashable, Reuse]):
    """A `Reuse` for each function of a data set. The keys are addresses, so a copy starts empty."""

    def __init__(self) -> None:
        super().__init__(Reuse)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reuses, ()
