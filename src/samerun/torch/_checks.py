"""Refusing what a `Run` cannot make exact. Each rank checks alone, before it waits for another."""

from __future__ import annotations

import itertools
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from samerun._compat.torch import core, distributed
from samerun._errors import show
from samerun._loader.loader import Loader, check_loader, core_of
from samerun._workers import process
from samerun._world import World
from samerun.torch._comm.topology import Topology, has_telling_names, roles_of, unknown_dimensions
from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._state.zero1 import installed_partition
from samerun.torch._tensors.serialize import pack
from samerun.torch._tensors.shards import box_of, dimension_names, is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def refuse_in_worker(call: str) -> None:
    if process.is_worker:
        raise RuntimeError(
            f"{call} was called in a loader's worker process, which imports the modules that "
            "define your data set and so runs their top-level code. Move the training code "
            'into a function, and call that under `if __name__ == "__main__":`.'
        )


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


def check_runs_loader(loader: Loader, who: str = "Run") -> None:
    check_loader(loader, for_run=True)
    loader_core = core_of(loader)
    if loader_core.schedule.micro_batch_size is None:
        raise ValueError(
            f"{who} needs a loader with a micro_batch_size: micro-batches are what stays the same "
            "on any number of ranks. Pass micro_batch_size= to the Loader, the rows that one "
            "device takes at a time."
        )
    order = loader_core.order
    if order.last_batch == "pad" and (order.can_be_short or loader_core.reader.skips_bad_rows):
        warnings.warn(
            "With last_batch='pad', the loss function also gets the padding of an epoch's last "
            f"batch and of skipped rows, so those samples count twice. {who} copes with a short "
            "batch: pass 'keep'.",
            stacklevel=3,
        )


def check_loader_world(loader: Loader, world: World) -> None:
    if loader.world != world:
        raise ValueError(
            f"The loader serves {loader.world}, but this process is {world}. Leave out world=, and "
            "if you start the process group yourself, do so before making the loader."
        )


def check_modules(modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        if (problem := _problem_of(module)) is not None:
            subject = f"The module {name!r}" if name else "The model"
            raise ValueError(f"{subject} {problem}")


def check_state(state: TrainingState) -> None:
    """Refuse a model or optimizer whose results would depend on the number of ranks."""
    check_modules(state.modules())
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
            raise ValueError(
                "Run cannot sum gradients that FSDP offloads. Drop offload_policy=. To offload the "
                "optimizer's state, use samerun.torch.plan_memory."
            )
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
