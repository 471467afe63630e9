"""`on_error="skip"`: leaving out rows that cannot be decoded, and moving no others."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._errors import SampleError, UndecodableError
from samerun._order.schedule import Share
from samerun._order.seeds import Ids

_log = logging.getLogger("samerun")

# So that a few rows that happen to come first, or a tiny data set, do not stop a run.
_ROWS_JUDGED_TOGETHER = 10_000
_ALWAYS_ALLOWED = 10


class Damaged(NamedTuple):
    """A batch of which some rows could not be decoded."""

    batch: Any
    """If no row is left, that of another sample or None, to show what a batch looks like."""
    ids: Ids
    """One for each row that was asked for: its own, its filler's, or -1 if it is left out."""
    reasons: dict[int, str]
    """By the row's place."""


def read_skipping(read: Callable[[Ids], Any], ids: Ids, length: int, pad: bool) -> Any:
    """Return `read(ids)`, or else a `Damaged`. With `pad`, filler keeps the batch's shape."""
    known: dict[int, str] = {}

    def stand_in(sample_id: int) -> int:
        # A near neighbour is in a block that this rank reads anyway; a far one is past the damage.
        others = ((sample_id + (1 << bit)) % length for bit in range(length.bit_length()))
        return next((other for other in others if other not in known), -1)

    used = wanted = ids
    while True:
        try:
            batch = read(wanted) if len(wanted) else None
            break
        except UndecodableError as error:
            known |= error.reasons
        used = np.array([i if i not in known else stand_in(i) if pad else -1 for i in ids.tolist()])
        wanted = used[used >= 0]
        if not len(wanted) and (example := stand_in(int(ids[0]))) >= 0:
            wanted = np.array([example])
    if not known:
        return batch
    return Damaged(batch, used, {row: known[i] for row, i in enumerate(ids.tolist()) if i in known})


class Tally:
    """Logs what one rank leaves out, and stops it when that is too much of an epoch."""

    def __init__(self, most_share: float, rows_per_epoch: int) -> None:
        self._most_share, self._rows_per_epoch = most_share, rows_per_epoch
        self._last = (-1, -1)
        self._read = self._skipped = 0

    def add(self, share: Share, reasons: dict[int, str], is_real: NDArray[np.bool_]) -> None:
        if share.epoch != self._last[0] or share.number <= self._last[1]:
            self._read = self._skipped = 0
        self._last = share.epoch, share.number
        self._read += len(share.ids)
        rows = [row for row in reasons if is_real[row]]
        for row in rows:
            _log.warning("samerun left out sample %d: %s", share.ids[row], reasons[row])
        self._skipped += len(rows)
        judged = max(self._read, min(self._rows_per_epoch, _ROWS_JUDGED_TOGETHER))
        few = min(_ALWAYS_ALLOWED, max(1, self._rows_per_epoch // 4)) * (self._most_share > 0)
        if rows and self._skipped > max(few, self._most_share * judged):
            raise SampleError(
                f"on_error='skip' has left out {self._skipped:,} of the {self._read:,} rows that "
                f"this rank has read in epoch {share.epoch}, which is past the share of "
                f"{self._most_share:.2%} that it allows. The last: {reasons[rows[-1]]} Repair the "
                "files, or raise max_skipped_share.",
                share.ids[rows].tolist(),
            )
