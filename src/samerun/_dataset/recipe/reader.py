"""Running a recipe: a `Reader` for a loader's batches, and functions for `data[i]` and for scans.

`Reader.batch` works for every recipe. `direct` and `own_batches` give the same batches with
less overhead, for the recipes that allow it. Reads outside a loader use the random numbers of seed
0, epoch 0.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np

from samerun._dataset.checks.own_generators import GeneratorWatch
from samerun._dataset.checks.reuse import ReuseChecks
from samerun._dataset.recipe import seeding
from samerun._dataset.recipe.gathering import direct_reader
from samerun._dataset.recipe.interpreter import Interpreter
from samerun._dataset.recipe.nodes import BatchChain, Leaf, Node
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import (
    Context,
    ReadState,
    Ready,
    SeedingInterpreter,
    sample_seeds,
)
from samerun._errors import name_samples
from samerun._order.seeds import Ids, SampleSeeds
from samerun._samples.global_rng import GeneratorGuard, generator_lock, loaded_generators
from samerun._samples.sample_rng import SampleScope, call_on_batch, inside_transform
from samerun._samples.snapshots import snapshot
from samerun._samples.types import Batch, BatchTransform, Collate, Sample
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource

Observer = Callable[[Callable[[], list[Sample]], int, Node], list[Sample]]
"""A hook called as `(compute_samples, sample_count, node)`. It must return the samples."""

observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
"""Set by a scan, to check the user's code wherever its work calls `read_samples`."""

_reuse_checks: weakref.WeakKeyDictionary[Node, ReuseChecks] = weakref.WeakKeyDictionary()
_unseeded = Interpreter()


class Reader:
    """Reads batches of one recipe. With `is_watched`, it warns of generators it cannot seed."""

    def __init__(self, recipe: Recipe, collate: Collate | None, *, is_watched: bool = True) -> None:
        node = recipe.node
        self._recipe, self._collate = recipe, collate
        self._state = ReadState(node, has_collate=bool(collate))
        self._watch = GeneratorWatch() if is_watched else None
        self.length = node.length
        self.code = node, recipe.batch_functions, collate  # where checks look for user code
        self.sees_batches = bool(recipe.batch_functions or collate or node.stage)
        """Whether the user's code sees whole batches, so that their boundaries matter."""
        self.direct = None if self.sees_batches else direct_reader(node)
        """A function from ids to their batch, if that runs none of the user's code."""
        self.rows_at_once = min(getattr(source, "rows_at_once", 0) for source in node.sources())
        source = node.source if isinstance(node, Leaf) and not self.sees_batches else None
        own = source if isinstance(source, ObjectSource) and not source.reads_batches else None
        self.own_source = own
        """The user's own data set, if it has no transforms and is read a sample at a time."""

    def batch(self, ids: Ids, context: Context) -> Batch:
        if self._watch is None or self._watch.skips(1):
            return self._seeded_batch(ids, context)
        return self._watch.run(lambda: self._seeded_batch(ids, context), len(ids), self.code)

    def _seeded_batch(self, ids: Ids, context: Context) -> Batch:
        recipe, interpreter = self._recipe, SeedingInterpreter(self._state, context)
        while True:
            known = loaded_generators()
            if self._collate is None:
                batch = interpreter.batch(recipe.node, recipe.batch_functions, ids, ids)
            else:
                batch = interpreter.batch_with(self._collate, recipe, ids)
            if loaded_generators() is known:
                return batch
            # The user's code imported torch, and may have used its generator unseeded.
            context.guard.adopt()

    def own_batches(
        self, steps: Ids, keys: Ids | None, seeds: SampleSeeds, cuts: list[slice]
    ) -> Iterator[list[Batch] | None]:
        """For each row of `steps`, yield what `batch` would give for each cut of it.

        This is for an `own_source`. It yields None where a check needs `batch` itself. `keys` has
        the shape of `steps`, and otherwise is as in a `Context`.
        """
        state, source, watch = self._state, self.own_source, self._watch
        assert source is not None
        generators, reuse = state.used_generators, state.reuse_checks[source, None]
        guard, narrow = GeneratorGuard(), None

        def read(row: int) -> list[Batch] | None:
            nonlocal narrow
            batches = []
            for cut in cuts:
                ids = steps[row, cut]
                getitem, indexes = source.getitem_for(ids.tolist())
                if reuse.small_constants:
                    getitem = reuse.watching(getitem)
                scope = SampleScope(indexes, ids if keys is None else keys[row, cut], seeds)
                if generators.used:
                    if narrow is None:  # For all the steps, this costs little more than for one.
                        flat = (steps if keys is None else keys).ravel()
                        narrow = seeds.narrow(flat).reshape(-1, *steps.shape)
                    scope.narrow = narrow[:, row, cut]
                try:
                    samples = generators.each(guard, getitem, scope)
                except Exception as error:
                    if generators.learn(guard):
                        return None
                    raise seeding.sample_failure(int(ids[scope.row]), error) from error
                if generators.learn(guard) or reuse.is_suspect(samples):
                    return None
                batches.append(state.collate(samples, ids))
            return batches

        for row in range(len(steps)):
            if reuse.is_due() or (watch is not None and not watch.skips(len(cuts))):
                batches = None
            elif type(source.data) in (list, tuple):
                batches = self._looked_up(source.data, steps[row], cuts)
            else:
                with generator_lock(), guard:
                    batches = read(row)
            yield batches

    def _looked_up(self, data: Sequence[Sample], ids: Ids, cuts: list[slice]) -> list[Batch] | None:
        """Read from a list, which runs none of the user's code and so needs no guard."""
        try:
            samples = [data[index] for index in ids.tolist()]
        except IndexError:  # The list has shrunk, and `batch` names the sample.
            return None
        return [self._state.collate(samples[cut], ids[cut]) for cut in cuts]

    @property
    def gains_from_reading_ahead(self) -> bool:
        """Whether decoding the next batch's images could overlap the user's code."""
        node = self._recipe.node
        is_transformed = self._collate is not None or not node.is_untransformed
        stored = [source for source in node.sources() if isinstance(source, BatchSource)]
        return is_transformed and not node.stage and any(each.decodes_images for each in stored)

    def read_ahead(self, ids: Ids, ready: Ready) -> None:
        """Decode the file rows for `ids` into `ready`. Runs no user code, so suits any thread."""
        for _, source, source_ids, *_ in self._recipe.node.resolve(ids):
            if isinstance(source, BatchSource):
                ready[source, source_ids.tobytes()] = source.samples(source_ids)


def read_sample(recipe: Recipe, index: int) -> Sample:
    """Return `data[index]`. Inside a transform, it uses the random state of the outer sample."""
    ids = np.array([index], np.int64)
    parts = recipe.by_sample().parts(ids, ids)  # One sample has one part, whose `rows` go unused.
    if inside_transform():
        return _unseeded.samples(parts, ids)[0]
    with GeneratorGuard() as guard:
        while True:
            scope = SampleScope([], ids, sample_seeds("sample", 0, 0, 0))
            scope.seed_first_sample()
            with scope:
                [sample] = _unseeded.samples(parts, ids)
            if not guard.adopt():  # If the code imported torch, it is run again with that seeded.
                return snapshot(sample)  # A transform may fill the same buffer again.


def read_samples(recipe: Recipe, ids: Ids, *, no_rng_before: str | None = None) -> list[Sample]:
    """Return `[data[i] for i in ids]`, with one call of each batch function.

    `no_rng_before` names a call, such as "cache()", before which random numbers are an error.
    """
    if not len(ids):
        return []
    read = functools.partial(_read, recipe, ids, no_rng_before)
    if (observe := observer.get()) is None:
        return read()
    token = observer.set(None)  # A source may read samples of its own.
    try:
        return observe(read, len(ids), recipe.by_sample())
    finally:
        observer.reset(token)


def _read(recipe: Recipe, ids: Ids, no_rng_before: str | None) -> list[Sample]:
    node = recipe.by_sample()
    state = ReadState(node)
    state.reuse_checks = _reuse_checks.setdefault(recipe.node, state.reuse_checks)
    with generator_lock():
        with GeneratorGuard() as guard:
            # With a micro-batch seed, a batch function's random numbers are noted, not refused.
            interpreter = _RngRecordingInterpreter(state, Context(0, 0, 0, guard))
            samples = interpreter.samples(node.resolve(ids), ids)
        used = {each.name for each in state.used_generators.used} | interpreter.used_in_batches
        if interpreter.used_rng:
            used.add("samerun.rng()")
        if used and no_rng_before:
            raise ValueError(
                f"A transform before {no_rng_before} drew from {' and '.join(sorted(used))}, "
                f"somewhere in {name_samples(ids.tolist())}. Stored samples would repeat those "
                f"numbers in every epoch. Move the random map() after {no_rng_before}. To freeze "
                "them on purpose, seed a generator of your own from the sample, or use save()."
            )
        if used and node.stage:  # A batch's random numbers would depend on which rows it holds.
            return [read_sample(recipe, index) for index in ids.tolist()]
        return samples


class _RngRecordingInterpreter(SeedingInterpreter):
    used_in_batches = frozenset[str]()

    def _transform_batch(self, node: Node, functions: BatchChain, batch: Batch, ids: Ids) -> Batch:
        def call_and_note(function: BatchTransform, batch: Batch) -> Batch:
            batch, used = call_on_batch(self._context.guard, function, batch, None, ids)
            self.used_in_batches |= set(used)
            return batch

        functions = tuple(functools.partial(call_and_note, function) for function in functions)
        return super()._transform_batch(node, functions, batch, ids)
