"""Warning when workers compute other samples than the training process would.

Workers have a copy of the data set from when they started, and some state never reaches them.
Rather than track all that could change, a few rows are computed in a worker and here, and compared:
when a pass or an epoch starts, and now and then in between. After the first few times, the checks
are spaced so that they take half a percent of the time, unless an attribute has been assigned.
"""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from samerun._dataset.trial import hiding_lazy_handles, leaving_no_handles
from samerun._errors import name_samples
from samerun._loader.job import Job, Piece
from samerun._samples.values import differ
from samerun._workers.reach import Reach

if TYPE_CHECKING:
    from samerun._workers.pool import Pool

_ROWS = 4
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
        self._namespaces: list[dict[Any, Any]] = []
        self._addresses: list[int] = []

    def run(self, pool: Pool, jobs: Iterable[Job]) -> Iterator[Any]:
        """Yield what `pool.run(jobs)` would."""
        sent: deque[Job] = deque()
        for result in pool.run(self._with_checks(jobs, sent)):
            job = sent.popleft()
            if not job.is_check:
                yield result
            elif result and not self._is_over and not pool.has_warned:
                self._compare(job, result)

    def start(self, start_pool: Callable[[], Pool], jobs: Iterator[Job]) -> Pool:
        """Start the workers, if need be without the handles that a look at a sample has opened."""
        with contextlib.suppress(TypeError):
            return start_pool()
        checks = [_check_of(job) for job in islice(jobs, 1) if job.pieces]
        with hiding_lazy_handles(self._code, lambda: any(map(self._compute, checks))):
            return start_pool()

    def _with_checks(self, jobs: Iterable[Job], sent: deque[Job]) -> Iterator[Job]:
        epoch = None
        for job in jobs:
            if job.epoch == epoch and time.monotonic() - self._last <= _PAUSE_WITHIN_EPOCH_S:
                sent.append(job)
                yield job
                continue
            some: tuple[Job, ...] = (job,)
            if job.pieces and self._can_afford():
                # A loop over several epochs learns of a new one, and acts on it, in its first
                # step. So there the check comes after that step.
                some = (_check_of(job), job) if epoch is None else (job, _check_of(job))
            epoch = job.epoch
            sent.extend(some)
            yield from some

    def _can_afford(self) -> bool:
        now = time.monotonic()
        earned_s = (now - self._last) * _SHARE_OF_TIME
        self._last, self._credit_s = now, min(self._credit_s + earned_s, _MOST_CREDIT_S)
        is_free = self._checks < _FREE_CHECKS and self._cost_s < _LONGEST_FREE_CHECK_S
        if self._is_over or not (is_free or self._credit_s > 0 or self._has_new_attributes()):
            return False
        self._checks += 1
        return True

    def _has_new_attributes(self) -> bool:
        """Tell, at almost no cost, whether the user has assigned something since the last look."""
        before = self._addresses
        self._addresses = [id(value) for each in self._namespaces for value in [*each.values()]]
        return self._addresses != before

    def _compare(self, job: Job, theirs: Any) -> None:
        start = time.monotonic()
        with leaving_no_handles(*self._code) as trace:
            ours = self._compute(job)
        if not self._namespaces:
            self._namespaces = trace.namespaces
            self._has_new_attributes()
        is_stale = bool(ours) and differ(ours, theirs)
        self._cost_s = time.monotonic() - start
        if self._checks > _FREE_CHECKS:
            self._credit_s -= 2 * self._cost_s  # A worker has done the same.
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
                "values to the transform. Nor may a sample depend on the clock, on earlier "
                "samples, or on the order of a set of text unless PYTHONHASHSEED is set.",
                stacklevel=2,
            )


def _check_of(job: Job) -> Job:
    start, stop, seed = job.pieces[0]
    ids = job.ids[start : min(stop, start + _ROWS)]
    return job._replace(ids=ids, pieces=(Piece(0, len(ids), seed),), is_check=True)
