"""Giving every rank its state: from a checkpoint, however that was sharded, or from rank 0."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from samerun._compat import torch as compat
from samerun._errors import ResumeError
from samerun.torch._agreement import differences
from samerun.torch._checkpoints.format import Contents
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import TrainingState, overwritten
from samerun.torch._state.zero1 import Owners, parameters_of
from samerun.torch._tensors.digests import as_bytes
from samerun.torch._tensors.serialize import Packed, pack, unpack
from samerun.torch._tensors.shards import box_of, dimension_names, is_split, like, local

_CALL = "Run()"
_OF_A_PARAMETER = re.compile(r"(.*\.state\.(\d+)\.).*")


def load(topology: Topology, state: TrainingState, path: Path) -> dict[str, Any]:
    """Put this rank's part of a checkpoint into `state`, and return its generators' states."""
    contents, parameters = Contents(path), state.parameters()
    present = pack(state.capture()).tensors if state.is_sharded else {}
    layouts = present | {f"gradients.{name}": value for name, value in parameters.items()}
    for prefix, optimizer in state.optimizers():
        layouts |= {f"{prefix}.state.{i}.": p for i, p in enumerate(parameters_of(optimizer))}

    def fetch(name: str) -> torch.Tensor | None:
        match, shape = _OF_A_PARAMETER.fullmatch(name), contents.shape(name)
        is_shared_out = match and name.startswith("optimizer.")
        if match and is_shared_out and state.owners and not state.owners.is_mine(int(match[2])):
            return None
        layout = layouts.get(name, layouts.get(match[1]) if match else None)
        if layout is None and name.startswith("extras.") and state.is_sharded:
            layout = _namesake(name, parameters)
        if layout is None or not is_split(layout) or tuple(layout.shape) != shape:
            return contents.read(name, (0,) * len(shape), shape)
        box = box_of(layout, topology.coordinate)
        return like(layout, contents.read(name, box.offsets, box.sizes).to(layout.device))

    saved = unpack(contents.structure, fetch, state.device)
    if other := differences(saved["outline"], state.outline(), "in the checkpoint", "now"):
        raise ResumeError(
            f"Cannot continue from {path}, which was saved by another model, optimizer or extras: "
            f"{other}. Restore what differs, or give this run a new folder."
        )
    if state.owners is not None:
        states = saved["optimizer"]["state"]
        saved["optimizer"]["state"] = {i: s for i, s in states.items() if state.owners.is_mine(i)}
    state.apply(saved)
    generators: dict[str, Any] = saved["generators"]
    return generators


def _namesake(name: str, parameters: dict[str, torch.Tensor]) -> torch.Tensor | None:
    """Return the parameter that an extra's tensor is named after, as in a lazily made average."""
    endings = (name[dot.end() :] for dot in re.finditer(r"\.", name))
    return next((parameters[ending] for ending in endings if ending in parameters), None)


def copy_from_first_rank(topology: Topology, state: TrainingState, *, only_unsaved: bool) -> None:
    """Give every rank what rank 0 has. Of a sharded tensor, each keeps its own part."""
    comm = topology.comm
    if comm.size == 1:
        return
    packed = Packed(b"", {})

    def describe() -> Any:
        nonlocal packed
        if comm.rank == 0 or state.is_sharded:
            packed = pack({**({} if only_unsaved else state.capture()), "unsaved": _unsaved(state)})
        forms = {name: (t.shape, t.dtype) for name, t in packed.tensors.items() if not is_split(t)}
        return (packed.structure, forms) if comm.rank == 0 else None

    structure, forms = comm.on_all(_CALL, describe)[0]
    for name, (shape, dtype) in forms.items():
        if comm.rank > 0:
            packed.tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if packed.tensors[name].numel():
            comm.broadcast(_CALL, as_bytes(packed.tensors[name].cpu()))
    for tensor in filter(is_split, packed.tensors.values()):
        _make_copies_equal(topology, tensor)

    def adopt() -> None:
        theirs, modules = unpack(structure, packed.tensors.pop, state.device), state.modules()
        if not only_unsaved:
            if Owners.of(state.optimizer):  # An earlier run has shared its state out already.
                theirs["optimizer"]["state"] = state.optimizer.state_dict()["state"]
            state.apply(theirs)
        for (prefix, key), buffer in theirs["unsaved"].items():
            buffers = compat.buffers_in(modules[prefix])
            buffers[key] = overwritten(buffers.get(key), buffer)

    comm.on_all(_CALL, adopt if comm.rank else lambda: None)


def _make_copies_equal(topology: Topology, tensor: Any) -> None:
    """Along each dimension of the mesh that does not cut a tensor, take the first rank's part."""
    placements = dict(zip(dimension_names(tensor), tensor.placements, strict=True))
    for name, group in topology.groups.items():
        is_copied = name not in placements or placements[name].is_replicate()
        if is_copied and group.size() > 1 and local(tensor).numel():
            part = local(tensor).contiguous()
            dist.broadcast(part, group=group, group_src=0)
            local(tensor).copy_(part)


def _unsaved(state: TrainingState) -> dict[tuple[str, str], torch.Tensor | None]:
    return {
        (prefix, key): compat.buffers_in(module).get(key)
        for prefix, module in state.modules().items()
        for key in sorted(compat.non_persistent_buffers(module))
    }
