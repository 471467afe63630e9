"""The reducer for one data-parallel rank, which has nothing to exchange.

Within a round it lets autograd add into `.grad`, as the plain loop does, which copies nothing. With
one micro-batch a round and the ordered sum, that is all there is to do. Otherwise each round's
gradients go to an accumulator.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from samerun.torch._gradients.capture import HookedReducer
from samerun.torch._gradients.reducer import Accumulator, Summation
from samerun.torch._tensors.shards import local


class SingleRankReducer(HookedReducer):
    def __init__(
        self, parameters: Mapping[str, torch.Tensor], summation: Summation, per_round: int
    ) -> None:
        super().__init__(parameters)
        self._summation = summation
        self._autograd_adds_all = summation.matches_autograd and per_round == 1
        self._sums: dict[int, Accumulator] = {}
        self._has_grad: set[int] = set()  # The parameters whose `.grad` autograd is adding to.
        self._storages: set[int] = set()  # The addresses of this step's gradients.

    def start_step(self) -> None:
        super().start_step()
        self._sums, self._has_grad, self._storages = {}, set(), set()

    def _take(self, index: int, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Make a new gradient as separate and as aligned as those that come out of buckets.

        Autograd can hand two parameters views of one tensor, and then adds to both at once.
        """
        if index in self._has_grad:
            return
        self._has_grad.add(index)
        shard = local(gradient)
        storage = shard.untyped_storage().data_ptr()
        if shard.storage_offset() or storage in self._storages:
            parameter.grad = gradient.clone()
        self._storages.add(storage)

    def _end_round(self, senders: int) -> None:
        if self._autograd_adds_all:
            return
        for index, parameter in enumerate(self._trained):
            if parameter.grad is not None:
                if index not in self._sums:
                    self._sums[index] = self._summation.make_accumulator(None)
                self._sums[index].add(parameter.grad)
                parameter.grad = None
        self._has_grad.clear()

    def finish_step(self, present: int) -> None:
        sums, self._sums = self._sums, {}
        for index, parameter in enumerate(self._trained):
            if not present >> index & 1:
                parameter.grad = None
            elif index in sums:
                parameter.grad = sums[index].finish()
