"""What samerun must know of Lightning's insides. This module never imports Lightning.

It works on whichever of `lightning` and `pytorch_lightning` the program has loaded, and refuses a
release that lacks one of the private names that it uses.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING, Library

_FEATURE = "A Loader under Lightning's Trainer"
_EPOCH_START = "_FitLoop.on_advance_start"
_STRATEGY = "samerun.lightning.Strategy"
_OF_TRAINER = (
    *("fit_loop._data_fetcher", "fit_loop._restart_stage", "fit_loop.on_advance_end"),
    *("fit_loop.on_iteration_done", "fit_loop.epoch_loop._restarting"),
    *("fit_loop.epoch_loop._batches_that_stepped", "fit_loop.epoch_loop.on_advance_end"),
    *("fit_loop.epoch_loop.update_lr_schedulers", "_default_root_dir", "_logger_connector"),
    "lightning_module._on_before_batch_transfer",
)


class Place(NamedTuple):
    """Where `fit` is. Checkpoints store it."""

    epoch: int
    batches: int
    """Those that have been trained on in that epoch."""
    total_batches: int
    is_epoch_over: bool
    rest: Literal["validation", "step schedulers", "epoch schedulers", ""]
    """The first of Lightning's tasks after a batch that is still to do. The hooks of the epoch's
    end come between the two kinds of schedulers, which are those that watch a metric."""


def starts_the_ranks() -> bool:
    """Tell whether Lightning's own launcher is at work, which sets every variable but RANK."""
    is_loaded = "lightning.fabric" in sys.modules or "lightning_fabric" in sys.modules
    has_rank = "LOCAL_RANK" in os.environ or "NODE_RANK" in os.environ
    return is_loaded and has_rank and "RANK" not in os.environ


def restore_loader_states(loop: Any) -> bool:
    """Load a checkpoint's loader states if Lightning has not. Tell whether there were any."""
    states = loop._combined_loader_states_to_load
    if states:
        loop._combined_loader._load_state_dicts(states)
        loop._combined_loader_states_to_load = []
    return bool(states)


def calling_fit_loop() -> Any:
    """Find the loop that is starting a training epoch, on the stack. No public way leads to it."""
    frame = inspect.currentframe()
    while frame is not None:
        for library in (LIGHTNING, PYTORCH_LIGHTNING):
            if frame.f_globals.get("__name__", "").startswith(f"{library.module}.loops."):
                # If the method had been renamed, training would be mistaken for an evaluation.
                library.require(_FEATURE, f"{library.module}.loops.fit_loop:{_EPOCH_START}")
                if frame.f_code.co_qualname == _EPOCH_START:
                    loop = frame.f_locals["self"]
                    names = "_combined_loader_states_to_load", "_combined_loader._load_state_dicts"
                    library.require_of(loop, _FEATURE, *names)
                    return loop
        frame = frame.f_back
    return None


def check_loops(library: Library, trainer: Any) -> None:
    library.require_of(trainer, _STRATEGY, *_OF_TRAINER)


def continue_from(trainer: Any, place: Place) -> None:
    """Do the rest of the tasks at a place, and leave the loops as an unbroken `fit` has them."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (fit, epoch, epoch.val_loop):
        loop.on_iteration_done()  # They no longer know of the resume.
    for count in (fit.epoch_progress.total, fit.epoch_progress.current):
        count.ready = count.started = place.epoch + 1
        count.processed = count.completed = place.epoch
    progress = epoch.batch_progress
    for count, done in ((progress.total, place.total_batches), (progress.current, place.batches)):
        count.ready = count.started = count.processed = count.completed = done
    progress.is_last_batch = place.is_epoch_over
    epoch._batches_that_stepped = trainer.global_step - (place.rest == "validation")
    if place.rest == "validation":
        epoch.on_advance_end(fit._data_fetcher)
    elif place.rest == "step schedulers":
        epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
    is_before_hooks = place.rest in ("validation", "step schedulers")
    if is_before_hooks and (place.is_epoch_over or epoch.done):
        fit.on_advance_end()
    elif not place.is_epoch_over:
        # With these, neither loop begins the epoch anew. The inner one adds 1 to its count.
        fit._restart_stage, epoch._restarting = "restarted_mid_epoch", True
        epoch._batches_that_stepped -= 1
    else:
        fit.epoch_progress.increment_processed()
        if place.rest == "epoch schedulers":
            epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit.epoch_progress.increment_completed()


def end_skipped_fit(trainer: Any) -> None:
    """Call the hooks of training's start and end, for a `fit` that had no step left to take."""
    trainer.fit_loop.on_run_start()
    trainer.fit_loop.on_run_end()


def is_finding_rate(trainer: Any) -> bool:
    """Say whether `lr_find` is at work. It expects its callback to stay the first."""
    return any(type(each).__name__ == "_LRCallback" for each in trainer.callbacks[:1])


def reset_seed(library: Library) -> None:
    """Set the seed of `seed_everything` again, as DDP does when it starts."""
    importlib.import_module(f"{library.module}.strategies.ddp").reset_seed()


def stop_asking_for_sigterm(trainer: Any) -> None:
    """Skip the message before each batch by which rank 0 says if Lightning's handler has run."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = tuple  # Any call that does nothing.


def read_again(trainer: Any) -> None:
    """Drop the training batch that Lightning has fetched ahead, if any."""
    iter(trainer.fit_loop._data_fetcher)


def metrics_of_loop(trainer: Any) -> Any:
    """Return the part of `callback_metrics` that the running loop has just computed."""
    return trainer._logger_connector.metrics["callback"]


def move_root(trainer: Any, folder: Path) -> None:
    trainer._default_root_dir = os.fspath(folder)


def before_transfer(module: Any, batch: object, loader: int) -> object:
    """Call `on_before_batch_transfer` on the module or the data module, whichever has it."""
    return module._on_before_batch_transfer(batch, dataloader_idx=loader)


@contextlib.contextmanager
def backward_hooks(strategy: Any, loss: object) -> Iterator[None]:
    """Call all `on_before_backward` before the block, and all `on_after_backward` after it."""
    strategy.precision_plugin.pre_backward(loss, strategy.lightning_module)
    yield
    strategy.precision_plugin.post_backward(loss, strategy.lightning_module)


def broadcast_weights(library: Library, module: object) -> None:
    name = f"{library.module}.overrides.distributed"
    library.require(_STRATEGY, f"{name}:_sync_module_states")
    importlib.import_module(name)._sync_module_states(module)


def value_on_batch(metric: Any) -> Any:
    """Return what a torchmetrics metric has last returned. Lightning logs that for a step."""
    return metric._forward_cache


def set_value_on_batch(metric: Any, value: object) -> None:
    metric._forward_cache = value


def keeps_rows(metric: Any) -> bool:
    """Say whether a torchmetrics metric keeps lists, which a rank without rows cannot exchange."""
    return any(isinstance(state, list) for state in metric.metric_state.values())


def has_only_counts(metric: Any) -> bool:
    """Say whether a torchmetrics metric's state is whole numbers, which add up in any order."""
    return not (
        keeps_rows(metric) or any(s.is_floating_point() for s in metric.metric_state.values())
    )
