"""The parts that sum the micro-batches' gradients across ranks.

A step runs in rounds. In each, the first ranks compute a block of consecutive micro-batches each,
add its gradients, and send the sum. So rank order is micro-batch order. A `Dealing` plans them.

A `Reducer` captures the gradients of some parameters, and leaves their sums on `.grad`. It moves
gradients between ranks with an `Exchange`, and adds them in the order of a `Summation`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from samerun._order.schedule import Round


class Reducer(ABC):
    """Sums the gradients of a set of parameters. All data-parallel ranks make the same rounds."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._names, self._trained = list(parameters), list(parameters.values())
        self._round: Round | None = None
        self._index: int | None = None  # Of this pass's micro-batch.
        self._is_last = False
        self._arrived: set[int] = set()  # The parameters that have a gradient in this pass.
        self.present = 0
        """Bit i is set if this rank has had a gradient of parameter i in this step."""

    def start_step(self) -> None:
        """Begin a sum. The parameters must have no gradients."""
        self.present = 0

    @contextmanager
    def round(self, round: Round) -> Iterator[None]:
        """Wrap the passes of one round."""
        self._round = round
        try:
            yield
            self._end_round(round)
        finally:
            self._round = None

    def start_pass(self, index: int | None, *, is_last: bool) -> None:
        """Prepare for a micro-batch's backward pass. With None, its gradients are discarded."""
        self._index, self._is_last, self._arrived = index, is_last, set()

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
        if self._index is not None:
            self.present |= 1 << index

    @abstractmethod
    def _end_round(self, round: Round) -> None: ...

    @abstractmethod
    def finish_step(self, present: int) -> None:
        """Put the sums on `.grad` of the parameters that were `present` on any rank."""


def require_dense(name: str, gradient: torch.Tensor) -> None:
    if gradient.layout != torch.strided:
        raise ValueError(
            f"The parameter {name!r} has a sparse gradient, whose sum has no fixed order. Make it "
            "dense: pass sparse=False to the embedding."
        )
