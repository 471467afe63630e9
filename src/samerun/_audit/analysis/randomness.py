"""Checks whether two workers, ranks or epochs get the same random numbers.

Runs only if the samples' content varies, so deterministic transforms are never reported. There are
three signs: a generator goes through the same states twice, a random column has the same values in
the same positions twice, or each sample has the same random value in both epochs. A match of values
counts only if its probability by chance is below 2^-24, so constants and short runs of coin flips
are not reported.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samerun._audit.analysis.evidence import Epoch, Evidence, Observation, combined, listed, who
from samerun._audit.trace import Array

_BITS = 24
_COMPARED_ROWS = 4096


class WorkerEpoch(NamedTuple):
    """Identifies one worker of one rank in one epoch."""

    epoch: int
    rank: int
    worker: int

    def __str__(self) -> str:
        return f"{who(self.rank, self.worker)} in epoch {self.epoch}"


class Match(NamedTuple):
    one: WorkerEpoch
    two: WorkerEpoch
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
    for column in _random_columns(evidence):
        matches += [*_same_sequences(evidence, column), *_same_for_each_sample(evidence, column)]
    matches += _same_states(evidence)
    # If one rank gives each sample the same values, a repeated value is only a repeated sample.
    epochs = zip(evidence.first, evidence.reference, strict=False)
    if all(np.isin(ours.content, alone.content).all() for ours, alone in epochs):
        matches = [match for match in matches if match.kind == "epochs"]
    if not matches:
        return
    pairs = {match[:2]: match for match in reversed(matches)}
    kinds = Counter(match.kind for match in pairs.values())
    named = [kind for kind in ("workers", "ranks", "epochs") if kind in kinds]
    descriptions = [f"{one} and {two}" for one, two in sorted(pairs)]
    shown = descriptions[:2]
    if len(descriptions) > 2:
        shown.append(f"and {len(descriptions) - 2:,} more pairs")
    yield Observation(
        "repeated-randomness",
        f"The same random numbers are used in different {listed(named)}: {'; '.join(shown)}.",
        {f"pairs_of_{kind}": kinds[kind] for kind in named},
        next(match.example for match in matches if match.kind == named[0]),
        f"{named[0]} alike",
    )


def _random_columns(evidence: Evidence) -> list[str]:
    if evidence.anchor is not None:
        names = evidence.changing_with(evidence.anchor)
    elif evidence.reference[0].is_complete:
        names = [name for name in evidence.names if not evidence.is_stable(name)]
    else:
        names = []  # In part of an epoch, a column of ids cannot be told from a random one.
    return [name for name in names if not _is_counter(evidence.reference[0], name)]


def _is_counter(epoch: Epoch, column: str) -> bool:
    """Return whether a column is a row counter, which is equal in all workers but not random."""
    cells = epoch.cells.get(column)
    if cells is None or len(cells) < 4 or not np.isfinite(cells["number"]).all():
        return False
    strides = np.diff(cells["number"])
    ascends = len(strides) >= 12 and (strides >= 0).all() and strides.any()
    return bool(ascends or (strides == 1).mean() >= 0.7)


def _rows_by_worker(evidence: Evidence) -> dict[WorkerEpoch, Array]:
    by_worker = {}
    for number, epoch in enumerate(evidence.first):
        for rank, worker in sorted(set(epoch.producers(slice(None)))):
            rows = np.flatnonzero((epoch.rank == rank) & (epoch.worker == worker))
            by_worker[WorkerEpoch(number, rank, worker)] = rows[:_COMPARED_ROWS]
    return by_worker


def _same_sequences(evidence: Evidence, column: str) -> Iterator[Match]:
    anchor, by_worker = evidence.anchor, _rows_by_worker(evidence)
    by_sample = _chance_by_sample(evidence, column)
    by_value = _collisions(evidence.reference[0].columns[column])
    is_random = _is_random(evidence, column)
    for (one, rows), (two, others) in itertools.combinations(by_worker.items(), 2):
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
            example = (
                f"Column {column!r} has the same {len(rows):,} values, in the same order, on {one} "
                f"(from {ours.labels[rows[0]]}) and on {two} (from {theirs.labels[others[0]]})."
            )
            yield Match(one, two, example)


def _same_for_each_sample(evidence: Evidence, column: str) -> Iterator[Match]:
    if evidence.anchor is None or len(evidence.first) < 2 or not _is_random(evidence, column):
        return
    one, two = evidence.first
    same, compared = _agreement(one, two, evidence.anchor, column)
    if same == compared and -same * math.log2(_chance_by_sample(evidence, column)) >= _BITS:
        rank, worker = int(one.rank[0]), int(one.worker[0])
        yield Match(
            WorkerEpoch(0, rank, worker),
            WorkerEpoch(1, rank, worker),
            f"Column {column!r} is drawn at random, yet each of {same:,} samples, such as "
            f"{one.labels[0]}, has the same value in both epochs.",
        )


def _is_random(evidence: Evidence, column: str) -> bool:
    """Return whether a column is random, and does not just depend on its batch's other rows."""
    first, reference = evidence.first[0], evidence.reference
    for one, two in ((reference[0], reference[-1]), (first, evidence.again[0])):
        same, compared = _agreement(one, two, evidence.anchor, column)
        if same < compared:
            return True
    if any(share.generator_uses for share in first.ranks):
        return True
    # A seeded generator gives the first worker and the reference the same values, on other samples.
    rows = next(iter(_rows_by_worker(evidence).values()), np.zeros(0, int))[: len(reference[0])]
    return np.array_equal(first.columns[column][rows], reference[0].columns[column][: len(rows)])


def _agreement(one: Epoch, two: Epoch, anchor: str | None, column: str) -> tuple[int, int]:
    """Return how many rows' values recur for the same sample in `two`, and the rows compared."""
    if anchor is None:
        return int(np.isin(one.columns[column], two.columns[column]).sum()), len(one)
    ours, theirs = (combined([e.columns[anchor], e.columns[column]]) for e in (one, two))
    shared = np.isin(one.columns[anchor], two.columns[anchor])
    return int(np.isin(ours[shared], theirs).sum()), int(shared.sum())


def _chance_by_sample(evidence: Evidence, column: str) -> float:
    """Return the probability that a sample gets the same value twice: high for a rare flip."""
    first, reference = evidence.first[0], evidence.reference
    pairs = ((reference[0], reference[-1]), (first, evidence.again[0]), (first, reference[0]))
    agreements = (_agreement(one, two, evidence.anchor, column) for one, two in pairs)
    return min((same + 1) / (compared + 1) for same, compared in agreements)


def _collisions(values: Array, unseen: int = 1) -> float:
    """Return the chance that two of the values are equal, counting `unseen` more equal pairs."""
    counts = np.unique(values, return_counts=True)[1]
    return float(((counts * (counts - 1)).sum() + unseen) / (len(values) * (len(values) - 1) + 1))


def _same_states(evidence: Evidence) -> Iterator[Match]:
    states: dict[str, dict[WorkerEpoch, set[int]]] = defaultdict(lambda: defaultdict(set))
    for number, epoch in enumerate(evidence.first):
        for rank, share in enumerate(epoch.ranks):
            for use in share.generator_uses:
                states[use.generator][WorkerEpoch(number, rank, use.worker)].add(use.state)
    for name, by_worker in states.items():
        for one, two in itertools.combinations(sorted(by_worker), 2):
            shared = len(by_worker[one] & by_worker[two])
            # A sample that pads an epoch, and is seeded by its index, shares one state.
            if shared > max(len(by_worker[one]), len(by_worker[two])) / 2:
                state = f"which is in the same state after {shared:,} of the first batches"
                yield Match(one, two, f"Loading uses `{name}`, {state} on {one} and on {two}.")
