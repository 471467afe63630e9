"""Whole training scripts with workers: how they start, and how they end."""

import contextlib
import os
import signal
import textwrap
from pathlib import Path

import psutil
import pytest

from harness import Python, is_running, run_python, wait_until

STUCK = """
import ctypes, os, signal, sys, time
import samerun as sr

signal.signal(signal.SIGINT, signal.default_int_handler)

def read(i):
    if i >= 2:
        open(f"stuck-{os.getpid()}", "w").close()
        ctypes.PyDLL(None).sleep(600)  # native code that holds the GIL
    return i

batches = iter(sr.Loader(sr.Dataset(range(8)).map(read), global_batch_size=1, workers=2))
next(batches), next(batches)
open("waiting", "w").close()
next(batches)
"""

JOB = """
import os, sys, time
import samerun as sr

shift = int(sys.argv[1])
loader = sr.Loader(sr.Dataset(range(40)).map(lambda i: i + shift), global_batch_size=2, workers=1)
found = []
for batch in loader:
    found += batch.tolist()
    open(f"started-{shift}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
print(found == list(range(shift, shift + 40)))
"""


def write(folder, name, text):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


@contextlib.contextmanager
def stuck_job(folder):
    """Yield a script that is waiting for two workers that will never answer, and their pids."""
    with Python("-c", STUCK, cwd=folder) as job:
        wait_until(lambda: len(list(folder.iterdir())) == 3, "both workers to be stuck")
        workers = psutil.Process(job.pid).children()
        assert len(workers) == 2
        try:
            yield job, [worker.pid for worker in workers]
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()


def test_no_worker_or_shared_memory_outlives_a_killed_parent(tmp_path):
    with stuck_job(tmp_path) as (job, workers):
        for pid in [job.pid, *workers]:
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            shared = [line for line in maps if line.split()[1] == "rw-s"]
            # Memory without a name goes with the last process that holds it.
            assert shared
            assert [line for line in shared if not line.endswith("(deleted)")] == []
        os.kill(job.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")


def test_ctrl_c_does_not_wait_for_stuck_workers(tmp_path):
    with stuck_job(tmp_path) as (job, workers):
        # A terminal signals the foreground process group, which the workers are not in.
        assert os.getpgid(job.pid) not in map(os.getpgid, workers)
        os.kill(job.pid, signal.SIGINT)
        code, output = job.wait(timeout_s=90)
        assert (code, output.count("Traceback")) == (-signal.SIGINT, 1), output
        assert not any(map(is_running, workers))


def test_two_jobs_run_at_once_after_one_was_killed(tmp_path):
    with Python("-c", JOB, 0, cwd=tmp_path):
        wait_until((tmp_path / "started-0").exists, "the job to start")
    with Python("-c", JOB, 1, cwd=tmp_path) as one, Python("-c", JOB, 2, cwd=tmp_path) as two:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 3, "both jobs to start")
        (tmp_path / "go").touch()
        assert one.wait() == two.wait() == (0, "True\n")


@pytest.mark.parametrize("command", [["train.py"], ["-m", "train"]])
def test_an_unguarded_script_runs_once_and_its_workers_see_what_it_set_up(tmp_path, command):
    write(
        tmp_path,
        "settings.py",
        """
        import argparse

        parser = argparse.ArgumentParser()
        parser.add_argument("--shift", type=int, required=True)
        SHIFT = parser.parse_args().shift
        SCALE = 1

        def transform(x):
            return x * SCALE + SHIFT
        """,
    )
    write(
        tmp_path,
        "train.py",
        """
        import functools
        import sys
        from dataclasses import dataclass
        from random import randrange

        import samerun as sr
        import settings

        print("started")
        settings.SCALE = 10

        @dataclass
        class Sample:
            value: int
            noise: int

        @functools.cache
        def factorial(n):
            return n * factorial(n - 1) if n else 1

        data = sr.Dataset(range(1, 4)).map(factorial).map(settings.transform)
        data = data.map(lambda x: Sample(x, randrange(10**9)))
        [batch] = sr.Loader(data, global_batch_size=3, workers=1)
        print([sample.value for sample in batch], batch == list(data), "torch" in sys.modules)
        """,
    )
    result = run_python("-Werror", *command, "--shift", 5, cwd=tmp_path)
    assert result == (0, "started\n[15, 25, 65] True False\n")


def test_a_forked_child_starts_its_own_workers_and_leaves_those_of_its_parent(tmp_path):
    script = """
        import os, sys
        import samerun as sr

        data = sr.Dataset(range(1)).map(lambda _: (os.getpid(), os.getppid()))
        loader = sr.Loader(data, global_batch_size=1, workers=1)
        before = loader.step(0).batch
        if os.fork() == 0:
            print(loader.step(0).batch[1].item() == os.getpid())
            sys.exit()
        os.wait()
        print(loader.step(0).batch == before)
    """
    result = run_python("-Wignore::DeprecationWarning", write(tmp_path, "train.py", script))
    assert result == (0, "True\nTrue\n")
