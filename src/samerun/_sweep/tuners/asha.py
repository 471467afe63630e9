"""Which paused trial goes on: promoting ASHA (Li et al., MLSys 2020), and Hyper-Tune's delay."""

from __future__ import annotations

import math

from samerun._sweep.options import ETA
from samerun._sweep.state import Decision, State


def promotion(state: State, *, is_delayed: bool = False) -> Decision | None:
    """From the highest rung that has one, promote a trial in the best third of its results."""
    for rung in reversed(range(state.top)):
        results = state.ranked(rung)
        promoted = sum(state.trials[number].rung > rung for _, number in results)
        if is_delayed and len(results) < ETA * (promoted + 1):
            continue
        for trial in state.waiting(rung, among=len(results) // ETA):
            return Decision(trial.number, rung + 1, trial.params)
    return None


def delayed_promotion(state: State) -> Decision | None:
    """The same, but a rung never promotes more than a third of its results."""
    return promotion(state, is_delayed=True)


def last_promotion(state: State) -> Decision | None:
    """When nothing else is left to do, train the leader on until some trial is at the top rung."""
    if all(loss == math.inf for loss, _ in state.ranked(state.top)):
        for rung in reversed(range(state.top)):
            for trial in state.waiting(rung):
                return Decision(trial.number, rung + 1, trial.params)
    return None
