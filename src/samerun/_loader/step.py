"""What `Loader.steps` yields."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.batches import Maker, NotByRowError, join


@dataclass(eq=False, kw_only=True)
class MicroBatch:
    """Consecutive rows of a global batch, which are the same on whichever rank they land."""

    __module__ = "samerun"

    index: int
    """Its number among all the micro-batches of the step."""
    seed: int
    """For `seed_all`, so that dropout does not depend on the rank."""
    batch: Any = field(repr=False)
    ids: Ids
    mask: NDArray[np.bool_] = field(repr=False)
    sources: list[str] | None = field(default=None, repr=False)


@dataclass(eq=False, kw_only=True)
class Step:
    """One rank's share of one step."""

    __module__ = "samerun"

    number: int
    """Counts from 0, across epochs."""
    epoch: int
    seed: int
    """The same on every rank."""
    size: int
    """The real rows of the global batch, on all ranks together."""
    ids: Ids
    """Each row's sample id. Filler has the id of the sample that it repeats."""
    slots: Ids = field(repr=False)
    """Each row's place in the global batch."""
    mask: NDArray[np.bool_] = field(repr=False)
    """False on the filler of `last_batch="pad"`."""
    sources: list[str] | None = field(default=None, repr=False)
    """For a `Mix`, the name of each row's source. `ids` are then those within the sources."""
    micro_batches: list[MicroBatch] = field(repr=False)
    """This rank's. Without a `micro_batch_size`, its whole share is one, numbered by the rank."""
    _raw_items: list[Any] | None = field(default=None, repr=False)  # a stream's, for all ranks
    _empty: Any = field(default=None, repr=False)
    _void: frozenset[int] = field(default=frozenset(), repr=False)  # micro-batches skipped whole
    _maker: Maker = field(default="default", repr=False)

    @cached_property
    def batch(self) -> Any:
        """This rank's rows.

        With no rows, it has the usual columns with nothing in them. It is None if there is no
        telling what they are: under a custom `collate`, or a `map_batches` that regroups rows.
        """
        if not self.micro_batches:
            return self._empty
        batches = [micro.batch for micro in self.micro_batches]
        return whole_batch(batches, [len(micro.ids) for micro in self.micro_batches], self._maker)


def whole_batch(micro_batches: list[Any], rows: list[int], maker: Maker) -> Any:
    """Join a rank's micro-batches."""
    if len(micro_batches) == 1:
        return micro_batches[0]
    try:
        return join(micro_batches, rows, maker)
    except NotByRowError as error:
        raise ValueError(
            f"This rank's {len(rows)} micro-batches cannot be joined into one batch: {error}. "
            "Take them one by one from step.micro_batches in loader.steps(), or leave "
            "micro_batch_size unset."
        ) from None
