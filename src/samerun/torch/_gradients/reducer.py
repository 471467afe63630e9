"""The parts that sum the micro-batches' gradients across ranks.

A step runs in rounds. In each, the first `senders` ranks compute consecutive micro-batches, one
each unless `micro_batches_per_round` is larger. So rank order is micro-batch order.

A `Reducer` captures the gradients of some parameters, and leaves their sums on `.grad`. It moves
gradients between ranks with an `Exchange`, and adds them with an `Accumulator`. A `Summation` pairs
the two, and works with every reducer. To add a summation, write a module like `ordered_sum` and
list it in `backward.SUMMATIONS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from samerun._compat.torch.distributed import start_all_gather
from samerun.torch._comm.communicator import Communicator

# Gloo's all-gather copies twice. For few ranks, one broadcast from each takes half the time.
_BROADCAST_UP_TO_RANKS = 4


class Accumulator(Protocol):
    """Sums one or more terms. The result must not depend on how calls of `add` group the terms.

    A gradient that is absent from a round arrives as -0.0 or, on one rank, not at all.
    """

    def add(self, *terms: torch.Tensor) -> None: ...

    def finish(self) -> torch.Tensor: ...


class Exchange:
    """Moves flat tensors between ranks, one at a time. Rank r owns slice r of each tensor.

    An all-reduce adds in an order that depends on the number of ranks, so here each slice travels
    unsummed to its owner. That costs an all-to-all a round, where DDP has an all-reduce a step.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._in_flight: list[tuple[dist.Work, str]] = []  # Each with its device type.
        self._arriving: Sequence[torch.Tensor] = ()

    def scatter(self, outgoing: torch.Tensor, incoming: torch.Tensor, senders: int) -> None:
        """Start filling `incoming` with this rank's slice of each sender's `outgoing`.

        On a rank that is not among the first `senders`, `outgoing` is empty.
        """
        size, width = self._comm.size, len(incoming) // senders
        work = dist.all_to_all_single(
            _as_real(incoming),
            _as_real(outgoing),
            [width] * senders + [0] * (size - senders),
            [len(outgoing) // size] * size,
            self._comm.group_for(incoming.device),
            async_op=True,
        )
        self._in_flight = [(work, incoming.device.type)]
        self._arriving = incoming.view(senders, width).unbind()

    def gather(self, full: torch.Tensor) -> None:
        """Start filling each slice of `full` from its owner."""
        full, group = _as_real(full), self._comm.group_for(full.device)
        slices = full.chunk(self._comm.size)
        if full.is_cpu and self._comm.size <= _BROADCAST_UP_TO_RANKS:
            works = [
                dist.broadcast(part, group=group, group_src=owner, async_op=True)
                for owner, part in enumerate(slices)
            ]
        else:
            works = [start_all_gather(full, slices[self._comm.rank], group)]
        self._in_flight = [(work, full.device.type) for work in works]

    def wait(self) -> Sequence[torch.Tensor]:
        """Wait for the transfer. After a `scatter`, the first call returns the slices by rank."""
        slices, self._arriving = self._arriving, ()
        while self._in_flight:
            self._comm.wait("Run.backward", *self._in_flight.pop())
        return slices


class Summation(NamedTuple):
    make_accumulator: Callable[[torch.Tensor | None], Accumulator]
    """Takes the output tensor, which sets the dtype. Given None, it may add into its first term."""
    make_exchange: Callable[[Communicator], Exchange] = Exchange
    matches_autograd: bool = False
    """Whether autograd's `grad += new` gives the same sum, so that a single rank may rely on it. A
    round is always summed that way, so `micro_batches_per_round` above 1 needs this to be True."""


class Reducer(ABC):
    """Sums the gradients of a set of parameters. All data-parallel ranks make the same rounds."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._names, self._trained = list(parameters), list(parameters.values())
        self._senders = 0  # Outside a round there are none.
        self._is_real = self._is_last = False
        self._arrived: set[int] = set()  # The parameters that have a gradient in this pass.
        self.present = 0
        """Bit i is set if this rank has had a gradient of parameter i in this step."""

    def start_step(self) -> None:
        """Begin a sum. The parameters must have no gradients."""
        self.present = 0

    @contextmanager
    def round(self, senders: int) -> Iterator[None]:
        """Wrap the passes of one round, in which the first `senders` ranks have a micro-batch."""
        self._senders = senders
        try:
            yield
            self._end_round()
        finally:
            self._senders = 0

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        """Prepare for one backward pass. Unless `is_real`, its gradients are discarded."""
        self._is_real, self._is_last, self._arrived = is_real, is_last, set()

    def end_pass(self) -> None:  # noqa: B027
        """Finish what the backward pass has left."""

    def _note_gradient(self, index: int) -> None:
        if index in self._arrived:
            raise ValueError(
                f"The parameter {self._names[index]!r} received a gradient twice in one "
                "micro-batch, so its sum cannot be ordered. Pass use_reentrant=False to activation "
                "checkpointing, and do not call backward() inside the loss function."
            )
        self._arrived.add(index)
        if self._is_real:
            self.present |= 1 << index

    @abstractmethod
    def _end_round(self) -> None: ...

    @abstractmethod
    def finish_step(self, present: int) -> None:
        """Put the sums on `.grad` of the parameters that were `present` on any rank."""


def require_dense(name: str, gradient: torch.Tensor) -> None:
    if gradient.layout != torch.strided:
        raise ValueError(
            f"The parameter {name!r} has a sparse gradient, whose sum has no fixed order. Make it "
            "dense: pass sparse=False to the embedding."
        )


def _as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat
