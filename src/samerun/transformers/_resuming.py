"""Choosing the checkpoint to resume from, and restoring what `Trainer` would leave out."""

from __future__ import annotations

import json
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from transformers import EarlyStoppingCallback
from transformers.trainer import OPTIMIZER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from samerun import _trial
from samerun._errors import ResumeError
from samerun._run_folder.restarts import checkpoint_to_resume
from samerun._run_folder.trainer_checkpoints import TrainerCheckpoints

_NAME = re.compile(r"checkpoint-([0-9]+)")


class Choice(NamedTuple):
    checkpoint: str | bool | None
    """What to pass as `resume_from_checkpoint`."""
    is_restart: bool
    """Whether samerun has chosen it, and not the script."""


def choose_checkpoint(args: Any, asked: Any) -> Choice:
    folder = Path(args.output_dir).resolve()
    given = None if isinstance(asked, bool) or not asked else str(asked)
    chosen = checkpoint_to_resume(folder, given, speaks=args.process_index == 0)
    if chosen is None and asked is True and not _trial.grant():
        if candidates := _candidates(folder):
            return Choice(_usable(args, folder, str(candidates[-1])), False)
        if not any(folder.glob("checkpoint-*")):
            return Choice(True, False)  # The trainer has an error for that.
        warnings.warn(
            f"The latest run in {folder} has no whole checkpoint, so training starts over. To "
            "resume from one of an earlier run, pass its path.",
            stacklevel=1,
        )
    return Choice(chosen and _usable(args, folder, chosen), chosen not in (None, given))


def _usable(args: Any, folder: Path, chosen: str) -> str | None:
    path = Path(chosen).resolve()
    if path.parent == folder and path.is_dir() and not _is_whole(path):
        whole = next(filter(_is_whole, reversed(_candidates(folder))), None)
        warnings.warn(
            f"{path} was not written to its end, so training "
            + (f"continues from {whole}." if whole else "starts over."),
            stacklevel=1,
        )
        if whole is None:
            return None
        path = whole
    if _is_whole(path) and not (path / OPTIMIZER_NAME).exists() and not args.ignore_data_skip:
        raise ResumeError(
            f"{path} has no optimizer state, so the run cannot go on as it was. Leave out "
            "save_only_model, or load the weights from there and train without resuming."
        )
    return str(path)


def restore_callbacks(trainer: Any) -> bool:
    """Give the callbacks their saved state. Return whether early stopping had ended the run."""
    callbacks, saved = trainer.callback_handler.callbacks, trainer.state.stateful_callbacks
    for kind in {type(each) for each in callbacks if isinstance(each, ExportableState)}:
        states = saved.get(kind.__name__, [])
        own = [each for each in callbacks if type(each) is kind]
        # With several of a kind, each checkpoint appends their states to one list.
        states = states[-len(own) :] if isinstance(states, list) else [states]
        for callback, state in zip(own, states, strict=False):
            for name, value in state.get("attributes", {}).items():
                setattr(callback, name, value)
    return any(
        each.early_stopping_patience_counter >= max(each.early_stopping_patience, 1)
        for each in callbacks
        if isinstance(each, EarlyStoppingCallback)
    )


def _candidates(folder: Path) -> list[Path]:
    """Return the checkpoints, oldest first. An earlier run may have left some with later steps."""
    if found := TrainerCheckpoints.read(folder):
        return [folder / each.path for each in found.complete(folder)]
    steps = {path: _NAME.fullmatch(path.name) for path in folder.glob("checkpoint-*")}
    return [path for _, path in sorted((int(m[1]), path) for path, m in steps.items() if m)]


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True
