"""Taking a checkpoint between two steps: the checks before it, and the journal's line after it.

The journal is synced first, so a checkpoint never outlasts the lines of the steps before it.
"""

from __future__ import annotations

from samerun import _heartbeat
from samerun._loader.cursor import Cursor
from samerun._notices import notify
from samerun._run_folder.manifest import RunFacts
from samerun._run_folder.recorder import RunRecorder
from samerun.torch import _agreement
from samerun.torch._checkpoints.save import CheckpointWriter, call_name
from samerun.torch._loop.watches import Watches
from samerun.torch._state import finite
from samerun.torch._state.layout import Layout
from samerun.torch._warnings import OnceWarner


class Checkpointer:
    """Make it once the run has resumed. `every` is the number of steps between checkpoints."""

    def __init__(
        self,
        layout: Layout,
        cursor: Cursor,
        writer: CheckpointWriter,
        recorder: RunRecorder,
        watches: Watches,
        warner: OnceWarner,
        every: int | None,
    ) -> None:
        self._layout, self._comm, self._cursor = layout, layout.topology.comm, cursor
        self._writer, self._recorder, self._watches = writer, recorder, watches
        self._warner, self._every = warner, every
        self.saved_step = cursor.committed
        """The step of the newest checkpoint, finished or not, or else the run's first step."""
        # A warning of NaN gradients covers the checkpoints after it, unless one of them was finite.
        self._began_after_nan_warning = self._was_finite_after_nan_warning = False

    def is_due(self, step: int) -> bool:
        return self._every is not None and step % self._every == 0

    def save(self, step: int, *, wait: bool, is_loops_end: bool) -> None:
        """Begin the checkpoint that continues at `step`, unless it exists. All ranks call this.

        With `wait`, they see it to its end. Otherwise it is written while training goes on.
        """
        call = call_name(step)
        with _heartbeat.saving():
            self._comm.on_all(call, self._prepare)
            if self.saved_step == step:
                return
            self._require_no_drift(call, step)
            facts = self._facts(step, is_loops_end)
            self._began_after_nan_warning = finite.TOPIC in self._warner.given
            self._writer.start(facts, copy=not wait)
            self._comm.on_all(call, lambda: self.poll(wait=wait))
            self.saved_step = step

    def poll(self, *, wait: bool) -> None:
        """Journal the checkpoint under way if it has been finished, or raise why it has failed."""
        step = self._writer.finished(wait=wait)
        if step is not None and self._comm.rank == 0:
            self.saved_step = step  # Ctrl-C may have ended the `save` that began it.
            self._recorder.event("checkpoint", at_step=step)
            self._warn_if_not_finite(step)

    def finish_without_raising(self) -> None:
        """See a checkpoint to its end when the loop is left early, where nothing can be raised."""
        try:
            self.poll(wait=True)
        except (OSError, RuntimeError) as error:
            notify(f"a checkpoint was not completed. {error}")

    def _prepare(self) -> None:
        self.poll(wait=True)
        self._recorder.raise_deferred_error()
        self._watches.unfinished.check_after_step()
        if self._comm.rank == 0:
            self._recorder.folder.journal.sync()

    def _facts(self, step: int, is_loops_end: bool) -> RunFacts:
        flags, flags_between_loops = self._watches.flags.changes(is_loops_end=is_loops_end)
        return {
            "step": step,
            "loader": self._cursor.state_at(step),
            "conditions": self._watches.conditions.at_start,
            "conditions_in_loop": self._watches.conditions.in_loop(),
            "settings": self._watches.settings.record,
            "flags": flags,
            "flags_between_loops": flags_between_loops,
        }

    def _require_no_drift(self, call: str, step: int) -> None:
        if found := _agreement.drift(self._layout.topology, call, self._layout.state):
            self._comm.on_first(call, lambda: self._recorder.stop_for_drift(step))
            raise RuntimeError(
                f"The ranks' models have drifted apart, so no checkpoint was written: {found}. "
                "Something outside Run.backward changes the model by rank: look for code under "
                "`if rank == 0`, a forward pass in training mode, or a generator with no seed."
            )

    def _warn_if_not_finite(self, step: int) -> None:
        name = self._writer.not_finite
        if not name:
            self._was_finite_after_nan_warning |= self._began_after_nan_warning
        elif self._was_finite_after_nan_warning or finite.TOPIC not in self._warner.given:
            self._warner.warn(
                "checkpoint not finite",
                f"The checkpoint at step {step} is not finite: {name} holds NaN or infinity. "
                + self._recorder.folder.checkpoints.advice_after_nan(),
            )
