"""Optimizer state that lives in host memory or in mapped files, and is stepped on the device.

A step takes the parameters with such state a part at a time: it fetches their state, steps them
with a copy of the optimizer, and puts the state back. The real step then does the rest, so hooks
and schedulers see one step. The kernels are the plain loop's, and so are the bits, provided that
the optimizer updates each parameter on its own. `Run` checks that.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._compat.torch.core import (
    local,
    optimizer_like,
    register_first_step_post_hook,
    replace_step,
)
from samerun._compat.torch.distributed import dtensor_like
from samerun.torch._tensors import mapped
from samerun.torch._tensors.plain import is_plain_tensor
from samerun.torch._tensors.shards import is_dtensor

SMALL_BYTES = 4096
"""A tensor of less stays on the device."""
_ATTRIBUTE = "_samerun_offload"


class Room(NamedTuple):
    """The bytes of a rank's state that the device and host memory take. Files get the rest."""

    device: int
    host: int
    folder: Path


def part_bytes(device_type: str) -> int:
    """Return the most bytes of parameters that are stepped together, unless one is larger."""
    return 1 << 20 if device_type == "cpu" else 128 << 20


def installed_offload(optimizer: Optimizer) -> Offload | None:
    return getattr(optimizer, _ATTRIBUTE, None)


class Offload:
    """Takes over an optimizer's `step`, for good. Create it before stochastic rounding does."""

    def __init__(self, optimizer: Optimizer, room: Room) -> None:
        self._optimizer, self._step = optimizer, optimizer.step
        self._room = self._left = room
        self._away: Any = WeakIdKeyDictionary()
        self._depth = 0  # A step() that calls super().step() runs the hooks twice.
        self._ending = contextlib.ExitStack()
        replace_step(optimizer, self._guarded_step)
        setattr(optimizer, _ATTRIBUTE, self)

    def place(self, value: Any) -> Any:
        """Return a new value of the state, in the nearest place that has room for it."""
        if not is_plain_tensor(local(value)) or (size := local(value).nbytes) < SMALL_BYTES:
            return value
        left, shard = self._left, local(value).detach()
        if size <= left.device:
            self._left = left._replace(device=left.device - size)
            return value
        if size <= left.host:
            self._left = left._replace(host=left.host - size)
            home = torch.empty_like(shard, device="cpu")
        else:
            home = mapped.empty_like(shard, left.folder)
        mapped.release(home.copy_(shard))
        placed = dtensor_like(value, home) if is_dtensor(value) else home
        self._away[placed] = True
        return placed

    def forget_places(self) -> None:
        """Call before placing a whole new state."""
        self._left = self._room

    def place_all(self) -> None:
        """Place the state that the optimizer has so far, unless a resume has done that."""
        if self._left == self._room:
            for state in self._optimizer.state.values():
                state.update({key: self.place(value) for key, value in state.items()})

    def load(self, saved: dict[str, Any], load: Callable[[dict[str, Any]], None]) -> None:
        """Call `load` without the tensors that are placed already, which it would copy."""
        near = {
            index: {key: None if self._is_away(value) else value for key, value in state.items()}
            for index, state in saved["state"].items()
        }
        load(saved | {"state": near})
        for old, new in zip(saved["param_groups"], self._optimizer.param_groups, strict=True):
            for index, parameter in zip(old["params"], new["params"], strict=True):
                for key, value in saved["state"].get(index, {}).items():
                    if self._is_away(value):
                        self._optimizer.state[parameter][key] = value

    def _is_away(self, value: object) -> bool:
        return isinstance(value, Tensor) and value in self._away

    def _guarded_step(self, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, *kwargs.values()))):
            raise ValueError(
                "The memory plan offloads the optimizer's state, so optimizer.step() cannot take a "
                "closure. Call run.backward() first, and then step() with no argument."
            )
        self._depth, optimizer = 0, self._optimizer
        # Added now, these hooks run closer to the step than all others.
        before = optimizer.register_step_pre_hook(self._before_step)
        with before, register_first_step_post_hook(optimizer, self._after_step), self._ending:
            return self._step(*args, **kwargs)

    def _before_step(self, _: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        optimizer = self._optimizer
        for group in optimizer.param_groups:
            stepped = [p for p in group["params"] if p.grad is not None]
            # The real step keeps one, since it may count its steps only in groups with a gradient.
            kept = sorted(stepped, key=lambda p: (self._needs_fetch(p), p.numel()))[:1]
            apart = [p for p in stepped if p is not kept[0] and self._needs_fetch(p)]
            for part in _parts(apart):
                settings = copy.deepcopy({k: v for k, v in group.items() if k != "params"})
                twin = optimizer_like(optimizer, [settings | {"params": part}], optimizer.state)
                with self._fetched(part):
                    twin.step(*args[1:], **kwargs)
            for parameter in apart:
                self._ending.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None  # Hidden, so that the real step skips it.
            self._ending.enter_context(self._fetched([p for p in kept if self._needs_fetch(p)]))

    def _after_step(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._ending.close()

    def _needs_fetch(self, parameter: Tensor) -> bool:
        """Say whether a parameter's state is off the device, or has yet to be placed."""
        state = self._optimizer.state.get(parameter)
        return not state or any(map(self._is_away, state.values()))

    @contextlib.contextmanager
    def _fetched(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Have the parameters' state on their device. A CPU works in the mapped files directly."""
        states = [self._optimizer.state[parameter] for parameter in parameters]
        before = [dict(state) for state in states]
        for parameter, state in zip(parameters, states, strict=True):
            for key, value in state.items():
                if self._is_away(value):
                    near = local(value).to(local(parameter).device)
                    state[key] = dtensor_like(value, near) if is_dtensor(value) else near
        yield
        for state, old in zip(states, before, strict=True):
            for key, value in state.items():
                if key not in old:
                    state[key] = self.place(value)
                elif self._is_away(old[key]):
                    state[key] = self._put_back(value, old[key])

    def _put_back(self, value: Any, home: Tensor) -> object:
        new, old = local(value), local(home)
        if not is_plain_tensor(new) or _form(new) != _form(old):
            return self.place(value)
        mapped.release(old.copy_(new.detach()) if new is not old else old)
        return home


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _parts(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    part: list[Tensor] = []
    size = 0
    for parameter in parameters:
        shard = local(parameter)
        if part and size + shard.nbytes > part_bytes(shard.device.type):
            yield part
            part, size = [], 0
        part.append(parameter)
        size += shard.nbytes
    if part:
        yield part
