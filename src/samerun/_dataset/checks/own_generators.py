"""Warning of random draws that samerun cannot seed: those from a generator of the user's own.

Holding a generator is no fault. Nor is seeding it for each sample, or a draw that decides nothing,
as albumentations makes for a step of probability 1. So when one has moved during a batch, or the
code may make its own, the batch is computed again, and only other results get the warning.
"""

from __future__ import annotations

import contextlib
import math
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from samerun._samples.global_rng import Guard, turn
from samerun._samples.values import differ, snapshot
from samerun._workers import notices
from samerun._workers.reach import Reach

T = TypeVar("T")

# The first batches are all watched, and then one in every few.
_FIRST_BATCHES, _LATER_EVERY = 64, 32
# Draws that have changed nothing in this many rows are tried again only in one of many batches.
_LEAST_REPEATED_ROWS, _MOST_REPEATED_ROWS, _REPEAT_EVERY = 32, 128, 256
# Names by which code gets a generator that the system seeds.
FRESH = {"default_rng", "RandomState", "Random", "SystemRandom", "Generator", "seed", "urandom"}
# Names by which code uses torch's global generator and leaves it unmoved, and so never seeded.
_UNMOVING = {"initial_seed", "fork_rng", "set_rng_state"}

_HARM = (
    "samerun cannot seed it, so its draws depend on which process reads a sample, and when: "
    "workers and ranks may repeat each other's draws, and a resume or a stored result may differ."
)
_MEND = (
    "Draw from samerun.rng() inside the transform, or seed the generator from it for each sample. "
    "Before cache() or pack(), seed it from the sample itself, or draw after the call."
)
_FOLLOWS_TORCH = (
    "The data set or a transform depends on torch's global generator without moving it, as with "
    "torch.initial_seed() or draws inside fork_rng(). samerun seeds only a generator that moves, "
    f"so these samples depend on which process reads them, and when. {_MEND}"
)
_ALBUMENTATIONS = (
    " With albumentations, call transform.set_random_seed(int(samerun.rng().integers(2**32))) "
    "before each use."
)


class Owned(NamedTuple):
    name: str
    generator: Any

    def state(self) -> Any:
        generator = self.generator
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, np.random.RandomState):
            return generator.get_state(legacy=False)
        if isinstance(generator, np.random.Generator):
            return generator.bit_generator.state
        return generator.get_state()

    def restore(self, state: Any) -> None:
        generator = self.generator
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)

    def has_left(self, state: Any) -> bool:
        now = self.state()
        return now != state if type(now) is tuple else differ(now, state)

    def __str__(self) -> str:
        kind = type(self.generator)
        library = {"numpy": "numpy.random"}.get(top := kind.__module__.partition(".")[0], top)
        return f"{self.name} (a {library}.{kind.__name__})"


def owned_generators(reach: Reach) -> list[Owned]:
    """Return the generators within reach, other than the global ones, which samerun seeds."""
    kinds: list[type] = [random.Random, np.random.RandomState, np.random.Generator]
    methods: list[Any] = [random.getstate, np.random.get_state]
    seeded = [method.__self__ for method in methods]
    if hasattr(torch := sys.modules.get("torch"), "default_generator"):
        assert torch is not None
        kinds.append(torch.Generator)
        seeded.append(torch.default_generator)
    return [
        Owned(name, value)
        for name, value in reach.of_type(*kinds)
        if all(value is not each for each in seeded) and not isinstance(value, random.SystemRandom)
    ]


class GeneratorWatch:
    """Watches the batches of one loader or one scan, and warns once."""

    def __init__(self) -> None:
        self._owned: list[Owned] = []
        self._batches = self._repeated_rows = 0
        self._next: float = 0
        self._next_search = 1
        self._may_follow_torch = False

    def __reduce__(self) -> tuple[Any, ...]:
        return GeneratorWatch, ()

    def skips(self, batches: int) -> bool:
        """Say whether the next batches need not be watched, and if so count them as done."""
        if self._batches >= self._next:
            return False
        self._batches += batches
        return True

    def run(self, compute: Callable[[], T], rows: int, code: object) -> T:
        """Return `compute()`, which runs the user's `code` on some rows and may be repeated."""
        if self.skips(1):
            return compute()
        is_suspect = False
        if not self._batches:
            reach = Reach(code)
            self._owned = owned_generators(reach)
            is_suspect = bool(reach.words & FRESH or reach.of_type(random.SystemRandom))
            self._may_follow_torch = "torch" in sys.modules and bool(reach.words & _UNMOVING)
        before = [(each, each.state()) for each in self._owned]
        result = compute()
        self._batches += 1
        is_suspect |= any(each.has_left(state) for each, state in before)
        if self._batches >= self._next_search:  # A generator may be made on first use.
            self._next_search = 16 * self._batches
            known = {id(each.generator) for each, _ in before}
            self._owned = owned_generators(Reach(code))
            is_suspect |= any(id(each.generator) not in known for each in self._owned)
        pause = 0 if self._batches < _FIRST_BATCHES else _LATER_EVERY
        self._next = self._batches + pause if self._owned else self._next_search - 1
        if is_suspect or self._may_follow_torch:
            result = snapshot(result)
        if self._may_follow_torch and self._follows_torch(compute, result):
            self._next = math.inf
            notices.warn(_FOLLOWS_TORCH)
            return result
        # The first sample is always seeded, so a batch of one row may have shown nothing.
        self._may_follow_torch &= rows == 1 and not pause
        if self._may_follow_torch:
            self._next = self._batches
        if is_suspect:
            self._repeat(compute, result, rows)
        return result

    def _follows_torch(self, compute: Callable[[], Any], result: Any) -> bool:
        """Say whether another seed in torch's generator gives another result, and one only."""
        states = [(each, each.state()) for each in self._owned]
        follows = False
        with contextlib.suppress(Exception), turn(), Guard():
            generator = sys.modules["torch"].default_generator
            generator.manual_seed(generator.initial_seed() ^ 1)
            other = snapshot(compute())
            follows = differ(result, other) and not differ(other, compute())
        for each, state in states:
            each.restore(state)
        return follows

    def _repeat(self, compute: Callable[[], Any], result: Any, rows: int) -> None:
        states = [(each, each.state()) for each in self._owned]
        is_random, moving = False, []
        # A few rows may well get the same draws twice, so those are repeated more often.
        for _ in range(math.ceil(_LEAST_REPEATED_ROWS / max(rows, 1))):
            with contextlib.suppress(Exception):
                is_random = differ(result, compute())
            self._repeated_rows += rows
            moving = [each for each, state in states if each.has_left(state)]
            if is_random or not moving:
                break
        for each, state in states:
            each.restore(state)
        if is_random:
            self._next = math.inf
            notices.warn(_message(moving))
        elif self._owned and (not moving or self._repeated_rows >= _MOST_REPEATED_ROWS):
            self._next = self._batches + _REPEAT_EVERY


def _message(moving: list[Owned]) -> str:
    if not moving:
        return (
            "The data set or a transform gave two results for the same samples. It probably draws "
            f"from a generator that it makes with no seed, such as default_rng(). {_HARM} {_MEND}"
        )
    names = ", ".join(map(str, moving[:3]))
    hint = _ALBUMENTATIONS if "albumentations" in sys.modules else ""
    return (
        f"The data set or a transform draws from a random generator of its own: {names}. "
        f"{_HARM} {_MEND}{hint}"
    )
