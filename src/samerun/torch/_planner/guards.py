"""What a script may do to a whole model, but not to one that a plan has sharded unasked."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh

from samerun._compat.torch import core, distributed
from samerun.torch._gradients.backward import LossFunction
from samerun.torch._planner.blocks import ROOT
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.shards import is_dtensor
from samerun.torch._warnings import OnceWarner


class OrderGuard:
    """Fails a pass that runs other units than the profile did, where the ranks would hang."""

    def __init__(self, state: TrainingState, order: Sequence[str]) -> None:
        self._order = [unit for unit in order if unit != ROOT]
        self._to_come: list[str] | None = None
        for unit in set(self._order):
            hook = functools.partial(self._before_unit, unit)
            state.model.get_submodule(unit).register_forward_pre_hook(hook, prepend=True)

    def call(self, loss_fn: LossFunction, batch: object) -> object:
        self._to_come = self._order[::-1]
        try:
            result = loss_fn(batch)
            if self._to_come:
                raise _other_order(f"skips {self._to_come[-1]!r}")
            return result
        finally:
            self._to_come = None

    def _before_unit(self, unit: str, *_: object) -> None:
        if self._to_come is not None and not (self._to_come and self._to_come.pop() == unit):
            raise _other_order(f"runs {unit!r} out of turn")


def _other_order(what: str) -> ValueError:
    return ValueError(
        f"The plan shards the blocks that its `batch` has run, but this micro-batch {what}. Every "
        "rank must call them all. Skip the work inside a block's forward, or plan with a batch "
        "that skips a block, so that the blocks are not sharded by themselves."
    )


class ClippingWatch:
    """Warns if gradients are changed with the help of a collective, as by torch's own clipping."""

    def __init__(self, state: TrainingState, mesh: DeviceMesh, warner: OnceWarner) -> None:
        self._state, self._warner = state, warner
        self._counters = distributed.collective_counters(mesh.get_group())
        self._counts: list[int] | None = None
        self._samples: list[torch.Tensor] = []
        # A scaler's unscale_ does the same, and is exact.
        if not any(isinstance(each, torch.amp.GradScaler) for each in state.extras.values()):
            state.optimizer.register_step_pre_hook(self._check)

    def note_gradients(self) -> None:
        """Call after the run itself has changed them."""
        self._counts = [count() for count in self._counters]
        self._samples = self._sample()

    def _sample(self) -> list[torch.Tensor]:
        sharded = [p.grad for p in self._state.parameters().values() if is_dtensor(p.grad)]
        return [as_bytes(core.local(each).flatten()[:64]).clone() for each in sharded[-4:]]

    def _check(self, *_: object) -> None:
        samples, self._samples = self._samples, []
        has_sent = self._counts != [count() for count in self._counters]
        if has_sent and not all(map(torch.equal, samples, self._sample())):
            self._warner.warn(
                "clipped by torch",
                "The plan shards the gradients, and the loop has changed them by a sum across "
                "ranks, as torch's clip_grad_norm_ does. The weights then depend on the plan and "
                "on the number of ranks. Call run.clip_grad_norm() instead.",
            )
