"""ZeRO-1, the layout of `shard_optimizer=True`.

Every rank holds the whole model and its gradients, but each parameter's optimizer state lives on
one rank, its owner. The owner updates the parameter and broadcasts it, so a step costs one more
transfer of the model.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from samerun._compat.torch.core import register_first_step_post_hook
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.layout import Layout, SavedTensors, read_full
from samerun.torch._state.training_state import (
    CapturedState,
    SavedState,
    TrainingState,
    parameters_of,
)
from samerun.torch._tensors import serialize
from samerun.torch._tensors.serialize import Packed

_ATTRIBUTE = "_samerun_zero1"
_OPTIMIZER_STATE = re.compile(r"optimizer(?:\..*)?\.state\.(\d+)\.")


class Zero1Layout(Layout):
    _is_partitioned = True

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        super().__init__(state, topology)
        optimizer = state.optimizer
        self._partition = installed_partition(optimizer) or Zero1Partition(optimizer, topology.dp)

    def _packer(self, call: str) -> Callable[[], Packed]:
        """Each rank writes its own optimizer state, and rank 0's structure refers to all of it."""
        structures = self._comm.on_all(call, lambda: self._pack_optimizer_state().structure)
        others: dict[int, object] = {}
        for structure in structures[1:]:
            others |= serialize.unpack_references(structure)["optimizer"]["state"]

        def pack_own() -> Packed:
            if self._comm.rank > 0:
                return self._pack_optimizer_state()
            saved = self.state.for_checkpoint()
            if others:
                merged = saved["optimizer"]["state"] | others
                saved["optimizer"]["state"] = dict(sorted(merged.items()))
            return serialize.pack(saved)

        return pack_own

    def _pack_optimizer_state(self) -> Packed:
        own = {"optimizer": {"state": self.state.optimizer.state_dict()["state"]}}
        return serialize.pack(own, unnamed=f"other.rank{self._comm.rank}")

    def _writes(self, tensor: torch.Tensor) -> bool:
        return True  # A rank packs only what no other does.

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        def read(name: str) -> torch.Tensor | None:
            match = _OPTIMIZER_STATE.match(name)
            if match and not self._partition.owns(int(match[1])):
                return None
            return read_full(saved, name)

        return read

    def apply(self, saved: SavedState) -> None:
        by_index = saved["optimizer"]["state"].items()
        saved["optimizer"]["state"] = {i: each for i, each in by_index if self._partition.owns(i)}
        super().apply(saved)

    def synchronize(self, *, is_resumed: bool) -> None:
        super().synchronize(is_resumed=is_resumed)
        self._partition.install()

    def _adopt(self, received: CapturedState) -> None:
        if installed_partition(self.state.optimizer):
            # An earlier Run has partitioned it, so rank 0 has only the state of its own parameters.
            received["optimizer"]["state"] = self.state.optimizer.state_dict()["state"]
        super()._adopt(received)


def installed_partition(optimizer: Optimizer) -> Zero1Partition | None:
    """Return the partition that a `Run` has installed on this optimizer, if one has."""
    return getattr(optimizer, _ATTRIBUTE, None)


class Zero1Partition:
    """Gives each of an optimizer's parameters an owner, and makes `step` update only its own.

    It works through hooks on the user's optimizer. They stay when the `Run` is gone, since the
    optimizer's state is partial from then on.
    """

    def __init__(self, optimizer: Optimizer, comm: Communicator) -> None:
        self._optimizer, self._comm = optimizer, comm
        self._parameters = parameters_of(optimizer)
        self._owners = [0] * len(self._parameters)
        loads = [0] * comm.size
        for index, parameter in sorted(enumerate(self._parameters), key=lambda p: -p[1].numel()):
            owner = self._owners[index] = loads.index(min(loads))
            if parameter.requires_grad:
                loads[owner] += parameter.numel()
        self._gradients: list[torch.Tensor | None] = []
        self._depth = 0  # A step() that calls its base class's runs the hooks twice.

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
            # The user's own hooks, such as one that averages weights, must find them all updated.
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
            self._hide_others_gradients(optimizer)
        self._depth += 1

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._broadcast_updates()

    def _hide_others_gradients(self, optimizer: Optimizer) -> None:
        if len(parameters_of(optimizer)) != len(self._parameters):
            raise ValueError(
                "The optimizer has been given more parameters since shard_optimizer=True shared "
                "them out. Make all its groups before the Run, and unfreeze with requires_grad_()."
            )
        self._gradients = [parameter.grad for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            if not self.owns(index):
                parameter.grad = None

    def _broadcast_updates(self) -> None:
        """Give the hidden gradients back, and send each updated parameter from its owner."""
        gradients, self._gradients, works = self._gradients, [], []
        for parameter, gradient, owner in zip(
            self._parameters, gradients, self._owners, strict=False
        ):
            parameter.grad = gradient
            if gradient is not None and self._comm.size > 1 and parameter.numel():
                memory = _bytes_in_memory_order(parameter)
                group = self._comm.group_for(memory.device)
                works.append(dist.broadcast(memory, group=group, group_src=owner, async_op=True))
        for work in works:
            self._comm.wait("optimizer.step", work, self._parameters[0].device.type)


def _bytes_in_memory_order(parameter: torch.Tensor) -> torch.Tensor:
    """Return a flat view whatever the strides, so that nothing is copied."""
    axes = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.detach().permute(axes).view(-1).view(torch.uint8)
