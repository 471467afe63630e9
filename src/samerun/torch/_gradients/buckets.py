"""The reducer for several ranks that all hold the same parameters.

Gradients lie end to end in buckets, so that one collective moves many. Each rank owns an equal
slice of each bucket. In every round it receives that slice from all senders and adds them, and at
the end of the step the ranks gather the slices. The buckets take twice the gradients' memory.

A complete bucket leaves at once, in a fixed order. Nobody waits for it until the next round needs
it again, so the exchange overlaps both passes. With several micro-batches a round, a rank first
adds its own in the bucket.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from samerun._compat.torch.core import gradient_dtype
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.capture import HookedReducer
from samerun.torch._gradients.reducer import Accumulator, Summation, Transfer
from samerun.torch._tensors.shards import local, sharded_like

BUCKET_BYTES = 8 << 20
# A gradient starts where a tensor of its own would: kernels choose their path by the alignment.
_ALIGNMENT_BYTES = 512


class BucketReducer(HookedReducer):
    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        summation: Summation,
        comm: Communicator,
        send_early: Callable[..., None] | None,
    ) -> None:
        """A complete bucket leaves in mid-pass, through `send_early(function, *arguments)`.

        With None, buckets leave when a round ends, clear of the model's own collectives.
        """
        super().__init__(parameters)
        self._send_early = send_early
        self._buckets = [Bucket(group, summation, comm) for group in _fill_buckets(self._trained)]
        self._bucket_of = {index: bucket for bucket in self._buckets for index in bucket.parameters}
        self._sent = 0  # The buckets that have left in this round.

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        super().start_pass(is_real=is_real, is_last=is_last)
        for bucket in self._buckets:
            bucket.awaited = set(bucket.parameters)

    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        self._bucket_of[index].put(index, local(gradient).detach())
        parameter.grad = None
        if self._is_last and self._send_early is not None:
            while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
                self._send_early(self._buckets[self._sent].send, self._senders)
                self._sent += 1

    def _end_round(self, senders: int) -> None:
        unsent, self._sent = self._buckets[self._sent :], 0
        for bucket in unsent:
            bucket.send(senders)

    def finish_step(self, present: int) -> None:
        if not present:
            for bucket in self._buckets:
                bucket.discard_sums()
            for parameter in self._trained:
                parameter.grad = None
            return
        for bucket in self._buckets:
            bucket.start_gathering()
        for bucket in self._buckets:
            for index, total in bucket.take_sums().items():
                self._trained[index].grad = total if present >> index & 1 else None


def _fill_buckets(parameters: Sequence[torch.Tensor]) -> list[dict[int, torch.Tensor]]:
    """Group parameters by dtype, in the order in which a backward pass usually finishes them."""
    full = []
    filling: dict[torch.dtype, tuple[dict[int, torch.Tensor], int]] = {}
    for index, parameter in reversed(list(enumerate(parameters))):
        dtype = gradient_dtype(parameter)
        members, size = filling.pop(dtype, ({}, 0))
        members[index] = parameter
        size += local(parameter).numel() * dtype.itemsize
        if size >= BUCKET_BYTES:
            full.append(members)
        else:
            filling[dtype] = members, size
    return full + [members for members, _ in filling.values()]


class Bucket:
    """Parameters of one dtype, by their index in the reducer, and room to send and receive them."""

    def __init__(
        self, parameters: dict[int, torch.Tensor], summation: Summation, comm: Communicator
    ) -> None:
        self.parameters = parameters
        self.awaited: set[int] = set()
        """The parameters whose gradients this pass has not given yet."""
        self._make_accumulator = summation.make_accumulator
        self._exchange, self._rank = summation.make_exchange(comm), comm.rank
        first = next(iter(parameters.values()))
        dtype = gradient_dtype(first)
        unit = _ALIGNMENT_BYTES // dtype.itemsize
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
        self._absent = complex(-0.0, -0.0) if dtype.is_complex else -0.0
        self._round_sums: dict[int, Accumulator] = {}
        self._in_flight: tuple[Transfer, int] | None = None  # With the slices that it brings.
        # Room for the step's sum, and the accumulator that fills this rank's slice of it.
        self._step_sum: tuple[torch.Tensor, Accumulator] | None = None

    def put(self, index: int, gradient: torch.Tensor) -> None:
        self._receive()
        if index not in self._round_sums:
            self._round_sums[index] = self._make_accumulator(self._outgoing_views[index])
        self._round_sums[index].add(gradient)
        self.awaited.discard(index)

    def send(self, senders: int) -> None:
        """Start the exchange of a round in which the first `senders` ranks had a micro-batch."""
        self._receive()
        round_sums, self._round_sums = self._round_sums, {}
        if self._rank < senders:
            outgoing = self._outgoing
            for index, view in self._outgoing_views.items():
                if index in round_sums:
                    round_sums[index].finish()
                else:
                    view.fill_(self._absent)
        else:
            outgoing = self._outgoing[:0]
        incoming = self._incoming[: senders * self._width]
        self._in_flight = self._exchange.scatter(outgoing, incoming, senders), senders

    def start_gathering(self) -> None:
        """Finish this rank's slice of the sum, and start fetching the others."""
        self._receive()
        assert self._step_sum is not None
        full, own_slice = self._step_sum
        own_slice.finish()
        self._in_flight = self._exchange.gather(full), 0

    def take_sums(self) -> dict[int, torch.Tensor]:
        """Return each parameter's sum, in memory that no later step writes to."""
        self._receive()
        assert self._step_sum is not None
        (full, _), self._step_sum = self._step_sum, None
        # Detached, since a view refuses detach_(), which some loops call on their gradients.
        views = self._views(full).items()
        return {i: sharded_like(self.parameters[i], view.detach()) for i, view in views}

    def discard_sums(self) -> None:
        self._receive()
        self._step_sum = None

    def _receive(self) -> None:
        """Wait for the transfer in flight, and add the slices that it brought."""
        if self._in_flight is None:
            return
        (wait, senders), self._in_flight = self._in_flight, None
        wait()
        if senders:
            if self._step_sum is None:
                full = torch.empty_like(self._outgoing)
                own_slice = full.narrow(0, self._rank * self._width, self._width)
                self._step_sum = full, self._make_accumulator(own_slice)
            self._step_sum[1].add(*torch.split(self._incoming, self._width)[:senders])

    def _views(self, flat: torch.Tensor) -> dict[int, torch.Tensor]:
        return {index: flat.as_strided(*each) for index, each in self._geometry.items()}


def _gradient_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that autograd gives a gradient. The bits of its norm depend on them."""
    if torch.empty_like(parameter, device="meta").stride() == parameter.stride():
        return parameter.stride()
    return torch.empty(parameter.shape, device="meta").stride()


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
