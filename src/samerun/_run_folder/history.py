"""A run's numbers by step, read from its journal.

They hold nothing that depends on the time or the number of ranks, so a run that was killed and
resized has the history of an unbroken one.
"""

from __future__ import annotations

import array
import bisect
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

import pyarrow as pa

from samerun import _journal
from samerun._journal import Event, LogLine, StepLine
from samerun._storage.paths import local_path

OWN_NAMES = ("loss", "learning_rate", "gradient_norm")
"""What a run records by itself. These are fields of `StepLine`."""


class Curve:
    """One number for each of some steps, in ascending order."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.values = array.array("d")

    def put(self, step: int, value: float, *, replaces: bool) -> None:
        if not self.steps or step > self.steps[-1]:
            self.steps.append(step)
            self.values.append(value)
        elif self.steps[place := bisect.bisect_left(self.steps, step)] != step:
            self.steps.insert(place, step)
            self.values.insert(place, value)
        elif replaces:
            self.values[place] = value

    def at(self, steps: Iterable[int]) -> Iterator[float | None]:
        """Yield the value at each of `steps`, which ascend and include all of this curve's."""
        place = 0
        for step in steps:
            has_value = place < len(self.steps) and self.steps[place] == step
            yield self.values[place] if has_value else None
            place += has_value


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
    journal = _journal.find(local_path(folder, "The run's folder").expanduser())
    times, curves = curves_of(_journal.read_all(journal))
    columns = {"step": pa.array(times.steps, pa.int64())}
    for name, curve in ({"loss": Curve()} | curves).items():
        columns[name] = pa.array(curve.at(times.steps), pa.float64())
    return pa.table(columns)


def curves_of(entries: Iterable[StepLine | LogLine | Event]) -> tuple[Curve, dict[str, Curve]]:
    """Return the time of each step's first line, or 0, and each name's curve, `OWN_NAMES` first."""
    times, curves = Curve(), defaultdict(Curve, {name: Curve() for name in OWN_NAMES})
    for entry in entries:
        if not isinstance(entry, Event):
            times.put(entry.step, entry.time or 0.0, replaces=False)
            for name, value, replaces in points_of(entry):
                curves[name].put(entry.step, value, replaces=replaces)
    return times, {name: curve for name, curve in curves.items() if curve.steps}


def points_of(line: StepLine | LogLine) -> Iterator[tuple[str, float, bool]]:
    """Yield each name, its value, and whether that replaces one that the step has already."""
    if isinstance(line, LogLine):
        for name, value in line.values.items():
            yield name, value, name not in OWN_NAMES
    else:
        for name in OWN_NAMES:
            if (value := getattr(line, name)) is not None:
                yield name, value, False
