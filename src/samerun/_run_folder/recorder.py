"""What a training run writes into its journal, and when. Only rank 0 writes.

In the middle of a step a failed write cannot be raised, since the other ranks would not learn of
it. So `step` and `event` keep a failure until the loop asks for it, at the next step boundary.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Unpack

from samerun._journal import Event, EventFields, EventName, Journal, StepLine, read
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.manifest import Conditions
from samerun._run_folder.replay import ReplayCheck

_DRIFT = "drift between ranks"


@dataclass
class RunStart:
    """How a run has started or resumed. The journal gets it when the first loop begins."""

    world_size: int
    conditions: Conditions
    on_change: str
    changed_conditions: dict[str, list[object]] = field(default_factory=dict)
    data_changes: list[str] = field(default_factory=list)
    """A phrase for each change of the data that `on_change` has accepted."""
    damaged: list[str] = field(default_factory=list)
    """The names of the newer checkpoints that were passed over."""
    is_exact_resume: bool = False
    """Whether steps that the journal already has are known to be computed as they were then."""


class RunRecorder:
    def __init__(self, folder: RunFolder, start: RunStart) -> None:
        self.folder = folder
        self.replay = ReplayCheck()
        self._start: RunStart | None = start  # until it is in the journal
        self._deferred_error: OSError | None = None

    def begin_loop(self, step: int, until: int | None) -> None:
        """Lock the folder for training, and drop the journal's lines from `step` on."""
        journal, start = self.folder.journal, self._start
        self.folder.begin_training()
        dropped = journal.rewind(step)
        if start is None:
            journal.event("continue", at_step=step, until=until)
            return
        # Steps that ended in drift were wrong, and should come out otherwise.
        if dropped and start.is_exact_resume and not _ends_in_drift(journal):
            self.replay = ReplayCheck(dropped)
        journal.event(
            "start",
            at_step=step,
            until=until,
            world_size=start.world_size,
            conditions=start.conditions,
            changed=start.changed_conditions,
        )
        self._start = None
        if start.data_changes:
            reason = "; ".join(start.data_changes)
            journal.event("change", at_step=step, on_change=start.on_change, reason=reason)
        if start.damaged:
            for name in start.damaged:
                self.folder.checkpoints.set_aside(name)
            journal.event("fallback", at_step=step, skipped=start.damaged)

    def step(self, line: StepLine) -> None:
        with self._deferring_errors() as journal:
            journal.step(line)

    def event(self, name: EventName, **fields: Unpack[EventFields]) -> None:
        with self._deferring_errors() as journal:
            journal.event(name, **fields)

    def stop_for_sigterm(self, step: int) -> None:
        with contextlib.suppress(OSError):  # The checkpoint is written, and the run must exit.
            self.folder.journal.event("stop", at_step=step, reason="SIGTERM")

    def stop_for_drift(self, step: int) -> None:
        self.folder.journal.event("stop", at_step=step, reason=_DRIFT)

    def raise_deferred_error(self) -> None:
        error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[Journal]:
        try:
            yield self.folder.journal
        except OSError as error:
            problem = f"Cannot write {self.folder.journal.path}: {error.strerror}."
            advice = self.folder.checkpoints.advice_after_failed_write()
            self._deferred_error = OSError(error.errno, f"{problem} {advice}")


def _ends_in_drift(journal: Journal) -> bool:
    with contextlib.suppress(ValueError):  # A damaged line does not stop a run.
        [last] = deque(read(journal.path), maxlen=1)
        return isinstance(last, Event) and last.fields.get("reason") == _DRIFT
    return False
