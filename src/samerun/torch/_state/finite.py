"""Finding NaN and infinity in gradients and checkpoints, at the cost of one read of each."""

from __future__ import annotations

import cmath
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samerun._compat import torch as compat
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors.serialize import is_plain_tensor

TOPIC = "not finite"


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Name the tensors of which this rank's part holds NaN or infinity."""
    parts = {name: compat.local(tensor).detach() for name, tensor in tensors.items()}
    return [name for name, part in parts.items() if _can_be_tested(part) and not _is_finite(part)]


def look_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Test many tensors at once. Finite values whose total overflows also give False."""
    if tensors and not tensors[0].is_cpu:
        return cmath.isfinite(torch.stack(list(compat.norm_of_each(tensors))).sum().item())
    return cmath.isfinite(sum([tensor.sum().item() for tensor in tensors]))


def is_left_to_a_scaler(state: TrainingState) -> bool:
    """Say whether a GradScaler will skip this step, and can still hope for a smaller scale."""
    for extra in state.extras.values():
        if not isinstance(extra, torch.nn.Module | torch.optim.Optimizer):
            saved: Any = extra.state_dict()  # A wrapper, such as timm's, passes its scaler's on.
            if isinstance(saved, Mapping) and saved.keys() >= {"scale", "backoff_factor"}:
                return bool(saved["scale"] >= 1)
    return False


def _can_be_tested(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_plain_tensor(tensor) and is_inexact and tensor.itemsize > 1


def _is_finite(tensor: torch.Tensor) -> bool:
    return cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
