"""Warning when workers compute other samples than the training process would.

Workers have a copy of the data set from when they started, and some state never reaches them.
Rather than track all that could change, a *check* computes a few rows in a worker and here, and
compares them: when a pass or an epoch starts, and now and then in between.

The first few checks are free. Later ones are spaced so that they take half a percent of the time,
unless the user has assigned an attribute of the data set. The first few assignments bring a check
of many rows, since a change may touch only some.

Code that edits its data in place gives the right values only on the first reading. So a check
comes after the real task for its rows, and this process reads the user's data set only if two
readings in the worker agree.
"""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

from samerun._dataset.checks.trial import hiding_lazy_handles, leaving_no_handles
from samerun._dataset.recipe.reader import Reader
from samerun._errors import name_samples
from samerun._loader.reading.task import ReadTask, Result, RowGroup, run_task
from samerun._samples.snapshots import differ
from samerun._workers.object_graph import ObjectGraph

if TYPE_CHECKING:
    from samerun._workers.pool import Pool

ReadPool: TypeAlias = "Pool[ReadTask, list[Result]]"

_ROWS, _MANY_ROWS = 4, 256
_FREE_CHECKS, _LONGEST_FREE_CHECK_S = 4, 2.0
_SHARE_OF_TIME, _MOST_CREDIT_S = 0.005, 0.02
_PAUSE_WITHIN_EPOCH_S = 5.0
# Code that uses these names differs in this process for a good reason. Workers have a fixed hash
# seed and no process group, so their values are the same on every rank. Or it records a process id.
_DIFFERS_BY_DESIGN = {"hash", "is_initialized", "getpid", "getppid"}


class StalenessCheck:
    """Adds checks to the workers' tasks. `reader` computes their rows in this process."""

    def __init__(self, reader: Reader) -> None:
        self._compute, self._code = functools.partial(run_task, reader), reader.code
        self._checks, self._has_stopped, self._has_agreed = 0, False, False
        self._cost_s = self._row_s = 0.0  # of the last check, in all and for one row
        self._credit_s = _MOST_CREDIT_S  # the time that checks may still take
        self._last = time.monotonic()  # when credit was last added
        self._assignments, self._rows_due = 0, 0
        self._namespaces: list[dict[Any, Any]] = []  # the `__dict__`s of the user's objects
        self._addresses: list[int] = []  # of the values in them
        self._is_assigned = False  # as seen before a check, which may assign things itself

    def run(self, pool: ReadPool, tasks: Iterable[ReadTask]) -> Iterator[list[Result]]:
        """Yield what `pool.run(tasks)` would."""
        sent: deque[ReadTask] = deque()
        results, is_first = pool.run(self._with_checks(tasks, sent)), True
        for result in results:
            task = sent.popleft()
            if task.readings:
                self._judge(pool, task, result)
                continue
            # Only a pass's first step waits for its check. In a loop over several epochs, the user
            # sees a new epoch in its first step, and only then updates the data set for it.
            if is_first and sent and sent[0].readings:
                self._judge(pool, sent.popleft(), next(results))
            is_first = False
            yield result

    def start(self, start_pool: Callable[[], ReadPool], tasks: Iterator[ReadTask]) -> ReadPool:
        """Start the workers. If the data does not pickle, hide the files that it opens lazily."""
        self._has_new_attributes()  # New workers get the present values, so none counts as new.
        with contextlib.suppress(TypeError):
            return start_pool()
        checks = [_check_of(task, _ROWS, readings=1) for task in islice(tasks, 1) if task.groups]
        with hiding_lazy_handles(self._code, lambda: any(map(self._compute, checks))):
            return start_pool()

    def _with_checks(self, tasks: Iterable[ReadTask], sent: deque[ReadTask]) -> Iterator[ReadTask]:
        epoch = None
        for task in tasks:
            sent.append(task)
            yield task
            if task.epoch != epoch or time.monotonic() - self._last > _PAUSE_WITHIN_EPOCH_S:
                epoch = task.epoch
                self._rows_due = max(self._rows_due, self._affordable_rows())
            if self._rows_due and task.groups and not self._has_stopped:
                check = _check_of(task, self._rows_due, readings=2)
                sent.append(check)
                # A check of many rows goes on over the next tasks. A small one is done at once.
                self._rows_due = self._rows_due - len(check.ids) if self._rows_due > _ROWS else 0
                yield check

    def _affordable_rows(self) -> int:
        """Return how many rows to check now, which is 0 if checks have used up their time."""
        now = time.monotonic()
        earned_s = (now - self._last) * _SHARE_OF_TIME
        self._last, self._credit_s = now, min(self._credit_s + earned_s, _MOST_CREDIT_S)
        is_free = self._checks < _FREE_CHECKS and self._cost_s < _LONGEST_FREE_CHECK_S
        is_assigned = not self._has_stopped and (self._has_new_attributes() or self._is_assigned)
        self._is_assigned = False
        if not (is_free or self._credit_s > 0 or is_assigned):
            return 0
        self._checks += 1
        if is_assigned and self._assignments < _FREE_CHECKS:
            self._assignments += 1
            return max(_ROWS, min(_MANY_ROWS, int(_LONGEST_FREE_CHECK_S / self._row_s)))
        return _ROWS

    def _has_new_attributes(self) -> bool:
        """Tell, at almost no cost, whether the user has assigned something since the last look."""
        before = self._addresses
        self._addresses = [id(value) for each in self._namespaces for value in [*each.values()]]
        return self._addresses != before

    def _judge(self, pool: ReadPool, task: ReadTask, readings: list[Result]) -> None:
        if not readings or self._has_stopped or pool.has_warned:
            return
        if not differ(*readings):
            self._compare(task, readings[0])
        else:
            self._has_stopped = True
            warnings.warn(
                f"A loader worker read {name_samples(task.ids.tolist())} twice in epoch "
                f"{task.epoch} and got other values, so the batches can depend on the number of "
                "workers and ranks. If __getitem__ or collate edits its data in place, as x /= 255 "
                "does, edit a copy. Nor may a sample depend on the clock, on earlier samples or on "
                "a generator of its own.",
                stacklevel=2,
            )

    def _compare(self, task: ReadTask, theirs: Result) -> None:
        """Compute a check's rows here, and warn if the worker's differ."""
        start = time.monotonic()
        self._is_assigned |= self._has_new_attributes()
        with leaving_no_handles(*self._code) as trace:
            ours = self._compute(task._replace(readings=1))
        self._namespaces = self._namespaces or trace.namespaces
        self._has_new_attributes()  # What the check itself has assigned does not count.
        is_stale = bool(ours) and differ(ours[0], theirs)
        self._cost_s = time.monotonic() - start
        self._row_s = self._cost_s / len(task.ids)
        if self._checks > _FREE_CHECKS:
            self._credit_s -= 3 * self._cost_s  # A worker has done the same twice.
            self._has_stopped = trace.may_leak
        if not is_stale:
            self._has_agreed = True
            return
        self._has_stopped = True
        if self._has_agreed or not ObjectGraph(*self._code).used_names & _DIFFERS_BY_DESIGN:
            warnings.warn(
                f"The loader's workers give other values than this process does for "
                f"{name_samples(task.ids.tolist())} in epoch {task.epoch}, so the batches are not "
                "those of workers=0. Workers keep the data set as it was when they started: after "
                "a change such as dataset.epoch = e, call loader.close() before the next loop. "
                "They never get what functools.cache holds, or a library's settings: pass such "
                "values to the transform. Nor may a sample depend on earlier samples, or on "
                "the order of a set of text unless PYTHONHASHSEED is set.",
                stacklevel=2,
            )


def _check_of(task: ReadTask, rows: int, *, readings: int) -> ReadTask:
    """Return a check of a task's first rows."""
    groups = [RowGroup(a, min(b, rows), seed) for a, b, seed in task.groups if a < rows]
    return task._replace(ids=task.ids[:rows], groups=groups, readings=readings)
