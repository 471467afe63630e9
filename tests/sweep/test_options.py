"""Ranges and options: what they mean, and what is refused before any trial starts."""

import collections
import sys

import numpy as np
import pytest

from samerun._cli import main
from samerun._sweep.driver import opened
from samerun._sweep.options import Options
from samerun._sweep.space import Space

PLACES = (np.arange(1200) + 0.5) / 1200
USUAL = {"--param": "lr=0:1", "--minimize": "val", "--trials": "4", "--max-steps": "9"}


def drawn(text, places=PLACES):
    return [Space([f"x={text}"]).params([place])["x"] for place in places]


@pytest.mark.parametrize(
    ("text", "low", "middle", "high"),
    [
        ("-1:3", -1, 1, 3),
        ("log:1e-6:1e-2", 1e-6, 1e-4, 1e-2),
        ("0.99990:0.99999", 0.9999, 0.999945, 0.99999),
        ("0.123456:7.654321", 0.123456, 3.889, 7.654321),
    ],
)
def test_a_range_of_numbers_is_covered_evenly_and_never_left(text, low, middle, high):
    values = list(map(float, drawn(text)))
    assert values == sorted(set(values))
    first, half, last = map(float, drawn(text, [0, 0.5, 1]))
    assert (low <= first <= values[0], half, values[-1] <= last <= high) == (True, middle, True)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("int:-1:2", ["-1", "0", "1", "2"]),
        ("007,1e-3,a b", ["007", "1e-3", "a b"]),
        ("[1,2],[3]", ["[1,2]", "[3]"]),
        ("s3://a,s3://b", ["s3://a", "s3://b"]),
        ("cuda:0,", ["cuda:0"]),
        ("log,int", ["log", "int"]),
        ("a=b", ["a=b"]),
    ],
)
def test_whole_numbers_and_lists_have_equal_shares_and_keep_their_text(text, values):
    assert collections.Counter(drawn(text)) == dict.fromkeys(values, len(PLACES) // len(values))
    space = Space([f"x={text}"])
    settings = list(map(space.setting, range(space.size)))
    assert settings == [{"x": value} for value in values]
    assert list(map(space.params, space.points(settings))) == settings


def test_logarithmic_whole_numbers_favour_the_small():
    counts = collections.Counter(map(int, drawn("logint:1:8")))
    assert [number for number, _ in counts.most_common()] == list(range(1, 9))


@pytest.mark.parametrize(
    ("ends", "rungs"),
    [((100, 2700), [100, 300, 900, 2700]), ((4, 20), [4, 12, 20]), ((5, 5), [5]), ((None, 7), [7])],
)
def test_each_rung_has_three_times_the_steps_up_to_the_last(ends, rungs):
    assert Options(("x=0:1",), "val", False, "asha", 1, *ends).rungs == rungs


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('started', 'w')")

    def refuse(changes, *script, folder="s"):
        pairs = [
            f"{flag}={value}" for flag, value in (USUAL | changes).items() if value is not None
        ]
        assert main(["sweep", folder, *pairs, *(script or ["train.py"])]) == 2
        assert not (tmp_path / "started").exists()
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"--param": "lr"}, "'lr' is not a name, then `=`, then a range"),
        ({"--param": "--lr=0:1"}, "is not a name"),
        ({"--param": "lr=1:0"}, "the lower one first"),
        ({"--param": "lr=0:inf"}, "two finite ends"),
        ({"--param": "lr=nan:1"}, "two finite ends"),
        ({"--param": "lr=log:0:1"}, "must start above 0"),
        ({"--param": "lr=log:1e-5,1e-2"}, "not a range between two numbers"),
        ({"--param": "lr=exp:1:2"}, "not a range between two numbers"),
        ({"--param": "n=int:1:2.5"}, "two whole numbers"),
        ({"--param": "n=1,,2"}, "empty value"),
        ({"--param": "n=1,2,1"}, "lists a value twice"),
        ({"--param": None}, "--param"),
        ({"--maximize": "val"}, "not allowed with"),
        ({"--search": "grid"}, "grid cannot cover the range of 'lr'"),
        ({"--trials": None}, "needs --trials"),
        ({"--max-steps": None}, "needs --max-steps"),
        ({"--min-steps": 10}, "--min-steps 10 is more than --max-steps 9"),
        ({"--parallel": 0}, "1 or more"),
        ({"--address": "auto"}, "--address is an option of --on ray"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(refusal, tmp_path, changes, message):
    assert message in refusal(changes)
    assert not (tmp_path / "s").exists()


def test_a_repeated_name_a_missing_script_and_a_missing_library_are_refused(refusal, monkeypatch):
    assert "repeats the name 'lr'" in refusal({}, "--param", "lr=1,2", "train.py")
    assert "with no `python` before it" in refusal({}, "python", "train.py")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert "pip install 'samerun[sweep]'" in refusal({})


def test_a_folder_of_something_else_is_left_alone(refusal, tmp_path):
    (tmp_path / "s/logs").mkdir(parents=True)
    assert "holds 'logs' but no sweep.jsonl" in refusal({"--search": "asha"})
    assert "train.py: File exists" in refusal({"--search": "asha"}, folder="train.py")


def test_each_changed_option_is_refused_by_name(refusal, tmp_path):
    command = "train.py", "--api-key=hunter2"
    with opened(
        tmp_path / "s", Options(("lr=0:1",), "val", False, "asha", 4, 1, 9, command=command)
    ):
        pass
    saved = (tmp_path / "s/sweep.jsonl").read_text()
    assert "hunter2" not in saved
    for changes, message in [
        ({"--param": "lr=0:2"}, "--param was lr=0:1, and is lr=0:2"),
        ({"--minimize": None, "--maximize": "val"}, "was --minimize val, and is --maximize val"),
        ({"--search": "random"}, "--search was asha, and is random"),
        ({"--min-steps": 3}, "--min-steps was 1, and is 3"),
        ({"--max-steps": 27}, "--max-steps was 9, and is 27"),
        ({"--seed": 1}, "--seed was 0, and is 1"),
        ({"--parallel": 2}, "--parallel was 8, and is 2"),
        ({"--trials": 3}, "--trials was 4, and can only grow"),
    ]:
        assert message in refusal({"--search": "asha"} | changes, *command)
    assert "--hydra was not given" in refusal({"--search": "asha"}, "--hydra", *command)
    assert "its arguments was train.py '--api-key=***'" in refusal({"--search": "asha"}, "train.py")
    assert (tmp_path / "s/sweep.jsonl").read_text() == saved
