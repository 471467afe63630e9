import json
import math
import shutil

import pytest

from samerun._cli.show import plot

from harness import TESTS, run_python

GOLDEN = TESTS / "golden" / "journal-v1" / "journal.jsonl"


@pytest.fixture
def golden_run(tmp_path):
    shutil.copy(GOLDEN, tmp_path / "journal.jsonl")
    for name in ("step-100000000", "step-00000007", "step-00000008.tmp", "step-9", "notes"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    (tmp_path / "checkpoints" / "step-00000005").touch()
    return tmp_path


def test_the_report_as_json(cli, golden_run):
    code, out, _ = cli("show", golden_run, "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    notes = [(note["at_step"], note["kind"]) for note in report.pop("notes")]
    assert code == 0
    assert notes == [(3, "stop"), (2, "changed"), (2, "fallback"), (2, "loss")]
    assert report == {
        "state": "finished",
        "at_step": 7,
        "until": 7,
        "epoch": 2,
        "loss": 1.75,
        "time": 1790000106.5,
        "restarts": 1,
        "world_sizes": [
            {"world_size": 2, "first_step": 0, "last_step": 1},
            {"world_size": 3, "first_step": 2, "last_step": 6},
        ],
        "conditions": {"device": "cpu", "torch": "2.13.0", "threads": 2, "micro_batch_size": 8},
        "checkpoints": [7, 100000000],
    }


def test_the_report_as_text(cli, golden_run):
    _, out, _ = cli("show", golden_run)
    assert "7 of 7 steps (100%), finished" in out
    assert "3 at steps 2 to 6" in out
    assert "threads changed from 1 to 2" in out
    assert "damaged checkpoints: step-00000003" in out
    assert "4.174 |" in out


def test_the_order_of_keys_and_the_case_of_the_name_do_not_matter(cli, golden_run):
    expected = cli("show", golden_run, "--json")
    lines = map(json.loads, GOLDEN.read_text().splitlines())
    copy = golden_run / "journal.JSONL"
    copy.write_text("".join(json.dumps(line, sort_keys=True) + "\n" for line in lines))
    assert cli("show", copy, "--json") == expected


@pytest.mark.parametrize(
    ("lines", "state", "at_step"), [(1, "unfinished", 0), (6, "stopped", 3), (9, "unfinished", 3)]
)
def test_a_live_run_shows_how_far_it_is(cli, tmp_path, lines, state, at_step):
    head = GOLDEN.read_text().splitlines(keepends=True)[:lines]
    (tmp_path / "journal.jsonl").write_text("".join(head) + '{"step": 3, "ep')
    report = json.loads(cli("show", tmp_path, "--json")[1], parse_constant=pytest.fail)
    assert (report["state"], report["at_step"], report["checkpoints"]) == (state, at_step, [])
    assert f"{at_step} of 4 steps" in cli("show", tmp_path)[1]


def test_an_empty_journal_is_bad_input(cli, tmp_path):
    (tmp_path / "journal.jsonl").touch()
    code, _, err = cli("show", tmp_path)
    assert code == 2
    assert "no complete line" in err


def test_an_ascii_terminal_gets_an_ascii_plot_of_its_width(make_run):
    run = make_run(range(10), device="é\x1b[2J")
    env = {"PYTHONIOENCODING": "ascii", "COLUMNS": "40"}
    code, output = run_python("-m", "samerun", "show", run, env=env)
    report, curve = output.split("\n\n")
    assert code == 0
    assert r"device \xe9\x1b[2J" in report
    assert "*" in curve
    assert max(map(len, curve.splitlines())) == 40


def test_a_falling_loss_is_drawn_falling():
    lines = plot(range(12), [12.0 - step for step in range(12)], width=25, encoding="ascii")
    assert [line.index("*") for line in lines[:12]] == list(range(13, 25))
    assert (lines[0].split()[0], lines[11].split()[0]) == ("12", "1")
    assert lines[-1].split() == ["step", "0", "11"]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
@pytest.mark.parametrize("width", [15, 80, 300])
@pytest.mark.parametrize(
    "losses",
    [[2.0], [0.1] * 1000, [1.7e308, -1.7e308] * 50, [5e-324, 0.0], [1.0, math.nan, -math.inf, 2.0]],
    ids=["one", "flat", "huge", "tiny", "not-finite"],
)
def test_any_curve_fits_the_width(losses, width, encoding):
    lines = plot(range(10**9, 10**9 + len(losses)), losses, width=width, encoding=encoding)
    assert max(map(len, lines)) == width
    assert (b"!" in lines[-2].encode(encoding)) == (not all(map(math.isfinite, losses)))


def test_a_million_steps_take_one_screen():
    assert len(plot(range(10**6), range(10**6), width=80, encoding="utf-8")) == 14


@pytest.mark.parametrize(("losses", "width"), [([], 80), ([math.nan], 80), ([1.0, 2.0], 10)])
def test_no_plot_without_a_finite_loss_or_room(losses, width):
    assert plot(range(len(losses)), losses, width=width, encoding="utf-8") == []
