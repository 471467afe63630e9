"""One pass like `for batch in loader`, in which reading a step and handing it over are apart."""

from __future__ import annotations

from collections.abc import Iterator

from samerun._loader.ahead import read_ahead
from samerun._loader.loader import Loader, _moved_error
from samerun._loader.step import Step


def read_pass(loader: Loader, *, allow_empty: bool = False) -> Iterator[Step]:
    """Yield the steps from the committed position to the end of its epoch."""
    start, jumps = loader._committed, loader._jumps
    loader._delivered, is_empty = start, True
    for step in read_ahead(loader, allow_empty=allow_empty):
        is_empty = False
        yield step
    # Where the rest of an epoch is skipped, no step could commit it. Nothing is waiting to be
    # handed over, because a stream is never read ahead.
    if (is_empty or loader._order.kind == "stream") and loader._jumps == jumps:
        loader._committed = loader._delivered = loader._schedule.known_epoch_stop(start)


def hand_over(loader: Loader, number: int, jumps: int) -> None:
    """Note that training has taken a step. `jumps` is the loader's, from when the pass began."""
    if loader._jumps != jumps:
        raise _moved_error()
    loader._delivered = number + 1
    stop = loader._schedule.known_epoch_stop(number)
    if loader._order.skips.first_kept(number + 1) >= stop:
        loader._committed = loader._delivered = stop
