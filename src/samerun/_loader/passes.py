"""For trainers that count batches themselves: passes to train on and passes to evaluate on.

None of them moves the loader. Evaluation needs each sample once and every rank in every step, and
may cut the epoch into other batches for that: a sample's draws do not depend on its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from samerun._loader import ahead
from samerun._loader.loader import Loader
from samerun._loader.output import converter
from samerun._loader.step import Step
from samerun._loader.streaming import StreamSchedule
from samerun._order.schedule import ENDLESS, LastBatch, Schedule
from samerun._order.skips import Skips


def onwards(loader: Loader, stop_epoch: int = ENDLESS) -> Iterator[Step]:
    """Yield steps from the committed position, one epoch after another, before `stop_epoch`."""
    schedule, start = loader._schedule, loader._committed
    while schedule.place(start)[0] < stop_epoch:
        yield from ahead.read_ahead(loader, start=start)
        start = schedule.known_epoch_stop(start)


def as_tensors(loader: Loader, batch: Any) -> Any:
    """Turn arrays into tensors, unless the loader's `output=` has had its say."""
    convert = converter("torch")
    return convert(batch) if convert and loader._feed._convert is None else batch


def lend_collate(loader: Loader, collate: Callable[[list[Any]], Any]) -> None:
    """Give `collate` to a loader that has neither its own nor a `map_batches`."""
    rows = loader._data.rows
    if loader._make_feed.keywords["collate"] is None and not rows._batch_functions:
        loader.close()
        loader._feed = loader._make_feed(rows, loader._schedule, collate=collate)


class Evaluation:
    """The whole of the loader's current epoch, in global batches of `size` rows."""

    def __init__(
        self, loader: Loader, size: int, micro_batch_size: int | None, last_batch: LastBatch
    ) -> None:
        order, world = loader._order, loader.world
        if order.kind == "mix":
            raise ValueError("A Mix is endless, so it cannot be evaluated. Evaluate its sources.")
        course = order.course
        if order.kind == "stream":
            course = replace(course, first_epoch=loader.epoch)
        order = replace(
            order,
            course=course,
            global_batch_size=size,
            last_batch=last_batch,
            first_step=0,
            skips=Skips(),
        )
        share = micro_batch_size, 1, world.rank, world.world_size
        stream = loader._data.stream
        self.loader = loader
        self.schedule = StreamSchedule(stream, order, *share) if stream else Schedule(order, *share)
        self._start = (loader.epoch - course.first_epoch) * order.steps_per_epoch

    @classmethod
    def of_equal_shares(cls, loader: Loader, last_batch: LastBatch) -> Evaluation:
        """Cut so that the ranks' rows, joined in rank order, are in order with any filler last."""
        if loader._feed.skips:
            raise ValueError(
                "on_error='skip' leaves gaps that gathering across ranks would fill with repeats. "
                "Evaluate with on_error='raise', on data.select(...) of the sound rows."
            )
        ranks, micro = loader.world.world_size, loader._micro_batch_size
        rows = micro or -(-loader._order.global_batch_size // ranks)
        return cls(
            loader, rows * ranks, micro or (rows if last_batch == "keep" else None), last_batch
        )

    @classmethod
    def of_busy_ranks(cls, loader: Loader) -> Evaluation:
        """Cut so that every rank has rows in every step, and none is filler."""
        order, ranks = loader._order, loader.world.world_size
        size, micro, length = order.global_batch_size, loader._micro_batch_size, order.course.length
        least = (ranks - 1) * (micro or 1) + 1
        if order.kind == "dataset":
            if length < least:
                raise ValueError(
                    f"{length} samples leave some of the {ranks} ranks with nothing to evaluate. "
                    "Use fewer ranks" + (" or lower micro_batch_size." if micro else ".")
                )
            sizes = chain(range(size, least - 1, -1), range(max(size, least), length + 1))
            size = next(each for each in sizes if not 0 < length % each < least)
        return cls(loader, size, micro, "keep")

    def __len__(self) -> int:
        if self.schedule.order.kind == "stream":
            raise TypeError("A Stream's length is unknown, so its loader has no len().")
        return self.schedule.order.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        stop = self.schedule.epoch_stop(self._start)
        return self.loader._feed.steps(self.schedule, self._start, stop)

    def is_last(self, step: Step) -> bool:
        return step.number + 1 == self.schedule.known_epoch_stop(self._start)

    def stand_in(self, step: Step) -> Any:
        """Return another rank's batch, for one that has no rows but must run the model."""
        batch = self.loader._feed.first_micro_batch(self.schedule, step.number)
        return (self.loader._feed._convert or (lambda same: same))(batch)
