"""Starts and watches the ranks of a job.

An engine is one line in `ENGINES` and one module here, with `add_arguments(group)` for its own
flags and `launch(job, args) -> int`, which returns the exit code. Every engine's module is
imported to parse a command line, so it loads torch, Ray and the like only inside `launch`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NamedTuple

ENGINES = {
    "local": "this host, alone or as one of several nodes",
    "slurm": "a Slurm batch job",
    "ray": "a Ray cluster",
}


class Nodes(NamedTuple):
    """The fewest nodes that a job runs on, and the most that it uses."""

    min: int
    max: int


class Job(NamedTuple):
    """What to run, whichever engine runs it."""

    script: str
    arguments: tuple[str, ...]
    ranks: int | None
    """Ranks per node. None leaves it to each node: see `ranks_here`."""
    nodes: Nodes
    max_restarts: int
    stop_timeout_s: float
    hang_timeout_s: float
    """0 means that no rank is ever taken for hung."""

    def ranks_here(self) -> int:
        """Return the number of ranks on this node: as asked, or else one for each GPU, or 1."""
        if self.ranks is not None:
            return self.ranks
        import torch

        return torch.cuda.device_count() or 1


def at_least(minimum: int) -> Callable[[str], int]:
    """Return the parser of a flag that takes a whole number."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 1 << 31:
            raise argparse.ArgumentTypeError(
                f"pass a whole number, {minimum} or more, not {text!r}"
            )
        return int(text)

    return parse
