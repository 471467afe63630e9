"""What a run writes into its journal, with no model and no ranks."""

import contextlib
import errno
from unittest.mock import Mock

import pytest

from samerun._heartbeat import ATTEMPT_VARIABLE
from samerun._journal import LogLine, StepLine, read_all
from samerun._run_folder.folder import DRIFT, RunFolder, RunStart


def line(step, loss=1.0):
    return StepLine(step, 0, loss, world_size=1, samples="a", data="b", gradient="c")


@contextlib.contextmanager
def training(path, step, **start):
    folder = RunFolder(path)
    folder.open()
    try:
        folder.start = RunStart({"world_size": 1}, "raise", **start)
        folder.begin_loop(step, until=9)
        yield folder
    finally:
        folder.release()


def test_only_a_runs_first_loop_is_a_start(tmp_path):
    with training(tmp_path, 0, data_changes=["it has grown"]) as folder:
        folder.release()
        folder.begin_loop(0, until=9)
    names = [event.name for event in read_all(folder.journal.path)]
    assert names == ["start", "change", "continue"]


@pytest.mark.parametrize(
    ("is_exact", "drifted", "warns"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_a_step_that_comes_out_otherwise_is_warned_of_if_it_should_not(
    tmp_path, is_exact, drifted, warns
):
    with training(tmp_path, 0) as folder:
        folder.journal.step(line(0))
        if drifted:
            folder.journal.event("stop", at_step=1, reason=DRIFT)
    warning = pytest.warns(UserWarning, match="Step 0 has another loss")
    with (
        training(tmp_path, 0, is_exact=is_exact) as folder,
        warning if warns else contextlib.nullcontext(),
    ):
        folder.check_replay(line(0, loss=2.0))


def test_no_kind_of_line_is_written_once_the_folder_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setenv(ATTEMPT_VARIABLE, "job 1")
    monkeypatch.setattr("samerun._run_folder.lock._CHECK_EVERY_S", 0)
    with training(tmp_path, 0) as folder:
        folder.journal.step(line(0))
        before = folder.journal.path.read_bytes()
        (tmp_path / ".lock").unlink()  # as a later attempt does
        for write in (
            lambda journal: journal.step(line(1)),
            lambda journal: journal.log(LogLine(0, {"late": 1.0})),
            lambda journal: journal.event("checkpoint", at_step=1),
            lambda journal: journal.rewind(0),
        ):
            with folder.deferring_errors() as journal:
                write(journal)
            with pytest.raises(RuntimeError, match="has taken over"):
                folder.raise_deferred_error()
    assert folder.journal.path.read_bytes() == before


def test_logging_before_any_loop_mends_the_journal_once(tmp_path, monkeypatch):
    with training(tmp_path, 0) as folder:
        folder.journal.step(line(0))
    folder.journal.path.write_bytes(folder.journal.path.read_bytes()[:-9])
    folder = RunFolder(tmp_path)
    folder.open()
    monkeypatch.setattr(folder.journal, "rewind", rewind := Mock(wraps=folder.journal.rewind))
    for step in range(3):
        with folder.between_loops() as journal:
            journal.log(LogLine(step, {"a": 1.0}))
    assert rewind.call_count == 1
    assert [entry.step for entry in list(read_all(journal.path))[1:]] == [0, 1, 2]


def test_a_failed_write_is_raised_only_when_asked_for_and_once(tmp_path, monkeypatch):
    with training(tmp_path, 0) as folder:
        full = OSError(errno.ENOSPC, "No space left on device")
        monkeypatch.setattr(folder.journal, "step", Mock(side_effect=full))
        with folder.deferring_errors() as journal:
            journal.step(line(0))
        with pytest.raises(OSError, match=r"journal\.jsonl: No space left.*Make room"):
            folder.raise_deferred_error()
        folder.raise_deferred_error()
