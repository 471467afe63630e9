import json
import math

import pytest


def test_world_size_and_time_are_not_differences(cli, make_run):
    edits = {3: {"loss": math.nan}}
    a, b = make_run(range(5), edits, world_size=1), make_run(range(5), edits, world_size=3)
    code, out, _ = cli("diff", a, b / "journal.jsonl")
    assert code == 0
    assert "The runs are the same" in out
    assert "steps 0 to 4" in out


@pytest.mark.parametrize(
    ("edit", "what", "words", "cause"),
    [
        ({"samples": "f", "data": "f", "loss": 9.0}, "samples", "sample order", "shuffle"),
        ({"data": "f", "loss": 9.0, "gradient": "f"}, "data", "data", "transform"),
        ({"loss": math.nextafter(0.25, 1), "gradient": "f"}, "loss", "loss", "optimizer"),
        ({"loss": math.nan}, "loss", "loss", "optimizer"),
        ({"gradient": "f"}, "gradient", "gradient", "backward pass"),
    ],
)
def test_the_first_step_and_its_first_cause_are_named(cli, make_run, edit, what, words, cause):
    a, b = make_run(range(6)), make_run(range(6), {3: edit, 4: {"samples": "e"}})
    code, out, _ = cli("diff", a, b)
    assert code == 1
    assert out.startswith(f"The runs part at step 3, in {words}.")
    assert cause in out
    code, out, _ = cli("diff", a, b, "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert (code, report["same"], report["equal_steps"]) == (1, False, 3)
    assert (report["difference"]["step"], report["difference"]["what"]) == (3, what)


def test_a_loss_that_differs_from_the_start_points_to_the_weights(cli, make_run):
    code, out, _ = cli(
        "diff", make_run([0], {0: {"loss": 0.0}}), make_run([0], {0: {"loss": -0.0}})
    )
    assert code == 1
    assert "initial weights" in out


def test_other_conditions_are_the_likely_cause(cli, make_run):
    a, b = make_run(range(3)), make_run(range(3), {1: {"gradient": "f"}}, threads=4)
    assert "Likely cause: the runs differ in threads" in cli("diff", a, b)[1]
    assert json.loads(cli("diff", a, b, "--json")[1])["conditions"] == {"threads": [1, 4]}


def test_a_condition_that_one_run_has_left_at_its_default_is_a_cause_too(cli, make_run):
    a, b = make_run(range(3)), make_run(range(3), {1: {"gradient": "f"}}, summation="pairwise")
    assert f"summation is ordered in {a} and pairwise in {b}." in cli("diff", a, b)[1]


def test_other_conditions_alone_are_a_note(cli, make_run):
    code, out, _ = cli("diff", make_run(range(3)), make_run(range(3), threads=4))
    assert code == 0
    assert "Conditions differ: threads is 1 in" in out


def test_conditions_from_after_the_parting_are_not_blamed(cli, make_run):
    a, b = make_run(range(6)), make_run(range(3), {2: {"gradient": "f"}})
    with (b / "journal.jsonl").open("a") as file:
        file.write((make_run(range(3, 6), start=3, threads=4) / "journal.jsonl").read_text())
    assert json.loads(cli("diff", a, b, "--json")[1])["conditions"] == {}


def test_unequal_runs_are_compared_where_they_overlap(cli, make_run):
    a, b = make_run(range(5), end=5), make_run(range(2, 9), start=2)
    code, out, _ = cli("diff", a, b)
    assert code == 0
    assert "agree on the steps they share" in out
    assert f"4 steps that only {b} has" in out
    assert json.loads(cli("diff", a, b, "--json")[1]) == {
        "same": True,
        "equal_steps": 3,
        "difference": None,
        "conditions": {},
        "only_in_a": 2,
        "only_in_b": 4,
    }


@pytest.mark.parametrize(("steps", "start"), [([], 0), ([5, 6], 5)])
def test_no_shared_step_is_not_a_match(cli, make_run, steps, start):
    code, out, err = cli("diff", make_run(range(3)), make_run(steps, start=start), "--json")
    assert (code, out) == (2, "")
    assert "none in common" in err


@pytest.mark.parametrize(
    ("steps", "end", "expected"),
    [
        ([0, 1, 2, 2], None, None),
        ([0, 1, 2], None, None),  # Killed between the two calls of its last step.
        ([0, 1, 2], 3, (2, 2, 1)),
        ([0, 1], 3, (2, 2, 0)),
        ([0, 2, 2], None, (1, 1, 0)),
        ([1, 2, 2], None, (0, 1, 0)),
        ([0, 0, 1], None, (0, 1, 2)),
    ],
)
def test_a_step_may_have_any_number_of_lines(cli, make_run, steps, end, expected):
    code, out, _ = cli("diff", make_run([0, 1, 2, 2]), make_run(steps, end=end), "--json")
    found = json.loads(out)["difference"]
    assert (found and (found["step"], found["a"], found["b"])) == expected
    assert code == (expected is not None)


def test_a_journal_cannot_send_escapes_to_the_terminal(cli, make_run):
    evil = "\x1b]0;x\x07\x9b\u202e"
    _, out, _ = cli("diff", make_run([0]), make_run([0], {0: {"data": evil}}, threads=evil))
    assert out.count(r"\x1b]0;x\x07\x9b\u202e") == 2
    assert out.isascii()
