"""Which paused trial goes on: promoting ASHA (Li et al., MLSys 2020), and Hyper-Tune's delay."""

from __future__ import annotations

import math

from samerun._sweep.options import ETA
from samerun._sweep.state import Decision, State


def promotion(state: State, *, is_delayed: bool = False) -> Decision | None:
    """From the highest rung that has one, promote a trial in the best third of its results."""
    for rung in reversed(range(state.top)):
        results = state.ranked(rung)
        among = len(results) // ETA
        if is_delayed and among <= sum(state.trials[number].rung > rung for _, number in results):
            among = 0 if state.may_start_trial else min(among, 1)
        for trial in state.waiting(rung, among):
            return Decision(trial.number, rung + 1, trial.params)
    return None


def delayed_promotion(state: State) -> Decision | None:
    """The same, but a rung waits for more results before it promotes more than a third of them.

    Unlike in the paper, a rung's best trial does not wait once the last trial has started. Else a
    small sweep would spend its promotions on its first trials, and those that the model has chosen
    could not win.
    """
    return promotion(state, is_delayed=True)


def last_promotion(state: State) -> Decision | None:
    """When nothing else is left to do, train the leader on until some trial is at the top rung."""
    if all(loss == math.inf for loss, _ in state.ranked(state.top)):
        for rung in reversed(range(state.top)):
            for trial in state.waiting(rung):
                return Decision(trial.number, rung + 1, trial.params)
    return None
