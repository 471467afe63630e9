"""Gathering DTensors, each on one rank and a few at a time, for norms, digests and exports.

Where several ranks hold a shard, it comes from the receiver's own replica. So under hybrid sharding
nothing crosses hosts. A rank holds 16 MB, or one larger tensor, at a time.

Small shards travel packed, in one message for each pair of ranks. On the CPU, a large one travels
alone, from its own memory straight into its place.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from samerun.torch._comm.topology import Topology
from samerun.torch._comm.transfer import Transfer
from samerun.torch._tensors.plain import ALIGNMENT_BYTES
from samerun.torch._tensors.shards import Box, box_of, dimension_names, is_dtensor, local

BATCH_BYTES, _ALONE_FROM_BYTES = 16 << 20, 64 << 10
_KEPT_PLANS = 8


class _Part(NamedTuple):
    """A shard that this rank sends to `peer`, or receives from it."""

    peer: int
    number: int  # Its tensor's index.
    slices: tuple[slice, ...]
    numel: int


class _Parts(NamedTuple):
    alone: list[_Part]
    packed: list[_Part]  # In the order of their peers.
    packed_sizes: list[int]  # The elements for each rank.


class _Room(NamedTuple):
    """Memory for the tensors that a rank gets, by their indices, and each part's view of it."""

    full: dict[int, torch.Tensor]
    own: list[torch.Tensor]
    alone: list[torch.Tensor]
    packed: list[torch.Tensor]


@dataclass
class _Batch:
    """This rank's work in gathering consecutive tensors of one dtype."""

    numbers: list[int]
    shapes: dict[int, torch.Size | None]  # Of the tensors that it gets. None is for a plain one.
    own: list[_Part]
    sent: _Parts
    received: _Parts
    room: _Room | None = None  # Kept if all of it is scratch memory.


class Gatherer:
    """Keeps its plans, since each step gathers tensors like the last one's."""

    def __init__(self, topology: Topology) -> None:
        self._topology, self._comm = topology, topology.comm
        self._plans: deque[tuple[object, list[_Batch]]] = deque(maxlen=_KEPT_PLANS)
        # On the CPU, touching new memory costs more than the transfer into it.
        self._scratch = torch.empty(BATCH_BYTES, dtype=torch.uint8, device="cpu")

    def each(
        self, call: str, tensors: Sequence[torch.Tensor], *, on_first: bool
    ) -> Iterator[torch.Tensor | None]:
        """Yield each full tensor on one rank, and None on the others. All ranks must exhaust this.

        The receiver is rank 0 with `on_first`. Otherwise it is the rank that has received least,
        and asking for the next tensor may overwrite this one.
        """
        key = on_first, *map(_outline, tensors)
        plan = next((plan for known, plan in self._plans if known == key), None)
        if plan is None:
            batches = _cut(tensors, 1 if on_first else self._comm.size)
            plan = [self._plan(tensors, batch) for batch in batches]
            self._plans.appendleft((key, plan))
        shards = list(map(local, tensors))
        for batch in plan:
            room = batch.room or self._make_room(shards, batch, reuse=not on_first)
            self._gather(call, shards, batch, room)
            plain = {n: shards[n] for n, shape in batch.shapes.items() if shape is None}
            gathered = room.full | plain
            del room  # Or it would keep tensors that the caller has dropped.
            for number in batch.numbers:
                yield gathered.pop(number, None)

    def _plan(self, tensors: Sequence[torch.Tensor], receivers: dict[int, int]) -> _Batch:
        rank, coordinates = self._comm.rank, self._topology.coordinates
        batch = _Batch(list(receivers), {}, [], self._no_parts(), self._no_parts())
        for number, receiver in receivers.items():
            tensor = tensors[number]
            if receiver == rank:
                batch.shapes[number] = tensor.shape if is_dtensor(tensor) else None
            if not is_dtensor(tensor):
                continue
            dimensions = zip(dimension_names(tensor), tensor.placements, strict=True)
            at_start = {name: 0 for name, placement in dimensions if hasattr(placement, "dim")}
            replica = coordinates[receiver]._replace(**at_start)
            for sender in range(self._comm.size) if receiver == rank else [rank]:
                box = box_of(tensor, coordinates[sender])
                if coordinates[sender]._replace(**at_start) != replica or 0 in box.sizes:
                    continue
                peer = sender if receiver == rank else receiver
                parts = batch.received if receiver == rank else batch.sent
                part = _Part(peer, number, _index(tensor, box), math.prod(box.sizes))
                if sender == receiver:
                    batch.own.append(part)
                elif _travels_alone(tensor, box):
                    parts.alone.append(part)
                else:
                    parts.packed.append(part)
                    parts.packed_sizes[peer] += part.numel
        for parts in (batch.sent, batch.received):
            parts.packed.sort(key=lambda part: part.peer)
        return batch

    def _no_parts(self) -> _Parts:
        return _Parts([], [], [0] * self._comm.size)

    @torch.inference_mode(False)  # Views that are made in that mode cannot be written outside it.
    def _make_room(self, shards: list[torch.Tensor], batch: _Batch, *, reuse: bool) -> _Room:
        first, start, full = shards[batch.numbers[0]], 0, {}
        scratch, is_all_scratch = self._scratch.view(first.dtype), True
        for number, shape in batch.shapes.items():
            if shape is None:
                continue
            if reuse and first.is_cpu and (stop := start + shape.numel()) <= scratch.numel():
                full[number] = scratch[start:stop].view(shape)
                start = stop + -stop % (ALIGNMENT_BYTES // first.itemsize)
            else:
                full[number], is_all_scratch = first.new_empty(shape), False
        kinds = batch.own, batch.received.alone, batch.received.packed
        room = _Room(full, *([full[p.number][p.slices] for p in parts] for parts in kinds))
        batch.room = room if is_all_scratch else None
        return room

    @torch.no_grad()
    def _gather(self, call: str, shards: list[torch.Tensor], batch: _Batch, room: _Room) -> None:
        first, sent, received = shards[batch.numbers[0]], batch.sent, batch.received
        flat = (shards[part.number].reshape(-1) for part in sent.packed)
        outgoing = torch.cat([first.new_empty(0), *flat])
        incoming = first.new_empty(sum(received.packed_sizes))
        work: dist.Work | Transfer | None = None
        if self._comm.size > 1 and first.is_cpu:
            sends = [(p.peer, shards[p.number].contiguous()) for p in sent.alone]
            receives = zip((p.peer for p in received.alone), room.alone, strict=True)
            work = self._comm.start_transfer(
                itertools.chain(sends, _by_peer(outgoing, sent)),
                itertools.chain(receives, _by_peer(incoming, received)),
            )
        elif self._comm.size > 1:
            raw = incoming.view(torch.uint8), outgoing.view(torch.uint8)
            sizes = ([n * first.itemsize for n in each.packed_sizes] for each in (received, sent))
            group = self._comm.group_for(first.device)
            work = dist.all_to_all_single(*raw, next(sizes), next(sizes), group, async_op=True)
        for part, place in zip(batch.own, room.own, strict=True):
            place.copy_(shards[part.number])
        if work is not None:
            self._comm.wait(call, work, first.device.type)
        arrived = incoming.split_with_sizes([part.numel for part in received.packed])
        for place, values in zip(room.packed, arrived, strict=True):
            place.copy_(values.view_as(place))


def _outline(tensor: torch.Tensor) -> object:
    """Return all that a plan knows of a tensor."""
    sharding = (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None
    return tensor.shape, _kind(local(tensor)), sharding


def _cut(tensors: Sequence[torch.Tensor], ranks: int) -> Iterator[dict[int, int]]:
    """Cut tensors into batches, each of which maps their indices to one of the first `ranks`."""
    loads = [0] * ranks
    batch: dict[int, int] = {}
    for number, tensor in enumerate(tensors):
        is_full = min(loads) > 0 and min(loads) + tensor.nbytes > BATCH_BYTES
        if batch and (is_full or _kind(tensor) != _kind(tensors[number - 1])):
            yield batch
            loads, batch = [0] * ranks, {}
        batch[number] = receiver = loads.index(min(loads))
        loads[receiver] += tensor.nbytes
    if batch:
        yield batch


def _kind(tensor: torch.Tensor) -> tuple[torch.dtype, bool]:
    return tensor.dtype, tensor.is_cpu


def _index(tensor: torch.Tensor, box: Box) -> tuple[slice, ...]:
    """Return the box's slices, or only the first if it has whole rows, since each costs time."""
    return box.slices[:1] if box.sizes[1:] == tensor.shape[1:] else box.slices


def _travels_alone(tensor: torch.Tensor, box: Box) -> bool:
    is_large = math.prod(box.sizes) * tensor.itemsize >= _ALONE_FROM_BYTES
    return tensor.is_cpu and is_large and len(_index(tensor, box)) == 1


def _by_peer(packed: torch.Tensor, parts: _Parts) -> Iterator[tuple[int, torch.Tensor]]:
    messages = enumerate(packed.split_with_sizes(parts.packed_sizes))
    return ((peer, message) for peer, message in messages if message.numel())
