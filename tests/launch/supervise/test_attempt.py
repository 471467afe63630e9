"""The verdict on an attempt, from real processes that need neither torch nor a launcher."""

import json
import signal
import subprocess
import time

import pytest

from samerun._launch.supervise.attempt import STOPPED, Attempt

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
    return Attempt(dict(enumerate(ranks)), {0: tmp_path / "0", 1: tmp_path / "1"}, 600)


def record(path, code, age_s=0):
    path.write_text(json.dumps({"time": time.monotonic() - age_s, "code": code, "report": "why"}))


def finish(process, code):
    process.communicate(b"%d\n" % code)


def test_a_kill_is_the_cause_even_if_a_peer_is_seen_to_exit_first(
    ranks, attempt, tmp_path, monkeypatch
):
    monkeypatch.setattr("samerun._launch.supervise.attempt.EXIT_LAG_S", 60)
    record(tmp_path / "0", 1)
    finish(ranks[0], 1)
    assert not attempt.poll(None)
    ranks[1].kill()
    ranks[1].wait()
    assert attempt.poll(None)
    assert attempt.first_failure()[1:] == (1, -signal.SIGKILL, "")


def test_a_peer_that_the_launcher_kills_is_not_the_cause(ranks, attempt, tmp_path, monkeypatch):
    monkeypatch.setattr("samerun._launch.supervise.attempt._FAILURE_GRACE_S", 0)
    record(tmp_path / "1", 1)
    finish(ranks[1], 1)
    wait_until(lambda: attempt.poll(None), "the ranks to end")
    assert ranks[0].returncode == -signal.SIGKILL
    assert attempt.first_failure()[1:] == (1, 1, "why")


def test_a_peer_that_exits_143_after_a_failure_does_not_prevent_the_restart(ranks, attempt):
    finish(ranks[0], 1)
    assert not attempt.poll(None)
    finish(ranks[1], STOPPED)
    assert attempt.poll(None)
    assert (attempt.stopping, attempt.first_failure().rank) == (False, 0)


def test_a_rank_that_failed_but_cannot_exit_does_not_hang_the_job(ranks, attempt, tmp_path):
    record(tmp_path / "1", 1, age_s=60)
    finish(ranks[0], 0)
    wait_until(lambda: attempt.poll(None), "the ranks to end", timeout_s=20)
    assert attempt.first_failure()[1:] == (1, 1, "why")


def test_a_rank_that_is_slow_to_exit_after_a_stop_keeps_its_time(ranks, attempt, tmp_path):
    record(tmp_path / "1", STOPPED, age_s=60)
    finish(ranks[0], STOPPED)
    assert not attempt.poll(None)
    finish(ranks[1], STOPPED)
    assert attempt.poll(None)
    assert (ranks[1].returncode, attempt.stopping, attempt.first_failure()) == (STOPPED, True, None)
