"""One pass over a data set, a chunk at a time, in this process or in workers.

A chunk's result is a pure function of its ids, so which process computes it changes only the speed.
A chunk is also the batch that a `map_batches` function sees, so its size must depend on the data
alone. `cached_bytes` runs a pass once for a host, and keeps the result.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from samerun._dataset.cache_key.key import CacheKey
from samerun._dataset.checks.own_generators import GeneratorWatch
from samerun._dataset.checks.trial import leaving_no_handles
from samerun._dataset.recipe.reader import Observer, observer
from samerun._errors import check_int
from samerun._order.seeds import Ids
from samerun._samples.snapshots import differ, snapshot
from samerun._samples.types import Sample
from samerun._storage.cache import inputs
from samerun._storage.cache.store import Cache, Write, key_of
from samerun._storage.file import BytesLike
from samerun._storage.progress import progress_line
from samerun._storage.threads import core_count
from samerun._storage.trailer import split_trailer, trailer
from samerun._workers import process
from samerun._workers.object_graph import MEMOISED, ObjectGraph
from samerun._workers.pool import Pool

T = TypeVar("T")
_Outcome = tuple[Any, Exception | None, inputs.Inputs]  # the result or error, and the files used

_MOST_WORKERS = 32
# About how long workers take to start, without and with a framework to import.
START_S, FRAMEWORK_START_S = 0.5, 4.0
_FRAMEWORKS = ("torch", "tensorflow", "jax", "transformers")
_COMPARED_SAMPLES = 8
_STALE_WORKERS = (
    "Workers gave other samples than this process does, so the work stays here. They do not get "
    "what functools.cache holds, such as an edited config. Pass such values to the transform."
)


class Chunk(NamedTuple):
    ids: Ids
    arguments: tuple[Any, ...] = ()  # passed to the work function after the ids
    is_check: bool = False  # If so, a worker returns its first samples instead of doing the work.


def chunks_of(length: int, size: int) -> Iterator[Chunk]:
    for start in range(0, length, size):
        yield Chunk(np.arange(start, min(start + size, length), dtype=np.int64))


def scan_all(
    work: Callable[[Ids], T], length: int, chunk_size: int, workers: int | None, what: str
) -> Iterator[T]:
    return scan(work, chunks_of(length, chunk_size), workers=workers, what=what, total=length)


def check_workers(workers: int | None) -> int | None:
    return None if workers is None else check_int("workers", workers, minimum=0)


def scan(
    work: Callable[..., T],
    chunks: Iterable[Chunk],
    *,
    workers: int | None,
    what: str,
    total: int | None = None,
) -> Generator[T]:
    """Yield `work(chunk.ids, *chunk.arguments)` for each chunk, in order.

    Args:
        workers: 0 is this process. None starts here, and moves to workers if the work is long.
        what: The call, such as "cache()", for the progress line.
        total: How many samples the chunks hold, if that is known.
    """
    run = _Scan(_WatchedWork(work), iter(chunks), total)
    of_total = f" of {total:,}" if total else ""
    with progress_line(lambda: f"{what}: {run.done:,}{of_total} samples"):
        if workers is None and not process.is_worker:
            yield from run.in_this_process(until_long=True)
            yield from run.in_workers(min(core_count(), _MOST_WORKERS), may_give_up=True)
        elif workers and not process.is_worker:
            yield from run.in_workers(workers, may_give_up=False)
        yield from run.in_this_process(until_long=False)


def cached_bytes(key: CacheKey, run: Callable[[], Iterable[BytesLike]], what: str) -> memoryview:
    """Return the bytes or arrays that `run` yields, joined and mapped from the host's cache.

    `run` is called once per host, and again if a file that it read or that the key names changes.
    """

    def build(write: Write) -> None:
        with inputs.watching(key.paths) as seen:
            for data in run():
                write(data)
        write(trailer(seen.dumps()))
        key.note_side_effects()

    def is_valid(data: memoryview) -> bool:
        return inputs.Inputs.loads(split_trailer(data)[1]).are_unchanged()

    name = key_of("index", "remembered", str(key))
    entry = Cache.from_environment().get(name, build, f"the result of {what}", is_valid)
    return split_trailer(entry.data)[0]


class _StopAfterFirstReadError(Exception):
    """Stops a scan's work after its first read, before anything is stored. `args` are samples."""


class _WatchedWork(Generic[T]):
    """A scan's work, which warns if the user's code uses a random generator of its own."""

    def __init__(self, work: Callable[..., T]) -> None:
        self._work, self._watch = work, GeneratorWatch()

    def first_samples(self, chunk: Chunk) -> list[Sample]:
        """Return the first samples that the work would read, or none if it reads none."""

        def stop(compute: Callable[[], list[Sample]], *_: object) -> list[Sample]:
            raise _StopAfterFirstReadError(*compute()[:_COMPARED_SAMPLES])

        try:
            self.run(chunk, stop)
        except _StopAfterFirstReadError as enough:
            return list(enough.args)
        return []

    def repeatable_samples(self, chunk: Chunk) -> list[Sample]:
        """Return the first samples, or [] if two reads disagree."""
        with contextlib.suppress(Exception):  # The real work reports its own errors.
            first, again = (snapshot(self.first_samples(chunk)) for _ in range(2))
            return [] if differ(first, again) else first
        return []

    def run_in_worker(self, chunk: Chunk, _: object) -> _Outcome:
        with inputs.watching() as seen:
            try:
                result = self.repeatable_samples(chunk) if chunk.is_check else self.run(chunk)
            except (ValueError, TypeError, KeyError, OSError) as error:
                # The pool would make a SampleError of it, and its type would depend on `workers`.
                error.add_note(f"Raised in the worker process with pid {os.getpid()}.")
                return None, error, seen
            return result, None, seen

    def run(self, chunk: Chunk, observe: Observer | None = None) -> T:
        token = observer.set(observe or self._watch.run)
        try:
            return self._work(chunk.ids, *chunk.arguments)
        finally:
            observer.reset(token)


class _Scan(Generic[T]):
    def __init__(self, work: _WatchedWork[T], chunks: Iterator[Chunk], total: int | None) -> None:
        self._work, self._chunks, self._total = work, chunks, total
        self.done = 0

    def in_this_process(self, *, until_long: bool) -> Iterator[T]:
        spent_s = 0.0
        for chunk in self._chunks:
            start = time.monotonic()
            result = self._work.run(chunk)
            spent_s += time.monotonic() - start
            self.done += len(chunk.ids)
            yield result
            if until_long and self._is_worth_starting_workers(spent_s):
                return

    def _is_worth_starting_workers(self, spent_s: float) -> bool:
        torch = sys.modules.get("torch")
        if core_count() < 2 or (torch is not None and torch.cuda.is_initialized()):
            return False  # Each worker might put a copy of a model on the GPU.
        start_s = FRAMEWORK_START_S if any(map(sys.modules.get, _FRAMEWORKS)) else START_S
        left_s = spent_s * (self._total / max(self.done, 1) - 1) if self._total else spent_s
        return spent_s > START_S and left_s > 3 * start_s

    def in_workers(self, count: int, *, may_give_up: bool) -> Iterator[T]:
        """Run the remaining chunks in workers. `may_give_up` leaves failed ones to the caller."""
        if (first := next(self._chunks, None)) is None:
            return
        unfinished, rest, chunks_failed = deque([first]), self._chunks, False

        def jobs() -> Iterator[Chunk]:
            nonlocal chunks_failed
            yield first
            try:
                for chunk in rest:
                    unfinished.append(chunk)
                    yield chunk
            except Exception:
                chunks_failed = True  # The iterator is broken, so no fallback can work.
                raise

        self._chunks = chain(unfinished, rest)
        try:
            pool = Pool(self._work.run_in_worker, count)
        except (TypeError, ValueError, OSError):
            if may_give_up:
                return
            raise
        try:
            # The real work comes first: code that edits its data in place is right only once.
            outcomes, memoised = pool.run(jobs()), ObjectGraph(self._work).of_type(MEMOISED)
            may_be_stale = any(function.cache_info().currsize for _, function in memoised)
            first_outcome = next(outcomes)
            if may_be_stale and not self._agrees_with(pool, first):
                if not may_give_up:
                    warnings.warn(_STALE_WORKERS, stacklevel=1)
                return
            for result, error, seen in chain([first_outcome], outcomes):
                if error is not None:
                    raise error
                inputs.report(seen)
                self.done += len(unfinished.popleft().ids)
                yield result
        except Exception:
            if not may_give_up or chunks_failed:
                raise
        finally:
            pool.close()

    def _agrees_with(self, pool: Pool[Chunk, _Outcome], chunk: Chunk) -> bool:
        """Return whether a worker reads the same first samples as this process."""
        [(worker_samples, _, seen)] = pool.run([chunk._replace(is_check=True)])
        inputs.report(seen)  # The worker may not open these files again.
        if not worker_samples:
            return True
        with leaving_no_handles(self._work):
            local_samples = self._work.first_samples(chunk)
        return not (local_samples and differ(local_samples, worker_samples))
