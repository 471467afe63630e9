"""The options that decide a run's results, and the draws that they key.

Stored runs depend on the recipes here, which are frozen (docs/reference/training/replicas.md).
"""

from __future__ import annotations

import dataclasses
import json
import numbers
from collections.abc import Mapping
from typing import Literal

import torch

from samerun._errors import check_choice, check_int, show
from samerun._journal import MAX_NAME_LENGTH
from samerun._order.seeds import derive
from samerun._samples.global_rng import check_seed
from samerun.torch._tensors import digests
from samerun.torch._tensors.rounding import uniform


def key(purpose: str, name: str, *numbers: int) -> bytes:
    return derive(f"replica-{purpose}:{name.encode().hex()}", *numbers, size=8)


@dataclasses.dataclass(frozen=True)
class Options:
    names: list[str]
    per_round: int
    seed: int
    weighting: Literal["rows", "equal"]
    keep_local_state: bool
    staleness: int
    bits: int | None
    lost_share: float

    def checked(self) -> Options:
        check_choice("weighting", self.weighting, ("rows", "equal"))
        check_choice("keep_local_state", self.keep_local_state, (True, False))
        check_choice("bits", self.bits, (8, 16, None))
        if not isinstance(self.lost_share, numbers.Real) or not 0 <= float(self.lost_share) < 1:
            raise ValueError(
                f"lost_share={show(self.lost_share)} is no chance below 1. To lose 10%, pass 0.1."
            )
        per_round = check_int("per_round", self.per_round, minimum=1)
        if per_round > len(self.names):
            raise ValueError(
                f"per_round={per_round} is more than the {len(self.names)} replicas in loaders. "
                "Lower it, or leave it out to train them all."
            )
        return dataclasses.replace(
            self,
            per_round=per_round,
            seed=check_seed(self.seed),
            staleness=check_int("staleness", self.staleness, minimum=0),
            lost_share=float(self.lost_share),
        )

    def record(self) -> dict[str, object]:
        """Return what a checkpoint stores of them."""
        names = json.dumps(self.names)
        if len(names) > 200:
            names = f"{len(self.names)} names with the digest {digests.of_value(self.names)}"
        options = dataclasses.asdict(self)
        del options["names"]
        return {"loaders": names, **options}

    def sample(self, round: int) -> list[str]:
        """Return the replicas that are drawn for a round, in order."""
        if self.per_round == len(self.names):
            return self.names
        shuffled = sorted(self.names, key=lambda name: key("sample", name, self.seed, round))
        return sorted(shuffled[: self.per_round])

    def lost(self, way: Literal["up", "down"], name: str, round: int, size: int) -> torch.Tensor:
        """Mark the elements of a message that are lost. It has a block for each replica."""
        count = len(self.names)
        edges = torch.arange(count + 1, device="cpu")
        is_lost = uniform(key(way, name, self.seed, round), edges[:-1]) < self.lost_share
        return is_lost.repeat_interleave((edges * size // count).diff())


def sorted_names(loaders: object) -> list[str]:
    if not isinstance(loaders, Mapping) or not loaders:
        raise TypeError(
            f"loaders={show(loaders)} names no replica. Pass a dict with a Loader for each, like "
            "{'cleveland': a, 'zurich': b}."
        )
    for name in loaders:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH):
            raise TypeError(
                f"loaders has the key {show(name)}. Name each replica by a string of 1 to "
                f"{MAX_NAME_LENGTH:,} printable characters, such as f'client-{{number:03}}'."
            )
    return sorted(loaders)
