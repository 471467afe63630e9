"""Giving every rank the tensors of rank 0, one at a time and through host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from samerun.torch._comm.topology import Topology
from samerun.torch._tensors.plain import as_bytes
from samerun.torch._tensors.serialize import Packed
from samerun.torch._tensors.shards import dimension_names, is_dtensor, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def broadcast_packed(
    topology: Topology, call: str, pack_own: Callable[[], Packed], *, has_dtensors: bool
) -> Packed:
    """Return what `pack_own` gives on rank 0. Of a DTensor, each rank keeps its own shard."""
    comm = topology.comm
    tensors: dict[str, torch.Tensor] = {}

    def describe() -> tuple[bytes, dict[str, tuple[torch.Size, torch.dtype]]]:
        if comm.rank == 0 or has_dtensors:
            packed = pack_own()
            tensors.update(packed.tensors)
        if comm.rank > 0:
            return b"", {}
        plain = {name: (t.shape, t.dtype) for name, t in tensors.items() if not is_dtensor(t)}
        return packed.structure, plain

    structure, plain = comm.on_all(call, describe)[0]
    for name, (shape, dtype) in plain.items():
        if comm.rank > 0:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if tensors[name].numel():
            comm.broadcast(call, as_bytes(tensors[name].cpu()))
    for tensor in filter(is_dtensor, tensors.values()):
        _equalize_replicas(topology, tensor)
    return Packed(structure, tensors)


def _equalize_replicas(topology: Topology, tensor: DTensor) -> None:
    """Along each mesh dimension that does not shard a tensor, copy the first rank's shard."""
    placements = dict(zip(dimension_names(tensor), tensor.placements, strict=True))
    for name, group in topology.groups.items():
        is_replicated = name not in placements or placements[name].is_replicate()
        if is_replicated and group.size() > 1 and local(tensor).numel():
            shard = local(tensor).contiguous()
            dist.broadcast(shard, group=group, group_src=0)
            local(tensor).copy_(shard)
