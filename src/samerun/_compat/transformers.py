"""The methods of the Hugging Face `Trainer` that samerun overrides or calls, and TRL's metrics."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from samerun._compat import TRANSFORMERS, replaced

FEATURE = "samerun.transformers"

# If the base class lost a method that is overridden, the override would silently go uncalled.
_NAMES = (
    *("Trainer.get_train_dataloader", "Trainer.get_resumed_dataloader", "Trainer.num_examples"),
    *("Trainer.get_eval_dataloader", "Trainer.get_test_dataloader", "Trainer.evaluation_loop"),
    *("Trainer.get_total_train_batch_size", "Trainer.get_tp_size"),
    *("Trainer._get_collator_with_removed_columns", "TrainerState.stateful_callbacks"),
    *("TrainerCallback.on_substep_end", "TrainerCallback.on_step_end"),
)


def check_release() -> None:
    TRANSFORMERS.check(FEATURE, *(f"transformers:{name}" for name in _NAMES))


def collator_of(trainer: Any) -> Any:
    """Return the trainer's collator, which first drops the columns that the model does not take."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator, "samerun")


def check_exact(trainer: Any) -> None:
    names = "_save_checkpoint", "_load_rng_state", "get_batch_samples", "loss_is_scaled_for_ga"
    TRANSFORMERS.require_of(trainer, FEATURE, *names, "args.average_tokens_across_devices")


def save_whole_checkpoint(trainer: Any) -> str:
    """Write a checkpoint that can be resumed, whatever the arguments say. Return its path."""
    args, state = trainer.args, trainer.state
    path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
    if state.best_global_step == state.global_step and not os.path.isdir(path):
        state.best_global_step = None  # An unbroken run would have no checkpoint of its best step.
    with replaced(args, "save_only_model", False):
        trainer._save_checkpoint(trainer.model_wrapped, None)
    trainer.control = trainer.callback_handler.on_save(args, state, trainer.control)
    return path


def without_saved_generators(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """Keep a resume from loading each rank's generators, which other ranks may not have saved."""
    return replaced(trainer, "_load_rng_state", lambda checkpoint: None)


def trl_base(trainer_class: type) -> type | None:
    """Return the first of a trainer's bases that is TRL's, if any is."""
    return next((c for c in trainer_class.__mro__ if c.__module__.startswith("trl.")), None)


class TrlMetrics:
    """Collects what a trainer of TRL's measures in each micro-batch, and gives it to all ranks.

    It appends to lists in `_metrics`, by mode and name, and logs their means. But the one entry of
    "num_tokens" is the total of `_total_train_tokens`.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._applies = trl_base(type(trainer)) is not None
        self._applies &= isinstance(getattr(trainer, "_metrics", None), dict)
        self._own: list[tuple[Any, dict[str, Any], int]] = []

    @contextlib.contextmanager
    def set_aside(self, place: object) -> Iterator[None]:
        """Wrap a micro-batch. Its `place` orders it among all. With None, it does not count."""
        if not self._applies:
            yield
            return
        trainer = self._trainer
        fresh: dict[str, Any] = {mode: defaultdict(list) for mode in trainer._metrics}
        with replaced(trainer, "_metrics", fresh), replaced(trainer, "_total_train_tokens", 0):
            yield
            if place is not None:
                self._own.append((place, fresh, trainer._total_train_tokens))

    def take(self) -> list[Any]:
        """Return what this rank has set aside since the last call, to send to all ranks."""
        own, self._own = self._own, []
        return own

    def merge(self, by_rank: Sequence[list[Any]]) -> None:
        trainer, measured = self._trainer, [each for theirs in by_rank for each in theirs]
        for _, by_mode, tokens in sorted(measured, key=lambda each: each[0]):
            trainer._total_train_tokens = getattr(trainer, "_total_train_tokens", 0) + tokens
            for mode, metrics in by_mode.items():
                for name, values in metrics.items():
                    trainer._metrics[mode][name] += values
                if "num_tokens" in metrics:
                    trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
