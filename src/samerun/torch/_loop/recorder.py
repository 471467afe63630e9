"""What a run records of its steps: the journal's lines, TensorBoard's copy, and the progress bar.

Only rank 0 records. The line of a `backward` waits for the next `optimizer.step()`, or else for the
step's end, so that it has the gradient's norm and the learning rate that was used.

Values that are logged outside a loop belong to the last step that is done. A resumed script runs
its earlier code again, on later weights. So until one of its loops reaches the checkpoint's step,
what it logs is dropped: the journal has the values from the first time.
"""

from __future__ import annotations

import contextlib
import numbers
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from samerun._journal import LogLine, StepLine, read
from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._notices import notify
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.history import points_of
from samerun._run_folder.tensorboard import EventFile
from samerun._storage.progress import is_wanted
from samerun.torch._checkpoints.conditions import ConditionsWatch
from samerun.torch._gradients.backward import StepResult
from samerun.torch._loop import metrics
from samerun.torch._loop.progress_bar import ProgressBar
from samerun.torch._state.layout import Layout
from samerun.torch._tensors import digests

_Rates = dict[str, list[float | None]]  # of each parameter group, by optimizer


class Recorder:
    """Create it after resuming. All ranks make the same calls, apart from `log`."""

    def __init__(
        self,
        layout: Layout,
        loader: LoaderCore,
        folder: RunFolder,
        conditions: ConditionsWatch,
        tensorboard: bool,
    ) -> None:
        self._layout, self._comm = layout, layout.topology.comm
        self._loader, self._folder, self._conditions = loader, folder, conditions
        self.ranks = metrics.RankComparison()
        self._events = EventFile(folder.path) if tensorboard and self._comm.rank == 0 else None
        self._bar: ProgressBar | None = None
        self._position, self._stop = loader.cursor.committed, 0  # of the latest loop
        self._current: int | None = None  # the step that the loop's body is working on
        self._is_in_loop = False
        self._row: dict[str, float] = {}  # what the journal has of that step
        self._waiting: list[StepLine | LogLine] = []
        self._rates: _Rates = {}
        self._has_told_of_dropping = False
        # What was logged before the run's very first step. None once the run is past that.
        self._early: dict[str, float] | None = None
        if self._comm.rank == 0:
            self._early = {} if self._is_at_first_step() else None
            self._watch_optimizers()

    def begin_loop(self, position: int, stop: int) -> None:
        self._position, self._stop, self._is_in_loop = position, stop, True
        if self._events is not None:
            self._events.begin_loop(position)

    def begin_step(self, number: int) -> None:
        self._current = number
        if self._bar is None and self._comm.rank == 0 and is_wanted():
            self._bar = ProgressBar(number, self._stop)
        if self._early:
            self._write([LogLine(number, self._early)])
        self._early = None

    def backward(self, step: Step, result: StepResult) -> None:
        """Record a call of `backward`, if it was for the current step. This is a collective."""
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
        self._waiting.append(line)
        self._read_rates()
        if self._conditions.changed_by_first_step(result.is_compiled):
            self._folder.to_replay.clear()
        self._folder.check_replay(line)

    def gradient_norm(self, norm: float) -> None:
        last = self._waiting[-1] if self._waiting else None
        if isinstance(last, StepLine) and last.gradient_norm is None:
            self._waiting[-1] = last._replace(gradient_norm=norm)
        elif self._current is not None and self._comm.rank == 0:
            self._waiting.append(LogLine(self._current, {"gradient_norm": norm}))

    def log(self, logged: object) -> None:
        values = metrics.checked(logged)
        if self._comm.size > 1:
            self.ranks.note(values)
        if self._comm.rank > 0 or not values:
            return
        if self._current is not None:
            self._write([LogLine(self._current, values)])
        elif self._early is not None:
            self._early |= values
        elif self._stop >= self._position:
            self._log_outside_step(LogLine(max(self._position - 1, 0), values))
        elif not self._has_told_of_dropping:
            self._has_told_of_dropping = True
            notify(
                f"log() records nothing until a loop reaches step {self._position}, where the run "
                "is. The history keeps what was logged before that step."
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

    def _is_at_first_step(self) -> bool:
        """Say whether the journal has nothing before this step, as in a new run or a new branch."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            for start in read(self._folder.journal.path):
                return not isinstance(start, StepLine) and self._position <= start.at_step
        return True

    def _watch_optimizers(self) -> None:
        ours = {id(optimizer) for _, optimizer in self._layout.state.optimizers()}
        method = weakref.WeakMethod(self._before_update)  # The hook must not keep `self` alive.

        def hook(optimizer: object, *_: object) -> None:
            if not torch.compiler.is_compiling() and id(optimizer) in ours and (call := method()):
                call()

        weakref.finalize(self, register_optimizer_step_pre_hook(hook).remove)

    def _before_update(self) -> None:
        if self._waiting:
            self._read_rates()
            self._write_waiting()

    def _read_rates(self) -> None:
        self._rates = {
            name: [_rate(group.get("lr")) for group in optimizer.param_groups]
            for name, optimizer in self._layout.state.optimizers()
        }

    def _write_waiting(self) -> None:
        lines, self._waiting = self._waiting, []
        self._write(lines)

    def _write(self, lines: list[StepLine | LogLine]) -> None:
        with self._folder.deferring_errors() as journal:
            for line in lines:
                if isinstance(line, StepLine):
                    line = line._replace(learning_rate=self._rates["optimizer"][0])
                    journal.step(line, self._rates)
                else:
                    journal.log(line)
                for name, value, replaces in points_of(line):
                    if replaces or name not in self._row:
                        self._row[name] = value

    def _log_outside_step(self, line: LogLine) -> None:
        # A signal handler can log between two steps, and the loop must then keep its lock.
        folder = self._folder
        with folder.deferring_errors() if self._is_in_loop else folder.between_loops() as journal:
            journal.log(line)
            if self._events is not None:
                self._events.add(line.step, line.values)
                self._events.close()


def _rate(value: object) -> float | None:
    """Return a parameter group's learning rate. Some optimizers have none."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
