"""What a `Run` cannot make exact, found by each rank on its own before it waits for another."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samerun._compat import torch as compat
from samerun._errors import show
from samerun._loader.ahead import check_loader
from samerun._loader.loader import Loader
from samerun._world import World
from samerun.torch._comm.topology import Topology
from samerun.torch._state import zero1
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors.serialize import pack
from samerun.torch._tensors.shards import box_of, dimension_names, is_split, local


def check_objects(model: Any, optimizer: Any, loader: Any, extras: Any) -> None:
    """Refuse arguments of the wrong kind."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model={show(model)} is not a torch.nn.Module. Pass the model itself.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer={show(optimizer)} is not a torch.optim.Optimizer. Pass one; any further "
            "optimizers go in extras."
        )
    compat.check_run(model)
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise TypeError(f"extras={show(extras)} is not a dict by name, like {{'scheduler': s}}.")
    for name, extra in extras.items():
        if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
            raise TypeError(
                f"extras[{name!r}] is {show(extra)}, which cannot be checkpointed. Pass an object "
                "with state_dict() and load_state_dict()."
            )
    check_loader(loader, for_run=True)
    if loader._schedule.micro_batch_size is None:
        raise ValueError(
            "Run needs a loader with a micro_batch_size: micro-batches are what stays the same on "
            "any number of ranks. Pass micro_batch_size= to the Loader, the rows that one device "
            "takes at a time."
        )
    order = loader._order
    can_be_short = order.kind == "stream" or order.course.length % order.global_batch_size
    if order.last_batch == "pad" and (can_be_short or loader._feed.skips):
        warnings.warn(
            "With last_batch='pad', the loss function also gets the filler of an epoch's last "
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
            raise ValueError(f"{f'The module {name!r}' if name else 'The model'} {problem}")
    if type(state.optimizer).__name__ == "ZeroRedundancyOptimizer":
        raise ValueError(
            "ZeroRedundancyOptimizer is not supported. Pass the plain optimizer, and "
            "shard_optimizer=True."
        )
    _check_optimizer_is_the_models(state)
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
    """Refuse a way of sharding whose sums or saved parts this run could not follow."""
    if topology.ranks.rank == 0:  # The others may never need the writer.
        compat.check_checkpoints()
    groups = compat.fsdp_groups(state.modules().values())
    gathered = {id(each.sharded) for group in groups for each in group.parameters}
    for name, parameter in state.all_parameters().items():
        if is_split(parameter) and (
            why := _misplaced(parameter, topology, id(parameter) in gathered)
        ):
            raise ValueError(f"The parameter {name!r} is sharded (a DTensor), {why}")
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
    if shard_optimizer and state.is_sharded:
        raise ValueError(
            "shard_optimizer=True is for a model that every rank holds whole. This one is sharded, "
            "and so is its optimizer already: leave the option out."
        )
    if shard_optimizer:
        compat.check_shard_optimizer(state.optimizer)
        zero1.check_takes_some_tensors(state.optimizer)
    elif zero1.Owners.of(state.optimizer):
        raise ValueError(
            "An earlier Run has shared this optimizer's state out among the ranks. Pass "
            "shard_optimizer=True again, or a new optimizer."
        )
    for _, optimizer in state.optimizers():
        if any(map(is_split, zero1.parameters_of(optimizer))):
            zero1.check_takes_slices(optimizer, by_data_parallel=bool(groups))
            zero1.check_takes_mixed_layouts(optimizer)


def _misplaced(parameter: Any, topology: Topology, is_gathered: bool) -> str | None:
    if topology.mesh is None:
        return "but Run was given no mesh. Pass mesh=, the DeviceMesh that the model is sharded on."
    compat.check_dtensor(parameter)
    names, own = dimension_names(parameter), parameter.device_mesh
    places = [topology.places[rank] for rank in own.mesh.flatten().tolist()]
    sizes = {"dp": topology.dp.size, "tp": topology.tp_size}
    fits = all(sizes.get(name) == size for name, size in zip(names, own.shape, strict=False))
    others = [name for name in sizes if name not in names]
    is_aligned = all(getattr(p, n) == getattr(topology.place, n) for p in places for n in others)
    if not fits or not is_aligned or len(names) != own.ndim or ("dp" in names) != is_gathered:
        return (
            f"on {own}. Pass mesh['dp'] to fully_shard and mesh['tp'] to parallelize_module, and "
            "their whole mesh to Run."
        )
    is_plain = all(
        not placement.is_partial() and (name == "dp" or not compat.is_strided(placement))
        for name, placement in zip(names, parameter.placements, strict=True)
    )
    is_boxed = is_plain and box_of(parameter, topology.place).sizes == local(parameter).shape
    if (
        not is_boxed
        or parameter.is_complex()
        or (is_gathered and parameter.placements[0].is_replicate())
    ):
        return (
            f"as {parameter.dtype} with the placements {parameter.placements}, which Run cannot "
            "follow. Shard real tensors with fully_shard and the stock parallel styles."
        )
    return None


def _problem_of(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return (
            f"is wrapped in {type(module).__name__}, whose sum depends on the number of ranks. "
            "Run adds the gradients itself: remove the DDP wrapper, or pass its .module."
        )
    if _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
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
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
        problem = "has sparse gradients, whose sum has no fixed order. Pass it sparse=False."
        return problem if module.weight.requires_grad else None
    return None


def _check_optimizer_is_the_models(state: TrainingState) -> None:
    own = list(state.model.parameters())
    held = [p for group in state.optimizer.param_groups for p in group["params"]]
    # Master weights in a wider type are the one good reason to hold none of the model's.
    are_masters = bool(own) and all(p.itemsize <= 2 for p in own if p.requires_grad)
    if set(map(id, own)).isdisjoint(map(id, held)) and not are_masters:
        raise ValueError(
            "The optimizer holds none of the model's parameters, so the model would never change. "
            "Build it from model.parameters(), after moving the model to its device."
        )


def _check_can_be_saved(state: TrainingState) -> None:
    captured = state.capture()
    parts = {f"extras[{name!r}]": value for name, value in captured.pop("extras").items()}
    for name, part in {**captured, **parts}.items():
        try:
            pack({"part": part})
        except Exception as error:
            raise TypeError(
                f"The state of {name} cannot go into a checkpoint: {error}. Make its state_dict() "
                "return only tensors and values that pickle."
            ) from error


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test against a class without importing it: if it is not loaded, nothing is one."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
