"""Random numbers for a decision, and the searches that ignore all results: grid and random.

Two trials with the same parameters would be the same run, so no search tries a setting twice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from samerun._order.seeds import derive
from samerun._sweep.space import Params, Points
from samerun._sweep.state import Decision, State

_DRAWS = 100


def uniform(state: State, purpose: str, rows: int, columns: int) -> Points:
    """Return numbers in [0, 1) that depend on the seed and the decision's number alone."""
    data = derive(f"sweep:{purpose}", state.options.seed, state.decisions, size=8 * rows * columns)
    whole = np.frombuffer(data, "<u8").reshape(rows, columns) >> np.uint64(11)
    return np.asarray(whole / 2.0**53, np.float64)


def untried(state: State, proposals: Iterable[Params] = ()) -> Params:
    """Return the first proposal that is new, or else a random setting that is."""
    space = state.options.space
    drawn = map(space.params, uniform(state, "setting", _DRAWS, len(space.ranges)))
    for params in itertools.chain(proposals, drawn, map(space.setting, range(space.size or 0))):
        if not state.has_tried(params):
            return params
    raise ValueError("The ranges are too narrow for so many different trials. Lower --trials.")


def at_random(state: State) -> Decision:
    return Decision(len(state.trials), 0, untried(state))


def next_in_grid(state: State) -> Decision:
    return Decision(len(state.trials), 0, state.options.space.setting(len(state.trials)))
