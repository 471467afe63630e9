"""A run's checkpoint directory: listing, publishing and deleting checkpoints.

A checkpoint is written as a hidden *draft*, and published by one rename. Old checkpoints are
deleted only after that, and are first hidden by a rename too. So every visible one is complete.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
from pathlib import Path

from samerun._compat import exists
from samerun._errors import ResumeError
from samerun._run_folder.manifest import read_manifest
from samerun._storage.atomic import sync

_NAME = re.compile(r"step-([0-9]{8,})")


class CheckpointDirectory:
    """Any process may read the directory. Changing it requires the run folder's lock."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "checkpoints"

    def path_of(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def paths(self) -> list[Path]:
        """Return all that is named like a checkpoint, damaged or not, oldest first."""
        entries = self.path.iterdir() if exists(self.path) else ()
        return sorted((path for path in entries if _NAME.fullmatch(path.name)), key=_step_of)

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order. None of them is verified."""
        paths = self.paths() if self.path.is_dir() else []
        return [_step_of(path) for path in paths if path.is_dir()]

    def newest_finite(self) -> Path | None:
        """Return the newest checkpoint that is not known to hold NaN or infinity."""
        for path in reversed(self.paths()):
            with contextlib.suppress(ResumeError):
                manifest = read_manifest(path)
                if isinstance(manifest, dict) and not manifest.get("not_finite"):
                    return path
        return None

    def make_draft(self) -> Path:
        """Return a new, hidden folder in which to write a checkpoint."""
        self.path.mkdir(exist_ok=True)
        self.delete_hidden()
        draft = self._hidden_path()
        draft.mkdir()
        return draft

    def publish(self, draft: Path, step: int, keep: int) -> None:
        """Publish a draft. Hide older checkpoints, except the `keep` newest and the last finite."""
        draft.rename(self.path_of(step))
        sync(self.path)
        sync(self.path.parent)
        finite = self.newest_finite()
        for old in self.paths()[:-keep]:
            if old != finite:
                old.rename(self._hidden_path())

    def delete_hidden(self) -> None:
        """Delete drafts and hidden old checkpoints, including any that a killed run left."""
        for path in list(self.path.glob(".partial-*")):
            shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, name: str) -> None:
        """Rename a damaged checkpoint, so that runs ignore it and the user can inspect it."""
        (self.path / name).rename(self.path / f"damaged-{name}-{uuid.uuid4().hex[:6]}")

    def write_error(self, what: object, error: OSError) -> OSError:
        """Explain a failed write in the run's folder, and say how the run can continue."""
        advice = "The folder has no checkpoint. Make room or repair it, then start the run over."
        if not os.path.exists(self.path.parent):
            advice = (
                f"The run's folder {self.path.parent} was deleted or moved during training, "
                "with its checkpoints. Put it back to continue; otherwise the run starts over."
            )
        with contextlib.suppress(OSError):
            if self.paths():
                advice = (
                    "Earlier checkpoints are intact. Make room or repair the folder, then start "
                    "again to continue from them."
                )
        return OSError(error.errno, f"Cannot write {what}: {error.strerror or error}. {advice}")

    def advice_after_nan(self) -> str:
        if (finite := self.newest_finite()) is None:
            return "No checkpoint is finite: remove the cause, and start over in another folder."
        return (
            f"The last finite checkpoint, {finite}, is kept. To go back to it, remove the cause "
            "and delete the later ones."
        )

    def _hidden_path(self) -> Path:
        return self.path / f".partial-{uuid.uuid4().hex}"


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))
