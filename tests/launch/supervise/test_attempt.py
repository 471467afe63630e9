"""How an attempt ends, from real processes that need neither torch nor a launcher."""

import json
import signal
import subprocess
import time

import pytest

from samerun._launch.job import JobControl
from samerun._launch.policy import STOPPED
from samerun._launch.supervise.attempt import Attempt
from samerun._launch.supervise.hangs import HangWatch
from samerun._launch.supervise.rank import RECORD_FILE
from samerun._launch.supervise.rank_process import RankProcess

from harness import wait_until


@pytest.fixture
def ranks():
    """Two processes that ignore SIGTERM, and exit with the code that they read."""
    command = ["sh", "-c", "trap '' TERM; echo; read code; exit $code"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(command, start_new_session=True, **pipes) as first,
        subprocess.Popen(command, start_new_session=True, **pipes) as second,
    ):
        first.stdout.readline()
        second.stdout.readline()
        yield [first, second]


@pytest.fixture
def attempt(ranks, tmp_path):
    watched = []
    for number, process in enumerate(ranks):
        (tmp_path / str(number)).mkdir()
        watch = HangWatch(process.pid, str(tmp_path / str(number)), 0, set())
        watched.append(RankProcess(number, process, watch))
    return Attempt(watched, JobControl(len(ranks)), 600)


def record(folder, code, age_s=0):
    (folder / RECORD_FILE).write_text(json.dumps([time.monotonic() - age_s, code, "why", False]))


def finish(process, code):
    process.communicate(b"%d\n" % code)


def test_a_kill_is_the_cause_even_if_a_peer_is_seen_to_exit_first(
    ranks, attempt, tmp_path, monkeypatch
):
    monkeypatch.setattr("samerun._launch.supervise.rank_process._EXIT_LAG_S", 60)
    record(tmp_path / "0", 1)
    finish(ranks[0], 1)
    assert not attempt.poll()
    ranks[1].kill()
    ranks[1].wait()
    assert attempt.poll()
    assert attempt.first_failure()[1:4] == (1, -signal.SIGKILL, "")


def test_a_peer_that_the_launcher_kills_is_not_the_cause(ranks, attempt, tmp_path, monkeypatch):
    monkeypatch.setattr("samerun._launch.supervise.attempt._FAILURE_GRACE_S", 0)
    record(tmp_path / "1", 1)
    finish(ranks[1], 1)
    wait_until(lambda: attempt.poll(), "the ranks to end")
    assert ranks[0].returncode == -signal.SIGKILL
    assert attempt.first_failure()[1:4] == (1, 1, "why")


def test_a_peer_that_exits_143_after_a_failure_does_not_prevent_the_restart(ranks, attempt):
    finish(ranks[0], 1)
    assert not attempt.poll()
    finish(ranks[1], STOPPED)
    assert attempt.poll()
    assert (attempt.is_stopping, attempt.first_failure().rank) == (False, 0)


def test_a_rank_that_failed_but_cannot_exit_does_not_hang_the_job(ranks, attempt, tmp_path):
    record(tmp_path / "1", 1, age_s=60)
    finish(ranks[0], 0)
    wait_until(lambda: attempt.poll(), "the ranks to end", timeout_s=20)
    assert attempt.first_failure()[1:4] == (1, 1, "why")


def test_a_rank_that_is_slow_to_exit_after_a_stop_keeps_its_time(ranks, attempt, tmp_path):
    record(tmp_path / "1", STOPPED, age_s=60)
    finish(ranks[0], STOPPED)
    assert not attempt.poll()
    finish(ranks[1], STOPPED)
    assert attempt.poll()
    assert ranks[1].returncode == STOPPED
    assert (attempt.is_stopping, attempt.first_failure()) == (True, None)
