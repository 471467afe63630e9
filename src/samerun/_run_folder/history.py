"""A run's numbers by step, read from its journal.

They hold nothing that depends on the time or the number of ranks, so a run that was killed and
resized has the history of an unbroken one.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from samerun import _journal
from samerun._journal import Event, LogLine, StepLine
from samerun._storage.paths import local_path

OWN_NAMES = ("loss", "learning_rate", "gradient_norm")
"""What a run records by itself. These are fields of `StepLine`."""


class Curves(NamedTuple):
    values: dict[str, dict[int, float]]
    """By name and then by ascending step. Our own names come first."""
    times: dict[int, float]
    """For every step that has a value, ascending: when its first line was written, or 0."""


def history(folder: str | os.PathLike[str]) -> pa.Table:
    """Return a table with a row for each step of a run that has a loss or a logged value.

    The columns are `step`, the `loss` of the step's first `backward`, `learning_rate` and
    `gradient_norm` if the run recorded them, and each name that was passed to `Run.log`. All but
    `step` are float64, and null where a step has no value. This needs no torch, and the run may
    still be going.

    Args:
        folder: A run's folder, or its journal.

    Raises:
        ValueError: There is no journal, or it is damaged.
    """
    curves = read_curves(_journal.find(local_path(folder, "The run's folder").expanduser()))
    columns = {"step": pa.array(list(curves.times), pa.int64())}
    for name in dict.fromkeys(["loss", *curves.values]):
        curve = curves.values.get(name, {})
        columns[name] = pa.array([curve.get(step) for step in curves.times], pa.float64())
    return pa.table(columns)


def read_curves(journal: Path) -> Curves:
    return curves_of(_journal.read_all(journal))


def curves_of(entries: Iterable[StepLine | LogLine | Event]) -> Curves:
    rows: dict[int, dict[str, float]] = {}
    times: dict[int, float] = {}
    for entry in entries:
        if not isinstance(entry, Event):
            add_to_row(rows.setdefault(entry.step, {}), entry)
            times.setdefault(entry.step, entry.time or 0.0)
    times = dict(sorted(times.items()))
    values: dict[str, dict[int, float]] = {name: {} for name in OWN_NAMES}
    for step in times:
        for name, value in rows.pop(step).items():
            values.setdefault(name, {})[step] = value
    return Curves({name: curve for name, curve in values.items() if curve}, times)


def add_to_row(row: dict[str, float], line: StepLine | LogLine) -> None:
    """Add a line to its step's row. Our own names keep their first value, and others their last."""
    if isinstance(line, LogLine):
        values = line.values
    else:
        values = {name: value for name in OWN_NAMES if (value := getattr(line, name)) is not None}
    for name, value in values.items():
        if name not in row or name not in OWN_NAMES:
            row[name] = value
