"""Refusing what a `Run` cannot make exact. Each rank checks alone, before it waits for another.

Under FSDP an optimizer sees slices of tensors, and under ZeRO-1 only some of the tensors. The
optimizer's class does not tell whether that changes its results: a fused kernel rounds the end of a
slice differently. So copies of the optimizer take a few steps on small tensors, once unsplit and
once split, and their results are compared bit for bit.
"""

from __future__ import annotations

import copy
import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun._compat.torch import core, distributed
from samerun._errors import show
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._world import World
from samerun.torch._comm.topology import Topology, has_telling_names, roles_of, unknown_dimensions
from samerun.torch._state import stochastic_rounding
from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._state.zero1 import installed_partition
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.serialize import pack
from samerun.torch._tensors.shards import box_of, dimension_names, is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_TRIAL_STEPS, _TRIAL_ROWS = 8, 128


def check_objects(model: object, optimizer: object, extras: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model={show(model)} is not a torch.nn.Module. Pass the model itself.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer={show(optimizer)} is not a torch.optim.Optimizer. Pass one; any further "
            "optimizers go in extras."
        )
    core.check_run(model)
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise TypeError(f"extras={show(extras)} is not a dict by name, like {{'scheduler': s}}.")
    for name, extra in extras.items():
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise TypeError(
                f"extras[{name!r}] is {show(extra)}, which cannot be checkpointed. Pass an object "
                "with state_dict() and load_state_dict()."
            )


def check_runs_loader(loader: Loader) -> None:
    check_loader(loader, for_run=True)
    loader_core = core_of(loader)
    if loader_core.schedule.micro_batch_size is None:
        raise ValueError(
            "Run needs a loader with a micro_batch_size: micro-batches are what stays the same on "
            "any number of ranks. Pass micro_batch_size= to the Loader, the rows that one device "
            "takes at a time."
        )
    order = loader_core.order
    if order.last_batch == "pad" and (order.can_be_short or loader_core.reader.skips_bad_rows):
        warnings.warn(
            "With last_batch='pad', the loss function also gets the padding of an epoch's last "
            "batch and of skipped rows, so those samples count twice. Run copes with a short "
            "batch: pass 'keep'.",
            stacklevel=3,
        )


def check_loader_world(loader: Loader, world: World) -> None:
    if loader.world != world:
        raise ValueError(
            f"The loader serves {loader.world}, but this process is {world}. Leave out world=, and "
            "if you start the process group yourself, do so before making the loader."
        )


def check_state(state: TrainingState) -> None:
    """Refuse a model or optimizer whose results would depend on the number of ranks."""
    for name, module in state.modules().items():
        if (problem := _problem_of(module)) is not None:
            subject = f"The module {name!r}" if name else "The model"
            raise ValueError(f"{subject} {problem}")
    if type(state.optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise ValueError(
            "ZeroRedundancyOptimizer is not supported. Pass the plain optimizer, and "
            "shard_optimizer=True."
        )
    weights, held = list(state.model.parameters()), parameters_of(state.optimizer)
    # Allow an optimizer that holds wider master copies of a half-precision model's weights.
    are_masters = bool(weights) and all(p.itemsize <= 2 for p in weights if p.requires_grad)
    if set(map(id, weights)).isdisjoint(map(id, held)) and not are_masters:
        raise ValueError(
            "The optimizer holds none of the model's parameters, so the model would never change. "
            "Build it from model.parameters(), after moving the model to its device."
        )
    parameters = state.parameters()
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(
                f"The parameter {name!r} has no values yet. Load the weights, or run a lazy module "
                "once, before making the Run."
            )
    if len(devices := {str(parameter.device) for parameter in parameters.values()}) > 1:
        raise ValueError(
            f"The parameters are on several devices ({', '.join(sorted(devices))}). Move them all "
            "to the one that samerun.torch.init() returns."
        )
    _check_can_be_saved(state)


def check_sharding(state: TrainingState, topology: Topology, shard_optimizer: bool) -> None:
    """Refuse sharding under which the run could not sum gradients exactly or save the state."""
    if topology.comm.rank == 0:  # Other ranks may never write a checkpoint.
        distributed.check_checkpoints()
    groups = distributed.fsdp_groups(state.modules().values())
    under_fsdp = {id(each.sharded) for group in groups for each in group.parameters}
    if topology.mesh is not None and not has_telling_names(topology.mesh):
        count = len(set(roles_of(topology.mesh)) - {"tp"})
        if not any(_fsdp_dimensions(p.sharded) == count for g in groups for p in g.parameters):
            raise unknown_dimensions(topology.mesh)
    first_of_kind: dict[object, tuple[str, DTensor]] = {}
    for name, p in state.all_parameters().items():
        if is_dtensor(p):
            sharding = id(p.device_mesh), p.placements, id(p) in under_fsdp
            first_of_kind.setdefault((sharding, p.dtype, p.shape, local(p).shape), (name, p))
    for name, parameter in first_of_kind.values():
        if problem := _sharding_problem(parameter, topology, id(parameter) in under_fsdp):
            raise ValueError(f"The parameter {name!r} is sharded (a DTensor), {problem}")
    for group in groups:
        if group.is_offloaded:
            raise ValueError("Run cannot sum gradients that FSDP offloads. Drop offload_policy=.")
        if group.fills_unused:
            raise ValueError(
                "set_reduce_scatter_unused_params() gives unused parameters a gradient that the "
                "plain loop does not. Remove the call: Run copes with unused parameters."
            )
    if unused := sorted({name for group in groups for name in group.reduction_settings}):
        warnings.warn(
            f"FSDP's {' and '.join(unused)} will have no effect: Run takes the gradients before "
            "FSDP reduces them, and divides their sum by the loss function's count. Remove the "
            "call, and scale or edit the gradients after run.backward().",
            stacklevel=1,
        )
    if shard_optimizer and state.has_dtensors():
        raise ValueError(
            "shard_optimizer=True is for a model that every rank holds whole. This one is sharded, "
            "and so is its optimizer already: leave the option out."
        )
    if shard_optimizer:
        core.check_shard_optimizer(state.optimizer)
    elif installed_partition(state.optimizer):
        raise ValueError(
            "An earlier Run has shared this optimizer's state out among the ranks. Pass "
            "shard_optimizer=True again, or a new optimizer."
        )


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


def _fsdp_dimensions(parameter: torch.Tensor) -> int:
    """Return how many mesh dimensions `fully_shard` was given. Hybrid sharding replicates first."""
    return 2 if is_dtensor(parameter) and parameter.placements[0].is_replicate() else 1


def _sharding_problem(parameter: DTensor, topology: Topology, is_under_fsdp: bool) -> str | None:
    """Return the end of a sentence that says what is wrong with a DTensor, if anything is."""
    if topology.mesh is None:
        return "but Run was given no mesh. Pass mesh=, the DeviceMesh that the model is sharded on."
    distributed.check_dtensor(parameter)
    names = dimension_names(parameter)
    if not _is_submesh(parameter, topology) or ("shard" in names) != is_under_fsdp:
        return (
            f"on {parameter.device_mesh}. Pass mesh['dp'] to fully_shard and mesh['tp'] to "
            "parallelize_module, and their whole mesh to Run. For hybrid sharding, pass both "
            "data-parallel dimensions to fully_shard."
        )
    has_known_placements = all(
        not placement.is_partial() and not distributed.is_strided(placement)
        if name == "tp"
        else not placement.is_partial() and placement.is_replicate() == (name == "replica")
        for name, placement in zip(names, parameter.placements, strict=True)
    )
    if (
        not has_known_placements
        or box_of(parameter, topology.coordinate).sizes != local(parameter).shape
        or parameter.is_complex()
    ):
        return (
            f"as {parameter.dtype} with the placements {parameter.placements}, which Run cannot "
            "follow. Shard real tensors with fully_shard and the stock parallel styles, and name "
            "the tensor-parallel dimension 'tp'."
        )
    return None


def _is_submesh(parameter: DTensor, topology: Topology) -> bool:
    """Say whether a DTensor's mesh is the run's mesh, or this rank's slice of that mesh."""
    names, mesh = dimension_names(parameter), parameter.device_mesh
    sizes = [getattr(topology.coordinates[-1], name) + 1 for name in names]
    if list(mesh.shape) != sizes or len(set(names)) < len(names):
        return False
    indices = itertools.product(*map(range, sizes))
    expected = [topology.coordinate._replace(**dict(zip(names, i, strict=True))) for i in indices]
    return [topology.coordinates[rank] for rank in mesh.mesh.flatten().tolist()] == expected


def _problem_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return (
            f"is wrapped in {type(module).__name__}, whose sum depends on the number of ranks. "
            "Run adds the gradients itself: remove the DDP wrapper, or pass its .module."
        )
    # Avoid importing FSDP: if the script has not imported it, no module is an instance.
    fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    if isinstance(module, fsdp1):
        return "is wrapped in FullyShardedDataParallel. Use fully_shard, or the unwrapped model."
    if isinstance(module, torch.jit.ScriptModule):
        return (
            "is TorchScript, which changes its kernels after a few calls, at a step that depends "
            "on the number of ranks. Pass the plain module, or one from torch.compile."
        )
    if isinstance(module, nn.SyncBatchNorm):
        return (
            "is a SyncBatchNorm, whose statistics depend on the number of ranks. Use BatchNorm, "
            "which sees one micro-batch on any number, or GroupNorm."
        )
    is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    if is_sparse and module.weight.requires_grad:
        return "has sparse gradients, whose sum has no fixed order. Pass it sparse=False."
    return None


def _check_can_be_saved(state: TrainingState) -> None:
    captured = state.capture()
    parts = {name: part for name, part in captured.items() if name != "extras"}
    parts |= {f"extras[{name!r}]": part for name, part in captured["extras"].items()}
    for name, part in parts.items():
        try:
            pack({"part": part})
        except Exception as error:
            raise TypeError(
                f"The state of {name} cannot go into a checkpoint: {error}. Make its state_dict() "
                "return only tensors and values that pickle."
            ) from error


def check_takes_slices(
    optimizer: Optimizer, *, by_data_parallel: bool, widens: bool = False
) -> None:
    """Refuse an optimizer whose result depends on the boundaries between shards."""
    # Tensor parallel's shard boundaries do not move with the data-parallel size, so there it is
    # enough that no slice affects another. FSDP's boundaries move, so rounding must not depend on
    # them. One row is shorter than a vector register, so it tests a kernel's scalar tail loop.
    slice_rows = 1 if by_data_parallel else _TRIAL_ROWS // 2
    if _differs_if_split(optimizer, slice_rows, widens, against_full_tensor=True):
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
    if _differs_if_split(optimizer, _TRIAL_ROWS // 2, widens, against_full_tensor=False):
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
    trial = object.__new__(type(optimizer))
    # A scheduler sets `step` on the instance, to a wrapper that would step the original.
    copied = {name: value for name, value in vars(optimizer).items() if name != "step"}
    vars(trial).update(copied | core.empty_hook_tables(optimizer), state=defaultdict(dict))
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
