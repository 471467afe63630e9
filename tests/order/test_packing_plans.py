"""Plans of packed rows: against plain loops, and against the released ones."""

import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest

from samerun._order import packing

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/packing-v1.json").read_text())


def spans_of(lengths, length, split):
    tables = packing.plan(np.array(lengths, np.int64), length, split_documents=split)
    return np.concatenate([np.empty((0, 4), np.int64), *tables])


def rows_of(lengths, length, split):
    """Return each row as a list of (document, start, size)."""
    spans = spans_of(lengths, length, split)
    rows = [[] for _ in range(packing.row_count(spans, length))]
    for row, *piece in zip(*packing.pieces_in(spans, length, np.arange(len(rows))), strict=True):
        rows[row].append(tuple(map(int, piece)))
    return rows


def plain_running(lengths, length):
    rows, room = [], 0
    for document, size in enumerate(lengths):
        start = 0
        while start < size:
            if not room:
                rows, room = [*rows, []], length
            taken = min(room, size - start)
            rows[-1].append((document, start, taken))
            start, room = start + taken, room - taken
    return rows


def plain_best_fit(lengths, length, first=0):
    pieces = [
        (document, start, min(length, size - start))
        for document, size in enumerate(lengths, first)
        for start in range(0, size, length)
    ]
    rows, rooms = [], []
    for piece in sorted(pieces, key=lambda piece: -piece[2]):
        fits = [row for row, room in enumerate(rooms) if room >= piece[2]]
        row = min(fits, key=rooms.__getitem__, default=len(rows))
        if not fits:
            rows, rooms = [*rows, []], [*rooms, length]
        rows[row].append(piece)
        rooms[row] -= piece[2]
    return sorted(rows)


def random_cases():
    rng = random.Random(0)
    for _ in range(200):
        length = rng.choice([1, 2, 7, 16, 100])
        longest = rng.choice([1, length // 3 + 1, length, 4 * length])
        yield [rng.randint(0, longest) for _ in range(rng.randint(0, 60))], length


def test_running_documents_fill_rows_in_order():
    for lengths, length in random_cases():
        assert rows_of(lengths, length, True) == plain_running(lengths, length)


def test_whole_documents_go_where_plain_best_fit_puts_them():
    for lengths, length in random_cases():
        assert rows_of(lengths, length, False) == plain_best_fit(lengths, length)


def test_documents_run_on_from_one_window_to_the_next_but_are_fitted_inside_one(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW", 5)
    for lengths, length in random_cases():
        assert rows_of(lengths, length, True) == plain_running(lengths, length)
        firsts = range(0, len(lengths), 5)
        fitted = [row for at in firsts for row in plain_best_fit(lengths[at : at + 5], length, at)]
        assert rows_of(lengths, length, False) == fitted


@pytest.mark.parametrize("split", [True, False])
def test_a_plan_does_not_grow_with_a_documents_length(split):
    spans = spans_of([3, 2**50 + 1], 8, split)
    assert len(spans) <= 3
    assert packing.row_count(spans, 8) == 2**47 + 1


def scattered(count, longest):
    return np.arange(count) ** 2 % 1_000_003 * 7919 % 1_000_003 % longest


def digest(count, longest, length, split):
    spans = spans_of(scattered(count, longest), length, split)
    return hashlib.sha256(spans.astype("<i8").data).hexdigest()


def test_released_plans_never_change():
    assert GOLDEN["algorithm"] == packing.ALGORITHM
    for case in GOLDEN["plans"]:
        assert spans_of(*case["arguments"]).tolist() == case["spans"]
    for case in GOLDEN["digests"]:
        assert digest(*case["arguments"]) == case["sha256"]
