"""One search of a table, by samerun or by Optuna, with the same workers, rungs and budget.

Each yields the steps spent and the leader's row, after every result. No segment starts that would
exceed the budget, and those that are open by then are finished.
"""

import heapq
import math

import numpy as np
import optuna

from samerun._sweep import tuners
from samerun._sweep.options import ETA, Options
from samerun._sweep.state import Result, State
from searching.curves import Ranges, Rows

FULL_TRIALS = 40


def options_for(table, search, seed, hides_rows=False):
    """Return the defaults of `samerun sweep`, with a trial for each row."""
    fewest = math.ceil(table.steps / ETA**3) if tuners.SEARCHES[search].promote else None
    options = Options((), "loss", False, search, len(table.points), fewest, table.steps, seed)
    vars(options)["space"] = (Ranges if hides_rows else Rows)(table)  # for the cached property
    return options


def by_samerun(table, search, seed, hides_rows):
    options = options_for(table, search, seed, hides_rows)
    state, steps_left, spent = State(options), FULL_TRIALS * table.steps, 0

    def length(number, rung):
        last = state.trials[number].last if number < len(state.trials) else None
        return options.rungs[rung] - (last.steps if last else 0)

    while True:
        while steps_left > 0 and (decision := tuners.ask(state)):
            steps_left -= length(decision.trial, decision.rung)
            if steps_left >= 0:
                row = options.space.row_for(decision.params)
                state.issue(decision._replace(params=options.space.setting(row)))
                options.space.is_tried[row] = True
        if not state.open:
            return
        _, _, number, rung = state.open[0]
        spent, steps = spent + length(number, rung), options.rungs[rung]
        state.tell(Result(steps, table.losses[int(state.trials[number].params["row"]), steps - 1]))
        yield spent, int((state.best or state.trials[0]).params["row"])


class _TPEOnRows(optuna.samplers.TPESampler):
    """TPE moves each proposal to its row, so that it learns from the values that really ran."""

    def __init__(self, rows, seed, **options):
        super().__init__(seed=seed, **options)
        self._rows, self._first_draws = rows, np.random.default_rng(seed)
        self.ranges = dict.fromkeys(rows.ranges, optuna.distributions.FloatDistribution(0, 1))
        self.row = None

    def infer_relative_search_space(self, study, trial):
        return self.ranges

    def sample_relative(self, study, trial, search_space):
        proposal = super().sample_relative(study, trial, search_space)  # empty for its first trials
        point = [proposal.get(name, self._first_draws.random()) for name in self.ranges]
        self.row = self._rows.nearest(point)
        self._rows.is_tried[self.row] = True
        point = self._rows.points([self._rows.setting(self.row)])[0]
        return dict(zip(self.ranges, point.tolist(), strict=True))


def by_optuna(table, seed):
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options = options_for(table, "hypertune", seed)
    rows, rungs = options.space, options.rungs
    sampler = _TPEOnRows(rows, seed, multivariate=True, constant_liar=True)
    pruner = optuna.pruners.HyperbandPruner(rungs[0], rungs[-1], ETA)
    # The name decides each trial's bracket.
    study = optuna.create_study(study_name=f"seed {seed}", sampler=sampler, pruner=pruner)
    running, latest, steps_left, spent, now = [], {}, FULL_TRIALS * table.steps, 0, 0

    def train(trial, row, rung):
        nonlocal steps_left
        length = rungs[rung] - (rungs[rung - 1] if rung else 0)
        steps_left -= length
        if steps_left >= 0:
            heapq.heappush(running, (now + length, -steps_left, length, trial, row, rung))

    while True:
        while steps_left > 0 and len(running) < options.parallel and not rows.is_tried.all():
            train(study.ask(sampler.ranges), sampler.row, 0)
        if not running:
            return
        now, _, length, trial, row, rung = heapq.heappop(running)
        spent, loss = spent + length, float(table.losses[row, rungs[rung] - 1])
        trial.report(loss, rungs[rung])  # The pruner acts at no other step.
        if rungs[rung] == table.steps:
            study.tell(trial, loss)
        elif loss == math.inf or trial.should_prune():
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            train(trial, row, rung + 1)
        latest[row] = loss == math.inf, -rung, loss
        yield spent, min(latest, key=latest.get)
