"""Where each document's tokens lie in rows of equal length, planned from their lengths alone.

Think of the rows, concatenated, as one tape of tokens. A plan is a table of *spans*, runs of one
document's tokens, in tape order. A span may cross rows, so a document has at most two, however
long it is. Documents are planned a window at a time, so memory does not grow with their number.

Plans decide what a step holds, so they are frozen: tests/golden/packing-v1.json pins them.
"""

from __future__ import annotations

import heapq
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samerun._order.seeds import Ids

ALGORITHM = "pack-1"
WINDOW = 1 << 20  # documents; only those of one window share a row under best fit

# A plan's columns: a span's offset on the tape, its document, its start there, and its size.
OFFSET, DOCUMENT, START, SIZE = range(4)


class Pieces(NamedTuple):
    """The parts of spans that lie in some rows, row by row and from left to right."""

    rows: Ids  # indices into the rows that were asked for
    documents: Ids
    starts: Ids
    sizes: Ids


def plan(lengths: Ids, length: int, *, split_documents: bool) -> Iterator[Ids]:
    """Yield the plan for rows of `length` tokens, as one table for each window.

    >>> next(plan(np.array([3, 9, 2]), 8, split_documents=False)).tolist()
    [[0, 0, 0, 3], [3, 2, 0, 2], [5, 1, 8, 1], [8, 1, 0, 8]]
    """
    end = 0
    for first in range(0, len(lengths), WINDOW):
        window = lengths[first : first + WINDOW].astype(np.int64)
        if not window.any():
            continue
        spans = _end_to_end(window) if split_documents else _unsplit(window, length)
        spans[:, OFFSET] += end if split_documents else -(-end // length) * length
        spans[:, DOCUMENT] += first
        end = int(spans[-1, OFFSET] + spans[-1, SIZE])
        yield spans


def row_count(spans: Ids, length: int) -> int:
    return -(-int(spans[-1, OFFSET] + spans[-1, SIZE]) // length) if len(spans) else 0


def pieces_in(spans: Ids, length: int, rows: Ids) -> Pieces:
    """Return what these rows hold. Padding, if a row has any, follows its pieces."""
    offsets, left = spans[:, OFFSET], rows * length
    first = offsets.searchsorted(left, side="right") - 1
    counts = offsets.searchsorted(left + length) - first
    found = spans.take(ranges(first, counts), axis=0)
    indices = np.arange(len(rows)).repeat(counts)
    before = left.take(indices) - found[:, OFFSET]
    skipped = np.maximum(before, 0)
    sizes = np.minimum(found[:, SIZE], before + length) - skipped
    return Pieces(indices, found[:, DOCUMENT], found[:, START] + skipped, sizes)


def ranges(starts: Ids, sizes: Ids) -> Ids:
    """Return ranges joined end to end.

    >>> ranges(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    joined = (starts - _before(sizes)).repeat(sizes)
    joined += np.arange(len(joined))
    return joined


def _before(sizes: Ids) -> Ids:
    ends: Ids = sizes.cumsum()
    return ends - sizes


def _end_to_end(lengths: Ids) -> Ids:
    documents = np.flatnonzero(lengths)
    sizes = lengths[documents]
    return np.stack([_before(sizes), documents, np.zeros_like(sizes), sizes], axis=1)


def _unsplit(lengths: Ids, length: int) -> Ids:
    """Give an overlong document's full pieces rows of their own, and place the rest by best fit.

    Best fit places the longest pieces first. So that an epoch does not run from long documents to
    short ones, the rows are then sorted by their first document.
    """
    full_rows, rests = np.divmod(lengths, length)
    documents = np.flatnonzero(rests)
    rooms_left = (length - rests[documents]).astype(np.min_scalar_type(length))  # sorts faster
    documents = documents[rooms_left.argsort(kind="stable")]
    sizes = rests[documents]
    bins, columns = _best_fit(sizes, length)
    leaders = documents[columns == 0]  # by bin, since bins are numbered as they are opened
    led_rows = full_rows.copy()
    led_rows[leaders] += 1
    first_rows = _before(led_rows)
    offsets = (first_rows + full_rows)[leaders][bins] * length + columns
    long = np.flatnonzero(full_rows)
    parts = (
        (offsets, first_rows[long] * length),
        (documents, long),
        (full_rows[documents] * length, np.zeros_like(long)),
        (sizes, full_rows[long] * length),
    )
    spans = np.stack([np.concatenate(part) for part in parts], axis=1)
    return spans.take(spans[:, OFFSET].argsort(), axis=0)


def _best_fit(sizes: Ids, length: int) -> tuple[Ids, Ids]:
    """Return each item's bin and its offset there. `sizes` descend, and are below `length`.

    Each item goes to the fullest bin with room for it, and among equals to the oldest.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    moves = _moves(distinct[::-1].tolist(), counts[::-1].tolist(), length)
    first_bins, bins, each, rooms = np.frombuffer(moves, np.int64).reshape(-1, 4).T
    items = bins * each
    nth_bin, nth_item = np.divmod(ranges(np.zeros_like(items), items), each.repeat(items))
    columns: Ids = nth_item * sizes
    columns += length - rooms.repeat(items)
    return first_bins.repeat(items) + nth_bin, columns


def _moves(sizes: list[int], counts: list[int], length: int) -> array[int]:
    """Run best fit on the histogram of sizes, so that the cost depends on distinct sizes only.

    Consecutive bins that have been filled alike form a group. A move is four numbers: its first
    bin, how many bins, how many items each takes, and the room that they had.
    """
    moves = array("q")
    roomy = [(length, 0, sum(counts))]  # (room, first bin, bins), the least room on top
    tight: list[tuple[int, int, int]] = []  # too full for this size, the most room on top
    for size, count in zip(sizes, counts, strict=True):
        while tight and -tight[0][0] >= size:
            minus_room, first, bins = heapq.heappop(tight)
            heapq.heappush(roomy, (-minus_room, first, bins))
        while count:
            room, first, bins = heapq.heappop(roomy)
            # A bin that takes an item is the best fit for the next one too, while it has room.
            each = min(room // size, count)
            used = min(bins, count // each)
            moves.extend((first, used, each, room))
            count -= used * each
            if used < bins:
                heapq.heappush(roomy, (room, first + used, bins - used))
            if left := room - each * size:
                heapq.heappush(tight, (-left, first, used))
    return moves
