"""Running the loss function and its backward pass on one rank's micro-batches of a step."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from samerun._errors import show
from samerun._loader.step import MicroBatch
from samerun._samples.global_rng import seed_all
from samerun.torch._gradients.batchnorm import BatchNormEffect, BatchNormReplay
from samerun.torch._gradients.idle_ranks import fresh_copy
from samerun.torch._gradients.loss_checks import LossChecks, LossFunction
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import to_device
from samerun.torch._tensors.shards import full_tensor

Count = float | torch.Tensor
"""The number of terms in a summed loss. The bits of `1.0 / count` depend on its type."""

_RETURN = "Return (the summed loss, the number of terms in it), or a mean over the rows."


class MicroBatchResult(NamedTuple):
    number: int
    """Its index in the step."""
    loss: float
    terms: float
    """The value of its count."""
    count_tensor: tuple[torch.dtype, bool] | None
    """If the count was a tensor: its dtype, and whether it was on an accelerator."""
    data_digest: str


class RankReport(NamedTuple):
    """What each rank tells all others at the end of a step."""

    present: list[int]
    """Each reducer's `present`."""
    results: list[MicroBatchResult]
    effects: list[BatchNormEffect]
    """One for each result, or none for a model without BatchNorm."""
    repeats_random_numbers: bool
    divides_a_mean: bool


class MicroBatchRunner:
    """Runs micro-batches, and keeps their results or the first failure."""

    def __init__(
        self,
        loss_fn: LossFunction,
        checks: LossChecks,
        batch_norms: BatchNormReplay,
        device: torch.device,
        spare: MicroBatch | None,
        *,
        defers_failure: bool,
    ) -> None:
        """With `defers_failure`, `run` never raises, so that the rank finishes its rounds."""
        self._loss_fn, self._checks, self._batch_norms = loss_fn, checks, batch_norms
        self._device, self.spare, self._defers_failure = device, spare, defers_failure
        # These stay on the device until the report, since reading one would make a GPU wait.
        self._outputs: list[tuple[int, torch.Tensor, Count, str]] = []
        self.failure: Exception | None = None

    def run(self, index: int | None, micro: MicroBatch | None) -> None:
        """`index` is None if this rank is idle. `micro` is also None if its rows were skipped."""
        if self.failure is not None:
            return
        try:
            if micro is None and self.spare is not None:
                self._forward_and_backward(fresh_copy(self.spare))
                self._batch_norms.undo()
            if index is not None:
                if micro is None:
                    self._outputs.append((index, torch.zeros(()), 0, ""))
                else:
                    self._outputs.append((index, *self._forward_and_backward(micro)))
                self._batch_norms.end_micro_batch()
        except Exception as error:
            self._batch_norms.undo()
            if not self._defers_failure:
                raise
            self.failure = error

    def _forward_and_backward(self, micro: MicroBatch) -> tuple[torch.Tensor, Count, str]:
        digest = digests.of_value(micro.batch)  # First, since the loss function may edit the batch.
        batch = to_device(micro.batch, self._device)
        seed_all(micro.seed)
        returned = self._checks.call_loss(self._loss_fn, batch, micro.index)
        total, count = _total_and_count(returned, len(micro.ids))
        self._checks.inspect_first_loss(total)
        if total.requires_grad or count != 0 or self.spare is not None:
            self._checks.call_backward(total)
        return full_tensor(total.detach()), full_tensor(count), digest

    def report(self, present: list[int]) -> RankReport:
        results = [_result(*output) for output in self._outputs]
        faults = self._checks.repeats_random_numbers, self._checks.divides_a_mean
        return RankReport(present, results, self._batch_norms.effects(), *faults)


def _total_and_count(returned: object, rows: int) -> tuple[torch.Tensor, Count]:
    count: Any
    if isinstance(returned, torch.Tensor):
        total, count = returned * rows, rows
    elif isinstance(returned, tuple | list) and len(returned) == 2:
        total, count = returned
    else:
        raise TypeError(f"The loss function returned {show(returned)}. {_RETURN}")
    if not isinstance(total, torch.Tensor) or total.numel() != 1:
        found = f"has shape {tuple(total.shape)}" if torch.is_tensor(total) else f"is {show(total)}"
        raise TypeError(f"The loss must be a tensor of one element, but it {found}. {_RETURN}")
    is_one = count.numel() == 1 if torch.is_tensor(count) else isinstance(count, numbers.Real)
    if not is_one:
        raise TypeError(f"The loss function's count is {show(count)}, not one number. {_RETURN}")
    return total, count


def _result(index: int, total: torch.Tensor, count: Count, digest: str) -> MicroBatchResult:
    loss, count_tensor = float(total), None
    if isinstance(count, torch.Tensor):
        count_tensor = count.dtype, not count.is_cpu
        count = count.item()
    if not 0 <= count < math.inf:
        raise ValueError(f"The loss function's count is {count}. It must be finite, and 0 or more.")
    return MicroBatchResult(index, loss, count, count_tensor, digest)


def effects_in_order(reports: Iterable[RankReport]) -> list[BatchNormEffect]:
    effects = {
        result.number: effect
        for report in reports
        for result, effect in zip(report.results, report.effects, strict=False)
    }
    return [effects[number] for number in sorted(effects)]


def total_count(results: Iterable[MicroBatchResult], device: torch.device) -> Count:
    """Add up the counts as the plain loop does, each in the type that the loss function gave."""
    total: Count = 0
    for result in results:
        count: Count = result.terms
        if result.count_tensor is not None:
            dtype, was_on_device = result.count_tensor
            count = torch.tensor(count, dtype=dtype, device=device if was_on_device else "cpu")
        total = total + count
    if total != 0:
        return total
    warnings.warn(
        "The loss function's counts add up to 0 in a step, so it has no mean. The loss and the "
        "gradients of such a step are left as sums, as if the count were 1.",
        stacklevel=1,
    )
    return 1
