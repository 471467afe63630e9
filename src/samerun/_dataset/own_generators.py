"""Warning of random draws that samerun cannot seed: those from a generator of the user's own.

Holding a generator is no fault, and nor is seeding it anew for each sample. So when one has moved
during a batch, the batch is computed once more: a generator that is seeded from the sample ends
where it ended before. Code that makes generators as it goes is judged by its two results.
"""

from __future__ import annotations

import contextlib
import math
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from samerun._samples.values import differ, snapshot
from samerun._workers import notices
from samerun._workers.reach import Reach

T = TypeVar("T")

# The first batches are all watched, and then one in every few.
_FIRST_BATCHES, _LATER_EVERY = 64, 32
# Names by which code gets a generator that the system seeds.
_FRESH = {"default_rng", "RandomState", "Random", "SystemRandom", "Generator", "seed", "urandom"}

_HARM = (
    "samerun cannot seed it, so its draws depend on which process reads a sample, and when: "
    "workers and ranks may repeat each other's draws, and a resume or a stored result may differ."
)
_MEND = (
    "Draw from samerun.rng() inside the transform, or seed the generator from it for each sample. "
    "Before cache() or pack(), seed it from the sample itself, or draw after the call."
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
        self._cleared: list[Any] = []  # generators that are seeded anew for each sample
        self._batches = 0
        self._next: float = 0
        self._next_search = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return GeneratorWatch, ()

    def skips_batch(self) -> bool:
        """Count a batch as done if it need not be watched, and say whether that is so."""
        if self._batches >= self._next:
            return False
        self._batches += 1
        return True

    def run(self, compute: Callable[[], T], *code: object) -> T:
        """Return `compute()`, which runs the user's `code` and may be called again."""
        if self.skips_batch():
            return compute()
        is_first, makes_generators = not self._batches, False
        if is_first:
            reach = Reach(*code)
            self._owned = owned_generators(reach)
            makes_generators = bool(reach.words & _FRESH or reach.of_type(random.SystemRandom))
        before = [(each, each.state()) for each in self._owned]
        result = compute()
        self._batches += 1
        suspects = [each for each, state in before if each.has_left(state)]
        if self._batches >= self._next_search:  # A generator may be made on first use.
            self._next_search = 16 * self._batches
            known = {*map(id, self._cleared), *(id(each.generator) for each in self._owned)}
            new = [
                each for each in owned_generators(Reach(*code)) if id(each.generator) not in known
            ]
            self._owned += new
            suspects += new
        pause = 0 if self._batches < _FIRST_BATCHES else _LATER_EVERY
        self._next = self._batches + pause if self._owned else self._next_search - 1
        if suspects or makes_generators:
            result = self._repeat(compute, result, suspects, before, makes_generators)
        return result

    def _repeat(
        self,
        compute: Callable[[], T],
        result: T,
        suspects: list[Owned],
        before: list[tuple[Owned, Any]],
        compares: bool,
    ) -> T:
        """Compute the batch again and judge. Return the first result."""
        after = [(each, each.state()) for each in self._owned]
        again = result = snapshot(result)
        with contextlib.suppress(Exception):
            again = compute()
        moving = [each for each, state in after if each.has_left(state)]
        for each, state in after:
            each.restore(state)
        if moving or (compares and differ(result, again)):
            self._next = math.inf
            notices.warn(_message(moving))
        watched = {id(each.generator) for each, _ in before}
        self._cleared += [each.generator for each in suspects if id(each.generator) in watched]
        cleared = set(map(id, self._cleared))
        self._owned = [each for each in self._owned if id(each.generator) not in cleared]
        return result


def _message(moving: list[Owned]) -> str:
    if not moving:
        return (
            "The data set or a transform gave two results for the same samples. It probably draws "
            f"from a generator that it makes with no seed, such as default_rng(). {_HARM} {_MEND}"
        )
    names = " and ".join(map(str, moving[:3]))
    hint = _ALBUMENTATIONS if "albumentations" in sys.modules else ""
    return (
        f"The data set or a transform draws from a random generator of its own: {names}. "
        f"{_HARM} {_MEND}{hint}"
    )
