"""Hyper-Tune's new trials (Li et al., VLDB 2022): which parameters, and which first rung.

Each rung has a random forest from parameters to losses. A rung is trusted as far as its forest
orders the results of the highest rung well. The forests, weighted by that trust, propose the
parameters, and the trust for each step decides at which rung the new trial first reports.
"""

from __future__ import annotations

import functools
import math
import statistics
from typing import Any

import numpy as np

from samerun._errors import import_extra
from samerun._order.seeds import derived_seed
from samerun._sweep.options import ETA
from samerun._sweep.space import Points
from samerun._sweep.state import Decision, State
from samerun._sweep.tuners.sampling import uniform, untried

_RANDOM_SHARE = 0.3
_FEWEST_RESULTS = 6  # of the rung by which the others are judged
_FOLDS = 5
_CANDIDATES = 1000
_NORMAL = statistics.NormalDist()


def new_trial(state: State) -> Decision:
    explores, bracket = uniform(state, "hypertune", 1, 2)[0]
    trust = _trust(state)
    proposals = () if explores < _RANDOM_SHARE or trust is None else _proposals(state, trust)
    params = untried(state, map(state.options.space.params, proposals))
    return Decision(len(state.trials), _first_rung(state, trust, bracket), params)


def _first_rung(state: State, trust: Points | None, draw: float) -> int:
    rungs = state.top + 1
    if trust is None or len(trust) < rungs:
        sizes = [math.ceil(rungs / (rungs - k) * ETA ** (rungs - 1 - k)) for k in range(rungs)]
        return int(np.cumsum(sizes).searchsorted(len(state.trials) % sum(sizes), "right"))
    shares = np.cumsum(trust / np.array(state.options.rungs))
    return int(shares.searchsorted(draw * shares[-1], "right"))


def _data(state: State, rung: int) -> tuple[Points, Points]:
    ranked = state.ranked(rung)
    points = state.options.space.points([state.trials[number].params for _, number in ranked])
    losses = np.array([loss for loss, _ in ranked])
    ranks = (losses.searchsorted(losses, "left") + losses.searchsorted(losses, "right")) / 2
    return points, (ranks - ranks.mean()) / (ranks.std() or 1) if len(ranks) else ranks


def _trust(state: State) -> Points | None:
    full = [rung for rung in range(state.top + 1) if len(state.ranked(rung)) >= _FEWEST_RESULTS]
    if not full or not all(state.ranked(rung) for rung in range(full[-1])):
        return None
    points, losses = _data(state, full[-1])
    predictions = [_predict(state, *_data(state, rung), points)[0] for rung in range(full[-1])]
    held_out = np.empty(len(losses))
    for fold in range(_FOLDS):
        is_out = np.arange(len(losses)) % _FOLDS == fold
        held_out[is_out] = _predict(state, points[~is_out], losses[~is_out], points[is_out])[0]
    in_order = [
        np.mean((each[:, None] < each) == (losses[:, None] < losses))
        for each in (*predictions, held_out)
    ]
    cubed: Points = np.array(in_order) ** 3
    return cubed / float(cubed.sum())


def _proposals(state: State, trust: Points) -> Points:
    space = state.options.space
    candidates = uniform(state, "candidates", _CANDIDATES, len(space.ranges))
    mean = variance = np.zeros(len(candidates))
    best = 0.0
    for rung, weight in enumerate(trust):
        points, losses = _data(state, rung)
        pending = [state.trials[each.trial].params for each in state.open if each.rung == rung]
        points = np.concatenate([points, space.points(pending)])
        losses = np.concatenate([losses, [np.median(losses)] * len(pending)])
        means, variances = _predict(state, points, losses, candidates)
        mean, variance = mean + weight * means, variance + weight**2 * variances
        best += weight * losses.min()
    deviation = np.sqrt(variance) + 1e-9
    z = (best - mean) / deviation
    improvement = deviation * (z * np.vectorize(_NORMAL.cdf)(z) + np.vectorize(_NORMAL.pdf)(z))
    return candidates[np.argsort(-improvement, kind="stable")]


def _predict(state: State, points: Points, losses: Points, at: Points) -> tuple[Points, Points]:
    seed = derived_seed("sweep:forest", state.options.seed) % 2**32
    forest = _forest(points.tobytes(), losses.tobytes(), seed)
    by_tree = np.array(
        [tree.predict(at.astype(np.float32), check_input=False) for tree in forest.estimators_]
    )
    return by_tree.mean(0), by_tree.var(0)


@functools.lru_cache(maxsize=64)
def _forest(points: bytes, losses: bytes, seed: int) -> Any:
    ensemble = import_extra("sklearn.ensemble", "sweep", "--search hypertune")
    forest = ensemble.RandomForestRegressor(
        10, max_features=5 / 6, min_samples_leaf=3, random_state=seed
    )
    targets = np.frombuffer(losses)
    return forest.fit(np.frombuffer(points).reshape(len(targets), -1), targets)
