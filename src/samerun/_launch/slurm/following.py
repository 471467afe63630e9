"""Submits a batch script, copies its log to stdout, and learns its outcome from squeue.

squeue remembers an ended job for minutes, so no accounting database is needed. It is asked every
second at first and after a change, and every ten seconds otherwise.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from samerun._launch.attempt import STOPPED, say
from samerun._launch.keeper import noting_signals
from samerun._launch.slurm.batch import Log, Options

_PATIENCE_S = 600.0
_STOPPED_STATES = ("CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT")
_ENDED_STATES = (*_STOPPED_STATES, "COMPLETED", "FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY")
_FORGOTTEN = "FORGOTTEN"
# sbatch lets variables override a script's lines. These would undo what the script relies on.
_OVERRIDES = ("output", "error", "open-mode", "signal", "no-requeue", "array-inx", "wait")


class Submitted(NamedTuple):
    id: str
    cluster: str
    log_start: int
    """The size of what earlier jobs wrote to the same log."""


class _Status(NamedTuple):
    state: str
    wait_status: int = 0
    reason: str = ""


def submit(script: str, options: Options, log: Log) -> Submitted:
    """Hand the script to sbatch, or raise the reason why it would not run."""
    if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
        raise ValueError(
            f"{missing[0]} is not on the PATH. Run this on a login node of the cluster, or pass "
            "--dry-run to print the batch script."
        )
    # Slurm would fail the job with no word of why.
    if os.path.isdir(log.path("")) or not os.access(log.parent, os.W_OK | os.X_OK):
        raise ValueError(
            f"The log {log.path('JOBID')!r} cannot be written. Pass --log with a file in a folder "
            "that exists and that all nodes share."
        )
    names = [*_OVERRIDES, *("timelimit" if name == "time" else name for name, _ in options)]
    dropped = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    log_start = os.path.getsize(log.path("")) if log.name and os.path.exists(log.path("")) else 0
    answer = subprocess.run(
        ["sbatch", "--parsable"],
        input=os.fsencode(script),
        env={name: value for name, value in os.environ.items() if name not in dropped},
        capture_output=True,
    )
    remarks = " ".join(answer.stderr.decode(errors="replace").split())
    if answer.returncode or not answer.stdout.strip():
        raise ValueError(f"Slurm refused the job; --dry-run prints its script. {remarks}")
    if remarks:
        say(remarks)
    job_id, _, cluster = answer.stdout.split()[-1].decode().partition(";")
    return Submitted(job_id, cluster, log_start)


def follow(job: Submitted, log: Log) -> int:
    """Return the job's exit code. Ctrl-C, SIGTERM and SIGHUP end only the following."""
    tail = _Tail(log.path(job.id), job.log_start)
    way_on = f"Its log is {tail.path!r}, and `scancel {job.id}` ends it."
    with noting_signals() as signals:
        say(f"submitted job {job.id}. {way_on}")
        for status in _statuses(job):
            tail.copy()
            if status and status.state in (*_ENDED_STATES, _FORGOTTEN):
                return _outcome(job, status, tail)
            if signals:
                break
        say(f"no longer following job {job.id}, which goes on. {way_on}")
        return 128 + signals[0] if signals else 1


def _statuses(job: Submitted) -> Iterator[_Status | None]:
    """Yield the newest status five times a second, until Slurm has been silent for too long."""
    status, changed_at, silent_s = None, time.monotonic(), 0.0
    while silent_s < _PATIENCE_S:
        asked_at, new = time.monotonic(), _ask(job)
        if new and new != status:
            changed_at, status = asked_at, new
            if new.state == "PENDING" and new.reason != "None":
                say(f"job {job.id} waits in the queue ({new.reason}).")
        for _ in range(5 if asked_at - changed_at < 60 else 50):
            yield status
            time.sleep(0.2)
        silent_s = 0 if new else silent_s + time.monotonic() - asked_at
    say(f"squeue has not answered for {_PATIENCE_S:.0f} s.")


def _ask(job: Submitted) -> _Status | None:
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job.id}"]
    command += ["--Format=State:|,exit_code:|,Reason:|"]
    command += [f"--clusters={job.cluster}"] if job.cluster else []
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(
            command, env=variables, capture_output=True, errors="replace", timeout=60
        )
    except subprocess.TimeoutExpired:
        return None
    for line in answer.stdout.splitlines():
        if line.count("|") >= 3:
            state, wait_status, reason, *_ = line.split("|")
            return _Status(state, int(wait_status), reason)
    is_forgotten = answer.returncode == 0 or "Invalid job id" in answer.stderr
    return _Status(_FORGOTTEN) if is_forgotten else None


def _outcome(job: Submitted, status: _Status, tail: _Tail) -> int:
    if status.state == _FORGOTTEN:
        if f"job {job.id} finished.".encode() in tail.ending:
            return 0
        say(f"Slurm no longer knows job {job.id}, and its log does not say that it finished.")
        return 1
    if status.state == "COMPLETED":
        return 0
    if status.state in _STOPPED_STATES or status.wait_status == STOPPED << 8:
        how = status.state if status.state in _STOPPED_STATES else "stopped"
        say(f"job {job.id} ended early ({how}). Launch it again to continue.")
        return STOPPED
    if not tail.ending:
        say(
            f"job {job.id} ended as {status.state} ({status.reason}) and wrote no log. Check that "
            f"the nodes can write {tail.path!r}."
        )
    elif status.wait_status != 1 << 8:  # Otherwise the log ends with the cause.
        say(f"job {job.id} ended as {status.state} ({status.reason}).")
    return 1


class _Tail:
    """Copies what is added to a file, byte for byte."""

    def __init__(self, path: str, position: int) -> None:
        self.path, self.ending, self._position = path, b"", position

    def copy(self) -> None:
        # Opened anew each time: that is when NFS looks for another host's writes.
        try:
            file = open(self.path, "rb")  # noqa: SIM115 - errors of stdout must not be caught
        except OSError:
            return
        with file:
            file.seek(self._position)
            while data := file.read(1 << 20):
                self._position += len(data)
                self.ending = (self.ending + data)[-4096:]
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
