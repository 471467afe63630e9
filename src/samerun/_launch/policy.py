"""What a round of an elastic job came to, given every node's report. Nothing here does I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from samerun._launch.supervise.attempt import STOPPED

_MOST_LOSSES = 50


class Tally(NamedTuple):
    """The job's failures so far. Each node keeps a copy, so it outlives the store."""

    failures: int = 0
    in_a_row: int = 0
    """Those with no newer checkpoint between them."""
    checkpoint: int = -1
    """The furthest that had been saved by the last failure."""
    checkpoint_at_loss: int = -1
    losses: int = 0
    """Nodes lost with no newer checkpoint between them."""


class Report(NamedTuple):
    """How one node's ranks ended."""

    ending: Literal["done", "stopped", "failed"]
    resize: str = ""
    """Why this node asked for a planned stop."""
    loss: str = ""
    """Which node it found to be lost."""
    checkpoint: int = -1
    is_consequence: bool = False
    failed_at: float = 0.0
    failure: str = ""
    error: str = ""


class Verdict(NamedTuple):
    exit_code: int | None
    """None while the job goes on."""
    message: str
    tally: Tally


def decide(reports: Sequence[Report], tally: Tally, max_restarts: int) -> Verdict:
    if all(report.ending == "done" for report in reports):
        return Verdict(0, "", tally)
    if loss := next((report.loss for report in reports if report.loss), None):
        return _after_loss(loss, max(report.checkpoint for report in reports), tally)
    failed = [report for report in reports if report.ending == "failed"]
    first = min(failed, key=lambda each: (each.is_consequence, each.failed_at), default=None)
    # A rank that is told to stop before its loop just ends, and those ahead of it then fail.
    if resize := next((report.resize for report in reports if report.resize), None):
        mishap = f" During the stop, {first.failure}." if first and not first.is_consequence else ""
        return Verdict(None, f"resizing, because {resize}.{mishap}", tally)
    if first is None:
        return Verdict(STOPPED, "", tally)

    checkpoint = max(tally.checkpoint, *(report.checkpoint for report in reports))
    in_a_row = 1 if checkpoint > tally.checkpoint else tally.in_a_row + 1
    tally = tally._replace(failures=tally.failures + 1, in_a_row=in_a_row, checkpoint=checkpoint)
    if in_a_row <= max_restarts:
        count = f"restart {in_a_row} of {max_restarts}"
        return Verdict(None, f"{first.failure}. Restarting all ranks ({count}).", tally)
    error = f" Its error was:\n{first.error.rstrip()}" if first.error else ""
    why = f"No restarts are left (--max-restarts {max_restarts})."
    return Verdict(1, f"{first.failure}. {why}{error}", tally)


def _after_loss(loss: str, checkpoint: int, tally: Tally) -> Verdict:
    """A lost node is not the script's fault, but a link that flaps must not go on for ever."""
    if checkpoint > tally.checkpoint_at_loss:
        tally = tally._replace(checkpoint_at_loss=checkpoint, losses=0)
    tally = tally._replace(losses=tally.losses + 1)
    if tally.losses < _MOST_LOSSES:
        return Verdict(None, f"{loss}. Continuing from the newest checkpoint.", tally)
    why = f"That makes {tally.losses} losses with no new checkpoint"
    return Verdict(1, f"{loss}. {why}. Check the links and clocks, or save more often.", tally)
