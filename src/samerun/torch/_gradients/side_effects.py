"""What a forward pass may change in a model besides its gradients, and what it may not.

BatchNorm's running statistics depend on the order of the micro-batches, and no rank sees all
micro-batches. So each one starts from the statistics at the step's start, and its update is
recorded. All ranks then replay the updates in order, in float64. A single rank does the same, so
the result does not depend on the number of ranks; it is within rounding of the plain loop's.

Spectral norm's vectors depend on the weights alone. So each micro-batch starts from the step's
values of them too, and the step keeps what the first one has left.

A change of a parameter or of any other buffer would differ by rank, and is refused. Detecting such
changes costs one copy and one comparison of the other buffers in each step.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.module import register_module_forward_pre_hook

from samerun._compat.torch import core
from samerun.torch._gradients.phases import Phase
from samerun.torch._gradients.portable import PortableTensor
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import as_bytes

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class BatchNormEffect(NamedTuple):
    """All running statistics and batch counters, concatenated, after one micro-batch."""

    values: NDArray[np.floating]
    counters: NDArray[np.int64]


class BufferEffects(NamedTuple):
    """What one rank's passes have done to the buffers, by the index of the pass."""

    batch_norm: dict[int, BatchNormEffect]
    spectral_norm: dict[int, dict[int, PortableTensor]]  # The vectors that changed, by number.
    start: str  # The digest of the vectors that they started from.


def require_one_start(by_rank: Sequence[BufferEffects]) -> None:
    """The replay makes the ranks' vectors equal again, so no checkpoint would show such a drift."""
    if len({each.start for each in by_rank}) > 1:
        raise ValueError(
            "Spectral norm's vectors differ between the ranks. A forward pass in training mode "
            "changes them, even under no_grad, so one has run on only some ranks, as to draw "
            "samples. Put the module in eval mode for it, or run it on every rank."
        )


class BufferReplay:
    """Lets each pass of a step start from the step's buffers, and updates them once at its end."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], kept: Container[int | None]) -> None:
        """Of the `kept` passes that change one of spectral norm's vectors, the earliest sets it."""
        self._batch_norms, self._kept = BatchNormReplay(modules), kept
        self.vectors = {
            (prefix, key): module.get_buffer(key)
            for prefix, module in modules.items()
            for key in core.spectral_norm_buffers(module)
        }
        """Spectral norm's, by the names of their module and buffer. It updates them in place."""
        self._saved = [vector.clone() for vector in self.vectors.values()]
        self._recorded: dict[int, list[torch.Tensor]] = {}

    def end_pass(self, index: int) -> None:
        """Record the effects of a pass, and undo them."""
        self._batch_norms.record(index)
        if index in self._kept:
            self._recorded[index] = [vector.clone() for vector in self.vectors.values()]
        self.undo()

    def undo(self) -> None:
        self._batch_norms.undo()
        if self.vectors:
            core.foreach_copy(list(self.vectors.values()), self._saved)

    def effects(self) -> BufferEffects:
        changed = {
            index: {
                number: PortableTensor.of(vector)
                for number, vector in enumerate(vectors)
                if not torch.equal(vector, self._saved[number])
            }
            for index, vectors in self._recorded.items()
        }
        return BufferEffects(self._batch_norms.effects(), changed, digests.of_tensors(self._saved))

    def replay(self, by_rank: Sequence[BufferEffects]) -> None:
        self._batch_norms.replay({i: e for each in by_rank for i, e in each.batch_norm.items()})
        changed = {i: e for each in by_rank for i, e in each.spectral_norm.items()}
        vectors = list(self.vectors.values())
        for index in sorted(changed, reverse=True):
            for number, value in changed[index].items():
                vectors[number].copy_(value.on_cpu())


class BatchNormReplay:
    """Records and replays the BatchNorm updates of one step."""

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self._norms = {name: each for name, each in modules.items() if _tracks_statistics(each)}
        norms: list[Any] = list(self._norms.values())
        self._momenta = [norm.momentum for norm in norms]
        self._values = [value for norm in norms for value in (norm.running_mean, norm.running_var)]
        self._counters = [norm.num_batches_tracked for norm in norms]
        self._saved = [tensor.clone() for tensor in (*self._values, *self._counters)]
        self._recorded: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def record(self, index: int) -> None:
        """Record the statistics as a micro-batch has left them."""
        if self._values:
            self._recorded[index] = self._flat()

    def undo(self) -> None:
        """Put the statistics back to those at the start of the step."""
        if self._values:
            core.foreach_copy([*self._values, *self._counters], self._saved)

    def effects(self) -> dict[int, BatchNormEffect]:
        """Return each micro-batch's effect, or refuse a module whose updates cannot be replayed."""
        effects = {index: _on_host(*record) for index, record in self._recorded.items()}
        if not effects:
            return effects
        start, norm_of = _on_host(*self._flat()), self._norm_of_each_value()
        uncounted: set[int] = set()  # The modules whose values moved while their counter did not.
        for values, counters in effects.values():
            moved = (values != start.values) & ~np.isnan(start.values)
            uncounted.update(norm_of[moved & (counters == start.counters)[norm_of]].tolist())
        for index, (name, norm) in enumerate(self._norms.items()):
            watched = *self._values[2 * index : 2 * index + 2], self._counters[index]
            current = map(core.buffers_in(norm).get, _STATISTICS)
            is_replaced = any(map(operator.is_not, watched, current))
            if is_replaced or index in uncounted:
                raise ValueError(
                    f"The module {name!r} ({type(norm).__name__}) does not update its statistics "
                    "as BatchNorm does, so they cannot be kept equal across ranks. Update them in "
                    "place and add 1 to num_batches_tracked each time, or use torch's BatchNorm."
                )
        return effects

    def replay(self, effects: Mapping[int, BatchNormEffect]) -> None:
        """Apply the effects of all the step's micro-batches, in their order."""
        if not effects:
            return
        norm_of = self._norm_of_each_value()
        cumulative = np.array([momentum is None for momentum in self._momenta])[norm_of]
        decay = 1 - np.array([momentum or 0 for momentum in self._momenta], np.float64)
        start, first_counters = _on_host(*self._flat())
        start = start.astype(np.float64)
        values, counters = start, first_counters
        for _, (after, counters_after) in sorted(effects.items()):
            # After its calls, a micro-batch has left `weight * start + batch_terms`. Put the values
            # replayed so far in place of `start`. Without a momentum, it is a cumulative mean.
            calls = counters_after - first_counters
            weight = np.array([d**k for d, k in zip(decay.tolist(), calls.tolist(), strict=True)])
            seen, total = counters[norm_of], np.maximum(counters + calls, 1)[norm_of]
            with np.errstate(all="ignore"):  # A run that diverges has infinite statistics.
                moving = weight[norm_of] * (values - start) + after
                batch_terms = after * counters_after[norm_of] - start * first_counters[norm_of]
                updated = np.where(cumulative, (values * seen + batch_terms) / total, moving)
            values, counters = np.where(calls[norm_of] > 0, updated, values), counters + calls
        device, sizes = self._values[0].device, [value.numel() for value in self._values]
        core.foreach_copy(self._values, torch.split(torch.from_numpy(values).to(device), sizes))
        core.foreach_copy(self._counters, torch.from_numpy(counters).to(device).unbind())

    def _norm_of_each_value(self) -> NDArray[np.int64]:
        """Return, for each element of the statistics, the index of its module."""
        sizes = [value.numel() for value in self._values]
        return np.repeat(np.arange(len(sizes)) // 2, sizes)

    def _flat(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.cat(self._values), torch.stack(self._counters)


class SideEffectWatch:
    """Detects changes to parameters and buffers during one step. Create it before the passes."""

    def __init__(
        self,
        modules: Mapping[str, torch.nn.Module],
        parameters: Mapping[str, torch.Tensor],
        phase: Phase,
        replayed: BufferReplay,
    ) -> None:
        self._modules, self._vectors = modules, replayed.vectors
        self._frozen = {name: p for name, p in parameters.items() if name not in phase.trainable}
        self._phase = phase
        summed = set(map(id, parameters.values()))
        self._unsummed = {
            f"{prefix}.{key}": parameter
            for prefix, module in modules.items()
            for key, parameter in core.parameters_in(module).items()
            if parameter is not None and id(parameter) not in summed
        }
        watched = {**parameters, **self._unsummed}
        self._versions = [(name, p, core.version_of(p)) for name, p in watched.items()]
        self._copies = {key: buffer.detach().clone() for key, buffer in self._watched_buffers()}

    def refusing_unknown_spectral_norm(self) -> contextlib.AbstractContextManager[object]:
        """Wrap the passes. Catches a network of which the run was given only the optimizer."""
        if self._phase.optimizer_name is None:
            return contextlib.nullcontext()
        known = set(self._modules.values())
        owned = {id(p) for module in known for p in core.parameters_in(module).values()}
        # A global hook slows every module, so a lone temperature or bias does not set one.
        if all(id(p) in owned or p.ndim < 2 for p in self._phase.parameters.values()):
            return contextlib.nullcontext()

        def refuse(module: torch.nn.Module, inputs: object) -> None:
            if module.training and core.spectral_norm_buffers(module) and module not in known:
                raise ValueError(
                    "The loss function runs spectral norm in a module that the Run does not know, "
                    "so its vectors would differ between ranks and be lost in a restart. Pass the "
                    "module in extras, beside its optimizer."
                )

        return register_module_forward_pre_hook(refuse)

    def check(self, *, is_alone: bool) -> None:
        for name, parameter, version in self._versions:
            if core.version_of(parameter) != version:
                raise ValueError(
                    f"The parameter {name!r} changed inside the loss function, which each rank "
                    "runs on other rows. Change it between steps instead. For an embedding, drop "
                    "max_norm= and renormalise after optimizer.step()."
                )
        for name, parameter in self._unsummed.items():
            if parameter.grad is not None:
                raise ValueError(
                    f"The parameter {name!r} has a gradient, but is neither the model's nor held "
                    "by an optimizer that the Run knows, so each rank has its own. Add its "
                    "optimizer to extras, or freeze it with requires_grad_(False)."
                )
        if unfrozen := [name for name, p in self._frozen.items() if p.grad is not None]:
            problem = (
                f"The parameter {unfrozen[0]!r} was frozen when backward() was called, but has got "
                "a gradient, which several ranks cannot sum. Call requires_grad_() before "
                "backward(), and not inside the loss function."
            )
            if not is_alone:
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=1)
        for prefix, key in self._changed_buffers():
            name = f"{prefix}.{key}".lstrip(".")
            if key not in core.non_persistent_buffers(self._modules[prefix]):
                raise ValueError(
                    f"The buffer {name!r} changed in a forward pass. The ranks run different "
                    "passes, and only BatchNorm's statistics and spectral norm's vectors can be "
                    "kept equal. Update it after backward(), as from run.sums, or put its module "
                    "in eval mode."
                )
            warnings.warn(
                f"The non-persistent buffer {name!r} changed in a forward pass. It is neither kept "
                "equal across ranks nor saved. That is harmless for a cache; if results depend on "
                "its history, update it between steps instead.",
                stacklevel=1,
            )

    def _changed_buffers(self) -> list[tuple[str, str]]:
        now, before = dict(self._watched_buffers()), self._copies
        alike = [k for k in now if k in before and _signature(now[k]) == _signature(before[k])]
        # Copy all answers to the host at once, since each copy synchronizes the GPU.
        answers = [(_comparable(now[key]) == _comparable(before[key])).all() for key in alike]
        if len({answer.device for answer in answers}) > 1:
            answers = [answer.cpu() for answer in answers]
        equal = torch.stack(answers).tolist() if answers else []
        same = {key for key, is_equal in zip(alike, equal, strict=True) if is_equal}
        return [key for key in {**before, **now} if key not in same]

    def _watched_buffers(self) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
        for prefix, module in self._modules.items():
            for key, buffer in core.buffers_in(module).items():
                if buffer is None or self._vectors.get((prefix, key)) is buffer:
                    continue
                if not (key in _STATISTICS and _tracks_statistics(module)):
                    yield (prefix, key), buffer


def _signature(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor's bits as the widest integers that fit, so that NaN equals NaN."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    raw = as_bytes(tensor.detach())
    is_aligned = raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if is_aligned else raw


def _tracks_statistics(module: torch.nn.Module) -> bool:
    return core.is_batch_norm(module) and all(
        core.buffers_in(module).get(key) is not None for key in _STATISTICS
    )


def _on_host(values: torch.Tensor, counters: torch.Tensor) -> BatchNormEffect:
    # NumPy has no bfloat16, and float32 holds every narrower float exactly.
    exact = values if values.dtype == torch.float64 else values.float()
    return BatchNormEffect(exact.numpy(force=True), counters.numpy(force=True))
