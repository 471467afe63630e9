"""Optuna's TPE sampler. Each decision builds a new study from the state, with a seed of its own."""

from __future__ import annotations

from typing import Any

from samerun._errors import import_extra
from samerun._order.seeds import derived_seed
from samerun._sweep.space import Choices, Params, Space
from samerun._sweep.state import Decision, State
from samerun._sweep.tuners.sampling import untried


def load_optuna(purpose: str) -> Any:
    optuna = import_extra("optuna", "sweep", purpose)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


def new_trial(state: State) -> Decision:
    optuna, space = load_optuna("--search tpe"), state.options.space
    seed = derived_seed("sweep:tpe", state.options.seed, state.decisions) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True))
    ranges, states = distributions(space), optuna.trial.TrialState
    for trial in state.trials:
        # A failed trial counts as the worst. TPE would not see it at all in the state FAIL.
        value = None if trial.last is None else state.loss(trial.last)
        study.add_trial(
            optuna.trial.create_trial(
                state=states.RUNNING if value is None else states.COMPLETE,
                value=value,
                params=optuna_params(space, trial.params),
                distributions=ranges,
            )
        )
    asked = study.ask(ranges).params
    point = space.points([{name: str(value) for name, value in asked.items()}])[0]
    return Decision(len(state.trials), 0, untried(state, [space.params(point)]))


def distributions(space: Space) -> dict[str, Any]:
    kinds, found = load_optuna("Optuna's ranges").distributions, {}
    for name, each in space.ranges.items():
        if isinstance(each, Choices):
            found[name] = kinds.CategoricalDistribution(each.texts)
        else:
            kind = kinds.IntDistribution if each.is_integer else kinds.FloatDistribution
            found[name] = kind(each.low, each.high, log=each.is_log)
    return found


def optuna_params(space: Space, params: Params) -> dict[str, object]:
    return {
        name: params[name] if isinstance(each, Choices) else type(each.low)(params[name])
        for name, each in space.ranges.items()
    }
