"""From sample ids to a batch: read, transform, collate, transform the batch.

The result is a pure function of the ids, the seed and the epoch, so it does not matter which rank
or worker computes it, nor how often.
"""

from __future__ import annotations

import functools
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.checks.own_generators import GeneratorWatch
from samerun._dataset.checks.reuse import Reuses
from samerun._dataset.recipe import column_types
from samerun._dataset.recipe.nodes import Functions, Handed, Leaf, Node, Part, Unbatched
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, UndecodableError, name_samples, show
from samerun._order.seeds import Ids, SampleSeeds, source_seed
from samerun._samples.batches import NotByRowError, own_containers, own_copy, split_rows
from samerun._samples.collate import collate
from samerun._samples.global_rng import Guard, loaded_generators
from samerun._samples.sample_rng import Draws, Scope, call_on_batch
from samerun._samples.values import snapshot
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource
from samerun._storage.limits import open_files_advice

Ready = dict[tuple[BatchSource, bytes], list[Any]]  # samples, by their source and their ids there
Collate = Callable[[list[Any]], Any]


class Context(NamedTuple):
    """What a batch's draws are keyed by."""

    seed: int
    epoch: int
    micro_batch_seed: int | None  # None: functions of the batch may not draw
    guard: Guard
    on_sample: Callable[[int], None] | None = None  # told each id before it is worked on
    ready: Ready | None = None
    items: Mapping[int, Any] | None = None  # a stream's, by id


_BATCHES_PER_LOOK = 8
_sample_seeds = functools.lru_cache(maxsize=16)(SampleSeeds)


class Reader:
    """Reads batches of one data set, and learns along the way what its functions draw from."""

    def __init__(
        self,
        recipe: Any,
        *rest: Any,
        is_watched: bool = True,
    ) -> None:
        if isinstance(recipe, Node):  # TRANSITION: Reader(node, batch_functions, collate)
            recipe = Recipe(recipe, rest[0])
        node, batch_functions, collate = recipe.node, recipe.batch_functions, rest[-1]
        self._node, self._batch_functions, self._collate = node, batch_functions, collate
        self.code = node, batch_functions, collate  # all that may lead to code of the user's
        self._watch = GeneratorWatch() if is_watched else None
        self._reuses = Reuses()
        self.length = node.length
        self._floats = column_types.float_columns(node)
        self._forms: dict[Node, Any] = {} if collate else {node: column_types.mixed_form(node)}
        self._draws = Draws()
        self._read_singly: set[ObjectSource] = set()
        # Whether the user's code sees whole batches, so that it matters where they are cut.
        self.sees_batches = bool(batch_functions or collate or node.stage)
        # Set if reading runs none of the user's code, and so needs no `Context`.
        self.direct = None if self.sees_batches else node.direct()
        limits = [getattr(each, "rows_at_once", 0) for each in node.sources()]
        self.rows_at_once = min(limits)
        self._unchecked_batches = 0
        self._getitem = None if self.sees_batches else _plain_getitem(node)
        self._getitem_key = node.sources()[0], None

    def batch_without_rng(self, ids: Ids, seed: int, epoch: int) -> Any:
        """Return what `batch` would, by a short cut, or None if that is not known to be safe.

        It serves a plain data set that has not drawn so far. A batch of those takes 70 microseconds
        to read, to which the general way would add 15.
        """
        if self._getitem is None or not self._draws.are_none:
            return None
        if self._unchecked_batches:
            self._unchecked_batches -= 1
        elif self._is_check_due():
            return None
        getitem = self._getitem
        scope = Scope(ids.tolist(), ids, _sample_seeds("sample", seed, epoch, 0))
        with Guard() as guard, scope:
            try:
                samples = [getitem(index) for index in scope.items]
            except Exception as error:
                if self._draws.learn(guard):
                    return None
                raise _sample_failure(int(ids[scope.row]), error) from error
            if self._draws.learn(guard):
                return None
            if self._reuses[self._getitem_key].is_suspect(samples):
                self._unchecked_batches = 0
                return None
            return self._collated(samples, ids)

    batch_without_draws = batch_without_rng  # TRANSITION

    def _is_check_due(self) -> bool:
        """Decide for several batches at once, since even asking is a cost to the short cut."""
        if (reuse := self._reuses[self._getitem_key]).is_due() or reuse.small_constants:
            return True
        if self._watch is not None and not self._watch.skips(_BATCHES_PER_LOOK):
            return True
        self._unchecked_batches = _BATCHES_PER_LOOK - 1
        return False

    @property
    def gains_from_reading_ahead(self) -> bool:
        is_transformed = self._collate is not None or not self._node.is_untransformed
        sources = [each for each in self._node.sources() if isinstance(each, BatchSource)]
        return is_transformed and not self._node.stage and any(s.decodes_images for s in sources)

    def read_ahead(self, ids: Ids, ready: Ready) -> None:
        """Decode what `batch` will ask of files. It runs none of the user's code, on any thread."""
        for _, source, source_ids, *_ in self._node.parts(np.arange(len(ids)), ids):
            if isinstance(source, BatchSource):
                ready[source, source_ids.tobytes()] = source.samples(source_ids)

    def batch(self, ids: Ids, context: Context) -> Any:
        if self._watch is None or self._watch.skips(1):
            return self._seeded_batch(ids, context)
        return self._watch.run(lambda: self._seeded_batch(ids, context), len(ids), self.code)

    def _seeded_batch(self, ids: Ids, context: Context) -> Any:
        while True:
            known = loaded_generators()
            batch = self._batch(self._node, self._batch_functions, self._collate, ids, ids, context)
            if loaded_generators() is known:
                return batch
            # The user's code imported torch, and may have drawn from it unseeded.
            context.guard.adopt()

    def samples(self, ids: Ids, context: Context) -> list[Any]:
        """Return the node's samples one by one. The batch functions are left out."""
        while True:
            known = loaded_generators()
            samples = self._samples(self._node.parts(np.arange(len(ids)), ids), ids, context)
            if loaded_generators() is known:
                return samples
            context.guard.adopt()

    def _batch(
        self,
        node: Node,
        functions: Functions,
        custom: Collate | None,
        node_ids: Ids,
        ids: Ids,
        context: Context,
    ) -> Any:
        """Read `node_ids` of `node`. They are `ids` to the loader, and seeded by those."""
        parts = node.parts(np.arange(len(ids)), node_ids)
        read = functools.partial(self._samples, parts, ids, context)
        codes, ids = ids, node.own_ids(ids)
        if custom is None and node not in self._forms:
            self._forms[node] = column_types.mixed_form(node)
        if custom is None and self._forms[node] is not None:
            batch = column_types.collate_as(self._forms[node], read(), ids)
        elif custom is None and (batch := _gather(parts, codes)) is not None:
            pass
        elif custom is None:
            samples = read()
            batch = self._collated(own_containers(samples) if functions else samples, ids)
        else:
            batch = own_containers(read())
            functions = (custom, *functions)
        if not functions:
            return batch
        seeds = None
        if context.micro_batch_seed is not None:
            seeds = SampleSeeds("batch", context.micro_batch_seed, node.stage)
        try:
            batch, drew = call_on_batch(context.guard, _chain(functions), batch, seeds, ids)
        except Exception as error:
            raise _failure("A collate or map_batches function", ids.tolist(), error) from error
        if drew:
            raise SampleError(
                f"A collate or map_batches function drew from {' and '.join(drew)}. The rows that "
                "it sees together depend on the number of ranks, so its draws would too. Pass "
                "micro_batch_size= to the Loader, or draw per sample in map().",
                ids.tolist(),
            )
        if (reuse := self._reuses["batch", id(node)]).is_due():
            [batch] = reuse.settle([reuse.keep(batch)], [codes.tobytes()], len(ids))
        return batch

    def _collated(self, samples: list[Any], ids: Ids) -> Any:
        batch = collate(samples, ids)
        if self._floats:
            column_types.restore_floats(batch, self._floats)
        return batch

    def _samples(self, parts: list[Part], ids: Ids, context: Context) -> list[Any]:
        def read(part: Part, ids: Ids) -> list[Any]:
            attempt = self._read if part.origin is None else self._read_from_mix
            return self._draws.settle(context.guard, lambda: attempt(part, ids, context))

        if len(parts) == 1:
            return read(parts[0], ids)
        samples: list[Any] = [None] * len(ids)
        for part in parts:
            for row, sample in zip(part.rows.tolist(), read(part, ids[part.rows]), strict=True):
                samples[row] = sample
        return samples

    def _read_from_mix(self, part: Part, codes: Ids, context: Context) -> list[Any]:
        assert part.origin is not None
        name, epoch, ids = part.origin
        context = context._replace(seed=source_seed(context.seed, name), epoch=epoch)
        try:
            return self._read(part, ids, context)
        except UndecodableError as error:
            raise error.renamed(ids.tolist(), codes.tolist()) from None
        except SampleError as error:
            raise SampleError(f"In the source {name!r}: {error}", error.ids) from error.__cause__

    def _read(self, part: Part, ids: Ids, context: Context) -> list[Any]:
        source, functions, stage = part.source, part.functions, 0
        if isinstance(source, BatchSource):
            ready = context.ready and context.ready.pop((source, part.source_ids.tobytes()), None)
            items = ready or _from_source(source.samples, part, ids)
        elif isinstance(source, Unbatched):
            batch = self._batch(source.node, source.functions, None, part.source_ids, ids, context)
            items, stage = rows_of(batch, ids), source.node.stage + 1
        elif isinstance(source, Handed):
            assert context.items is not None
            items = [context.items[i] for i in ids.tolist()]
            functions = (own_copy, *functions) if functions else ()
        else:
            assert isinstance(source, ObjectSource)
            functions = (own_copy, *functions) if functions else ()
            found = self._read_together(source, part.source_ids, ids, context)
            if found is None:
                functions = (source.data.__getitem__, *functions)
            items = part.source_ids.tolist() if found is None else found
        if not functions:
            return items
        last = id(part.functions[-1]) if part.functions else None
        reuse = self._reuses[source if type(source) is ObjectSource else None, last]
        if not reuse.is_due():
            watched = (*functions, reuse.watch) if reuse.small_constants else functions
            samples = self._each(watched, items, ids, stage, context)
            if not reuse.is_suspect(samples):
                return samples
        elif isinstance(source, ObjectSource) and last is None and not source.may_reuse_buffers:
            reuse.trust()
            return self._each(functions, items, ids, stage, context)
        kept = self._each((*functions, reuse.keep), items, ids, stage, context)
        return reuse.settle(kept, part.source_ids.tolist(), len(ids))

    def _each(
        self, functions: Functions, items: list[Any], ids: Ids, stage: int, context: Context
    ) -> list[Any]:
        scope = Scope(items, ids, _sample_seeds("sample", context.seed, context.epoch, stage))
        if (report := context.on_sample) is not None:

            def announce(item: Any) -> Any:
                report(int(ids[scope.row]))
                return item

            functions = (announce, *functions)
        try:
            return self._draws.each(context.guard, _chain(functions), scope)
        except Exception as error:
            raise _sample_failure(int(ids[scope.row]), error) from error

    def _read_together(
        self, source: ObjectSource, source_ids: Ids, ids: Ids, context: Context
    ) -> list[Any] | None:
        """Use `__getitems__`, unless each sample needs its own seeds or its own buffer."""
        if not source.reads_batches or source in self._read_singly or context.on_sample:
            return None
        wanted = source_ids.tolist()
        try:
            items, drew = call_on_batch(context.guard, source.data.__getitems__, wanted, None, ids)
        except Exception as error:
            # One at a time, the failure can name its sample.
            self._each((source.data.__getitem__,), wanted, ids, 0, context)
            raise _failure("__getitems__", ids.tolist(), error) from error
        if drew:
            self._read_singly.add(source)
            return None
        samples = _one_for_each(items, ids)
        reuse = self._reuses[source, "together"]
        if source.may_reuse_buffers and reuse.is_due():
            if reuse.shares_memory(samples, wanted, len(ids), time.monotonic()):
                self._read_singly.add(source)
                return None
            return list(map(snapshot, samples)) if reuse.knows_little else samples
        return samples


def _one_for_each(items: Any, ids: Ids) -> list[Any]:
    if isinstance(items, list) and len(items) == len(ids):
        return items
    try:
        return split_rows(items, len(ids))
    except NotByRowError:
        raise SampleError(
            f"__getitems__ was asked for {len(ids)} samples and returned {show(items)}. "
            "Return a list with one sample per id.",
            ids.tolist(),
        ) from None


def _plain_getitem(node: Node) -> Callable[[int], Any] | None:
    source = node.source if isinstance(node, Leaf) else None
    if isinstance(source, ObjectSource) and not source.reads_batches:
        return source.data.__getitem__  # type: ignore[no-any-return]
    return None


def rows_of(batch: Any, ids: Ids) -> list[Any]:
    """Return the samples in a batch that came out of `map_batches`."""
    try:
        return split_rows(batch, len(ids))
    except NotByRowError as error:
        raise SampleError(
            f"The result of map_batches cannot be split into samples again: {error}. Keep one "
            "entry per row in every column, or make map_batches the last step.",
            ids.tolist(),
        ) from None


def _from_source(read: Callable[[Ids], Any], part: Part, ids: Ids) -> Any:
    """Read a part's rows, which are `ids` to the loader and so to its errors."""
    try:
        return read(part.source_ids)
    except UndecodableError as error:
        raise error.renamed(part.source_ids.tolist(), ids.tolist()) from None


def _gather(parts: list[Part], ids: Ids) -> Any:
    """Return the batch if it can be had without making samples one by one, else None."""
    sources = [p.source for p in parts if isinstance(p.source, BatchSource) and not p.functions]
    if len(sources) < len(parts):
        return None
    known = [source.column_forms() for source in sources] if len(sources) > 1 else [None]
    if any(each != known[0] for each in known):
        return None
    pieces = [_from_source(s.batch, p, ids[p.rows]) for s, p in zip(sources, parts, strict=True)]
    if len(pieces) == 1:
        return pieces[0]
    if known[0] is None:
        if not all(type(piece) is np.ndarray for piece in pieces):
            return None
        if len({(piece.shape[1:], piece.dtype) for piece in pieces}) > 1:
            return None
    return column_types.merge(pieces, [part.rows for part in parts])


def _chain(functions: Functions) -> Callable[[Any], Any]:
    if len(functions) == 1:
        return functions[0]

    def chained(value: Any) -> Any:
        for function in functions:
            value = function(value)
        return value

    return chained


def _sample_failure(sample_id: int, error: Exception) -> SampleError:
    if isinstance(error, UndecodableError):
        # The user's own data set has asked one of ours for a damaged row.
        return UndecodableError({sample_id: next(iter(error.reasons.values()))})
    return _failure("Reading or transforming", [sample_id], error)


def _failure(what: str, ids: list[int], error: Exception) -> SampleError:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return SampleError(
        f"{what} failed on {name_samples(ids)}: {type(error).__name__}: {error} "
        f"(in {place.name}, {place.filename}:{place.lineno}){open_files_advice(error)}",
        ids,
    )
