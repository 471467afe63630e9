"""Reading samples without a loader: `data[i]`, and many such samples at once for the operations.

Their random numbers are those of epoch 0 of a loader with seed 0.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from samerun._dataset.checks.reuse import ReuseChecks
from samerun._dataset.recipe.interpreter import Interpreter
from samerun._dataset.recipe.nodes import BatchChain, Node
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import Context, ReadState, SeedingInterpreter, sample_seeds
from samerun._errors import name_samples
from samerun._order.seeds import Ids
from samerun._samples.global_rng import Guard, turn
from samerun._samples.sample_rng import Scope, call_on_batch, inside_transform
from samerun._samples.types import Batch, BatchTransform, Sample
from samerun._samples.values import snapshot

Observer = Callable[[Callable[[], list[Sample]], int, Node], list[Sample]]
"""Gets a function that computes samples, their count and the node that it reads. Returns them."""

observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
"""Set by a scan, to check the user's code wherever its work calls `read_samples`."""

_reuse_checks: weakref.WeakKeyDictionary[Node, ReuseChecks] = weakref.WeakKeyDictionary()
_unseeded = Interpreter()


def read_sample(recipe: Recipe, index: int) -> Sample:
    """Return `data[index]`. Inside a transform, it uses the random state of the outer sample."""
    ids = np.array([index], np.int64)
    parts = recipe.by_sample().parts(ids, ids)  # One sample has one part, whose `rows` go unused.
    if inside_transform():
        return _unseeded.samples(parts, ids)[0]
    with Guard() as guard:
        while True:
            scope = Scope([], ids, sample_seeds("sample", 0, 0, 0))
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
    with turn():
        with Guard() as guard:
            # With a micro-batch seed, batch functions may use random numbers. They are noted.
            interpreter = _NotingInterpreter(state, Context(0, 0, 0, guard))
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


class _NotingInterpreter(SeedingInterpreter):
    """Notes which random generators the batch functions use."""

    used_in_batches = frozenset[str]()

    def _transform_batch(self, node: Node, functions: BatchChain, batch: Batch, ids: Ids) -> Batch:
        def call_and_note(function: BatchTransform, batch: Batch) -> Batch:
            batch, used = call_on_batch(self._context.guard, function, batch, None, ids)
            self.used_in_batches |= set(used)
            return batch

        functions = tuple(functools.partial(call_and_note, function) for function in functions)
        return super()._transform_batch(node, functions, batch, ids)
