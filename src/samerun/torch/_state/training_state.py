"""Everything that training changes: the model, the optimizer, the extras and the generators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from samerun._compat.torch import fsdp_modules, uncompiled
from samerun._errors import ResumeError
from samerun._samples.batches import map_leaves
from samerun._samples.global_rng import loaded_generators
from samerun.torch._state.zero1 import Owners, parameters_of
from samerun.torch._tensors import digests as _digests
from samerun.torch._tensors.serialize import is_plain_tensor
from samerun.torch._tensors.shards import is_split, local


class TrainingState:
    """The user's objects, seen as one state."""

    def __init__(self, model: Module, optimizer: Optimizer, extras: Mapping[str, Any]) -> None:
        self.model, self.optimizer = uncompiled(model), optimizer
        self.extras = {name: uncompiled(extra) for name, extra in extras.items()}
        self._gathering = fsdp_modules(self.modules().values())
        self.is_sharded = any(map(is_split, self.all_parameters().values()))
        """Whether the model's passes and its state dict involve other ranks."""
        self.owners: Owners | None = None
        """Set if the optimizer's state is shared out by whole parameters."""

    @property
    def is_spread(self) -> bool:
        """Whether no rank has all of the state."""
        return self.is_sharded or self.owners is not None

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters().values())).device

    def modules(self) -> dict[str, Module]:
        """Return the modules of the model, and of extras such as a teacher, each once."""
        seen: set[Module] = set()
        found = dict(self.model.named_modules(seen))
        for name, extra in self.extras.items():
            if isinstance(extra, Module):
                found.update(extra.named_modules(seen, f"extras.{name}"))
        return found

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return the model's parameters, then any others that an optimizer holds."""
        for module in self._gathering:  # A forward pass alone leaves whole ones in their place.
            module.reshard()
        found: dict[str, torch.Tensor] = dict(self.model.named_parameters())
        seen = set(map(id, found.values()))
        for name, optimizer in self.optimizers():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    found[f"{name}[{index}]"] = parameter
        return found

    def all_parameters(self) -> dict[str, torch.Tensor]:
        """Return those of the extras too, which no optimizer may hold."""
        found = self.parameters()
        for name, extra in self.extras.items():
            if isinstance(extra, Module):
                found.update(extra.named_parameters(f"extras.{name}"))
        return found

    def wake_scalers(self) -> None:
        """Set up what a GradScaler would on its first loss, which an idle rank never computes."""
        for extra in self.extras.values():
            if isinstance(extra, torch.amp.GradScaler):
                extra.scale(torch.zeros((), device=self.device))

    def outline(self) -> dict[str, str]:
        """Describe what must be equal in two states for one to replace the other."""
        parameters = self.parameters()
        names = {id(parameter): name for name, parameter in parameters.items()}
        outline = {
            f"the model's {name}": f"{value.dtype} of shape {tuple(value.shape)}"
            for name, value in {**self.model.state_dict(), **parameters}.items()
            if isinstance(value, torch.Tensor)
        }
        outline["the optimizer"] = type(self.optimizer).__name__
        for number, group in enumerate(self.optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                outline[f"parameter {index} of the optimizer's group {number}"] = names[
                    id(parameter)
                ]
        return outline | {f"extras[{name!r}]": "present" for name in self.extras}

    def capture(self) -> dict[str, Any]:
        """Return the state. It shares its tensors with the live objects."""
        parameters = self.parameters()
        in_model = set(map(id, self.model.parameters()))
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "extras": {name: extra.state_dict() for name, extra in self.extras.items()},
            "parameters": {n: p.detach() for n, p in parameters.items() if id(p) not in in_model},
            # A loop that zeroes its gradients in place, or not at every step, goes on from them.
            "gradients": {n: p.grad for n, p in parameters.items() if p.grad is not None},
        }

    def apply(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        _load(self.optimizer, state["optimizer"])
        for name, extra in self.extras.items():
            try:
                _load(extra, state["extras"][name])
            except Exception as error:
                raise ResumeError(
                    f"extras[{name!r}] could not load its saved state: {type(error).__name__}: "
                    f"{error}. Build it as it was built when the state was saved."
                ) from error
        for name, parameter in self.parameters().items():
            if name in state["parameters"]:
                parameter.detach().copy_(state["parameters"][name])
            gradient = state["gradients"].get(name)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)

    def digests(self) -> dict[str, str]:
        """Return a quick digest of each part that a loop's own code might change."""
        groups = [{**group, "params": None} for group in self.optimizer.param_groups]
        parts = {"the model": self.model.state_dict(), "the optimizer": groups}
        parts |= {f"extras[{name!r}]": extra.state_dict() for name, extra in self.extras.items()}
        return {name: _digests.of_value(self._own(part)) for name, part in parts.items()}

    def _own(self, part: Any) -> Any:
        return map_leaves(local, part) if self.is_sharded else part

    def optimizers(self) -> Iterator[tuple[str, Optimizer]]:
        yield "optimizer", self.optimizer
        for name, extra in self.extras.items():
            if isinstance(extra, Optimizer):
                yield f"extras.{name}", extra


def capture_generators(device: torch.device) -> dict[str, Any]:
    """Return the states of the global generators, the device's included."""
    states = {generator.name: generator.get_state() for generator in loaded_generators()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_generators(states: Mapping[str, Any], device: torch.device) -> None:
    for generator in loaded_generators():
        generator.set_state(states[generator.name])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def overwritten(old: Any, new: Any) -> Any:
    """Return `new`, in the memory of `old` if that is a like tensor: the user may hold it."""
    if not (is_plain_tensor(old) and is_plain_tensor(new)) or 0 in old.stride():
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    old.detach().copy_(new)
    return old


def _load(target: Any, saved: Any) -> None:
    if not isinstance(target, Optimizer) or not saved.keys() >= {"state", "param_groups"}:
        target.load_state_dict(saved)
        return
    # Loading replaces the groups. A loop that sets its learning rate may hold the old ones.
    groups = target.param_groups
    target.load_state_dict(saved)
    uses = Counter(id(value) for group in groups for value in group.values())
    for group, loaded in zip(groups, target.param_groups, strict=True):
        own = {key: value for key, value in group.items() if uses[id(value)] == 1}
        values = {key: overwritten(own.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(values)
    target.param_groups = groups
    # An optimizer casts what it loads to its parameter's type: fp32 moments of bf16 weights too.
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters_of(target), strict=True):
        for key, value in saved["state"].get(index, {}).items():
            cast = target.state.get(parameter, {}).get(key)
            if torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
                target.state[parameter][key] = value.to(cast.device)
