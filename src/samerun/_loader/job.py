"""The unit of loading: one rank's rows of one step. Any process can do it, with the same result."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from samerun._dataset.generators import Guard
from samerun._dataset.reader import Context, Reader
from samerun._loader.skipping import read_skipping
from samerun._order.seeds import Ids


class Piece(NamedTuple):
    """Rows that are collated together."""

    start: int
    stop: int
    seed: int | None  # the micro-batch's, if the user's code sees the batch


class Job(NamedTuple):
    seed: int
    epoch: int
    ids: Ids
    pieces: tuple[Piece, ...]
    on_damage: str  # "raise", "skip" the row, or "pad" in its place


# The global generators are shared by all threads, so loaders in several threads take turns.
_turn = threading.RLock()


def _reset_turn() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_reset_turn)


def run_job(reader: Reader, job: Job, on_sample: Callable[[int], None] | None = None) -> list[Any]:
    """Return one batch, or one `Damaged`, for each of the job's pieces."""
    if job.on_damage != "raise":
        return [_run_skipping(reader, job, piece, on_sample) for piece in job.pieces]
    if reader.direct is not None:
        return [reader.direct(job.ids[start:stop]) for start, stop, _ in job.pieces]
    with _turn, Guard() as guard:
        return [
            reader.batch(job.ids[start:stop], Context(job.seed, job.epoch, seed, guard, on_sample))
            for start, stop, seed in job.pieces
        ]


def _run_skipping(
    reader: Reader, job: Job, piece: Piece, on_sample: Callable[[int], None] | None
) -> Any:
    def read(ids: Ids) -> Any:
        rows = Job(job.seed, job.epoch, ids, (Piece(0, len(ids), piece.seed),), "raise")
        return run_job(reader, rows, on_sample)[0]

    ids = job.ids[piece.start : piece.stop]
    return read_skipping(read, ids, reader.length, pad=job.on_damage == "pad")


def read_without_draws(reader: Reader, ids: Ids, seed: int, epoch: int) -> Any:
    with _turn:
        return reader.batch_without_draws(ids, seed, epoch)
