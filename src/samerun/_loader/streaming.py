"""The steps of a `Stream`, whose epochs' lengths are found by reading to their ends.

A step is reached by reading the raw items of its epoch up to it. The reader is kept between loops,
so going on from where the last one stopped reads nothing twice.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

from samerun._dataset.stream import RawItems, Stream
from samerun._errors import ResumeError
from samerun._order.schedule import ENDLESS, Dealing, Order, Schedule, Share


class StreamSchedule(Schedule):
    def __init__(self, stream: Stream, order: Order, dealing: Dealing) -> None:
        super().__init__(order, dealing)
        self._stream = stream
        self._first_steps = [order.first_step]  # of each epoch that has been reached
        self._idle: _Cursor | None = None
        self.saved_step = order.first_step
        """The stream must reach this far into its first epoch, as it did when a state was saved."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_idle": None}

    def locate(self, number: int) -> tuple[int, int]:
        """Return the epoch and index of a step that has been read, or that follows one."""
        known = bisect.bisect_right(self._first_steps, number) - 1
        return self.order.epoch_order.first_epoch + known, number - self._first_steps[known]

    def epoch_stop(self, number: int) -> int:
        return ENDLESS  # Even if it is known: that depends on how far this rank has read ahead.

    def known_epoch_stop(self, number: int) -> int:
        after = bisect.bisect_right(self._first_steps, number)
        return self._first_steps[after] if after < len(self._first_steps) else ENDLESS

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        """Yield the steps in `range(start, stop)`, or with `ENDLESS` the rest of the epoch."""
        if start >= stop:
            return
        cursor, self._idle = self._idle, None
        epoch, index = self.locate(start)
        if cursor is None or not start - index <= cursor.number <= start:
            is_shared = self._world_size > 1
            cursor = _Cursor(self._stream, self.order, start - index, epoch, is_shared)
        while cursor.number < (self.known_epoch_stop(start) if stop == ENDLESS else stop):
            if (share := self._next(cursor, start)) is not None:
                try:
                    yield share
                except GeneratorExit:
                    self._idle = cursor
                    raise
        self._idle = cursor

    def _next(self, cursor: _Cursor, start: int) -> Share | None:
        number, epoch, index = cursor.number, cursor.epoch, cursor.index
        items = cursor.advance()
        if cursor.epoch != epoch:
            if cursor.number <= self.saved_step:
                raise ResumeError(
                    f"The stream ends after {index * self.order.global_batch_size + len(items):,} "
                    f"items in epoch {epoch}, but it went on when the state was saved. Restore the "
                    "data, or call set_epoch() with the next epoch."
                )
            if cursor.number > self._first_steps[-1]:
                self._first_steps.append(cursor.number)
        if number < start or self.order.skips.first_kept(number) != number:
            return None
        layout = self.layout(len(items))
        ids = index * self.order.global_batch_size + layout.slots % layout.size
        return Share(number, epoch, index, ids, layout, items)


class _Cursor:
    """Reads global batches in turn, and far enough ahead to know an epoch's last one."""

    def __init__(
        self, stream: Stream, order: Order, number: int, epoch: int, is_shared: bool
    ) -> None:
        self._stream, self._order = stream, order
        self.number, self.epoch, self.index = number, epoch, 0
        self._raw = RawItems(stream, order.seed, epoch, is_shared=is_shared)
        self._ahead: list[Any] = []

    def advance(self) -> list[Any]:
        size = self._order.global_batch_size
        least = size if self._order.last_batch == "drop" else 1
        items = self._ahead + self._raw.take(size + least - len(self._ahead))
        if len(items) < least:
            raise ValueError(self._too_short(len(items)))
        items, self._ahead = items[:size], items[size:]
        self.number, self.index = self.number + 1, self.index + 1
        if len(self._ahead) < least:
            self.epoch, self.index, self._ahead = self.epoch + 1, 0, []
            self._raw = RawItems(self._stream, self._order.seed, self.epoch)
        return items

    def _too_short(self, count: int) -> str:
        if count:
            return (
                f"last_batch='drop' leaves no step: the stream has {count:,} items, fewer than "
                f"global_batch_size={self._order.global_batch_size}. Pass 'keep' or 'pad'."
            )
        return (
            f"The stream is empty in epoch {self.epoch}. Its factory must return a new iterable "
            "with at least one item each time, and not an iterator that has been used up."
        )
