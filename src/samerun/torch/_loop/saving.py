"""Whether a step needs a checkpoint, and what that checkpoint records of the run."""

from __future__ import annotations

from samerun import _heartbeat
from samerun._loader.core import LoaderCore
from samerun._notices import notify
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.manifest import RunFacts
from samerun.torch._checkpoints import mirroring
from samerun.torch._checkpoints.save import Checkpointer, call_name
from samerun.torch._loop.steering import Request
from samerun.torch._loop.watches import Watches
from samerun.torch._state import training_state
from samerun.torch._state.layout import Layout

ASK = "Run.save or Run.stop outside a step"


class Saver:
    """All ranks must make the same calls."""

    def __init__(
        self,
        layout: Layout,
        loader: LoaderCore,
        folder: RunFolder,
        watches: Watches,
        checkpointer: Checkpointer,
        checkpoint_every: int | None,
    ) -> None:
        self._layout, self._comm, self._cursor = layout, layout.topology.comm, loader.cursor
        self._folder, self._checkpointer, self._every = folder, checkpointer, checkpoint_every
        self._watches, self._steering = watches, watches.steering
        self.loops_end: int | None = None
        """The step at which the latest loop that had work to do ends."""

    def has_saved(self, step: int) -> bool:
        return self._checkpointer.saved_step == step

    def save_if_due(self, step: int, stop: int) -> None:
        if step == stop or (self._every and step % self._every == 0):
            self.save(step, wait=step == stop)

    def save(self, step: int, *, wait: bool, is_new: bool = False) -> None:
        """Start a checkpoint if `step` has none, if one is asked for, or if its state `is_new`.

        With `wait`, or if it is the loop's last, block until it is written.
        """
        call, steering, journal = call_name(step), self._steering, self._folder.journal

        def prepare() -> list[Request]:
            self.raise_earlier_faults(wait=True)
            if self._comm.is_keeper:  # The journal must reach the disk before the checkpoint.
                journal.sync()
            return steering.send()

        _heartbeat.enter("saving", if_in="training")
        steering.receive(self._comm.on_all(call, prepare))
        names, stops, is_numbered = steering.grant(step)
        if stops:
            self.loops_end = step
        if names or stops or is_new or not self.has_saved(step):
            wait |= steering.ends_loop
            self._checkpointer.save(self._facts(step), names=names, numbered=is_numbered, wait=wait)
        if stops:
            reason = "run.stop()"
            self._comm.on_first(call, lambda: journal.event("stop", at_step=step, reason=reason))
        _heartbeat.enter("training", if_in="saving")

    def save_between_loops(
        self, step: int, pending: training_state.GeneratorStates | None, *, is_new: bool
    ) -> None:
        """Save at once. `pending` are the checkpoint's RNG states, if no loop has restored them."""
        folder, device = self._folder, self._layout.state.device

        def lock() -> None:
            if folder.start is None:
                folder.lock_to_write()
            else:
                folder.begin_loop(step, None)

        self._comm.on_all(ASK, self._watches.unfinished.check_before_save)
        generators = training_state.capture_generators(device)
        try:
            self._comm.on_first(ASK, lock)
            training_state.restore_generators(pending or generators, device)
            self.save(step, wait=True, is_new=is_new)
            mirroring.flush(self._comm, folder)
        finally:
            training_state.restore_generators(generators, device)
            folder.release()

    def finish_writing(self) -> None:
        try:
            self._checkpointer.poll(wait=True)
        except (OSError, RuntimeError) as error:  # After `break`, raising reaches no caller.
            notify(f"a checkpoint was not completed. {error}")

    def raise_earlier_faults(self, *, wait: bool) -> None:
        """Raise for a failed write or a half-done step. Call inside `on_all`, so all raise."""
        self._checkpointer.poll(wait=wait)
        self._folder.raise_deferred_error()
        self._watches.unfinished.check_after_step()

    def _facts(self, step: int) -> RunFacts:
        watches = self._watches
        flags, flags_between_loops = watches.flags.changes(is_loops_end=step == self.loops_end)
        facts: RunFacts = {
            "step": step,
            "loader": self._cursor.state_at(step),
            "conditions": watches.conditions.at_start,
            # Until its first loop, the script may still set these conditions.
            "conditions_in_loop": {} if self.loops_end is None else watches.conditions.in_loop(),
            "settings": watches.settings.record,
            "flags": flags,
            "flags_between_loops": flags_between_loops,
        }
        if options := self._layout.state.options:
            facts["replicas"] = options
        if self._steering.stops:
            facts["stops"] = list(self._steering.stops)
        watches.between_loops.add_to(facts)
        return facts
