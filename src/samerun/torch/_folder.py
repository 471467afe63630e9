"""A run's folder: its lock, its checkpoints and its journal. Rank 0 is in charge of it."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from samerun._errors import ResumeError, show
from samerun._journal import Event, Journal, read
from samerun._loader.loader import Loader
from samerun._loader.resuming import OnChange
from samerun.torch import _conditions, _shelf
from samerun.torch._lock import FolderLock
from samerun.torch._ranks import Ranks

_VISIBLE_WITHIN_S = 5.0


class Resumed(NamedTuple):
    path: Path
    """Within the run's folder."""
    loader: dict[str, Any]


def checked_path(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"The run's folder is {show(folder)}. Pass a path, like 'runs/gpt'.")
    if "://" in str(folder):
        raise ValueError(f"The run's folder is the URL {folder}. Pass a path that all ranks share.")
    path = Path(folder).expanduser().resolve()
    if path.exists() and not path.is_dir():
        raise ValueError(f"The run's folder {path} is a file. Pass a folder, new or of this run.")
    return path


def require_shared(ranks: Ranks, path: Path) -> None:
    """Refuse a folder that some rank cannot see: after a restart, any of them may be rank 0."""
    if ranks.size == 1:
        return

    def mark() -> tuple[Path, str]:
        (path / (name := f".shared-{uuid.uuid4().hex}")).touch()
        return path, name

    first_path, name = ranks.first("Run()", mark)

    def look() -> None:
        deadline = time.monotonic() + _VISIBLE_WITHIN_S
        while not (path / name).exists():
            if time.monotonic() > deadline:
                raise ValueError(
                    f"The ranks disagree on the run's folder: {path} on rank {ranks.rank} is not "
                    f"the {first_path} of rank 0. Pass one folder, on a shared file system."
                )
            time.sleep(0.1)

    try:
        ranks.each("Run()", look)
    finally:
        if ranks.rank == 0:
            (path / name).unlink(missing_ok=True)


class RunFolder:
    """Rank 0's view of the folder. It is locked from `open` to `leave`, and again from `enter`."""

    def __init__(
        self, path: Path, keep: int, conditions: dict[str, Any], on_change: OnChange
    ) -> None:
        self.path, self.journal = path, Journal(path)
        self.shelf, self._lock = _shelf.Shelf(path, keep), FolderLock(path)
        self.conditions, self._on_change = conditions, on_change
        self._data_changes: list[str] = []
        self._changed: dict[str, list[Any]] = {}
        self._damaged: dict[str, str] = {}
        self._has_started = False
        self._left_as: object = None

    def open(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except OSError as error:
            message = f"Cannot use {self.path} as the run's folder: {error.strerror}."
            raise OSError(error.errno, f"{message} Pass one that can be written.") from error
        self._left_as = self._contents()

    def choose(self, loader: Loader) -> Resumed | None:
        """Find the newest good checkpoint, if there is one, and move the loader there."""
        if (found := self.shelf.newest()) is None:
            self._warn_of_lost_checkpoints()
            return None
        try:
            self._data_changes = loader._load(found.manifest["loader"], self._on_change)
        except ResumeError as error:
            raise ResumeError(f"Cannot continue from {found.path}. {error}") from None
        self._damaged = found.damaged
        self._changed = _conditions.changes(found.manifest["conditions"], self.conditions)
        return Resumed(found.path.relative_to(self.path), loader.state_dict())

    def enter(self, step: int, until: int | None, world_size: int) -> None:
        """Begin to train at `step`."""
        self._lock.acquire()
        if self._contents() != self._left_as:
            self._lock.release()
            raise RuntimeError(
                f"Another run has written to {self.path} since this one last did. Make a new Run "
                "to continue from there, or give each run its own folder."
            )
        self._lock.is_training = True
        self.journal.rewind(step)
        if self._has_started:
            self.journal.event("continue", at_step=step, until=until)
            return
        facts = {"world_size": world_size, "conditions": self.conditions, "changed": self._changed}
        self.journal.event("start", at_step=step, until=until, **facts)
        self._has_started = True
        if self._data_changes:
            reason = "; ".join(self._data_changes)
            self.journal.event("change", at_step=step, on_change=self._on_change, reason=reason)
        for name in self._damaged:
            self.shelf.set_aside(name)
        if self._damaged:
            self.journal.event("fallback", at_step=step, skipped=list(self._damaged))

    def leave(self) -> None:
        self.journal.close()
        if self._lock.is_training:
            self._left_as = self._contents()
        self._lock.release()

    def _contents(self) -> object:
        """Return a value that any other run's training would change."""
        try:
            return self.journal.path.stat().st_size
        except FileNotFoundError:
            return None

    def _warn_of_lost_checkpoints(self) -> None:
        steps = []
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in read(self.journal.path):
                if isinstance(entry, Event) and entry.name == "checkpoint":
                    steps.append(entry.at_step)
        if steps:
            warnings.warn(
                f"The journal in {self.path} tells of a checkpoint at step {steps[-1]}, but the "
                "folder has none, so the run starts over. To continue instead, put them back.",
                stacklevel=1,
            )

    def warn_of_resuming(self, path: Path) -> None:
        if self._damaged:
            warnings.warn(
                f"A checkpoint is corrupt or torn ({_shelf.describe(self._damaged)}). The run "
                f"falls back to {path} and computes the steps after it again.",
                stacklevel=1,
            )
        if self._changed:
            named = [f"{name} was {old} and is {new}" for name, (old, new) in self._changed.items()]
            warnings.warn(
                f"The run continues from {path} under other conditions: {'; '.join(named)}. It "
                "sees the same samples, but its weights may not have an unbroken run's bits.",
                stacklevel=1,
            )
