"""Runs a job under Slurm: writes a batch script, submits it, and follows it.

The batch script does all the rest, restarts and requeues included, so the job does not need the
launcher once it is submitted. A resize stops it and submits another.
"""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Iterator
from typing import Annotated

from samerun._launch.job import Engine, Flag, Handle, Job, JobControl, at_least, say
from samerun._launch.policy import STOPPED
from samerun._launch.slurm import batch, commands
from samerun._launch.slurm.commands import FORGOTTEN, SlurmJob, SlurmStatus
from samerun._launch.slurm.log import LogLocation, LogTail
from samerun._storage.paths import local_path

_TIME_HELP = "time limit of each allocation, as 90, 4:00:00 or 2-0"
_SBATCH_HELP = "any other long option of sbatch, as in --sbatch gpus-per-node=8; may be repeated"
_REQUEUES_HELP = "how often the job may requeue itself"
_PATIENCE_S = 600.0
_STOP_AGAIN_S = 5.0
_STOPPED_STATES = ("CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT")
_FAILED_STATES = ("FAILED", "BOOT_FAIL", "NODE_FAIL", "OUT_OF_MEMORY")
_ENDED_STATES = ("COMPLETED", FORGOTTEN, *_STOPPED_STATES, *_FAILED_STATES)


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
        log = LogLocation(os.getcwd(), options.log and str(local_path(options.log, "--log")))
        given = batch.sbatch_options(options.sbatch, time=options.time, partition=options.partition)
        variables = commands.sbatch_variables(job.variables, given)

        def script(ranks: int) -> str:
            return batch.script(job, ranks, given, log, options.max_requeues)

        first_ranks = job.ranks or batch.gpus_per_node(dict(given))
        if options.dry_run:
            print(script(first_ranks), end="")
            return Handle(first_ranks, lambda _: 0)
        first = commands.submit(script(first_ranks), variables, log)

        def supervise(control: JobControl) -> int:
            follower = _Follower(first, first_ranks, control)
            while (code := follower.follow()) == STOPPED and follower.resize:
                if control.stop_signal:
                    break
                say(f"resizing, because {follower.resize}.")
                ranks = control.wanted_ranks
                follower = _Follower(commands.submit(script(ranks), variables, log), ranks, control)
            return code

        return Handle(first_ranks, supervise, lambda n: commands.test_only(script(n), variables))


class _Follower:
    """Follows a submitted job to its end: copies its log, and passes on a request to stop."""

    def __init__(self, job: SlurmJob, ranks: int, control: JobControl) -> None:
        self.resize = ""
        """If the job was stopped so that one with other ranks per node can be submitted: why."""
        self._job, self._ranks, self._control = job, ranks, control
        self._tail = LogTail(job.log_path, job.log_start)
        self._changed_at, self._stop_sent_at = time.monotonic(), -math.inf

    def follow(self) -> int:
        """Return the job's exit code. A forwarded signal ends only the following."""
        job_id, control = self._job.id, self._control
        hint = f"Its log is {self._tail.path!r}, and `scancel {job_id}` ends it."
        say(f"submitted job {job_id}. {hint}")
        for status in self._statuses():
            self._tail.copy()
            if status is None and self._log_says_finished():
                return 0
            if status and status.state in _ENDED_STATES:
                control.running_ranks = 0
                return self._exit_code(status)
            self._stop_if_asked()
            if control.forwarded:
                break
        say(f"no longer following job {job_id}, which goes on. {hint}")
        return control.stop_code if control.forwarded else 1

    def _statuses(self) -> Iterator[SlurmStatus | None]:
        """Yield the status five times a second, until Slurm and the log have long been silent.

        squeue is asked every second for a minute after each change, and every ten otherwise.
        """
        known, silent_s = None, 0.0
        while silent_s < _PATIENCE_S:
            asked_at, position = time.monotonic(), self._tail.position
            status = commands.status(self._job)
            if status and status != known:
                self._changed_at, known = asked_at, status
                self._control.running_ranks = self._ranks if status.state == "RUNNING" else 0
                if status.state == "PENDING" and status.reason not in ("None", ""):
                    say(f"job {self._job.id} waits in the queue ({status.reason}).")
            for ticks in range(1, 51):
                yield status
                time.sleep(0.2)
                if ticks >= 5 and asked_at - self._changed_at < 60:
                    break
            has_news = status or self._tail.position > position
            silent_s = 0 if has_news else silent_s + time.monotonic() - asked_at
        say(f"squeue has not answered for {_PATIENCE_S:.0f} s.")

    @property
    def _is_stopping(self) -> bool:
        return self._control.is_stop_requested or bool(self.resize)

    def _stop_if_asked(self) -> None:
        if not self._control.stop_signal:
            self.resize = self.resize or self._control.resize_reason(self._ranks)
        # Again and again, because a job that is just starting or being requeued misses it.
        if self._is_stopping and time.monotonic() - self._stop_sent_at > _STOP_AGAIN_S:
            commands.request_stop(self._job)
            self._stop_sent_at = self._changed_at = time.monotonic()

    def _log_says_finished(self) -> bool:
        return f"job {self._job.id} finished.".encode() in self._tail.ending

    def _exit_code(self, status: SlurmStatus) -> int:
        job_id, ending = self._job.id, self._tail.ending
        if status.state == "COMPLETED" or (status.state == FORGOTTEN and self._log_says_finished()):
            return 0
        if status.state == FORGOTTEN:
            say(f"Slurm no longer knows job {job_id}, and its log does not say that it finished.")
            return 1
        # Whatever the state: our signal kills a script that has not yet set its traps.
        if self._is_stopping and status.exit_code != 1:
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
