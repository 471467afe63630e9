"""`StepReader`: the batches or `Step`s of any range of steps. It has no position.

It makes a task of each step and runs that on the calling thread. Its subclasses in `methods` give
the same batches faster.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, islice, tee
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.recipe import Recipe
from samerun._loader.output import converter, micro_batch_converter
from samerun._loader.reading.bad_rows import Damaged, SkipCounter, batch_of
from samerun._loader.reading.prefetch import Prefetcher
from samerun._loader.reading.task import ReadTask, Result, RowGroup, StreamItems, run_task
from samerun._loader.step import MicroBatch, Step, StepDetails, whole_batch
from samerun._order.schedule import Chunk, MicroSpan, Schedule, Share, ShareLayout
from samerun._order.seeds import seed_at, seed_pattern
from samerun._samples.batches import BatchMaker, NotByRowError, zip_columns
from samerun._samples.types import Batch, Collate
from samerun._sources.base import BatchSource

Results = Iterator[Sequence[Result]]
"""For each step, the results of reading it."""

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
        batches: Iterator[Batch]
        if self.sees_batches:
            batches = (
                whole_batch(list(parts), [b - a for _, a, b in chunk.layout.spans], self.maker)
                for chunk, results in self._by_chunk(schedule, start, stop)
                for parts in results
            )
        else:  # One batch is read faster than micro-batches and their join.
            results = self._read(schedule, schedule.chunks(start, stop), whole=True)
            batches = map(itemgetter(0), self._prefetching(results, schedule, start, stop))
        return batches if self.options.convert is None else map(self.options.convert, batches)

    def steps(self, schedule: Schedule, start: int, stop: int) -> Iterator[Step]:
        build = self._steps_of if self._counter is None else self._steps_without_bad_rows
        chunks = self._by_chunk(schedule, start, stop)
        return (step for chunk, results in chunks for step in build(schedule, chunk, results))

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

    def _read(self, schedule: Schedule, chunks: Iterable[Chunk], whole: bool) -> Results:
        """Yield for each step a result for each micro-batch, or one for the `whole` share."""
        shares = chain.from_iterable(map(Chunk.shares, chunks))
        return self._run(self._task(schedule, share, whole) for share in shares)

    # From chunks to tasks, and from their results to steps.

    def _by_chunk(
        self, schedule: Schedule, start: int, stop: int
    ) -> Iterator[tuple[Chunk, Results]]:
        """Return each chunk, with results that must all be taken before the next chunk is."""
        chunks, ahead = tee(schedule.chunks(start, stop))  # A stream can be read only once.
        results = self._prefetching(self._read(schedule, ahead, whole=False), schedule, start, stop)
        return _paired(chunks, results)

    def _prefetching(self, results: Results, schedule: Schedule, start: int, stop: int) -> Results:
        if self._prefetcher is None:
            return results
        return self._prefetcher.ahead_of(results, schedule, start, stop)

    def _task(self, schedule: Schedule, share: Share, whole: bool) -> ReadTask:
        if not share.layout.spans and self.maker != "collate":
            share = _first_rows(schedule, share, 1)  # One row gives an empty batch its columns.
        order, ids, spans, items = schedule.order, share.ids, share.layout.spans, None
        if whole:
            groups = [RowGroup(0, len(ids))]
        elif schedule.micro_batch_size and self.sees_batches:
            key, at = (order.seed, share.epoch), share.index_in_epoch
            groups = [RowGroup(a, b, seed_at(seed_pattern(*key, m), at)) for m, a, b in spans]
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

    def _steps_of(
        self,
        schedule: Schedule,
        chunk: Chunk,
        results: Iterable[Sequence[Batch]],
        is_real: NDArray[np.bool_] | None = None,
        skipped: frozenset[int] = frozenset(),
    ) -> Iterator[Step]:
        """Build steps from a batch for each micro-batch, or from one example if there are none.

        This can cost as much as reading tokens. So what the steps share is worked out once, and
        their fields are set directly, which is three times as fast as the constructors' keywords.
        The seeds, and a micro-batch's `ids` and `mask`, are left until they are read.
        """
        number, epoch, first, table, (size, slots, spans), _, items = chunk
        is_real = slots < size if is_real is None else is_real
        details = StepDetails(self.maker, items, skipped)
        finish = micro_batch_converter(self.options.convert, bool(schedule.micro_batch_size))
        key = schedule.order.seed, epoch
        all_rows = seed_pattern(*key), slice(None)
        cuts = [
            (place, index, (seed_pattern(*key, index), slice(a, b)))
            for place, (index, a, b) in enumerate(spans)
        ]
        all_sources, width = self._node.source_names(table.ravel()), len(slots)
        new, table = object.__new__, self._node.own_ids(table)
        for row, batches in enumerate(results):
            step = new(Step)
            step.number, step.epoch, step.size = number + row, epoch, size
            step.ids, step.slots, step.mask = table[row].copy(), slots.copy(), is_real.copy()
            of_step = first + row, step.ids, step.mask
            step._of_step, step._part = of_step, all_rows  # noqa: SLF001
            step.sources = sources = all_sources and all_sources[row * width : (row + 1) * width]
            step.micro_batches = micro_batches = []
            for place, index, part in cuts:
                micro = new(MicroBatch)
                micro.index, micro.batch = index, finish(batches[place])
                micro.sources = sources and sources[part[1]]
                micro._of_step, micro._part = of_step, part  # noqa: SLF001
                micro_batches.append(micro)
            if not cuts and batches:
                details = details._replace(empty_batch=_without_rows(finish(batches[0])))
            step._details = details  # noqa: SLF001 - this is its constructor's work
            yield step

    def _steps_without_bad_rows(
        self, schedule: Schedule, chunk: Chunk, results: Results
    ) -> Iterator[Step]:
        size, slots, spans = chunk.layout
        for share, parts in zip(chunk.shares(), results, strict=True):
            ids, is_real = share.ids.copy(), slots < size
            reasons: dict[int, str] = {}
            for (_, first, last), result in zip(spans, parts, strict=False):
                if isinstance(result, Damaged):
                    ids[first:last] = result.ids
                    reasons |= {first + row: reason for row, reason in result.reasons.items()}
            assert self._counter is not None
            self._counter.add(share._replace(ids=self._node.own_ids(share.ids)), reasons, is_real)
            is_real[list(reasons)] = False
            layout, batches, skipped = chunk.layout, list(map(batch_of, parts)), frozenset[int]()
            if not (is_kept := ids >= 0).all():
                before = [0, *np.cumsum(is_kept).tolist()]
                left = [MicroSpan(index, before[a], before[b]) for index, a, b in spans]
                has_rows = [first < last for _, first, last in left]
                skipped = frozenset(index for index, first, last in left if first == last)
                layout = ShareLayout(size, slots[is_kept], tuple(compress(left, has_rows)))
                ids, is_real = ids[is_kept], is_real[is_kept]
                batches = list(compress(batches, has_rows)) or batches
            kept = Chunk(share.number, share.epoch, share.index_in_epoch, ids[None], layout, None)
            yield from self._steps_of(schedule, kept, [batches], is_real, skipped)


def _paired(chunks: Iterator[Chunk], results: Results) -> Iterator[tuple[Chunk, Results]]:
    for chunk in chunks:
        yield chunk, islice(results, len(chunk.ids))
    next(results, None)  # This lets the workers' pass end.


def _first_rows(schedule: Schedule, share: Share, rows: int) -> Share:
    """Return a share of the global batch's first `rows`, whichever rank has them."""
    first = schedule.first_rows(share.number, min(rows, share.layout.size))
    return first._replace(items=share.items)


def _without_rows(batch: Batch) -> Any:
    """Return a batch's columns with nothing in them, or None if it has no recognisable columns."""
    try:
        return zip_columns(lambda columns: columns[0][:0], [batch], [1])
    except NotByRowError:
        return None
