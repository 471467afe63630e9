"""A run's checkpoint directory: listing, publishing and deleting checkpoints.

A checkpoint is written as a hidden *draft*, and published by one rename. Old checkpoints are
deleted only after that, and are first hidden by a rename too. So every visible one is complete.

A *numbered* checkpoint is called after its step, and runs resume from the newest. A *named* one has
the user's name for it, and holds hard links to the files that its step's checkpoint was written to.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path

from samerun._compat import exists
from samerun._errors import ResumeError, show
from samerun._notices import notify
from samerun._run_folder import trainer_checkpoints
from samerun._run_folder.manifest import find_damage, read_manifest
from samerun._storage.atomic import exchange, link_or_copy, sync

_NAME = re.compile(r"step-([0-9]{8,})")
_RESERVED = re.compile(r"step-[0-9]+|damaged-.*|\..*", re.IGNORECASE)
_REPLACED, _MAX_NAME_BYTES = ".replaced-", 200


def check_name(name: object) -> str:
    """Return `name` if a checkpoint can have it, and raise if not."""
    if not isinstance(name, str):
        raise TypeError(f"The checkpoint's name is {show(name)}. Pass a string, like 'best'.")
    if "/" in name or "\\" in name:
        fault = "is a path, but a checkpoint always goes into the run's own folder"
    elif not name or not name.isprintable() or name != name.strip():
        fault = "is empty, or has a control character or a space at one end"
    elif _RESERVED.fullmatch(name):
        fault = "is reserved, like all of the form 'step-NUMBER', 'damaged-*' and '.*'"
    elif len(name.encode()) > _MAX_NAME_BYTES:
        fault = f"is longer than {_MAX_NAME_BYTES} bytes"
    else:
        return name
    raise ValueError(
        f"The checkpoint's name {show(name)} {fault}. Pass a plain name, like 'best' or 'at-500'."
    )


class CheckpointDirectory:
    """Any process may read the directory. Changing it requires the run folder's lock."""

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "checkpoints"
        self.changing = threading.Lock()
        """Held around `publish`, and by the mirror's thread while it looks at the checkpoints."""

    def path_of(self, step: int) -> Path:
        return self.path / f"step-{step:08d}"

    def paths(self) -> list[Path]:
        """Return all that is called like a numbered checkpoint, damaged or not, oldest first."""
        entries = self.path.iterdir() if exists(self.path) else ()
        return sorted((path for path in entries if is_numbered(path.name)), key=step_of)

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, or a trainer's, in order. None is verified."""
        paths = self.paths() if self.path.is_dir() else []
        own = [step_of(path) for path in paths if path.is_dir()]
        return own or sorted(set(trainer_checkpoints.steps(self.path.parent)))

    def named(self) -> dict[str, int]:
        """Return the step of each named checkpoint, by name. Only their manifests are verified."""
        steps = {}
        for path in sorted(self.path.iterdir() if self.path.is_dir() else ()):
            with contextlib.suppress(ResumeError, OSError):
                is_named = not _RESERVED.fullmatch(path.name)
                if is_named and isinstance(manifest := read_manifest(path), dict):
                    steps[path.name] = manifest["step"]
        return steps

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

    def publish(self, draft: Path, step: int | None, keep: int, names: Sequence[str] = ()) -> None:
        """Publish a draft under each of `names`, and then under its step, unless that is None.

        With `names`, a numbered checkpoint that the step has already stays as it is. Older ones are
        hidden, except the `keep` newest and the last finite.
        """
        # The names come first: a run that resumes from this step does not ask for them again.
        for name in names:
            twin = self._hidden_path()
            twin.mkdir()
            for file in draft.iterdir():
                link_or_copy(file, twin / file.name)
            sync(twin)
            self.put(twin, name)
        if step is not None and not (names and exists(self.path_of(step))):
            self.put(draft, self.path_of(step).name)
        finite = self.newest_finite()
        for old in self.paths()[:-keep]:
            if old != finite:
                old.rename(self._hidden_path())

    def put(self, draft: Path, name: str) -> None:
        """Give a draft its name. It replaces a checkpoint; anything else there is set aside."""
        target = self.path / name
        if os.path.lexists(target) and isinstance(read_manifest(target), str):
            self.set_aside(name)
        if not exists(target):
            draft.rename(target)
        elif not exchange(draft, target):
            replaced = target.rename(self.path / f"{_REPLACED}{name}")
            draft.rename(target)
            replaced.rename(self._hidden_path())
        sync(self.path)
        sync(self.path.parent)

    def recover(self) -> None:
        """Put back a checkpoint that was being replaced, by two renames, when a run was killed."""
        for path in list(self.path.glob(f"{_REPLACED}*")):
            target = self.path / path.name.removeprefix(_REPLACED)
            path.rename(self._hidden_path() if exists(target) else target)

    def delete_hidden(self) -> None:
        """Delete drafts and hidden old checkpoints, including any that a killed run left."""
        self.recover()
        for path in list(self.path.glob(".partial-*")):
            shutil.rmtree(path, ignore_errors=True)

    def delete_numbered(self) -> None:
        for path in self.paths():
            path.rename(self._hidden_path())
        self.delete_hidden()
        trainer_checkpoints.delete(self.path.parent)

    def set_aside(self, name: str) -> None:
        """Rename a damaged checkpoint, so that runs ignore it and the user can inspect it."""
        (self.path / name).rename(self.path / f"damaged-{name}-{uuid.uuid4().hex[:6]}")

    def report_damaged_names(self) -> None:
        """Verify the named checkpoints. Call this after other damage, since they share files."""
        for name in self.named():
            manifest = read_manifest(path := self.path / name)
            if isinstance(manifest, dict) and (damage := find_damage(path, manifest["files"])):
                notify(f"{path} is damaged too, until run.save({name!r}) replaces it: {damage}.")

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


def is_numbered(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def step_of(numbered: str | Path) -> int:
    return int(Path(numbered).name.removeprefix("step-"))
