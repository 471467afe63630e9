"""What `Loader.steps` yields."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids, seed_at
from samerun._samples.batches import BatchMaker, NotByRowError, join
from samerun._samples.types import Batch


class StepDetails(NamedTuple):
    """What samerun's own code needs to know of a step, beyond its public fields."""

    maker: BatchMaker = "default"  # decides how its batches are cut and joined
    raw_items: list[object] | None = None  # a stream's, of the global batch, before any transform
    skipped_micro_batches: frozenset[int] = frozenset()  # this rank's that are bad rows throughout
    empty_batch: Batch | None = None  # the batch of a rank that has no rows


class _OnFirstRead:
    """A `cached_property` that takes no lock, and that a dataclass does not take for a default."""

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            raise AttributeError(self._name)
        setattr(instance, self._name, value := self._compute(instance))
        return value


class _Rows:
    """Works out the fields that the loader has left unset, from the two private ones that it sets.

    To make them for every micro-batch costs as much as to read tokens, and many loops use none.
    """

    _of_step: tuple[int, Ids, NDArray[np.bool_]]  # its index in the epoch, its ids and its mask
    _part: tuple[bytes, slice]  # the `seed_pattern`, and which of the step's rows these are

    @_OnFirstRead
    def seed(self) -> int:
        return seed_at(self._part[0], self._of_step[0])

    @_OnFirstRead
    def ids(self) -> Ids:
        return self._of_step[1][self._part[1]]

    @_OnFirstRead
    def mask(self) -> NDArray[np.bool_]:
        return self._of_step[2][self._part[1]]

    def __getstate__(self: Any) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)} | vars(self)
        return {name: state[name] for name in state if name not in ("_of_step", "_part")}


@dataclass(eq=False, kw_only=True)
class MicroBatch(_Rows):
    """Consecutive rows of a global batch, which are the same on whichever rank they land."""

    __module__ = "samerun"

    index: int
    """Its number among all the micro-batches of the step."""
    seed: int
    """For `seed_all`, so that dropout does not depend on the rank."""
    batch: Any = field(repr=False)
    """Its rows, collated."""
    ids: Ids
    """Each row's sample id."""
    mask: NDArray[np.bool_] = field(repr=False)
    """False on padding."""
    sources: list[str] | None = field(default=None, repr=False)
    """For a `Mix`, the name of each row's source."""


@dataclass(eq=False, kw_only=True)
class Step(_Rows):
    """One rank's share of one step."""

    __module__ = "samerun"

    number: int
    """Counts from 0, across epochs."""
    epoch: int
    """Counts from 0. For a `Mix` it is always 0."""
    seed: int
    """The same on every rank."""
    size: int
    """The real rows of the global batch, on all ranks together."""
    ids: Ids
    """Each row's sample id. Padding has the id of the sample that it repeats."""
    slots: Ids = field(repr=False)
    """Each row's position in the global batch."""
    mask: NDArray[np.bool_] = field(repr=False)
    """False on the padding of `last_batch="pad"`."""
    sources: list[str] | None = field(default=None, repr=False)
    """For a `Mix`, the name of each row's source. `ids` are then those within the sources."""
    micro_batches: list[MicroBatch] = field(repr=False)
    """This rank's. Without a `micro_batch_size`, its whole share is one, numbered by the rank."""
    _details: StepDetails = field(default=StepDetails(), repr=False)

    @cached_property
    def batch(self) -> Any:
        """This rank's rows.

        With no rows, it has the usual columns with nothing in them. It is None if there is no
        telling what they are: under a custom `collate`, or a `map_batches` that regroups rows.
        """
        if not self.micro_batches:
            return self._details.empty_batch
        if len(self.micro_batches) == 1:
            return self.micro_batches[0].batch
        batches = [micro.batch for micro in self.micro_batches]
        rows = [len(micro.ids) for micro in self.micro_batches]
        return whole_batch(batches, rows, self._details.maker)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_details" not in state:  # An earlier release pickled the details one by one.
            names = "_maker", "_raw_items", "_void", "_empty"
            state["_details"] = StepDetails(*map(state.pop, names))
        vars(self).update(state)

    def __samerun__(self) -> StepDetails:
        return self._details


def details_of(step: Step) -> StepDetails:
    return step.__samerun__()


def whole_batch(micro_batches: list[Batch], rows: list[int], maker: BatchMaker) -> Batch:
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
