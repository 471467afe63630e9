"""A sweep as one HTML page: its ranking, its trials' curves, and each parameter against the result.

A trial's colour says how far it got, since values at different rungs cannot be compared. All
curves share a budget of points, so the page does not grow with the steps.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from samerun._cli.show import charts, ranking
from samerun._cli.show.charts import LEFT, RIGHT, Axis, Floats, text
from samerun._cli.show.page import NARROW, STYLE, WIDE, cell_class
from samerun._errors import counted
from samerun._html import document
from samerun._run_folder.history import Curve
from samerun._run_folder.metric import read_metric
from samerun._sweep.log import DecisionLog, trial_folder
from samerun._sweep.space import Choices
from samerun._sweep.state import State, Trial

_ALL_POINTS, _FEWEST_POINTS, _LANE = 50_000, 20, 18
_MARKS = {"failed": "m-4-4l8 8m0-8l-8 8", "diverged": "m0-5l4 8h-8z"}
_STYLE = """
.table { max-height: 27em } th { position: sticky; top: -10px; background: var(--card) }
.command { display: block; padding: 8px; user-select: all; word-break: break-all }
.trial { --run: oklch(calc(var(--light) + .1 - .16 * var(--far))
  calc(.05 + .15 * var(--far)) calc(150 + 140 * var(--far))); opacity: .8 }
.trial .line { stroke-width: 1.2 } .not-finite { --run: #d9434e }
.best { --run: #e8730c; opacity: 1 } g.trial:hover { --run: var(--ink); opacity: 1 }
.best .line, .trial:hover .line { stroke-width: 3 } span.trial { color: var(--run) }
circle.few { stroke: var(--card); stroke-width: .7 }
"""


def page(log: DecisionLog, folder: Path) -> str:
    state, ranked = log.state, log.state.ranking()
    body = ["<figure><dl>"]
    body += [f"<dt>{label}<dd>{text(value)}" for label, value in ranking.head(log, folder)]
    body.append("</dl>")
    if rerun := ranking.how_to_repeat(log):
        *advice, command = map(text, rerun)
        body += ["<p>", *advice, f'</p><code class="command">{command}</code>']
    body += ["</figure>", *_table(state, ranked)]
    if ranked:
        # The best are drawn last, and so on top.
        looks = [(trial, _look(state, trial, ranked[0])) for trial in reversed(ranked)]
        body += [_key(state), "<main>", *_curves(state, folder, looks)]
        for name in state.options.space.ranges:
            body += ["<figure>", *_against(state, name, looks), "</svg></figure>"]
        body.append("</main>")
    body += [f'<p class="problem">{text(line)}</p>' for line in ranking.failures(state, folder)]
    return document(f"Sweep of {counted(len(ranked), 'trial')}", STYLE + _STYLE, body)


def _table(state: State, trials: list[Trial]) -> Iterator[str]:
    columns = ranking.columns(state, trials)
    yield '<div class="table"><table><tr>'
    yield from (f"<th{cell_class(column)}>{text(column.head)}" for column in columns)
    for row in range(len(trials)):
        yield "<tr>" + "".join(f"<td{cell_class(c)}>{text(c.cells[row])}" for c in columns)
    yield "</table></div>"


def _colour(state: State, rung: int, *, is_best: bool = False) -> str:
    share = rung / state.top if state.top else 1
    return f'class="trial{" best" * is_best}" style="--far: {share:.2f}"'


def _look(state: State, trial: Trial, leader: Trial) -> str:
    """Open the group of a trial's shapes, with its colour and its tooltip."""
    last = trial.last
    rung = state.top if state.status(trial) == "finished" else max(trial.results, default=0)
    colour = _colour(state, rung, is_best=trial is leader and state.best is not None)
    result = f", {last.value:.6g} after {counted(last.steps, 'step')}" if last else ""
    params = " ".join(f"{name}={value}" for name, value in trial.params.items())
    title = f"Trial {trial.number}, {state.status(trial)}{result}: {params}"
    return f"<g {colour}><title>{text(title)}</title>"


def _key(state: State) -> str:
    names = [counted(steps, "step") if steps else "to the end" for steps in state.options.rungs]
    dots = [f"<span {_colour(state, k)}>&#9679;</span> {name}" for k, name in enumerate(names)]
    dots.append(f"<span {_colour(state, 0, is_best=True)}>&#9679;</span> the best")
    return (
        f"<p>{' &ensp; '.join(dots)} &ensp; &times; failed &ensp; &#9651; diverged. Compare only "
        "values of one colour. Point at a trial for its parameters.</p>"
    )


def _curves(state: State, folder: Path, looks: list[tuple[Trial, str]]) -> Iterator[str]:
    metric, most = state.options.metric, max(_ALL_POINTS // len(looks), _FEWEST_POINTS)
    curves, unread = [], []
    for trial, _ in looks:
        curve = Curve()
        with contextlib.suppress(OSError, ValueError):
            curve = read_metric(trial_folder(folder, trial.number), metric).metric
        told = [result for result in trial.results.values() if not result.error]
        if told and not len(curve.steps):
            curve = Curve(np.array([r.steps for r in told]), np.array([r.value for r in told]))
            unread.append(trial.number)
        kept = np.linspace(0, len(curve.steps) - 1, min(len(curve.steps), most), dtype=int)
        curves.append(Curve(curve.steps[kept], curve.values[kept]))
    end = max(int(curve.steps.max(initial=1)) for curve in curves)
    x = Axis(0, end, (LEFT, WIDE[0] - RIGHT), is_log=False)
    y = _ValueAxis(state, np.concatenate([curve.values for curve in curves]), *WIDE)
    yield f'<figure class="wide"><figcaption>{text(metric)}{y.note}</figcaption>'
    yield from (*charts.frame(metric, charts.step_ticks(x, WIDE[0]), *WIDE, "steps"), *y.grid())
    for (_, look), curve in zip(looks, curves, strict=True):
        if points := list(zip(x(curve.steps), y(curve.values), strict=True)):
            line = f'<path class="line" d="{charts.path(points)}"/>'
            yield f"{look}{line}{_dot(*points[-1], 2.5)}</g>"
    yield "</svg>"
    if unread:
        yield (
            f"<p>The journal is missing or damaged for {counted(len(unread), 'trial')}, such as "
            f"trial {min(unread)}. Their curves join only their results at the rungs.</p>"
        )
    yield "</figure>"


def _against(state: State, name: str, looks: list[tuple[Trial, str]]) -> Iterator[str]:
    each, pixels = state.options.space.ranges[name], (LEFT + 8, NARROW[0] - RIGHT)
    place: Callable[[str], float]
    if isinstance(each, Choices):
        x, place, note = Axis(0, 1, pixels, is_log=False), each.place, ""
        shown = each.texts[:: len(each.texts) // 11 + 1]
        room = 60 // len(shown)  # in characters
        ticks = [(place(t), t if len(t) <= room else t[: room - 1] + "…") for t in shown]
    else:
        x, place = Axis(each.low, each.high, pixels, is_log=each.is_log), float
        note = " <small>log scale</small>" * each.is_log
        ticks = [(tick, charts.label(tick, 12)) for tick in x.ticks(6, int(each.is_integer))]
    told = [(trial, look, trial.last.value) for trial, look in looks if trial.last]
    values = np.array([value for *_, value in told])
    y, metric = _ValueAxis(state, values, *NARROW), text(state.options.metric)
    yield f"<figcaption>{metric}{y.note} against {text(name)}{note}</figcaption>"
    yield from (*charts.frame(name, [(x([at])[0], t) for at, t in ticks], *NARROW, ""), *y.grid())
    lefts, best = x([place(trial.params[name]) for trial, *_ in told]), state.best
    for (trial, look, _), left, top in zip(told, lefts, y(values), strict=True):
        if mark := _MARKS.get(state.status(trial)):
            yield f'{look}<path class="not-finite" d="M{left:.1f} {top:.1f}{mark}"/></g>'
        else:
            yield f"{look}{_dot(left, top, 6 if trial is best else 4)}</g>"


def _dot(left: float, top: float, radius: float) -> str:
    return f'<circle class="few" cx="{left:.1f}" cy="{top:.1f}" r="{radius}"/>'


class _ValueAxis:
    """Places the metric. Its worse end has a lane for outliers, and one for what is not finite."""

    def __init__(self, state: State, values: Floats, width: int, height: int) -> None:
        sign, floor = -1 if state.options.maximize else 1, height - 2 * _LANE
        losses = np.sort(sign * values[np.isfinite(values)])
        self._width, self._has_values = width, len(losses) > 0
        kept = (sign * _without_outliers(losses)).tolist() if len(losses) else [0]
        kept += [best.last.value] if (best := state.best) and best.last else []
        low, high = min(kept), max(kept)
        pixels = (floor, 8 + 2 * _LANE) if sign > 0 else (floor - 2 * _LANE, 8)
        self._lanes = (8 + _LANE, 8) if sign > 0 else (floor - _LANE, floor)
        self._axis = Axis(low, high, pixels, is_log=low > 0 and high > 100 * low)
        self.note = " <small>log scale</small>" * self._axis.is_log

    def __call__(self, values: Floats) -> Floats:
        inside = values.clip(self._axis.low, self._axis.high)
        lanes = np.where(np.isfinite(values), *self._lanes)
        return np.where(inside == values, self._axis(inside), lanes)

    def grid(self) -> Iterator[str]:
        yield from charts.grid(self._axis, self._axis.ticks(6) * self._has_values, self._width)
        for at, name in zip(self._lanes, ("off scale", "no value"), strict=True):
            yield f'<text class="value" x="{LEFT - 8}" y="{at}">{name}</text>'


def _without_outliers(losses: Floats) -> Floats:
    """Cut the end of ascending losses, where it would flatten the rest.

    >>> _without_outliers(np.array([0.2, 0.3, 0.4, 0.9, 50, 1e20, 1e21, 1e22, 1e23, 1e24])).tolist()
    [0.2, 0.3, 0.4, 0.9]
    """
    good = float(abs(losses[[0, (len(losses) - 1) // 10]]).max()) or 1
    sane = losses[losses <= 1e6 * good]  # Most trials may have blown up.
    least, usual = sane[[0, 3 * len(sane) // 4]].tolist()
    return sane[sane <= usual + 3 * (usual - least)] if usual > least else sane
