"""Two special schedules: the steps of a `Stream`, and chosen slots in place of a rank's share."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import numpy as np

from samerun._dataset.recipe.streams import RawItems, StreamRecipe
from samerun._errors import ResumeError
from samerun._order.order import Order
from samerun._order.schedule import ENDLESS, Chunk, MicroSpan, Schedule, ShareLayout
from samerun._order.seeds import Ids


class StreamSchedule(Schedule):
    """The steps of a `Stream`, where the length of an epoch is found by reading to its end.

    A step is reached by reading the raw items of its epoch up to it. The reader is kept between
    loops, so going on from where the last one stopped reads nothing twice.
    """

    def __init__(
        self, stream: StreamRecipe, order: Order, micro_batch_size: int | None, *share: int
    ) -> None:
        super().__init__(order, micro_batch_size, *share)
        self._stream = stream
        self._first_steps = [order.first_step]  # of each epoch that has been reached
        self._idle: _BatchReader | None = None  # where the last loop left off
        self.saved_step = order.first_step
        """The stream must reach this far into its first epoch, as it did when a state was saved."""

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_idle": None}

    def locate(self, number: int) -> tuple[int, int]:
        """Return the epoch and index of a step that has been read, or that follows one."""
        known = bisect.bisect_right(self._first_steps, number) - 1
        return self.order.epoch_order.first_epoch + known, number - self._first_steps[known]

    def epoch_stop(self, number: int) -> int:
        # Even if the end is known. Ranks must agree, and have read ahead by different amounts.
        return ENDLESS

    def known_epoch_stop(self, number: int) -> int:
        after = bisect.bisect_right(self._first_steps, number)
        return self._first_steps[after] if after < len(self._first_steps) else ENDLESS

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        """Yield each step in `range(start, stop)` alone, or with `ENDLESS` the epoch's rest."""
        if start >= stop:
            return
        reader, self._idle = self._idle, None
        epoch, index = self.locate(start)
        if reader is None or not start - index <= reader.number <= start:
            is_shared = self._world_size > 1
            reader = _BatchReader(self._stream, self.order, start - index, epoch, is_shared)
        while reader.number < (self.known_epoch_stop(start) if stop == ENDLESS else stop):
            if (chunk := self._next(reader, start)) is not None:
                try:
                    yield chunk
                except GeneratorExit:
                    self._idle = reader
                    raise
        self._idle = reader

    def _next(self, reader: _BatchReader, start: int) -> Chunk | None:
        """Read one global batch. Return its chunk, or None if it is before `start` or skipped."""
        number, epoch, index = reader.number, reader.epoch, reader.index
        items, order = reader.advance(), self.order
        offset = order.offset(number, index)
        if reader.epoch != epoch:
            # The saved step may have got a larger size since, which drops the rest of the epoch.
            may_drop = order.last_batch == "drop" and order.has_size_dict
            earliest_end = self.saved_step if may_drop else self.saved_step + 1
            if reader.number < earliest_end:
                raise ResumeError(
                    f"The stream ends after {offset + len(items):,} items in epoch {epoch}, but it "
                    "went on when the state was saved. Restore the data, or call set_epoch() with "
                    "the next epoch."
                )
            if reader.number > self._first_steps[-1]:
                self._first_steps.append(reader.number)
        if number < start or self.order.skips.first_kept(number) != number:
            return None
        layout = self.layout(len(items), number)
        return Chunk(number, epoch, index, layout.positions(offset)[None], layout, None, items)


class _BatchReader:
    """Reads global batches in turn, and far enough ahead to know an epoch's last one."""

    def __init__(
        self, stream: StreamRecipe, order: Order, number: int, epoch: int, is_shared: bool
    ) -> None:
        self._stream, self._order = stream, order
        self.number, self.epoch, self.index = number, epoch, 0
        self._raw = RawItems(stream, order.seed, epoch, is_shared=is_shared)
        self._ahead: list[object] = []

    def advance(self) -> list[object]:
        sizes, drops = self._order.sizes, self._order.last_batch == "drop"
        size = sizes.at(self.number)
        least = sizes.at(self.number + 1) if drops else 1  # the items that make the next step
        items = self._ahead + self._raw.take(size + least - len(self._ahead))
        if not items:
            raise ValueError(
                f"The stream is empty in epoch {self.epoch}. Its factory must return a new "
                "iterable with at least one item each time, and not an iterator that has been "
                "used up."
            )
        if drops and len(items) < size:
            raise ValueError(
                f"last_batch='drop' leaves no step: the stream has {len(items):,} items, fewer "
                f"than global_batch_size={size}. Pass 'keep' or 'pad'."
            )
        items, self._ahead = items[:size], items[size:]
        self.number, self.index = self.number + 1, self.index + 1
        if len(self._ahead) < least:
            self.epoch, self.index, self._ahead = self.epoch + 1, 0, []
            self._raw = RawItems(self._stream, self._order.seed, self.epoch)
        return items


class SlotSchedule(Schedule):
    """The steps of `own` with these slots, widened to `whole_micro_batches` if that is asked.

    Where a framework decides which rows a process holds, they need not be any rank's: two processes
    may want the same rows, or one may want every other group of rows.
    """

    def __init__(self, own: Schedule, slots: Ids, whole_micro_batches: bool) -> None:
        self._own, self._slots = own, slots
        micro_batch_size = own.micro_batch_size if whole_micro_batches else None
        super().__init__(own.order, micro_batch_size, per_round=1, rank=0, world_size=1)

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        if self.order.kind != "stream":
            yield from super().chunks(start, stop)
            return
        # The loader's own schedule must be the one to read a stream, and learn where epochs end.
        for chunk in self._own.chunks(start, stop):
            layout = self.layout(chunk.layout.size, chunk.first)
            ids = layout.positions(self.order.offset(chunk.first, chunk.index_in_epoch))
            yield chunk._replace(ids=ids[None], layout=layout)

    def _layout(self, size: int, rows: int) -> ShareLayout:
        slots, width = self._slots[self._slots < rows], self.micro_batch_size
        if not len(slots):
            slots = np.zeros(1, np.int64)  # One row shows what the columns are.
        if width is None:
            return ShareLayout(size, slots, (MicroSpan(0, 0, len(slots)),))
        return self._layout_of_micro_batches(size, rows, np.unique(slots // width).tolist(), width)
