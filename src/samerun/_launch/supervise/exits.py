"""How one rank ended, and what that means to the restart policy."""

from __future__ import annotations

import signal
from typing import NamedTuple

from samerun._launch.policy import STOPPED, AttemptOutcome


class Exit(NamedTuple):
    time: float
    """By the wall clock, so that the exits of several hosts can be put in order."""
    rank: int
    code: int
    """If it is negative, the signal that killed the rank."""
    report: str
    """The script's traceback, or why the rank was taken for hung."""
    follows_peer: bool = False
    """Whether the script's error only repeats that of another rank."""
    was_signalled: bool = False
    """Whether it died of a signal that the launcher sent in order to end the attempt."""

    @property
    def is_failure(self) -> bool:
        return self.code not in (0, STOPPED)

    def outcome(self) -> AttemptOutcome:
        if not self.is_failure:
            return AttemptOutcome("stopped" if self.code else "done")
        return AttemptOutcome(
            "failed",
            is_consequence=self.follows_peer or self.was_signalled,
            failed_at=self.time,
            failure=f"rank {self.rank} failed first ({self._cause()})",
            error=self.report,
        )

    def _cause(self) -> str:
        if self.code == -signal.SIGKILL and self.report:
            return "hung"
        if self.code >= 0:
            return f"exit code {self.code}"
        try:
            return f"killed by {signal.Signals(-self.code).name}"
        except ValueError:
            return f"killed by signal {-self.code}"
