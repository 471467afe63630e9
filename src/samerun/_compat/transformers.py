"""The methods of the Hugging Face `Trainer` that samerun overrides or calls."""

from __future__ import annotations

from typing import Any

from samerun._compat import TRANSFORMERS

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
