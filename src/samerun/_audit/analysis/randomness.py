"""Whether two workers, ranks or epochs make the same random draws.

Nothing is looked for unless the samples' content varies, which clears deterministic transforms.
There are then three signs: a generator goes through the same states twice, a drawn column has the
same values in the same places twice, or each sample has the same draw in both epochs. A match of
values counts only if chance would give it less than once in 2^24 times, which clears constants and
short runs of coin flips.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samerun._audit.analysis.evidence import Epoch, Evidence, combined
from samerun._audit.report import Observation, listed
from samerun._audit.trace import Array, who

_BITS = 24
_COMPARED_ROWS = 4096


class Lane(NamedTuple):
    """What one worker of one rank makes in one epoch."""

    epoch: int
    rank: int
    worker: int

    def __str__(self) -> str:
        return f"{who(self.rank, self.worker)} in epoch {self.epoch}"


class Match(NamedTuple):
    one: Lane
    two: Lane
    example: str

    @property
    def kind(self) -> str:
        if self.one.epoch != self.two.epoch:
            return "epochs"
        return "ranks" if self.one.rank != self.two.rank else "workers"


def repeated_randomness(evidence: Evidence) -> Iterator[Observation]:
    if not evidence.varies:
        return
    matches: list[Match] = []
    for column in _drawn_columns(evidence):
        matches += [*_same_sequences(evidence, column), *_same_for_each_sample(evidence, column)]
    matches += _same_states(evidence)
    if _is_keyed_by_sample(evidence):  # Then a repeated draw is only a repeated sample.
        matches = [match for match in matches if match.kind == "epochs"]
    if not matches:
        return
    pairs = {match[:2]: match for match in reversed(matches)}
    kinds = Counter(match.kind for match in pairs.values())
    named = [kind for kind in ("workers", "ranks", "epochs") if kind in kinds]
    places = [f"{one} and {two}" for one, two in sorted(pairs)]
    yield Observation(
        "repeated-randomness",
        f"The same random draws are made in different {listed(named)}: {'; '.join(places[:2])}"
        f"{f'; and {len(places) - 2:,} more pairs' if len(places) > 2 else ''}.",
        {f"pairs_of_{kind}": kinds[kind] for kind in named},
        next(match.example for match in matches if match.kind == named[0]),
        named[0],
    )


def _drawn_columns(evidence: Evidence) -> list[str]:
    if evidence.anchor is not None:
        names = evidence.changing_with(evidence.anchor)
    elif evidence.reference[0].table.is_complete:
        names = [name for name in evidence.names if not evidence.is_steady(name)]
    else:
        names = []  # Equal ids beside other draws look just like equal draws beside other ids.
    return [name for name in names if not _is_counter(evidence.reference[0], name)]


def _is_counter(epoch: Epoch, column: str) -> bool:
    """A position in the batch or the stream is the same in all workers, and is no draw."""
    cells = epoch.table.cells.get(column)
    if cells is None or len(cells) < 4 or not np.isfinite(cells["number"]).all():
        return False
    gaps = np.diff(cells["number"])
    return bool((gaps == 1).mean() >= 0.7 or ((gaps >= 0).all() and len(gaps) >= 12 and gaps.any()))


def _is_keyed_by_sample(evidence: Evidence) -> bool:
    return all(
        np.isin(ours.content, alone.content).all()
        for ours, alone in zip(evidence.first, evidence.reference, strict=False)
    )


def _lanes(evidence: Evidence) -> dict[Lane, Array]:
    lanes = {}
    for number, epoch in enumerate(evidence.first):
        table = epoch.table
        for rank, worker in sorted({*zip(table.rank.tolist(), table.worker.tolist(), strict=True)}):
            rows = np.flatnonzero((table.rank == rank) & (table.worker == worker))
            lanes[Lane(number, rank, worker)] = rows[:_COMPARED_ROWS]
    return lanes


def _same_sequences(evidence: Evidence, column: str) -> Iterator[Match]:
    anchor, lanes = evidence.anchor, _lanes(evidence)
    by_sample = _chance_by_sample(evidence, column)
    by_value = _collisions(np.concatenate([e.columns[column] for e in evidence.reference[:1]]))
    is_random = _is_random(evidence, column)
    for (one, rows), (two, others) in itertools.combinations(lanes.items(), 2):
        rows, others = rows[: len(others)], others[: len(rows)]
        ours, theirs = evidence.first[one.epoch], evidence.first[two.epoch]
        values = ours.columns[column][rows]
        if not np.array_equal(values, theirs.columns[column][others]):
            continue
        same = len(rows)  # rows that may be the same sample in both
        if anchor is not None:
            same = int((ours.columns[anchor][rows] == theirs.columns[anchor][others]).sum())
        chance = max(by_value, _collisions(values, unseen=0))
        bits = -(len(rows) - same) * math.log2(chance)
        if is_random:
            bits -= same * math.log2(max(by_sample, chance))
        if bits >= _BITS:
            yield Match(
                one,
                two,
                f"Column {column!r} has the same {len(rows):,} values, in the same order, on {one} "
                f"(from {ours.table.labels[rows[0]]}) and on {two} "
                f"(from {theirs.table.labels[others[0]]}).",
            )


def _same_for_each_sample(evidence: Evidence, column: str) -> Iterator[Match]:
    if evidence.anchor is None or len(evidence.first) < 2 or not _is_random(evidence, column):
        return
    one, two = evidence.first
    same, compared = _agreement(one, two, evidence.anchor, column)
    if same == compared and -same * math.log2(_chance_by_sample(evidence, column)) >= _BITS:
        rank, worker = int(one.table.rank[0]), int(one.table.worker[0])
        yield Match(
            Lane(0, rank, worker),
            Lane(1, rank, worker),
            f"Column {column!r} is drawn at random, yet each of {same:,} samples, such as "
            f"{one.table.labels[0]}, has the same value in both epochs.",
        )


def _is_random(evidence: Evidence, column: str) -> bool:
    """Tell a draw from a value that only depends on the other rows of its batch."""
    first, reference = evidence.first[0], evidence.reference
    for one, two in ((reference[0], reference[-1]), (first, evidence.again[0])):
        same, compared = _agreement(one, two, evidence.anchor, column)
        if same < compared:
            return True
    if any(share.draws for share in first.table.shares):
        return True
    # A seeded sequence starts alike on one rank, whichever samples it then falls on.
    rows = next(iter(_lanes(evidence).values()), np.zeros(0, int))[: len(reference[0])]
    return np.array_equal(first.columns[column][rows], reference[0].columns[column][: len(rows)])


def _agreement(one: Epoch, two: Epoch, anchor: str | None, column: str) -> tuple[int, int]:
    """Return how many rows have a value that their sample has in the other epoch, of how many."""
    if anchor is None:
        return int(np.isin(one.columns[column], two.columns[column]).sum()), len(one)
    ours, theirs = (combined([e.columns[anchor], e.columns[column]]) for e in (one, two))
    shared = np.isin(one.columns[anchor], two.columns[anchor])
    return int(np.isin(ours[shared], theirs).sum()), int(shared.sum())


def _chance_by_sample(evidence: Evidence, column: str) -> float:
    """Return the chance that a sample gets one value twice, as it often does under a rare flip."""
    first, reference = evidence.first[0], evidence.reference
    pairs = ((reference[0], reference[-1]), (first, evidence.again[0]), (first, reference[0]))
    agreements = (_agreement(one, two, evidence.anchor, column) for one, two in pairs)
    return min((same + 1) / (compared + 1) for same, compared in agreements)


def _collisions(values: Array, unseen: int = 1) -> float:
    """Return the chance that two of the values are equal, had `unseen` more pairs been."""
    counts = np.unique(values, return_counts=True)[1]
    return float(((counts * (counts - 1)).sum() + unseen) / (len(values) * (len(values) - 1) + 1))


def _same_states(evidence: Evidence) -> Iterator[Match]:
    states: dict[str, dict[Lane, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, epoch in enumerate(evidence.first):
        for rank, share in enumerate(epoch.table.shares):
            for draw in share.draws:
                states[draw.generator][Lane(number, rank, draw.worker)].add(draw.state)
    for name, lanes in states.items():
        for one, two in itertools.combinations(sorted(lanes), 2):
            shared = len(lanes[one] & lanes[two])
            # A sample that pads an epoch, and is seeded by its index, shares one state.
            if shared > max(len(lanes[one]), len(lanes[two])) / 2:
                yield Match(
                    one,
                    two,
                    f"Loading draws from `{name}`, which is in the same state after {shared:,} of "
                    f"the first batches on {one} and on {two}.",
                )
