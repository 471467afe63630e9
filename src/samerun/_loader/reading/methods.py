"""The faster ways to read steps, and the choice of one when a loader is built. Both loops use it.

Each is a subclass of `StepReader` that gives the same batches, and a case in `make_reader`. One is
worth having if it gains 20% on a realistic workload. The gains here are for shuffled batches of 64.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat, tee
from operator import itemgetter
from typing import Any

import numpy as np

from samerun._dataset.recipe.gathering import gather_arrays
from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.seeding import Ready, sample_seeds
from samerun._loader.reading.staleness import ReadPool, StalenessCheck
from samerun._loader.reading.step_reader import ReadOptions, Results, StepReader, is_plain
from samerun._loader.reading.task import ReadTask, Result, run_task
from samerun._order.schedule import Chunk, Schedule, Share
from samerun._order.seeds import Ids
from samerun._samples.batches import ALIGNMENT
from samerun._samples.types import Batch
from samerun._sources.objects import is_in_memory
from samerun._storage.threads import start_thread
from samerun._workers import process

_WHOLE = [slice(None)]
_FEW_ROWS = 256  # One step of up to this many is read sooner than a gather by address is set up.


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
        elif reader.own_source is not None:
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
    """For the user's own data set without transforms, in the steps where no check is due.

    It needs no task and no interpreter, which gains over 20% on an array's row and a label.
    """

    def _read(self, schedule: Schedule, chunks: Iterable[Chunk], whole: bool) -> Results:
        for chunk in chunks:
            first, epoch, index, ids, layout, positions, _ = chunk
            seeds = sample_seeds("sample", schedule.order.seed, epoch, 0)
            cuts = _cuts(chunk, whole)
            if not cuts:
                yield from super()._read(schedule, [chunk], whole)
                continue
            for row, batches in enumerate(self._reader.own_batches(ids, positions, seeds, cuts)):
                if batches is None:
                    drawn_at = None if positions is None else positions[row]
                    share = Share(first + row, epoch, index + row, ids[row], layout, None, drawn_at)
                    batches = run_task(self._reader, self._task(schedule, share, whole))
                yield batches


class Direct(StepReader):
    """For data that runs none of the user's code, and so needs no seeds and no tasks.

    That gains 65% on the rows of a narrow array. Where the rows lie in several arrays or mapped
    files, it gathers them by address: 2.9 times as fast on 8 token files, 5.8 on a `Mix` of two.
    """

    def _read(self, schedule: Schedule, chunks: Iterable[Chunk], whole: bool) -> Results:
        by_tasks, steps_done = super()._read, 0

        def of_chunk(chunk: Chunk) -> Results:
            nonlocal steps_done
            cuts = _cuts(chunk, whole)
            results = self._read_chunk(chunk.ids, cuts, steps_done) if cuts else None
            steps_done += len(chunk.ids)
            return results or by_tasks(schedule, [chunk], whole)

        return chain.from_iterable(map(of_chunk, chunks))

    def _read_chunk(self, ids: Ids, cuts: list[slice], steps_done: int) -> Results | None:
        """Return a batch for each cut of each row of `ids`, or None to leave them to tasks."""
        is_worth_it = len(ids) > 1 or ids.size > _FEW_ROWS
        if is_worth_it and (arrays := gather_arrays(self._node, ids)) is not None:
            return zip(arrays) if len(cuts) == 1 else _cut_apart(arrays, cuts)
        read = self._reader.direct
        return None if read is None else _one_by_one(read, ids, cuts)


class ManySteps(Direct):
    """Reads the rows of many steps as one batch, and cuts that apart.

    A table pays for each block that a read touches, however few rows it takes there. This is 8
    times as fast on nine numeric columns of Parquet. It reads no step past the end of the loop.
    """

    def _read_chunk(self, ids: Ids, cuts: list[slice], steps_done: int) -> Results:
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
            if whole is None and len(cuts) == 1:
                yield from _one_by_one(read, steps, cuts)
            elif whole is None:  # A table's columns may be views of one array.
                yield from ([_copy(read(step[c]), 0, width) for c in cuts] for step in steps)
            elif cuts == _WHOLE:
                yield from zip(_cut_evenly(whole, len(steps), width))
            else:
                yield from (
                    [_copy(whole, at + c.start, at + c.stop) for c in cuts] for at in firsts
                )


def _cuts(chunk: Chunk, whole: bool) -> list[slice]:
    return _WHOLE if whole else [slice(start, stop) for _, start, stop in chunk.layout.spans]


def _one_by_one(read: Callable[[Ids], Batch], ids: Ids, cuts: list[slice]) -> Results:
    if len(cuts) == 1:
        return zip(map(read, ids))
    return ([read(step[cut]) for cut in cuts] for step in ids)


def _cut_apart(arrays: Iterator[Any], cuts: list[slice]) -> Results:
    """Cut each array into views, or into copies if views would differ from it in alignment."""
    for parts in map(itemgetter(*cuts), arrays):
        yield [part.copy() for part in parts] if parts[0].nbytes % ALIGNMENT else parts


def _cut_evenly(batch: Any, count: int, rows: int) -> Iterable[Any]:
    """Return `count` views of a source's batch: an array, a list, or a dict of such."""
    if type(batch) is dict:
        columns = [_cut_evenly(column, count, rows) for column in batch.values()]
        parts = zip(*columns, strict=True) if columns else repeat((), count)
        return map(dict, map(zip, repeat(batch), parts))
    if type(batch) is np.ndarray:  # Iterating over an array is faster than slicing it.
        return batch.reshape(count, rows, *batch.shape[1:])
    return (batch[at : at + rows] for at in range(0, count * rows, rows))


def _copy(batch: Any, start: int, stop: int) -> Any:
    """Return some rows in memory of their own. A kernel's sums can depend on its alignment."""
    if type(batch) is dict:
        return {name: _copy(column, start, stop) for name, column in batch.items()}
    return batch[start:stop].copy()
