"""`StepReader`: the batches or `Step`s of any range of steps. It has no position.

It picks one read method when it is built, and `for batch` and `steps()` both use that. All methods
give the same batches, so the choice changes speed only. A new one is a subclass of `InProcess`, and
a case in `_choose_method`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.recipe import Recipe
from samerun._loader.output import aligned, converter
from samerun._loader.reading.bad_rows import SkipCounter, batch_of, unwrap_damaged
from samerun._loader.reading.direct import Direct, ManySteps
from samerun._loader.reading.methods import DecodingAhead, InProcess, InWorkers, ShortCut
from samerun._loader.reading.prefetch import Prefetcher
from samerun._loader.reading.staleness import StalenessCheck
from samerun._loader.reading.task import Result, TaskMaker
from samerun._loader.step import MicroBatch, Step, StepDetails
from samerun._order.schedule import MicroSpan, Schedule, Share
from samerun._order.seeds import micro_batch_seed, step_seed
from samerun._samples.batches import Maker, NotByRowError, zip_columns
from samerun._samples.types import Batch, Collate
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource, is_in_memory


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The arguments of a `Loader` that say how rows become batches."""

    workers: int
    collate: Collate | None
    convert: Callable[[Batch], Batch] | None
    """What `output=` asks for."""
    max_skipped_share: float | None
    """None unless `on_error="skip"`."""


class StepReader:
    """Reads any schedule of one recipe. The one it is built with sizes its limits and prefetch."""

    def __init__(self, recipe: Recipe, schedule: Schedule, options: ReadOptions) -> None:
        self.options, self._node = options, recipe.node
        reader = Reader(recipe, options.collate)
        self.maker: Maker = "map_batches" if recipe.batch_functions else "default"
        if options.collate is not None:
            self.maker = "collate"
        elif isinstance(recipe.node, Blended):
            recipe.node.check_rows_stack()
        self.sources = recipe.node.sources()
        self.sees_batches = reader.sees_batches
        """Whether the user's code sees whole batches, so that it matters where they are cut."""
        is_stored = all(isinstance(source, BatchSource) for source in self.sources)
        self.is_plain = is_stored and recipe.node.is_untransformed and not reader.sees_batches
        """Whether reading runs none of the user's code."""
        self.skips_bad_rows = options.max_skipped_share is not None
        self._counter = None
        if options.max_skipped_share is not None:
            self._counter = SkipCounter(options.max_skipped_share, schedule.rows_per_epoch())
        self._prefetcher = Prefetcher.of(recipe.node, schedule)
        self._tasks = TaskMaker(self.maker, reader.sees_batches, self.skips_bad_rows)
        self._method = self._choose_method(recipe, reader)

    def _choose_method(self, recipe: Recipe, reader: Reader) -> InProcess:
        node, tasks = recipe.node, self._tasks
        if self.options.workers:
            staleness = None
            if not self.is_plain or any(map(is_in_memory, self.sources)):
                staleness = StalenessCheck(Reader(recipe, self.options.collate, is_watched=False))
            return InWorkers(reader, tasks, self.options.workers, staleness)
        if reader.gains_from_reading_ahead:
            return DecodingAhead(reader, tasks)
        if self.skips_bad_rows or self.sees_batches:
            return InProcess(reader, tasks)
        if reader.direct is not None and reader.rows_at_once:
            return ManySteps(reader, tasks, node)
        if self.is_plain:
            return Direct(reader, tasks, node)
        if isinstance(node, Leaf) and isinstance(node.source, ObjectSource):
            return ShortCut(reader, tasks)
        return InProcess(reader, tasks)

    def batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        """Return the rank's batch of each step. Every step must have rows for the rank."""
        if self.skips_bad_rows:
            return (step.batch for step in self.steps(schedule, start, stop))
        batches = self._method.batches(schedule, start, stop)
        if self._prefetcher is not None:
            batches = self._prefetcher.ahead_of(batches, schedule, start, stop)
        return batches if self.options.convert is None else map(self.options.convert, batches)

    def steps(self, schedule: Schedule, start: int, stop: int) -> Iterator[Step]:
        results = self._method.micro_batches(schedule, start, stop)
        if self._prefetcher is not None:
            results = self._prefetcher.ahead_of(results, schedule, start, stop)
        return (self._step(schedule, share, batches) for share, batches in results)

    def peek(self, schedule: Schedule, number: int) -> Step:
        """Return one step, and leave the count of a loop's skipped rows as it was."""
        counter, self._counter = self._counter, copy.copy(self._counter)
        try:
            return next(self.steps(schedule, number, number + 1))
        finally:
            self._counter = counter

    def first_micro_batch(self, schedule: Schedule, number: int) -> Batch:
        """Return a step's first micro-batch, whichever rank it belongs to, unconverted."""
        share = next(schedule.unskipped().shares(number, number + 1))
        task = self._tasks.first_rows(schedule, share, schedule.micro_batch_size or 1)
        [[result]] = self._method.run([task])
        return batch_of(result)

    def as_tensors(self, batch: Batch) -> Batch:
        """Turn a batch's arrays into tensors, unless the loader was given an `output=`."""
        to_torch = converter("torch")
        return to_torch(batch) if to_torch and self.options.convert is None else batch

    def close(self) -> None:
        self._method.close()

    def _step(self, schedule: Schedule, share: Share, batches: list[Result]) -> Step:
        """Build a step from a result for each micro-batch, or from one example if it has none."""
        size, slots, spans = share.layout
        ids, slots, mask = share.ids.copy(), slots.copy(), slots < size
        skipped: frozenset[int] = frozenset()
        if self._counter is not None:
            batches, reasons = unwrap_damaged(ids, spans, batches)
            self._counter.add(share._replace(ids=self._node.own_ids(share.ids)), reasons, mask)
            mask[list(reasons)] = False
            if not (is_kept := ids >= 0).all():
                ids, slots, mask = ids[is_kept], slots[is_kept], mask[is_kept]
                kept_before = [0, *np.cumsum(is_kept).tolist()]
                spans = tuple(MicroSpan(m, kept_before[a], kept_before[b]) for m, a, b in spans)
                skipped = frozenset(index for index, first, last in spans if first == last)
        if self.options.convert is not None:
            batches = list(map(self.options.convert, batches))
        sources = self._node.source_names(ids)
        ids = self._node.own_ids(ids)
        key = schedule.order.seed, share.epoch, share.index_in_epoch
        micro_batches = [
            MicroBatch(
                index=index,
                seed=micro_batch_seed(*key, index),
                batch=aligned(batch) if schedule.micro_batch_size else batch,
                ids=ids[first:last],
                mask=mask[first:last],
                sources=sources and sources[first:last],
            )
            for (index, first, last), batch in zip(spans, batches, strict=False)
            if first < last
        ]
        empty_batch = _without_rows(batches[0]) if batches and not micro_batches else None
        return Step(
            number=share.number,
            epoch=share.epoch,
            seed=step_seed(*key),
            size=size,
            ids=ids,
            slots=slots,
            mask=mask,
            sources=sources,
            micro_batches=micro_batches,
            _details=StepDetails(self.maker, share.items, skipped, empty_batch),
        )


def _without_rows(batch: Batch) -> Batch | None:
    """Return a batch's columns with nothing in them, or None if it has no recognisable columns."""
    try:
        empty: Batch = zip_columns(lambda columns: columns[0][:0], [batch], [1])
    except NotByRowError:
        return None
    return empty
