"""`StepReader`: the batches or `Step`s of any range of steps. It has no position.

It makes a task of each step and runs that on the calling thread. Its subclasses in `methods` give
the same batches faster.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import tee
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.recipe import Recipe
from samerun._loader.output import aligned, converter
from samerun._loader.reading.bad_rows import Damaged, SkipCounter, batch_of
from samerun._loader.reading.prefetch import Prefetcher
from samerun._loader.reading.task import ReadTask, Result, RowGroup, StreamItems, run_task
from samerun._loader.step import MicroBatch, Step, StepDetails, whole_batch
from samerun._order.schedule import MicroSpan, Schedule, Share
from samerun._order.seeds import micro_batch_seed, step_seed
from samerun._samples.batches import BatchMaker, NotByRowError, zip_columns
from samerun._samples.types import Batch, Collate
from samerun._sources.base import BatchSource

ShareResults = Iterator[tuple[Share, list[Result]]]

_SPARES = 32  # Under weights, this many draws from the start of a step may stand in for a bad row.


class ReadOptions(NamedTuple):
    """The arguments of a `Loader` that say how rows become batches."""

    workers: int
    collate: Collate | None
    convert: Callable[[Batch], Batch] | None  # what `output=` asks for
    max_skipped_share: float | None  # None unless on_error="skip"


def is_plain(node: Node, reader: Reader) -> bool:
    """Tell whether reading runs none of the user's code."""
    is_stored = all(isinstance(source, BatchSource) for source in node.sources())
    return is_stored and node.is_untransformed and not reader.sees_batches


class StepReader:
    """Reads any schedule of one recipe. The first `schedule` sizes the skip limit and prefetch."""

    def __init__(
        self, recipe: Recipe, reader: Reader, schedule: Schedule, options: ReadOptions
    ) -> None:
        self._node, self._reader, self.options = recipe.node, reader, options
        self.maker: BatchMaker = "map_batches" if recipe.batch_functions else "default"
        if options.collate is not None:
            self.maker = "collate"
        elif isinstance(recipe.node, Blended):
            recipe.node.check_rows_stack()
        self.sources, self.is_plain = recipe.node.sources(), is_plain(recipe.node, reader)
        self.sees_batches = reader.sees_batches  # whether the user's code gets whole batches
        share = options.max_skipped_share
        self.skips_bad_rows = share is not None
        self._counter = None if share is None else SkipCounter(share, schedule.rows_per_epoch())
        self._prefetcher = Prefetcher.of(recipe.node, schedule)

    def batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        """Return the rank's batch of each step. Every step must have rows for the rank."""
        if self.skips_bad_rows:
            return (step.batch for step in self.steps(schedule, start, stop))
        batches = self._batches(schedule, start, stop)
        if self._prefetcher is not None:
            batches = self._prefetcher.ahead_of(batches, schedule, start, stop)
        return batches if self.options.convert is None else map(self.options.convert, batches)

    def steps(self, schedule: Schedule, start: int, stop: int) -> Iterator[Step]:
        results = self._read(schedule, start, stop, whole=False)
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
        share = _first_rows(schedule, share, schedule.micro_batch_size or 1)
        [[result]] = self._run([self._task(schedule, share, whole=False)])
        return batch_of(result)

    def as_tensors(self, batch: Batch) -> Batch:
        """Turn a batch's arrays into tensors, unless the loader was given an `output=`."""
        to_torch = converter("torch")
        return to_torch(batch) if to_torch and self.options.convert is None else batch

    def close(self) -> None:
        """End the workers, if there are any. They start again when needed."""

    # What a faster method overrides.

    def _run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        return (run_task(self._reader, task) for task in tasks)

    def _read(self, schedule: Schedule, start: int, stop: int, whole: bool) -> ShareResults:
        """Yield each step's share, with a result for each micro-batch or one for the `whole`."""
        shares, ahead = tee(schedule.shares(start, stop))  # A stream can be read only once.
        results = self._run(self._task(schedule, share, whole) for share in ahead)
        return zip(shares, results, strict=True)

    def _batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        if not self.sees_batches:  # One batch is read faster than micro-batches and their join.
            return (batch for _, [batch] in self._read(schedule, start, stop, whole=True))
        return (
            whole_batch(batches, [b - a for _, a, b in share.layout.spans], self.maker)
            for share, batches in self._read(schedule, start, stop, whole=False)
        )

    # From shares to tasks, and from their results to steps.

    def _task(self, schedule: Schedule, share: Share, whole: bool) -> ReadTask:
        if not share.layout.spans and self.maker != "collate":
            share = _first_rows(schedule, share, 1)  # One row gives an empty batch its columns.
        order, ids, spans, items = schedule.order, share.ids, share.layout.spans, None
        if whole:
            groups = [RowGroup(0, len(ids))]
        elif schedule.micro_batch_size and self.sees_batches:
            key = order.seed, share.epoch, share.index_in_epoch
            groups = [RowGroup(a, b, micro_batch_seed(*key, index)) for index, a, b in spans]
        else:
            groups = [RowGroup(a, b) for _, a, b in spans]
        if share.items is not None:
            offset = order.offset(share.number, share.index_in_epoch)
            items = StreamItems((i, share.items[i - offset]) for i in ids.tolist())
        skips, pads, spares = self.skips_bad_rows, order.last_batch == "pad", None
        if skips and order.weights is not None:  # A bad row's neighbour may have weight 0.
            positions = order.offset(share.number, share.index_in_epoch) + np.arange(_SPARES)
            spares = order.weights.draw(order.seed, share.epoch, positions).tolist()
        return ReadTask(
            order.seed, share.epoch, ids, groups, skips, pads, items, share.positions, spares
        )

    def _step(self, schedule: Schedule, share: Share, batches: list[Result]) -> Step:
        """Build a step from a result for each micro-batch, or from one example if it has none."""
        size, slots, spans = share.layout
        ids, slots, mask = share.ids.copy(), slots.copy(), slots < size
        skipped: frozenset[int] = frozenset()
        if self._counter is not None:
            reasons: dict[int, str] = {}
            for (_, first, last), result in zip(spans, batches, strict=False):
                if isinstance(result, Damaged):
                    ids[first:last] = result.ids
                    reasons |= {first + row: reason for row, reason in result.reasons.items()}
            batches = list(map(batch_of, batches))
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


def _first_rows(schedule: Schedule, share: Share, count: int) -> Share:
    """Return a share of the global batch's first `count` rows, whichever rank has them."""
    first = schedule.first_rows(share.number, min(count, share.layout.size))
    return first._replace(items=share.items)


def _without_rows(batch: Batch) -> Any:
    """Return a batch's columns with nothing in them, or None if it has no recognisable columns."""
    try:
        return zip_columns(lambda columns: columns[0][:0], [batch], [1])
    except NotByRowError:
        return None
