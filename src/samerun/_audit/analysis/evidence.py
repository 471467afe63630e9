"""What the traces say about samples: which rows are the same one, and which columns are random.

One rank with no workers is the reference, and shows what the data holds. A column is *stable* if
no other epoch of any launch brings values that the reference lacks. If whole rows are stable, they
identify samples. If not, only a key does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from samerun._audit.trace import Array, EpochTable, LaunchTrace, LoaderFacts, table_of

_MIX = np.uint64(0x9E3779B97F4A7C15)
_PAD_CANDIDATES = 3


@dataclass(eq=False)
class Epoch:
    table: EpochTable
    columns: dict[str, Array]
    """Each row's digest, without padding."""

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def content(self) -> Array:
        return combined(list(self.columns.values()))

    def values(self, column: str | None) -> Array:
        """Return one column, or for None whole rows."""
        return self.content if column is None else self.columns[column]


@dataclass
class Evidence:
    first: list[Epoch]
    again: list[Epoch]
    """The same launch repeated."""
    reference: list[Epoch]
    facts: LoaderFacts
    key: str | None

    @property
    def epochs(self) -> list[Epoch]:
        return [*self.reference, *self.first, *self.again]

    @property
    def names(self) -> list[str]:
        return list(self.reference[0].columns)

    @cached_property
    def is_complete(self) -> bool:
        return all(epoch.table.is_complete for epoch in self.epochs)

    @cached_property
    def droppable(self) -> int:
        """How many samples the reference may itself have left out, with a short last batch."""
        reference = self.reference[0]
        sizes = np.bincount(reference.table.step)
        if self.facts.drops_last:
            return int(sizes.max()) - 1
        return min(int(sizes[0]) - 1, len(reference) // 4) if sizes[-1] == sizes[0] else 0

    def is_stable(self, column: str | None) -> bool:
        """Return whether the reference's first epoch has shown all the values that there are."""
        if not self.reference[0].table.is_complete:
            return False
        known, *others = (epoch.values(column) for epoch in self.epochs)
        return len(np.setdiff1d(np.concatenate(others), known)) <= self.droppable

    def identifies(self, column: str | None) -> bool:
        """Return whether a column has a value of its own for most rows, as a label has not."""
        values = self.reference[0].values(column)
        return len(np.unique(values)) > len(values) / 2

    @cached_property
    def varies(self) -> bool:
        """Whether a sample's content is known to differ from one time to the next."""
        if self.key is not None:
            return bool(self.changing_with(self.key))
        if self.reference[0].table.is_complete:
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
    """Return one digest for each row of several columns."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total = (total ^ (total >> np.uint64(29)) ^ column) * _MIX
    return total


def gather(
    first: LaunchTrace, again: LaunchTrace, reference: LaunchTrace, key: str | None
) -> Evidence:
    """Tabulate three launches, taking their batches to have the structure that makes most sense."""
    launches = (first, again, reference)
    fitting = {tuple(structures) for launch in launches for structures in launch.structures()}
    names = [n for n in next(reference.structures(), ()) if all(n in each for each in fitting)]
    candidates = []
    for name in names:
        tables = [[table_of(shares, name) for shares in launch.epochs] for launch in launches]
        if not len(tables[2][0]):
            break
        epochs = iter(_unpadded([table for each in tables for table in each], tables[2][0]))
        one, two, alone = ([next(epochs) for _ in each] for each in tables)
        evidence = Evidence(one, two, alone, reference.facts, key)
        if len(names) == 1 or _makes_sense(evidence):
            return evidence
        candidates.append(evidence)
    if candidates:
        return next(filter(_has_the_same_columns, candidates), candidates[0])
    if fitting and not names and next(reference.structures(), None):
        raise ValueError("The loader's batches have no structure in common, so they have no rows.")
    raise ValueError("The loader yields no samples on one rank, so there is nothing to audit.")


def _makes_sense(evidence: Evidence) -> bool:
    if not evidence.reference[0].table.is_complete:
        return _has_the_same_columns(evidence) and _overlaps(evidence)
    if evidence.key is not None:
        return evidence.is_stable(evidence.key)
    return evidence.is_stable(None) or evidence.anchor is not None


def _has_the_same_columns(evidence: Evidence) -> bool:
    """Check a structure: if it mistakes rows for columns, their number follows the batch size."""
    return len({frozenset(epoch.table.cells) for epoch in evidence.epochs if len(epoch)}) == 1


def _overlaps(evidence: Evidence) -> bool:
    """Check a structure: under the right one, launches that were cut short share many values."""
    ours, alone = evidence.first[0].columns, evidence.reference[0].columns
    return not len(evidence.first[0]) or any(
        np.isin(np.unique(ours[name]), alone[name]).mean() >= 0.25 for name in alone
    )


def _unpadded(tables: list[EpochTable], reference: EpochTable) -> list[Epoch]:
    epochs = [Epoch(table, {}) for table in tables]
    starts = np.cumsum([0, *map(len, tables)])
    position = next(number for number, table in enumerate(tables) if table is reference)
    for name in dict.fromkeys(name for table in (reference, *tables) for name in table.cells):
        digests = np.concatenate(
            [t.cells[name]["digest"] if name in t.cells else np.zeros(len(t), "u8") for t in tables]
        )
        if all(name in table.ends for table in tables if len(table)):
            ends = np.concatenate([table.ends[name] for table in tables if len(table)])
            digests = _without_padding(digests, ends, slice(starts[position], starts[position + 1]))
        for epoch, values in zip(epochs, np.split(digests, starts[1:-1]), strict=True):
            epoch.columns[name] = values
    return epochs


def _without_padding(digests: Array, ends: Array, reference: slice) -> Array:
    """Return the rows' digests without padding, whose side and value are unknown.

    Each likely padding is tried, and the one wins under which most rows occur in the reference.
    """
    if len(np.unique(ends["width"])) == 1:
        return digests
    ways = [digests]
    for rest, element in (("head", "last"), ("tail", "first")):
        values, counts = np.unique(ends[element], return_counts=True)
        for pad in values[np.argsort(-counts)[:_PAD_CANDIDATES]]:
            ways.append(np.where(ends[element] == pad, ends[rest], digests))
    return min(ways, key=lambda way: (int((~np.isin(way, way[reference])).sum()), len(set(way))))
