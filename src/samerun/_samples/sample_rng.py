"""Calling the user's functions so that their random numbers depend on the sample alone.

Seeding all three global generators costs 10 microseconds a sample. So a generator is seeded only
after the user's code has first used it, and the batch in which that happened is computed again.
The results are the same as if all three had always been seeded.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids, SampleSeeds
from samerun._samples.global_rng import GeneratorGuard, GlobalGenerator, loaded_generators
from samerun._samples.types import Batch, BatchTransform

T = TypeVar("T")
_UNSEEDED = SampleSeeds("unseeded")


class SampleScope:
    """Tells `rng()` and error messages which sample a loop over `items` is working on.

    It works out the current sample from how far the loop's iterator has got, so the loop itself
    pays nothing for it.
    """

    narrow: NDArray[np.uint32] | None = None  # `seeds.narrow(ids)`, if the caller has it already

    def __init__(self, items: list[Any], ids: Ids, seeds: SampleSeeds) -> None:
        self.items: Iterator[Any] = iter(items)
        self.ids = ids
        self.seeds = seeds
        self.used_rng = False  # whether `rng()` has been called
        self._generator: tuple[int, np.random.Generator] | None = None

    @property
    def row(self) -> int:
        return max(0, len(self.ids) - operator.length_hint(self.items) - 1)

    def generator(self) -> np.random.Generator:
        row = self.row
        if self._generator is None or self._generator[0] != row:
            bits = np.random.PCG64(self.seeds.wide(int(self.ids[row])))
            self._generator, self.used_rng = (row, np.random.Generator(bits)), True
        return self._generator[1]

    def seed_first_sample(self) -> None:
        values = self.seeds.narrow(self.ids[:1]).tolist()
        for generator in loaded_generators():
            generator.seeder()(values[generator.stream][0])

    def __enter__(self) -> None:
        self._outer, _current.scope = _current.scope, self

    def __exit__(self, *_: object) -> None:
        _current.scope = self._outer


class _Current(threading.local):
    scope: SampleScope | None = None


_current = _Current()


def inside_transform() -> bool:
    return _current.scope is not None


def rng() -> np.random.Generator:
    """Return the NumPy generator of the sample being read. Call it inside a transform.

    Its numbers depend on the loader's seed, the epoch and the sample, and nothing else. Every call
    during one sample returns the same generator. In `map_batches` and `collate` it belongs to the
    micro-batch.
    """
    if _current.scope is None:
        raise RuntimeError(
            "samerun.rng() was called outside a transform, where there is no current sample. Call "
            "it inside the function given to map(), on the thread that called that function; "
            "elsewhere use numpy.random.default_rng(seed)."
        )
    return _current.scope.generator()


class UsedGenerators:
    """Finds the global generators that a data set's transforms use, and seeds them per sample."""

    def __init__(self) -> None:
        self.used: set[GlobalGenerator] = set()
        self._probed = False

    def repeat_until_seeded(self, guard: GeneratorGuard, attempt: Callable[[], T]) -> T:
        """Repeat `attempt`, which calls `each`, until it has used only seeded generators."""
        while True:
            try:
                result = attempt()
            except Exception:
                # The failure may have come from an unseeded random number.
                if not self.learn(guard):
                    raise
            else:
                if not self.learn(guard):
                    return result

    def each(
        self, guard: GeneratorGuard, function: Callable[[Any], T], scope: SampleScope
    ) -> list[T]:
        """Call `function` on every item of `scope`, under that sample's seeds."""
        guard.is_untouched = False
        with scope:
            if self._probed and not self.used:
                return [function(item) for item in scope.items]
            seeds = scope.seeds.narrow(scope.ids) if scope.narrow is None else scope.narrow
            first = [] if self._probed else [self._probe(guard, function, scope)]
            # To yield an item, `zip` advances these, and so seeds the generators for it.
            seeding = [map(g.seeder(), seeds[g.stream, len(first) :].tolist()) for g in self.used]
            return first + [function(each[0]) for each in zip(scope.items, *seeding, strict=True)]

    def _probe(self, guard: GeneratorGuard, function: Callable[[Any], T], scope: SampleScope) -> T:
        """Run the first sample with all generators seeded. Most transforms then need no retry."""
        scope.seed_first_sample()
        marks = {generator: generator.mark() for generator in loaded_generators()}
        try:
            return function(next(scope.items))
        finally:
            self._probed = True
            for generator, mark in marks.items():
                if generator.mark() != mark:
                    self.used.add(generator)
                else:
                    guard.restore(generator)

    def learn(self, guard: GeneratorGuard) -> bool:
        """Return whether the user's code used an unseeded generator, and seed it from here on."""
        if not self.used and guard.is_as_it_began():
            guard.is_untouched = True
            return False
        imported = guard.adopt()
        unseeded = guard.moved(but=self.used)
        self.used.update(unseeded)
        guard.is_untouched = not self.used
        return imported or bool(unseeded)


def call_on_batch(
    guard: GeneratorGuard,
    function: BatchTransform,
    batch: object,
    seeds: SampleSeeds | None,
    ids: Ids,
) -> tuple[Batch, list[str]]:
    """Call `function` once for a whole batch, under `seeds`.

    Without seeds, `function` must use no random numbers. The second result names any generators
    that it did use. If the call imports torch, the caller must discard the result and start over
    with a fresh copy of the batch.
    """
    generators = loaded_generators()
    guard.is_untouched = False
    scope = SampleScope([batch], ids[:1], seeds or _UNSEEDED)
    if seeds is not None:
        scope.seed_first_sample()
    marks = {generator: generator.mark() for generator in generators if seeds is None}
    with scope:
        result = function(batch)
    used = [generator.name for generator, mark in marks.items() if generator.mark() != mark]
    if seeds is not None or used:
        for generator in generators:
            guard.restore(generator)
    if seeds is None and scope.used_rng:
        used.append("samerun.rng()")
    return result, used
