"""Everything that training changes: the model, the optimizer, the extras and the generators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch.nn import Module
from torch.optim import Optimizer

from samerun._compat.torch.core import buffers_in, non_persistent_buffers, uncompiled
from samerun._compat.torch.distributed import fsdp_modules, gradients_to_keep_alive
from samerun._compat.torch.loading import load_optimizer, load_state_dict
from samerun._errors import ResumeError
from samerun._run_folder.manifest import FileRecord
from samerun._samples.global_rng import loaded_generators
from samerun.torch._state.offload import installed_offload
from samerun.torch._tensors.plain import overwrite
from samerun.torch._tensors.shards import is_dtensor

GeneratorStates = dict[str, object]
"""The states of the global generators, by library or device type."""

_BuffersByModule = dict[tuple[str, str], torch.Tensor | None]


class SavedState(TypedDict):
    """The keys are a stored format. Only a checkpoint has `outline` and `generators`."""

    model: dict[str, object]
    optimizer: dict[str, Any]
    extras: dict[str, object]
    parameters: dict[str, torch.Tensor]
    """The parameters that an optimizer holds and the model does not."""
    gradients: dict[str, torch.Tensor]
    """Needed by a loop that zeroes its gradients in place, or accumulates them across steps."""
    outline: NotRequired[dict[str, str]]
    generators: NotRequired[GeneratorStates]
    replicas: NotRequired[dict[str, Any]]


class TrainingState:
    def __init__(self, model: Module, optimizer: Optimizer, extras: Mapping[str, Any]) -> None:
        self.model, self.optimizer = uncompiled(model), optimizer
        self.extras = {name: uncompiled(extra) for name, extra in extras.items()}
        self._fsdp_modules = fsdp_modules(self.modules().values())
        self._kept_gradients: list[torch.Tensor | None] = []
        self.options: dict[str, object] = {}
        """Those of `Replicas`, which a resume must repeat. A `Run` has none."""

    def has_dtensors(self) -> bool:
        return any(map(is_dtensor, self.all_parameters().values()))

    @property
    def device(self) -> torch.device:
        self.reshard()
        first = next(self.model.parameters(), None)
        return (next(iter(self.parameters().values())) if first is None else first).device

    def extra_modules(self) -> dict[str, Module]:
        """Return the extras that are modules, such as a teacher, by their names in a checkpoint."""
        return {f"extras.{name}": e for name, e in self.extras.items() if isinstance(e, Module)}

    def modules(self) -> dict[str, Module]:
        """Return all submodules of the model and of the extras, each once."""
        seen: set[Module] = set()
        found = dict(self.model.named_modules(seen))
        for prefix, extra in self.extra_modules().items():
            found.update(extra.named_modules(seen, prefix))
        return found

    def optimizers(self) -> Iterator[tuple[str, Optimizer]]:
        yield "optimizer", self.optimizer
        for name, extra in self.extras.items():
            if isinstance(extra, Optimizer):
                yield f"extras.{name}", extra

    def reshard(self) -> None:
        """Free FSDP's gathered parameters, which a forward pass without backward leaves behind."""
        for module in self._fsdp_modules:
            module.reshard()

    def parameters(self) -> dict[str, torch.Tensor]:
        """Return the model's parameters, then any others that an optimizer holds."""
        self.reshard()
        found: dict[str, torch.Tensor] = dict(self.model.named_parameters())
        seen = set(map(id, found.values()))
        for name, optimizer in self.optimizers():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in seen:
                    seen.add(id(parameter))
                    found[f"{name}[{index}]"] = parameter
        return found

    def all_parameters(self) -> dict[str, torch.Tensor]:
        """Return `parameters()`, plus the extras' parameters that no optimizer holds."""
        found = self.parameters()
        for prefix, extra in self.extra_modules().items():
            found.update(extra.named_parameters(prefix))
        return found

    def init_scalers(self) -> None:
        """Initialize each GradScaler now. It does so on its first loss, which idle ranks lack."""
        for extra in self.extras.values():
            if isinstance(extra, torch.amp.GradScaler):
                extra.scale(torch.zeros((), device=self.device))

    def outline(self) -> dict[str, str]:
        """Return the names, shapes and dtypes that must match for a saved state to be loaded."""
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
                position = f"parameter {index} of the optimizer's group {number}"
                outline[position] = names[id(parameter)]
        return outline | {f"extras[{name!r}]": "present" for name in self.extras}

    def settle(self, call: str) -> dict[Path, FileRecord]:
        """All ranks call this before a checkpoint. It returns finished files to link into that."""
        return {}

    def capture(self) -> SavedState:
        """Return the state. It shares its tensors with the live objects."""
        parameters = self.parameters()
        in_model = set(map(id, self.model.parameters()))
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "extras": {name: extra.state_dict() for name, extra in self.extras.items()},
            "parameters": {n: p.detach() for n, p in parameters.items() if id(p) not in in_model},
            "gradients": {n: p.grad for n, p in parameters.items() if p.grad is not None},
        }

    def apply(self, state: SavedState) -> None:
        load_state_dict(self.model, state["model"])
        if offload := installed_offload(self.optimizer):
            offload.load(state["optimizer"], lambda saved: load_into(self.optimizer, saved))
        else:
            load_into(self.optimizer, state["optimizer"])
        for name, extra in self.extras.items():
            try:
                load_into(extra, state["extras"][name])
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
        self.keep_gradients_alive(self.parameters().values())

    def keep_gradients_alive(self, parameters: Iterable[torch.Tensor]) -> None:
        """Call this after setting `.grad` to a DTensor, which an old torch may otherwise empty."""
        self._kept_gradients = gradients_to_keep_alive(parameters)

    def named_parts(self) -> dict[str, object]:
        """Return each part that a script might change, keyed by the name that warnings use."""
        groups = [{**group, "params": None} for group in self.optimizer.param_groups]
        extras = {f"extras[{name!r}]": extra.state_dict() for name, extra in self.extras.items()}
        return {"the model": self.model.state_dict(), "the optimizer": groups, **extras}

    def non_persistent_buffers(self) -> _BuffersByModule:
        """Return the buffers that no `state_dict` holds, keyed by (module name, buffer name)."""
        return {
            (prefix, key): buffers_in(module).get(key)
            for prefix, module in self.modules().items()
            for key in sorted(non_persistent_buffers(module))
        }

    def set_non_persistent_buffers(self, values: _BuffersByModule) -> None:
        modules = self.modules()
        for (prefix, key), value in values.items():
            buffers = buffers_in(modules[prefix])
            buffers[key] = overwrite(buffers.get(key), value)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def capture_generators(device: torch.device) -> GeneratorStates:
    """Return the states of the global generators, the device's included."""
    states = {generator.name: generator.get_state() for generator in loaded_generators()}
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore_generators(states: GeneratorStates, device: torch.device) -> None:
    for generator in loaded_generators():
        generator.set_state(states[generator.name])
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def load_into(target: Any, saved: Any) -> None:
    if isinstance(target, Module) and isinstance(saved, Mapping):
        load_state_dict(target, saved)
        return
    if not isinstance(target, Optimizer) or not saved.keys() >= {"state", "param_groups"}:
        target.load_state_dict(saved)
        return
    # Loading replaces the groups, but a loop that sets its learning rate may hold the old ones.
    groups = target.param_groups
    load_optimizer(target, saved)
    uses = Counter(id(value) for group in groups for value in group.values())
    for group, loaded in zip(groups, target.param_groups, strict=True):
        # A tensor that several groups share cannot take a different value for each.
        unshared = {key: value for key, value in group.items() if uses[id(value)] == 1}
        values = {key: overwrite(unshared.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(values)
    target.param_groups = groups
    # Loading casts to the parameter's dtype, which would round the fp32 moments of bf16 weights.
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters_of(target), strict=True):
        for key, value in saved["state"].get(index, {}).items():
            loaded = target.state.get(parameter, {}).get(key)
            if torch.is_tensor(value) and torch.is_tensor(loaded) and loaded.dtype != value.dtype:
                target.state[parameter][key] = value.to(loaded.device)
