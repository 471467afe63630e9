"""The model as it is at the start of a round: measuring a turn's change, and undoing it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from samerun._compat.torch import core
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import as_bytes, is_plain_tensor, overwrite
from samerun.torch._warnings import OnceWarner

Shapes = dict[str, tuple[int, ...]]


def as_tensors(flat: torch.Tensor, shapes: Shapes) -> dict[str, torch.Tensor]:
    """Return views of a flat tensor, one for each parameter."""
    parts = torch.split(flat, [math.prod(shape) for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return it in a type that sums of many changes fit in."""
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float32 if is_inexact else torch.double)
    )


def buffers_of(state: TrainingState) -> dict[str, tuple[torch.nn.Module, str]]:
    """Return each buffer's module, and its key there."""
    return {
        f"{prefix}.{key}".lstrip("."): (module, key)
        for prefix, module in state.modules().items()
        for key in core.buffers_in(module)
    }


class Weights:
    def __init__(self, state: TrainingState, warner: OnceWarner) -> None:
        parameters, self._state, self._warner = state.parameters(), state, warner
        self.parameters, self.modules = list(parameters.values()), state.modules()
        self.shapes = {name: tuple(p.shape) for name, p in parameters.items() if p.requires_grad}
        if not self.shapes:
            raise ValueError("All parameters are frozen, so nothing can be trained. Unfreeze one.")
        self._trained = [parameters[name] for name in self.shapes]
        self._memory = [parameter.detach() for parameter in self._trained]
        self.start = self.flat()
        """x: the trained parameters, laid end to end."""
        self._start_views = list(as_tensors(self.start, self.shapes).values())
        trained = set(map(id, self._trained))
        others = {name: p for name, p in state.all_parameters().items() if id(p) not in trained}
        self._frozen = [(name, p, _mark_of(p)) for name, p in others.items()]
        self._extras = {
            name: digests.of_value(extra.state_dict())
            for name, extra in state.extras.items()
            if not isinstance(extra, torch.nn.Module | torch.optim.Optimizer)
        }
        self._flags: list[tuple[object, str, bool]]
        self._flags = [(each, "training", each.training) for each in self.modules.values()]
        self._flags += [(each, "requires_grad", each.requires_grad) for each in self.parameters]
        self._places = buffers_of(state)
        self._live = {name: core.buffers_in(m)[key] for name, (m, key) in self._places.items()}
        self.buffers = {n: b.detach().clone() for n, b in self._live.items() if is_plain_tensor(b)}
        """Their values at the start."""

    def flat(self) -> torch.Tensor:
        return widened(torch.cat([each.detach().reshape(-1) for each in self._trained]))

    def set(self, flat: torch.Tensor) -> None:
        views = self._start_views if flat is self.start else as_tensors(flat, self.shapes).values()
        core.foreach_copy(self._memory, list(views))
        torch.clear_autocast_cache()

    def check_the_rest(self) -> None:
        """Look for a change to what is neither averaged nor put back."""
        for name, parameter, mark in self._frozen:
            if _mark_of(parameter) != mark:
                raise ValueError(
                    f"A replica's turn has changed the untrained parameter {name!r}, and the next "
                    "replica on that rank would see that. Change it between two rounds."
                )
        extras, self._extras = self._extras, {}  # They may be large, so only after the first turn.
        for name, digest in extras.items():
            if digests.of_value(self._state.extras[name].state_dict()) != digest:
                self._warner.warn(
                    "extras",
                    f"extras[{name!r}] has changed in a replica's turn. Each rank runs other "
                    "turns, so its state depends on the ranks. Change it between rounds.",
                )

    def changes_of_buffers(self) -> dict[str, torch.Tensor]:
        """Return x - y, on the CPU, for each buffer that a turn has changed."""
        changes = {}
        for name, (module, key) in self._places.items():
            now, old = core.buffers_in(module)[key], self.buffers.get(name)
            if old is None or now is None:
                if now is self._live[name]:
                    continue
            elif torch.equal(as_bytes(now), as_bytes(old)):
                continue
            if key in core.non_persistent_buffers(module):
                self._warner.warn(
                    "buffer",
                    f"The non-persistent buffer {name!r} changed in a replica's turn. It is "
                    "neither averaged nor put back. That is harmless for a cache; if results "
                    "depend on its history, make it persistent.",
                )
            elif old is not None and now is not None and now.shape == old.shape:
                changes[name] = (widened(old) - widened(now.detach())).cpu()
            else:
                raise ValueError(
                    f"The buffer {name!r} got another shape in a replica's turn, so it cannot be "
                    "averaged. Give it its final shape before Replicas(...), or make it "
                    "non-persistent if it is a cache."
                )
        return changes

    def undo(self) -> None:
        for parameter, memory in zip(self._trained, self._memory, strict=True):
            parameter.data = memory  # An optimizer may have assigned to `.data`.
        self.set(self.start)
        for owner, attribute, flag in self._flags:
            if getattr(owner, attribute) != flag:
                setattr(owner, attribute, flag)
        for name, (module, key) in self._places.items():
            if key not in core.non_persistent_buffers(module):
                core.buffers_in(module)[key] = live = self._live[name]
                overwrite(live, self.buffers.get(name))


def _mark_of(parameter: torch.Tensor) -> tuple[int, int]:
    return core.version_of(parameter), parameter.data_ptr()


def buffers_after(
    start: Mapping[str, torch.Tensor], mean_changes: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return the averaged buffers. A counter's mean is rounded to the nearest whole number."""
    values = {}
    for name, change in mean_changes.items():
        old = start[name].cpu()
        value = widened(old) - change
        is_inexact = old.is_floating_point() or old.is_complex()
        values[name] = (value if is_inexact else value.round()).to(old.dtype)
    return values
