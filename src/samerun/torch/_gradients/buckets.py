"""Gradients laid end to end, so that one collective moves many of them.

A bucket is cut into one equal slice per rank. Each round, a rank sends its micro-batch's slices to
their owners, and adds what it receives to its own slice of the sum, in rank order. That is
micro-batch order, so an element's sum is `((g0 + g1) + g2) + ...` wherever the cuts fall.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from samerun._compat.torch import gradient_dtype, start_all_gather
from samerun.torch._comm.communicator import Ranks
from samerun.torch._tensors.shards import like, local

BUCKET_BYTES = 8 << 20
# A gradient starts where a tensor of its own would: kernels choose their path by the alignment.
_ALIGNMENT_BYTES = 512
# Gloo's all-gather copies twice. For few ranks, one broadcast from each takes half the time.
_BROADCAST_UP_TO_RANKS = 4
_CALL = "Run.backward"


def plan(parameters: Sequence[torch.Tensor], ranks: Ranks) -> list[Bucket]:
    """Return buckets in the order in which a backward pass usually completes them."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        dtype = gradient_dtype(parameter)
        members, size = filling.pop(dtype, ([], 0))
        members.append(parameter)
        size += local(parameter).numel() * dtype.itemsize
        if size >= BUCKET_BYTES:
            groups.append(members)
        else:
            filling[dtype] = members, size
    groups += [members for members, _ in filling.values()]
    return [Bucket(members, ranks) for members in groups]


class Bucket:
    """Parameters of one type, and two copies of their gradients: outgoing and incoming."""

    def __init__(self, parameters: list[torch.Tensor], ranks: Ranks) -> None:
        self.parameters = parameters
        self._ranks = ranks
        dtype, device = gradient_dtype(parameters[0]), parameters[0].device
        self._group, self._device_type = ranks.group_for(device), device.type
        unit = _ALIGNMENT_BYTES // dtype.itemsize
        self._places = []
        end = 0
        for parameter in map(local, parameters):
            self._places.append((parameter.shape, _gradient_strides(parameter), end))
            end += _round_up(parameter.numel(), unit)
        self._slice = _round_up(max(end, 1), unit * ranks.size) // ranks.size
        self._outgoing = torch.zeros(self._slice * ranks.size, dtype=dtype, device=device)
        self._incoming = torch.empty_like(self._outgoing)
        self._slots = self._views(self._outgoing)
        # -0.0 is the one value that changes no sum: +0.0 would turn a sum of -0.0 into +0.0.
        self._nothing = complex(-0.0, -0.0) if dtype.is_complex else -0.0
        self._missing: set[int] = set()  # from this round
        self._awaited: set[int] = set()  # from this micro-batch
        self._sum: torch.Tensor | None = None
        self._in_flight: list[Any] = []
        self._senders = 0

    @property
    def is_complete(self) -> bool:
        return not self._awaited

    def start_step(self) -> None:
        self._sum, self._senders = None, 0

    def start_round(self) -> None:
        self._missing = set(range(len(self.parameters)))

    def start_pass(self) -> None:
        self._awaited = set(range(len(self.parameters)))

    def put(self, slot: int, gradient: torch.Tensor) -> None:
        self._settle()
        if slot in self._missing:
            self._slots[slot].copy_(gradient)
        else:
            self._slots[slot].add_(gradient)
        self._missing.discard(slot)
        self._awaited.discard(slot)

    def send(self, senders: int) -> None:
        """Start the exchange of a round in which the first `senders` ranks had a micro-batch."""
        self._settle()
        size, sending = self._ranks.size, self._ranks.rank < senders
        for slot in self._missing if sending else ():
            self._slots[slot].fill_(self._nothing)
        work = dist.all_to_all_single(
            _real(self._incoming[: senders * self._slice]),
            _real(self._outgoing if sending else self._outgoing[:0]),
            [self._slice] * senders + [0] * (size - senders),
            [self._slice * sending] * size,
            self._group,
            async_op=True,
        )
        self._in_flight, self._senders = [work], senders

    def start_gathering(self) -> None:
        """Finish this rank's slice of the sum, and start fetching the others."""
        self._settle()
        assert self._sum is not None
        whole, size = _real(self._sum), self._ranks.size
        slices = whole.chunk(size)
        if self._device_type == "cpu" and size <= _BROADCAST_UP_TO_RANKS:
            self._in_flight = [
                dist.broadcast(part, group=self._group, group_src=owner, async_op=True)
                for owner, part in enumerate(slices)
            ]
        else:
            mine = slices[self._ranks.rank]
            self._in_flight = [start_all_gather(whole, mine, self._group)]

    def take_sums(self) -> list[torch.Tensor]:
        """Return each parameter's sum, in memory that no later step writes to."""
        self._settle()
        total, self._sum = self._sum, None
        assert total is not None
        views = (view.detach() for view in self._views(total))  # A view refuses detach_().
        return list(map(like, self.parameters, views))

    def _settle(self) -> None:
        """Wait for what is in flight, and add what it brought."""
        while self._in_flight:
            self._ranks.wait(_CALL, self._in_flight.pop(), self._device_type)
        if not self._senders:
            return
        parts = list(self._incoming.split(self._slice)[: self._senders])  # type: ignore[no-untyped-call]
        self._senders = 0
        is_first = self._sum is None
        if self._sum is None:
            self._sum = torch.empty_like(self._outgoing)
        mine = self._sum.narrow(0, self._ranks.rank * self._slice, self._slice)
        if is_first and len(parts) > 1:
            torch.add(parts.pop(0), parts.pop(0), out=mine)
        elif is_first:
            mine.copy_(parts.pop(0))
        for part in parts:
            mine.add_(part)

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [flat.as_strided(*place) for place in self._places]


def _gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return the layout that autograd gives a gradient. The bits of its norm depend on it."""
    if torch.empty_like(parameter, device="meta").stride() == parameter.stride():
        return parameter.stride()
    return torch.empty(parameter.shape, device="meta").stride()


def _real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
