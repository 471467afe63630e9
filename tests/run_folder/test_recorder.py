"""What a run writes into its journal, with no model and no ranks."""

import contextlib
import errno
from unittest.mock import Mock

import pytest

from samerun._journal import StepLine, read
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.recorder import RunRecorder, RunStart


def line(step, loss=1.0):
    return StepLine(step, 0, loss, world_size=1, samples="a", data="b", gradient="c")


@contextlib.contextmanager
def training(path, step, **start):
    folder = RunFolder(path)
    folder.open()
    try:
        recorder = RunRecorder(folder, RunStart(1, {}, "raise", **start))
        recorder.begin_loop(step, until=9)
        yield recorder
    finally:
        folder.release()


def test_only_a_runs_first_loop_is_a_start(tmp_path):
    with training(tmp_path, 0, data_changes=["it has grown"]) as recorder:
        recorder.folder.release()
        recorder.begin_loop(0, until=9)
    names = [event.name for event in read(recorder.folder.journal.path)]
    assert names == ["start", "change", "continue"]


@pytest.mark.parametrize(
    ("is_exact", "drifted", "warns"),
    [(True, False, True), (False, False, False), (True, True, False)],
)
def test_a_step_that_comes_out_otherwise_is_warned_of_if_it_should_not(
    tmp_path, is_exact, drifted, warns
):
    with training(tmp_path, 0) as recorder:
        recorder.step(line(0))
        if drifted:
            recorder.stop_for_drift(1)
    warning = pytest.warns(UserWarning, match="Step 0 has another loss")
    with (
        training(tmp_path, 0, is_exact_resume=is_exact) as recorder,
        warning if warns else contextlib.nullcontext(),
    ):
        recorder.replay.check(line(0, loss=2.0))


def test_a_failed_write_is_raised_only_when_asked_for_and_once(tmp_path, monkeypatch):
    with training(tmp_path, 0) as recorder:
        full = OSError(errno.ENOSPC, "No space left on device")
        monkeypatch.setattr(recorder.folder.journal, "step", Mock(side_effect=full))
        recorder.step(line(0))
        with pytest.raises(OSError, match=r"journal\.jsonl: No space left.*Make room"):
            recorder.raise_deferred_error()
        recorder.raise_deferred_error()
