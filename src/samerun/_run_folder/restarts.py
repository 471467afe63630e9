"""Which checkpoint a trainer's script starts from, when samerun may have started it again.

A framework starts over unless the script passes it a checkpoint. But `samerun launch`, a sweep and
a pool stop and start a script by themselves, and it must then go on as a `Run` does.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

import xxhash

from samerun import _heartbeat, _pooled, _trial
from samerun._notices import notify
from samerun._run_folder.trainer_checkpoints import FILE_NAME, TrainerCheckpoints

_runs_made = Counter[Path]()  # by this process, in each folder


def note_run(folder: Path) -> None:
    _runs_made[folder] += 1


def command_digest(folder: Path) -> str:
    """Identify the next run that this process makes in a folder."""
    return xxhash.xxh3_64_hexdigest(ascii([sys.argv, _runs_made[folder]]).encode())


def script_digest() -> str:
    with contextlib.suppress(OSError):  # A notebook has no script.
        return xxhash.xxh3_64_hexdigest(Path(sys.argv[0]).read_bytes())
    return ""


def checkpoint_to_resume(folder: Path, given: str | None, *, speaks: bool) -> str | None:
    """Return the checkpoint to start from, in place of the one that the script has `given`.

    `folder` is the run's, with links resolved. One rank `speaks`.
    """
    is_trial = _trial.grant() is not None
    is_paused_at_will = is_trial or _pooled.ticket() is not None
    if not is_paused_at_will and (given or _heartbeat.PATH_VARIABLE not in os.environ):
        return given
    found = TrainerCheckpoints.read(folder)
    is_retry = is_paused_at_will or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    own = found.complete(folder) if found and found.command == command_digest(folder) else []
    if found and own and (is_retry or not found.is_finished):
        path = os.path.normpath(folder / own[-1].path)
        if speaks:
            _announce(path, found, folder)
        return path
    if given and is_trial:
        if _trial.redirected(Path(given)) == Path(given):
            raise _trial.TrialError(
                f"it resumes from {given}, whose optimizer would overrule the trial's parameters. "
                "Load only the weights, and pass the trainer no checkpoint."
            )
        if speaks:
            notify(f"a trial has its own checkpoints, so it does not start from {given}.")
        return None
    return given


def _announce(path: str, found: TrainerCheckpoints, folder: Path) -> None:
    notify(f"continuing from {path}. To start over instead, delete {folder / FILE_NAME}.")
    if found.script != script_digest():
        warnings.warn(
            f"{sys.argv[0]} has changed since this run last started. The optimizer and its "
            f"scheduler take their settings from {path}, so a change of those is ignored.",
            stacklevel=1,
        )
