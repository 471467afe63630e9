"""Refusing optimizers whose result would depend on how their state is divided among the ranks.

Under FSDP an optimizer sees slices of tensors, and under ZeRO-1 only some of the tensors. Its name
does not tell whether that is exact: a fused kernel rounds the end of a slice differently. So a copy
of it takes a few steps on small tensors, together and apart, and the bits are compared.
"""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from samerun._compat.torch.core import empty_hook_tables
from samerun.torch._state.training_state import parameters_of
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.shards import is_dtensor

_TRIAL_STEPS, _TRIAL_ROWS = 8, 128

# A parameter's first value, followed by its gradient in each step.
_Series = torch.Tensor | list[torch.Tensor]


def check_takes_slices(optimizer: Optimizer, *, by_data_parallel: bool) -> None:
    """Refuse an optimizer whose result depends on the boundaries between shards."""
    # The boundaries of tensor parallel are the same at every data-parallel size, so there it is
    # enough that no slice affects another. FSDP's move, so its rounding must not depend on them
    # either. One row is shorter than a vector register, so a kernel treats it all as a slice's end.
    slice_rows = 1 if by_data_parallel else _TRIAL_ROWS // 2
    if _differs_apart(optimizer, slice_rows, against_full_tensor=True):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} gives other bits on slices of a tensor than on "
            "the whole, so with a sharded model its result would depend on the number of ranks. "
            "Use one that treats each element alike, such as SGD or AdamW on float32 parameters "
            "without fused=True; or leave the model whole and pass shard_optimizer=True."
        )


def check_takes_mixed_meshes(optimizer: Optimizer) -> None:
    """Refuse an optimizer that fails on a group whose parameters are not all on one mesh.

    Tensor parallel leaves such groups, and kernels that take a list of tensors may reject them.
    """
    for group in optimizer.param_groups:
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        # The smallest of each kind. torch lets a plain tensor of one element mix with any mesh.
        smallest = {
            (p.device_mesh if is_dtensor(p) else None, p.dtype, p.numel() > 1): p
            for p in sorted(trainable, key=torch.numel, reverse=True)
        }
        if len({mesh for mesh, *_ in smallest}) < 2:
            continue
        chosen = set(map(id, smallest.values()))
        series = [[torch.ones_like(p)] * 2 for p in trainable if id(p) in chosen]
        try:
            _step_a_copy(optimizer, group, series, steps=1)
        except Exception as error:
            raise ValueError(
                f"The optimizer {_describe(optimizer)} cannot step a group of parameters that are "
                "not all sharded on the same mesh, as after parallelize_module. Pass it "
                "foreach=False (on a GPU the default is True) and no fused=True, or give the "
                "parameters of each mesh, and the plain ones, a group of their own. "
                f"Its error was: {error}"
            ) from error


def check_takes_some_tensors(optimizer: Optimizer) -> None:
    """Refuse an optimizer that updates one parameter by what it knows of another."""
    if _differs_apart(optimizer, _TRIAL_ROWS // 2, against_full_tensor=False):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} does not update each parameter on its own, so "
            "with shard_optimizer=True its result would depend on the number of ranks. Leave that "
            "option out, or use another optimizer."
        )


def _describe(optimizer: Optimizer) -> str:
    dtypes = sorted({str(p.dtype).removeprefix("torch.") for p in parameters_of(optimizer)})
    fused = "fused, " if any(group.get("fused") for group in optimizer.param_groups) else ""
    return f"{type(optimizer).__name__} ({fused}on {' and '.join(dtypes)})"


def _differs_apart(optimizer: Optimizer, slice_rows: int, *, against_full_tensor: bool) -> bool:
    """Cut a tensor into slices, and give half of them to each of two copies of the optimizer.

    Say whether they end with other bits than one copy that has the full tensor, or all the slices.
    """
    generator = torch.Generator().manual_seed(0)
    random = torch.randn((1 + _TRIAL_STEPS, _TRIAL_ROWS, 7), generator=generator, device="cpu")
    # The last bits of an update show only in a parameter that is not much larger.
    random[0] *= torch.logspace(-9, 0, _TRIAL_ROWS, device="cpu")[:, None]
    for group in optimizer.param_groups:
        for dtype, device in {(p.dtype, p.device) for p in group["params"] if p.requires_grad}:
            full = random.to(device, dtype)
            first, second = (torch.split(half, slice_rows, dim=1) for half in full.chunk(2, dim=1))
            both = [full] if against_full_tensor else [*first, *second]
            try:
                together = torch.cat(_step_a_copy(optimizer, group, both))
                apart = torch.cat(
                    _step_a_copy(optimizer, group, first) + _step_a_copy(optimizer, group, second)
                )
            except Exception:
                return True  # It needs a closure, or cannot step any parameters but its own.
            if not torch.equal(as_bytes(together), as_bytes(apart)):
                return True
    return False


def _step_a_copy(
    optimizer: Optimizer,
    group: dict[str, Any],
    series: Sequence[_Series],
    steps: int = _TRIAL_STEPS,
) -> list[torch.Tensor]:
    """Return new parameters, after a copy of the optimizer has stepped them as it would `group`."""
    parameters = [torch.nn.Parameter(each[0].clone()) for each in series]
    settings = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    if settings.get("lr") is not None:  # A warm-up starts at or near 0, which would hide it all.
        settings["lr"] += max(0.01 - float(settings["lr"]), 0)
    trial = object.__new__(type(optimizer))
    # A scheduler sets `step` on the instance, to a wrapper that would step the original.
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(trial).update(own | empty_hook_tables(optimizer), state=defaultdict(dict))
    trial.param_groups = [{**settings, "params": parameters}]
    if isinstance(optimizer, torch.optim.Adagrad):  # Older releases make its state in __init__.
        start = optimizer.defaults["initial_accumulator_value"]
        trial.state = torch.optim.Adagrad(trial.param_groups, initial_accumulator_value=start).state
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        for number in range(1, 1 + steps):
            for parameter, each in zip(parameters, series, strict=True):
                parameter.grad = each[number].clone()
            trial.step()
    return [parameter.detach() for parameter in parameters]
