"""A rank's forward and backward passes in one call of `Run.backward`, round by round.

A rank whose loss function fails still takes part in the remaining rounds, so that all ranks raise
at the end of the step and none is left waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from samerun._loader.step import MicroBatch, Step
from samerun._order.schedule import Round
from samerun._samples.global_rng import seed_all
from samerun.torch._comm.traffic import TrafficWatch
from samerun.torch._gradients import sums
from samerun.torch._gradients.idle_ranks import fresh_copy
from samerun.torch._gradients.loss_checks import LossChecks, LossFunction
from samerun.torch._gradients.phases import Phase
from samerun.torch._gradients.reducer import Reducer
from samerun.torch._gradients.side_effects import BufferReplay
from samerun.torch._state.layout import Layout
from samerun.torch._tensors import digests, gpu
from samerun.torch._tensors.plain import to_device
from samerun.torch._tensors.shards import full_tensor

OnePass = Callable[[MicroBatch, bool], sums.Returned]
"""Runs a micro-batch forward and backward. The flag is True if it is an idle rank's spare."""


@dataclass
class Call:
    """What the passes of one call of `Run.backward` share."""

    name: str
    step: Step
    micro_batch_count: int  # Of all ranks together.
    rounds: list[Round]
    layout: Layout
    device: torch.device
    phase: Phase
    checks: LossChecks
    buffers: BufferReplay
    own_sums: dict[int, sums.Sums] = field(default_factory=dict)  # Of this rank's micro-batches.
    last_forward: torch.cuda.Event | None = None  # After it, all the losses can be read.

    def forward(self, function: LossFunction, micro: MicroBatch) -> object:
        """Call the user's function on a micro-batch, on the device and under its seed."""
        return self.seeded(function, to_device(micro.batch, self.device), micro.seed, micro.index)

    def seeded(self, function: LossFunction, argument: object, seed: int, index: int) -> object:
        seed_all(self.phase.seed(seed))
        returned = self.checks.call_loss(function, argument, index)
        for group in self.layout.fsdp_groups:
            group.keep_unfrozen()
        return returned


def loss_pass(call: Call, loss_fn: LossFunction) -> OnePass:
    has_spares = bool(call.layout.fsdp_groups) and call.layout.topology.dp.size > 1

    def run(micro: MicroBatch, is_spare: bool) -> sums.Returned:
        total, count, extra = sums.checked(call.forward(loss_fn, micro), len(micro.ids))
        if not call.layout.has_collective_passes:  # Those gather the loss after backward.
            call.last_forward = gpu.mark(call.device)
        call.checks.inspect_first_loss(total)
        if total.requires_grad or count != 0 or has_spares:
            call.checks.note_summed_loss(total)
            call.checks.call_backward([total])
        return sums.Returned(full_tensor(total.detach()), full_tensor(count), extra)

    return run


class Rounds:
    """Runs this rank's micro-batches, and keeps their results or the first failure."""

    def __init__(self, call: Call, one_pass: OnePass, spare: MicroBatch | None) -> None:
        self._call, self._one_pass, self._spare = call, one_pass, spare
        self._outputs: list[tuple[int, sums.Returned, str]] = []
        self._failure: Exception | None = None

    def run(self, reducers: list[Reducer], traffic: TrafficWatch) -> list[sums.MicroBatchResult]:
        rank = self._call.layout.topology.dp.rank
        mine = {micro.index: micro for micro in self._call.step.micro_batches}
        for round in self._call.rounds:
            own = round.block(rank)
            # Under FSDP, every rank runs as many passes as data-parallel rank 0.
            passes = len(own) if self._spare is None else round.passes
            with traffic.round(), contextlib.ExitStack() as stack:
                for reducer in reducers:
                    stack.enter_context(reducer.round(round))
                for number in range(passes):
                    index = own[number] if number < len(own) else None
                    micro = None if index is None else mine.get(index)
                    real = None if micro is None else index
                    for reducer in reducers:
                        reducer.start_pass(real, is_last=number == passes - 1)
                    self._run_one(index, micro)
                    for reducer in reducers:
                        reducer.end_pass()
        if self._failure is not None:
            raise self._failure
        self._call.own_sums = {index: returned.sums for index, returned, _ in self._outputs}
        rank = self._call.layout.topology.comm.rank
        with gpu.reading_up_to(self._call.last_forward, self._call.device):
            return [sums.result_of(*output, rank) for output in self._outputs]

    def _run_one(self, index: int | None, micro: MicroBatch | None) -> None:
        """`index` is None if this rank is idle. `micro` is also None if its rows were skipped."""
        if self._failure is not None:
            return
        buffers = self._call.buffers
        try:
            if micro is not None:
                digest = digests.of_value(micro.batch)  # First: the user's function may edit it.
                self._outputs.append((micro.index, self._one_pass(micro, False), digest))
                buffers.end_pass(micro.index)
            else:
                if self._spare is not None:
                    self._one_pass(fresh_copy(self._spare), True)
                    buffers.undo()
                if index is not None:
                    self._outputs.append((index, sums.Returned(torch.zeros(()), 0, {}), ""))
            self._call.phase.drop_other_gradients()
        except Exception as error:
            buffers.undo()
            if self._call.layout.has_collective_passes:
                raise  # A failed rank can finish the reducers' collectives, but not the model's.
            self._failure = error
