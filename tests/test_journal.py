import contextlib
import json
import math
import resource
import tracemalloc

import pytest

from samerun._journal import Event, Journal, StepLine, read_all

from harness import TESTS, run_python

GOLDEN = TESTS / "golden" / "journal-v1" / "journal.jsonl"


def add_step(journal, step, loss=1.0):
    journal.step(StepLine(step, 0, loss, world_size=2, samples="a", data="b", gradient="c"))


def outline(path):
    return [entry.step if isinstance(entry, StepLine) else entry.name for entry in read_all(path)]


@pytest.fixture
def journal(tmp_path):
    """A run that was killed at step 4, with a checkpoint after step 1."""
    with contextlib.closing(Journal(tmp_path)) as journal:
        journal.event("start", at_step=0, until=9)
        for step in range(4):
            add_step(journal, step)
            if step == 1:
                journal.event("checkpoint", at_step=2)
        yield journal


def replace_line(path, number, line):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[number - 1] = line + b"\n"
    path.write_bytes(b"".join(lines))


def test_the_golden_journal_opens_whole():
    entries = list(read_all(GOLDEN))
    assert len(entries) == len(GOLDEN.read_bytes().splitlines())
    assert outline(GOLDEN) == [
        *["start", 0, 1, "checkpoint", "checkpoint", "stop", "start", "fallback", 2, 3],
        *["checkpoint", "end", "continue", 4, 4, 6, "checkpoint", "end"],
    ]
    digests = "e8a4720d6c19b3f5", "37f9b5c2018de64a", "0ac35e98d7124fb6"
    assert entries[2] == StepLine(1, 0, 3.0000000000000004, 2, *digests, 1790000002.5)
    assert entries[6].fields["changed"] == {"threads": [1, 2]}


def test_the_writer_still_writes_the_golden_journal(tmp_path, monkeypatch):
    with contextlib.closing(Journal(tmp_path)) as journal:
        for entry in read_all(GOLDEN):
            monkeypatch.setattr("time.time", lambda entry=entry: entry.time)
            if isinstance(entry, Event):
                added = ("event", "format", "time")
                fields = {key: value for key, value in entry.fields.items() if key not in added}
                journal.event(entry.name, **fields)
            else:
                journal.step(entry)
    assert journal.path.read_bytes() == GOLDEN.read_bytes()


@pytest.mark.parametrize("loss", [0.1 + 0.2, -0.0, 5e-324, 1.7e308, math.nan, math.inf, -math.inf])
def test_a_loss_keeps_its_bits_in_strict_json(journal, loss):
    add_step(journal, 4, loss)
    json.loads(journal.path.read_text().splitlines()[-1], parse_constant=pytest.fail)
    assert list(read_all(journal.path))[-1].loss.hex() == loss.hex()


def test_nothing_is_touched_before_the_first_write(tmp_path):
    journal = Journal(tmp_path / "run")
    journal.rewind(0)
    journal.sync()
    journal.close()
    assert list(tmp_path.iterdir()) == []


def test_a_write_after_close_reopens(journal):
    journal.close()
    journal.close()
    add_step(journal, 4)
    journal.sync()
    assert outline(journal.path)[-2:] == [3, 4]


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (0, ["start", "checkpoint"]),
        (1, ["start", 0, "checkpoint"]),
        (2, ["start", 0, 1, "checkpoint"]),
        (9, ["start", 0, 1, "checkpoint", 2, 3]),
    ],
)
def test_rewind_drops_later_steps_and_keeps_events(journal, step, kept):
    journal.rewind(step)
    add_step(journal, step)
    assert outline(journal.path) == [*kept, step]
    assert list(journal.path.parent.iterdir()) == [journal.path]


@pytest.mark.parametrize("step", [9, 10, 100])
def test_rewind_compares_steps_as_numbers(journal, step):
    for number in range(4, 110):
        add_step(journal, number)
    assert journal.rewind(step)[0].step == step
    assert outline(journal.path)[4:] == list(range(2, step))


@pytest.mark.parametrize("zeros", [b"", b"\0" * 50], ids=["cut", "zero-filled"])
def test_a_journal_torn_at_any_byte_reads_and_resumes(journal, zeros):
    whole, entries = journal.path.read_bytes(), outline(journal.path)
    for size in range(len(whole)):
        journal.path.write_bytes(whole[:size] + zeros)
        intact = entries[: whole[: size + (not zeros)].count(b"\n")]
        assert outline(journal.path) == intact
        journal.rewind(9)
        journal.event("start", at_step=9)
        assert outline(journal.path) == [*intact, "start"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"step": 0, "ep', "is not one JSON object"),
        (b"# a note", "is not one JSON object: '# a note'"),
        (b"[1]", "is not one JSON object"),
        (b'{"at_step": 2}', 'has neither "event" nor "step"'),
        pytest.param(b"[" * 100_000, "is not one JSON object", id="deep"),
        pytest.param(b"\0" * (3 << 20), "is not one JSON object", id="long"),
        (b"\xff\xfe", "is not UTF-8"),
        (b'{"step": 0}', 'has no "epoch"'),
        (b'{"step": true}', 'has True for "step"'),
        (b'{"step": 0, "epoch": 0, "loss": "2,5"}', "has '2,5' for \"loss\""),
        (b'{"event": "end", "at_step": -1}', 'has -1 for "at_step"'),
        (b'{"event": "start", "format": 1, "changed": {"a": 1}}', 'has .* for "changed"'),
    ],
)
def test_damage_is_named_by_the_reader_and_does_not_stop_a_resume(journal, line, complaint):
    replace_line(journal.path, 2, line)
    with pytest.raises(ValueError, match=rf"journal\.jsonl, line 2 {complaint}"):
        outline(journal.path)
    journal.rewind(1)
    assert journal.path.read_bytes().split(b"\n")[1] == line
    replace_line(journal.path, 2, b"")
    assert outline(journal.path) == ["start", "checkpoint"]


def test_a_damaged_first_line_does_not_stop_a_resume(journal):
    replace_line(journal.path, 1, b"???")
    journal.rewind(2)
    assert len(journal.path.read_bytes().splitlines()) == 4


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"notes", "not a samerun journal"),
        (b"step,loss\n1,2.5\n", "not a samerun journal"),
        (b'{"step": 5, "loss": 2.5}\n', "not a samerun journal"),
        (b'{"event": "login"}\n', "not a samerun journal"),
        (GOLDEN.read_bytes().replace(b"\n", b"\r"), "not a samerun journal"),
        (GOLDEN.read_text().encode("utf-16"), "not a samerun journal"),
        (b'{"event": "start", "format": 2}\n', "format 2.*Upgrade"),
        (GOLDEN.read_bytes() + b'{"event": "start", "format": 2}\n', "format 2.*Upgrade"),
    ],
    ids=["text", "csv", "other-steps", "other-events", "cr", "utf-16", "newer", "newer-restart"],
)
def test_foreign_and_newer_files_are_refused_unchanged(tmp_path, content, complaint):
    journal = Journal(tmp_path)
    journal.path.write_bytes(content)
    with pytest.raises(ValueError, match=complaint):
        journal.rewind(0)
    with pytest.raises(ValueError, match=complaint):
        outline(journal.path)
    assert journal.path.read_bytes() == content


def test_carriage_returns_for_line_ends_are_named(tmp_path):
    (tmp_path / "copy").write_bytes(GOLDEN.read_bytes().replace(b"\n", b"\r"))
    with pytest.raises(ValueError, match="line 1 holds several objects parted by CR"):
        outline(tmp_path / "copy")


def test_two_journals_joined_are_refused(tmp_path):
    (tmp_path / "both").write_bytes(GOLDEN.read_bytes() * 2)
    with pytest.raises(ValueError, match="line 20 has step 0 after step 6"):
        outline(tmp_path / "both")


def test_unknown_keys_and_events_are_ignored(journal):
    before = outline(journal.path)
    journal.event("resize", nodes=3)
    journal.path.write_text(journal.path.read_text().replace('"time"', '"new": [1], "time"'))
    assert outline(journal.path) == before


def test_a_journal_saved_by_a_windows_editor_reads_the_same(tmp_path):
    text = GOLDEN.read_text().strip().replace("\n", "\r\n\r\n")
    (tmp_path / "copy").write_bytes(text.encode("utf-8-sig"))
    assert repr(list(read_all(tmp_path / "copy"))) == repr(list(read_all(GOLDEN)))


# The size limit cuts a write short and fails the next one, as a full disk does.
FULL_DISK = """
import resource, sys
from samerun._journal import Journal
journal = Journal(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {hard}))
try:
    journal.{call}
except OSError:
    resource.setrlimit(resource.RLIMIT_FSIZE, ({hard}, {hard}))
    journal.event("end", at_step=4)
"""


@pytest.mark.parametrize(("call", "room"), [("event('stop', at_step=4)", 10), ("rewind(1)", -500)])
def test_a_full_disk_leaves_the_journal_as_it_was(journal, call, room):
    before = outline(journal.path)
    limit, hard = journal.path.stat().st_size + room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    code = FULL_DISK.format(limit=limit, hard=hard, call=call)
    assert run_python("-c", code, journal.path.parent) == (0, "")
    assert outline(journal.path) == [*before, "end"]
    assert list(journal.path.parent.iterdir()) == [journal.path]


def test_rewind_does_not_hold_the_journal_in_memory(journal):
    for step in range(4, 30_000):  # Well above the two file buffers, of 128 kB in Python 3.14.
        add_step(journal, step)
    journal.event("stop", at_step=30_000)
    tracemalloc.start()
    try:
        journal.rewind(9_000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outline(journal.path)[-2:] == [8_999, "stop"]
    assert peak < journal.path.stat().st_size / 10
