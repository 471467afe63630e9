"""The one place that picks the reducers of a run, and the summation that they use."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from samerun._compat.torch.fsdp import FsdpGroup
from samerun.torch._gradients.buckets import BucketReducer
from samerun.torch._gradients.capture import HookedReducer
from samerun.torch._gradients.fsdp_sum import FsdpReducer
from samerun.torch._gradients.ordered_sum import ORDERED
from samerun.torch._gradients.reducer import Reducer, Summation
from samerun.torch._gradients.single_rank import SingleRankReducer
from samerun.torch._state.layout import Layout

SUMMATIONS: dict[str, Summation] = {
    "ordered": ORDERED,
}


class Reducers:
    """Gives each trainable parameter a reducer, and keeps the buckets from step to step."""

    def __init__(
        self,
        layout: Layout,
        summation: str,
        per_round: int,
        fsdp_groups: list[FsdpGroup],
        run_collective: Callable[..., None],
    ) -> None:
        """A collective that starts inside a pass goes through `run_collective(start, *args)`."""
        self._layout, self._dp, self._fsdp_groups = layout, layout.topology.dp, fsdp_groups
        self._summation, self._per_round = SUMMATIONS[summation], per_round
        self._send_early = None if layout.has_collective_passes else run_collective
        self._hooked: HookedReducer | None = None

    def for_step(self, trainable: Mapping[str, torch.Tensor]) -> list[Reducer]:
        under_fsdp = {id(each.sharded) for group in self._fsdp_groups for each in group.parameters}
        others = {name: p for name, p in trainable.items() if id(p) not in under_fsdp}
        if self._hooked is None or not self._hooked.fits(others):
            self._hooked = None  # Frees the old buckets before the new ones are made.
            if self._dp.size == 1:
                self._hooked = SingleRankReducer(others, self._summation, self._per_round)
            else:
                self._hooked = BucketReducer(others, self._summation, self._dp, self._send_early)
        if not self._fsdp_groups:
            return [self._hooked]
        fsdp = FsdpReducer(trainable, self._summation, self._dp, self._per_round, self._fsdp_groups)
        return [self._hooked, fsdp]

    def abandon_step(self) -> None:
        """Clean up after a step that has failed on all ranks."""
        if self._layout.has_collective_passes:
            self._hooked = None  # A rank has left in mid-round, so its slices may never arrive.
        elif self._hooked is not None:
            self._hooked.finish_step(present=0)
