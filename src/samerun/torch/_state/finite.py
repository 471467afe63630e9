"""Finding NaN and infinity in gradients and checkpoints, at the cost of one read of each."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Mapping

import torch

from samerun._compat.torch.core import foreach_largest, local
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import mapped
from samerun.torch._tensors.gpu import fetch_later
from samerun.torch._tensors.plain import is_plain_tensor

TOPIC = "not finite"
"""The `OnceWarner` topic of a gradient that is not finite."""


def not_finite(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Name the tensors that hold NaN or infinity on this rank."""
    return [name for name, tensor in tensors.items() if not _is_finite(local(tensor).detach())]


def start_search(tensors: Mapping[str, torch.Tensor]) -> Callable[[], list[str]]:
    """Start `not_finite` of gradients, which may then change. The result waits for the names."""
    names, shards = list(tensors), list(map(local, tensors.values()))
    if not shards or shards[0].is_cpu:
        looks_finite = cmath.isfinite(sum([shard.sum().item() for shard in shards]))
        found = [] if looks_finite else not_finite(tensors)
        return lambda: found
    names = [name for name, shard in zip(names, shards, strict=True) if shard.numel()]
    if not names:
        return list
    fetch = fetch_later(torch.stack(foreach_largest([each for each in shards if each.numel()])))
    return lambda: [n for n, x in zip(names, fetch().tolist(), strict=True) if not math.isfinite(x)]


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
    is_finite = cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())
    mapped.release(tensor)
    return is_finite
