"""The run that a `fit` under our strategy is: its start, its hooks, its journal and its resume.

Lightning saves checkpoints in the middle of its work on a batch, and on a resume it skips the rest:
the validation, the hooks of an epoch's end, and the step of a scheduler that watches a metric. So a
checkpoint records that *place*, and a resume does the rest before it takes the next batch.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from samerun import _pooled, _trial
from samerun._compat import lightning as compat
from samerun._compat import replaced
from samerun._compat.lightning import Place
from samerun._loader.step import Step
from samerun._storage.paths import url_in
from samerun.lightning._checks import (
    NAME,
    check_does_not_accumulate,
    warn_of_what_is_lost,
    watched_names,
)
from samerun.lightning._data import TrainingBatches
from samerun.lightning._logs import StepLogs
from samerun.lightning._package import is_overridden, pl
from samerun.torch._trainer_run import Options, Origin, TrainerRun

_STOPPED = "stopped.ckpt"


class Fit(pl.Callback):  # type: ignore[misc]
    """It comes before the user's callbacks, so that those which save find the place up to date."""

    step: Step

    def __init__(self, trainer: Any, logs: StepLogs) -> None:
        self._trainer, self._logs = trainer, logs
        self._place = Place(trainer.current_epoch - 1, 0, 0, is_epoch_over=True, rest="")
        self._in_journal: dict[str, float] = {}
        self._warned_of = set[str]()
        self._has_ended = False
        self._due_hook: Callable[[], object] | None = None
        self._replaced_hook = contextlib.ExitStack()
        self.is_updating = False
        """Whether a step has changed the model, and not yet ended. No checkpoint can say so."""

    def start(self, folder: Path, options: Options, saved: Mapping[str, Any] | None) -> None:
        """Make the run. `saved` is what `facts` has given a checkpoint or an earlier `fit`."""
        trainer, batches = self._trainer, self._trainer.train_dataloader
        if not isinstance(batches, TrainingBatches):
            raise TypeError(
                f"{NAME} takes its steps from a Loader. Pass fit() datamodule="
                "samerun.lightning.DataModule(loader), where the loader has a micro_batch_size. "
                "In a subclass, pass it to super().__init__(), and define no train_dataloader."
            )
        self._batches, checkpoint = batches, trainer.ckpt_path and str(trainer.ckpt_path)
        if checkpoint and not url_in(checkpoint) and not Path(checkpoint).exists():
            checkpoint = None  # It is that of `lr_find`, which has put everything back.
        self.run = TrainerRun(
            NAME,
            folder,
            model=trainer.lightning_module,
            optimizer=trainer.optimizers[0],
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            loader=batches.loader,
            options=options,
            precision=trainer.precision,
            origin=Origin(checkpoint, saved, batches.on_change),
            steps_left=_steps_left(trainer),
            save=self._save,
        )

    def resume(self, saved: Mapping[str, Any], *, is_restart: bool) -> None:
        """Put Lightning where it was when it saved, and have it finish that batch's work."""
        trainer, self._place = self._trainer, Place(**saved["place"])
        device = trainer.strategy.root_device
        trainer.callback_metrics.update({n: v.to(device) for n, v in saved["metrics"].items()})
        self._in_journal = {name: float(value) for name, value in saved["metrics"].items()}
        trainer.should_stop |= saved["has_stopped_early"] or (is_restart and saved["should_stop"])
        if self._batches.is_abandoned and not self._place.is_epoch_over:
            self._place = self._place._replace(is_epoch_over=True)
        self._batches.is_abandoned = False
        if trainer.is_global_zero:
            warn_of_what_is_lost(trainer, self._place, saved["epoch_means"])
        compat.continue_from(trainer, self._place)

    def facts(self) -> dict[str, Any]:
        """Return what a checkpoint must hold. All ranks call it."""
        trainer = self._trainer
        stoppers = trainer.early_stopping_callbacks
        metrics = {n: v.cpu() for n, v in trainer.callback_metrics.items() if _is_number(v)}
        return self.run.facts() | {
            "place": self._place._asdict(),
            "metrics": metrics,
            "epoch_means": sorted(self._logs.training_epoch_means),
            "should_stop": bool(trainer.should_stop),
            "has_ended": self._has_ended,
            "has_stopped_early": any(each.stopping_reason.value for each in stoppers),
        }

    def call_due_hook(self) -> None:
        """Call the module's hook before its turn, so that a checkpoint has its work."""
        hook, self._due_hook = self._due_hook, None
        if hook is not None:
            hook()

    def end(self) -> None:
        self._log_metrics(fresh={})
        self.run.end()

    def on_train_end(self, *_: object) -> None:
        self._place = self._place._replace(rest="")
        self.run.obey_sigterm()
        self._has_ended = True

    def on_exception(self, *_: object) -> None:
        self._replaced_hook.close()

    def on_train_epoch_start(self, trainer: Any, *_: object) -> None:
        self._place = self._place._replace(rest="")
        self._log_metrics(fresh={})  # The module's own hook may have logged since ours.
        self.run.begin_epoch(trainer.current_epoch)
        total = trainer.fit_loop.total_batch_idx + 1
        self._place = Place(trainer.current_epoch, 0, total, is_epoch_over=False, rest="")

    def on_train_batch_start(self, trainer: Any, *_: object) -> None:
        check_does_not_accumulate(trainer)
        self._place, self.step = self._place._replace(rest=""), self._batches.steps.popleft()
        self.run.begin_step(self.step)

    def on_train_batch_end(self, trainer: Any, module: object, *args: object) -> None:
        self.is_updating = False
        self.run.end_step()
        self._expect_hook("on_train_batch_end", *args)
        loop = trainer.fit_loop
        is_over = trainer.is_last_batch or loop.batch_idx + 1 == trainer.num_training_batches
        batches = loop.batch_idx + 1, loop.total_batch_idx + 1
        self._place = Place(trainer.current_epoch, *batches, is_over, rest="validation")
        self._log_metrics(compat.metrics_of_loop(trainer))

    def on_validation_start(self, trainer: Any, *_: object) -> None:
        if trainer.state.fn == "fit":
            self.run.seed("validation")

    def on_validation_end(self, trainer: Any, *_: object) -> None:
        if trainer.state.fn == "fit":
            self._place = self._place._replace(rest="step schedulers")
            self._expect_hook("on_validation_end")
        self._log_metrics(compat.metrics_of_loop(trainer))

    def on_test_end(self, trainer: Any, *_: object) -> None:
        self._log_metrics(compat.metrics_of_loop(trainer))

    def on_train_epoch_end(self, trainer: Any, *_: object) -> None:
        # Lightning also ends an epoch that it only breaks off, and a resume goes on with that.
        is_broken_off = trainer.should_stop or trainer.global_step == trainer.max_steps
        is_over = self._place.is_epoch_over or not is_broken_off
        self._place = self._place._replace(
            is_epoch_over=is_over, rest="epoch schedulers" if is_over else ""
        )
        self.run.seed("epoch end")
        self._expect_hook("on_train_epoch_end")
        self._log_metrics(compat.metrics_of_loop(trainer))

    def _expect_hook(self, name: str, *args: object) -> None:
        """Have a hook of the module's run once: before a checkpoint, or else in its usual turn."""
        module = self._trainer.lightning_module

        def in_its_turn(*_: object) -> None:
            self._replaced_hook.close()
            self.call_due_hook()

        if is_overridden(name, module):
            self._due_hook = partial(getattr(module, name), *args)
            self._replaced_hook.enter_context(replaced(module, name, in_its_turn))

    def _save(self) -> str:
        path = str(Path(self._trainer.default_root_dir) / _STOPPED)
        self._trainer.save_checkpoint(path, weights_only=False)
        return path

    def _log_metrics(self, fresh: Mapping[str, object]) -> None:
        """Journal the metrics that Lightning has just computed, and others that have changed."""
        now = {n: float(v) for n, v in self._trainer.callback_metrics.items() if _is_number(v)}
        before, self._in_journal = self._in_journal, now
        new = {n: v for n, v in now.items() if n in fresh or repr(v) != repr(before.get(n))}
        if self._trainer.world_size > 1:
            self._check_steering([name for name in new if not self._logs.is_exact(name)])
        self.run.log(new)

    def _check_steering(self, inexact: list[str]) -> None:
        for name in sorted(set(inexact) - self._warned_of):
            self._warned_of.add(name)
            cause = f"{name!r} is not a number that a step of the module has logged itself"
            if (grant := _trial.grant()) and name == grant.metric:
                _pooled.note_dependence_on_ranks(self._trainer.world_size, cause)
            if name in watched_names(self._trainer):
                warnings.warn(
                    f"A scheduler or early stopping watches a value that may depend on the number "
                    f"of ranks, and then so do the weights: {cause}. Call self.log in "
                    "validation_step, with a tensor or a torchmetrics metric that only counts, and "
                    "validate on a Loader.",
                    stacklevel=1,
                )


def _steps_left(trainer: Any) -> int | None:
    """Return the most steps that this `fit` will take, if that is known."""
    ends = [trainer.max_steps] if trainer.max_steps >= 0 else []
    if trainer.max_epochs >= 0 and math.isfinite(trainer.num_training_batches):
        ends.append(trainer.max_epochs * trainer.num_training_batches)
    return int(max(min(ends) - trainer.global_step, 0)) if ends else None


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
