"""Runs jobs on Ray Train, on an existing cluster or on a private Ray of this host."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Annotated

from samerun._launch import environment
from samerun._launch.job import Engine, Flag, Handle, Job
from samerun._launch.ray.cluster import connected

# A private Ray cannot grow, yet jobs may be added or resized. So it lets ranks share its CPUs, as
# the local engine does.
_PRIVATE_CPU_SHARE = 0.001
_ADDRESS_HELP = "the head of an existing cluster, or `auto` (default: RAY_ADDRESS, or a local Ray)"
_RESOURCE_HELP = (
    "what each rank reserves; may be repeated (default: CPU=1, and GPU=1 if Ray has any)"
)


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.rpartition("=")
    if not name or not amount.replace(".", "", 1).isdecimal():
        raise ValueError(f"pass a name and an amount, as in CPU=4, not {text!r}")
    return name, float(amount)


@dataclasses.dataclass(frozen=True)
class RayOptions:
    address: Annotated[str | None, Flag(_ADDRESS_HELP, "HOST:PORT")] = None
    resource: Annotated[
        tuple[tuple[str, float], ...], Flag(_RESOURCE_HELP, "NAME=AMOUNT", _resource)
    ] = ()
    env: Annotated[
        tuple[str, ...],
        Flag("a variable of this shell to pass to ranks on a cluster; may be repeated", "NAME"),
    ] = ()


class RayEngine(Engine[RayOptions]):
    """Connects to Ray for its first job, and stays connected until it is closed.

    A process has one connection at most, which all its jobs share. A private Ray ends with the
    thread that submitted the first job.
    """

    summary = "a Ray cluster"
    Options = RayOptions

    def __init__(self, options: RayOptions) -> None:
        super().__init__(options)
        self._address = options.address or os.environ.get("RAY_ADDRESS") or "local"
        self._is_private = self._address == "local"
        self._connection = contextlib.ExitStack()
        self._scratch_folder: str | None = None

    def _start(self, job: Job) -> Handle:
        self._check(job)
        ranks, resources = job.ranks_here(), {"CPU": 1.0} | dict(self.options.resource)
        if self._scratch_folder is None:
            ray = connected(self._address, local_cpus=job.nodes.max * ranks * resources["CPU"])
            self._scratch_folder = self._connection.enter_context(ray)
        from samerun._launch.ray.driver import RayDriver

        names = set(self.options.env)
        if self._is_private:
            resources["CPU"] = min(resources["CPU"], _PRIVATE_CPU_SHARE)
            names = job.variables.keys() - {"CUDA_VISIBLE_DEVICES"}  # Ray sets each worker's own.
        sent = {name: job.variables[name] for name in names}
        job = dataclasses.replace(job, variables=sent | environment.thread_count(job.variables))
        driver = RayDriver(job, resources, self._scratch_folder)

        def check_size(ranks: int) -> None:
            # A cluster may grow, so there the job waits for room.
            if self._is_private and (shortage := driver.shortage(ranks)):
                raise ValueError(f"This host is too small: {shortage}. Lower -n or --resource.")

        check_size(ranks)
        return Handle(ranks, driver.run, check_size)

    def close(self) -> None:
        with self._connection:
            super().close()
        self._scratch_folder = None

    def _check(self, job: Job) -> None:
        if "://" in self._address:
            raise ValueError(
                f"Ray Train cannot be driven through {self._address!r}. Run this on a node of the "
                "cluster, by hand or with `ray job submit`, and pass --address auto."
            )
        for word in job.command:
            if any("\udc80" <= character <= "\udcff" for character in word):
                raise ValueError(
                    f"The argument {word!r} is not UTF-8, and Ray records a job's command line as "
                    "text. Rename the file, or pass the value in a variable."
                )
        if unset := [name for name in self.options.env if name not in job.variables]:
            raise ValueError(
                f"--env {unset[0]!r} names no variable of this shell. Export it first."
            )
