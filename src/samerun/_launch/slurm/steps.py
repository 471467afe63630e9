"""Runs jobs as steps of one Slurm allocation, on the devices that the caller picks.

Each step overlaps all others and may use the whole of its node's share, so none waits for cores or
memory that another holds. srun and salloc each read a pipe from this process, and end when it
closes. So even a SIGKILL leaves no rank and no allocation behind.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time

from samerun._errors import counted
from samerun._launch import environment
from samerun._launch.devices import SharedEngine, choose, variables_for
from samerun._launch.job import POLL_S, Device, Handle, Job, JobControl
from samerun._launch.policy import AttemptOutcome, first_failure
from samerun._launch.slurm.engine import OF_ANOTHER_JOB
from samerun._launch.slurm.verdict import recorded_outcomes
from samerun._notices import notify
from samerun._storage.network_fs import revalidate

_STEP = "--overlap", "--whole", "--overcommit", "--cpu-bind=none", "--mpi=none", "--export=ALL"
_PROBE = 'echo "devices $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"'
_PROBED = re.compile(r"^devices (\d+) (\S*)$", re.MULTILINE)
_SHARE = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(.*)$", re.MULTILINE)
_GPU_COUNT = re.compile(r"\bgpu(?::[^:,(]+)?:(\d+)(?=\(|,|$)")  # as in gpu:a100:2(IDX:0-1)
_GRACE_S = 10.0  # for srun to exit, once its tasks should have


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """There are none: the allocation has them."""


class StepEngine(SharedEngine[StepOptions]):
    summary = "the Slurm allocation that this runs in, or else a new one"
    Options = StepOptions

    def __init__(self, options: StepOptions) -> None:
        super().__init__(options)
        self._job_id = os.environ.get("SLURM_JOB_ID", "")
        self._gpu_counts: dict[str, int] = {}
        self._allocation = contextlib.ExitStack()

    def devices(self, count: int | None) -> list[Device]:
        if not shutil.which("srun"):
            raise ValueError("srun is not on the PATH. Run this on a node of a Slurm cluster.")
        self._job_id = self._job_id or self._allocate(count)
        per_rank = int(os.environ.get("SLURM_CPUS_PER_TASK") or 1)
        gpus: list[Device] = []
        cores: list[Device] = []
        shown = _output_of("scontrol", "--details", "show", "job", self._job_id)
        for nodes, gres in _SHARE.findall(shown):
            for node in _output_of("scontrol", "show", "hostnames", nodes).split():
                self._gpu_counts[node] = gpu_count = sum(map(int, _GPU_COUNT.findall(gres)))
                # Only a step can tell what the GPUs are called, since a cgroup numbers them anew.
                probe = _output_of(*self._srun(node, 1), "sh", "-c", _PROBE)
                for cpus, names in _PROBED.findall(probe):
                    gpus += [Device(node, name) for name in names.split(",")[:gpu_count] if name]
                    cores += [Device(node)] * (int(cpus) // per_rank or 1)
        if not cores:
            raise ValueError(f"Slurm's job {self._job_id} has no nodes. Unset SLURM_JOB_ID.")
        return choose(gpus, cores, count)

    def close(self) -> None:
        with self._allocation:
            super().close()

    def _allocate(self, count: int | None) -> str:
        if count is None:
            raise ValueError(
                "This is not inside a Slurm allocation. Start it with salloc or sbatch, or pass "
                "--devices to ask for one."
            )
        notify(
            f"asking Slurm for {counted(count, 'task')}. To choose GPUs, a partition or a time "
            "limit, start this with salloc or sbatch."
        )
        holder = "sh", "-c", 'echo "job $SLURM_JOB_ID"; exec cat'
        command = "salloc", "--no-kill", f"--ntasks={count}", *holder
        pipe = subprocess.PIPE
        salloc = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._allocation.enter_context(salloc)
        try:
            for line in salloc.stdout or ():
                if found := re.fullmatch(rb"job (\d+)\n", line):
                    return found[1].decode()
        except BaseException:
            salloc.terminate()  # It still waits in the queue.
            raise
        raise ValueError("Slurm gave no allocation. See salloc's messages above.")

    def _srun(self, node: str, tasks: int) -> list[str]:
        # A step that asked for no GPUs would inherit the job's --gpus or --gpus-per-task.
        gpus = [f"--gpus={self._gpu_counts[node]}"] if self._gpu_counts[node] else []
        size = "--nodes=1", f"--nodelist={node}", f"--ntasks={tasks}"
        return ["srun", f"--jobid={self._job_id}", *size, *gpus, *_STEP]

    def _start(self, job: Job) -> Handle:
        def supervise(control: JobControl) -> int:
            return control.run_attempts(lambda n: self._attempt(job, control, n), job.max_restarts)

        return Handle(len(job.devices), supervise)

    def _attempt(self, job: Job, control: JobControl, restarts: int) -> list[AttemptOutcome]:
        assert job.log is not None
        ranks, node = len(job.devices), job.devices[0].host
        with (
            tempfile.TemporaryDirectory(prefix=".step-", dir=os.path.dirname(job.log)) as records,
            open(job.log, "ab") as log,
        ):
            # `env` comes after Slurm, which would overwrite CUDA_VISIBLE_DEVICES.
            own = [f"{name}={value}" for name, value in variables_for(job).items()]
            limits = ranks, restarts, job.stop_timeout_s, job.hang_timeout_s
            command = (
                *self._srun(node, ranks),
                "--kill-on-bad-exit=1",
                *("env", *own, sys.executable, "-P", "-m", "samerun._launch.slurm.task"),
                *("--followed", records, "127.0.0.1", *map(str, limits), *job.command),
            )
            with subprocess.Popen(
                command,
                env=_for_srun(dict(job.variables)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            ) as srun:
                control.running_ranks = ranks
                _follow(srun, control, job.stop_timeout_s)
            revalidate(os.path.join(records, "0.json"))
            outcomes = recorded_outcomes(records)
        # Not srun's exit code, which is 0 after a lost node if the job has --no-kill.
        if len(outcomes) < ranks and not first_failure(outcomes):
            outcomes.append(AttemptOutcome("failed", failure=f"Slurm lost its step on {node}"))
        return outcomes


def _follow(srun: subprocess.Popen[bytes], control: JobControl, stop_timeout_s: float) -> None:
    """Wait for a step to end, and pass on the handle's requests."""
    assert srun.stdin is not None
    deadline = None
    while srun.poll() is None:
        time.sleep(POLL_S)
        if control.stop_signal == signal.SIGINT and not srun.stdin.closed:
            srun.stdin.close()
            deadline = time.monotonic() + _GRACE_S
        elif control.stop_signal and deadline is None:
            with contextlib.suppress(BrokenPipeError):
                srun.stdin.write(b"\n")
            deadline = time.monotonic() + stop_timeout_s + _GRACE_S
        elif deadline is not None and time.monotonic() > deadline:
            srun.kill()


def _output_of(*command: str) -> str:
    variables, nothing = _for_srun(environment.snapshot()), subprocess.DEVNULL
    done = subprocess.run(
        command, env=variables, stdin=nothing, capture_output=True, errors="replace"
    )
    if done.returncode:
        raise ValueError(
            f"{command[0]} cannot use this allocation. {' '.join(done.stderr.split())}"
        )
    return done.stdout


def _for_srun(variables: dict[str, str]) -> dict[str, str]:
    """Drop the variables from which srun would take a step's size."""
    return {name: value for name, value in variables.items() if not OF_ANOTHER_JOB.match(name)}
