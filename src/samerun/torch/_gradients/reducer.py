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
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch

from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.exchange import Exchange


class Accumulator(Protocol):
    """Sums one or more terms. The result must not depend on how calls of `add` group the terms.

    A gradient that is absent from a round arrives as -0.0 or, on one rank, not at all.
    """

    def add(self, *terms: torch.Tensor) -> None: ...

    def finish(self) -> torch.Tensor: ...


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
