"""What a sweep's driver and one of its trials tell each other. None of it is a stored format.

The driver passes a `Grant` in an environment variable. The trial's `Run` reports its `Progress` in
a small file, for the live table and the choice of widths. Results are in its journal.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from samerun._storage.network_fs import revalidate

VARIABLE = "SAMERUN_TRIAL"
PAUSE_REASON = "the sweep"
"""The reason in the journal's "stop" event when a trial pauses."""
PROGRESS_FILE = ".progress.json"

_named_folder: Path | None = None
"""In a trial: the folder that the script's first `Run` has named."""


class Grant(NamedTuple):
    """Leave to train until the first log of `metric` after `steps` steps. None is to the end."""

    folder: str
    mirror_subfolder: str
    metric: str
    steps: int | None
    silence_limit: int | None
    """The steps after which a trial that has never logged the metric stops the sweep."""


class TrialError(ValueError):
    """This script cannot be swept, whatever its parameters."""


class OneRankError(RuntimeError):
    """This script's metric would depend on the number of ranks, so its trials must have one."""


class Progress(NamedTuple):
    steps: int = 0
    """Those done since the trial's first."""
    steps_left: int = 0
    """Until the grant's end, or without one the loop's."""
    most_ranks: int = 1
    """Its micro-batches in a step, or 0 if it must keep its width."""
    step_s: float = 0.0
    """The mean time of this attempt's steps after its first, or 0 if it has taken none."""

    def write(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            (folder / PROGRESS_FILE).write_text(json.dumps(self))


def read_progress(folder: Path) -> Progress | None:
    """Return None if there is no report yet, or if it is being written."""
    revalidate(folder / PROGRESS_FILE)  # Another host may have written it.
    with contextlib.suppress(OSError, ValueError):
        return Progress(*json.loads((folder / PROGRESS_FILE).read_text()))
    return None


def grant() -> Grant | None:
    """Return this process's grant, if it is a trial."""
    text = os.environ.get(VARIABLE)
    return Grant(*json.loads(text)) if text else None


def folder_for(named: Path) -> Path:
    """Return the folder that a `Run` uses. In a trial, that is not the one that it names."""
    global _named_folder
    if VARIABLE in os.environ:
        _named_folder = _named_folder or named.resolve()
        if named.resolve() != _named_folder:
            raise TrialError(
                f"it makes a second Run, on {named}, after one on {_named_folder}. A trial is one "
                "run in one folder. Give both the same folder, or sweep each in its own script."
            )
    return redirected(named)


def redirected(path: Path) -> Path:
    """In a trial, move a path in the folder that the script has named into the trial's own."""
    if _named_folder is None or (given := grant()) is None:
        return path
    real, own = path.resolve(), Path(given.folder)
    if real.is_relative_to(_named_folder) and not real.is_relative_to(own.resolve()):
        return own / real.relative_to(_named_folder)
    return path


def require_one_rank(ranks: int, cause: str) -> None:
    """In a trial on several ranks, have the driver start it again on one."""
    if ranks > 1 and VARIABLE in os.environ:
        raise OneRankError(cause)
