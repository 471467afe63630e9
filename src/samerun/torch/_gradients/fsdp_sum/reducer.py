"""The reducer for parameters under FSDP2. A new one is built for each step.

FSDP still gathers and frees the parameters. But after a group's backward pass, this reducer takes
the full gradients before FSDP can reduce them. Each rank of the replica is sent its shard of every
gradient, and adds the shards. Every transfer of a group has the same shape, whichever gradients a
micro-batch has: an absent gradient travels as -0.0. One such transfer at a time is in flight.

Under mixed precision every addition is made in the dtype of the sharded parameters.

`set_custom_reduce_scatter` would not do: it is not told which parameters a buffer holds, and is not
called on one rank. So this hooks into FSDP's parameter groups, which are private.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from samerun._compat.torch.distributed import FsdpGroup, FsdpParameter
from samerun._order.schedule import Round
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._gradients.fsdp_sum.own_shards import drop_gradients
from samerun.torch._gradients.fsdp_sum.shard_sums import ShardSum, places_of, shard_sum
from samerun.torch._gradients.phases import Phase
from samerun.torch._gradients.reducer import Reducer
from samerun.torch._gradients.summation import Accumulator, Summation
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
        dtypes = fsdp.compute_dtype or self.template.dtype, self.template.dtype
        self.has_narrow_gradients = torch.promote_types(*dtypes) == self.template.dtype
        self.round_sums: dict[int, Accumulator] = {}  # Of full gradients that have not been sent.
        self.step_sum: ShardSum | None = None
        # A module that runs twice has two backward passes, and either may bring a gradient.
        self.backwards_to_come = 0
        self.forwards_without_grad = 0  # They count once one of them is recomputed.
        self.is_due = False  # Whether it has had a backward pass since it was last sent.
        self.is_closed = False  # Whether this round has no place for another of its transfers.


class FsdpReducer(Reducer):
    def __init__(
        self,
        phase: Phase,
        summation: Summation,
        topology: Topology,
        groups: list[FsdpGroup],
        is_in_loss: Callable[[], bool],
    ) -> None:
        super().__init__(phase.trainable)
        self._topology, self._summation = topology, summation
        self._exchange = Exchange(topology.shards)
        numbers = {id(parameter): number for number, parameter in enumerate(self._trained)}
        members = {group: list(_members(group, numbers)) for group in groups}
        self._groups = {
            group: _GroupSum(group, members[group]) for group in groups if members[group]
        }
        others = set(map(id, phase.others))
        # Another optimizer's parameters, whose gradients are dropped before FSDP can reduce them.
        self._others = {g: [p for p in g.parameters if id(p.sharded) in others] for g in groups}
        self._last_sent: tuple[ShardSum, Round] | None = None
        self._last_added: ShardSum | None = None
        self._sent: list[int] = []  # The first parameter of each group that has been sent.
        # The groups that the loss function has differentiated, with their `post_backward`. A
        # gradient penalty's graph uses their parameters where FSDP would not gather them again, so
        # they stay gathered until the end of the pass.
        self._is_in_loss = is_in_loss
        self._held: dict[FsdpGroup, Callable[[], None]] = {}
        self._holding = ExitStack()

    def start_step(self) -> None:
        for group in self._others:  # A failed pass may have left gradients.
            drop_gradients(group.parameters)

    @contextmanager
    def round(self, round: Round) -> Iterator[None]:
        with super().round(round), self._holding, ExitStack() as stack:
            for group in self._others:
                hook = functools.partial(self._after_backward, group)
                stack.enter_context(group.after_backward(hook))
            for summed in self._groups.values():
                summed.is_closed = False
                hook = functools.partial(self._before_forward, summed)
                stack.enter_context(summed.fsdp.before_forward(hook))
            yield

    def end_pass(self) -> None:
        self._holding.close()
        held, self._held = self._held, {}
        for group, post_backward in held.items():
            self._after_backward(group, post_backward)
        for summed in self._groups.values():
            summed.backwards_to_come = summed.forwards_without_grad = 0

    def _end_round(self, round: Round) -> None:
        for others in self._others.values():  # The loss may have used one outside its module.
            drop_gradients(others)
        for group in self._groups.values():
            for member in group.members:
                versions = member.fsdp.sharded, member.fsdp.unsharded
                if any(each is not None and each.grad is not None for each in versions):
                    raise ValueError(
                        f"The parameter {self._names[member.number]!r} is under fully_shard, but "
                        "the loss uses it outside its module's forward(), where its gradient "
                        "cannot be summed. Move that use into forward(); for a penalty on the "
                        "weights, use the optimizer's weight_decay. If activation checkpointing "
                        "runs the module twice, pass it use_reentrant=False."
                    )
            if group.is_due or self._sends_at_end(round):
                self._send(group, round)
        if self._topology.replicas.size > 1:
            self._receive()  # The next replica has a receive waiting, which can block its device.

    def finish_step(self, present: int) -> None:
        if len(set(self._topology.comm.all_gather("Run.backward", hash(tuple(self._sent))))) > 1:
            raise ValueError(
                "The ranks have run different fully_shard modules in this step, or in another "
                "order, so their gradients cannot be matched. Let every micro-batch's loss depend "
                "on the same ones: skip a layer, or choose among several, inside one such module."
            )
        self._receive()
        sums = {group: group.step_sum for group in self._groups.values() if group.step_sum}
        for step_sum in sums.values():
            step_sum.conclude()
        for group, step_sum in sums.items():
            total = step_sum.total()
            members = [member for member in group.members if present >> member.number & 1]
            for member in members:
                parameter = member.fsdp.sharded
                shape = local(parameter).shape
                shard = total[member.start : member.start + shape.numel()].view(shape)
                parameter.grad = sharded_like(parameter, shard)

    def _before_forward(self, group: _GroupSum) -> None:
        if not self._is_in_loss():  # Reentrant checkpointing ran it first under no_grad.
            group.backwards_to_come += group.forwards_without_grad
            group.forwards_without_grad = 0
        elif torch.is_grad_enabled():
            group.backwards_to_come += 1
        else:
            group.forwards_without_grad += 1

    def _sends_at_end(self, round: Round) -> bool:
        """With `micro_batches_per_round`, the ranks' backward passes may differ in their order."""
        return self._summation.matches_autograd and round.width > 1

    def _after_backward(self, fsdp: FsdpGroup, post_backward: Callable[[], None]) -> None:
        assert self._round is not None
        drop_gradients(self._others[fsdp])
        if (group := self._groups.get(fsdp)) is not None:
            for member in group.members:
                self._capture(group, member, self._round)
            group.is_due = not group.is_closed
            group.backwards_to_come -= 1
        if self._is_in_loss() and fsdp not in self._held:
            self._held[fsdp] = post_backward
            self._holding.enter_context(fsdp.never_freed())
        if fsdp not in self._held:
            post_backward()  # It finds no gradient to reduce, and only frees the parameters.
            may_send = self._is_last and not self._sends_at_end(self._round)
            if may_send and group and group.is_due and group.backwards_to_come <= 0:
                self._send(group, self._round)

    def _capture(self, group: _GroupSum, member: _Member, round: Round) -> None:
        unsharded = member.fsdp.unsharded
        if unsharded is None or unsharded.grad is None:
            return
        gradient, unsharded.grad = member.fsdp.unsharded_gradient(), None
        self._note_gradient(member.number)
        if self._index is None:
            return
        if group.is_closed:
            raise ValueError(
                f"The parameter {self._names[member.number]!r} received its gradient after FSDP "
                "had ended its module's backward pass, too late for its place in the sum. Pass "
                "use_reentrant=False to activation checkpointing."
            )
        if not self._summation.matches_autograd and not group.has_narrow_gradients:
            gradient = gradient.to(group.template.dtype)  # Else only some terms would be rounded.
        if member.number not in group.round_sums:
            out = None  # A round's only gradient is sent as it is.
            if round.passes > 1:
                out = torch.empty_like(gradient, dtype=group.template.dtype)
            group.round_sums[member.number] = Accumulator(self._summation, out)
        group.round_sums[member.number].add([gradient], range(self._index, self._index + 1))

    def _send(self, group: _GroupSum, round: Round) -> None:
        self._receive()
        self._sent.append(group.members[0].number)
        topology, shards = self._topology, self._topology.shards
        is_left_fold = self._summation.matches_autograd and round.passes == 1
        group.is_due, group.is_closed = False, not is_left_fold
        # Under mixed precision a gradient travels in its own narrow dtype and is added in the wide.
        is_as_computed = is_left_fold or (round.passes == 1 and group.has_narrow_gradients)
        dtype = group.fsdp.compute_dtype if is_as_computed else None
        senders = len(places_of(round, topology.replicas.rank, shards.size))
        if shards.rank < senders:
            outgoing = group.template.new_empty((shards.size, group.width), dtype=dtype)
            for member in group.members:
                rows = outgoing[:, member.start : member.stop]
                if member.number in group.round_sums:
                    _fill_rows(rows, group.round_sums.pop(member.number).finish(), member.fsdp.axis)
                else:
                    rows.fill_(-0.0)
        else:
            outgoing = group.template.new_empty(0, dtype=dtype)
        if group.step_sum is None:
            group.step_sum = shard_sum(topology, self._summation, group.template, group.width)
        group.step_sum.expect()
        if topology.dp.size == 1:
            group.step_sum.add(outgoing.unbind(), round)
            return
        if senders:
            incoming = outgoing.new_empty(senders * group.width)
            self._exchange.scatter(outgoing.view(-1), incoming, senders)
        self._last_sent = group.step_sum, round

    def _receive(self) -> None:
        if self._last_sent is not None:
            (step_sum, round), self._last_sent = self._last_sent, None
            terms = self._exchange.wait()
            if self._last_added is not None:
                self._last_added.settle()
            step_sum.add(terms, round)
            self._last_added = step_sum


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
