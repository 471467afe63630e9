"""One-line notices to the user, such as what a long wait is for.

They go to the `samerun` logger as warnings, so they reach stderr unless the program has set up
logging to send them elsewhere.
"""

from __future__ import annotations

import logging
import time

logger = logging.getLogger("samerun")


def notify(message: str) -> None:
    logger.warning("samerun: %s", message)


class Wait:
    """Times one wait for another process, so that a long one is never silent."""

    def __init__(self, first_notice_s: float = 10) -> None:
        self._start = time.monotonic()
        self._next_notice_s = first_notice_s

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start

    def remind(self, who: str, what: str) -> None:
        """Say that `who` waits for `what`, each time that the wait has become twice as long."""
        elapsed_s = self.elapsed_s
        if elapsed_s > self._next_notice_s:
            self._next_notice_s = 2 * elapsed_s
            notify(f"{who} has waited {elapsed_s:.0f} s for {what}.")

    def sleep(self) -> None:
        """Pause a polling loop: for a millisecond at first, and a quarter of a second at most."""
        time.sleep(min(0.001 + self.elapsed_s / 50, 0.25))
