"""Tensors of which each rank holds a part: where a part lies, and putting the whole together.

A part is a box in the whole tensor. Several ranks can hold one box, and the first of them along
each dimension of the mesh then speaks for it.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._compat.torch import is_strided
from samerun._compat.torch import local as local
from samerun.torch._comm.topology import Place, Topology

_BATCH_BYTES = 8 << 20


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    is_copy: bool
    """Whether another rank speaks for it."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(*self[:2], strict=True))

    @property
    def share(self) -> int:
        """The elements that this rank answers for."""
        return 0 if self.is_copy else math.prod(self.sizes)


def is_split(value: object) -> bool:
    """Test for a DTensor without importing it: if it is not loaded, nothing is one."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def whole(value: Any) -> Any:
    """Return a small result, such as a loss under tensor parallel, as a plain tensor."""
    return value.full_tensor() if is_split(value) else value


def like(template: Any, part: torch.Tensor) -> torch.Tensor:
    """Return `part` as this rank's part of a tensor that is laid out as `template` is."""
    if not is_split(template):
        return part
    kind = sys.modules["torch.distributed.tensor"].DTensor
    layout = {"shape": template.shape, "stride": template.stride()}
    joined: torch.Tensor = kind.from_local(
        part, template.device_mesh, template.placements, **layout
    )
    return joined


def dimension_names(tensor: Any) -> tuple[str, ...]:
    return tensor.device_mesh.mesh_dim_names or ("dp",)


def box_of(tensor: Any, place: Place) -> Box:
    """Return the box that the rank at this place of the mesh holds."""
    if not is_split(tensor):
        return Box((0,) * tensor.ndim, tuple(tensor.shape), any(place))
    names, counts = dimension_names(tensor), tuple(tensor.device_mesh.shape)
    return _box(
        tuple(tensor.shape), tuple(zip(names, counts, tensor.placements, strict=True)), place
    )


@functools.lru_cache(maxsize=1 << 16)
def _box(shape: tuple[int, ...], splits: tuple[tuple[str, int, Any], ...], place: Place) -> Box:
    offsets, sizes, copies = [0] * len(shape), list(shape), place._asdict()
    # A strided cut, FSDP's, is of what tensor parallel has cut before.
    for name, count, placement in sorted(splits, key=lambda each: is_strided(each[2])):
        if (axis := getattr(placement, "dim", None)) is not None:
            width = -(-sizes[axis] // count)
            start = min(copies.pop(name) * width, sizes[axis])
            offsets[axis], sizes[axis] = offsets[axis] + start, min(width, sizes[axis] - start)
    return Box(tuple(offsets), tuple(sizes), any(copies.values()))


def assemble(
    topology: Topology, call: str, tensors: Sequence[torch.Tensor], *, on_first: bool
) -> Iterator[torch.Tensor | None]:
    """Yield each tensor whole on one rank, and None on the others. Every rank must run it out.

    The rank is rank 0, or else whichever has had least. It holds a few megabytes or one tensor at
    a time.
    """
    loads = [0] * (1 if on_first else topology.ranks.size)
    batch: list[tuple[torch.Tensor, int]] = []
    for tensor in tensors:
        is_full = min(loads) and min(loads) + tensor.nbytes > _BATCH_BYTES
        if batch and (is_full or tensor.dtype != batch[0][0].dtype):
            yield from _assemble_batch(topology, call, batch)
            loads, batch = [0] * len(loads), []
        loads[owner := loads.index(min(loads))] += tensor.nbytes
        batch.append((tensor, owner))
    if batch:
        yield from _assemble_batch(topology, call, batch)


def _assemble_batch(
    topology: Topology, call: str, batch: list[tuple[torch.Tensor, int]]
) -> Iterator[torch.Tensor | None]:
    ranks, first = topology.ranks, local(batch[0][0])
    parts: list[list[torch.Tensor]] = [[] for _ in range(ranks.size)]
    for tensor, owner in batch:
        if is_split(tensor) and box_of(tensor, topology.place).share:
            parts[owner].append(local(tensor).detach().reshape(-1))
    mine = [tensor for tensor, owner in batch if owner == ranks.rank and is_split(tensor)]
    boxes = [[box_of(tensor, place) for tensor in mine] for place in topology.places]
    incoming = outgoing = torch.cat([first.new_empty(0), *(p for each in parts for p in each)])
    if ranks.size > 1:
        received = [sum(box.share for box in each) * first.itemsize for each in boxes]
        sent = [sum(part.nbytes for part in each) for each in parts]
        incoming = first.new_empty(sum(received) // first.itemsize)
        raw = incoming.view(torch.uint8), outgoing.view(torch.uint8)
        work = dist.all_to_all_single(*raw, received, sent, ranks.group_for(first.device), True)
        ranks.wait(call, work, first.device.type)
    wholes, at = [first.new_empty(tensor.shape) for tensor in mine], 0
    for each in boxes:
        for tensor, box in zip(wholes, each, strict=True):
            if box.share:
                tensor[box.slices] = incoming[at : at + box.share].view(box.sizes)
                at += box.share
    del incoming, outgoing
    for tensor, owner in batch:
        yield None if owner != ranks.rank else wholes.pop(0) if is_split(tensor) else tensor
