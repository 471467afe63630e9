"""One step's forward and backward passes, shared out among the ranks.

Besides the gradients, a step costs two small messages from each rank: that it is here, and then its
losses, counts, digests and BatchNorm effects. A rank whose loss function fails still takes part in
the step's collectives, so that all of them raise and none is left waiting.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import numbers
import operator
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from samerun._compat import torch as compat
from samerun._errors import show
from samerun._loader.step import MicroBatch, Step
from samerun._samples.batches import map_leaves, own_copy
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients import compiling
from samerun.torch._gradients.buffers import Buffers, Effect
from samerun.torch._gradients.fsdp_sum import ShardedSum
from samerun.torch._gradients.idle_ranks import spare_batch, together
from samerun.torch._gradients.loss_checks import LossChecks
from samerun.torch._gradients.ordered_sum import OrderedSum
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests
from samerun.torch._tensors.serialize import is_plain_tensor
from samerun.torch._tensors.shards import local, whole

LossFunction = Callable[[Any], Any]
_Sum = OrderedSum | ShardedSum

_RETURN = "Return (the summed loss, the number of terms in it), or a mean over the rows."


class Outcome(NamedTuple):
    loss: float
    data: list[str]
    """Each micro-batch's digest."""
    gradients: list[torch.Tensor | None]
    counts: list[float]
    """Each micro-batch's count."""
    repeats_draws: bool
    divides_a_mean: bool


class _Count(NamedTuple):
    """A count as the loss function gave it. The bits of `1.0 / count` depend on its type."""

    value: Any
    tensor: tuple[torch.dtype, bool] | None  # its type, and whether it was on an accelerator


class _Report(NamedTuple):
    present: list[int]
    micro_batches: list[tuple[int, float, _Count, str]]
    effects: list[Effect]
    repeats_draws: bool
    divides_a_mean: bool


class Backward:
    """Computes what the one-process loop in `Run.backward`'s docstring does."""

    def __init__(
        self, state: TrainingState, topology: Topology, per_round: int, checks: LossChecks
    ) -> None:
        self._state, self._topology, self._per_round = state, topology, per_round
        self._checks = checks
        self._layout: tuple[list[object], bytes] = [], b""
        self._interrupted: int | None = None  # a step whose work could not be undone
        self._groups = compat.fsdp_groups(state.modules().values())
        self._sum: OrderedSum | None = None
        self._held: list[torch.Tensor | None] = []

    def __call__(
        self,
        step: Step,
        micro_batch_count: int,
        loss_fn: LossFunction,
        on_done: Callable[[Step], None],
    ) -> Outcome:
        """Ctrl-C before `on_done` has returned either undoes the step or bars the next."""
        if self._interrupted is not None:
            raise RuntimeError(
                f"backward() was interrupted in step {self._interrupted}, at a point where its "
                "work cannot be undone. Build the model, the optimizer and the loader again and "
                "make a new Run, which continues from the newest checkpoint."
            )
        parameters = self._state.parameters()
        device = next(iter(parameters.values())).device
        sums = self._sums(step, {n: p for n, p in parameters.items() if p.requires_grad})
        buffers = Buffers(self._state.modules(), parameters)
        self._interrupted = step.number
        earlier = [(parameter, parameter.grad) for parameter in parameters.values()]
        self._hold_gradients(parameters)
        try:
            for parameter, _ in earlier:
                parameter.grad = None
            with self._checks.backward(step.number):
                reports = self._reports(sums, buffers, step, micro_batch_count, loss_fn, device)
        except BaseException as error:
            buffers.undo()
            for parameter, gradient in earlier:
                parameter.grad = gradient
            # Ctrl-C leaves collectives and FSDP's state half way. One plain rank has neither.
            is_alone = self._topology.ranks.size == 1 and not self._state.is_sharded
            if is_alone or isinstance(error, Exception):
                self._interrupted = None
            raise
        finally:
            seed_all(step.seed)
        pairs = (zip(each.micro_batches, each.effects, strict=False) for each in reports)
        buffers.replay([effect for _, effect in sorted(chain(*pairs), key=lambda p: p[0][0])])
        results = sorted(chain(*(each.micro_batches for each in reports)), key=lambda r: r[0])
        _, totals, counts, data = zip(*results, strict=True)
        count = _total_count(counts, device)
        _scale_and_add(earlier, 1.0 / count)
        self._hold_gradients(parameters)
        on_done(step)
        self._interrupted = None
        total = 0.0
        for value in totals:  # Not sum(): its rounding differs between Python versions.
            total += value
        return Outcome(
            loss=total / float(count),
            data=list(data),
            gradients=[parameter.grad for parameter in parameters.values()],
            counts=[each.value for each in counts],
            repeats_draws=any(each.repeats_draws for each in reports),
            divides_a_mean=any(each.divides_a_mean for each in reports),
        )

    def warn_of_faults(self, step: Step, outcome: Outcome) -> None:
        """Give every rank the same warnings, once the step has been recorded."""
        self._checks.note_step_seed()
        self._checks.check_counts(step.number, outcome.counts, divide_a_mean=outcome.divides_a_mean)
        if outcome.repeats_draws:
            self._checks.warn_of_repeated_draws(step.number)
        parts = [local(gradient) for gradient in outcome.gradients if gradient is not None]
        self._checks.check_gradient(step.number, _call(step), parts)

    def _hold_gradients(self, parameters: dict[str, torch.Tensor]) -> None:
        if self._state.is_sharded:
            self._held = compat.gradients_to_hold(parameters.values())

    def _sums(self, step: Step, trainable: dict[str, torch.Tensor]) -> list[_Sum]:
        dp, per_round = self._topology.dp, self._per_round
        # Gloo aborts the process if buckets meet anything but their like, so make sure first.
        layout: list[object] = [(n, p.shape, p.dtype) for n, p in trainable.items()]
        if layout != self._layout[0]:
            self._layout = layout, hashlib.sha256(repr(layout).encode()).digest()
        if len(set(self._topology.ranks.gather(_call(step), self._layout[1]))) > 1:
            raise ValueError(
                f"The ranks train different parameters in step {step.number}. Freeze, add and cast "
                "parameters in the same way on every rank."
            )
        gathered = {id(each.sharded) for group in self._groups for each in group.parameters}
        others = {name: p for name, p in trainable.items() if id(p) not in gathered}
        if self._sum is None or not self._sum.fits(others):
            self._sum = None  # Frees the old buckets before the new ones are made.
            send = None if self._state.is_sharded else self._checks.call_own_collective
            self._sum = OrderedSum(others, dp, per_round, send_eagerly=send)
        if not self._groups:
            return [self._sum]
        return [self._sum, ShardedSum(self._groups, trainable, dp, per_round)]

    def _reports(
        self,
        sums: list[_Sum],
        buffers: Buffers,
        step: Step,
        micro_batch_count: int,
        loss_fn: LossFunction,
        device: torch.device,
    ) -> list[_Report]:
        """Leave the summed gradients on the parameters, which have none."""
        spare = spare_batch(self._topology, _call(step), step) if self._groups else None
        can_go_on = not self._state.is_sharded
        passes = _Passes(loss_fn, self._checks, device, buffers, spare, can_go_on=can_go_on)

        def report() -> _Report:
            for each in sums:
                each.start_step()
            with compiling.one_kernel_for_each_shape():
                self._rounds(sums, passes, step, micro_batch_count)
                if passes.failure is not None:
                    raise passes.failure
            buffers.check_nothing_else_changed()
            values = [(i, float(total), _count_of(n), data) for i, total, n, data in passes.results]
            present = [each.present for each in sums]
            faults = self._checks.repeats_draws, self._checks.divides_a_mean
            return _Report(present, values, buffers.effects(), *faults)

        try:
            # This travels beside the last round's gradients, so it adds no wait of its own.
            reports = together(self._topology, self._state, _call(step), report)
        except Exception:
            if self._state.is_sharded:  # What is in flight may never arrive.
                self._sum = None
                self._state.parameters()  # Frees those that FSDP has gathered.
            else:
                sums[0].finish_step(present=0)
            raise
        for number, each in enumerate(sums):
            each.finish_step(functools.reduce(operator.or_, (r.present[number] for r in reports)))
        return reports

    def _rounds(self, sums: list[_Sum], passes: _Passes, step: Step, count: int) -> None:
        dp, width = self._topology.dp, self._per_round
        mine = {micro.index: micro for micro in step.micro_batches}
        for first in range(0, count, dp.size * width):
            own = range(first + dp.rank * width, min(first + (dp.rank + 1) * width, count))
            turns = len(own) if passes.spare is None else min(width, count - first)
            with contextlib.ExitStack() as stack:
                for each in sums:
                    stack.enter_context(each.round(min(dp.size, -((first - count) // width))))
                for turn in range(turns):
                    index = own[turn] if turn < len(own) else None
                    for each in sums:
                        each.start_pass(is_real=index in mine, is_last=turn == turns - 1)
                    passes.run(index, None if index is None else mine.get(index))


class _Passes:
    """Runs micro-batches, and keeps their results or the first failure."""

    def __init__(
        self,
        loss_fn: LossFunction,
        checks: LossChecks,
        device: torch.device,
        buffers: Buffers,
        spare: MicroBatch | None,
        *,
        can_go_on: bool,
    ) -> None:
        self._loss_fn, self._device, self._buffers = loss_fn, device, buffers
        self._checks, self.spare, self._can_go_on = checks, spare, can_go_on
        self.results: list[tuple[int, torch.Tensor, Any, str]] = []
        self.failure: Exception | None = None

    def run(self, index: int | None, micro: MicroBatch | None) -> None:
        """With no index this rank is idle. With no micro-batch, all its rows were skipped."""
        if self.failure is not None:
            return
        try:
            if micro is None and self.spare is not None:
                self._compute(replace(self.spare, batch=own_copy(self.spare.batch)))
                self._buffers.undo()
            if index is not None:
                total, count, data = self._compute(micro) if micro else (torch.zeros(()), 0, "")
                self.results.append((index, total, count, data))
                self._buffers.end_micro_batch()
        except Exception as error:
            self._buffers.undo()
            if not self._can_go_on:
                raise
            self.failure = error

    def _compute(self, micro: MicroBatch) -> tuple[torch.Tensor, Any, str]:
        data = digests.of_value(micro.batch)  # First, since the loss function may edit the batch.
        batch = to_device(micro.batch, self._device)
        seed_all(micro.seed)
        result = self._checks.call(self._loss_fn, batch, micro.index)
        total, count = _total_and_count(result, len(micro.ids))
        self._checks.inspect_first_loss(total)
        if total.requires_grad or count != 0 or self.spare is not None:
            self._checks.call_backward(total)
        return whole(total.detach()), whole(count), data


def _scale_and_add(earlier: list[tuple[torch.Tensor, torch.Tensor | None]], scale: Any) -> None:
    """Scale each parameter's new sum, and add it to the gradient that the parameter had before."""
    sums = [local(parameter.grad) for parameter, _ in earlier if parameter.grad is not None]
    if type(scale) is float and can_scale_together(sums):
        compat.multiply_each(sums, scale)
    else:
        for total in sums:
            total.mul_(scale)
    for parameter, gradient in earlier:
        if gradient is not None:
            if parameter.grad is not None:
                local(gradient).detach().add_(local(parameter.grad))
            parameter.grad = gradient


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


def _total_and_count(result: Any, rows: int) -> tuple[torch.Tensor, Any]:
    if isinstance(result, torch.Tensor):
        total, count = result * rows, rows
    elif isinstance(result, tuple | list) and len(result) == 2:
        total, count = result
    else:
        raise TypeError(f"The loss function returned {show(result)}. {_RETURN}")
    if not isinstance(total, torch.Tensor) or total.numel() != 1:
        found = f"has shape {tuple(total.shape)}" if torch.is_tensor(total) else f"is {show(total)}"
        raise TypeError(f"The loss must be a tensor of one element, but it {found}. {_RETURN}")
    if not (count.numel() == 1 if torch.is_tensor(count) else isinstance(count, numbers.Real)):
        raise TypeError(f"The loss function's count is {show(count)}, not one number. {_RETURN}")
    return total, count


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
