"""Runs a job under Slurm: writes a batch script, submits it, and follows it.

The batch script handles restarts and requeues, so a submitted job does not need the launcher. A
resize stops the job and submits another. The output of every Slurm release is understood. squeue
remembers an ended job for minutes, so Slurm's accounting is not needed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple

from samerun._launch import environment
from samerun._launch.job import Engine, Flag, Handle, Job, JobControl, at_least, say
from samerun._launch.policy import STOPPED
from samerun._launch.slurm import batch
from samerun._storage.network_fs import revalidate
from samerun._storage.paths import local_path

_TIME_HELP = "time limit of each allocation, as 90, 4:00:00 or 2-0"
_SBATCH_HELP = "any other long option of sbatch, as in --sbatch gpus-per-node=8; may be repeated"
_REQUEUES_HELP = "how often the job may requeue itself"
_PATIENCE_S = 600.0
_STOP_AGAIN_S = 5.0
_STOPPED_STATES = ("CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT")
_FAILED_STATES = ("FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY")
_FORGOTTEN = "FORGOTTEN"  # Our name for the state of a job that Slurm no longer knows.
_ENDED_STATES = ("COMPLETED", _FORGOTTEN, *_STOPPED_STATES, *_FAILED_STATES)
# SBATCH_* variables override #SBATCH lines. The script relies on these options, so they are unset.
_OVERRIDES = ("output", "error", "open-mode", "signal", "no-requeue", "array-inx", "wait")
# A launcher inside another job has that job's variables. The new job's srun would take them for
# options, and since Slurm 23.11 refuses those that contradict its own.
OF_ANOTHER_JOB = re.compile(
    r"SLURM_(CPUS_PER_|CPU_BIND|GPUS|GPU_BIND|MEM_PER_|NPROCS|NTASKS|PTY_|RESTART_COUNT|STEP|TRES_)"
)
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.M)
_STATUS = re.compile(r"^ *([A-Z_]+) *(?:\|([^|\n]*)\|([^|\n]*).*)?$", re.M)


@dataclasses.dataclass(frozen=True)
class SlurmOptions:
    time: Annotated[str | None, Flag(_TIME_HELP, "LIMIT")] = None
    partition: Annotated[str | None, Flag("the partition to submit to", "NAME")] = None
    sbatch: Annotated[tuple[str, ...], Flag(_SBATCH_HELP, "NAME[=VALUE]")] = ()
    log: Annotated[str | None, Flag("the job's log (default: samerun-JOBID.log)", "FILE")] = None
    max_requeues: Annotated[int, Flag(_REQUEUES_HELP, "K", at_least(0))] = 100
    dry_run: Annotated[bool, Flag("print the batch script and submit nothing")] = False


class SlurmEngine(Engine[SlurmOptions]):
    summary = "a Slurm batch job"
    Options = SlurmOptions

    def _start(self, job: Job) -> Handle:
        options = self.options
        log = batch.LogLocation(os.getcwd(), options.log and str(local_path(options.log, "--log")))
        given = batch.sbatch_options(options.sbatch, time=options.time, partition=options.partition)
        variables = _sbatch_variables(job.variables, given)

        def script(ranks: int) -> str:
            return batch.script(job, ranks, given, log, options.max_requeues)

        first_ranks = job.ranks or batch.gpus_per_node(dict(given))
        if options.dry_run:
            print(script(first_ranks), end="")
            return Handle(first_ranks, lambda _: 0)
        first = _SlurmJob(script(first_ranks), variables, log)

        def supervise(control: JobControl) -> int:
            current, ranks = first, first_ranks
            while True:
                code = current.follow(ranks, control)
                if code != STOPPED or not current.resize or control.stop_signal:
                    return code
                say(f"resizing, because {current.resize}.")
                ranks = control.wanted_ranks
                current = _SlurmJob(script(ranks), variables, log)

        def check_size(ranks: int) -> None:
            code, _, why = _sbatch("--test-only", script(ranks), variables)
            if code:
                raise ValueError(f"Slurm would refuse a job of that size. Ask for another. {why}")

        return Handle(first_ranks, supervise, check_size)


class _Status(NamedTuple):
    state: str
    exit_code: int | None = None
    """The batch script's exit code. None if Slurm does not say, or a signal ended the script."""
    reason: str = ""


class _SlurmJob:
    def __init__(self, script: str, variables: Mapping[str, str], log: batch.LogLocation) -> None:
        """Submit the script with sbatch, or raise ValueError with the reason why it cannot run."""
        if missing := [name for name in ("sbatch", "squeue") if not shutil.which(name)]:
            raise ValueError(
                f"{missing[0]} is not on the PATH. Run this on a login node of the cluster, or "
                "pass --dry-run to print the batch script."
            )
        # Slurm would fail the job with no word of why.
        if os.path.isdir(log.path("")) or not os.access(log.parent, os.W_OK | os.X_OK):
            raise ValueError(
                f"The log {log.path('JOBID')!r} cannot be written. Pass --log with a file in a "
                "folder that exists and that all nodes share."
            )
        # What earlier jobs wrote to the same log is not shown.
        start = os.path.getsize(log.path("")) if log.name and os.path.exists(log.path("")) else 0
        code, printed, remarks = _sbatch("--parsable", script, variables)
        if code or not printed.strip():
            raise ValueError(f"Slurm refused the job; --dry-run prints its script. {remarks}")
        say(remarks)
        # A site's wrapper may print lines of its own, before or after.
        if not (found := _JOB_ID.findall(printed)):
            raise ValueError(
                f"sbatch gave no job id, but {' '.join(printed.split())!r}. The job may be in the "
                "queue all the same: look with squeue --me."
            )
        self._id, self._cluster = found[-1]
        self._tail, self._changed_at = LogTail(log.path(self._id), start), time.monotonic()
        self.resize = ""
        """Why the job was stopped for a resize, or "" if it was not."""

    def follow(self, ranks: int, control: JobControl) -> int:
        """Copy the job's log and return its exit code. A forwarded signal leaves it running."""
        hint = f"Its log is {self._tail.path!r}, and `scancel {self._id}` ends it."
        say(f"submitted job {self._id}. {hint}")
        stop_sent_at = -math.inf
        for status in self._statuses():
            self._tail.copy()
            says_finished = f"job {self._id} finished.".encode() in self._tail.ending
            if says_finished and (status is None or status.state == _FORGOTTEN):
                return 0
            if status:
                control.running_ranks = ranks if status.state == "RUNNING" else 0
                if status.state in _ENDED_STATES:
                    return self._exit_code(status, control.is_stop_requested or bool(self.resize))
            if not control.stop_signal:
                self.resize = self.resize or control.resize_reason(ranks)
            is_stopping = control.is_stop_requested or self.resize
            # Repeated, because a job that is just starting or being requeued misses the signal.
            if is_stopping and time.monotonic() - stop_sent_at > _STOP_AGAIN_S:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self._call("scancel", "--state=PENDING", self._id)
                    # A plain scancel would leave the ranks only the cluster's KillWait to save.
                    self._call("scancel", "--state=RUNNING", "--batch", "--signal=USR2", self._id)
                stop_sent_at = self._changed_at = time.monotonic()
            if control.forwarded:
                break
        say(f"no longer following job {self._id}, which goes on. {hint}")
        return control.stop_code if control.forwarded else 1

    def _statuses(self) -> Iterator[_Status | None]:
        """Yield the status five times a second, until Slurm and the log have long been silent.

        squeue is asked every second for a minute after each change, and every ten otherwise.
        """
        known, silent_s = None, 0.0
        while silent_s < _PATIENCE_S:
            asked_at, position, status = time.monotonic(), self._tail.position, self._ask_squeue()
            if status and status != known:
                self._changed_at, known = asked_at, status
                if status.state == "PENDING" and status.reason not in ("None", ""):
                    say(f"job {self._id} waits in the queue ({status.reason}).")
            for ticks in range(1, 51):
                yield status
                time.sleep(0.2)
                if ticks >= 5 and asked_at - self._changed_at < 60:
                    break
            has_news = status or self._tail.position > position
            silent_s = 0 if has_news else silent_s + time.monotonic() - asked_at
        say(f"squeue has not answered for {_PATIENCE_S:.0f} s.")

    def _ask_squeue(self) -> _Status | None:
        """Return the status, or None if squeue gives no answer that can be read."""
        options = "--noheader", "--states=all", f"--jobs={self._id}"
        # The state alone is enough to follow a job, should a release not know the other fields.
        for fields in "--Format=State:|,exit_code:|,Reason:|", "--format=%T":
            try:
                answer = self._call("squeue", *options, fields)
            except (OSError, subprocess.TimeoutExpired):
                return None
            if found := _STATUS.findall(answer.stdout):
                state, code, reason = found[-1]
                return _Status(state, _parse_exit_code(code.strip()), reason.strip())
            if "Invalid job id" in answer.stderr:
                return _Status(_FORGOTTEN)
        is_empty = not re.sub(r"CLUSTER: \S+", "", answer.stdout).strip()
        return _Status(_FORGOTTEN) if is_empty and answer.returncode == 0 else None

    def _call(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run a Slurm command on the job's cluster, without variables such as SQUEUE_*."""
        cluster = [f"--clusters={self._cluster}"] if self._cluster else []
        command, prefix = [program, *cluster, *arguments], f"{program.upper()}_"
        env = {k: v for k, v in environment.snapshot().items() if not k.startswith(prefix)}
        return subprocess.run(command, env=env, capture_output=True, errors="replace", timeout=60)

    def _exit_code(self, status: _Status, is_stopping: bool) -> int:
        job_id, ending = self._id, self._tail.ending
        if status.state == "COMPLETED":
            return 0
        if status.state == _FORGOTTEN:
            say(f"Slurm no longer knows job {job_id}, and its log does not say that it finished.")
            return 1
        # Ignore the state, because our signal kills a script that has not yet set its traps.
        if is_stopping and status.exit_code != 1:
            return STOPPED
        has_given_up = status.exit_code is None and b"launch: no requeues are left" in ending
        if status.state in _STOPPED_STATES or status.exit_code == STOPPED or has_given_up:
            how = status.state if status.state in _STOPPED_STATES else "stopped"
            say(f"job {job_id} ended early ({how}). Launch it again to continue.")
            return STOPPED
        ended = f"job {job_id} ended as {status.state} ({status.reason})"
        if not ending:
            say(f"{ended} and wrote no log. Check that the nodes can write {self._tail.path!r}.")
        elif status.exit_code != 1:  # Otherwise the log ends with the cause.
            say(f"{ended}.")
        return 1


class LogTail:
    """Copies what is added to a file after `position`, byte for byte."""

    def __init__(self, path: str, position: int) -> None:
        self.path, self.position = path, position
        self.ending = b""
        """The last 4 KiB that were copied."""

    def copy(self) -> None:
        if not self.ending:
            revalidate(self.path)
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


def _sbatch_variables(variables: Mapping[str, str], given: batch.SbatchOptions) -> dict[str, str]:
    """Return the variables without those that would override the script or confuse its srun."""
    names = [*_OVERRIDES, *("timelimit" if name == "time" else name for name, _ in given)]
    dropped = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    if "SLURM_JOB_ID" in variables:
        dropped |= set(filter(OF_ANOTHER_JOB.match, variables))
    return {name: value for name, value in variables.items() if name not in dropped}


def _sbatch(option: str, script: str, variables: Mapping[str, str]) -> tuple[int, str, str]:
    """Return sbatch's exit code, its stdout, and its stderr as one line."""
    answer = subprocess.run(
        ["sbatch", option], input=os.fsencode(script), env=variables, capture_output=True
    )
    remarks = " ".join(answer.stderr.decode(errors="replace").split())
    return answer.returncode, answer.stdout.decode(errors="replace"), remarks


def _parse_exit_code(text: str) -> int | None:
    """Read squeue's `exit_code`: a wait status up to Slurm 22.05, then `code:signal` or nothing.

    >>> [_parse_exit_code(text) for text in ("36608", "143:0", "0:0", "9", "0:9", "", "-2", "N/A")]
    [143, 143, 0, None, None, None, None, None]
    """
    if not (match := re.fullmatch(r"(\d{1,5})(?::(\d+))?", text)):
        return None
    code, signal = (int(match[1]), int(match[2])) if match[2] else divmod(int(match[1]), 256)
    return None if signal else code
