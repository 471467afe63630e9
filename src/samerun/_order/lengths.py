"""`lengths=`: the number by which each sample is sorted within its global batch."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids, array_fingerprint


class Lengths:
    """Made from one array for a data set, or from one for each source of a `Mix`, in order."""

    def __init__(self, by_source: Sequence[NDArray[np.float64]]) -> None:
        self._counts = np.array([len(each) for each in by_source], np.int64)
        self._starts = np.cumsum(self._counts) - self._counts
        self._values = np.concatenate(by_source)
        self.fingerprint = array_fingerprint(self._values)

    def of(self, ids: Ids) -> NDArray[np.float64]:
        """Return the lengths of these samples. For a `Mix`, `ids` are codes."""
        positions, sources = np.divmod(ids, len(self._counts))
        return self._values[self._starts[sources] + positions % self._counts[sources]]
