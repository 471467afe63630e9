"""Reading logged values from a journal, and the arguments that it publishes. No torch."""

import json
import math
import shutil

import pyarrow as pa
import pytest

import samerun as sr
from samerun._journal import Event, Journal, LogLine, read_all
from samerun._run_folder.arguments import published
from samerun._run_folder.folder import RunFolder, RunStart

from harness import TESTS, run_python

GOLDEN = TESTS / "golden/journal-v1-logged"
COLUMNS = {
    "step": [0, 1, 2, 3],
    "loss": [2.097293344991548, 0.7131083239468613, 0.3889003098011017, 0.9833532293726291],
    "learning_rate": [0.5] * 4,
    "gradient_norm": [2.5681710243225098, None, 1.1449466943740845, 0.9554345607757568],
    "accuracy": [0.0, math.nan, 0.5, 0.75],
    "é": [None, -math.inf, None, None],
    "validation": [None, None, None, 0.75],
}


def test_the_golden_journal_has_its_history_without_torch():
    program = (
        "import sys, samerun;"
        f"print(ascii(samerun.history({str(GOLDEN)!r}).to_pydict()), 'torch' in sys.modules)"
    )
    assert run_python("-c", program) == (0, f"{COLUMNS!a} False\n")
    assert sr.history(GOLDEN).schema.types == [pa.int64()] + [pa.float64()] * 6


def test_the_writer_still_writes_the_golden_journal(tmp_path, monkeypatch):
    journal = Journal(tmp_path)
    for entry in read_all(GOLDEN / "journal.jsonl"):
        monkeypatch.setattr("time.time", lambda entry=entry: entry.time)
        if isinstance(entry, Event):
            added = ("event", "format", "time")
            journal.event(entry.name, **{k: v for k, v in entry.fields.items() if k not in added})
        elif isinstance(entry, LogLine):
            journal.log(entry)
        else:
            journal.step(entry, {"optimizer": [0.5, 0.25]})
    journal.close()
    assert journal.path.read_bytes() == (GOLDEN / "journal.jsonl").read_bytes()


def test_a_journal_of_an_earlier_release_has_steps_and_losses():
    history = sr.history(TESTS / "golden/journal-v1/journal.jsonl")
    assert history.column_names == ["step", "loss"]
    assert history["step"].to_pylist() == [0, 1, 2, 3, 4, 6]


@pytest.mark.parametrize("sort_keys", [False, True], ids=["as written", "rewritten by a tool"])
def test_a_rewind_drops_logged_values_with_their_steps(tmp_path, sort_keys):
    journal = Journal(tmp_path)
    lines = map(json.loads, (GOLDEN / "journal.jsonl").read_text().splitlines())
    journal.path.write_text("".join(json.dumps(x, sort_keys=sort_keys) + "\n" for x in lines))
    journal.log(LogLine(0, {"late": 1.0}))
    assert [line.step for line in journal.rewind(1)] == [1, 2, 3]
    [row] = sr.history(tmp_path).to_pylist()
    assert row == {name: values[0] for name, values in list(COLUMNS.items())[:5]} | {"late": 1}


def test_the_first_part_of_a_mirrored_journal_is_not_taken_for_the_whole(tmp_path):
    whole = (GOLDEN / "journal.jsonl").read_bytes()
    (tmp_path / "journal.jsonl").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "journal.jsonl.000001").write_bytes(whole[len(whole) // 2 :])
    for path in (tmp_path, tmp_path / "journal.jsonl"):
        with pytest.raises(ValueError, match=r"is a mirror.* mirror= to a Run"):
            sr.history(path)


def test_values_that_come_late_go_to_their_own_steps(tmp_path):
    journal = Journal(tmp_path)
    journal.event("start", at_step=0)
    for step, name, value in [(2, "a", 1), (5, "a", 2), (4, "a", 3), (2, "a", 4), (1, "b", 5)]:
        journal.log(LogLine(step, {name: value}))
    journal.close()
    assert sr.history(tmp_path).to_pydict() == {
        "step": [1, 2, 4, 5],
        "loss": [None] * 4,
        "a": [None, 4, 3, 2],
        "b": [5, None, None, None],
    }


def test_a_run_with_no_step_has_no_row_and_a_bad_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"holds no journal\.jsonl"):
        sr.history(tmp_path)
    with pytest.raises(TypeError, match="must be a str or a Path"):
        sr.history(None)
    path = shutil.copy(GOLDEN / "journal.jsonl", tmp_path / "copy")
    Journal(tmp_path).path.write_text(path.read_text().splitlines()[0])
    assert sr.history(tmp_path).to_pydict() == {"step": [], "loss": []}
    path.write_text(path.read_text().replace('"accuracy": 0.25', '"accuracy": "high"'))
    with pytest.raises(ValueError, match="line 5 has 'high' for \"accuracy\" in place of a number"):
        sr.history(path)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hf-token x --lr 1", "--hf-token *** --lr 1"),
        ("--API_KEY=x --key x --auth x", "--API_KEY=*** --key *** --auth ***"),
        ("--aws-secret-access-key x", "--aws-secret-access-key ***"),
        ("db.password=x --use-token --lr 1", "db.password=*** --use-token --lr 1"),
        ('{"token":"x"}', '{"token":***'),
        ("--data=https://me:p@ss@host/a?sig=x", "--data=https://***@host/a?***"),
        ("s3://id:se/cret@bucket/a", "s3://***@bucket/a"),
        ("https://x@host/a", "https://***@host/a"),
        (f"hf_{'x' * 34} a=sk-proj-{'x' * 40}", "*** a=***"),
        ("--tokenizer gpt2 --max-tokens 9 --text-key a --bypass 1 token.txt", None),
        ("s3://bucket/part-?.csv hf://datasets/a/b@main/c <b>é task-classification1234", None),
        ("\udcff", r"\udcff"),
    ],
)
def test_secrets_are_hidden_and_other_arguments_stay(given, shown):
    fields = published(["train.py", *given.split()])
    assert fields == {"script": "train.py", "arguments": (shown or given).split()}


def test_any_command_line_fits_in_the_start_event(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["a.py", "run --token x y", *["😀" * 1000] * 1000])
    folder = RunFolder(tmp_path)
    folder.open()
    folder.start = RunStart({}, "raise")
    folder.begin_loop(0, 1)
    folder.release()
    [start] = read_all(folder.journal.path)
    assert start.fields["arguments"] == ["run --token ***", *["😀" * 1000] * 49, "..."]
