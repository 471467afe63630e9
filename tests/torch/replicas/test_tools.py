"""`show`, `diff`, `history`, TensorBoard, sweeps and pools on runs of `Replicas`."""

import contextlib
import json

import pytest
from pools import Pool

import samerun as sr
from samerun import _trial
from samerun._cli import main
from samerun._journal import Journal, StepLine, last_steps, read_rounds

from harness import TESTS
from references.replicas import ROWS, plain_run, real_run

SCRIPT = f"""
import sys, time
sys.path.insert(0, {str(TESTS)!r})
import samerun as sr
from references.replicas import real_run

def after_round(replicas, round):
    if sr.World.detect().world_size == 1:
        time.sleep(0.2)
    elif round.number % 4 == 3:
        replicas.stop()

real_run("run", 1000, steps=1, per_round=2, staleness=1, after_round=after_round)
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    real_run(folder, 3, steps=1, staleness=1)
    return folder


def difference(a, b, capsys):
    assert main(["diff", str(a), str(b), "--json"]) == 1
    return json.loads(capsys.readouterr().out)["difference"]


def losses_in(folder):
    return list(map(repr, sr.history(folder)["loss"].to_pylist()))


def write_rounds(folder, rounds):
    with contextlib.closing(Journal(folder)) as journal:
        journal.event("start", at_step=0)
        for number, names in enumerate(rounds):
            journal.round(number, names)
            journal.step(StepLine(number, 0, 0.5, 1, str(len(names)), "d", "g"))
    return journal.path


def test_show_counts_rounds_and_has_no_epoch(whole, tmp_path, capsys):
    assert main(["show", str(whole), "--html", str(tmp_path / "page.html")]) == 0
    for report in capsys.readouterr().out, (tmp_path / "page.html").read_text():
        assert "3 of 3 rounds (100%), finished" in report
        assert "in epoch" not in report
        assert "micro_batch_size" not in report


def test_diff_names_the_round_that_a_site_missed_though_its_change_is_stale(
    whole, tmp_path, capsys
):
    real_run(tmp_path, 1, steps=1, staleness=1)
    real_run(tmp_path, 3, steps=1, staleness=1, hosted=ROWS.keys() - {"zurich"})
    for a, b in (whole, tmp_path), (tmp_path, whole):
        found = difference(a, b, capsys)
        assert found["step"] == 2
        assert f"round 1, where 'zurich' is only in {whole}" in found["cause"]


@pytest.mark.parametrize("options", [{"staleness": 0}, {"bits": 8}, {"steps": 2}], ids=str)
def test_diff_lists_the_option_that_differs_among_the_causes(options, whole, tmp_path, capsys):
    real_run(tmp_path, 2, **{"steps": 1, "staleness": 1} | options)
    assert next(iter(options)) in difference(whole, tmp_path, capsys)["cause"]


def test_the_history_has_a_stale_loss_at_the_round_that_applies_it(whole):
    assert sr.history(whole)["step"].to_pylist() == [1, 2]
    assert losses_in(whole) == plain_run(3, steps=1, staleness=1)[1][1:]


@pytest.mark.parametrize("count", [0, 63, 64, 65, 1000])
def test_the_journals_readers_take_rounds_of_any_size(count, tmp_path, capsys):
    names = [f'"client": {number:04}, \u00e9\U0001f3e5' for number in range(count)]
    path = write_rounds(tmp_path / "a", [names] * 3)
    assert read_rounds(path) == dict.fromkeys(range(3), names)
    assert sr.history(path).to_pydict() == {"step": [0, 1, 2], "loss": [0.5] * 3}
    assert last_steps(path)[-1].step == 2
    other = write_rounds(tmp_path / "b", [names, [*names, "last"]])
    assert "round 1, where 'last' is only in" in difference(path, other, capsys)["cause"]


def test_a_round_that_lacks_a_line_is_not_taken_for_a_smaller_one(tmp_path):
    names = [f"client-{number:03}" for number in range(128)]
    path = write_rounds(tmp_path, [names] * 2)
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-3]))  # as after a kill
    assert read_rounds(path) == {0: names}
    path.write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(ValueError, match='line 3 has 128 for "first" in place of 64'):
        read_rounds(path)


@pytest.mark.slow
def test_tensorboard_has_each_round_once_through_a_resume(tmp_path):
    event = pytest.importorskip("tensorboard.compat.proto.event_pb2").Event
    for until in 1, 3, 5:
        real_run(tmp_path, until, steps=1, staleness=2, tensorboard=True)
    [file] = tmp_path.glob("events.*")
    records, steps = file.read_bytes(), []
    while records:  # Each has a length, a checksum, an event and another checksum.
        end = 12 + int.from_bytes(records[:8], "little")
        found, records = event.FromString(records[12:end]), records[end + 4 :]
        steps += [found.step for value in found.summary.value if value.tag == "loss"]
    assert steps == [2, 3, 4]


@pytest.mark.slow
def test_a_sweeps_trial_pauses_after_the_rounds_that_it_was_granted(tmp_path, monkeypatch):
    def log(replicas, round):
        replicas.log({"val": round.number})

    for rounds in 2, 4:
        grant = _trial.Grant(str(tmp_path / "trial"), "trial-0", "val", rounds, None)
        monkeypatch.setenv(_trial.VARIABLE, json.dumps(grant))
        with pytest.raises(SystemExit, match="0"):
            real_run(tmp_path / "alone", 9, steps=1, staleness=1, after_round=log)
        _, losses = plain_run(rounds, steps=1, staleness=1)
        assert losses_in(tmp_path / "trial") == ["None", *losses[1:]]


@pytest.mark.slow
def test_a_pool_moves_a_run_with_a_pending_round_to_more_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pool = Pool(tmp_path)
    job = pool.submit_code(SCRIPT, "--ranks", "1:2")
    with pool.served(2):
        assert pool.ended(job).rank_history == (1, 2), pool.log(job)
    assert pool.job(job).state == "finished", pool.log(job)
    losses = losses_in(tmp_path / "run")
    assert losses == plain_run(len(losses) + 1, steps=1, per_round=2, staleness=1)[1][1:]
