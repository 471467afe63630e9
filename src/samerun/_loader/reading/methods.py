"""The faster ways to read steps, and the choice of one when a loader is built. Both loops use it.

Each is a subclass of `StepReader` that gives the same batches, and a case in `make_reader`. One is
worth having if it gains 20% on a realistic workload. The gains here are for shuffled batches of 64.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, tee
from typing import Any

from samerun._dataset.recipe.gathering import gather_by_address
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import Ready
from samerun._loader.reading.staleness import ReadPool, StalenessCheck
from samerun._loader.reading.step_reader import ReadOptions, ShareResults, StepReader, is_plain
from samerun._loader.reading.task import ReadTask, Result, run_task
from samerun._order.schedule import Chunk, MicroSpan, Schedule
from samerun._order.seeds import Ids
from samerun._samples.global_rng import generator_lock
from samerun._samples.types import Batch
from samerun._sources.objects import ObjectSource, is_in_memory
from samerun._storage.threads import start_thread
from samerun._workers import process

_Spans = Sequence[MicroSpan] | None  # the micro-batches of each step, or None to leave it whole


def make_reader(recipe: Recipe, schedule: Schedule, options: ReadOptions) -> StepReader:
    node, reader = recipe.node, Reader(recipe, options.collate)
    method = StepReader
    if options.workers:
        method = InWorkers
    elif reader.gains_from_reading_ahead:
        method = DecodingAhead
    elif options.max_skipped_share is None and not reader.sees_batches:
        if is_plain(node, reader):
            method = ManySteps if reader.direct is not None and reader.rows_at_once else Direct
        elif isinstance(node, Leaf) and isinstance(node.source, ObjectSource):
            method = ShortCut
    return method(recipe, reader, schedule, options)


class InWorkers(StepReader):
    """Runs the tasks in worker processes, which start when they are first needed."""

    def __init__(
        self, recipe: Recipe, reader: Reader, schedule: Schedule, options: ReadOptions
    ) -> None:
        super().__init__(recipe, reader, schedule, options)
        self._pool: ReadPool | None = None
        self._staleness: StalenessCheck | None = None
        if not self.is_plain or any(map(is_in_memory, self.sources)):
            self._staleness = StalenessCheck(Reader(recipe, options.collate, is_watched=False))

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_pool": None}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def _run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        if process.is_worker:  # A loader inside another's data set starts no workers of its own.
            return super()._run(tasks)
        if self._pool is None or not self._pool.is_open:
            from samerun._workers.pool import Pool  # At the top, it would slow `import samerun`.

            work = functools.partial(run_task, self._reader)
            start = functools.partial(Pool, work, self.options.workers)
            tasks, again = tee(tasks)
            self._pool = start() if self._staleness is None else self._staleness.start(start, again)
        if self._staleness is None:
            return self._pool.run(tasks)
        return self._staleness.run(self._pool, tasks)


class DecodingAhead(StepReader):
    """Decodes the next task's images on another thread, while the user's transforms run on this.

    With a core to spare, a step takes the longer of the two and not their sum. On JPEGs of
    500 x 375 that gains 21% to 35% with a crop to 224 x 224, and 7% to 17% with a resize.
    """

    def _run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        run_previous = None
        for task in tasks:
            ready: Ready = {}
            thread = start_thread(functools.partial(self._decode, task, ready))
            if run_previous is not None:
                yield run_previous()
            thread.join()
            run_previous = functools.partial(run_task, self._reader, task, ready=ready)
        if run_previous is not None:
            yield run_previous()

    def _decode(self, task: ReadTask, ready: Ready) -> None:
        with contextlib.suppress(Exception):  # The task meets the error again, and reports it.
            for start, stop, _ in task.groups:
                self._reader.read_ahead(task.ids[start:stop], ready)


class ShortCut(StepReader):
    """For the user's own data set without transforms, while it uses no random numbers.

    It needs no task and seeds nothing, which gains 24% on pairs of an array's row and a label.
    """

    def _read(self, schedule: Schedule, start: int, stop: int, whole: bool) -> ShareResults:
        reader, seed = self._reader, schedule.order.seed
        for share in schedule.shares(start, stop):
            batch = None
            if whole or len(share.layout.spans) == 1:  # Several micro-batches share one task.
                with generator_lock():
                    batch = reader.batch_without_rng(share.ids, seed, share.epoch, share.positions)
            if batch is None:
                yield share, run_task(reader, self._task(schedule, share, whole))
            else:
                yield share, [batch]


class Direct(StepReader):
    """For data that runs none of the user's code, and so needs no seeds and no tasks.

    That gains 65% on the rows of a narrow array. Where the rows lie in several arrays or mapped
    files, it gathers them by address: 2.9 times as fast on 8 token files, 5.8 on a `Mix` of two.
    """

    def _batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        start, by_tasks = schedule.order.skips.first_kept(start), super()._read

        def of_chunk(chunk: Chunk) -> Iterator[Batch]:
            first, ids = chunk.first, chunk.ids
            batches = self._read_chunk(ids, None, first - start)
            if batches is None:
                return (batch for _, [batch] in by_tasks(schedule, first, first + len(ids), True))
            return batches

        return chain.from_iterable(map(of_chunk, schedule.chunks(start, stop)))

    def _read(self, schedule: Schedule, start: int, stop: int, whole: bool) -> ShareResults:
        start = schedule.order.skips.first_kept(start)
        for chunk in schedule.chunks(start, stop):
            first, ids, layout = chunk.first, chunk.ids, chunk.layout
            batches = None
            if layout.spans and stop - start > 1:  # For one step, setting up costs too much.
                batches = self._read_chunk(ids, layout.spans, first - start)
            if batches is None:
                yield from super()._read(schedule, first, first + len(ids), whole)
                continue
            for share in chunk.shares():
                yield share, list(islice(batches, len(layout.spans)))

    def _read_chunk(self, ids: Ids, spans: _Spans, steps_done: int) -> Iterator[Batch] | None:
        """Return a batch for each span of each row of `ids`, or None to leave them to tasks."""
        batches: Iterator[Batch] | None = gather_by_address(self._node, ids)
        if batches is None:
            read = self._reader.direct
            return None if read is None else _one_by_one(read, ids, spans)
        if spans is None or len(spans) == 1:
            return batches
        return (_copy(batch, a, b) for batch in batches for _, a, b in spans)


class ManySteps(Direct):
    """Reads the rows of many steps as one batch, and cuts that apart.

    A table pays for each block that a read touches, however few rows it takes there. This is 8
    times as fast on nine numeric columns of Parquet. It reads no step past the end of the loop.
    """

    def _read_chunk(self, ids: Ids, spans: _Spans, steps_done: int) -> Iterator[Batch]:
        read, width = self._reader.direct, ids.shape[1]
        assert read is not None
        while len(ids):
            # The count doubles from 1, so that the first batch of a loop waits for no other.
            count = max(1, min(steps_done + 1, self._reader.rows_at_once // width))
            steps, ids, steps_done = ids[:count], ids[count:], steps_done + count
            whole = None
            if count > 1:
                with contextlib.suppress(Exception):  # An error recurs below, at its own step.
                    whole = read(steps.ravel())
            firsts = range(0, steps.size, width)
            if whole is None:
                yield from _one_by_one(read, steps, spans)
            elif spans is None:
                yield from (_rows(whole, slice(at, at + width)) for at in firsts)
            else:
                yield from (_copy(whole, at + a, at + b) for at in firsts for _, a, b in spans)


def _one_by_one(read: Callable[[Ids], Batch], ids: Ids, spans: _Spans) -> Iterator[Batch]:
    if spans is None:
        return map(read, ids)
    return (read(step[start:stop]) for step in ids for _, start, stop in spans)


def _rows(batch: Any, rows: slice) -> Any:
    """Return a view of some rows of a source's batch: an array, a list, or a dict of such."""
    if type(batch) is dict:
        return {name: _rows(column, rows) for name, column in batch.items()}
    return batch[rows]


def _copy(batch: Any, start: int, stop: int) -> Any:
    """Return some rows in memory of their own. A kernel's sums can depend on its alignment."""
    if type(batch) is dict:
        return {name: _copy(column, start, stop) for name, column in batch.items()}
    return batch[start:stop].copy()
