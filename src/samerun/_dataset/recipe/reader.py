"""A loader's way from sample ids to a batch.

`Reader.batch` works for every recipe. `direct` and `batch_without_rng` give the same batches with
less overhead, for the recipes that allow it.
"""

from __future__ import annotations

from samerun._dataset.checks.own_generators import GeneratorWatch
from samerun._dataset.recipe import seeding
from samerun._dataset.recipe.gathering import direct_reader
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import Context, ReadState, Ready, SeedingInterpreter
from samerun._order.seeds import Ids
from samerun._samples.global_rng import Guard, loaded_generators
from samerun._samples.sample_rng import Scope
from samerun._samples.types import Batch, Collate
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource

_BATCHES_PER_CHECK = 8


class Reader:
    """Reads batches of one recipe. With `is_watched`, it warns of generators it cannot seed."""

    def __init__(self, recipe: Recipe, collate: Collate | None, *, is_watched: bool = True) -> None:
        node = recipe.node
        self._recipe, self._collate = recipe, collate
        self._state = ReadState(node, has_collate=bool(collate))
        self._watch = GeneratorWatch() if is_watched else None
        self.length = node.length
        self.code = node, recipe.batch_functions, collate  # all that may lead to the user's code
        self.sees_batches = bool(recipe.batch_functions or collate or node.stage)
        """Whether the user's code sees whole batches, so that their boundaries matter."""
        self.direct = None if self.sees_batches else direct_reader(node)
        """A function from ids to their batch, if that runs none of the user's code."""
        self.rows_at_once = min(getattr(source, "rows_at_once", 0) for source in node.sources())
        source = node.source if isinstance(node, Leaf) and not self.sees_batches else None
        self._plain_source = source if isinstance(source, ObjectSource) else None
        self._batches_until_check = 0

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

    def batch_without_rng(self, ids: Ids, seed: int, epoch: int) -> Batch | None:
        """Return what `batch` would, or None if this shortcut is not known to be safe.

        It serves a wrapped object without transforms that has used no global generator so far. A
        batch of those takes 70 microseconds to read, to which `batch` would add 15.
        """
        source, state = self._plain_source, self._state
        if source is None or source.reads_batches or not state.used_generators.are_none:
            return None
        if self._batches_until_check:
            self._batches_until_check -= 1
        elif self._is_check_due():
            return None
        getitem = source.data.__getitem__
        scope = Scope(ids.tolist(), ids, seeding.sample_seeds("sample", seed, epoch, 0))
        with Guard() as guard, scope:
            try:
                samples = [getitem(index) for index in scope.items]
            except Exception as error:
                if state.used_generators.learn(guard):
                    return None
                raise seeding.sample_failure(int(ids[scope.row]), error) from error
            if state.used_generators.learn(guard):
                return None
            if state.reuse_checks[source, None].is_suspect(samples):
                self._batches_until_check = 0
                return None
            return state.collate(samples, ids)

    def _is_check_due(self) -> bool:
        """Decide for several batches at once, since even asking slows the shortcut down."""
        reuse = self._state.reuse_checks[self._plain_source, None]
        if reuse.is_due() or reuse.small_constants:
            return True
        if self._watch is not None and not self._watch.skips(_BATCHES_PER_CHECK):
            return True
        self._batches_until_check = _BATCHES_PER_CHECK - 1
        return False

    @property
    def gains_from_reading_ahead(self) -> bool:
        """Whether decoding the next batch's images could overlap the user's code."""
        node = self._recipe.node
        is_transformed = self._collate is not None or not node.is_untransformed
        stored = [source for source in node.sources() if isinstance(source, BatchSource)]
        return is_transformed and not node.stage and any(each.decodes_images for each in stored)

    def read_ahead(self, ids: Ids, ready: Ready) -> None:
        """Decode what `batch` will ask of files. It runs none of the user's code, on any thread."""
        for _, source, source_ids, *_ in self._recipe.node.resolve(ids):
            if isinstance(source, BatchSource):
                ready[source, source_ids.tobytes()] = source.samples(source_ids)
