"""A loss curve drawn in characters, for a terminal."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_PLOT_ROWS = 12
_BRAILLE_BLANK = 0x2800
_BRAILLE_BITS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))
_LABEL_WIDTH = len("-1.234e+100")


def plot(
    steps: NDArray[np.int64], losses: NDArray[np.float64], *, width: int, encoding: str
) -> list[str]:
    """Plot `losses` against ascending `steps`, in lines of at most `width` characters.

    The grid has 2 by 4 dots to a character in Braille, or one in ASCII. Steps that fall in one
    column of dots are averaged. A `!` on the axis marks losses that are NaN or infinite.
    """
    braille = bool(chr(_BRAILLE_BLANK).encode(encoding, "ignore"))
    across, down = (2, 4) if braille else (1, 1)
    columns = width - _LABEL_WIDTH - 2
    if not len(steps) or columns < 2:
        return []
    means, not_finite = _average(steps, losses, columns * across)
    if not means:
        return []
    low, high = min(means.values()), max(means.values())
    span = high / 2 - low / 2  # Halved, since the difference of two floats can overflow.
    rows = _PLOT_ROWS if span else 1
    points = [
        (x, round((high / 2 - mean / 2) / span * (rows * down - 1)) if span else 0)
        for x, mean in means.items()
    ]
    cells = [[0] * columns for _ in range(rows)]
    for x, y in _join(points, not_finite):
        cells[y // down][x // across] |= _BRAILLE_BITS[x % across][y % down]

    labels = {0: f"{high:.4g}", rows - 1: f"{low:.4g}"}
    lines = []
    for row in range(rows):
        dots = [chr(_BRAILLE_BLANK + cell) if braille else "*" for cell in cells[row]]
        text = "".join(dot if cell else " " for dot, cell in zip(dots, cells[row], strict=True))
        lines.append(f"{labels.get(row, ''):>{_LABEL_WIDTH}} |{text.rstrip()}")
    marked = {x // across for x in not_finite}
    axis = "".join("!" if column in marked else "-" for column in range(columns))
    lines.append(f"{'':{_LABEL_WIDTH}} +{axis}")
    first, last = str(steps[0]), str(steps[-1])
    ticks = first if first == last else f"{first} {last:>{max(0, columns - len(first) - 1)}}"
    lines.append(f"{'step':>{_LABEL_WIDTH}}  {ticks if len(ticks) <= columns else ''}")
    return lines


def _average(
    steps: NDArray[np.int64], losses: NDArray[np.float64], dots: int
) -> tuple[dict[int, float], set[int]]:
    """Return each column's mean finite loss, and the columns with a loss that is not finite."""
    first, span = int(steps[0]), max(1, int(steps[-1] - steps[0]))
    means, not_finite = {}, set()

    def column(step: np.int64) -> int:
        return (int(step) - first) * (dots - 1) // span

    edges = [bisect.bisect_left(steps, x, key=column) for x in range(1, dots)]
    for x, values in enumerate(np.split(np.asarray(losses, float), edges)):
        if len(finite := values[np.isfinite(values)]):
            # Clamped, so that rounding cannot give a flat curve a shape.
            mean = sum((finite / len(finite)).tolist())
            means[x] = float(min(max(mean, finite.min()), finite.max()))
        if len(finite) < len(values):
            not_finite.add(x)
    return means, not_finite


def _join(points: list[tuple[int, int]], not_finite: set[int]) -> Iterator[tuple[int, int]]:
    """Yield the points and the lines between them, except across a loss that is not finite."""
    yield from points
    for (x0, y0), (x1, y1) in itertools.pairwise(points):
        if not_finite.isdisjoint(range(x0 + 1, x1)):
            length = max(x1 - x0, abs(y1 - y0))
            for i in range(1, length):
                yield x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)
