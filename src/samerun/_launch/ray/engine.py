"""Runs a job on Ray Train, on an existing cluster or on a private Ray of this host.

Ray Train places and watches one worker per rank, and each worker keeps the script as its child. The
launcher hears from them through one actor, the board, and decides on restarts and stops.
"""

from __future__ import annotations

import argparse
import os

from samerun._launch.job import Job
from samerun._launch.ray.cluster import connected


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--address",
        metavar="HOST:PORT",
        help="the head of an existing cluster, or `auto` (default: RAY_ADDRESS, or a local Ray)",
    )
    group.add_argument(
        "--resource",
        metavar="NAME=AMOUNT",
        type=_resource,
        action="append",
        default=[],
        help="what each rank reserves; may be repeated (default: CPU=1, and GPU=1 if Ray has any)",
    )
    group.add_argument(
        "--env",
        metavar="NAME",
        action="append",
        default=[],
        help="a variable of this shell to pass to ranks on a cluster; may be repeated",
    )


def launch(job: Job, args: argparse.Namespace) -> int:
    """Run the job to its end and return the exit code. Call it from the main thread."""
    address = args.address or os.environ.get("RAY_ADDRESS") or "local"
    if "://" in address:
        raise ValueError(
            f"Ray Train cannot be driven through {address!r}. Run this on a node of the cluster, "
            "by hand or with `ray job submit`, and pass --address auto."
        )
    for word in (job.script, *job.arguments):
        if any("\udc80" <= character <= "\udcff" for character in word):
            raise ValueError(
                f"The argument {word!r} is not UTF-8, and Ray records a job's command line as "
                "text. Rename the file, or pass the value in a variable."
            )
    if unset := [name for name in args.env if name not in os.environ]:
        raise ValueError(f"--env {unset[0]!r} names no variable of this shell. Export it first.")
    variables = dict(os.environ)
    if address == "local":
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # Ray shows each worker its share of these.
    else:
        variables = {name: variables[name] for name in args.env}
    variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or "1"
    ranks, resources = job.ranks_here(), {"CPU": 1.0} | dict(args.resource)
    sizes = job.nodes.min * ranks, job.nodes.max * ranks
    with connected(address, local_cpus=sizes[1] * resources["CPU"]) as scratch:
        from samerun._launch.ray.driver import Driver

        return Driver(job, sizes, resources, variables, scratch).run(is_local=address == "local")


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    if not name or not amount.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"pass a name and an amount, as in CPU=4, not {text!r}")
    return name, float(amount)
