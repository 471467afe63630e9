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
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from samerun._compat.torch.core import foreach_mul
from samerun._compat.torch.fsdp import fsdp_groups
from samerun._loader.step import Step
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients import compiling
from samerun.torch._gradients.batchnorm import BatchNormReplay
from samerun.torch._gradients.choose import Reducers
from samerun.torch._gradients.idle_ranks import spare_micro_batch
from samerun.torch._gradients.loss_checks import LossChecks
from samerun.torch._gradients.loss_checks import LossFunction as LossFunction
from samerun.torch._gradients.micro_batches import (
    Count,
    MicroBatchRunner,
    RankReport,
    effects_in_order,
    total_count,
)
from samerun.torch._gradients.reducer import Reducer
from samerun.torch._gradients.side_effects import SideEffectWatch
from samerun.torch._state.layout import Layout
from samerun.torch._tensors.plain import can_scale_together
from samerun.torch._tensors.shards import local
from samerun.torch._warnings import OnceWarner

_EarlierGradients = list[tuple[torch.Tensor, torch.Tensor | None]]  # Each with its parameter.


class StepResult(NamedTuple):
    loss: float
    data: list[str]
    """Each micro-batch's digest."""
    gradients: list[torch.Tensor | None]
    counts: list[float]
    """Each micro-batch's count."""
    repeats_random_numbers: bool
    divides_a_mean: bool
    is_compiled: bool | None
    """Whether this rank's first loss came through `torch.compile`, once it has computed one."""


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
        self._layout, self._state, self._topology = layout, layout.state, layout.topology
        self._per_round = per_round
        self._fsdp_groups = groups = fsdp_groups(layout.state.modules().values())
        self._checks = checks = LossChecks(layout, groups, warner, writers)
        self._reducers = Reducers(layout, summation, per_round, groups, checks.run_own_collective)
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
        """Ctrl-C before `on_done` has returned either undoes the step or bars the next."""
        if self._interrupted is not None:
            raise RuntimeError(
                f"backward() was interrupted in step {self._interrupted}, at a point where its "
                "work cannot be undone. Build the model, the optimizer and the loader again and "
                "make a new Run, which continues from the newest checkpoint."
            )
        parameters, modules = self._state.parameters(), self._state.modules()
        device = next(iter(parameters.values())).device
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        self._require_same_parameters(step, trainable)
        reducers = self._reducers.for_step(trainable)
        batch_norms, watch = BatchNormReplay(modules), SideEffectWatch(modules, parameters)
        self._interrupted = step.number
        earlier = [(parameter, parameter.grad) for parameter in parameters.values()]
        self._layout.keep_gradients_alive(parameters.values())
        try:
            for parameter, _ in earlier:
                parameter.grad = None
            with self._checks.watch_backward(step.number):
                runner = self._make_runner(step, loss_fn, batch_norms, device)
                reports = self._sum_gradients(step, micro_batch_count, runner, reducers, watch)
        except BaseException as error:
            self._undo(error, batch_norms, earlier)
            raise
        finally:
            seed_all(step.seed)
        results = sorted(result for report in reports for result in report.results)
        batch_norms.replay(effects_in_order(reports))
        count = total_count(results, device)
        _scale_and_add(earlier, 1.0 / count)
        self._layout.keep_gradients_alive(parameters.values())
        on_done(step)
        self._interrupted = None
        # Not sum(): its rounding differs between Python versions.
        total = functools.reduce(operator.add, (result.loss for result in results), 0.0)
        return StepResult(
            loss=total / float(count),
            data=[result.data_digest for result in results],
            gradients=[parameter.grad for parameter in parameters.values()],
            counts=[result.terms for result in results],
            repeats_random_numbers=any(report.repeats_random_numbers for report in reports),
            divides_a_mean=any(report.divides_a_mean for report in reports),
            is_compiled=self._checks.is_compiled,
        )

    def warn_of_faults(self, step: Step, result: StepResult) -> None:
        """Give every rank the same warnings, once the step has been recorded."""
        self._checks.note_step_seed()
        self._checks.check_counts(step.number, result.counts, divide_a_mean=result.divides_a_mean)
        if result.repeats_random_numbers:
            self._checks.warn_of_repeated_random_numbers(step.number)
        self._checks.check_gradients(step.number, _call(step), result.gradients)

    def _require_same_parameters(self, step: Step, trainable: Mapping[str, torch.Tensor]) -> None:
        """Gloo aborts the process if the ranks' collectives do not match, so make sure first."""
        trained: list[object] = [(name, p.shape, p.dtype) for name, p in trainable.items()]
        if trained != self._trained:
            self._trained_digest = hashlib.sha256(repr(trained).encode()).digest()
            self._trained = trained
        if len(set(self._topology.comm.all_gather(_call(step), self._trained_digest))) > 1:
            raise ValueError(
                f"The ranks train different parameters in step {step.number}. Freeze, add and cast "
                "parameters in the same way on every rank."
            )

    def _make_runner(
        self, step: Step, loss_fn: LossFunction, batch_norms: BatchNormReplay, device: torch.device
    ) -> MicroBatchRunner:
        spare = spare_micro_batch(self._topology, _call(step), step) if self._fsdp_groups else None
        # A rank that has failed can finish the reducers' collectives, but not the model's own.
        defers = not self._layout.has_collective_passes
        return MicroBatchRunner(
            loss_fn, self._checks, batch_norms, device, spare, defers_failure=defers
        )

    def _sum_gradients(
        self,
        step: Step,
        micro_batch_count: int,
        runner: MicroBatchRunner,
        reducers: list[Reducer],
        watch: SideEffectWatch,
    ) -> list[RankReport]:
        """Leave the summed gradients on the parameters, which have none before."""

        def compute() -> RankReport:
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
            self._reducers.abandon_step()
            self._state.reshard()
            raise
        for number, reducer in enumerate(reducers):
            by_rank = (report.present[number] for report in reports)
            reducer.finish_step(functools.reduce(operator.or_, by_rank))
        return reports

    def _run_rounds(
        self, step: Step, count: int, runner: MicroBatchRunner, reducers: list[Reducer]
    ) -> None:
        """Each round deals each rank the next `per_round` of the `count` micro-batches."""
        dp, per_round = self._topology.dp, self._per_round
        mine = {micro.index: micro for micro in step.micro_batches}
        for first in range(0, count, dp.size * per_round):
            remaining = range(first, count)
            own = remaining[dp.rank * per_round : (dp.rank + 1) * per_round]
            senders = min(dp.size, math.ceil(len(remaining) / per_round))
            # Under FSDP, every rank runs as many passes as the first.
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
        # Ctrl-C leaves collectives and FSDP's state half way. One plain rank has neither.
        is_alone = self._topology.comm.size == 1 and not self._layout.has_collective_passes
        if is_alone or isinstance(error, Exception):
            self._interrupted = None


def _scale_and_add(earlier: _EarlierGradients, scale: Count) -> None:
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
