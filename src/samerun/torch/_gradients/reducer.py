"""The parts that sum the micro-batches' gradients across ranks.

A step runs in rounds. In each, the first `senders` ranks compute consecutive micro-batches, one
each unless `micro_batches_per_round` is larger. So rank order is micro-batch order.

A `Reducer` captures the gradients of some parameters, and leaves their sums on `.grad`. It moves
them between ranks with an `Exchange`, and adds them with an `Accumulator`. Those two make a
`Summation`, which works with every reducer. A new one is a module, and a line in the table of
`choose`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from samerun.torch._comm.communicator import Communicator

Transfer = Callable[[], None]
"""A transfer in flight. Calling it waits for its end, or on a GPU makes the stream wait."""


class Reducer(Protocol):
    """Sums the gradients of a set of parameters. All data-parallel ranks make the same rounds."""

    present: int
    """Bit i is set if this rank has had a gradient of parameter i in this step."""

    def start_step(self) -> None:
        """Begin a sum. The parameters must have no gradients."""

    def round(self, senders: int) -> AbstractContextManager[None]:
        """Wrap the passes of one round, in which the first `senders` ranks have a micro-batch."""

    def start_pass(self, *, is_real: bool, is_last: bool) -> None:
        """Expect one backward pass. If it is not real, it only keeps step, and is discarded."""

    def finish_step(self, present: int) -> None:
        """Put the sums on `.grad` of the parameters that were `present` on any rank."""


class Exchange(Protocol):
    """Moves flat tensors between ranks. Each is cut into equal slices, and rank r owns slice r."""

    def scatter(self, outgoing: torch.Tensor, incoming: torch.Tensor, senders: int) -> Transfer:
        """Fill `incoming` with this rank's slice of each sender's `outgoing`, in rank order.

        On a rank that is not among the first `senders`, `outgoing` is empty.
        """

    def gather(self, full: torch.Tensor) -> Transfer:
        """Fill each slice of `full` from its owner."""


class Accumulator(Protocol):
    """One sum of at least one term. Its bits must not depend on how `add` groups the terms."""

    def add(self, *terms: torch.Tensor) -> None: ...

    def finish(self) -> torch.Tensor:
        """Return the sum."""


class Summation(NamedTuple):
    make_exchange: Callable[[Communicator], Exchange]
    make_accumulator: Callable[[torch.Tensor | None], Accumulator]
    """Takes the tensor to sum into, in whose dtype it adds. With None it may keep its terms."""
    matches_autograd: bool
    """Whether autograd's own `grad += new` gives the same sum, so that one rank may use that."""
