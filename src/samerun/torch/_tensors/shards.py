"""DTensors: where each rank's shard lies in the full tensor, and gathering the shards.

A shard is a *box* in the full tensor: an offset and a size along each axis. Along a mesh dimension
that does not shard a tensor, several ranks hold the same box. The first of these ranks owns the box
and the others hold replicas, so the owned boxes cover the tensor exactly once.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, TypeVar

import torch
import torch.distributed as dist

from samerun._compat.torch.core import local as local
from samerun._compat.torch.distributed import is_strided
from samerun.torch._comm.topology import MeshCoordinate, Topology

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

T = TypeVar("T")

_BATCH_BYTES = 8 << 20


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    is_replica: bool
    """Whether an earlier rank holds the same box, and so owns it."""

    @property
    def slices(self) -> tuple[slice, ...]:
        pairs = zip(self.offsets, self.sizes, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in pairs)

    @property
    def owned_numel(self) -> int:
        return 0 if self.is_replica else math.prod(self.sizes)


class Piece(NamedTuple):
    """A tensor or a shard that one rank writes to a checkpoint. `shape` is the full tensor's."""

    data: torch.Tensor
    shape: tuple[int, ...]
    offsets: tuple[int, ...]


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """Test for a DTensor without importing the class: if it is not loaded, nothing is one."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def full_tensor(value: T) -> T | torch.Tensor:
    """Gather a small DTensor, such as a loss under tensor parallel. Return other values as is."""
    return value.full_tensor() if is_dtensor(value) else value


def sharded_like(template: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """Wrap this rank's shard in a DTensor like `template`, if that is one."""
    if not is_dtensor(template):
        return shard
    mesh, placements = template.device_mesh, template.placements
    return type(template).from_local(
        shard, mesh, placements, shape=template.shape, stride=template.stride()
    )


def dimension_names(tensor: DTensor) -> tuple[str, ...]:
    return tensor.device_mesh.mesh_dim_names or ("dp",)


def box_of(tensor: torch.Tensor, coordinate: MeshCoordinate) -> Box:
    """Return the box that the rank at `coordinate` holds. Rank 0 owns all of a plain tensor."""
    if not is_dtensor(tensor):
        return Box((0,) * tensor.ndim, tuple(tensor.shape), is_replica=any(coordinate))
    mesh = zip(dimension_names(tensor), tensor.device_mesh.shape, tensor.placements, strict=True)
    return _box(tuple(tensor.shape), tuple(mesh), coordinate)


@functools.lru_cache(maxsize=1 << 16)
def _box(
    shape: tuple[int, ...], mesh: tuple[tuple[str, int, Placement], ...], coordinate: MeshCoordinate
) -> Box:
    offsets, sizes = [0] * len(shape), list(shape)
    indices = coordinate._asdict()  # The loop pops the mesh dimensions that shard the tensor.
    # FSDP's strided placement subdivides tensor parallel's shards, so apply it last.
    for name, count, placement in sorted(mesh, key=lambda dimension: is_strided(dimension[2])):
        if (axis := getattr(placement, "dim", None)) is not None:
            width = -(-sizes[axis] // count)
            start = min(indices.pop(name) * width, sizes[axis])
            offsets[axis] += start
            sizes[axis] = min(width, sizes[axis] - start)
    return Box(tuple(offsets), tuple(sizes), is_replica=any(indices.values()))


def gather_each(
    topology: Topology, call: str, tensors: Sequence[torch.Tensor], *, on_first: bool
) -> Iterator[torch.Tensor | None]:
    """Yield each full tensor on one rank, and None on the others. Every rank must exhaust this.

    The receiver is rank 0 with `on_first`, and otherwise the rank that has received least. A rank
    holds a few megabytes, or one larger tensor, at a time.
    """
    loads = [0] * (1 if on_first else topology.comm.size)
    batch: list[tuple[torch.Tensor, int]] = []
    for tensor in tensors:
        is_full = min(loads) > 0 and min(loads) + tensor.nbytes > _BATCH_BYTES
        if batch and (is_full or tensor.dtype != batch[0][0].dtype):
            yield from _gather_batch(topology, call, batch)
            loads, batch = [0] * len(loads), []
        receiver = loads.index(min(loads))
        loads[receiver] += tensor.nbytes
        batch.append((tensor, receiver))
    if batch:
        yield from _gather_batch(topology, call, batch)


def _gather_batch(
    topology: Topology, call: str, batch: list[tuple[torch.Tensor, int]]
) -> Iterator[torch.Tensor | None]:
    """Gather tensors of one dtype, each on the rank that it is paired with, in one all-to-all."""
    comm, first = topology.comm, local(batch[0][0])
    shards_for: list[list[torch.Tensor]] = [[] for _ in range(comm.size)]
    for tensor, receiver in batch:
        if is_dtensor(tensor) and box_of(tensor, topology.coordinate).owned_numel:
            shards_for[receiver].append(local(tensor).detach().reshape(-1))
    mine = [tensor for tensor, receiver in batch if receiver == comm.rank and is_dtensor(tensor)]
    boxes_from = [[box_of(tensor, at) for tensor in mine] for at in topology.coordinates]
    incoming = outgoing = torch.cat([first.new_empty(0), *itertools.chain(*shards_for)])
    if comm.size > 1:
        received = [sum(box.owned_numel for box in boxes) * first.itemsize for boxes in boxes_from]
        sent = [sum(shard.nbytes for shard in shards) for shards in shards_for]
        incoming = first.new_empty(sum(received) // first.itemsize)
        raw = incoming.view(torch.uint8), outgoing.view(torch.uint8)
        group = comm.group_for(first.device)
        work = dist.all_to_all_single(*raw, received, sent, group, async_op=True)
        comm.wait(call, work, first.device.type)
    gathered, start = [first.new_empty(tensor.shape) for tensor in mine], 0
    for boxes in boxes_from:
        for tensor, box in zip(gathered, boxes, strict=True):
            if box.owned_numel:
                tensor[box.slices] = incoming[start : start + box.owned_numel].view(box.sizes)
                start += box.owned_numel
    del incoming, outgoing
    for tensor, receiver in batch:
        if receiver != comm.rank:
            yield None
        else:
            yield gathered.pop(0) if is_dtensor(tensor) else tensor
