"""PyTorch Lightning: a data module whose checkpoints hold the position that training has reached.

Lightning reads ahead of a loader without a length, and restores a loader's own state only at times.
A data module's state is always restored. So the batches are read without moving the loader, and a
callback moves it when a training step has ended.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING
from samerun._errors import check_choice, import_extra
from samerun._loader.core import LoaderCore
from samerun._loader.evaluation import EvaluationPass
from samerun._loader.loader import Loader, check_loader
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._samples.types import Batch
from samerun._world import World

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

__all__ = ["DataModule"]


def _package() -> Any:
    """Import the copy of Lightning that is in use. The two copies' classes do not mix."""
    names = "lightning.pytorch", "pytorch_lightning"
    for name in sorted(names, key=lambda name: name not in sys.modules):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)
    return import_extra(names[0], "lightning", "samerun.lightning")


_FEATURE = "samerun.lightning"
_lightning = _package()
_library = LIGHTNING if _lightning.__name__ == LIGHTNING.module else PYTORCH_LIGHTNING
_library.check(_FEATURE)

_ACCUMULATED = "accumulated_batches"


class DataModule(_lightning.LightningDataModule):  # type: ignore[misc,name-defined]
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

    def __init__(
        self,
        train: Loader | None = None,
        *,
        val: Loader | Sequence[Loader] | None = None,
        test: Loader | Sequence[Loader] | None = None,
        predict: Loader | Sequence[Loader] | None = None,
        on_change: OnChange = "raise",
    ) -> None:
        super().__init__()
        _library.check(_FEATURE)
        _library.require_of(_lightning.Callback, _FEATURE, "on_train_start", "on_train_batch_end")
        _library.require_of(_lightning.Trainer, _FEATURE, "distributed_sampler_kwargs", "ckpt_path")
        check_choice("on_change", on_change, ON_CHANGE)
        self._on_change = on_change
        self._training = None
        # Lightning expects data from every hook that exists, so a hook needs a loader.
        if train is not None:
            self._training = _TrainingBatches(train)
            self.train_dataloader = partial(self._training.prepared_for, self)
        for stage, given in {"val": val, "test": test, "predict": predict}.items():
            if given is not None:
                loaders = given if isinstance(given, list | tuple) else [given]
                cores = list(map(check_loader, loaders))
                setattr(self, f"{stage}_dataloader", partial(_evaluations, self, cores))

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
            changes = self._training.core.load(state, self._on_change)
            self._training.is_abandoned = bool(changes) and self._on_change == "next_epoch"


class _TrainingBatches:
    """What Lightning trains on: the loader's batches from its position, read without moving it."""

    def __init__(self, loader: Loader) -> None:
        self.loader, self.core = loader, check_loader(loader)
        self.is_abandoned = False  # whether on_change="next_epoch" has left the checkpoint's epoch
        self.accumulated = 0  # the batches trained on since the optimizer's last step

    # Without these two, Lightning warns that the loader cannot resume.

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing: the data module has restored the position, as `on_change` allows."""

    def prepared_for(self, module: DataModule) -> _TrainingBatches:
        self._trainer = trainer = module.trainer
        names = "fit_loop.batch_idx", "num_training_batches", "overfit_batches"
        _library.require_of(trainer, _FEATURE, *names)
        _serve(self.core, trainer)
        if not any(isinstance(callback, _MoveLoader) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _MoveLoader())  # Before any callback that saves.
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
        steps = core.read_epochs() if self._is_sized else core.read_ahead()
        for step in steps:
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


class _MoveLoader(_lightning.Callback):  # type: ignore[misc,name-defined]
    """Commits a step of the loader whenever Lightning has trained on one."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if not isinstance(training := trainer.train_dataloader, _TrainingBatches):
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
        if not isinstance(training := trainer.train_dataloader, _TrainingBatches):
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


def _evaluations(module: DataModule, cores: list[LoaderCore]) -> object:
    for core in cores:
        _serve(core, module.trainer)
    evaluations = list(map(_EvaluationBatches, cores))
    return evaluations[0] if len(evaluations) == 1 else evaluations


def _serve(core: LoaderCore, trainer: Trainer) -> None:
    # These count the replicas of the model, which under tensor parallelism are not the processes.
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    core.serve(World(rank=sampler["rank"], world_size=sampler["num_replicas"]))
