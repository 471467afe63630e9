"""The general read methods, which differ in where a step's task runs. All give the same batches.

`InProcess` is the plain one, and the base of all others. A faster method must gain at least 20% on
a realistic workload, which its docstring names.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from itertools import tee

from samerun._dataset.recipe.reader import Reader
from samerun._dataset.recipe.seeding import Ready
from samerun._loader.reading.staleness import ReadPool, StalenessCheck
from samerun._loader.reading.task import ReadTask, Result, TaskMaker, run_task
from samerun._loader.step import whole_batch
from samerun._order.schedule import Schedule, Share
from samerun._samples.global_rng import turn
from samerun._samples.types import Batch
from samerun._storage.threads import start_thread
from samerun._workers import process

ShareResults = Iterator[tuple[Share, list[Result]]]


class InProcess:
    """Runs each step's task on the calling thread."""

    def __init__(self, reader: Reader, tasks: TaskMaker) -> None:
        self._reader, self._tasks = reader, tasks

    def run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        """Yield each task's results, in order."""
        return (run_task(self._reader, task) for task in tasks)

    def micro_batches(self, schedule: Schedule, start: int, stop: int) -> ShareResults:
        """Yield each step's share, with the results of `TaskMaker.by_micro_batch`."""
        shares, ahead = tee(schedule.shares(start, stop))  # A stream can be read only once.
        results = self.run(self._tasks.by_micro_batch(schedule, share) for share in ahead)
        return zip(shares, results, strict=True)

    def batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        """Yield each step's share as one batch. It is not called under `on_error="skip"`."""
        if self._reader.sees_batches:
            return (
                whole_batch(batches, share.layout.sizes(), self._tasks.maker)
                for share, batches in self.micro_batches(schedule, start, stop)
            )
        # Where no code could tell, one batch is read faster than its micro-batches and their join.
        tasks = (self._tasks.whole(schedule, share) for share in schedule.shares(start, stop))
        return (batch for [batch] in self.run(tasks))

    def close(self) -> None:
        """Free what the method holds. It can be used again afterwards."""


class ShortCut(InProcess):
    """For the user's own data set without transforms, while it uses no random numbers.

    It needs no task and seeds nothing, which gains 25% on batches of 64 rows of a mapped array.
    """

    def micro_batches(self, schedule: Schedule, start: int, stop: int) -> ShareResults:
        for share in schedule.shares(start, stop):
            # Several micro-batches are read faster in one task, which sets up only once.
            batch = self._try(schedule, share) if len(share.layout.spans) == 1 else None
            if batch is None:
                yield share, run_task(self._reader, self._tasks.by_micro_batch(schedule, share))
            else:
                yield share, [batch]

    def batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Batch]:
        for share in schedule.shares(start, stop):
            batch = self._try(schedule, share)
            if batch is None:
                [batch] = run_task(self._reader, self._tasks.whole(schedule, share))
            yield batch

    def _try(self, schedule: Schedule, share: Share) -> Result:
        """Return the share as one batch, or None if it needs the general way."""
        with turn():
            return self._reader.batch_without_rng(share.ids, schedule.order.seed, share.epoch)


class DecodingAhead(InProcess):
    """Decodes the next task's images on another thread, while the user's transforms run on this."""

    def run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        previous: tuple[ReadTask, Ready] | None = None
        for task in tasks:
            ready: Ready = {}
            thread = start_thread(functools.partial(self._decode, task, ready))
            if previous is not None:
                yield run_task(self._reader, previous[0], ready=previous[1])
            thread.join()
            previous = task, ready
        if previous is not None:
            yield run_task(self._reader, previous[0], ready=previous[1])

    def _decode(self, task: ReadTask, ready: Ready) -> None:
        with contextlib.suppress(Exception):  # The task meets the error again, and reports it.
            for start, stop, _ in task.groups:
                self._reader.read_ahead(task.ids[start:stop], ready)


class InWorkers(InProcess):
    """Runs the tasks in worker processes, which start when they are first needed."""

    def __init__(
        self, reader: Reader, tasks: TaskMaker, count: int, staleness: StalenessCheck | None
    ) -> None:
        super().__init__(reader, tasks)
        self._count, self._staleness = count, staleness
        self._pool: ReadPool | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_pool": None}

    def run(self, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        if process.is_worker:  # A loader inside another's data set starts no workers of its own.
            return super().run(tasks)
        if self._pool is None or not self._pool.is_open:
            from samerun._workers.pool import Pool  # At the top, it would slow `import samerun`.

            start = functools.partial(Pool, functools.partial(run_task, self._reader), self._count)
            if self._staleness is None:
                self._pool = start()
            else:
                tasks, again = tee(tasks)
                self._pool = self._staleness.start(start, again)
        if self._staleness is None:
            return self._pool.run(tasks)
        return self._staleness.run(self._pool, tasks)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None
