"""The run's position, and the loop that hands out its steps.

At each step boundary the ranks exchange one small message. It carries SIGTERM and any failure to
load data or to write, so all ranks stop, save or raise at the same step.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from samerun import _heartbeat
from samerun._journal import StepLine
from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._order.schedule import ENDLESS
from samerun._run_folder.recorder import RunRecorder
from samerun.torch import _agreement
from samerun.torch._gradients.backward import StepResult
from samerun.torch._loop.checkpointing import Checkpointer
from samerun.torch._loop.sigterm import DeferredSigterm
from samerun.torch._loop.watches import Watches
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import (
    GeneratorStates,
    capture_generators,
    restore_generators,
)
from samerun.torch._tensors import digests

_CALL = "Run.steps"


class _BoundaryMessage(NamedTuple):
    has_sigterm: bool
    raw_digest: str | None
    """Of the raw items that the rank has read from a `Stream` for the next step."""


class StepLoop:
    """Make it once the run has resumed. `generators` are the checkpoint's, if there was one."""

    def __init__(
        self,
        layout: Layout,
        loader: LoaderCore,
        recorder: RunRecorder,
        checkpointer: Checkpointer,
        watches: Watches,
        generators: GeneratorStates | None,
    ) -> None:
        self._layout, self._comm = layout, layout.topology.comm
        self._loader, self._cursor = loader, loader.cursor
        self._recorder, self._checkpointer, self._watches = recorder, checkpointer, watches
        self._saved_generators, self._generators_are_equal = generators, False
        self._position = self._cursor.committed  # the first step that is not done
        self._expected_cursor = self._position  # where this loop has left the loader
        self._current: int | None = None  # the step that the loop's body is working on
        self._last_stop: int | None = None  # of the latest loop that had work to do
        self._in_loop = False
        self._stop_file = (
            recorder.folder.path / f".stop-{self._comm.on_first('Run()', uuid.uuid4).hex}"
        )

    def steps(self, until: int | None) -> Iterator[Step]:
        if self._in_loop:
            raise RuntimeError(
                "This run is already in a loop over steps(). Leave that loop, or close() its "
                "iterator, before starting another."
            )
        self._in_loop = True
        try:
            with DeferredSigterm(self._stop_file) as sigterm, _heartbeat.during_loop():
                stop = self._prepare(until)
                if self._has_work(stop):
                    self._last_stop = stop
                    self._comm.on_first(_CALL, lambda: self._begin(stop))
                    yield from self._run_until(stop, sigterm)
                elif stop < self._position and self._comm.rank == 0:
                    past = f"the run is at step {self._position} already, past until={stop}"
                    notify(f"{past}, so this loop takes no step.")
            self._watches.note_state_after_loop()
        finally:
            self._leave()

    def count_as_done(self, step: Step) -> None:
        """Note that `backward` has run, so that the step does not come again after a `break`."""
        if step.number == self._current:
            self._watches.unfinished.note_backward()
            self._watches.flags.note_backward()
        if step.number == self._position == self._cursor.committed - 1:
            self._position = self._expected_cursor = step.number + 1

    def record(self, step: Step, result: StepResult) -> None:
        """Journal a call of `backward`, if its step is the loop's. All ranks call this."""
        if step.number != self._current:
            return
        gradient = self._layout.gradient_digest(result.gradients)
        if self._comm.rank > 0:
            return
        samples = digests.of_value(self._loader.schedule.first_ids(step.number, step.size))
        data = digests.of_value(result.data)
        line = StepLine(
            step.number, step.epoch, result.loss, self._comm.size, samples, data, gradient
        )
        self._recorder.step(line)
        if self._watches.conditions.changed_by_first_step(result.is_compiled):
            self._recorder.replay.cancel()
        self._recorder.replay.check(line)

    def _prepare(self, until: int | None) -> int:
        """Return the step to stop at, with the loader and the generators ready for the next one."""
        self._comm.on_all(_CALL, self._move_loader_to_position)
        stop, watches = self._cursor.stop_for(until), self._watches
        _agreement.require(self._comm, _CALL, {"until": stop, "the next step": self._position})
        is_past_stop = stop < self._position
        if not is_past_stop:
            only_saves = stop == self._position and stop != self._last_stop
            self._comm.on_all(
                _CALL, lambda: watches.unfinished.check_before_loop(only_saves=only_saves)
            )
        watches.warn_of_changes_between_loops()
        watches.flags.begin_loop()
        device = self._layout.state.device
        if self._saved_generators is not None and not is_past_stop:
            watches.flags.restore()
            restore_generators(self._saved_generators, device)
            self._saved_generators = None
        elif self._comm.size > 1 and not self._generators_are_equal:
            first_ranks = self._comm.on_first(_CALL, lambda: capture_generators(device))
            restore_generators(first_ranks, device)
        self._generators_are_equal = True
        return stop

    def _move_loader_to_position(self) -> None:
        if self._cursor.committed not in (self._position, self._expected_cursor):
            raise RuntimeError(
                f"The run is at step {self._position}, but its loader was moved to step "
                f"{self._cursor.committed}. The run keeps the position and crosses epochs itself: "
                "remove set_epoch(), load_state_dict() and other loops over that loader."
            )
        self._cursor.jump(self._position)

    def _has_work(self, stop: int) -> bool:
        """Return whether a loop until `stop` has a step to take or a checkpoint to write."""
        if stop < self._position and self._watches.unfinished.is_half_done():
            return False  # An earlier epoch's loop, run again, must not save a half-done step.
        return stop > self._position or self._checkpointer.saved_step != self._position

    def _begin(self, stop: int) -> None:
        """On rank 0, check the script and begin the loop in the journal."""
        settings = self._watches.settings
        settings.check_schedulers_are_saved()
        self._watches.flags.check_before_step()
        is_changed_by_hand = settings.check_before_first_loop(stop - self._position)
        self._recorder.begin_loop(self._position, None if stop == ENDLESS else stop)
        if is_changed_by_hand:
            self._recorder.replay.cancel()

    def _run_until(self, stop: int, sigterm: DeferredSigterm) -> Iterator[Step]:
        source = self._loader.steps(stop)
        while (step := self._cross_boundary(source, sigterm)) is not None:
            self._skip_to(step.number)
            self._current, self._expected_cursor = step.number, step.number + 1
            self._watches.unfinished.begin_step(step.number)
            yield step
            self._watches.unfinished.end_step()
            self._watches.settings.check_after_step()
            self._current, self._position = None, step.number + 1
            if self._position == stop or self._checkpointer.is_due(self._position):
                self._save(wait=self._position == stop)
        self._skip_to(self._cursor.committed)
        self._save(wait=True)
        journal = self._recorder.folder.journal
        self._comm.on_first(_CALL, lambda: journal.event("end", at_step=self._position))

    def _cross_boundary(self, source: Iterator[Step], sigterm: DeferredSigterm) -> Step | None:
        """Return the next step, once every rank has its share and none has had SIGTERM."""
        step = None

        def fetch() -> _BoundaryMessage:
            nonlocal step
            self._checkpointer.poll(wait=False)
            self._recorder.raise_deferred_error()
            self._watches.unfinished.check_after_step()
            step = sigterm.unless_received(lambda: next(source, None))
            self._expected_cursor = self._cursor.committed
            raw_digest = _agreement.raw_digest(step) if self._comm.size > 1 else None
            return _BoundaryMessage(sigterm.received, raw_digest)

        messages = self._comm.on_all(f"{_CALL} before step {self._position}", fetch)
        _heartbeat.begin_training()
        if any(message.has_sigterm for message in messages):
            self._save_and_exit(sigterm)
        raw_digests = [message.raw_digest for message in messages]
        _agreement.require_same_items(raw_digests, f"step {self._position}")
        return step

    def _skip_to(self, number: int) -> None:
        if number > self._position:
            if self._comm.rank == 0:
                self._recorder.event("skip", at_step=self._position, until=number)
            self._position = number

    def _save(self, *, wait: bool) -> None:
        is_loops_end = self._position == self._last_stop
        self._checkpointer.save(self._position, wait=wait, is_loops_end=is_loops_end)

    def _save_and_exit(self, sigterm: DeferredSigterm) -> NoReturn:
        self._cursor.jump(self._position)
        with _heartbeat.saving():  # The user's own handler may take its time too.
            self._save(wait=True)
            if self._comm.rank == 0:
                self._recorder.stop_for_sigterm(self._position)
                notify(f"stopped by SIGTERM; start again to continue at step {self._position}.")
            sigterm.exit()

    def _leave(self) -> None:
        self._in_loop, self._current = False, None
        self._watches.settings.remember()
        try:
            self._checkpointer.finish_without_raising()
            self._watches.unfinished.end_loop()
            self._watches.flags.end_loop()
        finally:
            self._recorder.folder.release()
