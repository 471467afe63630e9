"""Curves and rank counts as SVG.

Steps that share a column of a chart are drawn as their mean, inside a band from the least to the
greatest. So a chart's size does not grow with the run, and a spike of one step still shows. Each
run's shapes have the class `rN`, from which the page's style gives them their colour.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray

from samerun._cli.show.summary import Summary
from samerun._cli.terminal import printable, step_range
from samerun._errors import counted

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]

LEFT, RIGHT, _TOP, _BOTTOM, _LANE = 68, 28, 22, 28, 44  # All lengths are in pixels.
_COLUMN, _DOT_EVERY, _TICK_EVERY = 3, 14, 110
_MOST_EXACT = 400  # points in a curve that is drawn step by step
_FEW_POINTS = 25


def text(value: str) -> str:
    """Return markup that shows `value` as it is."""
    return escape(printable(value))


class Axis:
    """Places the values from `low` to `high` between two pixels."""

    def __init__(self, low: float, high: float, pixels: tuple[int, int], *, is_log: bool) -> None:
        self.low, self.high, self.pixels, self.is_log = low, high, pixels, is_log

    def __call__(self, values: Sequence[float] | Floats | Steps) -> Floats:
        scaled = np.concatenate([[self.low, self.high], np.asarray(values, np.float64)])
        # Halved, since the difference of two floats can overflow.
        scaled = np.log10(scaled) if self.is_log else scaled / 2
        (low, high), (first, last) = scaled[:2], self.pixels
        shares = (scaled[2:] - low) / (high - low) if high > low else np.full(len(values), 0.5)
        pixels: Floats = first + shares * (last - first)
        return pixels

    def ticks(self, count: int, least_gap: float = 0) -> list[float]:
        """Return at most about `count` round values on the axis."""
        if self.is_log:
            first, last = math.ceil(math.log10(self.low)), math.floor(math.log10(self.high))
            if last > first:
                return [
                    float(f"1e{n}") for n in range(first, last + 1, (last - first) // count + 1)
                ]
        rough = max(self.high / count - self.low / count, least_gap)
        if rough < max(abs(self.high) * 1e-12, sys.float_info.min):
            return [self.low]
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        numbers = range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)
        return [number * gap for number in numbers]


def curves(runs: Sequence[Summary], name: str, width: int, height: int) -> Iterator[str]:
    """Draw one metric of all the runs that have it."""
    drawn = {number: run for number, run in enumerate(runs) if name in run.curves}
    values = {n: np.asarray(run.curves[name].values) for n, run in drawn.items()}
    x, y = _step_axis(runs, width), _value_axis(list(values.values()), height)
    scale = " <small>log scale</small>" if y.is_log else ""
    yield f"<figcaption>{text(name)}{scale}</figcaption>"
    yield from frame(name, step_ticks(x, width), width, height)
    ticks = y.ticks(height // 40) if any(np.isfinite(v).any() for v in values.values()) else []
    yield from grid(y, ticks, width)
    for number, run in drawn.items():
        yield f'<g class="r{number}"><title>{text(run.name)}</title>'
        yield from _restarts(run, x, _TOP - 8, height - _BOTTOM)
        steps = run.curves[name].steps
        yield from _line(x(steps), values[number], y)
        yield from _dots(steps, x(steps), values[number], y)
        yield "</g>"
    yield "</svg>"


def ranks(runs: Sequence[Summary], width: int) -> Iterator[str]:
    """Draw a lane for each run, with a bar for each stretch on one number of ranks."""
    x, height = _step_axis(runs, width), len(runs) * _LANE + _BOTTOM + 6
    most = max((span["world_size"] for run in runs for span in run.world_sizes), default=1)
    yield "<figcaption>Ranks and restarts</figcaption>"
    yield from frame("Ranks and restarts", step_ticks(x, width), width, height)
    for number, run in enumerate(runs):
        yield f'<g class="r{number}" transform="translate(0 {number * _LANE})">'
        yield f'<text x="{LEFT}" y="15">{text(run.name)}</text>'
        for span in run.world_sizes:
            size, first, last = span["world_size"], span["first_step"], span["last_step"]
            (left, right), words = x([first, last + 1]), counted(size, "rank")
            yield (
                f'<rect x="{left:.1f}" y="21" width="{max(right - left - 1, 1):.1f}" height="20" '
                f'rx="3" fill-opacity="{0.15 + 0.35 * size / max(most, 1):.2f}">'
                f"<title>{words} at {step_range(first, last)}</title></rect>"
            )
            if fits := [each for each in (words, str(size)) if 7 * len(each) + 6 < right - left]:
                yield f'<text class="ranks" x="{(left + right) / 2:.1f}" y="35">{fits[0]}</text>'
        yield from _restarts(run, x, 19, _LANE)
        yield "</g>"
    yield "</svg>"


def _step_axis(runs: Sequence[Summary], width: int) -> Axis:
    """Return an axis that holds all of all runs, so that the charts line up."""
    steps = [step for run in runs for step in run.starts]
    for curve in (curve for run in runs for curve in run.curves.values()):
        steps += [int(curve.steps[0]), int(curve.steps[-1]) + 1]
    return Axis(min(steps), max(steps), (LEFT, width - RIGHT), is_log=False)


def _value_axis(values: list[Floats], height: int) -> Axis:
    """Return an axis for all finite values. It is logarithmic if most would lie flat otherwise."""
    joined = np.concatenate(values)
    finite = np.sort(joined[np.isfinite(joined)]) if np.isfinite(joined).any() else np.zeros(1)
    low, middle, high = finite[[0, (len(finite) - 1) // 2, -1]].tolist()
    is_log = low > 0 and high > 100 * low and high > 20 * middle
    return Axis(low, high, (height - _BOTTOM - 8, _TOP), is_log=is_log)


def label(tick: float, digits: int) -> str:
    """Write a tick's value in few characters.

    >>> [label(tick, 12) for tick in (0, 0.1 * 3, 100.25, 2.5e-7)]
    ['0', '0.3', '100.25', '2.5e-7']
    """
    if tick == 0 or 1e-4 <= abs(tick) < 1e6:
        return f"{tick:.{digits}g}"
    return np.format_float_scientific(tick, digits - 1, trim="-", exp_digits=1).replace(".e", "e")


def step_ticks(x: Axis, width: int) -> list[tuple[float, str]]:
    ticks = x.ticks(width // _TICK_EVERY + 1, least_gap=1)
    return [(at, f"{tick:,.0f}") for tick, at in zip(ticks, x(ticks), strict=True)]


def frame(
    name: str, ticks: list[tuple[float, str]], width: int, height: int, unit: str = "step"
) -> Iterator[str]:
    """Open a chart, and draw its horizontal axis. Each tick is a pixel and a text."""
    yield f'<svg role="img" aria-label="{text(name)}" viewBox="0 0 {width} {height}">'
    floor = height - _BOTTOM
    yield f'<path class="axis" d="M{LEFT} {floor}H{width - RIGHT}"/>'
    yield f'<text class="value" x="{LEFT - 30}" y="{floor + 15}">{unit}</text>'
    for at, words in ticks:
        yield f'<path class="axis" d="M{at:.1f} {floor}v4"/>'
        yield f'<text class="step" x="{at:.1f}" y="{floor + 19}">{text(words)}</text>'


def grid(y: Axis, ticks: list[float], width: int) -> Iterator[str]:
    """Draw a chart's vertical axis."""
    for tick, at in zip(ticks, y(ticks), strict=True):
        shown = label(tick, 12 if len(ticks) > 1 else 6)
        fit = ' textLength="66" lengthAdjust="spacingAndGlyphs"' if len(shown) > 9 else ""
        yield f'<path class="grid" d="M{LEFT} {at:.1f}H{width - RIGHT}"/>'
        yield f'<text class="value" x="{LEFT - 8}" y="{at:.1f}"{fit}>{shown}</text>'


def _restarts(run: Summary, x: Axis, top: int, bottom: int) -> Iterator[str]:
    steps = sorted(run.restarts)
    for group in _groups(x(steps), _COLUMN):
        what = counted(group.stop - group.start, "restart")
        where = step_range(steps[group.start], steps[group.stop - 1])
        line = f"M{x(steps[group])[0]:.1f} {top}V{bottom}"
        yield f'<path class="restart" d="{line}"><title>{what} at {where}</title></path>'


def _groups(pixels: Floats, width: int) -> list[slice]:
    """Cut ascending positions into the runs that share a column of this width."""
    starts = np.flatnonzero(np.diff(pixels // width, prepend=-1)).tolist()
    return [slice(*ends) for ends in itertools.pairwise([*starts, len(pixels)])]


def _line(pixels: Floats, values: Floats, y: Axis) -> Iterator[str]:
    """Draw a curve, which breaks where it has no finite value."""
    is_exact = len(values) <= _MOST_EXACT
    groups = [slice(i, i + 1) for i in range(len(values))] if is_exact else _groups(pixels, _COLUMN)
    columns = [(pixels[g].mean(), y(values[g][np.isfinite(values[g])])) for g in groups]
    line = band = ""
    for has_values, some in itertools.groupby(columns, lambda column: len(column[1]) > 0):
        if has_values:
            stretch = list(some)
            line += path([(at, ys.mean()) for at, ys in stretch]) + "h0"  # A lone point shows.
            tops = [(at, ys.min()) for at, ys in stretch]
            band += path(tops + [(at, ys.max()) for at, ys in reversed(stretch)]) + "Z"
    if len(groups) < len(values):
        yield f'<path class="band" d="{band}"/>'
    yield f'<path class="line" d="{line}"/>'


def path(points: list[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _dots(steps: Steps, pixels: Floats, values: Floats, y: Axis) -> Iterator[str]:
    """Give each stretch's highest point a tooltip, and mark values that are not finite."""
    look = ' class="few"' if np.isfinite(values).sum() <= _FEW_POINTS else ""
    for group in _groups(pixels, _DOT_EVERY):
        is_finite = np.isfinite(values[group])
        if is_finite.any():
            i = group.start + int(np.where(is_finite, values[group], -np.inf).argmax())
            yield (
                f'<circle{look} cx="{pixels[i]:.1f}" cy="{y(values[i : i + 1])[0]:.1f}" r="3">'
                f"<title>step {steps[i]}: {values[i]:.6g}</title></circle>"
            )
        if not is_finite.all():
            i = group.start + int(is_finite.argmin())
            yield (
                f'<path class="not-finite" d="M{pixels[i] - 3:.1f} 4l6 6m0-6l-6 6">'
                f"<title>step {steps[i]}: {values[i]}</title></path>"
            )
