"""One step's forward and backward passes, shared out among the ranks.

Besides the gradients, a step costs two small messages from each rank: that it is here, and then its
losses, counts, digests and BatchNorm effects. A rank whose loss function fails still takes part in
the step's collectives, so that all of them raise and none is left waiting.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samerun._errors import show
from samerun._loader.step import MicroBatch, Step
from samerun._samples.batches import map_leaves
from samerun._samples.generators import seed_all
from samerun.torch import _digests
from samerun.torch._buffers import Buffers, Effect
from samerun.torch._ordered_sum import OrderedSum
from samerun.torch._ranks import Ranks
from samerun.torch._state import TrainingState, is_plain_tensor

LossFunction = Callable[[Any], Any]

_RETURN = "Return (the summed loss, the number of terms in it), or a mean over the rows."


class Outcome(NamedTuple):
    loss: float
    data: list[str]
    """Each micro-batch's digest."""
    gradients: list[torch.Tensor | None]


class _Count(NamedTuple):
    """A count as the loss function gave it. The bits of `1.0 / count` depend on its type."""

    value: Any
    tensor: tuple[torch.dtype, bool] | None  # its type, and whether it was on an accelerator


class _Report(NamedTuple):
    present: int
    micro_batches: list[tuple[float, _Count, str]]
    effects: list[Effect]


class Backward:
    """Computes what the one-process loop in `Run.backward`'s docstring does."""

    def __init__(self, state: TrainingState, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        self._sum: OrderedSum | None = None

    def __call__(self, step: Step, micro_batch_count: int, loss_fn: LossFunction) -> Outcome:
        parameters = self._state.parameters()
        device = next(iter(parameters.values())).device
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        if self._sum is None or not self._sum.fits(trainable):
            self._sum = None  # Frees the old buckets before the new ones are made.
            self._sum = OrderedSum(trainable, self._ranks)
        # Gloo aborts the process if buckets meet anything but their like, so make sure first.
        if len(set(self._ranks.gather(_call(step), self._sum.layout))) > 1:
            raise ValueError(
                f"The ranks train different parameters in step {step.number}. Freeze, add and cast "
                "parameters in the same way on every rank."
            )
        buffers = Buffers(self._state.modules(), parameters)
        try:
            reports = self._rounds(self._sum, buffers, step, micro_batch_count, loss_fn, device)
        finally:
            seed_all(step.seed)
        buffers.replay(_interleave([report.effects for report in reports]))
        totals, counts, data = zip(*_interleave([r.micro_batches for r in reports]), strict=True)
        count = _total_count(counts, device)
        scale = 1.0 / count
        gradients = [parameter.grad for parameter in parameters.values()]
        present = [gradient for gradient in gradients if gradient is not None]
        if type(scale) is float and can_scale_together(present):
            torch._foreach_mul_(present, scale)
        else:
            for gradient in present:
                gradient.mul_(scale)
        total = 0.0
        for value in totals:  # Not sum(): its rounding differs between Python versions.
            total += value
        return Outcome(total / float(count), list(data), gradients)

    def _rounds(
        self,
        ordered_sum: OrderedSum,
        buffers: Buffers,
        step: Step,
        micro_batch_count: int,
        loss_fn: LossFunction,
        device: torch.device,
    ) -> list[_Report]:
        """Leave the summed gradients on the parameters, or none at all if any rank fails."""
        ranks, results = self._ranks, []
        failure: Exception | None = None
        ordered_sum.start_step()
        mine = {micro.index: micro for micro in step.micro_batches}
        for first in range(0, micro_batch_count, ranks.size):
            with ordered_sum.round(senders=min(ranks.size, micro_batch_count - first)):
                if failure is None and (index := first + ranks.rank) < micro_batch_count:
                    try:
                        results.append(_compute(mine.get(index), loss_fn, device))
                    except Exception as error:
                        failure = error
                    buffers.end_micro_batch()

        def report() -> _Report:
            if failure is not None:
                raise failure
            buffers.check_nothing_else_changed()
            values = [(float(total), _count_of(count), data) for total, count, data in results]
            return _Report(ordered_sum.present, values, buffers.effects())

        try:
            # This travels beside the last round's gradients, so it adds no wait of its own.
            reports = ranks.each(_call(step), report)
        except Exception:
            ordered_sum.finish_step(present=0)
            raise
        present = 0
        for each in reports:
            present |= each.present
        ordered_sum.finish_step(present)
        return reports


def can_scale_together(gradients: list[torch.Tensor]) -> bool:
    """Say whether one fused multiplication saves kernel launches and has the bits of one each."""
    return bool(gradients) and all(g.is_cuda and g.dtype == torch.float32 for g in gradients)


def to_device(batch: Any, device: torch.device) -> Any:
    """Copy a batch's tensors to the device, through pinned memory so that nothing waits."""
    if device.type == "cpu":
        return batch

    def move(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value.to(device) if callable(getattr(value, "to", None)) else value
        if device.type != "cuda" or not value.is_cpu or not is_plain_tensor(value):
            return value.to(device)
        # Not pin_memory(), which cannot copy an expanded tensor.
        return torch.empty_like(value, pin_memory=True).copy_(value).to(device, non_blocking=True)

    return map_leaves(move, batch)


def _call(step: Step) -> str:
    return f"Run.backward of step {step.number}"


def _compute(
    micro: MicroBatch | None, loss_fn: LossFunction, device: torch.device
) -> tuple[torch.Tensor, Any, str]:
    if micro is None:  # All its rows were skipped.
        return torch.zeros(()), 0, ""
    data = _digests.of_value(micro.batch)  # First, since the loss function may edit the batch.
    batch = to_device(micro.batch, device)
    seed_all(micro.seed)
    result = loss_fn(batch)
    if isinstance(result, torch.Tensor):
        total, count = result * len(micro.ids), len(micro.ids)
    elif isinstance(result, tuple | list) and len(result) == 2:
        total, count = result
    else:
        raise TypeError(f"The loss function returned {show(result)}. {_RETURN}")
    if not isinstance(total, torch.Tensor) or total.numel() != 1:
        found = f"has shape {tuple(total.shape)}" if torch.is_tensor(total) else f"is {show(total)}"
        raise TypeError(f"The loss must be a tensor of one element, but it {found}. {_RETURN}")
    if not (count.numel() == 1 if torch.is_tensor(count) else isinstance(count, numbers.Real)):
        raise TypeError(f"The loss function's count is {show(count)}, not one number. {_RETURN}")
    if total.requires_grad or count != 0:
        total.backward()  # type: ignore[no-untyped-call]
    return total.detach(), count, data


def _count_of(count: Any) -> _Count:
    value = count.item() if isinstance(count, torch.Tensor) else count
    if not 0 <= value < math.inf:
        raise ValueError(f"The loss function's count is {value}. It must be finite, and 0 or more.")
    return _Count(value, (count.dtype, not count.is_cpu) if torch.is_tensor(count) else None)


def _total_count(counts: tuple[_Count, ...], device: torch.device) -> Any:
    total: Any = 0
    for value, tensor in counts:
        if tensor is not None:
            value = torch.tensor(value, dtype=tensor[0], device=device if tensor[1] else "cpu")
        total = total + value
    if total != 0:
        return total
    warnings.warn(
        "The loss function's counts add up to 0 in a step, so it has no mean. The loss and the "
        "gradients of such a step are left as sums, as if the count were 1.",
        stacklevel=1,
    )
    return 1


def _interleave(by_rank: list[list[Any]]) -> list[Any]:
    """Put the ranks' lists into micro-batch order."""
    return [each[i] for i in range(len(by_rank[0])) for each in by_rank if i < len(each)]
