"""Real processes for tests: started on loopback, waited for under a deadline, always reaped."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

TESTS = Path(__file__).parent
ROOT = TESTS.parent


class Result(NamedTuple):
    code: int
    output: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Python:
    """One `python *args` process, with stdout and stderr kept together."""

    def __init__(self, *args, env=None, cwd=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self.process = subprocess.Popen(
            [sys.executable, *map(str, args)],
            env={**os.environ, "PYTHONPATH": str(TESTS), "PYTHONUNBUFFERED": "1", **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.pid = self.process.pid

    @property
    def output(self):
        text = os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")
        # Older releases of torch print this for every group, and cannot be told not to.
        return re.sub(r"(?m)^\[Gloo\] Rank \d+ is connected to [\w .]+ : \d+\n", "", text)

    def wait(self, timeout_s=200):
        try:
            return Result(self.process.wait(timeout_s), self.output)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout_s} s:\n{self.output}") from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._log.close()


def run_python(*args, **options):
    with Python(*args, **options) as process:
        return process.wait()


def rank_variables(world_size):
    """Return, for each rank, the variables that torchrun would set."""
    shared = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    return [{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(world_size))]


@contextlib.contextmanager
def start_ranks(world_size, *args):
    """Start `python *args` once per rank."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Python(*args, env=env)) for env in rank_variables(world_size)]


def run_ranks(world_size, *args):
    with start_ranks(world_size, *args) as ranks:
        return [rank.wait() for rank in ranks]
