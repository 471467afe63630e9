"""Repeating a run with sites on one machine, from what its journal says of each round."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

from samerun import _journal
from samerun._storage.paths import local_path
from samerun.torch._tensors import digests
from samerun.torch._warnings import OnceWarner


class Replay:
    def __init__(self, run: str | os.PathLike[str], names: Sequence[str]) -> None:
        self._path = path = _journal.find(local_path(run, "replay").expanduser())
        self.rounds = {n: sorted(set(who)) for n, who in _journal.read_rounds(path).items()}
        """Who took part in each."""
        if unknown := sorted(set().union(*self.rounds.values()).difference(names)):
            raise ValueError(f"{path} has the replica {unknown[0]!r}. Add its loader to loaders.")
        lines = (line for line in _journal.read_all(path) if isinstance(line, _journal.StepLine))
        self._changes = {line.step: line.gradient for line in lines}

    def check_has(self, round: int) -> None:
        if round not in self.rounds:
            raise ValueError(
                f"{self._path} does not say who took part in round {round}. Pass the journal of "
                "the site that got furthest, or lower until=. To train on, leave out replay=."
            )

    def compare(
        self, round: int, gradients: Sequence[torch.Tensor | None], warner: OnceWarner
    ) -> None:
        if round in self._changes and self._changes[round] != digests.of_tensors(gradients):
            warner.warn(
                "replay",
                f"Round {round} has another change than in {self._path}, so this is not that run. "
                "Use its data, first weights and options, its kind of device and its build of "
                "PyTorch. `samerun diff` of the two folders tells which differs.",
            )
