"""Where a run stands, and what happens between its steps.

At each step boundary the ranks exchange one small message. It carries SIGTERM and any failure to
load or to write the journal, so all ranks stop, save or raise at the same step.
"""

from __future__ import annotations

import contextlib
import sys
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

from samerun import _heartbeat
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._run_folder.folder import RunFolder, require_shared
from samerun._run_folder.replay import Replay
from samerun.torch import _agreement
from samerun.torch._checkpoints import restore
from samerun.torch._checkpoints.save import Saver
from samerun.torch._comm.topology import Topology
from samerun.torch._gradients.backward import Outcome
from samerun.torch._loop.sigterm import Sigterm
from samerun.torch._loop.unfinished import StepWatch
from samerun.torch._state import finite, unsharded
from samerun.torch._state.flags import Flags
from samerun.torch._state.settings import Settings
from samerun.torch._state.training_state import (
    TrainingState,
    capture_generators,
    restore_generators,
)
from samerun.torch._tensors import digests
from samerun.torch._warnings import OnceWarner

_CALL = "Run.steps"


class Progress:
    """Resumes a run when it is made, then hands out its steps and saves between them."""

    def __init__(
        self,
        topology: Topology,
        state: TrainingState,
        loader: Loader,
        folder: RunFolder,
        saver: Saver,
        checkpoint_every: int | None,
        warner: OnceWarner,
    ) -> None:
        self._topology, self._comm = topology, topology.comm
        self._state, self._loader, self._folder = state, loader, folder
        self._saver, self._checkpoint_every, self._warner = saver, checkpoint_every, warner
        self._settings, self._step_watch = Settings(state), StepWatch(state)
        self._flags = Flags(state)
        self._stop_file = folder.path / f".stop-{self._comm.on_first('Run()', uuid.uuid4).hex}"
        self._generators: dict[str, Any] | None = None  # a checkpoint's, until they are in place
        self._generators_are_shared = False
        self._state_after_loop: dict[str, str] | None = None
        self._in_loop = False
        self._last_stop: int | None = None
        self._current: int | None = None  # the step that the loop's body is working on
        self._journal_error: OSError | None = None
        try:
            self._resume()
        except BaseException:
            folder.leave()
            raise
        self._position = self._saved = self._handed_out = loader._committed
        # Whether the newest save began after a warning of NaN, and whether such a one was finite.
        self._save_follows_nan = self._has_outlived_nan = False

    def steps(self, until: int | None) -> Iterator[Step]:
        if self._in_loop:
            raise RuntimeError(
                "This run is already in a loop over steps(). Leave that loop, or close() its "
                "iterator, before starting another."
            )
        self._in_loop = True
        try:
            with Sigterm(self._stop_file) as sigterm:
                stop = self._prepare(until)
                is_unsaved = self._saved != self._position
                if stop < self._position and self._step_watch.is_half_done():
                    is_unsaved = False  # An earlier epoch's loop, run again, must not save that.
                if stop > self._position or is_unsaved:
                    self._last_stop = stop
                    self._comm.on_first(_CALL, lambda: self._enter(stop))
                    yield from self._loop(stop, sigterm)
                elif stop < self._position and self._comm.rank == 0:
                    past = f"the run is at step {self._position} already, past until={stop}"
                    print(f"samerun: {past}, so this loop takes no step.", file=sys.stderr)
            self._state_after_loop = self._state.digests() if self._comm.rank == 0 else None
        finally:
            self._in_loop, self._current = False, None
            self._settings.remember()
            try:
                self._finish_writing()
                self._step_watch.end_loop()
                self._flags.end_loop()
            finally:
                self._folder.leave()

    def _finish_writing(self) -> None:
        """See a checkpoint to its end when the loop is left early, where nothing can be raised."""
        try:
            self._note_checkpoint(wait=True)
        except (OSError, RuntimeError) as error:
            print(f"samerun: a checkpoint was not completed. {error}", file=sys.stderr, flush=True)

    def count_as_done(self, step: Step) -> None:
        if step.number == self._current:
            self._step_watch.note_backward()
            self._flags.note_backward()
        if step.number == self._position == self._loader._committed - 1:
            self._position = self._handed_out = step.number + 1

    def record(self, step: Step, outcome: Outcome, is_compiled: bool | None) -> None:
        """Journal a step if it is the loop's."""
        if step.number != self._current or (self._comm.rank and not self._state.is_sharded):
            return
        if self._state.is_sharded:
            gradient = unsharded.gradient_digest(self._topology, outcome.gradients)
        else:
            gradient = digests.of_tensors(outcome.gradients)
        if self._comm.rank > 0:
            return
        ids = self._loader._schedule.first_ids(step.number, step.size)
        line: dict[str, Any] = {
            "step": step.number,
            "epoch": step.epoch,
            "loss": outcome.loss,
            "world_size": self._comm.size,
            "samples": digests.of_value(ids),
            "data": digests.of_value(outcome.data),
            "gradient": gradient,
        }
        with self._writing_journal():
            self._folder.journal.step(**line)
        self._folder.check_first_step(is_compiled)
        self._folder.replay.check(line)

    @contextlib.contextmanager
    def _writing_journal(self) -> Iterator[None]:
        """Keep a failure for the next boundary, where all ranks learn of it."""
        try:
            yield
        except OSError as error:
            problem = f"Cannot write {self._folder.journal.path}: {error.strerror}."
            remains = self._folder.shelf.what_remains()
            self._journal_error = OSError(error.errno, f"{problem} {remains}")

    def _resume(self) -> None:
        topology, comm, state, folder = self._topology, self._comm, self._state, self._folder
        comm.on_first("Run()", folder.open)
        require_shared(comm, folder.path)
        found = folder.shelf.newest(comm)
        position = comm.on_first("Run()", lambda: folder.resume(found, self._loader))
        if found is not None:

            def load() -> None:
                self._generators = restore.load(topology, state, found.path)
                if comm.rank == 0:
                    folder.warn_of_resuming(found)
                    self._settings.check_resume(found.manifest.get("settings", {}))

            (comm.on_all if state.is_spread else comm.on_first)("Run()", load)
            self._generators = comm.on_first("Run()", lambda: self._generators)
            self._flags.load(found.manifest)
            self._loader._load(position, "raise")
        else:
            self._step_watch.check_start_without_checkpoint()
        self._settings.knows_no_past = found is not None and "settings" not in found.manifest
        comm.on_first("Run()", self._settings.check_schedulers_are_saved)
        is_loaded = found is not None and state.is_spread
        restore.copy_from_first_rank(topology, state, only_unsaved=is_loaded)
        if state.owners is not None:
            state.owners.take_charge()
        _agreement.require_same_samples(comm, self._loader)
        self._saver.note_start(found.manifest.get("not_finite") if found else None)
        self._settings.note_run_is_made()

    def _prepare(self, until: int | None) -> int:
        """Return the step to stop at, with the loader and the generators ready for the next one."""
        self._comm.on_all(_CALL, self._take_back_loader)
        stop = self._loader._stop_for(until)
        _agreement.require(self._comm, _CALL, {"until": stop, "the next step": self._position})
        if stop >= self._position:
            only_saves = stop == self._position != self._last_stop
            self._comm.on_all(
                _CALL, lambda: self._step_watch.check_before_loop(only_saves=only_saves)
            )
        self._warn_of_changes_between_loops()
        device = self._state.device
        self._flags.begin_loop()
        if self._generators is not None and stop >= self._position:
            self._flags.restore()
            restore_generators(self._generators, device)
            self._generators = None
        elif self._comm.size > 1 and not self._generators_are_shared:
            restore_generators(
                self._comm.on_first(_CALL, lambda: capture_generators(device)), device
            )
        self._generators_are_shared = True
        return stop

    def _take_back_loader(self) -> None:
        if self._loader._committed not in (self._position, self._handed_out):
            raise RuntimeError(
                f"The run is at step {self._position}, but its loader was moved to step "
                f"{self._loader._committed}. The run keeps the position and crosses epochs itself: "
                "remove set_epoch(), load_state_dict() and other loops over that loader."
            )
        self._loader._jump(self._position)

    def _warn_of_changes_between_loops(self) -> None:
        before, self._state_after_loop = self._state_after_loop, None
        if before is None:
            return
        if changed := [name for name, new in self._state.digests().items() if new != before[name]]:
            warnings.warn(
                f"Code between two loops over steps() changed {' and '.join(changed)}. A resumed "
                "run would skip that change or repeat it. Make it inside the loop instead, as in "
                "`if (step.number + 1) % len(loader) == 0: scheduler.step()`.",
                stacklevel=4,
            )

    def _enter(self, stop: int) -> None:
        self._settings.check_schedulers_are_saved()
        self._flags.check_before_step()
        is_changed_by_hand = self._settings.check_before_first_loop(stop - self._position)
        self._folder.enter(self._position, None if stop == ENDLESS else stop, self._comm.size)
        if is_changed_by_hand:
            self._folder.replay = Replay()

    def _loop(self, stop: int, sigterm: Sigterm) -> Iterator[Step]:
        source = self._loader._steps(stop)
        while (step := self._boundary(source, sigterm)) is not None:
            self._skip_to(step.number)
            self._current, self._handed_out = step.number, step.number + 1
            self._step_watch.begin(step.number)
            yield step
            self._step_watch.end()
            self._settings.check_after_step()
            self._current, self._position = None, step.number + 1
            every = self._checkpoint_every
            if self._position == stop or (every and self._position % every == 0):
                self._save(wait=self._position == stop)
        self._skip_to(self._loader._committed)
        self._save(wait=True)
        self._comm.on_first(
            _CALL, lambda: self._folder.journal.event("end", at_step=self._position)
        )

    def _skip_to(self, number: int) -> None:
        if number > self._position:
            with self._writing_journal():
                if self._comm.rank == 0:
                    self._folder.journal.event("skip", at_step=self._position, until=number)
            self._position = number

    def _boundary(self, source: Iterator[Step], sigterm: Sigterm) -> Step | None:
        """Return the next step, once every rank has its share and none was told to stop."""
        step = None

        def fetch() -> tuple[bool, str | None]:
            nonlocal step
            self._note_checkpoint(wait=False)
            self._raise_journal_error()
            self._step_watch.check_after_step()
            step = sigterm.unless_received(lambda: next(source, None))
            self._handed_out = self._loader._committed
            return sigterm.received, _agreement.raw_digest(step) if self._comm.size > 1 else None

        _heartbeat.enter("training", only_from="saving")
        answers = self._comm.on_all(f"{_CALL} before step {self._position}", fetch)
        _heartbeat.enter("training", only_from="starting")
        if any(is_told_to_stop for is_told_to_stop, _ in answers):
            self._save_to_stop()
            sigterm.exit()
        _agreement.require_same_items([items for _, items in answers], f"step {self._position}")
        return step

    def _save_to_stop(self) -> None:
        self._loader._jump(self._position)
        self._save(wait=True)
        if self._comm.rank == 0:
            with contextlib.suppress(OSError):
                self._folder.journal.event("stop", at_step=self._position, reason="SIGTERM")
            notice = f"stopped by SIGTERM; start again to continue at step {self._position}"
            print(f"samerun: {notice}.", file=sys.stderr, flush=True)

    def _save(self, *, wait: bool) -> None:
        """Begin a checkpoint unless this step has one. With `wait`, all ranks see it to its end."""
        call, position = f"the checkpoint at step {self._position}", self._position

        def prepare() -> None:
            self._note_checkpoint(wait=True)
            self._raise_journal_error()
            self._step_watch.check_after_step()
            if self._comm.rank == 0:  # A checkpoint must not outlast the lines before it.
                self._folder.journal.sync()

        _heartbeat.enter("saving", only_from="training")
        self._comm.on_all(call, prepare)
        if self._saved != position:
            self._require_no_drift(call)
            facts = {
                "loader": self._loader._state_at(position),
                "conditions": self._folder.conditions,
                "conditions_in_loop": self._folder.conditions_in_loop(),
                "settings": self._settings.record,
                **self._flags.record(is_loops_end=position == self._last_stop),
            }
            self._save_follows_nan = finite.TOPIC in self._warner.given
            self._saver.start(call, position, facts, copy=not wait)
            self._comm.on_all(call, lambda: self._note_checkpoint(wait=wait))
            self._saved = position

    def _require_no_drift(self, call: str) -> None:
        if found := _agreement.drift(self._topology, call, self._state):
            self._comm.on_first(call, lambda: self._folder.note_drift(self._position))
            raise RuntimeError(
                f"The ranks' models have drifted apart, so no checkpoint was written: {found}. "
                "Something outside Run.backward changes the model by rank: look for code under "
                "`if rank == 0`, a forward pass in training mode, or a generator with no seed."
            )

    def _note_checkpoint(self, *, wait: bool) -> None:
        if (step := self._saver.finished(wait=wait)) is not None and self._comm.rank == 0:
            self._saved = step  # Ctrl-C may have ended the call that began it.
            with self._writing_journal():
                self._folder.journal.event("checkpoint", at_step=step)
            if not (name := self._saver.not_finite):
                self._has_outlived_nan |= self._save_follows_nan
            elif self._has_outlived_nan or finite.TOPIC not in self._warner.given:
                self._warner.warn(
                    "checkpoint not finite",
                    f"The checkpoint at step {step} is not finite: {name} holds NaN or infinity. "
                    + self._folder.way_back(),
                )

    def _raise_journal_error(self) -> None:
        error, self._journal_error = self._journal_error, None
        if error is not None:
            raise error
