"""Calls sbatch, squeue and scancel, and reads their answers in the form of any release.

squeue remembers an ended job for minutes, so no accounting database is needed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from samerun._launch import environment
from samerun._launch.job import say
from samerun._launch.slurm.batch import SbatchOptions
from samerun._launch.slurm.log import LogLocation

FORGOTTEN = "FORGOTTEN"
"""Our name for the state of a job that Slurm no longer knows."""

# sbatch lets variables override a script's lines. These would undo what the script relies on.
_OVERRIDES = ("output", "error", "open-mode", "signal", "no-requeue", "array-inx", "wait")
# A launcher inside another job has that job's variables. The new job's srun would take them for
# options, and since Slurm 23.11 refuses those that contradict its own.
_OF_ANOTHER_JOB = re.compile(
    r"SLURM_(CPUS_PER_|CPU_BIND|GPUS|GPU_BIND|MEM_PER_|NPROCS|NTASKS|PTY_|RESTART_COUNT|STEP|TRES_)"
)
_JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:(?:;| on cluster )(\S+))?\s*$", re.M)
_STATUS = re.compile(r"^ *([A-Z_]+) *(?:\|([^|\n]*)\|([^|\n]*).*)?$", re.M)


class SlurmJob(NamedTuple):
    id: str
    cluster: str
    log_path: str
    log_start: int
    """The size of what earlier jobs wrote to the same log."""


class SlurmStatus(NamedTuple):
    state: str
    exit_code: int | None = None
    """The batch script's. None if Slurm does not say, or a signal ended it."""
    reason: str = ""


def sbatch_variables(variables: Mapping[str, str], options: SbatchOptions) -> dict[str, str]:
    """Return the variables without those that would override the script or confuse its srun."""
    names = [*_OVERRIDES, *("timelimit" if name == "time" else name for name, _ in options)]
    dropped = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    if "SLURM_JOB_ID" in variables:
        dropped |= set(filter(_OF_ANOTHER_JOB.match, variables))
    return {name: value for name, value in variables.items() if name not in dropped}


def submit(script: str, variables: Mapping[str, str], log: LogLocation) -> SlurmJob:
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
    log_start = os.path.getsize(log.path("")) if log.name and os.path.exists(log.path("")) else 0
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
    job_id, cluster = found[-1]
    return SlurmJob(job_id, cluster, log.path(job_id), log_start)


def test_only(script: str, variables: Mapping[str, str]) -> None:
    """Raise ValueError if Slurm would refuse the script. Nothing is submitted."""
    code, _, remarks = _sbatch("--test-only", script, variables)
    if code:
        raise ValueError(f"Slurm would refuse a job of that size. Ask for another. {remarks}")


def status(job: SlurmJob) -> SlurmStatus | None:
    """Ask squeue. Return None if it gives no answer that can be read."""
    # The state alone is enough to follow a job, should a release not know the other fields.
    for fields in "--Format=State:|,exit_code:|,Reason:|", "--format=%T":
        try:
            answer = _call("squeue", job, "--noheader", "--states=all", f"--jobs={job.id}", fields)
        except (OSError, subprocess.TimeoutExpired):
            return None
        if found := _STATUS.findall(answer.stdout):
            state, code, reason = found[-1]
            return SlurmStatus(state, _exit_code(code.strip()), reason.strip())
        if "Invalid job id" in answer.stderr:
            return SlurmStatus(FORGOTTEN)
    is_empty = not re.sub(r"CLUSTER: \S+", "", answer.stdout).strip()
    return SlurmStatus(FORGOTTEN) if is_empty and answer.returncode == 0 else None


def request_stop(job: SlurmJob) -> None:
    """Cancel a job that waits, or have one that runs save and end. One in between misses this."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        _call("scancel", job, "--state=PENDING", job.id)
        # Not a plain scancel, which leaves the ranks only the cluster's KillWait to save.
        _call("scancel", job, "--state=RUNNING", "--batch", "--signal=USR2", job.id)


def _sbatch(option: str, script: str, variables: Mapping[str, str]) -> tuple[int, str, str]:
    """Return sbatch's exit code, its stdout, and its stderr as one line."""
    answer = subprocess.run(
        ["sbatch", option], input=os.fsencode(script), env=variables, capture_output=True
    )
    remarks = " ".join(answer.stderr.decode(errors="replace").split())
    return answer.returncode, answer.stdout.decode(errors="replace"), remarks


def _call(program: str, job: SlurmJob, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Run a program on the job's cluster, without the variables that set its default options."""
    cluster = [f"--clusters={job.cluster}"] if job.cluster else []
    prefix = f"{program.upper()}_"
    variables = {k: v for k, v in environment.snapshot().items() if not k.startswith(prefix)}
    command = [program, *cluster, *arguments]
    return subprocess.run(command, env=variables, capture_output=True, errors="replace", timeout=60)


def _exit_code(text: str) -> int | None:
    """Read squeue's `exit_code`: a wait status up to Slurm 22.05, then `code:signal` or nothing.

    >>> [_exit_code(text) for text in ("36608", "143:0", "0:0", "9", "0:9", "", "-2", "N/A")]
    [143, 143, 0, None, None, None, None, None]
    """
    if not (match := re.fullmatch(r"(\d{1,5})(?::(\d+))?", text)):
        return None
    code, signal = (int(match[1]), int(match[2])) if match[2] else divmod(int(match[1]), 256)
    return None if signal else code
