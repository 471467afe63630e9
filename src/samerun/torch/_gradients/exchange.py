"""Moving slices of gradients between ranks. Nothing is added here.

An all-reduce adds in an order that depends on the number of ranks, so each slice travels unsummed
to its owner, and the owners then send their sums to all. Each half costs half of an all-reduce's
bytes. On the CPU both are point-to-point messages; NCCL's collectives are as fast as those.

A message is written by the thread that sends it, and a collective by one of gloo's. Within a host
there is no link to fill, and the collective lets the next pass start sooner.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from samerun._compat.torch.distributed import start_all_gather
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.transfer import Transfer

_CALL = "Run.backward"


class Exchange:
    """Moves flat tensors between ranks, one at a time. Rank r owns slice r of each tensor.

    All ranks of the communicator start their exchanges in the same order.
    """

    def __init__(self, comm: Communicator, *, is_within_host: bool = False) -> None:
        self._comm, self._is_within_host = comm, is_within_host
        self._in_flight: Iterable[dist.Work | Transfer] = ()
        self._device_type = "cpu"
        self._arriving: Sequence[torch.Tensor] = ()

    def scatter(
        self, outgoing: torch.Tensor, incoming: torch.Tensor, senders: int | Sequence[int]
    ) -> None:
        """Start fetching this rank's slice of each sender's `outgoing`.

        `senders` are ranks in rising order, or a number of first ranks. `incoming` has room for a
        slice of each. On any other rank, `outgoing` is empty.
        """
        comm, ranks = self._comm, range(senders) if isinstance(senders, int) else senders
        width = len(incoming) // len(ranks)
        slices = dict(zip(ranks, incoming.view(len(ranks), width).unbind(), strict=True))
        work: dist.Work | Transfer
        if incoming.is_cpu and not self._is_within_host:
            rows = outgoing.view(comm.size, width).unbind() if comm.rank in slices else ()
            work = comm.start_transfer(enumerate(rows), slices.items())
            if rows:
                slices[comm.rank] = rows[comm.rank]
        else:
            work = dist.all_to_all_single(
                _as_real(incoming),
                _as_real(outgoing),
                [width if rank in slices else 0 for rank in range(comm.size)],
                [len(outgoing) // comm.size] * comm.size,
                comm.group_for(incoming.device),
                async_op=True,
            )
        self._in_flight, self._arriving = [work], list(slices.values())
        self._device_type = incoming.device.type

    def gather(self, *tensors: torch.Tensor) -> None:
        """Start filling each slice of these tensors from its owner.

        Part of it may start only in `wait`, so all ranks call that in the same order too.
        """
        comm, device = self._comm, tensors[0].device
        sliced = [(full, full.chunk(comm.size)) for full in map(_as_real, tensors)]
        self._device_type = device.type
        if device.type == "cpu":
            parts = [(owner, s.view(-1)) for _, slices in sliced for owner, s in enumerate(slices)]
            self._in_flight = comm.start_sharing(_CALL, parts)
        else:
            group = comm.group_for(device)
            self._in_flight = [start_all_gather(full, s[comm.rank], group) for full, s in sliced]

    def wait(self) -> Sequence[torch.Tensor]:
        """Wait for the transfer. After a `scatter`, the first call returns each sender's slice.

        They are views of `incoming`, but this rank's own may be a view of `outgoing`.
        """
        slices, self._arriving = self._arriving, ()
        in_flight, self._in_flight = self._in_flight, ()
        for work in in_flight:
            self._comm.wait(_CALL, work, self._device_type)
        return slices


def _as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat
