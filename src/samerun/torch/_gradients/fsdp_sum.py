"""The ordered sum for parameters under FSDP2.

FSDP still gathers and frees the parameters. But when it is done with a group of them, their whole
gradients are taken before it can reduce them. An all-to-all sends each rank its shard of them, and
that rank adds the shards in micro-batch order. Every exchange of a group has one layout, whichever
gradients a micro-batch has: an absent one travels as -0.0. One exchange at a time is in flight.

`set_custom_reduce_scatter` would not do: it is not told which parameters a buffer holds, and is not
called on one rank. So this hooks into FSDP's parameter groups, which are private.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._compat.torch import FsdpGroup, FsdpParameter
from samerun.torch._comm.communicator import Ranks
from samerun.torch._gradients.ordered_sum import twice_error
from samerun.torch._tensors.shards import like, local


class _Member(NamedTuple):
    number: int
    name: str
    fsdp: FsdpParameter
    start: int  # in each rank's row of the group's buffer
    width: int


class _Group:
    """The trainable parameters that FSDP gathers together, and this rank's shard of their sum."""

    def __init__(self, members: list[_Member], compute_dtype: torch.dtype | None) -> None:
        self.compute_dtype = compute_dtype
        self.members, self.width = members, members[-1].start + members[-1].width
        self.example = local(members[0].fsdp.sharded)
        self.held: dict[int, torch.Tensor] = {}  # whole gradients that have not been sent
        self.total: torch.Tensor | None = None

    def add(self, row: torch.Tensor) -> None:
        if self.total is None:
            self.total = row.to(self.example.dtype, copy=True)
        else:
            self.total.add_(row)

    def shard(self, member: _Member) -> torch.Tensor:
        if self.total is None:
            self.total = self.example.new_full((self.width,), -0.0)
        shape = local(member.fsdp.sharded).shape
        return self.total[member.start : member.start + shape.numel()].view(shape)


class ShardedSum:
    """Sums one step's gradients. It has the methods of `OrderedSum`."""

    def __init__(
        self,
        groups: list[FsdpGroup],
        parameters: Mapping[str, torch.Tensor],
        ranks: Ranks,
        per_round: int,
    ) -> None:
        self._ranks, self._per_round = ranks, per_round
        numbers = {id(p): (number, name) for number, (name, p) in enumerate(parameters.items())}
        self._groups = {
            group: _Group(members, group.compute_dtype)
            for group in groups
            if (members := list(_members(group, numbers)))
        }
        self._senders, self._is_real = 0, False
        self._arrived: set[int] = set()
        self._in_flight: tuple[Any, _Group, torch.Tensor] | None = None
        self.present = 0

    def start_step(self) -> None:
        for group in self._groups.values():
            for member in group.members:
                if member.fsdp.whole is not None:  # A backward pass that failed may have left one.
                    member.fsdp.whole.grad = None

    @contextmanager
    def round(self, senders: int) -> Iterator[None]:
        self._senders = senders
        with ExitStack() as stack:
            for theirs, ours in self._groups.items():
                stack.enter_context(theirs.after_backward(functools.partial(self._after, ours)))
            yield
        for group in self._groups.values():
            _check_none_went_astray(group)
            if self._per_round > 1:
                self._send(group)

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        self._is_real, self._arrived = is_real, set()

    def finish_step(self, present: int) -> None:
        self._settle()
        for group in self._groups.values():
            for member in group.members:
                if present >> member.number & 1:
                    parameter = member.fsdp.sharded
                    parameter.grad = like(parameter, group.shard(member))

    def _after(self, group: _Group, reshard: Any) -> None:
        for member in group.members:
            if (whole := member.fsdp.whole) is None or whole.grad is None:
                continue
            gradient, whole.grad = member.fsdp.whole_gradient(), None
            if member.number in self._arrived:
                raise twice_error(member.name)
            self._arrived.add(member.number)
            if self._is_real:
                self._hold(group, member, gradient)
        gradient = None
        reshard()
        if self._per_round == 1:
            self._send(group)

    def _hold(self, group: _Group, member: _Member, gradient: torch.Tensor) -> None:
        self.present |= 1 << member.number
        if member.number in group.held:
            group.held[member.number].add_(gradient)
        else:
            is_added_to = self._per_round > 1
            dtype = group.example.dtype if is_added_to else gradient.dtype
            group.held[member.number] = gradient.to(dtype, copy=is_added_to)

    def _send(self, group: _Group) -> None:
        self._settle()
        size, senders, width = self._ranks.size, self._senders, group.width
        is_sending = self._ranks.rank < senders
        # Under mixed precision a gradient travels in its own narrow type, and is added in the wide.
        narrow = group.compute_dtype if self._per_round == 1 else None
        outgoing = group.example.new_empty((size * is_sending, width), dtype=narrow)
        for member in group.members if is_sending else ():
            rows = outgoing[:, member.start : member.start + member.width]
            if (gradient := group.held.pop(member.number, None)) is None:
                rows.fill_(-0.0)
            else:
                _cut_into(rows, gradient, member.fsdp.axis)
        if size == 1:
            group.add(outgoing[0])
            return
        incoming = outgoing.new_empty((senders, width))
        work = dist.all_to_all_single(
            incoming.view(-1),
            outgoing.view(-1),
            [width] * senders + [0] * (size - senders),
            [width * is_sending] * size,
            self._ranks.group_for(outgoing.device),
            async_op=True,
        )
        self._in_flight = work, group, incoming

    def _settle(self) -> None:
        if self._in_flight is not None:
            (work, group, incoming), self._in_flight = self._in_flight, None
            self._ranks.wait("Run.backward", work, incoming.device.type)
            for row in incoming:
                group.add(row)


def _members(group: FsdpGroup, numbers: dict[int, tuple[int, str]]) -> Iterator[_Member]:
    start = 0
    for fsdp in group.parameters:
        if (known := numbers.get(id(fsdp.sharded))) is not None:
            width = fsdp.shard_size
            yield _Member(known[0], known[1], fsdp, start, width)
            start += width


def _check_none_went_astray(group: _Group) -> None:
    for member in group.members:
        if any(
            p is not None and p.grad is not None for p in (member.fsdp.sharded, member.fsdp.whole)
        ):
            raise ValueError(
                f"The parameter {member.name!r} is under fully_shard, but the loss uses it outside "
                "its module's forward(), where its gradient cannot be summed. Move that use into "
                "forward(); for a penalty on the weights, use the optimizer's weight_decay."
            )


def _cut_into(rows: torch.Tensor, gradient: torch.Tensor, axis: int) -> None:
    """Copy each rank's shard to the start of its row. Only the first axis can be cut unevenly."""
    if axis:
        gradient = torch.unflatten(gradient, axis, (len(rows), -1)).movedim(axis, 0)
    if not (flat := gradient.reshape(-1)).numel():
        return
    full, rest = divmod(len(flat), rows.shape[1])
    rows[:full] = flat[: len(flat) - rest].view(full, rows.shape[1])
    if full < len(rows):
        rows[full:] = 0
        rows[full, :rest] = flat[len(flat) - rest :]
