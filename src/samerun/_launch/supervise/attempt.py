"""The ranks of one attempt on one host. Once one rank fails or stops, the rest are ended too."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from samerun._launch.job import JobControl, say
from samerun._launch.policy import STOPPED, AttemptOutcome
from samerun._launch.supervise.rank_process import Exit, RankProcess

_FAILURE_GRACE_S = 5.0
_INTERRUPT_GRACE_S = 2.0
_KILL_GRACE_S = 30.0


class Attempt:
    def __init__(
        self, ranks: Sequence[RankProcess], control: JobControl, stop_timeout_s: float
    ) -> None:
        self.ranks = ranks
        self.is_stopping = False
        """Whether the ranks are ending on request: by `stop`, a signal, or a rank's exit code."""
        self.resize = ""
        """Why the ranks were stopped for a resize, or "" if they were not."""
        self._control, self._stop_timeout_s = control, stop_timeout_s
        self._is_failing = self._has_killed_late_ranks = False

    def poll(self, *, others_wait: bool = False) -> bool:
        """Act on new exits and on the handle's requests. Return whether all ranks have ended.

        `others_wait` is whether a rank on another node is kept waiting by its peers.
        """
        others_wait = others_wait or self.is_kept_waiting()
        for rank in self.ranks:
            was_hung = bool(rank.hang)
            rank.poll(others_wait=others_wait)
            if rank.hang and not was_hung:
                say(f"rank {rank.number} is hung: {rank.hang} (--hang-timeout-s). Killing it.")
        self._react()
        running = [rank for rank in self.ranks if not rank.has_ended]
        if not self._has_killed_late_ranks and any(rank.overdue_s > 0 for rank in running):
            self._has_killed_late_ranks = True
            if not self._is_failing and self._control.stop_signal != signal.SIGINT:
                late = ", ".join(f"rank {rank.number}" for rank in running)
                say(f"killing {late}: not stopped in {self._stop_timeout_s} s (--stop-timeout-s).")
        # A process stuck in the kernel survives SIGKILL, and must not hold the launcher for ever.
        return all(rank.overdue_s > _KILL_GRACE_S for rank in running)

    def stop(self) -> None:
        """Ask the ranks to save and exit."""
        self.is_stopping = True
        for rank in self.ranks:
            rank.send(signal.SIGTERM, self._stop_timeout_s)

    def stop_for_resize(self, reason: str) -> None:
        """Stop the ranks for a resize, unless they are ending already."""
        if not (self.is_stopping or self.first_failure()):
            self.resize = reason
            self.stop()

    def abort(self, *, at_once: bool) -> None:
        """End the ranks because of a failure, here or on another node."""
        self._is_failing = True
        for rank in self.ranks:
            rank.is_aborted = True
            rank.send(signal.SIGKILL if at_once else signal.SIGTERM, _FAILURE_GRACE_S)

    def is_kept_waiting(self) -> bool:
        return any(rank.watch.is_kept_waiting() for rank in self.ranks)

    def first_failure(self) -> Exit | None:
        """Return the failure that caused the others, or None if ranks finished or were stopped."""
        failures = [end for end in self._exits() if end.is_failure]
        if not failures or (self.is_stopping and min(failures).was_signalled):
            return None
        return min(failures, key=lambda end: (end.was_signalled, end.follows_peer, end))

    def outcome(self) -> AttemptOutcome:
        if failure := self.first_failure():
            return failure.outcome()._replace(resize=self.resize)
        is_done = [end.code for end in self._exits()] == [0] * len(self.ranks)
        return AttemptOutcome("done" if is_done else "stopped", self.resize)

    def _exits(self) -> list[Exit]:
        return [rank.exit for rank in self.ranks if rank.has_ended and rank.exit]

    def _react(self) -> None:
        stop_signal = self._control.stop_signal
        if stop_signal == signal.SIGINT:
            self.is_stopping = True
            for rank in self.ranks:
                rank.send(signal.SIGINT, _INTERRUPT_GRACE_S)
        elif stop_signal:
            if not any(signal.SIGTERM in rank.sent for rank in self.ranks):
                say(self._control.stop_notice(self._stop_timeout_s))
            self.stop()
        elif not self._is_failing and any(end.code == STOPPED for end in self._exits()):
            # The other ranks are stopping too, and a signal could interrupt their exit.
            self.is_stopping = True
            for rank in self.ranks:
                rank.expect_exit(self._stop_timeout_s)
        elif self._is_failing or self.first_failure():
            self.abort(at_once=False)
        elif reason := self._control.resize_reason(len(self.ranks)):
            self.stop_for_resize(reason)
