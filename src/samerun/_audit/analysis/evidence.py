"""What the traces say about samples: which rows are the same one, and which columns are random.

The reference is the launch on one rank with no workers, and shows what the data holds. A column is
*stable* if no other epoch of any launch has values that the reference lacks. If whole rows are
stable, they identify samples; if not, only a key column does. A *structure* is one way to split a
batch into rows and columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from samerun._audit.trace import (
    CELL,
    ENDS,
    UNKNOWN_WORKER,
    Array,
    LaunchTrace,
    LoaderFacts,
    RankEpoch,
    RowDigests,
)

_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAD_CANDIDATES, _MAX_LISTED = 3, 6


class Observation(NamedTuple):
    """A finding without its advice. `cause` is the key of its likely cause in `findings.py`."""

    code: str
    summary: str
    counts: dict[str, Any]
    example: str
    cause: str


class Epoch:
    """An epoch's rows from all ranks, split by one structure, ordered by step and then by rank."""

    def __init__(self, ranks: Sequence[RankEpoch], structure: str) -> None:
        self.ranks, self.is_complete = ranks, all(each.ending == "complete" for each in ranks)
        origins, parts = [], []
        for number, steps in enumerate(zip_longest(*(each.steps for each in ranks))):
            for rank, step in enumerate(steps):
                if step is not None:
                    origins += [(number, rank, step.worker)] * len(step.batches)
                    parts += [batch[structure] for batch in step.batches]
        sizes = [len(part.labels) for part in parts]
        by_row = np.array(origins, np.int64).reshape(-1, 3).repeat(sizes, axis=0)
        self.step, self.rank, self.worker = by_row.T
        self.labels = [label for part in parts for label in part.labels]
        self.cells = _joined([part.cells for part in parts], sizes, CELL)
        self.ends = _joined([part.ends for part in parts], sizes, ENDS)
        self.columns: dict[str, Array] = {}
        """Each row's digest, without padding. `Evidence` sets them, from all epochs together."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def content(self) -> Array:
        return combined(list(self.columns.values()))

    def values(self, column: str | None) -> Array:
        """Return one column, or for None whole rows."""
        return self.content if column is None else self.columns[column]

    def origin(self, row: int) -> str:
        return f"{who(self.rank[row], self.worker[row])} at step {self.step[row]:,}"

    def producers(self, rows: Array | slice) -> list[tuple[int, int]]:
        return list(zip(self.rank[rows].tolist(), self.worker[rows].tolist(), strict=True))


def _joined(batches: list[dict[str, bytes]], sizes: list[int], kind: DTypeLike) -> dict[str, Array]:
    """Concatenate the batches' columns, with zeros where a batch lacks a column."""
    columns, width = {}, np.dtype(kind).itemsize
    for name in dict.fromkeys(name for batch in batches for name in batch):
        parts = (b.get(name) or bytes(n * width) for b, n in zip(batches, sizes, strict=True))
        columns[name] = np.frombuffer(b"".join(parts), kind)
    return columns


class Evidence:
    """The epochs of three launches: the `first`, the same one `again`, and the `reference`."""

    def __init__(self, launches: list[list[Epoch]], facts: LoaderFacts, key: str | None) -> None:
        self.first, self.again, self.reference = launches
        self.facts, self.key = facts, key
        self.epochs = [self.reference[0], *self.first, *self.again, *self.reference[1:]]
        self.is_complete = all(epoch.is_complete for epoch in self.epochs)
        _set_columns(self.epochs)
        self.names = list(self.reference[0].columns)

    @cached_property
    def droppable(self) -> int:
        """How many samples the reference may itself have left out, with a short last batch."""
        reference = self.reference[0]
        sizes = np.bincount(reference.step)
        if self.facts.drops_last:
            return int(sizes.max()) - 1
        return min(int(sizes[0]) - 1, len(reference) // 4) if sizes[-1] == sizes[0] else 0

    def is_stable(self, column: str | None) -> bool:
        """Return whether the reference's first epoch has shown all the values that there are."""
        if not self.reference[0].is_complete:
            return False
        known, *others = (epoch.values(column) for epoch in self.epochs)
        return len(np.setdiff1d(np.concatenate(others), known)) <= self.droppable

    def identifies(self, column: str | None) -> bool:
        """Return whether most of a column's values are distinct, unlike those of a class label."""
        values = self.reference[0].values(column)
        return len(np.unique(values)) > len(values) / 2

    @cached_property
    def varies(self) -> bool:
        """Whether a sample's content is known to differ from one time to the next."""
        if self.key is not None:
            return bool(self.changing_with(self.key))
        if self.reference[0].is_complete:
            return not self.is_stable(None)
        return any(self.changing_with(name) for name in self.names if self.identifies(name))

    @cached_property
    def anchor(self) -> str | None:
        """The column that identifies a sample: the key, or else a stable column that could be one.

        Such a guess serves to compare orders, but never to count duplicate or missing samples.
        """
        if self.key is not None:
            return self.key
        names = [name for name in self.names if self.identifies(name) and self.is_stable(name)]
        return max(names, key=lambda n: len(np.unique(self.first[0].columns[n])), default=None)

    def changing_with(self, anchor: str) -> list[str]:
        """Return the columns whose value differs among rows that are equal in column `anchor`."""
        reference = self.reference[0].columns
        values, counts = np.unique(reference[anchor], return_counts=True)
        anchors = np.concatenate([epoch.columns[anchor] for epoch in self.epochs])
        # A value that the data repeats may have rows that a shortened reference did not show.
        is_exact = self.is_complete and not self.facts.drops_last
        is_known = np.isin(anchors, values if is_exact else values[counts == 1])
        changing = []
        for name in self.names:
            pairs = combined([anchors, np.concatenate([e.columns[name] for e in self.epochs])])
            if not np.isin(pairs[is_known], pairs[: len(reference[name])]).all():
                changing.append(name)
        return changing


def combined(columns: Sequence[Array]) -> Array:
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total = (total ^ (total >> np.uint64(29)) ^ column) * _MIX
    return total


def gather(
    first: LaunchTrace, again: LaunchTrace, reference: LaunchTrace, key: str | None
) -> Evidence:
    """Tabulate three launches, under the batch structure by which their samples agree best."""
    launches = (first, again, reference)
    fitting = {tuple(batch) for launch in launches for batch in _batches(launch)}
    names = [n for n in next(_batches(reference), ()) if all(n in each for each in fitting)]
    candidates = []
    for name in names:
        epochs = [[Epoch(ranks, name) for ranks in launch.epochs] for launch in launches]
        if not len(epochs[-1][0]):
            break
        evidence = Evidence(epochs, reference.facts, key)
        if len(names) == 1 or _launches_agree(evidence):
            return evidence
        candidates.append(evidence)
    if candidates:
        return next(filter(_has_the_same_columns, candidates), candidates[0])
    if not names and any(_batches(reference)):
        raise ValueError("The loader's batches have no structure in common, so they have no rows.")
    raise ValueError("The loader yields no samples on one rank, so there is nothing to audit.")


def _batches(launch: LaunchTrace) -> Iterator[dict[str, RowDigests]]:
    steps = (step for ranks in launch.epochs for each in ranks for step in each.steps)
    return (batch for step in steps for batch in step.batches)


def _launches_agree(evidence: Evidence) -> bool:
    """Return whether the launches agree on the samples, as they do under the right structure."""
    if not evidence.reference[0].is_complete:  # Launches that were cut short share many values.
        ours, alone = evidence.first[0].columns, evidence.reference[0].columns
        shared = (np.isin(np.unique(ours[name]), alone[name]).mean() >= 0.25 for name in alone)
        return _has_the_same_columns(evidence) and (not len(evidence.first[0]) or any(shared))
    if evidence.key is not None:
        return evidence.is_stable(evidence.key)
    return evidence.is_stable(None) or evidence.anchor is not None


def _has_the_same_columns(evidence: Evidence) -> bool:
    """A structure that mistakes rows for columns fails this: its columns vary with batch size."""
    return len({frozenset(epoch.cells) for epoch in evidence.epochs if len(epoch)}) == 1


def _set_columns(epochs: list[Epoch]) -> None:
    """Give all epochs the same columns, without padding. The first epoch is the reference."""
    stops = np.cumsum(list(map(len, epochs)))
    for name in dict.fromkeys(name for epoch in epochs for name in epoch.cells):
        cells = [epoch.cells.get(name, np.zeros(len(epoch), CELL)) for epoch in epochs]
        digests = np.concatenate([each["digest"] for each in cells])
        if all(name in epoch.ends for epoch in epochs if len(epoch)):
            ends = np.concatenate([epoch.ends[name] for epoch in epochs if len(epoch)])
            digests = _without_padding(digests, ends, slice(stops[0]))
        for epoch, values in zip(epochs, np.split(digests, stops[:-1]), strict=True):
            epoch.columns[name] = values


def _without_padding(digests: Array, ends: Array, reference: slice) -> Array:
    """Return the rows' digests without padding, whose side and value are unknown.

    Tries each likely padding, and picks the one that makes most rows occur in the reference.
    """
    if len(np.unique(ends["width"])) == 1:
        return digests
    ways = [digests]
    for rest, element in (("head", "last"), ("tail", "first")):
        values, counts = np.unique(ends[element], return_counts=True)
        for pad in values[np.argsort(-counts)[:_PAD_CANDIDATES]]:
            ways.append(np.where(ends[element] == pad, ends[rest], digests))
    return min(ways, key=lambda way: (int((~np.isin(way, way[reference])).sum()), len(set(way))))


def who(rank: int, worker: int) -> str:
    return f"rank {rank}" if worker == UNKNOWN_WORKER else f"rank {rank} worker {worker}"


def listed(items: Sequence[str]) -> str:
    """Join the first few items.

    >>> listed(["a", "b", "c"])
    'a, b and c'
    """
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 1], f"{len(items) - _MAX_LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
