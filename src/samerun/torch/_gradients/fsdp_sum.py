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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

from samerun._compat.torch.distributed import FsdpGroup, FsdpParameter, fsdp_modules
from samerun._order.schedule import Round
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._gradients.phases import Phase
from samerun.torch._gradients.reducer import Reducer
from samerun.torch._gradients.summation import Accumulator, Summation
from samerun.torch._state.layout import Layout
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
        phase: Phase,
        summation: Summation,
        topology: Topology,
        groups: list[FsdpGroup],
        is_in_loss: Callable[[], bool],
    ) -> None:
        super().__init__(phase.trainable)
        comm = topology.dp
        self._comm, self._summation, self._exchange = comm, summation, Exchange(comm)
        numbers = {id(parameter): number for number, parameter in enumerate(self._trained)}
        members = {group: list(_members(group, numbers)) for group in groups}
        self._groups = {
            group: _GroupSum(group, members[group]) for group in groups if members[group]
        }
        others = set(map(id, phase.others))
        # Another optimizer's parameters, whose gradients are dropped before FSDP can reduce them.
        self._others = {g: [p for p in g.parameters if id(p.sharded) in others] for g in groups}
        self._last_sent: tuple[_GroupSum, range] | None = None
        # The groups that the loss function has differentiated, with their `post_backward`. A
        # gradient penalty's graph uses their parameters where FSDP would not gather them again, so
        # they stay gathered until the end of the pass.
        self._is_in_loss = is_in_loss
        self._held: dict[FsdpGroup, Callable[[], None]] = {}
        self._holding = ExitStack()

    def start_step(self) -> None:
        for group in self._others:  # A failed pass may have left gradients.
            _drop_gradients(group.parameters)

    @contextmanager
    def round(self, round: Round) -> Iterator[None]:
        with super().round(round), self._holding, ExitStack() as stack:
            for group in self._others:
                hook = functools.partial(self._after_backward, group)
                stack.enter_context(group.after_backward(hook))
            yield

    def end_pass(self) -> None:
        self._holding.close()
        held, self._held = self._held, {}
        for group, post_backward in held.items():
            self._after_backward(group, post_backward)

    def _end_round(self, round: Round) -> None:
        for others in self._others.values():  # The loss may have used one outside its module.
            _drop_gradients(others)
        for group in self._groups.values():
            for member in group.members:
                versions = member.fsdp.sharded, member.fsdp.unsharded
                if any(each is not None and each.grad is not None for each in versions):
                    raise ValueError(
                        f"The parameter {self._names[member.number]!r} is under fully_shard, but "
                        "the loss uses it outside its module's forward(), where its gradient "
                        "cannot be summed. Move that use into forward(); for a penalty on the "
                        "weights, use the optimizer's weight_decay."
                    )
            if round.passes > 1:
                self._send(group, round)

    def finish_step(self, present: int) -> None:
        self._receive()
        for group in self._groups.values():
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

    def _after_backward(self, fsdp: FsdpGroup, post_backward: Callable[[], None]) -> None:
        assert self._round is not None
        _drop_gradients(self._others[fsdp])
        if (group := self._groups.get(fsdp)) is not None:
            for member in group.members:
                self._capture(group, member, self._round)
        if self._is_in_loss() and fsdp not in self._held:
            self._held[fsdp] = post_backward
            self._holding.enter_context(fsdp.never_freed())
        if fsdp not in self._held:
            post_backward()  # It finds no gradient to reduce, and only frees the parameters.
            if group is not None and self._round.passes == 1:
                self._send(group, self._round)

    def _capture(self, group: _GroupSum, member: _Member, round: Round) -> None:
        unsharded = member.fsdp.unsharded
        if unsharded is None or unsharded.grad is None:
            return
        gradient, unsharded.grad = member.fsdp.unsharded_gradient(), None
        self._note_gradient(member.number)
        if self._index is None:
            return
        if member.number not in group.round_sums:
            out = None  # A round's only gradient is sent as it is.
            if round.passes > 1:
                out = torch.empty_like(gradient, dtype=group.template.dtype)
            group.round_sums[member.number] = Accumulator(self._summation, out)
        group.round_sums[member.number].add([gradient], range(self._index, self._index + 1))

    def _send(self, group: _GroupSum, round: Round) -> None:
        self._receive()
        # Under mixed precision a gradient travels in its own narrow dtype and is added in the wide.
        dtype = group.fsdp.compute_dtype if round.passes == 1 else None
        if self._comm.rank < round.senders:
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
            self._add(group, outgoing.unbind(), round.places)
        else:
            incoming = outgoing.new_empty(round.senders * group.width)
            self._exchange.scatter(outgoing.view(-1), incoming, round.senders)
            self._last_sent = group, round.places

    def _receive(self) -> None:
        if self._last_sent is not None and (shards := self._exchange.wait()):
            self._add(self._last_sent[0], shards, self._last_sent[1])

    def _add(self, group: _GroupSum, shards: Sequence[torch.Tensor], places: range) -> None:
        if group.step_sum is None:
            group.step_sum = Accumulator(self._summation, group.template.new_empty(group.width))
        group.step_sum.add(shards, places)


@contextmanager
def keeping_own_shards(layout: Layout) -> Iterator[None]:
    """Wrap a pass that is the same on every rank, so that its gradients need no sum.

    Each rank keeps its shard of them. The parameters that the pass uses stay gathered until it
    ends. Those of the model's root group are gathered first, since they may be used outside it.
    """
    parameters = [each for group in layout.fsdp_groups for each in group.parameters]
    _drop_gradients(parameters)
    for root in fsdp_modules([layout.state.model]):
        root.unshard()
    with ExitStack() as stack:
        for group in layout.fsdp_groups:
            stack.enter_context(group.after_backward(lambda post_backward: None))
            stack.enter_context(group.never_freed())
        yield
        # A gradient that has reached a shard itself, as through full_tensor(), is set aside.
        direct = [each.sharded.grad for each in parameters]
        for each in parameters:
            each.sharded.grad = None
    for each, gradient in zip(parameters, direct, strict=True):
        if each.unsharded is not None and each.unsharded.grad is not None:
            own = _own_shard(each, layout.topology.dp)
            gradient = own if gradient is None else gradient + own
        each.sharded.grad = gradient
    _drop_gradients(parameters)
    layout.state.reshard()


def _own_shard(parameter: FsdpParameter, comm: Communicator) -> torch.Tensor:
    """Return this rank's shard of a gathered parameter's gradient."""
    gradient, shard = parameter.unsharded_gradient(), local(parameter.sharded)
    length = gradient.shape[parameter.axis]
    start = min(comm.rank * -(-length // comm.size), length)
    own = gradient.narrow(parameter.axis, start, shard.shape[parameter.axis])
    return sharded_like(parameter.sharded, torch.empty_like(shard).copy_(own))


def _drop_gradients(parameters: Iterable[FsdpParameter]) -> None:
    for parameter in parameters:
        if parameter.unsharded is not None:
            parameter.unsharded.grad = None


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
