"""The searches, played on made-up losses with no process and no file."""

import math
import random
import statistics

import numpy as np
import pytest

from samerun._sweep import tuners
from samerun._sweep.options import Options
from samerun._sweep.state import Decision, Result, State
from samerun._sweep.tuners import hypertune

PLANE = "x=0:1", "y=0:1"


def options_for(search, trials, *, param=PLANE, steps=(1, 27), maximize=False, **others):
    fewest = steps[0] if tuners.SEARCHES[search].promote else None
    return Options(param, "loss", maximize, search, trials, fewest, steps[1], **others)


def bowl(params, steps):
    return (float(params["x"]) - 0.3) ** 2 + (float(params["y"]) - 0.7) ** 2


def noise(params, steps):
    """Losses that change their order at every rung, with ties and divergence."""
    draw = random.Random(f"{params}{steps}")
    return draw.choices([draw.random(), 0.25, math.nan, -math.inf, 1e34], [12, 2, 1, 1, 1])[0]


def play(state, loss):
    """Yield each decision and result before the state takes it, and None when all workers wait."""
    while True:
        while decision := tuners.ask(state):
            yield decision
            state.issue(decision)
        yield None
        if not state.open:
            return
        steps = state.options.rungs[state.open[0].rung]
        yield (result := Result(steps, loss(state.trials[state.open[0].trial].params, steps)))
        state.tell(result)


def finished(options, loss):
    state = State(options)
    list(play(state, loss))
    return state


def with_results(options, losses):
    """Return a state with trials that began at the given rungs: `{rung: [(x, loss), ...]}`."""
    state = State(options)
    for rung, results in losses.items():
        for x, loss in results:
            state.issue(Decision(len(state.trials), rung, {"x": repr(x)}))
            state.tell(Result(options.rungs[rung], loss))
    return state


@pytest.fixture
def no_model(monkeypatch):
    """Keep Hyper-Tune's promotions, but start trials at random rungs, which takes no forest."""

    def start(state):
        rung = random.Random(state.decisions).choice([0, 0, 0, 0, 1, state.top])
        return tuners.sampling.at_random(state)._replace(rung=min(rung, state.top))

    search = tuners.SEARCHES["hypertune"]._replace(start=start)
    monkeypatch.setitem(tuners.SEARCHES, "hypertune", search)


def plain_promotion(results, promoted, *, is_delayed, has_trials_left):
    """`results[rung]` maps a trial to its value, and `promoted[rung]` is a set of trials."""
    for rung in (2, 1, 0):
        count = len(results[rung])
        order = sorted((v, t) for t, v in results[rung].items() if math.isfinite(v))
        for place, (_, trial) in enumerate(order[: count // 3]):
            has_room = count >= 3 * (len(promoted[rung]) + 1)
            may_go = has_room or not is_delayed or (place == 0 and not has_trials_left)
            if trial not in promoted[rung] and may_go:
                return trial, rung + 1
    return None


@pytest.mark.usefixtures("no_model")
@pytest.mark.parametrize("search", ["asha", "hypertune"])
@pytest.mark.parametrize("parallel", [1, 3, 8])
def test_promotions_are_those_of_a_plain_reference(search, parallel):
    state = State(options_for(search, 100, parallel=parallel, seed=parallel))
    results, promoted = [{} for _ in range(4)], [set() for _ in range(4)]
    for event in play(state, noise):
        if isinstance(event, Result):
            results[state.open[0].rung][state.open[0].trial] = event.value
        elif len(state.open) < parallel:
            how = {"is_delayed": search == "hypertune", "has_trials_left": len(state.trials) < 100}
            is_old = event is not None and event.trial < len(state.trials)
            assert (event[:2] if is_old else None) == plain_promotion(results, promoted, **how)
            if is_old:
                promoted[event.rung - 1].add(event.trial)
    assert all(promoted[:3])


@pytest.mark.parametrize(
    ("search", "trials", "next_trial"), [("asha", 9, 3), ("hypertune", 9, 4), ("hypertune", 4, 3)]
)
def test_a_delayed_rung_holds_back_a_new_leader_until_the_last_trial(search, trials, next_trial):
    state = with_results(options_for(search, trials, param=PLANE[:1]), {0: [(0.1, 3), (0.2, 2)]})
    for number, rung, loss in [(2, 0, 1), (2, 1, 1), (3, 0, 0)]:
        state.issue(Decision(number, rung, {"x": f"0.{number + 1}"}))
        state.tell(Result(3**rung, loss))
    assert tuners.ask(state).trial == next_trial


@pytest.mark.parametrize("search", ["asha", "hypertune"])
@pytest.mark.parametrize("trials", [1, 2, 5])
def test_a_tiny_sweep_trains_its_best_trial_to_the_end(search, trials):
    state = finished(options_for(search, trials), bowl)
    assert state.best.last.steps == 27
    assert state.best.last.value == min(bowl(trial.params, 27) for trial in state.trials)


def test_the_first_brackets_follow_hyperbands_cycle():
    state = State(options_for("hypertune", 51, parallel=51))
    while decision := tuners.ask(state):
        state.issue(decision)
    assert [t.rung for t in state.trials] == [0] * 27 + [1] * 12 + [2] * 6 + [3] * 4 + [0] * 2


def two_rungs(first_loss, seed=0):
    """At the second rung the loss is x."""
    xs = [(n + 0.5) / 40 for n in range(40)]
    losses = {0: [(x, first_loss(x)) for x in xs[::2]], 1: [(x, x) for x in xs[1::2]]}
    return with_results(
        options_for("hypertune", 99, param=PLANE[:1], steps=(1, 3), seed=seed), losses
    )


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "least", "most"), [(1, 0.4, 0.6), (-1, 0, 0.05)])
def test_later_brackets_are_drawn_by_trust_over_steps(sign, least, most, monkeypatch):
    monkeypatch.setattr(hypertune, "_RANDOM_SHARE", 1)  # Only the rungs matter here.
    state, rungs = two_rungs(lambda x: sign * x), []
    low, high = hypertune.trust_by_rung(state)
    assert least < low < most
    for state.decisions in range(100, 200):
        rungs.append(hypertune.new_trial(state).rung)
    assert rungs.count(0) / 100 == pytest.approx(low / (low + high / 3), abs=0.1)


def test_proposals_follow_the_rung_that_is_trusted():
    state, xs = two_rungs(lambda x: -x), []
    for state.decisions in range(100, 115):
        xs.append(float(hypertune.new_trial(state).params["x"]))
    assert statistics.median(xs) < 0.2


def test_pending_trials_turn_proposals_away_and_leave_the_trust_alone(monkeypatch):
    monkeypatch.setattr(hypertune, "_RANDOM_SHARE", 0)
    xs = [(n + 0.5) / 40 for n in range(40)]
    options = options_for("hypertune", 99, param=PLANE[:1], steps=(1, 1), parallel=99)
    state = with_results(options, {0: [(x, min(abs(x - 0.25), abs(x - 0.75))) for x in xs]})
    valley = 0.25 if float(tuners.ask(state).params["x"]) < 0.5 else 0.75
    for n in range(-20, 20):
        state.issue(Decision(len(state.trials), 0, {"x": repr(valley + n / 199)}))
    assert abs(float(tuners.ask(state).params["x"]) - (1 - valley)) < 0.1
    state = two_rungs(lambda x: x)
    before = hypertune.trust_by_rung(state).tolist()
    state.issue(Decision(len(state.trials), 0, {"x": "0.01"}))
    assert hypertune.trust_by_rung(state).tolist() == before


@pytest.mark.parametrize(
    ("search", "trials"),
    [
        ("random", 20),
        ("asha", 40),
        pytest.param("tpe", 24, marks=pytest.mark.slow),
        pytest.param("hypertune", 48, marks=pytest.mark.slow),
    ],
)
def test_a_state_rebuilt_at_any_point_decides_the_same(search, trials):
    options = options_for(search, trials, param=(*PLANE, "n=logint:1:64", "act=a,b,c"), seed=3)
    events = list(play(State(options), noise))
    for count, event in enumerate(events):
        if not isinstance(event, Result):
            state = State(options)
            for earlier in filter(None, events[:count]):
                (state.tell if isinstance(earlier, Result) else state.issue)(earlier)
            hypertune._trees.cache_clear()  # noqa: SLF001 (A new driver has no cache.)
            assert tuners.ask(state) == event


@pytest.mark.parametrize(
    "search", ["grid", "random", "asha", "hypertune", pytest.param("tpe", marks=pytest.mark.slow)]
)
def test_each_setting_is_tried_once(search):
    options = options_for(search, 50, param=("n=int:1:4", "act=a,b,c"), parallel=2)
    tried = [(t.params["n"], t.params["act"]) for t in finished(options, noise).trials]
    assert sorted(tried) == [(n, act) for n in "1234" for act in "abc"]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(1, 9), (9, 9)])
@pytest.mark.parametrize(
    "values",
    [
        [0.0],
        [math.nan],
        [0.0, math.inf],
        [math.nan, math.inf, -math.inf, 1e34, 0.5, 0.25],
        [1.7e308, -1.7e308, 0.0, 5e-324],
    ],
    ids=str,
)
def test_hypertune_takes_any_losses_without_a_warning(values, steps):
    def loss(params, steps):
        return random.Random(str(params)).choice(values)

    state = finished(options_for("hypertune", 24, steps=steps, parallel=4), loss)
    finite = [value for value in values if math.isfinite(value)]
    assert len(state.trials) == 24
    assert (state.best and state.best.last.value) == min(finite, default=None)
    assert np.isfinite(hypertune.trust_by_rung(state)).all()


@pytest.mark.slow
@pytest.mark.parametrize("search", ["hypertune", "tpe"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_model_beats_random_search_beside_a_region_that_diverges(search, sign):
    def value(params, steps):
        return sign * (math.nan if float(params["x"]) > 0.7 else bowl(params, steps))

    def mean_log_loss(search):
        sweeps = (options_for(search, 40, seed=seed, maximize=sign < 0) for seed in range(5))
        return np.mean([np.log(sign * finished(each, value).best.last.value) for each in sweeps])

    assert mean_log_loss(search) < mean_log_loss("random") - math.log(2)


@pytest.mark.usefixtures("no_model")
@pytest.mark.parametrize("search", ["asha", "hypertune"])
@pytest.mark.parametrize("count", [15, pytest.param(600, marks=pytest.mark.slow)])
def test_no_trial_is_promoted_or_wins_after_its_checkpoint_was_dropped(search, count):
    dropped_early = 0
    for seed in range(count):
        draw = random.Random(seed)
        trials, steps = draw.randint(1, 45), (1, draw.choice([3, 9, 20, 81]))
        state = State(
            options_for(search, trials, steps=steps, parallel=draw.randint(1, 9), seed=seed)
        )
        dropped = set()
        for event in play(state, noise):
            if event is None:  # as the driver does
                dropped |= set(range(len(state.trials))) - state.needs_checkpoint(trials)
                dropped_early += len(dropped) if state.open else 0
            elif isinstance(event, Decision):
                assert event.trial not in dropped, f"seed {seed}"
        assert state.best is None or state.best.number not in dropped, f"seed {seed}"
    assert dropped_early
