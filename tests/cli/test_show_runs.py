"""`samerun show` on metrics, arguments and several runs. tests/engines/test_page.py draws pages."""

import json
import math
import re
from html import unescape

import numpy as np
import pytest

from samerun._cli.show.page import page
from samerun._cli.show.summary import Summary
from samerun._run_folder.history import Curve

from harness import TESTS, run_python
from journals import write_run

GOLDEN = TESTS / "golden" / "journal-v1"


@pytest.fixture(autouse=True)
def in_a_pipe(monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.chdir(tmp_path)


def cells(out):
    """Return a table's rows by run, each as a dict."""
    head, *rows = (re.split(r"  +", line) for line in out.splitlines())
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in rows}


def test_the_table_has_last_values_and_the_arguments_that_differ(cli):
    logged = {1: {"accuracy": 0.5}, 2: {"accuracy": 0.75, "State": -1}}
    common = ["--seed", "1"]
    write_run("a", [4, 3, 2, 1], ranks={0: 2, 1: 2, 3: 4}, logged=logged, arguments=common)
    write_run("b", [4, math.nan], arguments=["--lr=-0.1", *common, "--ema"], reason="SIGTERM")
    write_run("c", [5], arguments=["--seed=1", "--lr", "-0.1"], reason="run.stop()", parent="/a")
    code, out, err = cli("show", "a", "b", "c", GOLDEN)
    assert (code, err) == (0, "")
    assert [re.split(r"  +", line) for line in out.splitlines()] == [
        line.split("|")
        for line in (
            "Run|State|Steps|loss|--lr|--ema|Ranks|Restarts|accuracy|State|Branched from",
            "a|finished|4/4|1|-|-|2, 4|2|0.75|-1|-",
            "b|stopped|2/2|nan|-0.1|yes|1|0|-|-|-",
            "c|stopped by run.stop()|1/1|5|-0.1|-|1|0|-|-|/a",
            f"{GOLDEN}|finished|7/7|1.75|?|?|2, 3|1|-|-|-",
        )
    ]


def test_the_loss_is_the_first_backwards_everywhere(cli, make_run):
    run = make_run([0, 1, 1], {0: {"loss": 3.0}})
    journal = run / "journal.jsonl"
    journal.write_text('"loss": 9'.join(journal.read_text().rsplit('"loss": 0.5', 1)))
    assert cli("show", run)[1].count(" 0.5") == 2  # the last loss, and the plot's lowest
    assert json.loads(cli("show", run, "--json")[1])["loss"] == 0.5
    assert cells(cli("show", run, run)[1])[str(run)]["loss"] == "0.5"


def test_arguments_keep_their_quotes_and_the_folder_is_not_listed_twice(cli, tmp_path):
    for name in "ab":
        write_run(name, [1], arguments=["--out", name, "--note", f"it's {name}"])
    table = cells(cli("show", "a", "b")[1])
    assert (table["a"]["--note"], "--out" in table["a"]) == ("it's a", False)
    cli("show", "a", "--html", "a.html")
    assert "it's a" in unescape((tmp_path / "a.html").read_text())


def test_a_narrow_terminal_gets_every_column(cli, monkeypatch):
    write_run("a", [1.0], logged={0: {f"metric{n}": n for n in range(12)}})
    write_run("b", [])
    whole = cells(cli("show", "a", "b")[1])
    monkeypatch.setenv("COLUMNS", "40")
    out = cli("show", "a", "b")[1]
    blocks = list(map(cells, out.split("\n\n")))
    assert max(map(len, out.splitlines())) <= 40
    assert {run: {k: v for b in blocks for k, v in b[run].items()} for run in "ab"} == whole


def test_one_run_has_its_metrics_command_and_parent(cli):
    logged = {0: {"val": math.inf}, 1: {"accuracy": 0.25}}
    options = {"arguments": ["--name", "a b"], "reason": "run.stop()", "parent": "/a/best"}
    write_run("run", [2, 1], logged=logged, **options)
    out = cli("show", "run")[1]
    assert "Command      train.py --name 'a b'\n" in out
    assert "Metrics      val inf, at step 0\n             accuracy 0.25\n" in out
    assert "(100%), stopped by run.stop()\n" in out
    assert "step 0: branched from /a/best\n" in out
    report = json.loads(cli("show", "run", "--json")[1], parse_constant=pytest.fail)
    assert (report["state"], report["start_from"]) == ("finished", "/a/best")
    assert report["command"] == ["train.py", "--name", "a b"]
    assert report["metrics"]["val"] == {"step": 0, "value": "inf"}
    both = json.loads(cli("show", "run", "run", "--json")[1])
    assert both == {"runs": [{"run": "run", **report}] * 2}


def test_a_restart_with_other_arguments_is_noted(cli):
    write_run("run", [2], arguments=["--lr", "1"])
    write_run("run", [], arguments=["--lr", "1"])
    write_run("run", [], arguments=["--lr", "2"])
    out = cli("show", "run")[1]
    assert "train.py --lr 2\n" in out
    assert out.count("the arguments changed; they were --lr 1\n") == 1


@pytest.mark.parametrize("others", [[], ["plain", "no\x1b[2Jsuch"]])
def test_control_characters_do_not_reach_the_terminal(cli, others):
    odd = "\x1b[2J\r\x9b\u202e\n"
    write_run(odd, [1], logged={0: {odd: 1}}, arguments=[odd, f"--a{odd}", odd], parent=odd)
    write_run("plain", [1], arguments=[])
    _, out, err = cli("show", odd, *others)
    assert (out + err).replace("\n", "").isprintable()
    assert out.count(r"\x1b[2J\r\x9b\u202e\n") >= 5


def test_a_bad_run_is_named_and_the_others_are_shown(cli, tmp_path):
    write_run("good", [1])
    with (write_run("damaged", [1]) / "journal.jsonl").open("a") as file:
        file.write("oops\n")
    code, out, err = cli("show", "missing", "good", "damaged", "--html", "page.html")
    assert (code, list(cells(out))) == (2, ["good"])
    first, second = err.splitlines()
    assert "missing does not exist" in first
    assert "damaged/journal.jsonl, line 4" in second
    assert (tmp_path / "page.html").read_text().count("Left out") == 2
    assert cli("show", "missing", "damaged", "--html", "none.html")[:2] == (2, "")
    assert not (tmp_path / "none.html").exists()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("run", "Name a file in a folder"),
        ("no/page.html", "Name a file in a folder"),
        ("s3://bucket/page.html", "must be a local path"),
        ("run/journal.jsonl", "would overwrite"),
    ],
)
def test_a_bad_place_for_the_page_is_refused(cli, target, message):
    journal = write_run("run", [1]) / "journal.jsonl"
    before = journal.read_bytes()
    code, out, err = cli("show", "--html", target, "run")
    assert (code, out, journal.read_bytes()) == (2, "", before)
    assert message in err


@pytest.mark.parametrize(
    "losses",
    [
        [],
        [2.0],
        [0.0] * 3,
        [0.1] * 1000,
        [1.7e308, -1.7e308] * 300,
        [5e-324, 0.0],
        [5e-324, 5e-324, 1.7e308],
        [1.0, 1.0 + 2e-16],
        [math.nan] * 500,
        [1.0, math.nan, -math.inf, 2.0],
    ],
    ids=lambda losses: str(losses[:3]),
)
def test_any_curve_stays_inside_its_chart(cli, tmp_path, losses):
    write_run("run", losses)
    assert cli("show", "run", "--html", "page.html")[0] == 0
    html = (tmp_path / "page.html").read_text()
    assert not re.search(r'="[^"]*(nan|inf)', html)
    lines = "".join(re.findall(r'class="line" d="([^"]*)', html))
    points = np.array(re.findall(r"(-?[\d.]+),(-?[\d.]+)", lines), float).reshape(-1, 2)
    assert ((points >= 0) & (points <= [1100, 320])).all()
    assert bool(len(points)) == any(map(math.isfinite, losses))
    assert ('class="not-finite"' in html) == (not all(map(math.isfinite, losses)))


def test_a_million_steps_make_a_small_page_that_keeps_a_spike():
    run, losses = Summary("long"), np.random.default_rng(0).uniform(1, 2, 10**6)
    losses[654_321] = 9
    run.starts, run.curves = [0], {"loss": (curve := Curve())}
    curve.steps, curve.values = list(range(len(losses))), losses
    html = page([run], [])
    assert len(html) < 40_000
    x, y = re.search(r'cx="([\d.]+)" cy="([\d.]+)" r="3"><title>step 654321: 9<', html).groups()
    band = re.findall(r"([\d.]+),([\d.]+)", re.search(r'class="band" d="([^"]*)', html)[1])
    [peak] = [float(at) for at, height in band if height == y]
    assert abs(peak - float(x)) <= 3


REAL_RUNS = """
import json, pathlib, torch, samerun as sr
from samerun.torch import Run

def make_loader(rows):
    return sr.Loader(range(rows), global_batch_size=4, micro_batch_size=2, shuffle=True)

def train(folder, rows, until, **options):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    run = Run(folder, model=model, optimizer=optimizer, loader=make_loader(rows), **options)
    for step in run.steps(until=until):
        run.backward(step, lambda batch: model(torch.ones(1)).sum())
        optimizer.step()
        optimizer.zero_grad()
        run.log({"first id": step.ids[0]})
        if step.number == 3:
            run.save("best")
        if step.number == 5:
            run.stop()

train("a", 20, 2)
train("a", 40, 9, on_change="extend")
train("b", 40, 5, start_from="a/checkpoints/best")

# The debugging guide's way to a step's samples, on a run whose data grew at a resume.
loader, newest = make_loader(40), max(pathlib.Path("a/checkpoints").glob("step-*"))
loader.load_state_dict(json.loads((newest / "manifest.json").read_text())["loader"])
seen = sr.history("a")["first id"].to_pylist()
assert [loader.step(n).ids[0] for n in range(6)] == seen
assert [make_loader(40).step(n).ids[0] for n in range(6)] != seen
"""


@pytest.mark.slow
def test_real_runs_that_resume_stop_and_branch(cli, tmp_path):
    (tmp_path / "train.py").write_text(REAL_RUNS)
    code, output = run_python(tmp_path / "train.py", "--size", "tiny")
    assert code == 0, output
    a, b = cells(cli("show", "a", "b")[1]).values()
    names = "State", "Steps", "Restarts", "learning_rate", "Named checkpoints", "Branched from"
    assert [a[name] for name in names] == [
        "stopped by run.stop()",
        "6/9",
        "1",
        "0.5",
        "best at 4",
        "-",
    ]
    parent = str(tmp_path / "a/checkpoints/best")
    assert [b[name] for name in names] == ["finished", "5/5", "0", "0.5", "-", parent]
    out = cli("show", "a")[1]
    assert "train.py --size tiny\n" in out
    assert "Checkpoints  2, 4, 6, best at 4\n" in out
