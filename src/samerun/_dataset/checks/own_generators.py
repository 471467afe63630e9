"""Warning of random generators that the user's code owns, which samerun cannot seed.

Owning a generator can be harmless: the code may seed it for each sample, or ignore its numbers, as
albumentations does for a step of probability 1. So when a generator has advanced during a batch, or
the code may make its own, the batch is computed again. The warning comes if the results differ.
"""

from __future__ import annotations

import contextlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from samerun._samples.global_rng import GeneratorGuard, generator_lock, global_instances
from samerun._samples.snapshots import differ, snapshot
from samerun._workers import user_warnings
from samerun._workers.object_graph import ObjectGraph

T = TypeVar("T")

# All of the first `_FIRST_BATCHES` are checked, and then about one in `_LATER_EVERY`.
_FIRST_BATCHES, _LATER_EVERY = 64, 32
# A suspect batch is repeated until `_LEAST_REPEATED_ROWS` rows have been compared. After
# `_MOST_REPEATED_ROWS` in all with no difference, only one batch in `_REPEAT_EVERY` is watched.
_LEAST_REPEATED_ROWS, _MOST_REPEATED_ROWS, _REPEAT_EVERY = 32, 128, 256
# Code that uses one of these names may create a generator seeded from OS entropy.
ENTROPY = {"default_rng", "RandomState", "Random", "SystemRandom", "Generator", "seed", "urandom"}
# Code with these names may read torch's global generator without advancing it, so stays unseeded.
_PEEKING_NAMES = {"initial_seed", "fork_rng", "set_rng_state"}

_HARM = (
    "samerun cannot seed it, so its numbers depend on which process reads a sample, and when: "
    "workers and ranks may repeat each other's numbers, and a resume or a stored result can differ."
)
_ADVICE = (
    "Draw from samerun.rng() inside the transform, or seed the generator from it for each sample. "
    "Before cache() or pack(), seed it from the sample itself, or draw after the call."
)
_FOLLOWS_TORCH = (
    "The data set or a transform depends on torch's global generator without moving it, as with "
    "torch.initial_seed() or draws inside fork_rng(). samerun seeds only a generator that moves, "
    f"so these samples depend on which process reads them, and when. {_ADVICE}"
)


class OwnedGenerator(NamedTuple):
    name: str
    generator: Any

    def state(self) -> object:
        if isinstance(self.generator, random.Random):
            return self.generator.getstate()
        if isinstance(self.generator, np.random.RandomState):
            return self.generator.get_state(legacy=False)
        if isinstance(self.generator, np.random.Generator):
            return self.generator.bit_generator.state
        return self.generator.get_state()

    def restore(self, state: Any) -> None:
        if isinstance(self.generator, random.Random):
            self.generator.setstate(state)
        elif isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = state
        else:
            self.generator.set_state(state)

    def has_advanced(self, state: object) -> bool:
        now = self.state()
        return now != state if type(now) is tuple else differ(now, state)

    def __str__(self) -> str:
        kind = type(self.generator)
        package = kind.__module__.partition(".")[0]
        library = "numpy.random" if package == "numpy" else package
        return f"{self.name} (a {library}.{kind.__name__})"


def owned_generators(graph: ObjectGraph) -> list[OwnedGenerator]:
    """Return the generators in the graph, other than the global ones, which samerun seeds."""
    kinds: list[type] = [random.Random, np.random.RandomState, np.random.Generator]
    seeded, torch = global_instances(), sys.modules.get("torch")
    if torch is not None and hasattr(torch, "default_generator"):
        kinds.append(torch.Generator)
    return [
        OwnedGenerator(name, value)
        for name, value in graph.of_type(*kinds)
        if all(value is not each for each in seeded) and not isinstance(value, random.SystemRandom)
    ]


@contextlib.contextmanager
def restoring(generators: list[OwnedGenerator]) -> Iterator[list[tuple[OwnedGenerator, object]]]:
    """Yield (generator, state) pairs, and restore the states on exit."""
    states = [(each, each.state()) for each in generators]
    try:
        yield states
    finally:
        for each, state in states:
            each.restore(state)


class GeneratorWatch:
    """Checks the batches of one loader or scan for unseeded randomness, and warns once."""

    def __init__(self) -> None:
        self._owned: list[OwnedGenerator] = []
        self._batches = self._repeated_rows = 0
        self._next_watched: float = 0
        self._next_search = 1
        self._may_follow_torch = False  # whether results may depend on torch's unseeded state

    def __reduce__(self) -> tuple[object, ...]:
        return GeneratorWatch, ()

    def skips(self, batches: int) -> bool:
        """Return whether the next batches need not be watched, and if so count them as done."""
        if self._batches >= self._next_watched:
            return False
        self._batches += batches
        return True

    def run(self, compute: Callable[[], T], rows: int, code: object) -> T:
        """Return `compute()`, which runs the user's `code` on some rows and may be repeated."""
        if self.skips(1):
            return compute()
        is_suspect = False
        if not self._batches:
            graph = ObjectGraph(code)
            self._owned = owned_generators(graph)
            names = graph.used_names
            is_suspect = bool(names & ENTROPY or graph.of_type(random.SystemRandom))
            self._may_follow_torch = "torch" in sys.modules and bool(names & _PEEKING_NAMES)
        before = [(each, each.state()) for each in self._owned]
        result = compute()
        self._batches += 1
        is_suspect |= any(each.has_advanced(state) for each, state in before)
        if self._batches >= self._next_search:  # A generator may be made on first use.
            self._next_search = 16 * self._batches
            known = {id(each.generator) for each, _ in before}
            self._owned = owned_generators(ObjectGraph(code))
            is_suspect |= any(id(each.generator) not in known for each in self._owned)
        pause = 0 if self._batches < _FIRST_BATCHES else _LATER_EVERY
        self._next_watched = self._batches + pause if self._owned else self._next_search - 1
        if is_suspect or self._may_follow_torch:
            result = snapshot(result)
        if self._may_follow_torch and self._follows_torch(compute, result):
            self._next_watched = math.inf
            user_warnings.warn(_FOLLOWS_TORCH)
            return result
        # The first sample is always seeded, so a batch of one row may have shown nothing.
        self._may_follow_torch &= rows == 1 and not pause
        if self._may_follow_torch:
            self._next_watched = self._batches
        if is_suspect:
            self._repeat(compute, result, rows)
        return result

    def _follows_torch(self, compute: Callable[[], object], result: object) -> bool:
        """Return whether another seed in torch's generator gives another, repeatable result."""
        with (
            restoring(self._owned),
            contextlib.suppress(Exception),
            generator_lock(),
            GeneratorGuard(),
        ):
            generator = sys.modules["torch"].default_generator
            generator.manual_seed(generator.initial_seed() ^ 1)
            other = snapshot(compute())
            return differ(result, other) and not differ(other, compute())
        return False

    def _repeat(self, compute: Callable[[], object], result: object, rows: int) -> None:
        is_random, advanced = False, []
        with restoring(self._owned) as states:
            # A few rows may well get the same result twice, so those are repeated more often.
            for _ in range(math.ceil(_LEAST_REPEATED_ROWS / max(rows, 1))):
                with contextlib.suppress(Exception):
                    is_random = differ(result, compute())
                self._repeated_rows += rows
                advanced = [each for each, state in states if each.has_advanced(state)]
                if is_random or not advanced:
                    break
        if is_random:
            self._next_watched = math.inf
            user_warnings.warn(_message(advanced))
        elif self._owned and (not advanced or self._repeated_rows >= _MOST_REPEATED_ROWS):
            self._next_watched = self._batches + _REPEAT_EVERY


def _message(advanced: list[OwnedGenerator]) -> str:
    if not advanced:
        return (
            "The data set or a transform gave two results for the same samples. It probably draws "
            f"from a generator that it makes with no seed, such as default_rng(). {_HARM} {_ADVICE}"
        )
    names = ", ".join(map(str, advanced[:3]))
    message = f"The data set or a transform draws from a random generator of its own: {names}. "
    message += f"{_HARM} {_ADVICE}"
    if "albumentations" in sys.modules:
        message += (
            " With albumentations, call "
            "transform.set_random_seed(int(samerun.rng().integers(2**32))) before each use."
        )
    return message
