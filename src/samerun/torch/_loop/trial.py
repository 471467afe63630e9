"""A run as a trial of a sweep: when it pauses, and how fast it goes.

A trial pauses only in place of taking another step. So the code between two loops still runs, and
a script whose last step is the last of its grant runs to its end.
"""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._run_folder.metric import read_metric
from samerun._trial import Grant, OneRankError, Progress, TrialError
from samerun.torch._comm.communicator import Communicator
from samerun.torch._loop.steering import OTHERS_CALL_WITHIN_S

_REPORT_EVERY_S = 0.25


def warn_if_unseeded() -> None:
    seed = torch.initial_seed()  # torch picks about 53 random bits, and people pick fewer than 33.
    if seed >= 1 << 32 and not torch.equal(
        torch.get_rng_state(), torch.Generator().manual_seed(seed).get_state()
    ):
        warnings.warn(
            "The script has drawn random numbers without a seed, as for the model's first weights, "
            "so its trials will not repeat. Call samerun.seed_all(0) before you build the model.",
            stacklevel=4,
        )


class Trial:
    """Create it after resuming. Rank 0 knows when to pause, and the step loop tells the others."""

    def __init__(self, grant: Grant, comm: Communicator, loader: LoaderCore) -> None:
        self._grant, self._comm, self._loader = grant, comm, loader
        self.is_due = False
        """On rank 0: whether the metric has been logged after the steps that were granted."""
        self.is_exiting = False
        """Whether the loop has raised SystemExit. An unbroken run would not log what follows."""
        self._first_step = position = loader.cursor.committed
        self._has_logged = self._has_looped = False
        self._may_restart = True  # for another width
        self._steps_timed, self._timed_from, self._report_at = -1, 0.0, 0.0
        self._is_at_loops_end = comm.on_first("Run()", lambda: self._resume(position))

    def _resume(self, position: int) -> bool:
        """Read what was logged before the checkpoint. Return whether that is at a loop's end."""
        record = read_metric(Path(self._grant.folder), self._grant.metric)
        self._first_step = record.events[0].at_step if record.events else position
        for steps in record.metric.steps[record.metric.steps <= position - self._first_step][-1:]:
            self.note(self._first_step + int(steps) - 1, [self._grant.metric])
        Progress(position - self._first_step).write(Path(self._grant.folder))
        loops = [event for event in record.events if event.name in ("start", "continue")]
        return bool(loops) and loops[-1].fields.get("until") == position

    @property
    def end(self) -> int | None:
        """The step at which its grant ends."""
        return None if self._grant.steps is None else self._first_step + self._grant.steps

    def until_for(self, until: int | None) -> int | None:
        """Return a loop's `until`. A finished epoch that is started again must not add another."""
        is_first, self._has_looped = not self._has_looped, True
        if until is None and is_first and self._is_at_loops_end:
            return self._loader.cursor.committed
        if until is None and not is_first:
            self._may_restart = False
            warnings.warn(
                "The script has several loops over steps() without until=. A trial that goes on "
                "after a pause runs them all again, so it can take more steps than the script does "
                "alone. Pass until=(epoch + 1) * len(loader).",
                stacklevel=4,
            )
        return until

    def note(self, step: int, names: Collection[str]) -> None:
        """Take note of the names that the journal has got for a step."""
        if self._grant.metric in names:
            granted = self._grant.steps
            self._has_logged = True
            self.is_due |= granted is not None and step + 1 - self._first_step >= granted

    def compare(self, values: Mapping[str, float]) -> None:
        """Refuse a metric that the ranks do not all log alike. Call this before recording it.

        It may then be that of one rank's share of the rows, which one rank alone would not log.
        """
        name = self._grant.metric
        if name not in values or self._comm.size == 1:
            return
        # Only rank 0 gives up, because it often has long work of its own to do first.
        limit_s = OTHERS_CALL_WITHIN_S if self._comm.rank == 0 else math.inf
        with self._comm.limited_wait(limit_s, f"Log {name!r} on every rank."):
            by_rank = self._comm.all_gather(f"Run.log of {name!r}", repr(values[name]))
        if len(set(by_rank)) > 1:
            raise OneRankError(f"the ranks log different values of {name!r}")

    def before_step(self, step: Step, stop: int) -> None:
        """On rank 0, report the progress, and give up on a script that never logs the metric."""
        grant, done, now = self._grant, step.number - self._first_step, time.monotonic()
        if not self._has_logged and grant.silence_limit and done >= grant.silence_limit:
            raise TrialError(
                f"it has taken {done:,} steps, far more than --max-steps, and has not "
                f"logged {grant.metric!r}. Pass that name to run.log(), or raise --max-steps."
            )
        self._steps_timed += 1
        if self._steps_timed <= 1:  # The first step may compile, or start the loader's workers.
            self._timed_from = now
        if now >= self._report_at:
            self._report_at = now + _REPORT_EVERY_S
            left = stop - step.number if grant.steps is None else max(grant.steps - done, 1)
            count = self._loader.schedule.micro_batch_count(step.size, step.number)
            step_s = (now - self._timed_from) / max(self._steps_timed - 1, 1)
            most_ranks = count if self._may_restart else 0
            Progress(done, left, most_ranks, step_s).write(Path(grant.folder))
