"""One step's forward and backward passes, divided among the ranks.

Besides the gradients, a step costs two small messages from each rank: first which parameters it
trains, and last its losses, counts, digests and BatchNorm effects. A rank whose loss function fails
still takes part in the step's collectives, so that all ranks raise and none is left waiting.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import numbers
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from samerun._compat.torch.core import foreach_mul
from samerun._compat.torch.distributed import gradients_to_keep_alive
from samerun._errors import show
from samerun._loader.step import MicroBatch, Step
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import compiling
from samerun.torch._gradients.buckets import BucketReducer, HookedReducer, SingleRankReducer
from samerun.torch._gradients.fsdp_sum import FsdpReducer
from samerun.torch._gradients.idle_ranks import fresh_copy, spare_micro_batch
from samerun.torch._gradients.loss_checks import LossChecks
from samerun.torch._gradients.loss_checks import LossFunction as LossFunction
from samerun.torch._gradients.ordered_sum import LeftFold
from samerun.torch._gradients.reducer import Reducer, Summation
from samerun.torch._gradients.side_effects import BatchNormEffect, BatchNormReplay, SideEffectWatch
from samerun.torch._state.layout import Layout
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import can_scale_together, to_device
from samerun.torch._tensors.shards import full_tensor, local
from samerun.torch._warnings import OnceWarner

SUMMATIONS = {
    "ordered": Summation(LeftFold, matches_autograd=True),
}

# The number of terms in a summed loss. The bits of `1.0 / count` depend on its type.
_Count = float | torch.Tensor
_EarlierGradients = list[tuple[torch.Tensor, torch.Tensor | None]]  # Each with its parameter.

_RETURN = "Return (the summed loss, the number of terms in it), or a mean over the rows."


class _MicroBatchResult(NamedTuple):
    number: int  # The micro-batch's index in the step.
    loss: float
    terms: float  # The count that the loss function returned.
    count_tensor: tuple[torch.dtype, bool] | None  # For a tensor count: (dtype, not on CPU).
    data_digest: str


class _RankReport(NamedTuple):
    """What each rank tells all others at the end of a step."""

    present: list[int]  # `Reducer.present` of each reducer.
    results: list[_MicroBatchResult]
    effects: dict[int, BatchNormEffect]
    faults: set[str]


class StepResult(NamedTuple):
    loss: float
    data: list[str]  # Each micro-batch's digest.
    counts: list[float]  # Each micro-batch's count.
    gradients: list[torch.Tensor | None]
    faults: set[str]  # `LossChecks.faults`, of all ranks.
    is_compiled: bool | None  # Whether this rank's first loss, if any, came from `torch.compile`.


class Backward:
    """Computes what the one-process loop in `Run.backward`'s docstring does."""

    def __init__(
        self,
        layout: Layout,
        per_round: int,
        warner: OnceWarner,
        writers: Communicator,
        summation: str = "ordered",
    ) -> None:
        self._layout, self._topology = layout, layout.topology
        self._per_round, self._summation = per_round, SUMMATIONS[summation]
        self._checks = LossChecks(layout, warner, writers)
        self._hooked: HookedReducer | None = None  # Kept between steps, to reuse its buckets.
        self._kept_gradients: list[torch.Tensor | None] = []
        self._trained: list[object] = []  # The names, shapes and dtypes of the last step.
        self._trained_digest = b""
        self._interrupted: int | None = None  # A step whose work could not be undone.

    def run(
        self,
        step: Step,
        micro_batch_count: int,
        loss_fn: LossFunction,
        on_done: Callable[[Step], None],
    ) -> StepResult:
        """Compute a step. If Ctrl-C interrupts, the step is undone or the next call raises."""
        if self._interrupted is not None:
            raise RuntimeError(
                f"backward() was interrupted in step {self._interrupted}, at a point where its "
                "work cannot be undone. Build the model, the optimizer and the loader again and "
                "make a new Run, which continues from the newest checkpoint."
            )
        layout, checks = self._layout, self._checks
        parameters, modules = layout.state.parameters(), layout.state.modules()
        device = next(iter(parameters.values())).device
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        self._require_same_parameters(step, trainable)
        reducers = self._reducers_for(trainable)
        batch_norms, watch = BatchNormReplay(modules), SideEffectWatch(modules, parameters)
        self._interrupted = step.number
        earlier = [(parameter, parameter.grad) for parameter in parameters.values()]
        self._keep_gradients_alive(parameters.values())
        try:
            for parameter, _ in earlier:
                parameter.grad = None
            with checks.watch_backward(step.number):
                spare = spare_micro_batch(layout, _call(step), step)
                runner = _MicroBatchRunner(layout, checks, batch_norms, loss_fn, device, spare)
                reports = self._sum_gradients(step, micro_batch_count, runner, reducers, watch)
        except BaseException as error:
            self._undo(error, batch_norms, earlier)
            raise
        finally:
            seed_all(step.seed)
        results = sorted(result for report in reports for result in report.results)
        batch_norms.replay({n: each for report in reports for n, each in report.effects.items()})
        count = _total_count(results, device)
        _scale_and_add(earlier, 1.0 / count)
        self._keep_gradients_alive(parameters.values())
        on_done(step)
        self._interrupted = None
        # Not sum(): its rounding differs between Python versions.
        total = functools.reduce(operator.add, (result.loss for result in results), 0.0)
        return StepResult(
            loss=total / float(count),
            data=[result.data_digest for result in results],
            counts=[result.terms for result in results],
            gradients=[parameter.grad for parameter in parameters.values()],
            faults={fault for report in reports for fault in report.faults},
            is_compiled=self._checks.is_compiled,
        )

    def warn_of_faults(self, step: Step, result: StepResult) -> None:
        """Give every rank the same warnings, once the step has been recorded."""
        self._checks.warn_after_step(step.number, result.counts, result.faults)
        self._checks.check_gradients(step.number, _call(step), result.gradients)

    def _keep_gradients_alive(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._layout.has_collective_passes:  # Only a sharded model has DTensor gradients.
            self._kept_gradients = gradients_to_keep_alive(parameters)

    def _require_same_parameters(self, step: Step, trainable: Mapping[str, torch.Tensor]) -> None:
        """Compare the ranks' parameters first: gloo aborts on collectives that do not match."""
        trained: list[object] = [(name, p.shape, p.dtype) for name, p in trainable.items()]
        if trained != self._trained:
            self._trained_digest = hashlib.sha256(repr(trained).encode()).digest()
            self._trained = trained
        if len(set(self._topology.comm.all_gather(_call(step), self._trained_digest))) > 1:
            raise ValueError(
                f"The ranks train different parameters in step {step.number}. Freeze, add and cast "
                "parameters in the same way on every rank."
            )

    def _reducers_for(self, trainable: Mapping[str, torch.Tensor]) -> list[Reducer]:
        """Return the reducer for parameters outside FSDP, then the reducer for FSDP, if any."""
        groups, dp, summation = self._layout.fsdp_groups, self._topology.dp, self._summation
        under_fsdp = {id(each.sharded) for group in groups for each in group.parameters}
        others = {name: p for name, p in trainable.items() if id(p) not in under_fsdp}
        if self._hooked is None or not self._hooked.fits(others):
            self._hooked = None  # Frees the old buckets before the new ones are made.
            if dp.size == 1:
                self._hooked = SingleRankReducer(others, summation, self._per_round)
            else:
                send = self._checks.run_own_collective
                send_early = None if self._layout.has_collective_passes else send
                self._hooked = BucketReducer(others, summation, dp, send_early)
        if not groups:
            return [self._hooked]
        return [self._hooked, FsdpReducer(trainable, summation, dp, self._per_round, groups)]

    def _sum_gradients(
        self,
        step: Step,
        micro_batch_count: int,
        runner: _MicroBatchRunner,
        reducers: list[Reducer],
        watch: SideEffectWatch,
    ) -> list[_RankReport]:
        """Run the micro-batches, and put the summed gradients on `.grad`, which must be None."""

        def compute() -> _RankReport:
            for reducer in reducers:
                reducer.start_step()
            with compiling.one_kernel_for_each_shape():
                self._run_rounds(step, micro_batch_count, runner, reducers)
                if runner.failure is not None:
                    raise runner.failure
            watch.check()
            return runner.report([reducer.present for reducer in reducers])

        try:
            # The reports travel beside the last round's gradients, so they add no wait.
            reports = self._layout.run_model(_call(step), compute)
        except Exception:
            if self._layout.has_collective_passes:
                self._hooked = None  # A rank failed mid-round, so its slices may never arrive.
                self._layout.state.reshard()
            else:
                reducers[0].finish_step(present=0)
            raise
        for number, reducer in enumerate(reducers):
            by_rank = (report.present[number] for report in reports)
            reducer.finish_step(functools.reduce(operator.or_, by_rank))
        return reports

    def _run_rounds(
        self, step: Step, count: int, runner: _MicroBatchRunner, reducers: list[Reducer]
    ) -> None:
        """Run the `count` micro-batches. In each round, each rank takes the next `per_round`."""
        dp, per_round = self._topology.dp, self._per_round
        mine = {micro.index: micro for micro in step.micro_batches}
        for first in range(0, count, dp.size * per_round):
            remaining = range(first, count)
            own = remaining[dp.rank * per_round : (dp.rank + 1) * per_round]
            senders = min(dp.size, math.ceil(len(remaining) / per_round))
            # Under FSDP, every rank runs as many passes as data-parallel rank 0.
            passes = len(own) if runner.spare is None else min(per_round, len(remaining))
            with contextlib.ExitStack() as stack:
                for reducer in reducers:
                    stack.enter_context(reducer.round(senders))
                for number in range(passes):
                    index = own[number] if number < len(own) else None
                    micro = None if index is None else mine.get(index)
                    for reducer in reducers:
                        reducer.start_pass(is_real=micro is not None, is_last=number == passes - 1)
                    runner.run(index, micro)

    def _undo(
        self, error: BaseException, batch_norms: BatchNormReplay, earlier: _EarlierGradients
    ) -> None:
        batch_norms.undo()
        for parameter, gradient in earlier:
            parameter.grad = gradient
        # Ctrl-C can stop collectives or FSDP half way. A single unsharded rank has neither.
        is_alone = self._topology.comm.size == 1 and not self._layout.has_collective_passes
        if is_alone or isinstance(error, Exception):
            self._interrupted = None


class _MicroBatchRunner:
    """Runs micro-batches, and keeps their results or the first failure for the step's end."""

    def __init__(
        self,
        layout: Layout,
        checks: LossChecks,
        batch_norms: BatchNormReplay,
        loss_fn: LossFunction,
        device: torch.device,
        spare: MicroBatch | None,
    ) -> None:
        self._layout, self._checks, self._batch_norms = layout, checks, batch_norms
        self._loss_fn, self._device, self.spare = loss_fn, device, spare
        # Losses stay on the device until `report`, since reading one would synchronize the GPU.
        self._outputs: list[tuple[int, torch.Tensor, _Count, str]] = []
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
                self._batch_norms.end_micro_batch(index)
        except Exception as error:
            self._batch_norms.undo()
            if self._layout.has_collective_passes:
                raise  # A failed rank can finish the reducers' collectives, but not the model's.
            self.failure = error

    def _forward_and_backward(self, micro: MicroBatch) -> tuple[torch.Tensor, _Count, str]:
        digest = digests.of_value(micro.batch)  # First, since the loss function may edit the batch.
        batch = to_device(micro.batch, self._device)
        seed_all(micro.seed)
        returned = self._checks.call_loss(self._loss_fn, batch, micro.index)
        total, count = _total_and_count(returned, len(micro.ids))
        self._checks.inspect_first_loss(total)
        if total.requires_grad or count != 0 or self.spare is not None:
            self._checks.call_backward(total)
        return full_tensor(total.detach()), full_tensor(count), digest

    def report(self, present: list[int]) -> _RankReport:
        results = [_result(*output) for output in self._outputs]
        return _RankReport(present, results, self._batch_norms.effects(), self._checks.faults)


def _total_and_count(returned: object, rows: int) -> tuple[torch.Tensor, _Count]:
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


def _result(index: int, total: torch.Tensor, count: _Count, digest: str) -> _MicroBatchResult:
    loss, count_tensor = float(total), None
    if isinstance(count, torch.Tensor):
        count_tensor = count.dtype, not count.is_cpu
        count = count.item()
    if not 0 <= count < math.inf:
        raise ValueError(f"The loss function's count is {count}. It must be finite, and 0 or more.")
    return _MicroBatchResult(index, loss, count, count_tensor, digest)


def _total_count(results: Iterable[_MicroBatchResult], device: torch.device) -> _Count:
    """Add up the counts as the plain loop does, each in the type that the loss function gave."""
    total: _Count = 0
    for result in results:
        count: _Count = result.terms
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


def _scale_and_add(earlier: _EarlierGradients, scale: _Count) -> None:
    """Scale each parameter's new sum, and add it to the gradient that the parameter had before."""
    sums = [local(parameter.grad) for parameter, _ in earlier if parameter.grad is not None]
    if type(scale) is float and can_scale_together(sums):
        foreach_mul(sums, scale)
    else:
        for total in sums:
            total.mul_(scale)
    for parameter, gradient in earlier:
        if gradient is not None:
            if parameter.grad is not None:
                local(gradient).detach().add_(local(parameter.grad))
            parameter.grad = gradient


def _call(step: Step) -> str:
    return f"Run.backward of step {step.number}"
