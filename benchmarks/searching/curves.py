"""Tables of learning curves, on which a search can be tried without training.

A CSV file has a row for each setting: its parameters, then its loss at evenly spaced points, in the
columns `valid_0`, `valid_1` and so on. Point 0 is before training, and each later one is a step.
"""

import collections
import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samerun._sweep.space import Space

_POINT = re.compile(r"(.+)_(\d+)")
_LOSSES = "valid", "test", "train"


class Table(NamedTuple):
    name: str
    points: np.ndarray
    """Each row's parameters, scaled to [0, 1]."""
    losses: np.ndarray
    """By row, and by step from the first. Infinite where the run has diverged."""

    @property
    def steps(self):
        return self.losses.shape[1]

    def rank(self, row):
        """Return a row's place by its last loss, from 1. Equal losses share their mean place."""
        last = self.losses[:, -1]
        return float(np.sum(last < last[row]) + (np.sum(last == last[row]) + 1) / 2)


class Rows(Space):
    """One search's view of a table. Any proposal becomes the nearest row that it has not tried."""

    def __init__(self, table):
        super().__init__([f"x{column}=0:1" for column in range(table.points.shape[1])])
        self._points, self.is_tried = table.points, np.zeros(len(table.points), bool)
        self._squares = np.square(table.points).sum(1)

    def nearest(self, point):
        distances = self._squares - 2 * (self._points @ point)  # squared, less a constant
        return int(np.where(self.is_tried, np.inf, distances).argmin())

    @property
    def size(self):
        return len(self._points)

    def setting(self, number):
        return {"row": str(number)}

    def params(self, point):
        return self.setting(self.nearest(point))

    def points(self, settings):
        return self._points[[int(setting["row"]) for setting in settings]]

    def row_for(self, setting):
        return int(setting["row"])


class Ranges(Rows):
    """Hides the rows. A search scores any points, as in a real sweep, and its choice is moved."""

    size = None

    def params(self, point):
        return {"point": tuple(point)}

    def points(self, settings):
        points = [each.get("point") or self._points[self.row_for(each)] for each in settings]
        return np.reshape(points, (len(settings), len(self.ranges)))

    def row_for(self, setting):
        return int(setting["row"]) if "row" in setting else self.nearest(setting["point"])


def read_tables(folder, curve="valid", *, maximize=False):
    """Return the folder's tables that have this curve, or raise ValueError."""
    tables = (_read(path, curve, maximize) for path in sorted(Path(folder).glob("*.csv")))
    if found := [table for table in tables if table]:
        return found
    raise ValueError(
        f"{folder} has no CSV file with the columns {curve}_0, {curve}_1 and so on. Pass a folder "
        "of learning curves, with a row for each setting, or name other columns with --curve."
    )


def _read(path, curve, maximize):
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *rows = [row for row in csv.reader(file) if row] or [[]]
    numbered = collections.defaultdict(dict)
    for column, name in enumerate(header):
        if match := _POINT.fullmatch(name):
            numbered[match[1]][int(match[2])] = column
    steps = [column for point, column in sorted(numbered[curve].items()) if point]
    if not steps:
        return None
    if not rows or any(len(row) != len(header) for row in rows):
        raise ValueError(f"{path} must have rows, each with a cell for every column.")
    cells = np.array(rows)
    try:
        losses = np.where(cells[:, steps] == "", "nan", cells[:, steps]).astype(float)
    except ValueError as error:
        raise ValueError(f"{path} has a loss that is not a number: {error}.") from None
    losses = np.where(np.isfinite(losses), -losses if maximize else losses, np.inf)
    # Other curves are not parameters, but a short series such as beta_1 and beta_2 is.
    skipped = {
        column
        for name, columns in numbered.items()
        if name in (curve, *_LOSSES) or len(columns) >= max(len(steps), 4)
        for column in columns.values()
    }
    skipped |= {column for column, name in enumerate(header) if name in ("config", "")}
    varied = [each for at, each in enumerate(cells.T) if at not in skipped and len(set(each)) > 1]
    if not varied:
        raise ValueError(f"{path} has no parameter that varies. Give each one a column.")
    return Table(path.stem, np.stack([_scaled(column) for column in varied], 1), losses)


def _scaled(cells):
    """Scale a column by x, log(x) or log(1 - x): whichever spreads its values most evenly."""
    try:
        values = cells.astype(float)
    except ValueError:
        values = np.array([np.nan])
    if not np.isfinite(values).all() or values.min() == values.max():  # a list of texts
        texts, indices = np.unique(cells, return_inverse=True)
        return (indices + 0.5) / len(texts)
    scales = [values]
    scales += [np.log(values)] if values.min() > 0 else []
    scales += [-np.log1p(-values)] if values.max() < 1 else []
    scales = [(each - each.min()) / np.ptp(each) for each in scales]
    even = np.linspace(0, 1, len(values))
    return min(scales, key=lambda each: np.abs(np.sort(each) - even).mean())
