"""Hyper-Tune's new trials (Li et al., VLDB 2022): which parameters, and which first rung.

Each rung has a random forest from parameters to losses. A rung is trusted as far as its forest
orders the results of the highest rung well. The forests, weighted by that trust, propose the
parameters, and the trust for each step decides at which rung the new trial first reports. The
delayed promotion is in `asha`.

A new trial fits about four forests, of 10 ms each. The others come from a cache.
"""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from typing import Any

import numpy as np

from samerun._errors import import_extra
from samerun._order.seeds import derived_seed
from samerun._sweep.options import ETA
from samerun._sweep.space import Params, Points
from samerun._sweep.state import Decision, State
from samerun._sweep.tuners.sampling import uniform, untried

_RANDOM_SHARE = 0.3
_FEWEST_RESULTS = 6  # of the rung by which the others are judged
_FOLDS = 5
_MOST_SETTINGS = 4096  # A space that has no more is scored in full.
_DRAWS = 250  # of candidates from anywhere, and again of those near the leaders
_LEADERS = 5
_NEAR = 0.2  # as a share of each range
_NORMAL = statistics.NormalDist()


def new_trial(state: State) -> Decision:
    explores, bracket = uniform(state, "hypertune", 1, 2)[0]
    trust = trust_by_rung(state)
    proposals = _proposals(state, trust) if len(trust) and explores >= _RANDOM_SHARE else []
    rung = _first_rung(state, trust, bracket)
    return Decision(len(state.trials), rung, untried(state, proposals))


def trust_by_rung(state: State) -> Points:
    """Return the paper's theta, for the rungs up to the highest that has six results.

    The paper waits for results at the top rung, which a small sweep gets only at its end. We follow
    Syne Tune in this, and the authors' code in taking the cubed share of pairs in the right order.
    """
    counts = itertools.takewhile(bool, (len(state.ranked(rung)) for rung in range(state.top + 1)))
    full = [rung for rung, count in enumerate(counts) if count >= _FEWEST_RESULTS]
    if not full:
        return np.empty(0)
    points, losses = _results(state, full[-1])
    predictions = [_predict(state, *_results(state, rung), points)[0] for rung in range(full[-1])]
    held_out = np.empty(len(losses))  # The judge's own forest must not have seen what it orders.
    for fold in range(_FOLDS):
        is_out = np.arange(len(losses)) % _FOLDS == fold
        held_out[is_out] = _predict(state, points[~is_out], losses[~is_out], points[is_out])[0]
    better, worse = np.nonzero(losses[:, None] < losses)
    signs = np.array([np.sign(each[worse] - each[better]) for each in (*predictions, held_out)])
    # A tie counts half. So does one pair more, so that no trust is zero or undefined.
    cubed: Points = (0.5 + signs.sum(1) / (len(better) + 1) / 2) ** 3
    return cubed / float(cubed.sum())


def _first_rung(state: State, trust: Points, draw: float) -> int:
    """Follow Hyperband's cycle until two rungs can be compared, then draw by trust over steps.

    The paper follows the cycle three times. With four rungs, that is 147 trials and the steps of 25
    full ones, and on recorded learning curves even one whole cycle finds worse winners.
    """
    if len(trust) < 2:
        rungs = state.top + 1
        sizes = [math.ceil(rungs / (rungs - k) * ETA ** (state.top - k)) for k in range(rungs)]
        return int(np.cumsum(sizes).searchsorted(len(state.trials) % sum(sizes), "right"))
    shares = np.cumsum(trust / np.array(state.options.rungs[: len(trust)]))
    return int(shares[:-1].searchsorted(draw * shares[-1], "right"))


def _proposals(state: State, trust: Points) -> list[Params]:
    """Return the candidates, by falling expected improvement under the ensemble of the rungs."""
    space, candidates = state.options.space, _candidates(state)
    at = space.points(candidates)  # where they would really run, after rounding
    mean = variance = np.zeros(len(at))
    best = 0.0
    for rung, weight in enumerate(trust):
        points, losses = _results(state, rung)
        # Pending trials count as middling, so that parallel workers do not all try one spot.
        pending = [state.trials[each.trial].params for each in state.open if each.rung == rung]
        points = np.concatenate([points, space.points(pending)])
        losses = np.concatenate([losses, [np.median(losses)] * len(pending)])
        means, variances = _predict(state, points, losses, at)
        mean, variance = mean + weight * means, variance + weight**2 * variances
        best += weight * losses.min()
    deviation = np.sqrt(variance) + 1e-9
    z = (best - mean) / deviation
    improvement = deviation * [each * _NORMAL.cdf(each) + _NORMAL.pdf(each) for each in z.tolist()]
    # A forest is flat in places, so ties are common.
    order = np.lexsort((uniform(state, "ties", len(at), 1)[:, 0], mean, -improvement))
    return [candidates[index] for index in order]


def _candidates(state: State) -> list[Params]:
    space = state.options.space
    if space.size and space.size <= _MOST_SETTINGS:
        return [space.setting(number) for number in range(space.size)]
    anywhere, moves = np.split(uniform(state, "candidates", 2 * _DRAWS, len(space.ranges)), 2)
    leaders = space.points([trial.params for trial in state.ranking()[:_LEADERS]])
    near = np.resize(leaders, moves.shape) + _NEAR * (2 * moves - 1)
    return [space.params(point) for point in (*anywhere, *near.clip(0, 1))]


def _results(state: State, rung: int) -> tuple[Points, Points]:
    """Return a rung's points and losses, the latter capped and then scaled to mean 0, deviation 1.

    The cap is the median of the different losses. It removes those that have diverged, and leaves
    the forest to spend its splits on the better half.
    """
    ranked = state.ranked(rung)
    points = state.options.space.points([state.trials[number].params for _, number in ranked])
    losses = np.array([loss for loss, _ in ranked])
    levels = np.unique(losses)
    if len(levels) < 3:  # The median may be infinite, or zero.
        losses = levels.searchsorted(losses).astype(float)
    else:
        losses = np.minimum(losses, levels[len(levels) // 2])
        losses /= np.abs(losses).max()  # Their squares could overflow.
    return points, (losses - losses.mean()) / (losses.std() or 1)


def _predict(state: State, points: Points, losses: Points, at: Points) -> tuple[Points, Points]:
    """Return the mean and the variance over the trees of a forest that is fitted to the losses."""
    seed = derived_seed("sweep:forest", state.options.seed) % 2**32
    trees, inputs = _trees(points.tobytes(), losses.tobytes(), seed), at.astype(np.float32)
    by_tree = np.array([tree.predict(inputs, check_input=False) for tree in trees])
    return by_tree.mean(0), by_tree.var(0)


@functools.lru_cache(maxsize=64)
def _trees(points: bytes, losses: bytes, seed: int) -> Any:
    """The paper's leaves hold three results. Ours hold one at first, or few trees would split."""
    targets = np.frombuffer(losses)
    forest = import_extra("sklearn.ensemble", "sweep", "--search hypertune").RandomForestRegressor(
        10, max_features=5 / 6, min_samples_leaf=3 if len(targets) >= 12 else 1, random_state=seed
    )
    return forest.fit(np.frombuffer(points).reshape(len(targets), -1), targets).estimators_
