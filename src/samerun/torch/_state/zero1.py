"""ZeRO-1, which is `shard_optimizer=True`.

Every rank holds the whole model and its gradients, but each parameter's optimizer state lives on
one rank, its owner. The owner updates the parameter and broadcasts it, so a step costs one more
transfer of the model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from samerun._compat.torch.core import register_first_step_post_hook
from samerun.torch._comm.communicator import Communicator
from samerun.torch._state.training_state import parameters_of

_ATTRIBUTE, _CALL = "_samerun_zero1", "optimizer.step"


def installed_partition(optimizer: Optimizer) -> Zero1Partition | None:
    """Return the partition that a `Run` has installed on this optimizer, if one has."""
    return getattr(optimizer, _ATTRIBUTE, None)


def owners_of(parameters: Sequence[torch.Tensor], ranks: int) -> list[int]:
    """Give each parameter, the largest first, to the rank that trains least so far."""
    owners, loads = [0] * len(parameters), [0] * ranks
    for index, parameter in sorted(enumerate(parameters), key=lambda p: -p[1].numel()):
        owner = owners[index] = loads.index(min(loads))
        if parameter.requires_grad:
            loads[owner] += parameter.numel()
    return owners


class Zero1Partition:
    """Assigns each parameter to a rank, and makes `step` update only this rank's parameters.

    The hooks on the user's optimizer stay when the `Run` is gone, since the optimizer's state on
    each rank remains partial.
    """

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self._optimizer, self._comm = optimizer, comm
        self._parameters = parameters_of(optimizer)
        self._owners = owners_of(self._parameters, comm.size)
        self._gradients: list[torch.Tensor | None] = []
        self._depth = 0  # A step() that calls super().step() runs the hooks twice.

    def owns(self, index: int) -> bool:
        """Say whether this rank owns the parameter with that index in the optimizer."""
        return index < len(self._owners) and self._owners[index] == self._comm.rank

    def install(self) -> None:
        """Drop the state that other ranks own, and hook into `step`."""
        for index, parameter in enumerate(self._parameters):
            if not self.owns(index):
                self._optimizer.state.pop(parameter, None)
        if installed_partition(self._optimizer) is None:
            setattr(self._optimizer, _ATTRIBUTE, self)
            self._optimizer.register_step_pre_hook(self._before_step)
            # Run first: a user's hook, such as an EMA, must see every parameter updated.
            register_first_step_post_hook(self._optimizer, self._after_step)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        if not self._depth:
            if any(map(callable, (*args[1:], *kwargs.values()))):
                raise ValueError(
                    "With shard_optimizer=True, optimizer.step() cannot take a closure. Call "
                    "run.backward() first, and then step() with no argument."
                )
            if len(parameters_of(optimizer)) != len(self._parameters):
                raise ValueError(
                    "The optimizer has been given more parameters since shard_optimizer=True "
                    "shared them out. Make all its groups before the Run, and unfreeze with "
                    "requires_grad_()."
                )
            self._gradients = [parameter.grad for parameter in self._parameters]
            for index, parameter in enumerate(self._parameters):
                if not self.owns(index):
                    parameter.grad = None  # Hidden, so that `step` skips it.
        self._depth += 1

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._broadcast_updates()

    def _broadcast_updates(self) -> None:
        """Give the hidden gradients back, and send each updated parameter from its owner."""
        comm, (gradients, self._gradients) = self._comm, (self._gradients, [])
        on_cpu: list[tuple[int, torch.Tensor]] = []  # Each with its owner.
        works = []
        for parameter, gradient, owner in zip(
            self._parameters, gradients, self._owners, strict=False
        ):
            parameter.grad = gradient
            if gradient is not None and comm.size > 1 and parameter.numel():
                # A flat view whatever the strides, so that nothing is copied.
                axes = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
                memory = parameter.detach().permute(axes).view(-1).view(torch.uint8)
                if memory.is_cpu:
                    on_cpu.append((owner, memory))
                else:
                    group = comm.group_for(memory.device)
                    works.append(
                        dist.broadcast(memory, group=group, group_src=owner, async_op=True)
                    )
        for work in works:
            comm.wait(_CALL, work, self._parameters[0].device.type)
        if on_cpu:  # Gloo runs two broadcasts at a time, which would leave most links idle.
            for transfer in comm.start_sharing(_CALL, on_cpu):
                comm.wait(_CALL, transfer)
