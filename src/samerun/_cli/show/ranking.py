"""A sweep in words and as JSON: its trials, best first, and the command that repeats the winner."""

from __future__ import annotations

import math
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from samerun._cli.show import table
from samerun._cli.show.table import Column
from samerun._cli.terminal import printable
from samerun._sweep.log import DecisionLog, trial_folder
from samerun._sweep.space import typed
from samerun._sweep.state import State, Trial


def as_json(log: DecisionLog, folder: Path) -> dict[str, object]:
    state, best = log.state, None
    if (winner := state.best) is not None:
        place = str(trial_folder(folder.absolute(), winner.number))
        best = _row(state, winner) | {"folder": place, "command": command_for(state, winner)}
    return {"trials": [_row(state, trial) for trial in state.trials], "best": best}


def command_for(state: State, trial: Trial) -> list[str]:
    """Return the command that runs a trial alone. The launcher fixes the number of threads."""
    launch = [sys.executable, "-m", "samerun", "launch", "-n", "1"]
    return [*launch, *state.options.command_for(trial.params)]


def report(log: DecisionLog, folder: Path, most_trials: int | None = None) -> Iterator[str]:
    state = log.state
    width = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns
    yield from table.lines(columns(state, state.ranking()[:most_trials]), width)
    if best := state.best:
        yield shlex.join(command_for(state, best))


def columns(state: State, trials: Sequence[Trial]) -> list[Column]:
    found = [
        Column("Trial", [str(trial.number) for trial in trials], is_numeric=True),
        Column("State", list(map(state.status, trials))),
        Column("Steps", [f"{t.last.steps:,}" if t.last else "" for t in trials], is_numeric=True),
        Column(
            state.options.metric, [f"{t.last.value:.6g}" if t.last else "" for t in trials], True
        ),
        *(Column(name, [t.params[name] for t in trials]) for name in state.options.space.ranges),
    ]
    return [Column(printable(head), list(map(printable, cells)), n) for head, cells, n in found]


def _row(state: State, trial: Trial) -> dict[str, object]:
    last = trial.last
    return {
        "number": trial.number,
        "params": {name: typed(text) for name, text in trial.params.items()},
        "steps": last.steps if last else 0,
        "value": last.value if last and math.isfinite(last.value) else None,
        "state": state.status(trial),
        "error": (last and last.error) or None,
    }
