"""The decision log: its golden fixture, a kill at any byte, and damage."""

import codecs
import json
import math

import pytest

from samerun._sweep import log as decision_log
from samerun._sweep import tuners
from samerun._sweep.log import FILE_NAME
from samerun._sweep.options import Options
from samerun._sweep.state import Result, State

from harness import TESTS

GOLDEN = TESTS / "golden/sweep-v1"
SAVED = (GOLDEN / FILE_NAME).read_bytes()


def read(folder, content):
    (folder / FILE_NAME).write_bytes(content)
    return decision_log.read(folder)


def test_the_golden_log_opens_whole():
    log = decision_log.read(GOLDEN)
    state, best = log.state, log.state.best
    assert (log.is_finished, state.budgets, state.options.rungs) == (True, [6, 9], [10, 30, 90])
    assert (best.number, best.params) == (0, {"lr": "0.007417", "width": "8", "does": "train"})
    assert best.last == (90, 0.39715433679521084, True, "")
    assert [(trial.number, state.status(trial)) for trial in state.ranking()] == [
        *((number, "finished") for number in (0, 7)),
        *((number, "paused") for number in (4, 1, 8)),
        *((number, "diverged") for number in (2, 3, 5, 6)),
    ]


def test_after_a_kill_at_any_point_the_same_lines_follow(tmp_path):
    """The fixture's search is ASHA, so this also holds its draws and its clock fixed."""
    whole = decision_log.read(GOLDEN).state
    for size in [*range(SAVED.index(b"\n"), len(SAVED), 97), len(SAVED) - 1]:
        log = read(tmp_path, SAVED[:size])
        log.take_over(lambda: None)
        while not (log.is_finished and log.state.budgets == whole.budgets):
            if log.is_finished:
                log.extend(whole.budgets[-1])
            elif decision := tuners.ask(log.state):
                log.issue(decision)
            elif log.state.open:
                segment = log.state.open[0]
                log.tell(whole.trials[segment.trial].results[segment.rung])
            else:
                log.finish()
        assert (tmp_path / FILE_NAME).read_bytes() == SAVED


def test_results_are_told_by_virtual_end_and_then_by_order_of_issue():
    """Against a clock that ticks one step at a time."""
    log, lines = decision_log.read(GOLDEN), SAVED.splitlines()
    rungs, granted, left = log.state.options.rungs, {}, {}
    for line in map(json.loads, lines):
        if line["event"] == "segment":
            left[line["trial"]] = rungs[line["rung"]] - granted.get(line["trial"], 0)
            granted[line["trial"]] = rungs[line["rung"]]
            assert len(left) <= log.state.options.parallel
        elif line["event"] == "result":
            while 0 not in left.values():
                left = {trial: steps - 1 for trial, steps in left.items()}
            assert line["trial"] == next(trial for trial, steps in left.items() if steps == 0)
            del left[line["trial"]]
    assert (len(granted), left) == (9, {})


def test_the_runner_up_keeps_its_checkpoint_while_the_leader_may_diverge():
    state = State(Options(("x=0:1",), "val", False, "asha", 3, 1, 3))
    for value in 0.3, 0.1, 0.2, math.nan:
        while decision := tuners.ask(state):
            state.issue(decision)
        kept = state.needs_checkpoint(3)
        state.tell(Result(1, value))
    assert tuners.ask(state).trial == 2
    assert 2 in kept


def test_an_editors_line_ends_and_byte_order_mark_change_nothing(tmp_path):
    log = read(tmp_path, codecs.BOM_UTF8 + SAVED.replace(b"\n", b"\r\n") + b"\r\n")
    log.take_over(lambda: None)
    assert (tmp_path / FILE_NAME).read_bytes() == SAVED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"format": 1', b'"format": 2', "has format 2, but this version of samerun reads up to"),
        (b'"seed": 0', b'"sed": 0', "line 1 is damaged"),
        (b'"segment", "trial": 1,', b'"segment", "trial": 0,', "line 3 is damaged"),
        (b'"segment", "trial": 1,', b'"segment", "trial": 7,', "line 3 is damaged"),
        (b'"result", "trial": 0', b'"result", "trial": 1', "line 5 is damaged"),
        (b'"value": ', b'"value": x', "line 5 is damaged"),
        (SAVED, b"", "is empty"),
    ],
    ids=range(7),
)
def test_damage_is_named(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, SAVED.replace(old, new, 1))
