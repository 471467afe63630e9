"""The unit of loading: one rank's rows of one step. Any process can do it, with the same result."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from samerun._dataset.recipe.reader import Context, Reader, Ready
from samerun._loader.reading.bad_rows import read_skipping
from samerun._order.seeds import Ids
from samerun._samples.global_rng import Guard, turn
from samerun._samples.values import snapshot
from samerun._storage.threads import start_thread


class Piece(NamedTuple):
    """Rows that are collated together."""

    start: int
    stop: int
    seed: int | None  # the micro-batch's, if the user's code sees the batch


class Parcel(dict[int, Any]):
    """A stream's raw items by id. They travel as batches do, so that classes and strides hold."""

    def __reduce__(self) -> tuple[Any, ...]:
        from samerun._workers import batch_pickling

        try:
            return batch_pickling.loads, (list(map(bytearray, batch_pickling.dumps(dict(self)))),)
        except Exception as error:
            raise TypeError(
                f"The stream's items cannot be sent to worker processes ({type(error).__name__}: "
                f"{error}). Yield values that pickle, or pass workers=0."
            ) from error


class Job(NamedTuple):
    seed: int
    epoch: int
    ids: Ids
    pieces: tuple[Piece, ...]
    on_damage: str  # "raise", "skip" the row, or "pad" in its place
    items: Mapping[int, Any] | None = None
    readings: int = 0  # If any, this is a check: it gives that many results, or none if one fails.


def run_job(
    reader: Reader,
    job: Job,
    on_sample: Callable[[int], None] | None = None,
    ready: Ready | None = None,
) -> list[Any]:
    """Return one batch, or one `Damaged`, for each of the job's pieces."""
    if job.readings:
        try:
            return [snapshot(run_job(reader, _plain(job), on_sample)) for _ in range(job.readings)]
        except Exception:
            return []
    if job.on_damage != "raise":
        return [_run_skipping(reader, job, piece, on_sample, ready) for piece in job.pieces]
    if reader.direct is not None:
        return [reader.direct(job.ids[start:stop]) for start, stop, _ in job.pieces]
    with turn(), Guard() as guard:
        return [
            reader.batch(
                job.ids[start:stop],
                Context(job.seed, job.epoch, seed, guard, on_sample, ready, job.items),
            )
            for start, stop, seed in job.pieces
        ]


def _plain(check: Job) -> Job:
    """Return a job for one reading. It gets its own items of a stream, which it may edit."""
    items = check.items and {i: copy.deepcopy(check.items[i]) for i in check.ids.tolist()}
    return check._replace(readings=0, items=items)


def run_decoding_ahead(reader: Reader, jobs: Iterable[Job]) -> Iterator[list[Any]]:
    """Run jobs on this thread, while another decodes the next one's images."""

    def decode(job: Job, ready: Ready) -> None:
        with contextlib.suppress(Exception):  # The job meets it again, and reports it.
            for start, stop, _ in job.pieces:
                reader.read_ahead(job.ids[start:stop], ready)

    previous: tuple[Job, Ready] | None = None
    for job in jobs:
        ready: Ready = {}
        thread = start_thread(functools.partial(decode, job, ready))
        if previous is not None:
            yield run_job(reader, previous[0], ready=previous[1])
        thread.join()
        previous = job, ready
    if previous is not None:
        yield run_job(reader, previous[0], ready=previous[1])


def _run_skipping(
    reader: Reader,
    job: Job,
    piece: Piece,
    on_sample: Callable[[int], None] | None,
    ready: Ready | None,
) -> Any:
    def read(ids: Ids) -> Any:
        rows = Job(job.seed, job.epoch, ids, (Piece(0, len(ids), piece.seed),), "raise")
        return run_job(reader, rows, on_sample, ready)[0]

    ids = job.ids[piece.start : piece.stop]
    return read_skipping(read, ids, reader.length, pad=job.on_damage == "pad")


def read_without_draws(reader: Reader, ids: Ids, seed: int, epoch: int) -> Any:
    with turn():
        return reader.batch_without_draws(ids, seed, epoch)
