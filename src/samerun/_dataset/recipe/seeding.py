"""The interpreter that seeds the user's functions for each sample, and checks what they return.

Its result is a pure function of the ids, the seed and the epoch, so it does not matter which rank
or worker computes it, nor how often. An error of the user's code becomes a `SampleError`.
"""

from __future__ import annotations

import functools
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from samerun._dataset.checks.reuse import ReuseCheck, ReuseChecks
from samerun._dataset.recipe import gathering
from samerun._dataset.recipe.interpreter import Interpreter, composed
from samerun._dataset.recipe.nodes import BatchChain, Chain, Node, Part, Unbatched
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, UndecodableError, name_samples, show
from samerun._order.seeds import Ids, SampleSeeds, source_seed
from samerun._samples.batches import NotByRowError, copy_containers, copy_sample, split_rows
from samerun._samples.collate import collate
from samerun._samples.global_rng import GeneratorGuard
from samerun._samples.sample_rng import SampleScope, UsedGenerators, call_on_batch
from samerun._samples.snapshots import snapshot
from samerun._samples.types import Batch, Collate, Sample
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource
from samerun._storage.limits import open_files_advice

Ready = dict[tuple[BatchSource, bytes], list[Sample]]
"""Samples that were decoded ahead, by their source and the bytes of their ids there."""

sample_seeds = functools.lru_cache(maxsize=16)(SampleSeeds)


class Context(NamedTuple):
    """What one read needs besides its ids."""

    seed: int
    epoch: int
    micro_batch_seed: int | None  # If None, batch functions may not use random numbers.
    guard: GeneratorGuard
    on_sample: Callable[[int], None] | None = None  # called with each id before it is worked on
    ready: Ready | None = None
    items: Mapping[int, Sample] | None = None  # a stream's raw items, by id
    keys: Ids | None = None  # for each row, what keys its random numbers if its id does not


class ReadState:
    """Facts about one recipe's code and columns, found while reading and kept for later reads."""

    def __init__(self, node: Node, *, has_collate: bool = False) -> None:
        self.used_generators = UsedGenerators()
        self.reuse_checks: ReuseChecks = defaultdict(ReuseCheck)
        self.read_singly: set[ObjectSource] = set()  # their `__getitems__` is unsafe to use
        self._floats = gathering.float_columns(node)
        # Computed now, so that files whose columns do not fit are refused before any read.
        self.joint_specs = {} if has_collate else {node: gathering.joint_spec(node)}

    def __getstate__(self) -> dict[str, object]:
        # Generators and the `id()` keys of the checks are valid in this process only..
        fresh = {"used_generators": UsedGenerators(), "reuse_checks": defaultdict(ReuseCheck)}
        return vars(self) | fresh

    def collate(self, samples: list[Sample], ids: Ids) -> Batch:
        batch = collate(samples, ids)
        return gathering.restore_floats(batch, self._floats) if self._floats else batch


class SeedingInterpreter(Interpreter):
    def __init__(self, state: ReadState, context: Context) -> None:
        self._state, self._context = state, context
        self.used_rng = False  # whether a transform has called `samerun.rng()`

    def batch_with(self, custom_collate: Collate, recipe: Recipe, ids: Ids) -> Batch:
        samples = copy_containers(self.samples(recipe.node.resolve(ids), ids))
        functions = custom_collate, *recipe.batch_functions
        return self._transform_batch(recipe.node, functions, samples, ids)

    def _part_samples(self, part: Part, ids: Ids) -> list[Sample]:
        read: Callable[[Part, Ids], list[Sample]] = super()._part_samples
        if self._context.keys is not None:
            read = self._keyed_samples
        elif part.mixed is not None:
            read = self._mixed_samples
        return self._state.used_generators.repeat_until_seeded(
            self._context.guard, lambda: read(part, ids)
        )

    def _keyed_samples(self, part: Part, ids: Ids) -> list[Sample]:
        """Read some of a batch's rows, with the context's keys narrowed to those rows."""
        context = self._context
        assert context.keys is not None
        self._context = context._replace(keys=context.keys[part.rows])
        try:
            return super()._part_samples(part, ids)
        finally:
            self._context = context

    def _mixed_samples(self, part: Part, codes: Ids) -> list[Sample]:
        """Read rows of a `Mix` under the seed, the epoch and the ids of their own source."""
        assert part.mixed is not None
        name, epoch, ids = part.mixed
        context = self._context
        self._context = context._replace(seed=source_seed(context.seed, name), epoch=epoch)
        try:
            return super()._part_samples(part, ids)
        except UndecodableError as error:
            raise error.renamed(ids.tolist(), codes.tolist()) from None
        except SampleError as error:
            raise SampleError(f"In the source {name!r}: {error}", error.ids) from error.__cause__
        finally:
            self._context = context

    def _read(self, part: Part, ids: Ids) -> tuple[list[Sample], Chain]:
        source, ready, items = part.source, self._context.ready, self._context.items
        if isinstance(source, BatchSource):
            decoded = ready.pop((source, part.source_ids.tobytes()), None) if ready else None
            return decoded or part.read(source.samples, ids), part.functions
        functions = (copy_sample, *part.functions) if part.functions else ()
        if not isinstance(source, ObjectSource):
            assert items is not None  # It is a stream.
            return [items[i] for i in ids.tolist()], functions
        indexes = part.source_ids.tolist()
        samples = self._call_getitems(source, indexes, ids)
        if samples is None:  # `__getitem__` is the user's code too, so it runs as a transform.
            return indexes, (source.data.__getitem__, *functions)
        return samples, functions

    def _call_getitems(
        self, source: ObjectSource, indexes: list[Any], ids: Ids
    ) -> list[Sample] | None:
        """Use `__getitems__`, or return None if each sample needs its own seeds or buffer."""
        state, context = self._state, self._context
        if not source.reads_batches or source in state.read_singly or context.on_sample:
            return None
        try:
            items, used = call_on_batch(context.guard, source.data.__getitems__, indexes, None, ids)
        except Exception as error:
            # Retry sample by sample, so that the error can name the failing one.
            self._call_each((source.data.__getitem__,), indexes, ids, stage=0)
            raise _failure("__getitems__", ids.tolist(), error) from error
        if used:
            state.read_singly.add(source)
            return None
        samples = _one_for_each(items, ids)
        reuse = state.reuse_checks[source, "__getitems__"]
        if not (source.may_reuse_buffers and reuse.is_due()):
            return samples
        if reuse.shares_memory(samples, indexes, len(ids), time.monotonic()):
            state.read_singly.add(source)
            return None
        return list(map(snapshot, samples)) if reuse.knows_little else samples

    def _transform(
        self, functions: Chain, items: list[Sample], part: Part, ids: Ids
    ) -> list[Sample]:
        """Call the functions on each item, and copy the results if they share a buffer."""
        source = part.source
        stage = source.stage if isinstance(source, Unbatched) else 0
        last = id(part.functions[-1]) if part.functions else None
        reuse = self._state.reuse_checks[source if type(source) is ObjectSource else None, last]
        if not reuse.is_due():
            watched = (reuse.watching(composed(functions)),) if reuse.small_constants else functions
            samples = self._call_each(watched, items, ids, stage)
            if not reuse.is_suspect(samples):
                return samples
        elif isinstance(source, ObjectSource) and last is None and not source.may_reuse_buffers:
            reuse.trust()
            return self._call_each(functions, items, ids, stage)
        kept = self._call_each((*functions, reuse.keep), items, ids, stage)
        return reuse.results_or_copies(kept, part.source_ids.tolist(), len(ids))

    def _call_each(self, functions: Chain, items: list[Sample], ids: Ids, stage: int) -> list[Any]:
        context = self._context
        keys = ids if context.keys is None else context.keys
        scope = SampleScope(items, keys, sample_seeds("sample", context.seed, context.epoch, stage))
        if (report := context.on_sample) is not None:

            def announce(item: Sample) -> Sample:
                report(int(ids[scope.row]))
                return item

            functions = (announce, *functions)
        try:
            samples = self._state.used_generators.each(context.guard, composed(functions), scope)
        except Exception as error:
            raise sample_failure(int(ids[scope.row]), error) from error
        self.used_rng |= scope.used_rng
        return samples

    def _collate(self, node: Node, parts: list[Part], ids: Ids, *, may_be_edited: bool) -> Batch:
        specs = self._state.joint_specs
        if node not in specs:
            specs[node] = gathering.joint_spec(node)
        if (spec := specs[node]) is not None:
            return gathering.collate_as(spec, self.samples(parts, ids), node.own_ids(ids))
        if (batch := gathering.gather_parts(parts, ids)) is not None:
            return batch
        samples = self.samples(parts, ids)
        if may_be_edited:
            samples = copy_containers(samples)
        return self._state.collate(samples, node.own_ids(ids))

    def _transform_batch(self, node: Node, functions: BatchChain, batch: Batch, ids: Ids) -> Batch:
        context, own_ids, seeds = self._context, node.own_ids(ids), None
        if context.micro_batch_seed is not None:
            seeds = SampleSeeds("batch", context.micro_batch_seed, node.stage)
        what = "A collate or map_batches function"
        try:
            batch, used = call_on_batch(context.guard, composed(functions), batch, seeds, own_ids)
        except Exception as error:
            raise _failure(what, own_ids.tolist(), error) from error
        if used:
            raise SampleError(
                f"{what} drew from {' and '.join(used)}. The rows that it sees together depend on "
                "the number of ranks, so its random numbers would too. Pass micro_batch_size= to "
                "the Loader, or draw per sample in map().",
                own_ids.tolist(),
            )
        reuse = self._state.reuse_checks["batch", id(node)]
        if reuse.is_due():
            [batch] = reuse.results_or_copies([reuse.keep(batch)], [ids.tobytes()], len(ids))
        return batch


def _one_for_each(items: Batch, ids: Ids) -> list[Sample]:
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


def sample_failure(sample_id: int, error: Exception) -> SampleError:
    if isinstance(error, UndecodableError):
        # The user's data set wraps a samerun data set, and has read a damaged row from it.
        return UndecodableError({sample_id: next(iter(error.reasons.values()))})
    return _failure("Reading or transforming", [sample_id], error)


def _failure(what: str, ids: list[int], error: Exception) -> SampleError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return SampleError(
        f"{what} failed on {name_samples(ids)}: {type(error).__name__}: {error} "
        f"(in {frame.name}, {frame.filename}:{frame.lineno}){open_files_advice(error)}",
        ids,
    )
