"""Runs a job under Slurm: writes a batch script, submits it, and follows it.

The batch script does all the rest, restarts and requeues included, so the job does not need the
launcher once it is submitted. A resize stops it and submits another.
"""

from __future__ import annotations

import dataclasses
import os
from typing import Annotated

from samerun._launch.job import Engine, Flag, Handle, Job, JobControl, at_least
from samerun._launch.output import say
from samerun._launch.policy import STOPPED
from samerun._launch.slurm import batch, commands
from samerun._launch.slurm.following import Follower
from samerun._launch.slurm.log import LogLocation
from samerun._storage.paths import local_path


@dataclasses.dataclass(frozen=True)
class SlurmOptions:
    time: Annotated[
        str | None, Flag("time limit of each allocation, as 90, 4:00:00 or 2-0", "LIMIT")
    ] = None
    partition: Annotated[str | None, Flag("the partition to submit to", "NAME")] = None
    sbatch: Annotated[
        tuple[str, ...],
        Flag(
            "any other long option of sbatch, as in --sbatch gpus-per-node=8; may be repeated",
            "NAME[=VALUE]",
        ),
    ] = ()
    log: Annotated[str | None, Flag("the job's log (default: samerun-JOBID.log)", "FILE")] = None
    max_requeues: Annotated[int, Flag("how often the job may requeue itself", "K", at_least(0))] = (
        100
    )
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
            follower = Follower(first, first_ranks, control)
            while (code := follower.follow()) == STOPPED and follower.resize:
                if control.stop_signal:
                    break
                say(f"resizing, because {follower.resize}.")
                ranks = control.wanted_ranks
                follower = Follower(commands.submit(script(ranks), variables, log), ranks, control)
            return code

        return Handle(first_ranks, supervise, lambda n: commands.test_only(script(n), variables))
