"""DTensors: where each rank's shard lies in the full tensor.

A shard is a *box* in the full tensor: an offset and a size along each axis. Along a mesh dimension
that does not shard a tensor, several ranks hold the same box. The first of these ranks owns the box
and the others hold replicas, so the owned boxes cover the tensor exactly once.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, TypeVar

import torch

from samerun._compat.torch.core import local as local
from samerun._compat.torch.distributed import dtensor_like, is_strided
from samerun.torch._comm.topology import MeshCoordinate, roles_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

T = TypeVar("T")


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
    if (shard.dtype, shard.device) == (local(template).dtype, local(template).device):
        return dtensor_like(template, shard)
    mesh, placements = template.device_mesh, template.placements
    return type(template).from_local(
        shard, mesh, placements, shape=template.shape, stride=template.stride()
    )


def dimension_names(tensor: DTensor) -> tuple[str, ...]:
    """Return the fields of `MeshCoordinate` that the dimensions of a DTensor's mesh stand for."""
    return roles_of(tensor.device_mesh)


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
