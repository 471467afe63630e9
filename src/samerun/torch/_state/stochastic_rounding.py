"""`rounding="stochastic"`: bfloat16 weights are updated in float32, and rounded without bias.

During `step`, the optimizer holds a float32 copy of each bfloat16 parameter that has a gradient,
so its state is float32. The copies and their gradients take 8 bytes an element until `step` ends.
Stored runs depend on the recipe, which is frozen (docs/reference/training/rounding.md).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun._compat.torch.core import local, register_first_step_post_hook, replace_step
from samerun._loader.cursor import Cursor
from samerun._order.seeds import derive
from samerun.torch._comm.topology import MeshCoordinate
from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._tensors.rounding import uniform
from samerun.torch._tensors.shards import Box, box_of

ATTRIBUTE = "_samerun_rounding"
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24  # Elements rounded at a time. A CPU's fit its cache.


def bfloat16_optimizers(state: TrainingState) -> list[Optimizer]:
    optimizers = (optimizer for _, optimizer in state.optimizers())
    return [o for o in optimizers if any(p.dtype == torch.bfloat16 for p in parameters_of(o))]


class StochasticRounding:
    """Numbers a run's updates and rounds them. Create it after ZeRO-1 has installed its hooks."""

    def __init__(self, state: TrainingState, cursor: Cursor, coordinate: MeshCoordinate) -> None:
        self._state, self._cursor, self._coordinate = state, cursor, coordinate
        self._optimizers = bfloat16_optimizers(state)
        self._place, self._updates = (-1, False), 0
        self.note_place(is_in_step=False)

    def note_place(self, *, is_in_step: bool) -> None:
        """Call before and after a loop's body. It takes the optimizers over from any other run."""
        self._is_in_step = is_in_step
        for optimizer in self._optimizers:
            if not hasattr(optimizer, ATTRIBUTE):
                setattr(optimizer, ATTRIBUTE, _Float32Step(optimizer))
            getattr(optimizer, ATTRIBUTE).finish = self._round_update

    def _round_update(self, copies: Mapping[Tensor, Tensor]) -> None:
        next_step, seed = self._cursor.committed, self._cursor.schedule.order.seed
        place = next_step, self._is_in_step
        count = self._updates if place == self._place else 0
        self._place, self._updates = place, count + 1
        # Between loops the count starts anew, as it does in a run that has just resumed there.
        step, update = (next_step - 1, count) if self._is_in_step else (next_step, -1 - count)
        for name, parameter in self._state.parameters().items():
            if parameter in copies:
                key = derive(f"rounding:{name}", seed, step, update, size=8)
                _round_into(parameter, copies[parameter], box_of(parameter, self._coordinate), key)


class _Float32Step:
    """Makes an optimizer step float32 copies, for good. Other hooks see the real parameters."""

    finish: Callable[[Mapping[Tensor, Tensor]], None]  # Gets each parameter's updated copy.

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._step = optimizer, optimizer.step
        self._copies: dict[Tensor, Tensor] = {}
        self._gradients: list[Tensor] = []  # An old torch may empty one that only `.grad` holds.
        self._depth = 0  # A step() that calls super().step() runs the hooks twice.
        self._pre_hook = optimizer.register_step_pre_hook(self._before_step)
        register_first_step_post_hook(optimizer, self._after_step)
        # No hook runs after an exception, so wrap `step` too. Compiled, each new copy would
        # recompile it.
        replace_step(optimizer, self._guarded_step)

    def _guarded_step(self, *args: Any, **kwargs: Any) -> Any:
        self._pre_hook.remove()  # Run last: a newer hook may still change the gradients.
        self._pre_hook = self._optimizer.register_step_pre_hook(self._before_step)
        try:
            return self._step(*args, **kwargs)
        finally:
            self._depth = 0
            self._take_copies()

    def _before_step(self, _: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        if any(map(callable, (*args[1:], *kwargs.values()))):
            raise ValueError(
                "With rounding='stochastic', optimizer.step() cannot take a closure. Call "
                "run.backward() first, and then step() with no argument."
            )
        self._depth += 1
        for parameter in parameters_of(self._optimizer):
            if parameter.dtype == torch.bfloat16 and parameter.grad is not None:
                copy = parameter.detach().float().requires_grad_(parameter.requires_grad)
                vars(copy).update(vars(parameter))  # Some optimizers read marks on a parameter.
                self._gradients.append(parameter.grad.float())
                self._copies[parameter], copy.grad = copy, self._gradients[-1]
                state = self._optimizer.state.get(parameter, {})
                for name, value in state.items():
                    if torch.is_tensor(value) and value.dtype == torch.bfloat16:
                        state[name] = value.float()
        self._replace(self._copies)

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.finish(self._take_copies())

    def _take_copies(self) -> dict[Tensor, Tensor]:
        copies, self._copies, self._gradients = self._copies, {}, []
        self._replace({copy: parameter for parameter, copy in copies.items()})
        return copies

    def _replace(self, new_by_old: Mapping[Tensor, Tensor]) -> None:
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            group["params"][:] = [new_by_old.get(each, each) for each in group["params"]]
        state.update({new: state.pop(old) for old, new in new_by_old.items() if old in state})


def _round_into(parameter: Tensor, copy: Tensor, box: Box, key: bytes) -> None:
    """Round this rank's box of `copy`, by draws for the elements' indices in the full tensor."""
    target, source = (local(each).detach().view(box.sizes or (1,)) for each in (parameter, copy))
    strides = [math.prod(parameter.shape[axis + 1 :]) for axis in range(source.ndim)]
    first, *others = (  # An element's index is a sum of one term for each axis.
        torch.arange(offset, offset + size, device=source.device).mul_(stride).int()
        for offset, size, stride in zip(box.offsets or (0,), source.shape, strides, strict=True)
    )
    rows = 1 + (_CPU_CHUNK if source.is_cpu else _GPU_CHUNK) // (1 + source[:1].numel())
    chunks = (torch.split(each, rows) for each in (first, source, target))
    for starts, values, out in zip(*chunks, strict=True):
        indices = functools.reduce(lambda sums, terms: sums[..., None] + terms, others, starts)
        noise = uniform(key, indices).mul_(1 << 16).int()
        # The carry rounds away from zero. It would turn some NaNs into zeros, so take a safe NaN.
        words = noise.add_(values.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32))
        out.view(torch.int16).copy_(words.bitwise_right_shift_(16))
    torch.autograd.graph.increment_version(parameter)
