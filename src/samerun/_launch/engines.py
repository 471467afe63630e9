"""The engines, by the name that `samerun launch --on` takes.

To add one, write a folder with an `Engine` and the dataclass of its options, and list it here.
All of them are imported to parse a command line, so each loads torch, Ray and the like only when a
job is submitted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from samerun._launch.job import Engine
from samerun._launch.local.engine import LocalEngine, LocalOptions
from samerun._launch.ray.engine import RayEngine, RayOptions
from samerun._launch.slurm.engine import SlurmEngine, SlurmOptions


class EngineKind(NamedTuple):
    make: Callable[[Any], Engine]
    """Takes an instance of `options`."""
    options: type
    summary: str


ENGINES = {
    "local": EngineKind(LocalEngine, LocalOptions, "this host, alone or as one of several nodes"),
    "slurm": EngineKind(SlurmEngine, SlurmOptions, "a Slurm batch job"),
    "ray": EngineKind(RayEngine, RayOptions, "a Ray cluster"),
}
