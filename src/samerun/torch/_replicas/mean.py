"""The mean of one round's changes, added in the order of the names by all ranks together.

Each rank owns an equal slice of the flat change. Wave by wave, the ranks that have trained send
each owner its slice, and the owner adds those in order. At the end, the owners share the mean. So a
rank never holds more than one wave, and with one replica on each it sends what a step of DDP does.
"""

from __future__ import annotations

import math
from typing import TypedDict

import torch

from samerun.torch._comm.communicator import Communicator
from samerun.torch._gradients.sums import Sums
from samerun.torch._replicas.integers import Integers
from samerun.torch._replicas.options import Options, key
from samerun.torch._replicas.roster import Wave
from samerun.torch._replicas.turns import Report, add_sums
from samerun.torch._replicas.weights import Shapes, Weights, buffers_after
from samerun.torch._tensors import digests

Turn = tuple[torch.Tensor, Report]


class Outcome(TypedDict):
    """A finished round. Checkpoints store those that are still to be applied."""

    change: torch.Tensor | None
    """None if no replica took part."""
    shapes: Shapes
    buffers: dict[str, torch.Tensor]
    loss: float
    sums: Sums
    samples: str
    data: list[str]
    is_compiled: bool


class Mean:
    """All ranks call `add` for each wave, and then `finish`. They must have the same `plan`."""

    def __init__(
        self, comm: Communicator, options: Options, round: int, weights: Weights, plan: object
    ) -> None:
        self._comm, self._options, self._round = comm, options, round
        self._call, self._size = f"Replicas.train of round {round}", len(weights.start)
        self._shapes, self._start_buffers = weights.shapes, weights.buffers
        self._plan = digests.of_value([plan, self._shapes, str(weights.start.dtype)])
        edges = [self._size * rank // comm.size for rank in range(comm.size + 1)]
        self._slices = list(map(slice, edges, edges[1:]))
        own = self._own = self._slices[comm.rank]
        self._total = torch.zeros(own.stop - own.start, dtype=weights.start.dtype, device="cpu")
        self._weight, self._reports = 0, Report()
        self._samples: list[str] = []
        self._data: list[str] = []
        # With losses, each element has a weight of its own.
        self._arrived = (
            torch.zeros_like(self._total, dtype=torch.double) if options.lost_share else None
        )
        self._whole, self._part = self._integers(slice(0, self._size)), self._integers(own)

    def add(self, wave: Wave, turn: Turn | Exception | None) -> None:
        """`turn` is None if this rank has none in the wave. If it is an error, all ranks raise."""
        comm, options, message, report, largest = self._comm, self._options, None, None, []
        if isinstance(turn, tuple):
            message, report = turn
            if self._whole:
                largest = self._whole.largest(message)
                draws = key("change", dict(wave)[comm.rank], options.seed, self._round)
                message = self._whole.encode(message, largest, draws)
        error = turn if isinstance(turn, Exception) else None
        by_rank = comm.all_gather(self._call, (self._plan, report, largest), error)
        if len({plan for plan, *_ in by_rank}) > 1:
            raise ValueError(
                f"The ranks disagree in {self._call}. Pass the same steps= on every rank, and "
                "freeze and cast parameters in the same way."
            )
        received = self._send_slices(wave, message)
        for rank, name in wave:
            _, report, largest = by_rank[rank]
            assert report is not None
            change = self._part.decode(received[rank], largest) if self._part else received[rank]
            self._add_turn(name, change, report)

    def finish(self) -> Outcome:
        totals, scale = self._reports, 1.0 / (self._weight or 1)
        buffers = {name: total * scale for name, total in totals.buffers.items()}
        if self._arrived is None:
            self._total.mul_(scale)
        else:
            self._total.mul_(self._arrived.clamp_(min=1).reciprocal_().to(self._total.dtype))
        return {
            "change": self._share(self._total) if self._weight else None,
            "shapes": self._shapes,
            "buffers": buffers_after(self._start_buffers, buffers),
            "loss": totals.loss / totals.count if totals.count else math.nan,
            "sums": totals.sums,
            "samples": digests.of_value(self._samples),
            "data": self._data,
            "is_compiled": totals.is_compiled,
        }

    def _integers(self, part: slice) -> Integers | None:
        bits, sizes = self._options.bits, map(math.prod, self._shapes.values())
        return (
            Integers(bits, sizes, range(part.start, part.stop), self._total.dtype) if bits else None
        )

    def _send_slices(self, wave: Wave, message: torch.Tensor | None) -> dict[int, torch.Tensor]:
        """Return this rank's slice of each message of the wave, by its sender."""
        comm, dtype = self._comm, self._part.dtype if self._part else self._total.dtype
        sends = {} if message is None else {r: message[s] for r, s in enumerate(self._slices)}
        received = {
            rank: sends[rank] if rank == comm.rank else torch.empty_like(self._total, dtype=dtype)
            for rank, _ in wave
        }
        if comm.size > 1:
            both = ([(r, t) for r, t in each.items() if len(t)] for each in (sends, received))
            comm.wait(self._call, comm.start_transfer(*both))
        return received

    def _add_turn(self, name: str, change: torch.Tensor, report: Report) -> None:
        totals, weight = self._reports, report.rows if self._options.weighting == "rows" else 1
        if self._arrived is not None:
            lost = self._options.lost("up", name, self._round, self._size)[self._own]
            change.masked_fill_(lost, 0)
            self._arrived.add_(~lost, alpha=weight)
        self._total.add_(change.mul_(weight))  # Not `alpha=`, which may fuse the two roundings.
        self._weight += weight
        totals.loss, totals.count = totals.loss + report.loss, totals.count + report.count
        totals.is_compiled |= report.is_compiled
        add_sums(totals.sums, report.sums)
        add_sums(totals.buffers, {name: each * weight for name, each in report.buffers.items()})
        self._samples.append(report.samples)
        self._data.append(report.data)

    def _share(self, mean: torch.Tensor) -> torch.Tensor:
        """Return the whole mean, given this rank's slice of it."""
        comm, largest = self._comm, []
        if self._part:
            by_rank = comm.all_gather(self._call, self._part.largest(mean))
            largest = [max(each) for each in zip(*by_rank, strict=True)]
            mean = self._part.encode(
                mean, largest, key("mean", "", self._options.seed, self._round)
            )
        if comm.size > 1:
            own, mean = mean, mean.new_empty(self._size)
            mean[self._own] = own
            parts = [(rank, mean[s]) for rank, s in enumerate(self._slices) if s.stop > s.start]
            for transfer in comm.start_sharing(self._call, parts):
                comm.wait(self._call, transfer)
        return self._whole.decode(mean, largest) if self._whole else mean
