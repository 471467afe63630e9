"""Warning when workers compute other samples than the training process would.

Workers have a copy of the data set from when they started, and some state never reaches them.
Rather than track all that could change, a few rows are computed in a worker and here, and compared:
when a pass or an epoch starts, and now and then in between. After the first few times, the checks
are spaced so that they take half a percent of the time, unless an attribute has been assigned.
The first few assignments bring a check of many rows, since a change may touch only some.

Code that edits its data in place is right for one reading alone. So a check follows the real job
for its rows, and the user's own data set is read only if two readings in the worker agree.
"""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from samerun._dataset.checks.trial import hiding_lazy_handles, leaving_no_handles
from samerun._errors import name_samples
from samerun._loader.reading.task import Job, Piece
from samerun._samples.values import differ
from samerun._workers.reach import Reach

if TYPE_CHECKING:
    from samerun._workers.pool import Pool

_ROWS, _MANY_ROWS = 4, 256
_FREE_CHECKS, _LONGEST_FREE_CHECK_S = 4, 2.0
_SHARE_OF_TIME, _MOST_CREDIT_S = 0.005, 0.02
_PAUSE_WITHIN_EPOCH_S = 5.0
# Workers have one hash seed and no process group. Where code asks for either, theirs are the values
# that hold on every rank, and it is this process that differs. And a sample may name its process.
_DIFFERS_BY_DESIGN = {"hash", "is_initialized", "getpid", "getppid"}


class StalenessCheck:
    """`compute` does a job in this process, by running the user's `code`."""

    def __init__(self, compute: Callable[[Job], Any], code: tuple[object, ...]) -> None:
        self._compute, self._code = compute, code
        self._checks, self._is_over, self._has_agreed = 0, False, False
        self._cost_s, self._credit_s = 0.0, _MOST_CREDIT_S
        self._last = time.monotonic()
        self._assignments, self._rows_due, self._row_s = 0, 0, 0.0
        self._namespaces: list[dict[Any, Any]] = []
        self._addresses: list[int] = []
        self._is_assigned = False  # as seen before a check, which may assign things itself

    def run(self, pool: Pool, jobs: Iterable[Job]) -> Iterator[Any]:
        """Yield what `pool.run(jobs)` would."""
        sent: deque[Job] = deque()
        results, is_first = pool.run(self._with_checks(jobs, sent)), True
        for result in results:
            if (job := sent.popleft()).readings:
                self._judge(pool, job, result)
                continue
            # Only a pass's first step waits for its check. A loop over several epochs learns of a
            # new one, and acts on it, in that epoch's first step.
            if is_first and sent and sent[0].readings:
                self._judge(pool, sent.popleft(), next(results))
            is_first = False
            yield result

    def start(self, start_pool: Callable[[], Pool], jobs: Iterator[Job]) -> Pool:
        """Start the workers, if need be without the handles that a look at a sample has opened."""
        self._has_new_attributes()  # New workers get them.
        with contextlib.suppress(TypeError):
            return start_pool()
        checks = [_check_of(job, _ROWS, readings=1) for job in islice(jobs, 1) if job.pieces]
        with hiding_lazy_handles(self._code, lambda: any(map(self._compute, checks))):
            return start_pool()

    def _with_checks(self, jobs: Iterable[Job], sent: deque[Job]) -> Iterator[Job]:
        epoch = None
        for job in jobs:
            sent.append(job)
            yield job
            if job.epoch != epoch or time.monotonic() - self._last > _PAUSE_WITHIN_EPOCH_S:
                epoch, self._rows_due = job.epoch, max(self._rows_due, self._affordable_rows())
            if self._rows_due and job.pieces and not self._is_over:
                sent.append(check := _check_of(job, self._rows_due, readings=2))
                self._rows_due -= len(check.ids) if self._rows_due > _ROWS else self._rows_due
                yield check

    def _affordable_rows(self) -> int:
        now = time.monotonic()
        earned_s = (now - self._last) * _SHARE_OF_TIME
        self._last, self._credit_s = now, min(self._credit_s + earned_s, _MOST_CREDIT_S)
        is_free = self._checks < _FREE_CHECKS and self._cost_s < _LONGEST_FREE_CHECK_S
        is_assigned = not self._is_over and (self._has_new_attributes() or self._is_assigned)
        self._is_assigned = False
        if not (is_free or self._credit_s > 0 or is_assigned):
            return 0
        self._checks += 1
        self._assignments += is_assigned
        if is_assigned and self._assignments <= _FREE_CHECKS:
            return max(_ROWS, min(_MANY_ROWS, int(_LONGEST_FREE_CHECK_S / self._row_s)))
        return _ROWS

    def _has_new_attributes(self) -> bool:
        """Tell, at almost no cost, whether the user has assigned something since the last look."""
        before = self._addresses
        self._addresses = [id(value) for each in self._namespaces for value in [*each.values()]]
        return self._addresses != before

    def _judge(self, pool: Pool, job: Job, readings: list[Any]) -> None:
        if not readings or self._is_over or pool.has_warned:
            return
        if not differ(*readings):
            self._compare(job, readings[0])
        else:
            self._is_over = True
            warnings.warn(
                f"A loader worker read {name_samples(job.ids.tolist())} twice in epoch {job.epoch} "
                "and got other values, so the batches can depend on the number of workers and "
                "ranks. If __getitem__ or collate edits its data in place, as x /= 255 does, edit "
                "a copy. Nor may a sample depend on the clock, on earlier samples or on a "
                "generator of its own.",
                stacklevel=2,
            )

    def _compare(self, job: Job, theirs: Any) -> None:
        start = time.monotonic()
        self._is_assigned |= self._has_new_attributes()
        with leaving_no_handles(*self._code) as trace:
            ours = self._compute(job._replace(readings=1))
        self._namespaces = self._namespaces or trace.namespaces
        self._has_new_attributes()
        is_stale = bool(ours) and differ(ours[0], theirs)
        self._cost_s = time.monotonic() - start
        self._row_s = self._cost_s / len(job.ids)
        if self._checks > _FREE_CHECKS:
            self._credit_s -= 3 * self._cost_s  # A worker has done the same twice.
            self._is_over = trace.may_leak
        if not is_stale:
            self._has_agreed = True
            return
        self._is_over = True
        if self._has_agreed or not Reach(*self._code).words & _DIFFERS_BY_DESIGN:
            warnings.warn(
                f"The loader's workers give other values than this process does for "
                f"{name_samples(job.ids.tolist())} in epoch {job.epoch}, so the batches are not "
                "those of workers=0. Workers keep the data set as it was when they started: after "
                "a change such as dataset.epoch = e, call loader.close() before the next loop. "
                "They never get what functools.cache holds, or a library's settings: pass such "
                "values to the transform. Nor may a sample depend on earlier samples, or on "
                "the order of a set of text unless PYTHONHASHSEED is set.",
                stacklevel=2,
            )


def _check_of(job: Job, rows: int, *, readings: int) -> Job:
    pieces = tuple(Piece(a, min(b, rows), seed) for a, b, seed in job.pieces if a < rows)
    return job._replace(ids=job.ids[:rows], pieces=pieces, readings=readings)
