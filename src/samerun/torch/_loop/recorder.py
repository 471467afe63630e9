"""What a run records of its steps: the journal's lines, TensorBoard's copy, and the progress bar.

Only rank 0 records. The line of a `backward` waits for the next `optimizer.step()`, or else for the
step's end, so that it has the gradient's norm and the learning rate that was used. By then a GPU
has the update to work on, so waiting for the gradient's digest does not leave it idle.

Values that are logged outside a loop belong to the last step that is done. But a resumed script
runs its earlier code again, on later weights. What that code logs is dropped, since the journal has
the values from the first time.
"""

from __future__ import annotations

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from samerun._errors import show
from samerun._journal import Event, LogLine, StepLine, read_all
from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.history import points_of
from samerun._run_folder.tensorboard import EventFile
from samerun._storage.progress import is_wanted
from samerun.torch._gradients.backward import StepResult
from samerun.torch._loop import metrics
from samerun.torch._loop.progress_bar import ProgressBar
from samerun.torch._loop.watches import Watches
from samerun.torch._state.layout import Layout
from samerun.torch._tensors import digests

_Rates = dict[str, list[float | None]]  # of each parameter group, by optimizer
_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()  # those that have lines waiting


class _Waiting(NamedTuple):
    """A line that waits for the `step()` of the optimizer of that name."""

    line: StepLine | LogLine
    optimizer: str
    gradient_digest: Callable[[], str] = str


class Recorder:
    """Create it after resuming. All ranks make the same calls, apart from `log`."""

    def __init__(
        self,
        layout: Layout,
        loader: LoaderCore,
        folder: RunFolder,
        watches: Watches,
        tensorboard: bool,
        *,
        shows_bar: bool = True,
    ) -> None:
        self._layout, self._comm = layout, layout.topology.comm
        self._loader, self._folder, self._watches = loader, folder, watches
        self.agreement = metrics.RankAgreement(self._comm)
        self._events = EventFile(folder.path) if tensorboard and self._comm.is_keeper else None
        self._bar: ProgressBar | None = None
        self._shows_bar = shows_bar and self._comm.is_keeper
        self._position = loader.cursor.committed
        self._stop: int | None = None  # of the latest loop
        self._current: int | None = None  # the step that the loop's body is working on
        self._is_in_loop = False
        self._row: dict[str, float] = {}  # what the journal has of that step
        self._waiting: list[_Waiting] = []
        self._rates: _Rates = {}
        self._has_told_of_skip = False
        # What was logged before the run's very first step. None once the run is past that.
        self._early: dict[str, float] | None = None
        if self._comm.is_keeper:
            first_step = self._first_step()
            self._early = {} if first_step is None or self._position <= first_step else None
            _watch_optimizers()

    @property
    def is_in_step(self) -> bool:
        return self._current is not None

    def begin_loop(self, position: int, stop: int) -> None:
        self._position, self._stop, self._is_in_loop = position, stop, True
        if self._events is not None:
            self._events.begin_loop(position)

    def begin_step(self, number: int) -> None:
        self._current, self.agreement.refusal = number, None
        if self._bar is None and self._shows_bar and is_wanted():
            assert self._stop is not None
            self._bar = ProgressBar(number, self._stop)
        if self._early:
            self._write(LogLine(number, self._early))
        self._early = None

    def backward(
        self, step: Step, result: StepResult, optimizer: object, samples: str = ""
    ) -> None:
        """Record a call of `backward`, if it was for the current step. This is a collective.

        `samples` is the digest of the rows, unless they are the step's.
        """
        if step.number != self._current:
            return
        gradient = self._layout.gradient_digest(list(result.gradients.values()))
        if not self._comm.is_keeper:
            return
        schedule = self._loader.schedule
        samples = samples or digests.of_value(schedule.first_ids(step.number, step.size))
        data = digests.of_value(result.data)
        line = StepLine(step.number, step.epoch, result.loss, self._comm.size, samples, data, "")
        names = (name for name, own in self._layout.state.optimizers() if own is optimizer)
        self._waiting.append(_Waiting(line, next(names, "optimizer"), gradient))
        _recorders.add(self)
        self._read_rates()
        if self._watches.conditions.changed_by_first_step(result.is_compiled):
            self._folder.to_replay.clear()
        if self._folder.to_replay:
            self._folder.check_replay(line._replace(gradient=gradient()))

    def gradient_norm(self, norm: float) -> None:
        """Put the norm on the line of the last `backward` if it can, or else on its own line."""
        last, name, _ = self._waiting[-1] if self._waiting else (None, "", None)
        if isinstance(last, StepLine) and last.gradient_norm is None:
            self._waiting[-1] = self._waiting[-1]._replace(line=last._replace(gradient_norm=norm))
        elif self._current is not None and self._comm.is_keeper:
            self._waiting.append(_Waiting(LogLine(self._current, {"gradient_norm": norm}), name))
            _recorders.add(self)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._waits_for(optimizer):
            self._read_rates()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._waits_for(optimizer):
            self._write_waiting()

    def log(self, logged: object) -> None:
        values, trial = self.agreement.checked(logged), self._watches.trial
        if trial:
            if trial.is_exiting:
                return
            trial.compare(values)
        if not self._comm.is_keeper or not values:
            return
        if self._current is not None:
            self._write(LogLine(self._current, values))
        elif self._early is not None:
            self._early |= values  # The first loop rewinds the journal, so it writes them again.
            if self._first_step() is None:
                self._folder.begin_loop(self._position, None)
                self._folder.release()
            self._log_outside_step(LogLine(self._position, values))
        elif not self._repeats_earlier_code(values):
            self._log_outside_step(line := LogLine(max(self._position - 1, 0), values))
            if trial:
                trial.note(line.step, values)
        elif not self._has_told_of_skip:
            self._has_told_of_skip = True
            notify(
                f"log() of {show(list(values))} is skipped, because the run has resumed at step "
                f"{self._position}, and the script is repeating code from before that step."
            )

    def end_step(self, position: int) -> None:
        """Call this after a step's body, also if it was cut short. `position` is the next step."""
        self._position = position
        if self._current is None:
            return
        self._write_waiting()
        number, row, self._current, self._row = self._current, self._row, None, {}
        if self._events is not None:
            self._events.add(number, row)
        if self._bar is not None:
            self._bar.update(position, row.get("loss"))

    def end_loop(self, position: int) -> None:
        self.end_step(position)
        self._is_in_loop = False
        if self._events is not None:
            self._events.close()
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.update(position, None)
            bar.close()

    def _first_step(self) -> int | None:
        """Return the step at which the journal begins, or None if no loop has begun it."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            if isinstance(start := next(read_all(self._folder.journal.path), None), Event):
                return start.at_step
        return None

    def _repeats_earlier_code(self, values: dict[str, float]) -> bool:
        """Say whether values logged outside a loop come from code that ran before the resume."""
        if self._stop is not None:
            return self._watches.between_loops.is_catching_up
        # No loop has begun. They do if the run logged one of these names before its first step.
        with contextlib.suppress(ValueError):
            for entry in read_all(self._folder.journal.path):
                if isinstance(entry, StepLine):
                    break
                if isinstance(entry, LogLine) and values.keys() & entry.values:
                    return True
        return False

    def _waits_for(self, optimizer: torch.optim.Optimizer) -> bool:
        own = (own for _, own in self._layout.state.optimizers())
        return bool(self._waiting) and any(optimizer is each for each in own)

    def _read_rates(self) -> None:
        self._rates = {
            name: [_rate(group.get("lr")) for group in optimizer.param_groups]
            for name, optimizer in self._layout.state.optimizers()
        }

    def _write_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        _recorders.discard(self)
        for line, name, digest in waiting:
            if isinstance(line, StepLine):
                line = line._replace(gradient=digest(), learning_rate=self._rates[name][0])
            self._write(line)

    def _write(self, line: StepLine | LogLine) -> None:
        with self._folder.deferring_errors() as journal:
            if isinstance(line, StepLine):
                journal.step(line, self._rates)
            else:
                journal.log(line)
            for name, value, replaces in points_of(line):
                if replaces or name not in self._row:
                    self._row[name] = value
        if trial := self._watches.trial:
            trial.note(line.step, self._row)

    def _log_outside_step(self, line: LogLine) -> None:
        # A signal handler can log between two steps, and the loop must then keep its lock.
        folder = self._folder
        with folder.deferring_errors() if self._is_in_loop else folder.between_loops() as journal:
            journal.log(line)
            if self._events is not None:
                self._events.add(line.step, line.values)
                self._events.close()


@functools.cache
def _watch_optimizers() -> None:
    """Add two hooks for good. Removing one could disturb an `optimizer.step` that is under way."""

    def hook(method: Callable[..., None], optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and _recorders:
            for recorder in list(_recorders):
                method(recorder, optimizer)

    register_optimizer_step_pre_hook(lambda *each: hook(Recorder.before_update, *each))
    register_optimizer_step_post_hook(lambda *each: hook(Recorder.after_update, *each))


def _rate(value: object) -> float | None:
    """Return a parameter group's learning rate. Some optimizers have none."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
