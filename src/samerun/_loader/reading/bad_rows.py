"""`on_error="skip"`: leaving out rows that cannot be decoded, and moving no other row.

A batch is read as usual, and only if that fails read again without the rows that the error names.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._errors import SampleError, UndecodableError
from samerun._notices import logger
from samerun._order.schedule import Share
from samerun._order.seeds import Ids
from samerun._samples.types import Batch

# So that a few bad rows that happen to come first, or a tiny data set, do not stop a run.
_ROWS_JUDGED_TOGETHER = 10_000
_ALWAYS_ALLOWED = 10


class Damaged(NamedTuple):
    """A batch of which some rows could not be decoded."""

    batch: Any  # if no row is left, another sample's or None, to show what a batch looks like
    ids: Ids  # for each row that was asked for: its own, its padding's, or -1 if it is left out
    reasons: dict[int, str]  # what is wrong with each bad row, by its index in `ids`


def read_skipping(
    read: Callable[[Ids, Ids], Batch], ids: Ids, length: int, pad: bool, spares: list[int] | None
) -> object:
    """Return the batch of `ids`, or else a `Damaged`. With `pad`, padding keeps the batch's shape.

    `read` takes the ids to read, and the rows of `ids` that they stand in. A bad row's stand-in is
    one of `spares`, or without those a neighbour among the data's `length` samples.
    """
    bad: dict[int, str] = {}  # by sample id

    def stand_in(sample_id: int) -> int:
        # A near neighbour is in a block that this rank reads anyway; a far one is past the damage.
        neighbours = ((sample_id + (1 << bit)) % length for bit in range(length.bit_length()))
        return next((other for other in spares or neighbours if other not in bad), -1)

    used, wanted, rows = ids, ids, np.arange(len(ids))
    while True:
        try:
            batch = read(wanted, rows) if len(wanted) else None
            break
        except UndecodableError as error:
            bad |= error.reasons
        padding = {i: stand_in(i) if pad else -1 for i in bad}
        used = np.array([padding.get(i, i) for i in ids.tolist()])
        wanted, rows = used[used >= 0], np.flatnonzero(used >= 0)
        if not len(wanted) and (example := stand_in(int(ids[0]))) >= 0:
            wanted, rows = np.array([example]), np.array([0])
    if not bad:
        return batch
    return Damaged(batch, used, {row: bad[i] for row, i in enumerate(ids.tolist()) if i in bad})


def batch_of(result: Batch | Damaged) -> Batch:
    return result.batch if isinstance(result, Damaged) else result


class SkipCounter:
    """Logs the rows that one rank leaves out, and raises when they are too much of an epoch."""

    def __init__(self, max_share: float, rows_per_epoch: int) -> None:
        self._max_share, self._rows_per_epoch = max_share, rows_per_epoch
        self._always_allowed = min(_ALWAYS_ALLOWED, max(1, rows_per_epoch // 4)) if max_share else 0
        self._epoch = self._step = -1
        self._read = self._skipped = 0

    def add(self, share: Share, reasons: dict[int, str], is_real: NDArray[np.bool_]) -> None:
        if share.epoch != self._epoch or share.number <= self._step:  # A new pass begins.
            self._read = self._skipped = 0
        self._epoch, self._step = share.epoch, share.number
        self._read += len(share.ids)
        rows = [row for row in reasons if is_real[row]]
        for row in rows:
            logger.warning("samerun left out sample %d: %s", share.ids[row], reasons[row])
        self._skipped += len(rows)
        judged = max(self._read, min(self._rows_per_epoch, _ROWS_JUDGED_TOGETHER))
        if rows and self._skipped > max(self._always_allowed, self._max_share * judged):
            raise SampleError(
                f"on_error='skip' has left out {self._skipped:,} of the {self._read:,} rows that "
                f"this rank has read in epoch {share.epoch}, which is past the share of "
                f"{self._max_share:.2%} that it allows. The last: {reasons[rows[-1]]} Repair the "
                "files, or raise max_skipped_share.",
                share.ids[rows].tolist(),
            )
