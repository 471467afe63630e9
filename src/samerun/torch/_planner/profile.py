"""What the planner knows of a model: its parameters, two traces of a pass, and one of a step.

The model is built on the meta device, and runs on fake tensors, which have a device but no storage.
If that fails, it is built for real in mapped files, and runs one real micro-batch. The second trace
recomputes every block that it may. Any other choice of blocks is a mix of the two traces.
"""

from __future__ import annotations

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._compat.torch import core, tracing
from samerun._errors import show
from samerun._notices import notify
from samerun._samples.batches import copy_sample, map_leaves
from samerun.torch import _optimizer_checks
from samerun.torch._checks import check_modules
from samerun.torch._gradients import sums
from samerun.torch._planner.blocks import find_blocks
from samerun.torch._planner.building import InFiles, WithoutStorage, checked_model
from samerun.torch._planner.recompute import Recomputed
from samerun.torch._planner.trace import PassTracer, Segment, Tracer
from samerun.torch._state.training_state import (
    capture_generators,
    parameters_of,
    restore_generators,
)
from samerun.torch._tensors.plain import to_device


class Workload(NamedTuple):
    """The user's arguments to `plan_memory`, and the device that they will run on."""

    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[Iterable[nn.Parameter]], Optimizer]
    loss_fn: Callable[[Any, Any], object]
    batch: object
    rounding: str
    device: torch.device
    folder: Path


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_trained: bool
    state: tuple[int, ...]  # The bytes of each tensor of its optimizer state.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Passes(NamedTuple):
    """The traces of one micro-batch."""

    stored: list[Segment]
    recomputed: list[Segment]
    recomputable: list[str]
    units: dict[str, list[str]]
    limits: dict[str, dict[str, str]]  # For "sharded" and "recomputed": why a block is not.
    doubtful_order: list[str]  # The units' calls, if a value was read before them.


@dataclass
class Profile:
    parameters: dict[str, Parameter]
    buffer_bytes: int
    batch_numel: int
    passes: Passes
    step: Segment  # Of the optimizer, once it has its state.
    optimizer: str
    refusals: dict[str, str]  # Why the optimizer cannot take "some tensors", or "slices".
    is_real: bool


class Profiler:
    def __init__(self, work: Workload) -> None:
        tracing.check_planner()
        self._work, self._is_real = work, False
        with _unnoticed(work.device):
            try:
                with WithoutStorage():
                    self._model = checked_model(work.make_model)
                passes = self._trace(work.batch)
            except Exception as error:
                passes = self._trace_real(error)
            parameters, step, optimizer = self._trace_optimizer()
            refusals = _refusals(optimizer, widens=work.rounding == "stochastic")
        buffers = sum(buffer.nbytes for buffer in self._model.buffers())
        kind = type(optimizer).__name__
        self.profile = Profile(
            parameters, buffers, numel_of(work.batch), passes, step, kind, refusals, self._is_real
        )

    def passes_of(self, batch: object) -> Passes:
        with _unnoticed(self._work.device):
            return self._trace(batch)

    def _trace_real(self, cause: Exception) -> Passes:
        reason = f"{type(cause).__name__}: {str(cause).strip()}".splitlines()[0][:200]
        self._is_real = True
        try:
            with InFiles(self._work.folder):
                self._model = checked_model(self._work.make_model)
            passes = self._trace(self._work.batch)
        except Exception as error:
            error.add_note(
                f"plan_memory could not trace the model without data ({reason}), and this "
                "happened when it then tried one real micro-batch."
            )
            raise error from None
        notify(f"the model cannot be traced without data, so it has run on `batch` ({reason}).")
        return passes

    def _trace(self, batch: object) -> Passes:
        work, model = self._work, self._model
        tensors = [*model.named_parameters(), *model.named_buffers()]
        if not any(tensor.requires_grad for _, tensor in tensors):
            raise ValueError("The model has no parameter to train. Unfreeze some in make_model.")
        check_modules(dict(model.named_modules()))
        # The stand-ins leave the model as it was, which matters if it is not a new one.
        with _training(model), InFiles(work.folder) if self._is_real else tracing.fake_tensors():
            stand_ins = {f"model.{name}": self._stand_in(tensor) for name, tensor in tensors}
            call = _Call(model, lambda: self._trace_twice(batch))
            passes: Passes = torch.func.functional_call(call, stand_ins, ())
        return passes

    def _stand_in(self, tensor: Tensor) -> Tensor:
        device, is_parameter = self._work.device, isinstance(tensor, nn.Parameter)
        if self._is_real:
            copy = tensor.detach().to(device, copy=not is_parameter)
        else:
            copy = _empty_like(tensor, tensor.dtype, device)
        copy = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
        vars(copy).update(vars(tensor))
        return copy

    def _trace_twice(self, batch: object) -> Passes:
        work, model, blocks = self._work, self._model, find_blocks(self._model)

        def trace() -> PassTracer:
            def loss() -> Tensor:
                given = to_device(copy_sample(batch), work.device)
                return sums.checked(work.loss_fn(model, given), rows=1).total

            tracer = PassTracer(model, blocks, work.device)
            tracer.trace(loss)
            return tracer

        stored = trace()
        borders, again = stored.borders, stored.segments
        if any(map(core.is_compiled, model.modules())):
            for reasons in (borders.not_units, borders.not_recomputed):
                borders.rule_out(reasons, "that would change what torch.compile fuses")
        names = [name for name in blocks if name not in borders.not_recomputed]
        try:
            with _recomputing([blocks[name] for name in names]):
                again = trace().segments if names else again
            if _events(again) != _events(stored.segments):
                raise ValueError("its passes differ")
        except Exception as error:
            borders.rule_out(borders.not_recomputed, f"a trial failed: {str(error)[:80]}")
            names, again = [], stored.segments
        units = borders.units()
        borders.not_recomputed.pop("", None)
        limits = {"sharded": borders.not_units, "recomputed": borders.not_recomputed}
        order = [name for name in borders.order if name in units and borders.may_branch]
        return Passes(stored.segments, again, names, units, limits, order)

    def _trace_optimizer(self) -> tuple[dict[str, Parameter], Segment, Optimizer]:
        work, named = self._work, dict(self._model.named_parameters())
        widened = {torch.bfloat16: torch.float32} if work.rounding == "stochastic" else {}
        with tracing.fake_tensors():
            copies = {}
            for name, p in named.items():
                empty = _empty_like(p, widened.get(p.dtype, p.dtype), work.device)
                copies[name] = nn.Parameter(empty, p.requires_grad)
                vars(copies[name]).update(vars(p))
            optimizer = work.make_optimizer(iter(copies.values()))
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"make_optimizer returned {show(optimizer)}. Return an optimizer.")
            if not set(parameters_of(optimizer)) <= set(copies.values()):
                raise ValueError("make_optimizer must use the parameters that it is given.")
            for parameter in copies.values():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            try:
                with _StepTracer() as tracer:
                    optimizer.step()
                    tracer.cut("start", "", None)
                    optimizer.step()
            except Exception as error:
                raise ValueError(
                    f"plan_memory could not step the optimizer {type(optimizer).__name__} without "
                    f"data: {error}. Use one whose step() takes no closure and runs torch's own "
                    "operators."
                ) from error
        parameters = {}
        for name, p in named.items():
            state = tracing.tensors_in(optimizer.state.get(copies[name], {}))
            sizes = tuple(tensor.nbytes for tensor in state)
            parameters[name] = Parameter(tuple(p.shape), p.dtype, p.requires_grad, sizes)
        return parameters, tracer.segments[-1], optimizer


def arrays_in(batch: object) -> list[Any]:
    arrays: list[Any] = []
    map_leaves(lambda leaf: arrays.append(leaf) if getattr(leaf, "ndim", 0) else None, batch)
    return arrays


def numel_of(batch: object) -> int:
    return sum(math.prod(array.shape) for array in arrays_in(batch))


class _Call(nn.Module):
    def __init__(self, model: nn.Module, work: Callable[[], Passes]) -> None:
        super().__init__()
        self.model, self.forward = model, work


class _StepTracer(Tracer):
    """An optimizer's sizes do not depend on the values that it reads, so it is told any."""

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if op in tracing.READS_A_VALUE:
            return 0.5 if args[0].is_floating_point() else 1
        return super().run(op, args, kwargs)


def _refusals(optimizer: Optimizer, *, widens: bool) -> dict[str, str]:
    """Make the trials by which `Run` would refuse the optimizer."""
    refusals = {}
    if _optimizer_checks.depends_on_other_tensors(optimizer, widens=widens):
        refusals["some tensors"] = "does not update each parameter on its own"
    if _optimizer_checks.depends_on_slices(optimizer, by_data_parallel=True, widens=widens):
        refusals["slices"] = "gives other bits on slices of a tensor"
    return refusals


def _empty_like(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=device)


def _events(segments: list[Segment]) -> list[object]:
    return [(segment.event, segment.name) for segment in segments]


@contextlib.contextmanager
def _recomputing(blocks: list[nn.Module]) -> Iterator[None]:
    own = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = Recomputed(block)
    try:
        yield
    finally:
        for block, forward in zip(blocks, own, strict=True):
            del block.forward
            vars(block).update({"forward": forward} if forward else {})


@contextlib.contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """A pretrained model comes in eval mode, where it needs less memory and changes no buffer."""
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, and keep quiet: the real model will give its warnings."""
    generators, log = capture_generators(device), logging.getLogger(tracing.FAKE_LOGGER)
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        log.disabled = was_disabled
        restore_generators(generators, device)
