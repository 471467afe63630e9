"""Finding NaN and infinity in gradients and checkpoints, at the cost of one read of each."""

from __future__ import annotations

import cmath
from collections.abc import Mapping, Sequence

import torch

from samerun._compat.torch.core import foreach_norm, local
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors.plain import is_plain_tensor

TOPIC = "not finite"
"""The `OnceWarner` topic of a gradient that is not finite."""


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Name the tensors that hold NaN or infinity on this rank."""
    return [name for name, tensor in tensors.items() if not _is_finite(local(tensor).detach())]


def look_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Quickly test that all tensors are finite. A total that overflows also gives False."""
    if tensors and not tensors[0].is_cpu:
        return cmath.isfinite(torch.stack(list(foreach_norm(tensors))).sum().item())
    return cmath.isfinite(sum([tensor.sum().item() for tensor in tensors]))


def is_left_to_a_scaler(state: TrainingState) -> bool:
    """Say whether a GradScaler will skip steps that overflow, and can still lower its scale."""
    for extra in state.extras.values():
        if not isinstance(extra, torch.nn.Module | torch.optim.Optimizer):
            saved = extra.state_dict()  # A wrapper, such as timm's, returns its scaler's.
            if isinstance(saved, Mapping) and saved.keys() >= {"scale", "backoff_factor"}:
                return bool(saved["scale"] >= 1)
    return False


def _is_finite(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    if not (is_plain_tensor(tensor) and is_inexact and tensor.itemsize > 1):
        return True  # It cannot hold NaN, or cannot be tested.
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
