"""The reducers for parameters that FSDP does not manage. A reducer is reused between steps.

A hook captures each gradient as soon as autograd has finished it. The hook refuses gradients that
cannot be summed in order, even on a single rank, which has nothing to exchange.

On several ranks, gradients are flattened into buckets, as in DDP. Each rank owns an equal slice of
each bucket. In every round a rank receives its slice from all senders and adds them, and at the end
of the step the ranks all-gather the slices. Buckets take twice the gradients' memory.

Full buckets are sent at once, in a fixed order. A rank waits for a transfer only when the next
round needs the bucket, so the exchange overlaps the backward and the next forward pass. With
several micro-batches a round, a rank first adds their gradients: the leftmost partial sum lies in
the bucket, and the others where autograd has left them. So a round costs one copy, and each copy
and each addition is one call for a whole bucket.
"""

from __future__ import annotations

import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch

from samerun._compat.torch.core import foreach_add, foreach_copy, gradient_dtype
from samerun._order.schedule import Round
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.exchange import Exchange
from samerun.torch._gradients.reducer import Reducer, require_dense
from samerun.torch._gradients.summation import (
    Accumulator,
    ComplexAccumulator,
    PartialSums,
    Summation,
)
from samerun.torch._tensors.plain import ALIGNMENT_BYTES
from samerun.torch._tensors.shards import is_dtensor, local, sharded_like

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

BUCKET_BYTES = 8 << 20
_SLICES_IN_A_BUCKET = 64  # With more ranks the buckets grow, so that messages do not shrink.
_SMALL_BUCKETS = 3  # Across a network, they start the link early. Each is half the next.

_Gradients = dict[int, torch.Tensor]  # By their parameters' index. An absent one has no entry.


class HookedReducer(Reducer):
    """Captures gradients with hooks, which last as long as the reducer and act only in a round."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        super().__init__(parameters)
        self._signature = _signature(self._trained)
        handles = ExitStack()
        for index, parameter in enumerate(self._trained):
            # A weak reference, so that the model does not keep the reducer's memory alive.
            hook = functools.partial(_call_reducer, weakref.ref(self), index)
            flag, parameter.requires_grad = parameter.requires_grad, True  # Frozen, it takes none.
            handles.push(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            if is_dtensor(parameter):
                redistribute = functools.partial(_redistribute, parameter.placements)
                handles.push(parameter.register_hook(redistribute))  # type: ignore[no-untyped-call]
            parameter.requires_grad = flag
        weakref.finalize(self, handles.close)

    def fits(self, parameters: Mapping[str, torch.Tensor]) -> bool:
        """Say whether the reducer was built for these parameters, with no freeze or cast since."""
        return _signature(parameters.values()) == self._signature

    def on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        if self._round is None or gradient is None:
            return
        self._note_gradient(index)
        require_dense(self._names[index], gradient)
        if gradient.dtype != gradient_dtype(parameter):
            raise ValueError(
                f"The parameter {self._names[index]!r} is {parameter.dtype} but its gradient is "
                f"{gradient.dtype}. Set its grad_dtype to that type."
            )
        if self._index is not None:
            self._take(index, parameter, gradient)
        else:
            parameter.grad = None

    @abstractmethod
    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Add a parameter's `.grad` to the step's sum, after a pass that is not a spare."""


class SingleRankReducer(HookedReducer):
    """Within a round, autograd adds into `.grad` as in the plain loop, which copies nothing."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], summation: Summation) -> None:
        super().__init__(parameters)
        self._summation = summation
        self._sums: PartialSums[_Gradients] = PartialSums(summation)
        self._has_grad: set[int] = set()  # The parameters whose `.grad` autograd is adding to.
        self._storages: set[int] = set()  # Those of these gradients.

    def start_step(self) -> None:
        super().start_step()
        self._sums, self._has_grad, self._storages = PartialSums(self._summation), set(), set()

    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if index not in self._has_grad:
            self._has_grad.add(index)
            if _needs_copy(gradient, self._storages):
                parameter.grad = gradient.clone()

    def _end_round(self, round: Round) -> None:
        if self._summation.matches_autograd and round.width == 1:
            return
        gradients = {i: p.grad for i, p in enumerate(self._trained) if p.grad is not None}
        for parameter in self._trained:
            parameter.grad = None
        self._sums.push(gradients, range(round.first, round.stop), _add_gradients)
        self._has_grad, self._storages = set(), set()

    def finish_step(self, present: int) -> None:
        sums, self._sums = self._sums, PartialSums(self._summation)
        totals = sums.finish(_add_gradients) if present and sums.waiting else {}
        for index, parameter in enumerate(self._trained):
            if not present >> index & 1:
                parameter.grad = None
            elif index in totals:
                parameter.grad = totals[index]


class BucketReducer(HookedReducer):
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        summation: Summation,
        comm: Communicator,
        send_early: Callable[..., None] | None,
        spans_hosts: bool = False,
    ) -> None:
        """A full bucket is sent during backward, through `send_early(function, *arguments)`.

        With None, buckets are sent after a round, so they never interleave with FSDP's or TP's ops.
        """
        super().__init__(parameters)
        self._send_early, self._gathering = send_early, Exchange(comm)
        small = _SMALL_BUCKETS if spans_hosts and send_early else 0
        groups = fill_buckets(self._trained, comm.size, small)
        self._buckets = [Bucket(group, summation, comm, spans_hosts) for group in groups]
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.parameters}
        self._sent = 0  # How many buckets have been sent in this round.
        self._storages: set[int] = set()  # Those of this pass's gradients that are being kept.

    def end_pass(self) -> None:
        for bucket in self._buckets:
            if bucket.arrived:
                self._collect(bucket)
        self._storages.clear()

    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        bucket, parameter.grad = self._bucket_of[index], None
        bucket.arrived[index] = local(gradient)
        if len(bucket.arrived) < len(bucket.parameters):
            return
        self._collect(bucket)
        bucket.is_full = self._is_last
        if self._send_early is not None:
            while self._sent < len(self._buckets) and self._buckets[self._sent].is_full:
                self._send_early(self._buckets[self._sent].send, self._round)
                self._sent += 1

    def _collect(self, bucket: Bucket) -> None:
        assert self._index is not None
        bucket.collect(self._index, self._storages)

    def _end_round(self, round: Round) -> None:
        unsent, self._sent = self._buckets[self._sent :], 0
        for bucket in unsent:
            bucket.send(round)

    def finish_step(self, present: int) -> None:
        if not present:
            for bucket in self._buckets:
                bucket.discard_sums()
            for parameter in self._trained:
                parameter.grad = None
            return
        fulls = [bucket.finish_own_slice() for bucket in self._buckets]
        self._gathering.gather(*fulls)
        for bucket, full in zip(self._buckets, fulls, strict=True):  # While the slices travel.
            for index, total in bucket.gradients_in(full).items():
                self._trained[index].grad = total if present >> index & 1 else None
        self._gathering.wait()


def fill_buckets(
    parameters: Sequence[torch.Tensor], ranks: int, small: int
) -> list[dict[int, torch.Tensor]]:
    """Group parameters by dtype, in the order in which a backward pass usually finishes them."""
    full: list[dict[int, torch.Tensor]] = []
    limit = BUCKET_BYTES * max(1, ranks // _SLICES_IN_A_BUCKET)
    filling: dict[torch.dtype, tuple[dict[int, torch.Tensor], int]] = {}
    # Vectors go last: a block often lists its norms after the layers that they feed.
    for index, parameter in sorted(enumerate(parameters), key=lambda p: (p[1].ndim < 2, -p[0])):
        dtype = gradient_dtype(parameter)
        members, size = filling.pop(dtype, ({}, 0))
        members[index] = parameter
        size += local(parameter).numel() * dtype.itemsize
        if size >= limit >> max(small - len(full), 0):
            full.append(members)
        else:
            filling[dtype] = members, size
    return full + [members for members, _ in filling.values()]


class Bucket:
    """Send and receive buffers for parameters of one dtype, keyed by their index in the reducer."""

    def __init__(
        self,
        parameters: dict[int, torch.Tensor],
        summation: Summation,
        comm: Communicator,
        spans_hosts: bool,
    ) -> None:
        self.parameters = parameters
        self.arrived: _Gradients = {}
        """This pass's gradients, until `collect` takes them."""
        self.is_full = False
        """Whether the round's last pass has given all its gradients."""
        self._summation, self._rank = summation, comm.rank
        self._exchange = Exchange(comm, is_within_host=not spans_hosts)
        first = next(iter(parameters.values()))
        dtype = gradient_dtype(first)
        unit = ALIGNMENT_BYTES // dtype.itemsize  # Each starts as a tensor of its own would.
        self._geometry = {}  # The shape, strides and offset of each gradient.
        end = 0
        for index, parameter in parameters.items():
            shard = local(parameter)
            self._geometry[index] = shard.shape, _gradient_strides(shard), end
            end += _round_up(shard.numel(), unit)
        self._width = _round_up(max(end, 1), unit * comm.size) // comm.size  # Of one slice.
        self._outgoing = torch.zeros(self._width * comm.size, dtype=dtype, device=first.device)
        self._incoming = torch.empty_like(self._outgoing)
        self._outgoing_views = self._views(self._outgoing)
        # -0.0 is the one value that changes no sum: +0.0 would turn a sum of -0.0 into +0.0.
        self._absent = ComplexAccumulator.ABSENT if dtype.is_complex else -0.0
        self._block: PartialSums[_Gradients] = PartialSums(summation)  # Of this round's passes.
        self._places = range(0)  # Of the slices that are on their way.
        # The buffer for the step's sum, and the accumulator that fills this rank's slice of it.
        self._step_sum: tuple[torch.Tensor, Accumulator] | None = None

    def collect(self, place: int, storages: set[int]) -> None:
        """Add the gradients that have `arrived` from the micro-batch at `place` to the round's."""
        gradients, self.arrived = self.arrived, {}
        waiting = self._block.waiting
        if not waiting:
            gradients = self._store(gradients)
        self._block.push(gradients, range(place, place + 1), _add_gradients)
        if len(waiting) > 1 and waiting[-1] is gradients:
            gradients |= {i: g.clone() for i, g in gradients.items() if _needs_copy(g, storages)}

    def send(self, round: Round) -> None:
        """Start the exchange of a round."""
        self.is_full = False
        filled = self._store(self._block.finish(_add_gradients) if self._block.waiting else {})
        outgoing, senders = self._outgoing[:0], round.senders
        if self._rank < senders:
            outgoing = self._outgoing
            for index in self.parameters.keys() - filled.keys():
                self._outgoing_views[index].fill_(self._absent)
        self._exchange.scatter(outgoing, self._incoming[: senders * self._width], senders)
        self._places = round.places

    def finish_own_slice(self) -> torch.Tensor:
        """Return memory that no later step writes to, with this rank's slice of the sum in it."""
        self._receive()
        assert self._step_sum is not None
        (full, own_slice), self._step_sum = self._step_sum, None
        own_slice.finish()
        return full

    def gradients_in(self, full: torch.Tensor) -> _Gradients:
        # Detached, since a view refuses detach_(), which some loops call on their gradients.
        views = self._views(full).items()
        return {i: sharded_like(self.parameters[i], view.detach()) for i, view in views}

    def discard_sums(self) -> None:
        self._receive()
        self._step_sum, self._block = None, PartialSums(self._summation)

    def _receive(self) -> None:
        """Wait for the transfer in flight, and add the slices that it brought."""
        if slices := self._exchange.wait():
            if self._step_sum is None:
                full = torch.empty_like(self._outgoing)
                own_slice = full.narrow(0, self._rank * self._width, self._width)
                kind = ComplexAccumulator if full.is_complex() else Accumulator
                self._step_sum = full, kind(self._summation, own_slice)
            self._step_sum[1].add(slices, self._places)

    def _store(self, gradients: _Gradients) -> _Gradients:
        """Copy into the bucket those that are not there, and return its views of them all."""
        self._receive()  # The last round's transfer may still be reading the bucket.
        views = self._outgoing_views
        if new := [index for index, each in gradients.items() if each is not views[index]]:
            with torch.no_grad():
                foreach_copy([views[i] for i in new], [gradients[i] for i in new])
        return {index: views[index] for index in gradients}

    def _views(self, flat: torch.Tensor) -> dict[int, torch.Tensor]:
        return {index: flat.as_strided(*each) for index, each in self._geometry.items()}


def _add_gradients(left: _Gradients, right: _Gradients) -> _Gradients:
    if both := [index for index in right if index in left]:
        with torch.no_grad():
            foreach_add([local(left[i]) for i in both], [local(right[i]) for i in both])
    for index in right.keys() - left.keys():
        left[index] = right[index].clone()  # It may share its memory, and will be added to.
    return left


def _needs_copy(gradient: torch.Tensor, storages: set[int]) -> bool:
    """Say whether a gradient is unlike one from a bucket, or shares one of these storages.

    Autograd can hand two parameters views of one tensor, and adding to one would add to both. A
    storage's address may have been freed and used again, which only costs a copy.
    """
    shard = local(gradient)
    storage = shard.untyped_storage().data_ptr()
    is_shared = storage in storages
    storages.add(storage)
    return is_shared or shard.storage_offset() > 0 or shard.is_conj()


def _gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that autograd gives a gradient. The bits of its norm depend on them."""
    if torch.empty_like(parameter, device="meta").stride() == parameter.stride():
        return parameter.stride()
    return torch.empty(parameter.shape, device="meta").stride()


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _redistribute(placements: tuple[Placement, ...], gradient: DTensor) -> DTensor:
    """Reduce a gradient across tensor-parallel ranks after each micro-batch, not after several."""
    if gradient.placements == placements:
        return gradient
    return gradient.redistribute(placements=placements)


def _call_reducer(weak: weakref.ref[HookedReducer], index: int, parameter: torch.Tensor) -> None:
    if (reducer := weak()) is not None:
        reducer.on_gradient(index, parameter)


def _signature(parameters: Iterable[torch.Tensor]) -> list[object]:
    return [(id(p), p.shape, p.stride(), p.dtype, gradient_dtype(p), p.device) for p in parameters]
