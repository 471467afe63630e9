"""The sum from left to right, `((g0 + g1) + g2) + ...`, which is that of the one-process loop.

An all-reduce adds in an order that depends on the number of ranks. Here each element travels
unsummed to the rank that owns it, and that rank adds in micro-batch order. So the result depends
neither on who computed a term nor on where the slices end. The cost is one all-to-all for each
round, where DDP has one all-reduce for each step.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from samerun._compat.torch.core import local
from samerun._compat.torch.distributed import start_all_gather
from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.reducer import Summation, Transfer

# Gloo's all-gather copies twice. For few ranks, one broadcast from each takes half the time.
_BROADCAST_UP_TO_RANKS = 4


class LeftFold:
    """An `Accumulator` that adds each term to the sum of those before it."""

    def __init__(self, out: torch.Tensor | None) -> None:
        self._out = out
        self._total: torch.Tensor | None = None

    def add(self, *terms: torch.Tensor) -> None:
        if self._total is None:
            if self._out is None:
                self._total, terms = terms[0], terms[1:]
            elif len(terms) > 1 and terms[0].dtype == self._out.dtype:  # This saves a copy.
                self._total, terms = torch.add(terms[0], terms[1], out=self._out), terms[2:]
            else:
                self._total, terms = self._out.copy_(terms[0]), terms[1:]
        for term in terms:
            local(self._total).add_(local(term))

    def finish(self) -> torch.Tensor:
        assert self._total is not None
        return self._total


class AllToAllExchange:
    """An `Exchange` made of asynchronous collectives."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def scatter(self, outgoing: torch.Tensor, incoming: torch.Tensor, senders: int) -> Transfer:
        size = self._comm.size
        work = dist.all_to_all_single(
            _as_real(incoming),
            _as_real(outgoing),
            [len(incoming) // senders] * senders + [0] * (size - senders),
            [len(outgoing) // size] * size,
            self._comm.group_for(incoming.device),
            async_op=True,
        )
        return self._transfer([work], incoming.device)

    def gather(self, full: torch.Tensor) -> Transfer:
        full, group = _as_real(full), self._comm.group_for(full.device)
        slices = full.chunk(self._comm.size)
        if full.is_cpu and self._comm.size <= _BROADCAST_UP_TO_RANKS:
            works = [
                dist.broadcast(part, group=group, group_src=owner, async_op=True)
                for owner, part in enumerate(slices)
            ]
        else:
            works = [start_all_gather(full, slices[self._comm.rank], group)]
        return self._transfer(works, full.device)

    def _transfer(self, works: list[dist.Work], device: torch.device) -> Transfer:
        def wait() -> None:
            while works:
                self._comm.wait("Run.backward", works.pop(), device.type)

        return wait


ORDERED = Summation(AllToAllExchange, LeftFold, matches_autograd=True)


def _as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat
