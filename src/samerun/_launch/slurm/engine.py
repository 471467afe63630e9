"""Runs a job under Slurm: writes a batch script, submits it, and follows its log.

The batch script does all the rest, restarts and requeues included, so the job does not need the
launcher once it is submitted.
"""

from __future__ import annotations

import argparse
import os

from samerun._launch.job import Job, at_least
from samerun._launch.slurm import batch, following
from samerun._storage.paths import local_path


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--time", metavar="LIMIT", help="time limit of each allocation, as 90, 4:00:00 or 2-0"
    )
    group.add_argument("--partition", metavar="NAME", help="the partition to submit to")
    group.add_argument(
        "--sbatch",
        metavar="NAME[=VALUE]",
        action="append",
        default=[],
        help="any other long option of sbatch, as in --sbatch gpus-per-node=8; may be repeated",
    )
    group.add_argument("--log", metavar="FILE", help="the job's log (default: samerun-JOBID.log)")
    group.add_argument(
        "--max-requeues",
        metavar="K",
        type=at_least(0),
        default=100,
        help="how often the job may requeue itself (default: %(default)s)",
    )
    group.add_argument(
        "--dry-run", action="store_true", help="print the batch script and submit nothing"
    )


def launch(job: Job, args: argparse.Namespace) -> int:
    """Submit the job and return its outcome, or with `--dry-run` print its batch script."""
    log = batch.Log(os.getcwd(), args.log and str(local_path(args.log, "--log")))
    options = batch.sbatch_options(args.sbatch, time=args.time, partition=args.partition)
    script = batch.script(job, options, log, args.max_requeues)
    if args.dry_run:
        print(script, end="")
        return 0
    return following.follow(following.submit(script, options, log), log)
