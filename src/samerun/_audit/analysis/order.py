"""Checks that batches differ between epochs, but not between launches or numbers of ranks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from samerun._audit.analysis.evidence import Epoch, Evidence, Observation
from samerun._audit.trace import MIN_SHUFFLED, Array, looks_shuffled


def same_order(evidence: Evidence) -> Iterator[Observation | str]:
    column = evidence.anchor if evidence.key or evidence.varies else None
    first = evidence.first[0]
    if len(evidence.first) < 2 or len(first) < MIN_SHUFFLED:
        return
    if evidence.varies and column is None:
        return  # Rows that hold only random values show nothing of the samples' order.
    if len(np.unique(first.values(column))) < MIN_SHUFFLED / 2:
        return
    if any(_differences(e[0], e[-1], column).any() for e in (evidence.first, evidence.again)):
        return
    if not _is_shuffled(evidence, column):
        yield "Both epochs have the same order, and nothing shows that it is meant to be shuffled."
        return
    yield Observation(
        "same-order-each-epoch",
        f"The order is shuffled, yet all {len(first):,} rows are in the same place in both epochs.",
        {"rows": len(first), "epochs": 2},
        f"Both epochs begin with {'; '.join(first.labels[:3])}.",
        "seed without epoch",
    )


def _is_shuffled(evidence: Evidence, column: str | None) -> bool:
    reference = evidence.reference
    if evidence.facts.is_shuffled is not None:
        return evidence.facts.is_shuffled
    if not evidence.varies or column is not None:
        if _differences(reference[0], reference[-1], column).any():
            return True
        if _differences(evidence.first[0], evidence.again[0], column).mean() > 0.9:
            return True
    # Only a column that numbers the samples shows their stored order. Features have no order.
    numbers = (cells["number"] for cells in reference[0].cells.values())
    numberings = list(filter(_is_numbering, numbers))
    return bool(numberings) and all(map(looks_shuffled, numberings))


def _is_numbering(numbers: Array) -> bool:
    """Return whether the numbers are distinct and mostly evenly spaced, as ids are."""
    values = np.unique(numbers)
    if len(values) < max(len(numbers), 2) or not np.isfinite(values).all():
        return False
    strides = np.diff(values)
    return bool(np.isclose(strides, strides.min(), rtol=1e-3, atol=0).mean() >= 0.8)


def not_reproducible(evidence: Evidence) -> Iterator[Observation]:
    for number, (one, two) in enumerate(zip(evidence.first, evidence.again, strict=False)):
        rows, others = _aligned(one, two)
        differs = _differences(one, two, None)
        are_complete = one.is_complete and two.is_complete
        if differs.any():
            row, other = rows[differs.argmax()], others[differs.argmax()]
            names = [n for n in evidence.names if one.columns[n][row] != two.columns[n][other]]
            ours, theirs = one.labels[row], two.labels[other]
            rows_are = f"one launch has {ours} and the other {theirs}"
            if ours == theirs:
                rows_are = f"both launches have {ours}"
            where = ", ".join(map(repr, names[:5])) or "their step"
            example = f"On {one.origin(row)}, {rows_are}. The rows differ in {where}."
        elif are_complete and len(one) != len(two):
            example = f"One launch has {len(one):,} rows and the other {len(two):,}."
        else:
            continue
        count = int(differs.sum()) or abs(len(one) - len(two))
        is_in_order = evidence.anchor and not _differences(one, two, evidence.anchor).any()
        yield Observation(
            "not-reproducible",
            f"Two identical launches differ in {count:,} of {len(one):,} rows of epoch {number}.",
            {"epoch": number, "rows": len(one), "different": count},
            example,
            "unseeded values" if is_in_order else "unseeded order",
        )
        return


def _aligned(one: Epoch, two: Epoch) -> tuple[Array, Array]:
    """Pair up the rows of two epochs that have the same rank and the same position on that rank."""
    rows, others = [], []
    for rank in range(len(one.ranks)):
        mine, theirs = (np.flatnonzero(epoch.rank == rank) for epoch in (one, two))
        rows.append(mine[: len(theirs)])
        others.append(theirs[: len(mine)])
    return np.concatenate(rows), np.concatenate(others)


def _differences(one: Epoch, two: Epoch, column: str | None) -> Array:
    rows, others = _aligned(one, two)
    differs = one.values(column)[rows] != two.values(column)[others]
    return np.asarray(differs | (one.step[rows] != two.step[others]))


def depends_on_topology(evidence: Evidence, *, values_too: bool) -> Iterator[Observation | str]:
    """Compare each global batch, as a set, with the reference's samples at the same positions."""
    views: list[tuple[str | None, str]] = [(evidence.anchor, "order")] if evidence.anchor else []
    if values_too or not views:
        views.append((None, "values" if views else "order"))
    for column, kind in views:
        pairs = zip(evidence.first, evidence.again, strict=False)
        if any(_differences(one, two, column).any() for one, two in pairs):
            yield "Whether batches depend on the topology cannot be decided while launches differ."
            return
        for number, epochs in enumerate(zip(evidence.first, evidence.reference, strict=False)):
            if found := _changed_steps(*epochs, column, number, kind):
                yield found
                return
    ours, alone = (int((e[0].step == 0).sum()) for e in (evidence.first, evidence.reference))
    if ours != alone and alone > 1:  # Single samples have no batch size to divide.
        yield (
            f"The samples come in the same order as on one rank, but {ours:,} to a step instead of "
            f"{alone:,}. Divide the batch size by the number of ranks to keep the global batch."
        )


def _changed_steps(
    epoch: Epoch, reference: Epoch, column: str | None, number: int, kind: str
) -> Observation | None:
    steps = int(epoch.step[-1]) + 1 if len(epoch) else 0
    if len(epoch) != len(reference) or not epoch.is_complete:
        # Padding, dropping and cutting short change the last steps, and are reported as such.
        steps = min(len(share.steps) for share in epoch.ranks) - epoch.is_complete
    if len(epoch) > len(reference):
        steps = min(steps, int(epoch.step[len(reference)]))
    step = epoch.step[epoch.step < steps]
    ours, theirs = (each.values(column)[: len(step)] for each in (epoch, reference))
    differs = ours[np.lexsort((ours, step))] != theirs[np.lexsort((theirs, step))]
    changed = np.unique(step[differs])
    if not len(changed):
        return None
    rows = np.flatnonzero(step == changed[0])
    row = rows[np.argmin(np.isin(ours[rows], theirs[rows]))]
    what = "the same samples with other values" if kind == "values" else "other samples"
    return Observation(
        "depends-on-topology",
        f"{len(changed):,} of {steps:,} global batches of epoch {number} hold {what} than on one "
        "rank with no workers.",
        {"epoch": number, "steps": steps, "different": len(changed)},
        f"Sample {epoch.labels[row]} comes from {epoch.origin(row)}. One rank alone has "
        f"{'other values for it' if kind == 'values' else 'no such row at that point'}.",
        f"{kind} by topology",
    )
