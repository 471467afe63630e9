"""From a range of steps to their batches, in this process or in workers. It has no position."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, compress, starmap, tee
from typing import TYPE_CHECKING, Any

import numpy as np

from samerun._dataset.dataset import Dataset
from samerun._dataset.mix import Blended
from samerun._dataset.recipe.gathering import gather_by_address
from samerun._dataset.recipe.reader import Reader
from samerun._errors import UndecodableError
from samerun._loader.output import aligned, converter
from samerun._loader.reading.bad_rows import Damaged, Tally
from samerun._loader.reading.prefetch import Supply
from samerun._loader.reading.staleness import StalenessCheck
from samerun._loader.reading.task import (
    Job,
    Parcel,
    Piece,
    read_without_draws,
    run_decoding_ahead,
    run_job,
)
from samerun._loader.step import MicroBatch, Step, StepDetails, whole_batch
from samerun._order.schedule import Schedule, Share, ShareLayout
from samerun._order.seeds import Ids, micro_batch_seed, step_seed
from samerun._samples.batches import Maker, NotByRowError, zip_columns
from samerun._samples.types import Batch, Collate
from samerun._sources.base import BatchSource
from samerun._sources.objects import is_in_memory
from samerun._workers import process

if TYPE_CHECKING:
    from samerun._workers.pool import Pool


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The arguments of a `Loader` that say how rows become batches."""

    workers: int
    collate: Collate | None
    convert: Callable[[Batch], Batch] | None
    """What `output=` asks for."""
    max_skipped_share: float | None
    """None unless `on_error="skip"`."""


class StepReader:
    def __init__(self, data: Dataset, schedule: Schedule, options: ReadOptions) -> None:
        self.options = options
        workers, collate = options.workers, options.collate
        max_skipped_share = options.max_skipped_share
        self._workers, self._convert = workers, options.convert
        self._node = data._node
        self._reader = Reader(data._node, data._batch_functions, collate)
        if collate is None and isinstance(data._node, Blended):
            data._node.check_rows_stack()
        maker: Maker = "map_batches" if data._batch_functions else "default"
        self.maker: Maker = maker if collate is None else "collate"
        self._decodes_ahead = not workers and self._reader.gains_from_reading_ahead
        self.sources = sources = data._node.sources()
        self.sees_batches = self._reader.sees_batches
        is_stored = all(isinstance(source, BatchSource) for source in sources)
        self.is_plain = is_stored and data._node.is_untransformed and not self._reader.sees_batches
        self._supply = Supply.of(data._node, schedule)
        self._tally = None
        if max_skipped_share is not None:
            self._tally = Tally(max_skipped_share, schedule.rows_per_epoch())
        self._pool: Pool | None = None
        self._staleness: StalenessCheck | None = None
        if workers and (not self.is_plain or any(map(is_in_memory, sources))):
            here = Reader(data._node, data._batch_functions, collate, is_watched=False)
            self._staleness = StalenessCheck(functools.partial(run_job, here), here.code)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pool": None}

    @property
    def skips_bad_rows(self) -> bool:
        return self._tally is not None

    skips = skips_bad_rows  # TRANSITION
    _maker = property(lambda self: self.maker)  # TRANSITION
    _is_plain = property(lambda self: self.is_plain)  # TRANSITION

    def as_tensors(self, batch: Batch) -> Batch:
        """Turn a batch's arrays into tensors, unless the loader was given an `output=`."""
        to_torch = converter("torch")
        return to_torch(batch) if to_torch and self.options.convert is None else batch

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Any]:
        if self._tally is not None:
            return (step.batch for step in self.steps(schedule, start, stop))
        shares = schedule.shares(start, stop)
        batches: Iterator[Any]
        if self.is_plain and not self._workers:
            batches = self._plain_batches(schedule, start, stop)
        elif not (self._workers or self._reader.sees_batches or self._decodes_ahead):
            batches = (self._read_share(schedule, share) for share in shares)
        else:
            batches = (
                whole_batch(pieces, [c.stop - c.start for c in share.layout.spans], self.maker)
                for share, pieces in self._read(schedule, shares, self._reader.sees_batches)
            )
        if self._supply is not None:
            batches = self._supply.ahead_of(batches, schedule, start, stop)
        return batches if self._convert is None else map(self._convert, batches)

    def steps(self, schedule: Schedule, start: int, stop: int) -> Iterator[Step]:
        results = self._read(schedule, schedule.shares(start, stop), by_micro_batch=True)
        if self._supply is not None:
            results = self._supply.ahead_of(results, schedule, start, stop)
        return (self._step(schedule, share, pieces) for share, pieces in results)

    def peek(self, schedule: Schedule, number: int) -> Step:
        """Return one step, and leave the count of a loop's skipped rows as it was."""
        tally, self._tally = self._tally, copy.copy(self._tally)
        try:
            return next(self.steps(schedule, number, number + 1))
        finally:
            self._tally = tally

    def first_micro_batch(self, schedule: Schedule, number: int) -> Any:
        """Return a step's first micro-batch, whichever rank it belongs to."""
        share = next(schedule.unskipped().shares(number, number + 1))
        [[batch]] = self._run([self._first_rows(schedule, share, schedule.micro_batch_size)])
        return batch.batch if isinstance(batch, Damaged) else batch

    def _plain_batches(self, schedule: Schedule, start: int, stop: int) -> Iterator[Any]:
        """Read data that runs none of the user's code, many steps at a time if that is faster."""
        read, most = self._reader.direct, self._reader.rows_at_once
        if read is not None and most >= 2 * len(schedule.positions(0)):
            return _several_at_once(read, (ids for _, ids, _ in schedule.chunks(start, stop)), most)

        def batches(first: int, chunk: Ids, layout: ShareLayout) -> Iterator[Any]:
            if (found := gather_by_address(self._node, chunk)) is not None:
                return found
            if read is not None:
                return map(read, chunk)
            shares = schedule.shares(first, first + len(chunk))
            return (self._read_share(schedule, share) for share in shares)

        return chain.from_iterable(starmap(batches, schedule.chunks(start, stop)))

    def _step(self, schedule: Schedule, share: Share, pieces: list[Any]) -> Step:
        size, slots, cuts = share.layout
        ids, slots, mask = share.ids.copy(), slots.copy(), slots < size
        if self._tally is not None:
            reasons: dict[int, str] = {}
            for (_, first, last), piece in zip(cuts, pieces, strict=False):
                if isinstance(piece, Damaged):
                    ids[first:last] = piece.ids
                    reasons |= {first + row: reason for row, reason in piece.reasons.items()}
            self._tally.add(share._replace(ids=self._node.own_ids(share.ids)), reasons, mask)
            mask[list(reasons)] = False
            pieces = [piece.batch if isinstance(piece, Damaged) else piece for piece in pieces]
        if self._convert is not None:
            pieces = [self._convert(piece) for piece in pieces]
        key = schedule.order.seed, share.epoch, share.index_in_epoch
        if (sources := self._node.source_names(ids)) is not None:
            ids = np.where(ids < 0, ids, self._node.own_ids(ids))
        micro_batches = [
            MicroBatch(
                index=index,
                seed=micro_batch_seed(*key, index),
                batch=aligned(piece) if schedule.micro_batch_size else piece,
                ids=ids[first:last],
                mask=mask[first:last],
                sources=sources and sources[first:last],
            )
            for (index, first, last), piece in zip(cuts, pieces, strict=False)
        ]
        step = Step(
            number=share.number,
            epoch=share.epoch,
            seed=step_seed(*key),
            size=size,
            ids=ids,
            slots=slots,
            mask=mask,
            sources=sources,
            micro_batches=micro_batches,
            _details=StepDetails(self.maker, share.items),
        )
        if self._tally is not None and (ids < 0).any():
            _leave_out_void_rows(step)
        if pieces and not step.micro_batches:
            step._details = step._details._replace(empty_batch=_without_rows(pieces[0]))
        return step

    def _read_share(self, schedule: Schedule, share: Share) -> Any:
        batch = read_without_draws(self._reader, share.ids, schedule.order.seed, share.epoch)
        if batch is None:
            [batch] = run_job(self._reader, self._job(schedule, share, False))
        return batch

    def _read(
        self, schedule: Schedule, shares: Iterator[Share], by_micro_batch: bool
    ) -> Iterator[tuple[Share, list[Any]]]:
        shares, ahead = tee(shares)
        results = self._run(self._job(schedule, share, by_micro_batch) for share in ahead)
        return zip(shares, results, strict=True)

    def _run(self, jobs: Iterable[Job]) -> Iterator[list[Any]]:
        if self._decodes_ahead:
            return run_decoding_ahead(self._reader, jobs)
        if not self._workers or process.is_worker:
            return (run_job(self._reader, job) for job in jobs)
        if self._pool is None or not self._pool.is_open:
            from samerun._workers.pool import Pool  # A sixth of `import samerun`, if done there.

            start = functools.partial(Pool, functools.partial(run_job, self._reader), self._workers)
            jobs, again = tee(jobs)
            self._pool = start() if self._staleness is None else self._staleness.start(start, again)
        if self._staleness is None:
            return self._pool.run(jobs)
        return self._staleness.run(self._pool, jobs)

    def _job(self, schedule: Schedule, share: Share, by_micro_batch: bool) -> Job:
        cuts = share.layout.spans
        if not cuts and self.maker != "collate":
            return self._first_rows(schedule, share, 1)  # shows what an empty batch looks like
        if by_micro_batch:
            pieces = tuple(Piece(a, b, self._batch_seed(schedule, share, m)) for m, a, b in cuts)
        else:
            pieces = (Piece(0, len(share.ids), None),)
        return self._job_of(schedule, share, share.ids, pieces)

    def _first_rows(self, schedule: Schedule, share: Share, count: int | None) -> Job:
        ids = schedule.first_ids(share.number, min(count or 1, share.layout.size))
        piece = Piece(0, len(ids), self._batch_seed(schedule, share, 0))
        return self._job_of(schedule, share, ids, (piece,))

    def _job_of(self, schedule: Schedule, share: Share, ids: Ids, pieces: tuple[Piece, ...]) -> Job:
        order, items = schedule.order, None
        if share.items is not None:
            items = Parcel((i, share.items[i % order.global_batch_size]) for i in ids.tolist())
        return Job(order.seed, share.epoch, ids, pieces, self._on_damage(schedule), items)

    def _on_damage(self, schedule: Schedule) -> str:
        if self._tally is None:
            return "raise"
        return "pad" if schedule.order.last_batch == "pad" else "skip"

    def _batch_seed(self, schedule: Schedule, share: Share, micro_index: int) -> int | None:
        if schedule.micro_batch_size is None or not self._reader.sees_batches:
            return None
        return micro_batch_seed(schedule.order.seed, share.epoch, share.index_in_epoch, micro_index)


def _several_at_once(read: Callable[[Ids], Any], chunks: Iterator[Ids], most: int) -> Iterator[Any]:
    """Yield a batch for each row of each chunk, reading up to `most` samples at a time."""
    count = 1  # It doubles, so that the first batch waits for no other.
    for chunk in chunks:
        width = chunk.shape[1]
        while len(chunk):
            steps, chunk = chunk[:count], chunk[count:]
            count = max(1, min(2 * count, most // width))
            try:
                whole = read(steps.ravel())
            except UndecodableError:
                whole = None
            if whole is None:
                yield from map(read, steps)  # The error belongs to one step.
            else:
                yield from (_rows(whole, at, at + width) for at in range(0, steps.size, width))


def _rows(batch: Any, start: int, stop: int) -> Any:
    if type(batch) is dict:
        return {name: _rows(column, start, stop) for name, column in batch.items()}
    return batch[start:stop]


def _leave_out_void_rows(step: Step) -> None:
    holders: list[Step | MicroBatch] = [step, *step.micro_batches]
    for each in holders:
        each.sources = each.sources and list(compress(each.sources, each.ids >= 0))
    for micro in step.micro_batches:
        micro.ids, micro.mask = micro.ids[micro.ids >= 0], micro.mask[micro.ids >= 0]
    void = frozenset(micro.index for micro in step.micro_batches if not len(micro.ids))
    step._details = step._details._replace(skipped_micro_batches=void)
    step.micro_batches = [micro for micro in step.micro_batches if len(micro.ids)]
    kept = np.flatnonzero(step.ids >= 0)
    step.ids, step.slots, step.mask = step.ids[kept], step.slots[kept], step.mask[kept]


def _without_rows(batch: Any) -> Any:
    try:
        return zip_columns(lambda columns: columns[0][:0], [batch], [1])
    except NotByRowError:
        return None
