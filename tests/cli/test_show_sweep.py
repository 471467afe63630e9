"""`samerun show` of a sweep, and its exports, on decision logs that are made up."""

import json
import math
import os
import shlex
import subprocess
import sys

import pyarrow.csv
import pyarrow.parquet
import pytest

from samerun._cli.show import ranking
from samerun._sweep.log import DecisionLog, Origin
from samerun._sweep.options import Options
from samerun._sweep.state import Decision, Result

from harness import run_python
from journals import write_run
from reading import reference_module

RANGES = "lr=log:1e-3:1", "steps=8,16", "act=relu,0.5", "n=int:1:9"
CAUSE = "ValueError: \x1b[2Junstable"


def start(folder, param=RANGES, *, maximize=False, command=("train.py",), id="1"):
    folder.mkdir()
    options = Options(param, "val", maximize, "asha", 6, 10, 30, command=command)
    log = DecisionLog.create(folder, options, Origin(id, "/my project", "", ""))
    log.take_over(lambda: None)
    return log


def play(log, number, rung, result=None, **params):
    usual = {"lr": f"0.{number + 1}", "steps": "16", "act": "relu" if number else "0.5", "n": "3"}
    log.issue(Decision(number, rung, params or usual))
    if result:
        log.tell(result)


def played(folder, sign=1, **options):
    """Trial 1 wins by a tie with trial 4. Trial 0 has a better value, but at a lower rung."""
    log = start(folder, maximize=sign < 0, **options)
    for number, value in enumerate([0.1, 0.7, math.inf, 0.8, 0.9]):
        play(log, number, 0, Result(10, sign * value))
    play(log, 4, 1, Result(30, sign / 3))
    play(log, 1, 1, Result(30, sign / 3))
    play(log, 3, 1, Result(10, math.nan, True, CAUSE))
    return log


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return played(tmp_path / "s")


def test_the_report_ranks_the_trials_of_a_moved_sweep(cli, log, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    log.finish()
    log.extend(12)
    play(log, 5, 0)
    log.folder.rename("moved")
    expected = f"""\
Sweep        moved
Goal         minimize val
Search       asha, seed 0, 8 in parallel
State        running or killed
Trials       6 started of 6, then 12
Best so far  trial 1, in moved/trials/0001

Trial  State     Steps       val  lr   steps  act   n
    1  finished     30  0.333333  0.2  16     relu  3
    4  finished     30  0.333333  0.5  16     relu  3
    0  paused       10       0.1  0.1  16     0.5   3
    2  diverged     10       inf  0.3  16     relu  3
    3  failed       10       nan  0.4  16     relu  3
    5  open          -         -  0.6  16     relu  3

Trial 3 failed: ValueError: \\x1b[2Junstable (moved/logs/0003.log)

The command below logs val = 0.3333333333333333 again, after 30 steps.
Run it in /my project. The folder that its Run names must be new.
{shlex.quote(sys.executable)} -m samerun launch -n 1 train.py --lr=0.2 --steps=16 --act=relu --n=3
"""
    assert cli("show", "moved") == cli("show", "moved/sweep.jsonl") == (0, expected, "")


def test_a_short_report_says_where_the_rest_is(log):
    log.finish()
    lines = list(ranking.report(log, log.folder.relative_to(os.getcwd()), most_trials=2))
    assert (lines[3], lines[5]) == (
        "State        finished",
        "Winner       trial 1, in s/trials/0001",
    )
    assert [line.split()[0] for line in lines[8:10]] == ["1", "4"]
    assert lines[10] == "and 3 more: samerun show s"


def test_the_json_is_strict_and_in_order_of_number(cli, log):
    play(log, 5, 0)
    report = json.loads(cli("show", "s", "--json")[1], parse_constant=pytest.fail)
    assert [(t["number"], t["steps"], t["value"]) for t in report["trials"]] == [
        *((0, 10, 0.1), (1, 30, 1 / 3), (2, 10, None), (3, 10, None), (4, 30, 1 / 3), (5, 0, None))
    ]
    assert report["trials"][0]["params"] == {"lr": 0.1, "steps": 16, "act": 0.5, "n": 3}
    assert report["best"].items() > report["trials"][1].items()
    assert report["best"]["folder"] == str(log.folder / "trials" / "0001")


@pytest.mark.parametrize("results", [[], [None], [Result(0, math.nan, True, CAUSE)]])
def test_a_sweep_with_no_winner_is_shown_and_written(cli, tmp_path, results):
    log = start(tmp_path / "s")
    for result in results:
        play(log, 0, 0, result)
    log.abandon("No trial works.")
    files = "--html", tmp_path / "a.html", "--table", tmp_path / "a.parquet"
    code, out, _ = cli("show", log.folder, *files)
    assert (code, "launch" in out) == (0, False)
    assert "abandoned. No trial works." in out
    assert "abandoned. No trial works." in (tmp_path / "a.html").read_text()
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").num_rows == len(results)
    assert json.loads(cli("show", log.folder, "--json")[1])["best"] is None


def test_a_shell_reads_the_command_as_the_trial_got_it(cli, tmp_path):
    value = "it's $(a) \\n\n\x1b\té" + os.fsdecode(b"\xff")
    log = start(tmp_path / "s", (f"a={value},b",), command=("-t.py", "", "$x *", "--token=abc"))
    play(log, 0, 0, Result(10, 1.0), a=value)
    *_, advice, command = cli("show", log.folder, "--table", tmp_path / "a.csv")[1].splitlines()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command}"])
    assert os.fsdecode(words).split("\0")[3:-1] == [
        *("launch", "-n", "1", "--", "-t.py", "", "$x *", "--token=***", f"--a={value}")
    ]
    assert advice.endswith("Put your secrets in place of ***.")


def test_only_the_study_needs_an_extra_and_a_run_loads_nothing_of_sweeps(log):
    script = """
import sys
sys.modules.update(torch=None, sklearn=None, optuna=None)
from samerun._cli import main
assert main(["show", "run"]) == 0 and "samerun._sweep" not in sys.modules
assert main(["show", "s", "--html", "a.html", "--table", "a.csv"]) == 0
sys.exit(main(["show", "s", "--optuna", "a.db"]))
"""
    write_run("run", [1.0])
    code, output = run_python("-c", script, cwd=os.getcwd())
    assert (code, "pip install 'samerun[sweep]'" in output) == (2, True), output


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run s", "s is a sweep. Show it alone"),
        ("s/sweep.jsonl s", "s is a sweep. Show it alone"),
        ("run --table a.csv", "run holds no sweep.jsonl"),
        ("run --optuna a.db", "run holds no sweep.jsonl"),
        ("s --table a.xlsx", "End it in .csv or .parquet"),
        ("s --table no/a.csv", "Name a file in a folder"),
        ("s --table s3://b/a.csv", "must be a local path"),
        ("s --table link.csv", "the sweep's own files"),
        ("s --optuna s/.lock", "the sweep's own files"),
        ("s --html s/logs/0003.log", "the sweep's own files"),
        ("s --html s/sweep.jsonl", "would overwrite"),
    ],
)
def test_misuse_is_refused_and_writes_nothing(cli, log, tmp_path, words, complaint):
    write_run("run", [1.0])
    os.mkdir("s/logs")
    os.symlink("s/sweep.jsonl", "link.csv")
    before = set(tmp_path.rglob("*"))
    code, out, err = cli("show", *words.split())
    assert (code, out, err.count("\n"), set(tmp_path.rglob("*"))) == (2, "", 1, before)
    assert complaint in err


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_table_has_a_row_for_each_trial(cli, log, name):
    assert cli("show", "s", "--table", name)[0] == 0
    read = pyarrow.csv.read_csv if name == "a.csv" else pyarrow.parquet.read_table
    columns = read(name).to_pydict()
    assert [error or None for error in columns.pop("error")] == [None, None, None, CAUSE, None]
    assert columns == {
        "number": [0, 1, 2, 3, 4],
        "state": ["paused", "finished", "diverged", "failed", "finished"],
        "steps": [10, 30, 10, 10, 30],
        "value": [0.1, 1 / 3, None, None, 1 / 3],
        "params_lr": [0.1, 0.2, 0.3, 0.4, 0.5],
        "params_steps": [16] * 5,
        "params_act": ["0.5", *["relu"] * 4],
        "params_n": [3] * 5,
    }


@pytest.mark.parametrize("texts", [["3.1", "3.10"], ["1", str(2**70)], ["0.5", str(2**53 + 1)]])
def test_values_that_numbers_would_change_stay_text(cli, tmp_path, texts):
    log = start(tmp_path / "s", ("a=" + ",".join(texts),))
    for number, text in enumerate(texts):
        play(log, number, 0, a=text)
    assert cli("show", log.folder, "--table", tmp_path / "a.parquet")[0] == 0
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet")["params_a"].to_pylist() == texts


@pytest.fixture
def storage(tmp_path):
    opened = reference_module("optuna").storages.RDBStorage(f"sqlite:///{tmp_path}/a.db")
    yield opened
    opened.engine.dispose()


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_optuna_loads_the_study_and_agrees_on_the_winner(cli, tmp_path, storage, sign):
    optuna, log = reference_module("optuna"), played(tmp_path / "my sweep", sign)
    (link := tmp_path / "{a}?%41.db").symlink_to("a.db")
    assert cli("show", log.folder, "--optuna", link)[0] == 0
    play(log, 5, 0)
    assert cli("show", log.folder, "--optuna", storage.url)[0] == 0
    study, kinds = optuna.load_study(study_name="my sweep", storage=storage), optuna.distributions
    assert study.direction.name == ("MINIMIZE" if sign > 0 else "MAXIMIZE")
    assert [(t.number, t.state.name, t.value, t.intermediate_values) for t in study.trials] == [
        (0, "PRUNED", sign * 0.1, {10: sign * 0.1}),
        (1, "COMPLETE", sign / 3, {10: sign * 0.7, 30: sign / 3}),
        (2, "FAIL", None, {10: sign * math.inf}),
        (3, "FAIL", None, {10: sign * 0.8}),
        (4, "COMPLETE", sign / 3, {10: sign * 0.9, 30: sign / 3}),
        (5, "RUNNING", None, {}),
    ]
    assert study.best_trial.number == 1
    assert study.best_params == {"lr": 0.2, "steps": 16, "act": "relu", "n": 3}
    assert study.best_trial.distributions == {
        "lr": kinds.FloatDistribution(1e-3, 1, log=True),
        "steps": kinds.CategoricalDistribution([8, 16]),
        "act": kinds.CategoricalDistribution(["relu", 0.5]),
        "n": kinds.IntDistribution(1, 9),
    }


@pytest.mark.slow
@pytest.mark.parametrize("other", ["an empty study", "another sweep", "a trial added to ours"])
def test_an_export_destroys_no_other_work(cli, log, tmp_path, storage, other):
    optuna = reference_module("optuna")
    if other != "an empty study":
        (tmp_path / "b").mkdir()
        first = played(tmp_path / "b" / "s", id="2") if other == "another sweep" else log
        assert cli("show", first.folder, "--optuna", "a.db")[0] == 0
    study = optuna.create_study(study_name="s", storage=storage, load_if_exists=True)
    if other == "a trial added to ours":
        study.tell(study.ask(), 1.0)
    before = (tmp_path / "a.db").read_bytes()
    code, _, err = cli("show", "s", "--optuna", "a.db")
    assert (code, (tmp_path / "a.db").read_bytes()) == (2, before)
    assert "a study of that name with other work in it" in err


@pytest.mark.slow
@pytest.mark.parametrize("target", ["notes.txt", "sqlite:///s/sweep.jsonl", "nosql://me:pw@/a"])
def test_a_storage_that_cannot_be_opened_is_one_line(cli, log, tmp_path, target):
    reference_module("optuna")
    (tmp_path / "notes.txt").write_text("mine")
    code, _, err = cli("show", "s", "--optuna", target)
    assert (code, err.count("\n"), ":pw" in err) == (2, 1, False)
    assert "The study 's' cannot be written to" in err
    assert ((tmp_path / "notes.txt").read_text(), cli("show", "s")[0]) == ("mine", 0)
