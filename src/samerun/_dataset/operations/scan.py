"""One pass over a data set, a chunk at a time, here or in worker processes.

A chunk's result is a pure function of its ids, so who computes it and when changes only the speed.
A chunk is also the batch that a `map_batches` function sees, so callers cut chunks by the data
alone. To do a pass once for a host, and keep what it found:

    def build(write):
        for kept in scan(data, work, chunks, workers=workers, what="filter()", draws="freeze"):
            write(kept)

    stored = remembered(identity("filter", data, predicate), build, "filter()")  # a memoryview

Hand `identity`'s result to `remembered` as it is: it carries the paths that the values name.
"""

from __future__ import annotations

import functools
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeVar

from samerun._dataset.cache_key.key import Identity
from samerun._dataset.checks.trial import leaving_no_handles
from samerun._dataset.dataset import Dataset
from samerun._dataset.operations.scan_checks import Checked
from samerun._dataset.recipe.sampling import read_samples
from samerun._errors import check_int
from samerun._order.seeds import Ids
from samerun._samples.values import differ, snapshot
from samerun._storage.cache import inputs
from samerun._storage.cache.store import Build, Cache, Write, key_of
from samerun._storage.threads import Progress, core_count
from samerun._workers import process
from samerun._workers.pool import Pool

T = TypeVar("T")

_MOST_WORKERS = 32
# About how long workers take to start, without and with a framework to import.
_START_S, _FRAMEWORK_START_S = 0.5, 4.0
_FRAMEWORKS = ("torch", "tensorflow", "jax", "transformers")
_STALE_WORKERS = (
    "Workers gave other samples than this process does, so the work stays here. They do not get "
    "what functools.cache holds, such as an edited config. Pass such values to the transform."
)


class Chunk(NamedTuple):
    ids: Ids
    given: tuple[Any, ...] = ()
    """What the work is called with after the ids."""
    is_check: bool = False
    """If so, only some of its samples are wanted, and the work is not done."""


def check_workers(workers: int | None) -> int | None:
    return None if workers is None else check_int("workers", workers, minimum=0)


def scan(
    data: Dataset,
    work: Callable[[list[Any], Ids], T],
    chunks: Iterable[Ids],
    *,
    workers: int | None,
    what: str,
    draws: Literal["freeze", "refuse"],
    total: int | None = None,
) -> Iterator[T]:
    """Yield `work(samples, ids)` for each chunk, in order. The samples are those of `data[i]`.

    Args:
        workers: 0 is this process. None starts here, and moves to the cores if the work is long.
        what: The call, such as "cache()", for the progress line and for errors.
        draws: What becomes of a transform that draws random numbers.
        total: How many samples the chunks hold, by default all of the data's.
    """
    read = functools.partial(_read_and_work, data, work, what if draws == "refuse" else None)
    total = len(data) if total is None else total
    return scan_ids(read, chunks, workers=workers, what=what, total=total)


def scan_ids(
    work: Callable[[Ids], T],
    chunks: Iterable[Ids],
    *,
    workers: int | None,
    what: str,
    total: int | None = None,
) -> Iterator[T]:
    """Yield `work(ids)` for each chunk, in order. `total` counts samples, if that is known."""
    return scan_chunks(work, map(Chunk, chunks), workers=workers, what=what, total=total)


def scan_chunks(
    work: Callable[..., T],
    chunks: Iterable[Chunk],
    *,
    workers: int | None,
    what: str,
    total: int | None = None,
) -> Generator[T]:
    """Yield `work(chunk.ids, *chunk.given)` for each chunk, in order."""
    run, workers = _Scan(work, iter(chunks), total), check_workers(workers)
    with Progress(lambda: f"{what}: {run.describe()}"):
        if workers is None and not process.is_worker:
            yield from run.here(until_long=True)
            yield from run.in_workers(min(core_count(), _MOST_WORKERS), may_give_up=True)
        elif workers and not process.is_worker:
            yield from run.in_workers(workers, may_give_up=False)
        yield from run.here(until_long=False)


def remembered(key: Identity, build: Build, what: str) -> memoryview:
    """Return what `build` writes. It runs once for a host, and again if a file it read changes."""

    def build_and_note(write: Write) -> None:
        with inputs.watching(key.paths) as seen:
            build(write)
        write(note := seen.dumps())
        write(len(note).to_bytes(8, "little"))
        key.allow_for_effects()

    def split(data: memoryview) -> tuple[memoryview, memoryview]:
        end = len(data) - 8 - int.from_bytes(data[-8:], "little")
        return data[:end], data[end:-8]

    def is_valid(data: memoryview) -> bool:
        return inputs.Inputs.loads(split(data)[1]).are_unchanged()

    name = key_of("index", "remembered", str(key))
    entry = Cache.from_environment().get(name, build_and_note, f"the result of {what}", is_valid)
    return split(entry.data)[0]


def _read_and_work(
    data: Dataset, work: Callable[[list[Any], Ids], T], refuser: str | None, ids: Ids
) -> T:
    return work(read_samples(data, ids, refuser), ids)


class _Scan:
    def __init__(self, work: Callable[..., Any], chunks: Iterator[Chunk], total: int | None):
        self._work, self._chunks, self._total = Checked(work), chunks, total
        self._done = 0

    def describe(self) -> str:
        return f"{self._done:,}{f' of {self._total:,}' if self._total else ''} samples"

    def here(self, *, until_long: bool) -> Iterator[Any]:
        spent_s = 0.0
        for chunk in self._chunks:
            start = time.monotonic()
            result = self._work(chunk.ids, *chunk.given)
            spent_s += time.monotonic() - start
            self._done += len(chunk.ids)
            yield result
            if until_long and self._repays_workers(spent_s):
                return

    def _repays_workers(self, spent_s: float) -> bool:
        torch = sys.modules.get("torch")
        if core_count() < 2 or (torch is not None and torch.cuda.is_initialized()):
            return False  # each worker might put a copy of a model on the GPU
        start_s = _FRAMEWORK_START_S if any(map(sys.modules.get, _FRAMEWORKS)) else _START_S
        left_s = spent_s * (self._total / max(self._done, 1) - 1) if self._total else spent_s
        return spent_s > _START_S and left_s > 3 * start_s

    def in_workers(self, count: int, *, may_give_up: bool) -> Iterator[Any]:
        """Do the rest. On giving up, what is not done is left for `here`, to do or to fail at."""
        if (first := next(self._chunks, None)) is None:
            return
        sent, rest, has_failed = deque([first]), self._chunks, False

        def jobs() -> Iterator[Chunk]:
            nonlocal has_failed
            yield first
            try:
                for chunk in rest:
                    sent.append(chunk)
                    yield chunk
            except Exception:
                has_failed = True  # so the rest of the chunks cannot be had here either
                raise

        self._chunks = chain(sent, rest)
        try:
            pool = Pool(functools.partial(_in_worker, self._work), count)
        except (TypeError, ValueError, OSError):
            if may_give_up:
                return
            raise
        try:
            # The real work comes first: code that edits its data in place is right only once.
            results, has_memory = pool.run(jobs()), self._work.has_memory()
            outcome = next(results)
            if has_memory and not self._agrees_with(pool, first):
                if not may_give_up:
                    warnings.warn(_STALE_WORKERS, stacklevel=1)
                return
            for result, error, seen in chain([outcome], results):
                if error is not None:
                    raise error
                inputs.report(seen)
                self._done += len(sent.popleft().ids)
                yield result
        except Exception:
            if not may_give_up or has_failed:
                raise
        finally:
            pool.close()

    def _agrees_with(self, pool: Pool, chunk: Chunk) -> bool:
        [(theirs, _, seen)] = pool.run([chunk._replace(is_check=True)])
        inputs.report(seen)  # The worker may not open them again.
        if not theirs:
            return True
        with leaving_no_handles(self._work):
            ours = self._work.first_samples(chunk.ids, *chunk.given)
        return not (ours and differ(ours, theirs))


def _repeatable_samples(work: Checked, *arguments: Any) -> list[Any]:
    """Return the first samples, or none if reading changes them."""
    try:
        first, again = (snapshot(work.first_samples(*arguments)) for _ in range(2))
    except Exception:  # The real work reports its own errors.
        return []
    return [] if differ(first, again) else first


def _in_worker(work: Checked, chunk: Chunk, _: object) -> tuple[Any, Any, inputs.Inputs]:
    with inputs.watching() as seen:
        try:
            call = functools.partial(_repeatable_samples, work) if chunk.is_check else work
            return call(chunk.ids, *chunk.given), None, seen
        except (ValueError, TypeError, KeyError, OSError) as error:
            # The pool would make a SampleError of it, and its type would depend on `workers`.
            error.add_note(f"Raised in the worker process with pid {os.getpid()}.")
            return None, error, seen
