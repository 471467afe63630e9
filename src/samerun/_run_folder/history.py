"""A run's numbers by step, read from its journal.

They hold nothing that depends on the time or the number of ranks, so a run that was killed and
resized has the history of an unbroken one.
"""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun import _journal, _trial
from samerun._journal import OWN_NAMES, Batch, LogLine, StepLine
from samerun._journal.scanning import Rows, to_arrow
from samerun._storage.paths import local_path


@dataclasses.dataclass
class Curve:
    """One number for each of some steps, in ascending order."""

    steps: NDArray[np.int64] = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    values: NDArray[np.float64] = dataclasses.field(default_factory=lambda: np.empty(0))

    def at(self, steps: NDArray[np.int64]) -> pa.Array:
        """Return the value at each of `steps`, or null.

        They ascend, and include all of this curve's that lie between their ends.
        """
        values, has_value = np.zeros(len(steps)), np.zeros(len(steps), bool)
        if len(steps):
            start, stop = self.steps.searchsorted([steps[0] - 1, steps[-1]], "right")
            places = steps.searchsorted(self.steps[start:stop])
            values[places], has_value[places] = self.values[start:stop], True
        return to_arrow(values, has_value)


def history(folder: str | os.PathLike[str]) -> pa.Table:
    """Return a table with a row for each step of a run that has a loss or a logged value.

    The columns are `step`, the `loss` of the step's first `backward`, `learning_rate` and
    `gradient_norm` if the run recorded them, and each name that was passed to `Run.log`. All but
    `step` are float64, and null where a step has no value. This needs no torch, and the run may
    still be going.

    Args:
        folder: A run's folder, or its journal.

    Raises:
        ValueError: There is no journal, it is damaged, or a mirror holds it in several parts.
    """
    path = local_path(folder, "The run's folder").expanduser()
    journal = _journal.find(_trial.redirected(path))
    times, curves = curves_of(_journal.read_batches(journal))
    columns = {"step": to_arrow(times.steps)}
    for name, curve in ({"loss": Curve()} | curves).items():
        columns[name] = curve.at(times.steps)
    return pa.table(columns)


def curves_of(batches: Iterable[Batch]) -> tuple[Curve, dict[str, Curve]]:
    """Return the time of each step's first line, or 0, and each name's curve, `OWN_NAMES` first.

    A step keeps its first value of those, and its last of any other name.
    """
    times, parts = [Curve()], defaultdict[str, list[Curve]](list, {n: [] for n in OWN_NAMES})
    for batch in batches:
        times.append(_one_per_step(batch.times["step"], np.nan_to_num(batch.times["value"])))
        for name, points in batch.points.items():
            if name in OWN_NAMES:  # As ever in JSON, a name's last value on one line counts.
                points = points[np.diff(points["line"], append=-1) != 0]
            parts[name].append(Curve(points["step"].copy(), points["value"].copy()))
    names = [name for name, found in parts.items() if found]
    curves = {name: _joined(parts.pop(name), last=name not in OWN_NAMES) for name in names}
    return _joined(times, last=False), curves


def _joined(parts: list[Curve], *, last: bool) -> Curve:
    steps = np.concatenate([part.steps for part in parts])
    return _one_per_step(steps, np.concatenate([part.values for part in parts]), last=last)


def _one_per_step(steps: Rows, values: Rows, *, last: bool = False) -> Curve:
    """Keep the first of each step's values, or the last."""
    if (steps[1:] > steps[:-1]).all():
        return Curve(np.ascontiguousarray(steps), values)
    order = steps.argsort(kind="stable")
    ascending = steps[order]
    gaps = np.diff(ascending, append=-1) if last else np.diff(ascending, prepend=-1)
    kept = order[gaps != 0]
    return Curve(steps[kept], values[kept])


def points_of(line: StepLine | LogLine) -> Iterator[tuple[str, float, bool]]:
    """Yield each name, its value, and whether that replaces one that the step has already."""
    if isinstance(line, LogLine):
        for name, value in line.values.items():
            yield name, value, name not in OWN_NAMES
    else:
        for name in OWN_NAMES:
            if (value := getattr(line, name)) is not None:
                yield name, value, False
