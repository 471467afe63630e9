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
from typing import Any

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING
from samerun._errors import check_choice, import_extra
from samerun._loader import ahead, passes
from samerun._loader.loader import Loader
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._order.skips import Skips
from samerun._world import World

__all__ = ["DataModule"]


def _package() -> Any:
    """Import the copy of Lightning that is in use. Their classes do not mix."""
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

_Loaders = Loader | Sequence[Loader] | None


class DataModule(_lightning.LightningDataModule):  # type: ignore[misc,name-defined]
    """Loaders for `trainer.fit(model, datamodule=...)`, `validate`, `test` and `predict`.

    The loaders may be made before Lightning starts its processes. Arrays arrive as tensors.

    Args:
        train: Each of its steps is one of Lightning's batches. It resumes from `ckpt_path=` on any
            number of processes.
        val, test, predict: A loader or a list of them. A pass holds each sample once, with no
            filler, whatever `last_batch` says.
        on_change: What to do if `train` differs from the checkpoint's: see
            `Loader.load_state_dict`.
    """

    def __init__(
        self,
        train: Loader | None = None,
        *,
        val: _Loaders = None,
        test: _Loaders = None,
        predict: _Loaders = None,
        on_change: OnChange = "raise",
    ) -> None:
        super().__init__()
        _library.check(_FEATURE)
        _library.require_of(_lightning.Callback, _FEATURE, "on_train_start", "on_train_batch_end")
        _library.require_of(_lightning.Trainer, _FEATURE, "distributed_sampler_kwargs", "ckpt_path")
        check_choice("on_change", on_change, ON_CHANGE)
        self._on_change = on_change
        self._training = None
        # Lightning takes a hook that exists for a promise of data, so only these are defined.
        if train is not None:
            ahead.check_loader(train)
            self._training = _Training(train)
            self.train_dataloader = partial(self._training.prepared_for, self)
        for stage, given in {"val": val, "test": test, "predict": predict}.items():
            if given is not None:
                loaders: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
                for loader in loaders:
                    ahead.check_loader(loader)
                setattr(self, f"{stage}_dataloader", partial(_evaluations, self, loaders))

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
                warnings.warn(
                    "The checkpoint was saved between two optimizer steps. Lightning saves no "
                    f"gradients, so its last {lost} batch{'es' * (lost > 1)} will never reach the "
                    "weights. Save with every_n_train_steps=, or make val_check_interval a "
                    "multiple of accumulate_grad_batches.",
                    stacklevel=1,
                )
            changes = self._training.loader._load(state, self._on_change)
            self._training.is_abandoned = bool(changes) and self._on_change == "next_epoch"


class _Training:
    """The batches from the position on."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.is_abandoned = False
        self.accumulated = 0
        """The batches that have been trained on since the optimizer's last step."""

    # Without these two, Lightning warns that the loader cannot resume.

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Do nothing: the data module has restored the position, as `on_change` allows."""

    def prepared_for(self, module: DataModule) -> _Training:
        self._trainer = trainer = module.trainer
        _library.require_of(
            trainer, _FEATURE, "fit_loop.batch_idx", "num_training_batches", "overfit_batches"
        )
        _serve(self.loader, trainer)
        if not any(isinstance(callback, _Consumer) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Consumer())  # First, so that all that save come after it.
        return self

    @property
    def _is_sized(self) -> bool:
        order = self.loader._order
        return order.kind == "dataset" and order.skips == Skips()

    def __len__(self) -> int:
        if not self._is_sized:
            raise TypeError("With a Mix, a Stream or skip_steps, epochs have no common length.")
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        loader, jumps = self.loader, self.loader._jumps
        if self._is_sized and self._epoch_is_over():
            return
        # Lightning ends an epoch by its own count if it has a length, and else with the batches.
        steps = passes.onwards(loader) if self._is_sized else ahead.read_ahead(loader)
        for step in steps:
            yield passes.as_tensors(loader, step.batch)
            if loader._jumps != jumps:
                raise RuntimeError(
                    "The loader was moved after Lightning had begun to read it. If the cause is "
                    "trainer.estimated_stepping_batches, use trainer.max_steps instead."
                )

    def _epoch_is_over(self) -> bool:
        """Tell whether Lightning has resumed into an epoch of which nothing is left."""
        taken = self._trainer.fit_loop.batch_idx + 1
        is_abandoned, self.is_abandoned = self.is_abandoned, False
        return bool(taken >= self._trainer.num_training_batches or (taken and is_abandoned))


class _Consumer(_lightning.Callback):  # type: ignore[misc,name-defined]
    def on_train_start(self, trainer: Any, module: Any) -> None:
        if not isinstance(training := trainer.train_dataloader, _Training):
            return
        self._updates, training.accumulated = trainer.global_step, 0
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise TypeError(
                "training_step(dataloader_iter) hides how many batches it trains on, so their "
                "position cannot be saved. Take `batch`, or pass fit() the loader itself."
            )
        if trainer.ckpt_path and trainer.global_step and not training.loader._jumps:
            warnings.warn(
                f"{trainer.ckpt_path} holds no position of this data module, so the data does not "
                "resume with the model. Lightning stores one under the name of the module's "
                "class. To place the loader yourself, call its load_state_dict() before fit().",
                stacklevel=1,
            )

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not isinstance(training := trainer.train_dataloader, _Training):
            return
        if not trainer.overfit_batches:
            ahead.consume(training.loader)
        is_waiting = trainer.accumulate_grad_batches > 1 and trainer.global_step == self._updates
        training.accumulated = training.accumulated + 1 if is_waiting else 0
        self._updates = trainer.global_step


class _Evaluation:
    def __init__(self, loader: Loader) -> None:
        self._steps = passes.Evaluation.of_busy_ranks(loader)

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        loader, schedule = self._steps.loader, self._steps.schedule
        for step in self._steps:
            if schedule.micro_batch_count(step.size) < loader.world.world_size:
                raise ValueError(
                    f"A batch of the stream has {step.size} rows, which leaves some of the "
                    f"{loader.world.world_size} ranks with none. Evaluate stream.cache() instead."
                )
            yield passes.as_tensors(loader, step.batch)


def _evaluations(module: DataModule, loaders: list[Loader]) -> Any:
    for loader in loaders:
        _serve(loader, module.trainer)
    evaluations = [_Evaluation(loader) for loader in loaders]
    return evaluations[0] if len(evaluations) == 1 else evaluations


def _serve(loader: Loader, trainer: Any) -> None:
    # These count the replicas of the model, which under tensor parallelism are not the processes.
    place = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    ahead.serve(loader, World(rank=place["rank"], world_size=place["num_replicas"]))
