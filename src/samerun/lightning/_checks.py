"""Refusing what cannot be exact under our strategy, and warning of what a resume cannot restore."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

from samerun._compat.lightning import Place
from samerun._compat.torch.core import is_batch_norm
from samerun.lightning._logs import plain_name
from samerun.lightning._package import is_overridden, pl
from samerun.torch._trainer_run import check_accumulation, refusal

NAME = "samerun.lightning.Strategy"
_refusal = partial(refusal, NAME)


def check_settings(trainer: Any) -> None:
    """Refuse what cannot be exact."""
    module, callbacks, kinds = trainer.lightning_module, trainer.callbacks, pl.callbacks
    if not module.automatic_optimization:
        raise _refusal(
            "manual optimization",
            "Return the loss from training_step. For several optimizers, use samerun.torch.Run.",
        )
    check_does_not_accumulate(trainer)
    if any(isinstance(each, kinds.GradientAccumulationScheduler) for each in callbacks):
        raise _refusal(
            "GradientAccumulationScheduler",
            "Give the loader a size for each step instead: global_batch_size={0: 64, 1000: 256}.",
        )
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise _refusal("a scaled loss, as in 16-mixed", "Pass precision='bf16-mixed'.")
    if trainer.overfit_batches:
        raise _refusal("overfit_batches", "Give the loader that few samples instead.")
    if is_overridden("backward", module):
        raise _refusal("the module's own backward()", "Remove it, or use on_after_backward.")
    averages = any(isinstance(each, kinds.StochasticWeightAveraging) for each in callbacks)
    if averages and any(map(is_batch_norm, module.modules())):
        raise _refusal("StochasticWeightAveraging of BatchNorm", "Use WeightAveraging instead.")


def check_does_not_accumulate(trainer: Any) -> None:
    check_accumulation(NAME, "accumulate_grad_batches", trainer.accumulate_grad_batches)


def watched_names(trainer: Any) -> set[str]:
    """Return the metrics that steer the learning rate or stop the run."""
    plateaus = [each for each in trainer.lr_scheduler_configs if each.reduce_on_plateau]
    return {each.monitor for each in (*plateaus, *trainer.early_stopping_callbacks)}


def warn_of_what_is_lost(trainer: Any, place: Place, epoch_means: list[str]) -> None:
    """Call this on a resume. `epoch_means` are the names that training averages over an epoch."""
    if any(isinstance(each, pl.callbacks.ModelPruning) for each in trainer.callbacks):
        warnings.warn(
            "ModelPruning saves no masks, so a resumed run prunes other weights than an unbroken "
            "one. For the same weights, train without a break.",
            stacklevel=1,
        )
    if place.is_epoch_over and place.rest in ("epoch schedulers", ""):
        return
    lost = [name for name in sorted(watched_names(trainer)) if plain_name(name) in epoch_means]
    if lost and place.batches:
        warnings.warn(
            f"Lightning does not save the part of an epoch's {lost[0]!r} that it has added up, "
            "so a scheduler or early stopping will see another value than in an unbroken run. "
            "Watch a value from validation, or save only at the ends of epochs.",
            stacklevel=1,
        )
    hooked = [
        type(each).__name__
        for each in (trainer.lightning_module, *trainer.callbacks)
        if not each.on_train_epoch_start.__module__.startswith((pl.__name__, "samerun."))
        or isinstance(each, pl.callbacks.StochasticWeightAveraging)
    ]
    if hooked and not place.is_epoch_over:
        warnings.warn(
            f"The run resumes inside an epoch, so {hooked[0]}.on_train_epoch_start is not called "
            "again. Frozen parameters and eval modes are restored. Anything else that it sets must "
            "be in the checkpoint, or be set in on_train_start too.",
            stacklevel=1,
        )
