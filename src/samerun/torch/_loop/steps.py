"""The run's position, and the loop that hands out its steps.

At each step boundary the ranks exchange one small message. It carries SIGTERM, calls of `save` and
`stop`, a sweep's or a pool's pause, and any failure to load data or to write. So all ranks stop,
save or raise at the same step.
"""

from __future__ import annotations

import contextlib
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from samerun import _heartbeat, _pooled, _trial
from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._order.schedule import ENDLESS
from samerun._run_folder.folder import RunFolder
from samerun.torch import _agreement
from samerun.torch._checkpoints import mirroring
from samerun.torch._loop.recorder import Recorder
from samerun.torch._loop.saving import ASK, Saver
from samerun.torch._loop.sigterm import DeferredSigterm
from samerun.torch._loop.steering import Request
from samerun.torch._loop.watches import Watches
from samerun.torch._state import training_state
from samerun.torch._state.layout import Layout

_CALL = "Run.steps"

_Hook = Callable[[], None]


class StepLoop:
    """Create it after resuming. `generators` are the checkpoint's RNG states, if any."""

    def __init__(
        self,
        layout: Layout,
        loader: LoaderCore,
        folder: RunFolder,
        watches: Watches,
        saver: Saver,
        recorder: Recorder,
        generators: training_state.GeneratorStates | None,
    ) -> None:
        self._layout, self._comm = layout, layout.topology.comm
        self._loader, self._cursor = loader, loader.cursor
        self._folder, self._watches, self._steering = folder, watches, watches.steering
        self._saver, self._recorder = saver, recorder
        self._saved_generators, self._generators_are_equal = generators, False
        self._position = self._cursor.committed  # the first step that is not done
        self._expected_cursor = self._position  # where this loop has left the loader
        self._current: int | None = None  # the step that the loop's body is working on
        self._in_loop = False
        self.meets_every = 1
        """The steps between two of the ranks' messages. With more, ranks can run ahead."""
        self._stop_file = folder.path / f".stop-{self._comm.on_first('Run()', uuid.uuid4).hex}"

    def steps(self, until: int | None, before_step: _Hook, after_step: _Hook) -> Iterator[Step]:
        if self._in_loop:
            raise RuntimeError(
                "This run is already in a loop over steps(). Leave that loop, or close() its "
                "iterator, before starting another."
            )
        self._in_loop, pooled = True, self._watches.pooled
        try:
            with (
                DeferredSigterm(self._stop_file) as sigterm,
                _heartbeat.during_loop(),
                pooled.during_loop(has_until=until is not None)
                if pooled
                else contextlib.nullcontext(),
            ):
                stop = self._prepare(until)
                self._recorder.begin_loop(self._position, stop)
                if self._has_work(stop):
                    self._saver.loops_end = stop
                    self._comm.on_first(_CALL, lambda: self._begin(stop))
                    yield from self._run_until(stop, sigterm, before_step, after_step)
                elif stop < self._position and self._comm.is_keeper:
                    is_until = stop == self._steering.until
                    end = f"until={stop}" if is_until else f"the run.stop() at step {stop}"
                    past = f"the run is at step {self._position} already, past {end}"
                    notify(f"{past}, so this loop takes no step.")
            self._watches.between_loops.end_loop()
        finally:
            self._leave()

    def ask(self, request: Request) -> None:
        """Act on `run.save` or `run.stop`: at the end of the step, or at once between loops."""
        steering, named = self._steering, self._folder.checkpoints.named
        steering.ask(request)
        if self._in_loop:
            return
        with steering.limited_wait():
            steering.receive(self._comm.on_all(ASK, steering.send))
            if self._watches.between_loops.admit(self._position, named):
                is_plain_save = any(r.name is None and not r.stops for r in steering.agreed)
                self.save_between_loops(is_new=self._position == 0 or is_plain_save)

    def save_between_loops(self, *, is_new: bool) -> None:
        self._saver.save_between_loops(self._position, self._saved_generators, is_new=is_new)

    def count_as_done(self, step: Step) -> None:
        """Record that `backward` has run, so that the step is not repeated after a `break`."""
        if step.number == self._current:
            self._watches.unfinished.note_backward()
            self._watches.flags.note_backward()
        if step.number == self._position == self._cursor.committed - 1:
            self._position = self._expected_cursor = step.number + 1

    def _prepare(self, until: int | None) -> int:
        """Prepare the loader and the RNG states for the next step. Return the step to stop at."""
        self._comm.on_all(_CALL, self._move_loader_to_position)
        stop, watches = self._cursor.stop_for(until), self._watches
        _agreement.require(self._comm, _CALL, {"until": stop, "the next step": self._position})
        stop = self._steering.begin_loop(self._position, stop, has_until=until is not None)
        is_past_stop, unfinished = stop < self._position, watches.unfinished
        if not is_past_stop:
            only_saves = stop == self._position and stop != self._saver.loops_end
            self._comm.on_all(_CALL, lambda: unfinished.check_before_loop(only_saves=only_saves))
        watches.between_loops.begin_loop(self._position, stop, has_until=until is not None)
        watches.flags.begin_loop()
        device = self._layout.state.device
        if self._saved_generators is not None and not is_past_stop:
            watches.flags.restore()
            training_state.restore_generators(self._saved_generators, device)
            self._saved_generators = None
        elif self._comm.size > 1 and not self._generators_are_equal:
            states = self._comm.on_first(_CALL, lambda: training_state.capture_generators(device))
            training_state.restore_generators(states, device)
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
            return False  # Repeating an earlier epoch's loop must not save a half-done step.
        return stop > self._position or not self._saver.has_saved(self._position)

    def _begin(self, stop: int) -> None:
        """On rank 0, check the script's settings and write the loop's start to the journal."""
        settings = self._watches.settings
        settings.check_schedulers_are_saved()
        self._watches.flags.check_before_step()
        is_changed_by_hand = settings.check_before_first_loop(stop - self._position)
        self._folder.begin_loop(self._position, None if stop == ENDLESS else stop)
        if is_changed_by_hand:
            self._folder.to_replay.clear()

    def _run_until(
        self, stop: int, sigterm: DeferredSigterm, before_step: _Hook, after_step: _Hook
    ) -> Iterator[Step]:
        if self._watches.between_loops.saves_first:
            self._saver.save(self._position, wait=False, is_new=True)
        source = self._loader.steps(stop)
        while (step := self._cross_boundary(source, sigterm)) is not None:
            self._skip_to(step.number)
            self._current, self._expected_cursor = step.number, step.number + 1
            before_step()
            self._watches.unfinished.begin_step(step.number)
            self._recorder.begin_step(step.number)
            try:
                yield step
            except GeneratorExit:
                self._recorder.end_step(self._position)
                after_step()
                if not self._recorder.agreement.share_refusal():
                    self._end_after_leaving(stop, source, sigterm)
                raise
            self._recorder.end_step(step.number + 1)
            self._watches.unfinished.end_step()
            self._watches.settings.check_after_step()
            self._current, self._position = None, step.number + 1
            after_step()
            self._saver.save_if_due(self._position, stop)
        self._end()

    def _end(self) -> None:
        left, journal = self._steering.ranks_that_left, self._folder.journal
        if not self._steering.ends_loop:
            self._skip_to(self._cursor.committed)
            self._saver.save(self._position, wait=True)
            self._comm.on_first(_CALL, lambda: journal.event("end", at_step=self._position))
        mirroring.flush(self._comm, self._folder)
        if left and self._comm.rank not in left and not self._steering.is_stopping:
            raise RuntimeError(
                f"Rank {left[0]} has left the loop before step {self._position}, by an exception "
                "or a `break`; its own output has the cause. To end the loop from one rank, call "
                "run.stop()."
            )

    def _end_after_leaving(
        self, stop: int, source: Iterator[Step], sigterm: DeferredSigterm
    ) -> None:
        """Grant the requests of a step that a `break` or an exception has left.

        This sends the messages of a body that has run to its end, as it may have on other ranks.
        """
        steering = self._steering
        if not steering.unsent:
            return
        steering.unsent = [request._replace(has_left=True) for request in steering.unsent]
        try:
            with steering.limited_wait():
                self._watches.unfinished.check_before_save()
                self._saver.save_if_due(self._position, stop)
                self._cross_boundary(source, sigterm)
                self._end()
        except Exception as error:  # After `break`, raising reaches no caller.
            warnings.warn(f"run.save() or run.stop() had no effect. {error}", stacklevel=1)

    def _cross_boundary(self, source: Iterator[Step], sigterm: DeferredSigterm) -> Step | None:
        """Return the next step once every rank has loaded it. After SIGTERM, save and exit."""
        step, steering = None, self._steering
        is_steered = steering.unsent or steering.agreed or steering.ends_loop
        is_end = self._position == self._saver.loops_end
        call = f"{_CALL} before step {self._position}"
        if self._position % self.meets_every and not is_end:
            if not is_steered:
                return next(source)
            call = f"a save() or stop() before round {self._position} (staleness needs it of all)"

        def fetch() -> tuple[bool, str, str | None, list[Request], dict[str, float]]:
            nonlocal step
            self._saver.raise_earlier_faults(wait=False)
            if steering.needs_a_step:
                step = sigterm.unless_received(lambda: next(source, None))
            self._expected_cursor = self._cursor.committed
            digest = _agreement.raw_digest(step) if self._comm.size > 1 else None
            pause = ""
            if step is not None and self._comm.is_keeper:
                pause = pause_reason(self._watches, step, self._saver.loops_end or 0)
            return sigterm.received, pause, digest, steering.send(), self._recorder.agreement.logged

        by_rank = self._comm.on_all(call, fetch)
        _heartbeat.enter("training", if_in="starting")
        has_sigterm, pauses, digests, requests, logged = zip(*by_rank, strict=True)
        steering.receive(requests)
        if any(has_sigterm) and not steering.ranks_that_left:  # Those could not raise SystemExit.
            self._save_before_exit("SIGTERM")
            sigterm.exit()
        if steering.agreed:
            self._saver.save(self._position, wait=False)
        if steering.ends_loop:
            self._cursor.jump(self._position)
            return None
        _agreement.require_same_items(list(digests), f"step {self._position}")
        self._recorder.agreement.compare(logged)
        if pauses[0] and step is not None:
            self._save_before_exit(pauses[0])
            exit_for_pause(self._watches, pauses[0])
        return step

    def _skip_to(self, number: int) -> None:
        if number > self._position and self._comm.is_keeper:
            with self._folder.deferring_errors() as journal:
                journal.event("skip", at_step=self._position, until=number)
        self._position = max(self._position, number)

    def _save_before_exit(self, reason: str) -> None:
        if self._watches.trial:
            self._watches.trial.is_exiting = True
        self._cursor.jump(self._position)
        self._saver.save(self._position, wait=True)
        _heartbeat.enter("saving", if_in="training")  # The user's handler may be slow.
        if self._comm.is_keeper:
            with contextlib.suppress(OSError):  # The checkpoint is written, and the run must exit.
                self._folder.journal.event("stop", at_step=self._position, reason=reason)
            notify(f"stopped by {reason}; start again to continue at step {self._position}.")
        mirroring.flush(self._comm, self._folder)

    def _leave(self) -> None:
        self._in_loop, self._current = False, None
        self._watches.settings.remember()
        try:
            self._recorder.end_loop(self._position)
            self._saver.finish_writing()
            self._watches.unfinished.end_loop()
            self._watches.flags.end_loop()
            if self._folder.mirror is not None:  # After `break` or an error, rank 0 waits alone.
                list(self._folder.mirror.wait())
        finally:
            self._folder.release()


def pause_reason(watches: Watches, step: Step, loops_end: int) -> str:
    """On rank 0, say who wants the run to pause in place of this step, if anyone does."""
    trial, pooled = watches.trial, watches.pooled
    if trial:
        trial.before_step(step, loops_end)
        if trial.is_due:
            return _trial.PAUSE_REASON
    if pooled and pooled.must_pause_before(step, loops_end, trial.end if trial else None):
        return _pooled.PAUSE_REASON
    return ""


def exit_for_pause(watches: Watches, reason: str) -> NoReturn:
    """Call this on all ranks, once they have saved for a `pause_reason`."""
    if watches.pooled and reason == _pooled.PAUSE_REASON:
        watches.pooled.exit()
    raise SystemExit(0)
