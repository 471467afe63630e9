"""A data module whose checkpoints hold the position that training has reached.

Lightning reads ahead of a loader without a length, and restores a loader's own state only at times.
A data module's state is always restored. So the batches are read without moving the loader, and a
callback moves it when a training step has ended.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from samerun._compat.lightning import is_finding_rate
from samerun._errors import check_choice
from samerun._loader.core import LoaderCore
from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, check_loader
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._loader.step import Step
from samerun._order.schedule import Schedule
from samerun._samples.batches import copy_sample
from samerun._samples.types import Batch
from samerun._world import World
from samerun.lightning._package import FEATURE, library, pl

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_ACCUMULATED = "accumulated_batches"


class TakesSteps:
    """Marks a strategy that takes a step's micro-batches one by one, from the batches' `steps`."""


class DataModule(pl.LightningDataModule):  # type: ignore[misc]
    """Loaders for `trainer.fit(model, datamodule=...)`, `validate`, `test` and `predict`.

    The loaders may be made before Lightning starts its processes. Arrays arrive as tensors.

    Args:
        train: Each of its steps is one of Lightning's batches. It resumes from `ckpt_path=` on any
            number of processes.
        val: A loader or a list of them. A pass holds each sample once, with no padding, whatever
            `last_batch` says.
        test: As `val`.
        predict: As `val`.
        on_change: What to do if `train` differs from the checkpoint's: see
            `Loader.load_state_dict`.
    """

    __module__ = "samerun.lightning"

    def __init__(
        self,
        train: Loader | None = None,
        *,
        val: Loader | Sequence[Loader] | None = None,
        test: Loader | Sequence[Loader] | None = None,
        predict: Loader | Sequence[Loader] | None = None,
        on_change: OnChange = "raise",
    ) -> None:
        if not hasattr(self, "trainer"):  # A subclass may pass its loaders later, in `setup`.
            super().__init__()
        library.check(FEATURE)
        library.require_of(pl.Callback, FEATURE, "on_train_start", "on_train_batch_end")
        library.require_of(pl.Trainer, FEATURE, "distributed_sampler_kwargs", "ckpt_path")
        check_choice("on_change", on_change, ON_CHANGE)
        self._training = None
        # Lightning expects data from every hook that exists, so a hook needs a loader.
        if train is not None:
            self._training = TrainingBatches(train, on_change)
            self.train_dataloader = partial(self._training.prepared_for, self)
        for stage, given in {"val": val, "test": test, "predict": predict}.items():
            if given is not None:
                loaders = given if isinstance(given, list | tuple) else [given]
                cores = list(map(check_loader, loaders))
                rows = None if train is None else check_loader(train).micro_batch_size
                hook = partial(_evaluations, self, stage, cores, rows)
                setattr(self, f"{stage}_dataloader", hook)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of `train`, after the last batch that was trained on."""
        if (training := self._training) is None:
            return {}
        note = {_ACCUMULATED: training.accumulated} if training.accumulated else {}
        return training.loader.state_dict() | note

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move `train` to a checkpoint's position, unless the trainer is only evaluating."""
        if self._training is not None and (self.trainer is None or self.trainer.state.fn == "fit"):
            state = dict(state_dict)
            if lost := state.pop(_ACCUMULATED, 0):
                batches = "batches" if lost > 1 else "batch"
                warnings.warn(
                    "The checkpoint was saved between two optimizer steps. Lightning saves no "
                    f"gradients, so its last {lost} {batches} will never reach the "
                    "weights. Save with every_n_train_steps=, or make val_check_interval a "
                    "multiple of accumulate_grad_batches.",
                    stacklevel=1,
                )
            self._training.move_to(state)


class TrainingBatches:
    """What Lightning trains on: the loader's batches from its position, read without moving it."""

    def __init__(self, loader: Loader, on_change: OnChange) -> None:
        self.loader, self.core, self.on_change = loader, check_loader(loader), on_change
        self.steps = deque[Step]()  # for `TakesSteps`: those whose batch Lightning has fetched
        self.is_abandoned = False  # whether on_change="next_epoch" has left the checkpoint's epoch
        self.accumulated = 0  # the batches trained on since the optimizer's last step

    def move_to(self, state: Mapping[str, Any]) -> None:
        changes = self.core.load(state, self.on_change)
        self.is_abandoned = bool(changes) and self.on_change == "next_epoch"

    # Without these two, Lightning warns that the loader cannot resume.

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing: the data module has restored the position, as `on_change` allows."""

    def prepared_for(self, module: DataModule) -> TrainingBatches:
        self._trainer = trainer = module.trainer
        names = "fit_loop.batch_idx", "num_training_batches", "overfit_batches"
        library.require_of(trainer, FEATURE, *names)
        _serve(self.core, trainer)
        if not any(isinstance(callback, _MoveLoader) for callback in trainer.callbacks):
            put_first(trainer, _MoveLoader())
        return self

    @property
    def _is_sized(self) -> bool:
        order = self.core.order
        return order.has_equal_epochs and not order.skips.pairs

    def __len__(self) -> int:
        if not self._is_sized:
            raise TypeError(
                "With a Mix, a Stream, skip_steps or several batch sizes, epochs have no common "
                "length."
            )
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        core, jumps = self.core, self.core.cursor.jumps
        if self._is_sized and self._epoch_is_over():
            return
        # Lightning ends an epoch by its own count if it has a length, and else with the batches.
        read = core.read_epochs if self._is_sized else core.read_ahead
        takes_steps = isinstance(self._trainer.strategy, TakesSteps)
        self.steps.clear()
        for step in read(allow_empty=takes_steps):
            if takes_steps:
                self.steps.append(step)
                yield _batch_for_hooks(core, core.schedule, step)
            else:
                yield core.reader.as_tensors(step.batch)
            if core.cursor.jumps != jumps:
                raise RuntimeError(
                    "The loader was moved after Lightning had begun to read it. If the cause is "
                    "trainer.estimated_stepping_batches, use trainer.max_steps instead."
                )

    def _epoch_is_over(self) -> bool:
        """Return whether Lightning has resumed into an epoch of which nothing is left."""
        taken = self._trainer.fit_loop.batch_idx + 1
        is_abandoned, self.is_abandoned = self.is_abandoned, False
        return bool(taken >= self._trainer.num_training_batches or (taken and is_abandoned))


class _MoveLoader(pl.Callback):  # type: ignore[misc]
    """Commits a step of the loader whenever Lightning has trained on one."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not isinstance(training := trainer.train_dataloader, TrainingBatches):
            return
        self._updates, training.accumulated = trainer.global_step, 0
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise TypeError(
                "training_step(dataloader_iter) hides how many batches it trains on, so their "
                "position cannot be saved. Take `batch`, or pass fit() the loader itself."
            )
        if trainer.ckpt_path and trainer.global_step and not training.core.cursor.jumps:
            warnings.warn(
                f"{trainer.ckpt_path} holds no position of this data module, so the data does not "
                "resume with the model. Lightning stores one under the name of the module's "
                "class. To place the loader yourself, call its load_state_dict() before fit().",
                stacklevel=1,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        if not isinstance(training := trainer.train_dataloader, TrainingBatches):
            return
        if not trainer.overfit_batches:
            training.core.cursor.consume()
        is_waiting = trainer.accumulate_grad_batches > 1 and trainer.global_step == self._updates
        training.accumulated = training.accumulated + 1 if is_waiting else 0
        self._updates = trainer.global_step


class _EvaluationBatches:
    def __init__(self, core: LoaderCore) -> None:
        self._steps = EvaluationPass.of_busy_ranks(core)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Batch]:
        core, schedule = self._steps.core, self._steps.schedule
        for step in self._steps:
            if schedule.micro_batch_count(step.size) < core.world.world_size:
                raise ValueError(
                    f"A batch of the stream has {step.size} rows, which leaves some of the "
                    f"{core.world.world_size} ranks with none. Evaluate stream.cache() instead."
                )
            yield core.reader.as_tensors(step.batch)


class EvaluationSteps:
    """For `TakesSteps`: the loader's own steps, whose micro-batches no number of ranks changes."""

    def __init__(self, core: LoaderCore, usual_rows: int | None) -> None:
        self._pass = EvaluationPass.of_micro_batches(core, usual_rows)
        self.steps = deque[Step]()
        rows, micro = core.order.global_batch_size, self._pass.schedule.micro_batch_size or 1
        rows, ranks = min(rows, core.order.epoch_order.length), core.world.world_size
        self.idle_ranks = ""
        """If some rank never gets a micro-batch: a sentence that says so, and the way out."""
        if rows <= (ranks - 1) * micro:
            self.idle_ranks = (
                f"Batches of {rows} rows in micro-batches of {micro} leave some of the {ranks} "
                "ranks with nothing to evaluate. Give that loader a larger global_batch_size, or a "
                "smaller micro_batch_size."
            )

    def __len__(self) -> int:
        return len(self._pass)

    def __iter__(self) -> Iterator[Batch]:
        self.steps.clear()
        for step in self._pass:
            self.steps.append(step)
            yield _batch_for_hooks(self._pass.core, self._pass.schedule, step)


def _batch_for_hooks(core: LoaderCore, schedule: Schedule, step: Step) -> Any:
    """Make a step's micro-batches tensors. Return a copy of this rank's rows, or of some."""
    for micro in step.micro_batches:
        micro.batch = core.reader.as_tensors(micro.batch)
    if not step.micro_batches:
        return core.read_spare(schedule, step.number)
    if len(step.micro_batches) > 1:
        with contextlib.suppress(ValueError):  # They are padded to different lengths.
            return step.batch
    return copy_sample(step.micro_batches[0].batch)


def _evaluations(
    module: DataModule, stage: str, cores: list[LoaderCore], rows: int | None
) -> object:
    for core in cores:
        _serve(core, module.trainer)
    evaluations: list[object] = []
    if stage != "predict" and isinstance(module.trainer.strategy, TakesSteps):
        evaluations += [EvaluationSteps(core, rows) for core in cores]
    else:
        evaluations += map(_EvaluationBatches, cores)
    return evaluations[0] if len(evaluations) == 1 else evaluations


def put_first(trainer: Trainer, callback: object) -> None:
    """Add a callback before any that saves."""
    trainer.callbacks.insert(int(is_finding_rate(trainer)), callback)


def _serve(core: LoaderCore, trainer: Trainer) -> None:
    # These count the replicas of the model, which under tensor parallelism are not the processes.
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    core.serve(World(rank=sampler["rank"], world_size=sampler["num_replicas"]))
