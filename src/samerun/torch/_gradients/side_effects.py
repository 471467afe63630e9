"""Refusing a loss function that changes the model in a way that the ranks cannot keep equal.

Each rank runs it on other rows. Gradients are summed and BatchNorm's statistics are replayed, but a
change of a parameter or of any other buffer would differ by rank. Finding those costs one copy and
one comparison of those buffers in each step.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping

import torch

from samerun._compat.torch.core import buffers_in, non_persistent_buffers, parameters_in, version_of
from samerun.torch._gradients.batchnorm import STATISTICS, tracks_statistics
from samerun.torch._tensors.plain import as_bytes


class SideEffectWatch:
    """Watches a model through one step, in which the gradients of `parameters` are summed."""

    def __init__(
        self, modules: Mapping[str, torch.nn.Module], parameters: Mapping[str, torch.Tensor]
    ) -> None:
        self._modules = modules
        summed = set(map(id, parameters.values()))
        self._unsummed = {
            f"{prefix}.{key}": parameter
            for prefix, module in modules.items()
            for key, parameter in parameters_in(module).items()
            if parameter is not None and id(parameter) not in summed
        }
        self._versions = [
            (n, p, version_of(p)) for n, p in {**parameters, **self._unsummed}.items()
        ]
        self._copies = {key: buffer.detach().clone() for key, buffer in self._watched_buffers()}

    def check(self) -> None:
        for name, parameter, version in self._versions:
            if version_of(parameter) != version:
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
        for prefix, key in self._changed_buffers():
            name = f"{prefix}.{key}".lstrip(".")
            if key not in non_persistent_buffers(self._modules[prefix]):
                raise ValueError(
                    f"The buffer {name!r} changed in a forward pass. Each rank sees other rows, so "
                    "it would drift apart; only BatchNorm's statistics can be kept equal. Update "
                    "it between steps, outside the loss function, or put its module in eval mode."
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
        # One transfer for all the answers: each would make a GPU wait.
        answers = [(_comparable(now[key]) == _comparable(before[key])).all() for key in alike]
        if len({answer.device for answer in answers}) > 1:
            answers = [answer.cpu() for answer in answers]
        equal = torch.stack(answers).tolist() if answers else []
        same = {key for key, is_equal in zip(alike, equal, strict=True) if is_equal}
        return [key for key in {**before, **now} if key not in same]

    def _watched_buffers(self) -> Iterator[tuple[tuple[str, str], torch.Tensor]]:
        for prefix, module in self._modules.items():
            for key, buffer in buffers_in(module).items():
                if buffer is not None and not (key in STATISTICS and tracks_statistics(module)):
                    yield (prefix, key), buffer


def _signature(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bits, in which NaN equals NaN, as the widest integers that fit."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    raw = as_bytes(tensor.detach())
    is_aligned = raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if is_aligned else raw
