"""SIGTERM, SIGKILL, and two runs that want one folder."""

import os
import signal
import warnings

import psutil
import pytest

import forked
from harness import run_ranks, wait_until
from workloads import checkpoints, journal, linear, plain_loop, run_loop


def finish(folder, until):
    job = linear()
    return run_loop(job, job.run(folder), until)


@pytest.mark.parametrize(("ranks", "times"), [((2,), 1), ((0,), 2), ((0, 1, 2), 2)])
@pytest.mark.parametrize("when", ["before backward", "after the update"])
def test_sigterm_makes_all_ranks_save_at_the_end_of_that_step(tmp_path, ranks, times, when):
    def rank_main(rank):
        def send(step):
            for _ in range(times if rank in ranks and step.number == 3 else 0):
                os.kill(os.getpid(), signal.SIGTERM)

        job = linear()
        if when == "before backward":
            job.before, send = send, lambda step: None
        run_loop(job, job.run(tmp_path), 100, after=send)

    assert [ended.code for ended in forked.endings(3, rank_main)] == [143] * 3
    assert checkpoints(tmp_path) == ["step-00000004"]
    assert journal(tmp_path)[-1].items() >= {"event": "stop", "at_step": 4}.items()
    assert finish(tmp_path, 7) == plain_loop(linear(), 7)[4:]


def test_the_users_own_sigterm_handler_runs_after_the_save_and_is_put_back(tmp_path):
    def rank_main(rank):
        seen = []
        signal.signal(signal.SIGTERM, lambda *_: seen.append(checkpoints(tmp_path)))
        job = linear()
        with pytest.raises(SystemExit):
            run_loop(job, job.run(tmp_path), 9, lambda step: os.kill(os.getpid(), signal.SIGTERM))
        os.kill(os.getpid(), signal.SIGTERM)
        return seen

    assert forked.values(1, rank_main) == [[["step-00000001"]] * 2]


def test_a_live_run_holds_its_folder_and_a_killed_one_does_not(tmp_path):
    def rank_main(rank):
        def pause(step):
            if step.number == 2:
                (tmp_path / ".lock").read_bytes()  # as a backup of the folder would
                (tmp_path / "paused").touch()
                signal.pause()

        job = linear()
        run_loop(job, job.run(tmp_path, checkpoint_every=2), 9, pause)

    with forked.start(1, rank_main) as [first]:
        wait_until((tmp_path / "paused").exists, "the first run to train")
        before = journal(tmp_path)
        for error in forked.errors(2, lambda rank: linear().run(tmp_path)):
            assert f"in use by another live run (process {first.pid} on" in str(error)
        assert journal(tmp_path) == before
    assert finish(tmp_path, 5) == plain_loop(linear(), 5)[2:]


def test_two_runs_in_one_process_cannot_train_in_one_folder(tmp_path):
    job = linear()
    first = job.run(tmp_path)

    def start_another(step):
        with pytest.raises(RuntimeError, match="in use by another live run"):
            linear().run(tmp_path)

    run_loop(job, first, 1, start_another)
    finish(tmp_path, 2)
    with pytest.raises(RuntimeError, match="Another run has written"):
        run_loop(job, first, 3)
    assert finish(tmp_path, 4) == plain_loop(linear(), 4)[2:]


def test_a_rank_that_is_killed_does_not_leave_the_others_waiting(tmp_path):
    def rank_main(rank):
        job = linear()
        job.before = lambda step: (rank, step.number) == (1, 3) and os.kill(os.getpid(), 9)
        run_loop(job, job.run(tmp_path, checkpoint_every=2), 9)

    first, second, third = forked.endings(3, rank_main)
    assert second.code == -signal.SIGKILL
    assert "lost contact" in str(first.error)
    assert "lost contact" in str(third.error)
    assert finish(tmp_path, 5) == plain_loop(linear(), 5)[2:]


STARVED = """
import os, sys, numpy, torch, samerun.torch

ours = sys.argv[1] == "our group"
samerun.torch.init() if ours else torch.distributed.init_process_group("gloo")
comm = samerun.torch._comm.communicator.Communicator.of_all_ranks(own_group=False)
import torch.distributed.nn  # as making an optimizer does

for task in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(task, [min(os.sched_getaffinity(task))])
    if "runloop" in open(f"/proc/self/task/{task}/comm").read():
        os.sched_setscheduler(task, os.SCHED_IDLE, os.sched_param(0))
torch.distributed.all_reduce(torch.from_numpy(numpy.ones(1))) if ours else comm.all_gather("", 0)
"""


@pytest.mark.parametrize("group", ["our group", "the user's group"])
@pytest.mark.slow
def test_ranks_exit_cleanly_though_gloos_threads_lag_behind(group):
    for code, output in run_ranks(2, "-c", STARVED, group):
        assert code == 0, output


def test_a_forked_child_does_not_keep_a_killed_runs_lock(tmp_path):
    def rank_main(rank):
        def fork_and_die(step):
            if os.fork() == 0:
                (tmp_path / "forked").touch()
                wait_until((tmp_path / "done").exists, "the test to end")
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)

        job = linear()
        with warnings.catch_warnings(action="ignore"):  # of forking beside threads
            run_loop(job, job.run(tmp_path), 9, fork_and_die)

    with forked.start(1, rank_main) as [first]:
        try:
            wait_until((tmp_path / "forked").exists, "the fork")
            # A zombie is not enough: its other threads may still hold its files.
            wait_until(lambda: not psutil.pid_exists(first.pid), "the run to be gone")
            assert finish(tmp_path, 2) == plain_loop(linear(), 2)
        finally:
            (tmp_path / "done").touch()
