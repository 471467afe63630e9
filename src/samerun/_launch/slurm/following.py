"""Submits a batch script, copies its log to stdout, and learns its outcome from squeue.

squeue remembers an ended job for minutes, so no accounting database is needed. It is asked every
second at first and after a change, and every ten seconds otherwise.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from samerun._launch.slurm.batch import Log, Options
from samerun._launch.supervise.attempt import STOPPED, say
from samerun._launch.supervise.rank_process import noting_signals
from samerun._storage.hosts import look_again

_PATIENCE_S = 600.0
_STOPPED_STATES = ("CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT")
_ENDED_STATES = (*_STOPPED_STATES, "COMPLETED", "FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY")
_FORGOTTEN = "FORGOTTEN"
# sbatch lets variables override a script's lines. These would undo what the script relies on.
_OVERRIDES = ("output", "error", "open-mode", "signal", "no-requeue", "array-inx", "wait")
# A launcher inside another job has that job's variables. The new job's srun would take them for
# options, and since Slurm 23.11 refuses those that contradict its own.
_OF_ANOTHER_JOB = re.compile(
    r"SLURM_(CPUS_PER_|CPU_BIND|GPUS|GPU_BIND|MEM_PER_|NPROCS|NTASKS|PTY_|RESTART_COUNT|STEP|TRES_)"
)
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.M)
_STATUS = re.compile(r"^ *([A-Z_]+) *(?:\|([^|\n]*)\|([^|\n]*).*)?$", re.M)


class Submitted(NamedTuple):
    id: str
    cluster: str
    log_start: int
    """The size of what earlier jobs wrote to the same log."""


class _Status(NamedTuple):
    state: str
    exit_code: int | None = None
    """The batch script's. None if Slurm does not say, or a signal ended it."""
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
    if "SLURM_JOB_ID" in os.environ:
        dropped |= set(filter(_OF_ANOTHER_JOB.match, os.environ))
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
    # A site's wrapper may print lines of its own, before or after.
    if not (found := _JOB_ID.findall(printed := answer.stdout.decode(errors="replace"))):
        raise ValueError(
            f"sbatch gave no job id, but {' '.join(printed.split())!r}. The job may be in the "
            "queue all the same: look with squeue --me."
        )
    job_id, cluster = found[-1]
    return Submitted(job_id, cluster, log_start)


def follow(job: Submitted, log: Log) -> int:
    """Return the job's exit code. Ctrl-C, SIGTERM and SIGHUP end only the following."""
    tail = _Tail(log.path(job.id), job.log_start)
    way_on = f"Its log is {tail.path!r}, and `scancel {job.id}` ends it."
    with noting_signals() as signals:
        say(f"submitted job {job.id}. {way_on}")
        for status in _statuses(job, tail):
            tail.copy()
            if status is None and _has_finished(job, tail):
                return 0
            if status and status.state in (*_ENDED_STATES, _FORGOTTEN):
                return _outcome(job, status, tail)
            if signals:
                break
        say(f"no longer following job {job.id}, which goes on. {way_on}")
        return 128 + signals[0] if signals else 1


def _statuses(job: Submitted, tail: _Tail) -> Iterator[_Status | None]:
    """Yield the status five times a second, until Slurm and the log have long been silent.

    It is None while squeue gives no answer that can be read.
    """
    known, changed_at, silent_s = None, time.monotonic(), 0.0
    while silent_s < _PATIENCE_S:
        asked_at, status, position = time.monotonic(), _ask(job), tail.position
        if status and status != known:
            changed_at, known = asked_at, status
            if status.state == "PENDING" and status.reason not in ("None", ""):
                say(f"job {job.id} waits in the queue ({status.reason}).")
        for _ in range(5 if asked_at - changed_at < 60 else 50):
            yield status
            time.sleep(0.2)
        has_news = status or tail.position > position
        silent_s = 0 if has_news else silent_s + time.monotonic() - asked_at
    say(f"squeue has not answered for {_PATIENCE_S:.0f} s.")


def _ask(job: Submitted) -> _Status | None:
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job.id}"]
    command += [f"--clusters={job.cluster}"] if job.cluster else []
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    # The state alone is enough to follow a job, should a release not know the other fields.
    for fields in "--Format=State:|,exit_code:|,Reason:|", "--format=%T":
        try:
            answer = subprocess.run(
                [*command, fields], env=variables, capture_output=True, errors="replace", timeout=60
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        if found := _STATUS.findall(answer.stdout):
            state, code, reason = found[-1]
            return _Status(state, _exit_code(code.strip()), reason.strip())
        is_empty = not re.sub(r"CLUSTER: \S+", "", answer.stdout).strip()
        if "Invalid job id" in answer.stderr:
            return _Status(_FORGOTTEN)
    return _Status(_FORGOTTEN) if is_empty and answer.returncode == 0 else None


def _exit_code(text: str) -> int | None:
    """Read squeue's `exit_code`: a wait status up to Slurm 22.05, then `code:signal` or nothing.

    >>> [_exit_code(text) for text in ("36608", "143:0", "0:0", "9", "0:9", "", "-2", "N/A")]
    [143, 143, 0, None, None, None, None, None]
    """
    if not (match := re.fullmatch(r"(\d{1,5})(?::(\d+))?", text)):
        return None
    code, signal = (int(match[1]), int(match[2])) if match[2] else divmod(int(match[1]), 256)
    return None if signal else code


def _has_finished(job: Submitted, tail: _Tail) -> bool:
    return f"job {job.id} finished.".encode() in tail.ending


def _outcome(job: Submitted, status: _Status, tail: _Tail) -> int:
    if status.state == _FORGOTTEN:
        if _has_finished(job, tail):
            return 0
        say(f"Slurm no longer knows job {job.id}, and its log does not say that it finished.")
        return 1
    if status.state == "COMPLETED":
        return 0
    has_given_up = status.exit_code is None and b"launch: no requeues are left" in tail.ending
    if status.state in _STOPPED_STATES or status.exit_code == STOPPED or has_given_up:
        how = status.state if status.state in _STOPPED_STATES else "stopped"
        say(f"job {job.id} ended early ({how}). Launch it again to continue.")
        return STOPPED
    if not tail.ending:
        say(
            f"job {job.id} ended as {status.state} ({status.reason}) and wrote no log. Check that "
            f"the nodes can write {tail.path!r}."
        )
    elif status.exit_code != 1:  # Otherwise the log ends with the cause.
        say(f"job {job.id} ended as {status.state} ({status.reason}).")
    return 1


class _Tail:
    """Copies what is added to a file, byte for byte."""

    def __init__(self, path: str, position: int) -> None:
        self.path, self.ending, self.position = path, b"", position

    def copy(self) -> None:
        if not self.ending:
            look_again(self.path)
        # Opened anew each time: that is when NFS looks for another host's writes.
        try:
            file = open(self.path, "rb")  # noqa: SIM115 - errors of stdout must not be caught
        except OSError:
            return
        with file:
            file.seek(self.position)
            while data := file.read(1 << 20):
                self.position += len(data)
                self.ending = (self.ending + data)[-4096:]
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
