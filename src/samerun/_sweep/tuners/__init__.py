"""The searches. `ask` is a pure function of the state, so a tuner has nothing of its own to save.

To add one, write a function that starts a new trial, and list it in `SEARCHES`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from samerun._sweep.state import Decision, State
from samerun._sweep.tuners import asha, hypertune, sampling, tpe


class Search(NamedTuple):
    start: Callable[[State], Decision]
    promote: Callable[[State], Decision | None] | None = None
    """None if every trial is trained to the end, so that there is only one rung."""
    library: str | None = None
    """The module of the `sweep` extra that it needs."""


SEARCHES = {
    "grid": Search(sampling.next_in_grid),
    "random": Search(sampling.at_random),
    "asha": Search(sampling.at_random, asha.promotion),
    "hypertune": Search(hypertune.new_trial, asha.delayed_promotion, "sklearn"),
    "tpe": Search(tpe.new_trial, None, "optuna"),
}


def ask(state: State) -> Decision | None:
    """Return what a free virtual worker does next, or None if all are busy or must wait."""
    if len(state.open) >= state.options.parallel:
        return None
    search = SEARCHES[state.options.search]
    if search.promote and (promotion := search.promote(state)):
        return promotion
    if state.may_start_trial:
        return search.start(state)
    return None if state.open else asha.last_promotion(state)
