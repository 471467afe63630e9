"""For adapters: reading chosen slots of every global batch, in place of one rank's share.

Where a framework decides which rows a process holds, they need not be any rank's: two processes may
want the same rows, or one may want every other block. The position stays the loader's own.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._order.schedule import Cut, Layout, Schedule, Share
from samerun._order.seeds import Ids


def read_slots(loader: Loader, slots: Ids, until: int | None) -> Iterator[Step]:
    """Return the steps of `loader.steps(until)` with these ascending slots, without moving.

    A step lacks the slots that a short batch does not have, and `step.slots` can hold others: the
    rest of a micro-batch that the user's code must see whole, or a row that shows the columns.
    """
    schedule = _SlotSchedule(loader._schedule, slots, loader._feed._reader.sees_batches)
    return loader._feed.steps(schedule, loader._committed, loader._stop_for(until))


class _SlotSchedule(Schedule):
    def __init__(self, own: Schedule, slots: Ids, sees_batches: bool) -> None:
        self._own, self._slots = own, slots
        super().__init__(own.order, own.micro_batch_size if sees_batches else None, 1, 0, 1)

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        if self.order.kind != "stream":
            yield from super().shares(start, stop)
            return
        # The loader's own schedule must be the one to read a stream, and learn where epochs end.
        for share in self._own.shares(start, stop):
            layout = self.layout(share.layout.size)
            ids = share.place * self.order.global_batch_size + layout.slots % layout.size
            yield share._replace(ids=ids, layout=layout)

    def _layout(self, size: int) -> Layout:
        rows, width = self.order.slot_count(size), self.micro_batch_size
        slots = self._slots[self._slots < rows]
        if not len(slots):
            slots = np.zeros(1, np.int64)
        if width is None:
            return Layout(size, slots, (Cut(0, 0, len(slots)),))
        indexes = np.unique(slots // width)
        slots = (indexes[:, None] * width + np.arange(width)).ravel()
        slots = slots[slots < rows]
        cuts = (
            Cut(index, i * width, min((i + 1) * width, len(slots)))
            for i, index in enumerate(indexes.tolist())
        )
        return Layout(size, slots, tuple(cuts))
