"""Keeping BatchNorm's running statistics equal on any number of ranks.

They depend on the order of the micro-batches, and no rank sees all of those. So every micro-batch
starts from the step's statistics, and its effect on them is recorded. All ranks then replay the
effects in order, in float64. One rank does the same, so the result does not depend on the number of
ranks; it is within rounding of the plain loop's.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samerun._compat.torch.core import buffers_in, foreach_copy, is_batch_norm

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class BatchNormEffect(NamedTuple):
    """All running statistics and batch counters, end to end, after one micro-batch."""

    values: NDArray[np.floating]
    counters: NDArray[np.int64]


class BatchNormReplay:
    """Records and replays the updates of one step."""

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self._norms = {name: each for name, each in modules.items() if tracks_statistics(each)}
        norms: list[Any] = list(self._norms.values())
        self._momenta = [norm.momentum for norm in norms]
        self._values = [value for norm in norms for value in (norm.running_mean, norm.running_var)]
        self._counters = [norm.num_batches_tracked for norm in norms]
        self._saved = [tensor.clone() for tensor in (*self._values, *self._counters)]
        self._recorded: list[tuple[torch.Tensor, torch.Tensor]] = []

    def end_micro_batch(self) -> None:
        """Record the micro-batch's effect on the statistics, and undo it."""
        if self._values:
            self._recorded.append(self._flat())
        self.undo()

    def undo(self) -> None:
        """Put the statistics back to those at the start of the step."""
        if self._values:
            foreach_copy([*self._values, *self._counters], self._saved)

    def effects(self) -> list[BatchNormEffect]:
        """Return the recorded effects, or refuse a subclass whose updates cannot be replayed."""
        effects = [_on_host(*record) for record in self._recorded]
        if not effects:
            return effects
        start, norm_of = _on_host(*self._flat()), self._norm_of_each_value()
        uncounted: set[int] = set()  # The modules whose values moved while their counter did not.
        for values, counters in effects:
            moved = (values != start.values) & ~np.isnan(start.values)
            uncounted.update(norm_of[moved & (counters == start.counters)[norm_of]].tolist())
        for index, (name, norm) in enumerate(self._norms.items()):
            watched = *self._values[2 * index : 2 * index + 2], self._counters[index]
            current = map(buffers_in(norm).get, STATISTICS)
            is_replaced = any(map(operator.is_not, watched, current))
            if is_replaced or index in uncounted:
                raise ValueError(
                    f"The module {name!r} ({type(norm).__name__}) does not update its statistics "
                    "as BatchNorm does, so they cannot be kept equal across ranks. Update them in "
                    "place and add 1 to num_batches_tracked each time, or use torch's BatchNorm."
                )
        return effects

    def replay(self, effects: Sequence[BatchNormEffect]) -> None:
        """Apply the effects of all the step's micro-batches, in their order."""
        if not effects:
            return
        norm_of = self._norm_of_each_value()
        cumulative = np.array([momentum is None for momentum in self._momenta])[norm_of]
        decay = 1 - np.array([momentum or 0 for momentum in self._momenta], np.float64)
        start, first_counters = _on_host(*self._flat())
        start = start.astype(np.float64)
        values, counters = start, first_counters
        for after, counters_after in effects:
            # After its calls, a micro-batch has left `weight * start + batch_terms`. Put the values
            # replayed so far in place of `start`. Without a momentum, it is a cumulative mean.
            calls = counters_after - first_counters
            weight = np.array([d**k for d, k in zip(decay.tolist(), calls.tolist(), strict=True)])
            seen, total = counters[norm_of], np.maximum(counters + calls, 1)[norm_of]
            with np.errstate(all="ignore"):  # A run that diverges has infinite statistics.
                moving = weight[norm_of] * (values - start) + after
                batch_terms = after * counters_after[norm_of] - start * first_counters[norm_of]
                updated = np.where(cumulative, (values * seen + batch_terms) / total, moving)
            values, counters = np.where(calls[norm_of] > 0, updated, values), counters + calls
        device, sizes = self._values[0].device, [value.numel() for value in self._values]
        foreach_copy(self._values, torch.split(torch.from_numpy(values).to(device), sizes))
        foreach_copy(self._counters, torch.from_numpy(counters).to(device).unbind())

    def _norm_of_each_value(self) -> NDArray[np.int64]:
        """Return, for each element of the statistics, the index of its module."""
        sizes = [value.numel() for value in self._values]
        return np.repeat(np.arange(len(sizes)) // 2, sizes)

    def _flat(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat(self._values), torch.stack(self._counters)


def tracks_statistics(module: torch.nn.Module) -> bool:
    return is_batch_norm(module) and all(
        buffers_in(module).get(key) is not None for key in STATISTICS
    )


def _on_host(values: torch.Tensor, counters: torch.Tensor) -> BatchNormEffect:
    # NumPy has no bfloat16, and float32 holds every narrower float exactly.
    exact = values if values.dtype == torch.float64 else values.float()
    return BatchNormEffect(exact.numpy(force=True), counters.numpy(force=True))
