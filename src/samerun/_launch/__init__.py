"""Starts and watches the ranks of a job.

A launcher is a module with `launch(job: Job) -> int`, which returns the exit code. Importing this
package loads no engine.
"""

from __future__ import annotations

from typing import NamedTuple


class Job(NamedTuple):
    """What to run, whichever engine runs it."""

    script: str
    arguments: tuple[str, ...]
    ranks: int
    max_restarts: int
    stop_timeout_s: float
