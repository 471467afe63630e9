"""A schedule of chosen slots of every global batch, in place of one rank's share.

Where a framework decides which rows a process holds, they need not be any rank's: two processes may
want the same rows, or one may want every other group of rows.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samerun._order.schedule import MicroSpan, Schedule, Share, ShareLayout
from samerun._order.seeds import Ids


class SlotSchedule(Schedule):
    """The steps of `own` with these slots, widened to `whole_micro_batches` if that is asked."""

    def __init__(self, own: Schedule, slots: Ids, whole_micro_batches: bool) -> None:
        self._own, self._slots = own, slots
        micro_batch_size = own.micro_batch_size if whole_micro_batches else None
        super().__init__(own.order, micro_batch_size, per_round=1, rank=0, world_size=1)

    def shares(self, start: int, stop: int) -> Iterator[Share]:
        if self.order.kind != "stream":
            yield from super().shares(start, stop)
            return
        # The loader's own schedule must be the one to read a stream, and learn where epochs end.
        for share in self._own.shares(start, stop):
            layout = self.layout(share.layout.size)
            ids = layout.positions(share.index_in_epoch * self.order.global_batch_size)
            yield share._replace(ids=ids, layout=layout)

    def _layout(self, size: int) -> ShareLayout:
        rows, width = self.order.slot_count(size), self.micro_batch_size
        slots = self._slots[self._slots < rows]
        if not len(slots):
            slots = np.zeros(1, np.int64)  # One row shows what the columns are.
        if width is None:
            return ShareLayout(size, slots, (MicroSpan(0, 0, len(slots)),))
        return self._layout_of_micro_batches(size, np.unique(slots // width).tolist(), width)
