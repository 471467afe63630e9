"""The reducer for parameters under FSDP2. A new one is built for each step.

FSDP still gathers and frees the parameters. But after a group's backward pass, this reducer takes
the full gradients before FSDP can reduce them. Each rank is sent its shard of every gradient, and
adds the shards. Every transfer of a group has the same shape, whichever gradients a micro-batch
has: an absent gradient travels as -0.0. One transfer at a time is in flight.

`set_custom_reduce_scatter` would not do: it is not told which parameters a buffer holds, and is not
called on one rank. So this hooks into FSDP's parameter groups, which are private.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from samerun._compat.torch.distributed import FsdpGroup, FsdpParameter
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.reducer import Accumulator, Reducer, Summation
from samerun.torch._tensors.shards import local, sharded_like


class _Member(NamedTuple):
    number: int  # The parameter's index in the reducer.
    fsdp: FsdpParameter
    start: int  # Where its shard lies in each rank's row of the group's buffer.
    stop: int


class _GroupSum:
    """The trainable parameters that FSDP gathers together, and this rank's shard of their sum."""

    def __init__(self, fsdp: FsdpGroup, members: list[_Member]) -> None:
        self.fsdp, self.members, self.width = fsdp, members, members[-1].stop
        self.template = local(members[0].fsdp.sharded)  # It has the sum's dtype and device.
        self.round_sums: dict[int, Accumulator] = {}  # Of full gradients that have not been sent.
        self.step_sum: Accumulator | None = None


class FsdpReducer(Reducer):
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        summation: Summation,
        comm: Communicator,
        per_round: int,
        groups: list[FsdpGroup],
    ) -> None:
        super().__init__(parameters)
        self._comm, self._per_round = comm, per_round
        self._make_accumulator = summation.make_accumulator
        self._exchange = summation.make_exchange(comm)
        numbers = {id(parameter): number for number, parameter in enumerate(self._trained)}
        members = {group: list(_members(group, numbers)) for group in groups}
        self._groups = [_GroupSum(group, members[group]) for group in groups if members[group]]
        self._last_sent: _GroupSum | None = None

    def start_step(self) -> None:
        for group in self._groups:
            for member in group.members:
                if member.fsdp.unsharded is not None:  # A failed pass may have left a gradient.
                    member.fsdp.unsharded.grad = None

    @contextmanager
    def round(self, senders: int) -> Iterator[None]:
        with super().round(senders), ExitStack() as stack:
            for group in self._groups:
                hook = functools.partial(self._after_backward, group)
                stack.enter_context(group.fsdp.after_backward(hook))
            yield

    def _end_round(self) -> None:
        for group in self._groups:
            for member in group.members:
                versions = member.fsdp.sharded, member.fsdp.unsharded
                if any(each is not None and each.grad is not None for each in versions):
                    raise ValueError(
                        f"The parameter {self._names[member.number]!r} is under fully_shard, but "
                        "the loss uses it outside its module's forward(), where its gradient "
                        "cannot be summed. Move that use into forward(); for a penalty on the "
                        "weights, use the optimizer's weight_decay."
                    )
            if self._per_round > 1:
                self._send(group)

    def finish_step(self, present: int) -> None:
        self._receive()
        for group in self._groups:
            members = [member for member in group.members if present >> member.number & 1]
            if not members:
                continue
            if group.step_sum is None:
                total = group.template.new_full((group.width,), -0.0)
            else:
                total = group.step_sum.finish()
            for member in members:
                parameter = member.fsdp.sharded
                shape = local(parameter).shape
                shard = total[member.start : member.start + shape.numel()].view(shape)
                parameter.grad = sharded_like(parameter, shard)

    def _after_backward(self, group: _GroupSum, post_backward: Callable[[], None]) -> None:
        for member in group.members:
            self._capture(group, member)
        post_backward()  # It finds no gradient to reduce, and only frees the parameters.
        if self._per_round == 1:
            self._send(group)

    def _capture(self, group: _GroupSum, member: _Member) -> None:
        unsharded = member.fsdp.unsharded
        if unsharded is None or unsharded.grad is None:
            return
        gradient, unsharded.grad = member.fsdp.unsharded_gradient(), None
        self._note_gradient(member.number)
        if not self._is_real:
            return
        if member.number not in group.round_sums:
            out = None  # A round's only gradient is sent as it is.
            if self._per_round > 1:
                out = torch.empty_like(gradient, dtype=group.template.dtype)
            group.round_sums[member.number] = self._make_accumulator(out)
        group.round_sums[member.number].add(gradient)

    def _send(self, group: _GroupSum) -> None:
        self._receive()
        # Under mixed precision a gradient travels in its own narrow dtype and is added in the wide.
        dtype = group.fsdp.compute_dtype if self._per_round == 1 else None
        if self._comm.rank < self._senders:
            outgoing = group.template.new_empty((self._comm.size, group.width), dtype=dtype)
            for member in group.members:
                rows = outgoing[:, member.start : member.stop]
                if member.number in group.round_sums:
                    _fill_rows(rows, group.round_sums.pop(member.number).finish(), member.fsdp.axis)
                else:
                    rows.fill_(-0.0)
        else:
            outgoing = group.template.new_empty(0, dtype=dtype)
        if self._comm.size == 1:
            self._add(group, outgoing.unbind())
        else:
            incoming = outgoing.new_empty(self._senders * group.width)
            self._exchange.scatter(outgoing.view(-1), incoming, self._senders)
            self._last_sent = group

    def _receive(self) -> None:
        if self._last_sent is not None and (shards := self._exchange.wait()):
            self._add(self._last_sent, shards)

    def _add(self, group: _GroupSum, shards: Sequence[torch.Tensor]) -> None:
        if group.step_sum is None:
            group.step_sum = self._make_accumulator(group.template.new_empty(group.width))
        group.step_sum.add(*shards)


def _members(group: FsdpGroup, numbers: Mapping[int, int]) -> Iterator[_Member]:
    """Yield a group's trainable parameters. `numbers` maps their `id` to their reducer index."""
    start = 0
    for fsdp in group.parameters:
        if id(fsdp.sharded) in numbers:
            yield _Member(numbers[id(fsdp.sharded)], fsdp, start, start + fsdp.shard_size)
            start += fsdp.shard_size


def _fill_rows(rows: torch.Tensor, gradient: torch.Tensor, axis: int) -> None:
    """Copy each rank's shard to the start of its row. Only axis 0 can be sharded unevenly."""
    if axis:
        gradient = torch.unflatten(gradient, axis, (len(rows), -1)).movedim(axis, 0)
    if not (flat := gradient.reshape(-1)).numel():
        return
    full, rest = divmod(len(flat), rows.shape[1])
    rows[:full] = flat[: len(flat) - rest].view(full, rows.shape[1])
    if full < len(rows):
        rows[full:] = 0
        rows[full, :rest] = flat[len(flat) - rest :]
