"""Refusing an optimizer that cannot work on shards, or on the copies of stochastic rounding.

Under FSDP an optimizer sees slices of tensors, and under ZeRO-1 only some of the tensors. The
optimizer's class does not tell whether that changes its results: a fused kernel rounds the end of a
slice differently. So copies of the optimizer take a few steps on small tensors, once unsplit and
once split, and their results are compared bit for bit.
"""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from samerun._compat.torch import core, distributed
from samerun.torch._state import stochastic_rounding
from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._state.zero1 import installed_partition
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.shards import is_dtensor

_TRIAL_STEPS, _TRIAL_ROWS = 8, 128


def check_optimizers(state: TrainingState, shard_optimizer: bool, rounding: str) -> None:
    """Refuse optimizers that cannot work on shards, or cannot round as asked."""
    widens = rounding == "stochastic"
    if widens:
        _check_takes_copies(stochastic_rounding.bfloat16_optimizers(state))
    if shard_optimizer:
        check_takes_some_tensors(state.optimizer, widens=widens)
    has_fsdp = bool(distributed.fsdp_groups(state.modules().values()))
    for name, optimizer in state.optimizers():
        # ZeRO-1's hook would come first, and share the weights out before they are rounded.
        adds_zero1 = shard_optimizer and name == "optimizer" and not installed_partition(optimizer)
        if hasattr(optimizer, stochastic_rounding.ATTRIBUTE) and (adds_zero1 or not widens):
            raise ValueError(
                "An earlier Run has made this optimizer round stochastically. Pass the same "
                "rounding= and shard_optimizer= as to that Run, or a new optimizer."
            )
        if any(map(is_dtensor, parameters_of(optimizer))):
            check_takes_slices(optimizer, by_data_parallel=has_fsdp, widens=widens)
            check_takes_mixed_meshes(optimizer, widens=widens)


def _check_takes_copies(optimizers: Sequence[Optimizer]) -> None:
    """Refuse an optimizer that would go past the float32 copies in its `param_groups`."""
    if not optimizers:
        raise ValueError(
            "rounding='stochastic' is for bfloat16 weights, but no optimizer holds a bfloat16 "
            "parameter. Call model.to(torch.bfloat16) first, or leave the option out."
        )
    for optimizer in optimizers:
        held = set(map(id, parameters_of(optimizer)))
        for name, value in vars(optimizer).items():
            items = value if isinstance(value, list | tuple | set | dict) else [value]
            if name != "state" and any(id(i) in held or isinstance(i, Optimizer) for i in items):
                raise ValueError(
                    f"The optimizer {_describe(optimizer)} has parameters or another optimizer in "
                    f"its attribute {name!r}, where rounding='stochastic' cannot put float32 "
                    "copies. Use one that works from its param_groups, such as SGD or AdamW."
                )


def depends_on_slices(optimizer: Optimizer, *, by_data_parallel: bool, widens: bool) -> bool:
    # Tensor parallel's shard boundaries do not move with the data-parallel size, so there it is
    # enough that no slice affects another. FSDP's boundaries move, so rounding must not depend on
    # them. One row is shorter than a vector register, so it tests a kernel's scalar tail loop.
    slice_rows = 1 if by_data_parallel else _TRIAL_ROWS // 2
    return _differs_if_split(optimizer, slice_rows, widens, against_full_tensor=True)


def depends_on_other_tensors(optimizer: Optimizer, *, widens: bool) -> bool:
    return _differs_if_split(optimizer, _TRIAL_ROWS // 2, widens, against_full_tensor=False)


def check_takes_slices(optimizer: Optimizer, *, by_data_parallel: bool, widens: bool) -> None:
    """Refuse an optimizer whose result depends on the boundaries between shards."""
    if depends_on_slices(optimizer, by_data_parallel=by_data_parallel, widens=widens):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} gives other bits on slices of a tensor than on "
            "the whole, so with a sharded model its result would depend on the number of ranks. "
            "Use one that treats each element alike, such as SGD or AdamW without fused=True, on "
            "float32 parameters or on bfloat16 with rounding='stochastic'; or leave the model "
            "whole and pass shard_optimizer=True."
        )


def check_takes_mixed_meshes(optimizer: Optimizer, *, widens: bool) -> None:
    """Refuse an optimizer that fails on a group whose parameters are not all on one mesh.

    Tensor parallel produces such groups, and foreach or fused kernels may reject them.
    """
    for group in optimizer.param_groups:
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        # The smallest parameter of each mesh and dtype. One-element tensors mix with any mesh.
        smallest = {
            (p.device_mesh if is_dtensor(p) else None, p.dtype, p.numel() > 1): p
            for p in sorted(trainable, key=torch.numel, reverse=True)
        }
        if len({mesh for mesh, *_ in smallest}) < 2:
            continue
        chosen = set(map(id, smallest.values()))
        series = [
            [torch.ones_like(p, dtype=_stepped_dtype(p, widens))] * 2
            for p in trainable
            if id(p) in chosen
        ]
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


def check_takes_some_tensors(optimizer: Optimizer, *, widens: bool) -> None:
    """Refuse an optimizer whose update of one parameter depends on another parameter."""
    if depends_on_other_tensors(optimizer, widens=widens):
        raise ValueError(
            f"The optimizer {_describe(optimizer)} does not update each parameter on its own, so "
            "with shard_optimizer=True its result would depend on the number of ranks. Leave that "
            "option out, or use another optimizer."
        )


def _describe(optimizer: Optimizer) -> str:
    dtypes = sorted({str(p.dtype).removeprefix("torch.") for p in parameters_of(optimizer)})
    fused = "fused, " if any(group.get("fused") for group in optimizer.param_groups) else ""
    return f"{type(optimizer).__name__} ({fused}on {' and '.join(dtypes)})"


def _stepped_dtype(parameter: torch.Tensor, widens: bool) -> torch.dtype:
    """`widens` says that the optimizer steps float32 copies of its bfloat16 parameters."""
    return torch.float32 if widens and parameter.dtype == torch.bfloat16 else parameter.dtype


def _differs_if_split(
    optimizer: Optimizer, slice_rows: int, widens: bool, *, against_full_tensor: bool
) -> bool:
    """Cut a tensor into slices, and give half of them to each of two copies of the optimizer.

    Say whether the result differs from that of one copy with the full tensor, or all the slices.
    """
    generator = torch.Generator().manual_seed(0)
    random = torch.randn((1 + _TRIAL_STEPS, _TRIAL_ROWS, 7), generator=generator, device="cpu")
    # The last bits of an update show only in a parameter that is not much larger.
    random[0] *= torch.logspace(-9, 0, _TRIAL_ROWS, device="cpu")[:, None]
    for group in optimizer.param_groups:
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        for dtype, device in {(_stepped_dtype(p, widens), p.device) for p in trainable}:
            full = random.to(device, dtype)
            first, second = (torch.split(half, slice_rows, dim=1) for half in full.chunk(2, dim=1))
            both = [full] if against_full_tensor else [*first, *second]
            try:
                together = torch.cat(_step_a_copy(optimizer, group, both))
                apart = torch.cat(
                    _step_a_copy(optimizer, group, first) + _step_a_copy(optimizer, group, second)
                )
            except Exception:
                return True  # The optimizer needs a closure, or is tied to its real parameters.
            if not torch.equal(as_bytes(together), as_bytes(apart)):
                return True
    return False


def _step_a_copy(
    optimizer: Optimizer,
    group: dict[str, Any],
    series: Sequence[torch.Tensor | list[torch.Tensor]],
    steps: int = _TRIAL_STEPS,
) -> list[torch.Tensor]:
    """Step new parameters with a copy of the optimizer and `group`'s settings, and return them.

    Each of the `series` is a parameter's first value, followed by its gradient in each step.
    """
    parameters = [torch.nn.Parameter(each[0].clone()) for each in series]
    settings = copy.deepcopy({k: v for k, v in group.items() if k not in ("params", "param_names")})
    if settings.get("lr") is not None:  # A warm-up's rate near 0 would hide any difference.
        settings["lr"] += max(0.01 - float(settings["lr"]), 0)
    trial = core.optimizer_like(optimizer, [{**settings, "params": parameters}], defaultdict(dict))
    if isinstance(optimizer, torch.optim.Adagrad):  # Older releases make its state in __init__.
        start = optimizer.defaults["initial_accumulator_value"]
        trial.state = torch.optim.Adagrad(trial.param_groups, initial_accumulator_value=start).state
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        for number in range(1, 1 + steps):
            for parameter, each in zip(parameters, series, strict=True):
                parameter.grad = each[number].clone()
            trial.step()
    return [parameter.detach() for parameter in parameters]
