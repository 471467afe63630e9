"""One call of `Run.backward`, from start to end.

Besides the gradients, it costs two small messages from each rank: first what it is about to train,
and last its losses, counts, sums, digests and changes of buffers. If it fails on one rank, all
ranks undo it and raise.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from samerun._compat.torch.core import foreach_mul
from samerun._errors import check_callable
from samerun._loader.step import Step
from samerun._order.schedule import Dealing
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.traffic import TrafficWatch
from samerun.torch._gradients import compiling, sums
from samerun.torch._gradients.buckets import BucketReducer, HookedReducer, SingleRankReducer
from samerun.torch._gradients.fsdp_sum import FsdpReducer
from samerun.torch._gradients.global_loss import GlobalLoss
from samerun.torch._gradients.global_loss import GlobalLossFunction as GlobalLossFunction
from samerun.torch._gradients.idle_ranks import spare_micro_batch
from samerun.torch._gradients.loss_checks import LossChecks
from samerun.torch._gradients.loss_checks import LossFunction as LossFunction
from samerun.torch._gradients.passes import Call, Rounds, loss_pass
from samerun.torch._gradients.phases import Phase
from samerun.torch._gradients.reducer import Reducer
from samerun.torch._gradients.side_effects import (
    BufferEffects,
    BufferReplay,
    SideEffectWatch,
    require_one_start,
)
from samerun.torch._gradients.summation import SUMMATIONS
from samerun.torch._state.layout import Layout
from samerun.torch._tensors.plain import can_scale_together
from samerun.torch._tensors.shards import local
from samerun.torch._warnings import OnceWarner

# Bounds the memory of a loop that gives every step a new phase, and freezes other parameters in it.
_REDUCERS_PER_OPTIMIZER = 4

_EarlierGradients = list[tuple[torch.Tensor, torch.Tensor | None]]  # Each with its parameter.


class Arguments(NamedTuple):
    """The user's arguments to `Run.backward`."""

    loss_fn: LossFunction
    optimizer: torch.optim.Optimizer | None
    phase: int
    global_loss: GlobalLossFunction | None
    note: Callable[[], object] = tuple
    """For an adapter: called after a rank's passes, for something to tell all ranks."""


class _RankReport(NamedTuple):
    """What each rank tells all others at the end of a step."""

    present: list[int]  # `Reducer.present` of each reducer.
    results: list[sums.MicroBatchResult]
    effects: BufferEffects
    faults: set[str]
    waits_ms: list[int]  # `TrafficWatch.waits_ms`.
    note: object


class StepResult(NamedTuple):
    loss: float
    sums: sums.Sums
    data: list[str]  # Each micro-batch's digest.
    counts: list[float]  # Each micro-batch's count.
    gradients: dict[str, torch.Tensor | None]  # With `optimizer=`, only that optimizer's.
    faults: set[str]  # `LossChecks.faults`, of all ranks.
    is_compiled: bool | None  # Whether this rank's first loss, if any, came from `torch.compile`.
    notes: Sequence[object] = ()  # `Arguments.note`, of all ranks.


class Backward:
    """Computes what the one-process loop in `Run.backward`'s docstring does."""

    def __init__(
        self,
        layout: Layout,
        summation: str,
        dealing: Dealing,
        warner: OnceWarner,
        writers: Communicator,
        traffic: TrafficWatch,
    ) -> None:
        self._layout, self._topology = layout, layout.topology
        self._summation, self._dealing = SUMMATIONS[summation], dealing
        self._checks, self._traffic = LossChecks(layout, warner, writers), traffic
        # Kept between steps, to reuse their buckets. The key is the optimizer's name and the phase.
        self._hooked: dict[tuple[str | None, int], HookedReducer] = {}
        self._interrupted: int | None = None  # A step whose work could not be undone.

    def run(
        self,
        step: Step,
        micro_batch_count: int,
        arguments: Arguments,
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
        phase, first = self._agree(step, arguments, parameters)
        reducers = self._reducers_for(phase)
        buffers = BufferReplay(modules, kept=(first, micro_batch_count))
        watch = SideEffectWatch(modules, parameters, phase, buffers)
        rounds = self._dealing.rounds(micro_batch_count, self._topology.dp.size)
        call = Call(
            _call(step), step, micro_batch_count, rounds, layout, device, phase, checks, buffers
        )
        self._interrupted = step.number
        earlier = [(p, p.grad) for p in (*phase.parameters.values(), *phase.others)]
        self._keep_gradients_alive(parameters.values())
        try:
            for parameter, _ in earlier:
                parameter.grad = None
            with checks.watch_backward(step.number), watch.refusing_unknown_spectral_norm():
                reports, whole = self._sum_gradients(call, arguments, reducers, watch)
            require_one_start([report.effects for report in reports])
            results = sorted(result for report in reports for result in report.results)
            losses = results if whole is None else [whole]
            step_sums = sums.total_sums(losses, call.own_sums, self._topology.comm, device)
        except BaseException as error:
            self._undo(error, buffers, earlier)
            raise
        finally:
            seed_all(phase.seed(step.seed))
        buffers.replay([report.effects for report in reports])
        count, count_value = sums.total_count(losses, device)
        _scale_and_add(earlier, 1.0 / count)
        self._keep_gradients_alive(parameters.values())
        on_done(step)
        self._interrupted = None
        return StepResult(
            loss=sums.total_loss(losses) / count_value,
            sums=step_sums,
            data=[result.data_digest for result in results],
            counts=[result.terms for result in results],
            gradients={name: parameter.grad for name, parameter in phase.parameters.items()},
            faults={fault for report in reports for fault in report.faults},
            is_compiled=self._checks.is_compiled,
            notes=[report.note for report in reports],
        )

    def warn_of_faults(self, step: Step, result: StepResult) -> None:
        """Give every rank the same warnings, once the step has been recorded."""
        self._checks.warn_after_step(step.number, result.counts, result.faults)
        self._checks.check_gradients(step.number, _call(step), result.gradients)

    def finish_warning(self) -> None:
        """Give the warning that `warn_of_faults` has put off, so as not to wait for a GPU."""
        self._checks.finish_check()

    def _keep_gradients_alive(self, parameters: Iterable[torch.Tensor]) -> None:
        if self._layout.has_collective_passes:  # Only a sharded model has DTensor gradients.
            self._layout.state.keep_gradients_alive(parameters)

    def _agree(
        self, step: Step, arguments: Arguments, parameters: dict[str, torch.Tensor]
    ) -> tuple[Phase, int | None]:
        """Return the call's phase, and the index of the first micro-batch that is not skipped.

        The ranks compare their arguments first, since gloo aborts on collectives that do not match.
        """
        comm, call = self._topology.comm, _call(step)
        try:
            check_callable("loss_fn", arguments.loss_fn)
            if arguments.global_loss is not None:
                check_callable("global_loss", arguments.global_loss)
            phase = Phase(self._layout.state, parameters, arguments.optimizer, arguments.phase)
        except Exception as error:
            comm.all_gather(call, None, error)
            raise
        options = f"optimizer={phase.optimizer_name}, phase={phase.number}"
        options += "" if arguments.global_loss is None else ", global_loss"
        own_first = [micro.index for micro in step.micro_batches[:1]]
        by_rank = comm.all_gather(call, (options, phase.trainable_digest(), own_first))
        for rank, (theirs, digest, _) in enumerate(by_rank):
            if theirs != by_rank[0][0]:
                raise ValueError(
                    f"The ranks disagree in {call}: rank 0 passes ({by_rank[0][0]}) and rank "
                    f"{rank} passes ({theirs}). Pass the same arguments on every rank."
                )
            if digest != by_rank[0][1]:
                raise ValueError(
                    f"The ranks train different parameters in step {step.number}. Freeze, add and "
                    "cast parameters in the same way on every rank."
                )
        return phase, min((index for *_, first in by_rank for index in first), default=None)

    def _reducers_for(self, phase: Phase) -> list[Reducer]:
        """Return the reducer for parameters outside FSDP, then the reducer for FSDP, if any."""
        groups, dp, summation = self._layout.fsdp_groups, self._topology.dp, self._summation
        under_fsdp = {id(each.sharded) for group in groups for each in group.parameters}
        plain = {name: p for name, p in phase.trainable.items() if id(p) not in under_fsdp}
        hooked = next((each for each in self._hooked.values() if each.fits(plain)), None)
        if hooked is None:
            key = phase.optimizer_name, phase.number
            self._hooked.pop(key, None)  # Frees the old buckets before the new ones are made.
            kept = [each for each in self._hooked if each[0] == phase.optimizer_name]
            if len(kept) == _REDUCERS_PER_OPTIMIZER:
                del self._hooked[kept[0]]
            if dp.size == 1:
                hooked = SingleRankReducer(plain, summation)
            else:
                send = self._checks.run_own_collective
                send_early = None if self._layout.has_collective_passes else send
                spans_hosts = self._topology.comm.spans_hosts("Run.backward")
                hooked = BucketReducer(plain, summation, dp, send_early, spans_hosts)
            self._hooked[key] = hooked
        if not groups:
            return [hooked]
        is_in_loss = self._checks.is_in_loss
        return [hooked, FsdpReducer(phase, summation, self._topology, groups, is_in_loss)]

    def _sum_gradients(
        self, call: Call, arguments: Arguments, reducers: list[Reducer], watch: SideEffectWatch
    ) -> tuple[list[_RankReport], sums.MicroBatchResult | None]:
        """Put the summed gradients on `.grad`, which must be None. Also return a global loss."""
        layout, whole = self._layout, None
        if arguments.global_loss is not None:
            whole = GlobalLoss(call, arguments.loss_fn, arguments.global_loss)
        one_pass = loss_pass(call, arguments.loss_fn) if whole is None else whole.one_pass
        rounds = Rounds(call, one_pass, spare_micro_batch(layout, call.name, call.step))

        def compute() -> _RankReport:
            for reducer in reducers:
                reducer.start_step()
            self._traffic.start_call(call.micro_batch_count)
            with compiling.one_kernel_for_each_shape():
                results = rounds.run(reducers, self._traffic)
            watch.check(is_alone=layout.topology.dp.size == 1)
            if whole is not None:
                whole.check_repeated()
            present = [reducer.present for reducer in reducers]
            faults, waits_ms = self._checks.faults, self._traffic.waits_ms()
            effects, note = call.buffers.effects(), arguments.note()
            return _RankReport(present, results, effects, faults, waits_ms, note)

        try:
            if whole is not None:
                whole.prepare()
            # The reports travel beside the last round's gradients, so they add no wait.
            reports = layout.run_model(call.name, compute)
        except Exception:
            if layout.has_collective_passes:
                self._hooked.clear()  # A rank failed mid-round, so its slices may never arrive.
                layout.topology.connect_replicas()
            else:
                reducers[0].finish_step(present=0)
            raise
        finally:
            # A module that only ran forward is still gathered, and would hide its real parameters
            # from the loop's requires_grad_() and zero_grad().
            layout.state.reshard()
        for number, reducer in enumerate(reducers):
            by_rank = (report.present[number] for report in reports)
            reducer.finish_step(functools.reduce(operator.or_, by_rank))
        self._traffic.end_call([report.waits_ms for report in reports])
        return reports, None if whole is None else whole.finish()

    def _undo(
        self, error: BaseException, buffers: BufferReplay, earlier: _EarlierGradients
    ) -> None:
        buffers.undo()
        for parameter, gradient in earlier:
            parameter.grad = gradient
        # Ctrl-C can stop collectives or FSDP half way. A single unsharded rank has neither.
        is_alone = self._topology.comm.size == 1 and not self._layout.has_collective_passes
        if is_alone or isinstance(error, Exception):
            self._interrupted = None


def scale_gradients(totals: list[torch.Tensor], scale: sums.Count) -> None:
    factors = [scale] if isinstance(scale, torch.Tensor) else []
    if totals and (factors or type(scale) is float) and can_scale_together(totals + factors):
        is_quicker_as_tensor = not factors and totals[0].is_cpu  # A float is converted for each.
        foreach_mul(totals, _as_float32(scale) if is_quicker_as_tensor else scale)
    else:
        for total in totals:
            total.mul_(scale)


@functools.lru_cache(maxsize=16)
def _as_float32(value: float) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def _scale_and_add(earlier: _EarlierGradients, scale: sums.Count) -> None:
    """Scale each parameter's new sum, and add it to the gradient that the parameter had before."""
    scale_gradients([local(p.grad) for p, _ in earlier if p.grad is not None], scale)
    for parameter, gradient in earlier:
        if gradient is not None:
            if parameter.grad is not None:
                local(gradient).detach().add_(local(parameter.grad))
            parameter.grad = gradient


def _call(step: Step) -> str:
    return f"Run.backward of step {step.number}"
