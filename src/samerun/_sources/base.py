"""What every source offers."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from typing import Any

from samerun._order.seeds import Ids


def fingerprint_of(*parts: str | int | None) -> str:
    """Hash the parts into a fingerprint. States store these, so the recipe is frozen."""
    return hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()


class Source:
    """A fixed number of samples, and a fingerprint that tells them from others."""

    length: int
    fingerprint: str


class BatchSource(Source, ABC):
    """A source that runs none of the user's code, so it draws nothing and reads whole batches."""

    @abstractmethod
    def batch(self, ids: Ids) -> Any:
        """Return these samples, collated, in memory that the caller owns."""

    def samples(self, ids: Ids) -> list[Any]:
        """Return these samples one by one, in memory that the caller owns."""
        return list(self.batch(ids))
