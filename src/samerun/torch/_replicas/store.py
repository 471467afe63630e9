"""What replicas keep from one turn to the next, a stored format (docs/reference/stored-formats.md).

A rank holds the states of its first few replicas in memory. The others go to files in the run's
folder, each written once under a new name, and checkpoints link to those. A file that a checkpoint
refers to stays for two more, since a site may die before it has written its own copy of one.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samerun._errors import ResumeError
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import FileRecord, record_of
from samerun._storage.atomic import link_or_copy, sync

PREFIX = "replica-"
_HELD_WEIGHT_BYTES = 8 << 20

LocalState = dict[str, Any]


class SavedFile(NamedTuple):
    name: str
    record: FileRecord


class Store:
    def __init__(self, run_folder: Path) -> None:
        self.path, self._checkpoints = run_folder / "replicas", CheckpointDirectory(run_folder)
        self._held: dict[str, LocalState] = {}
        self._files: dict[str, str] = {}  # By replica: the file with its present state, if any.
        self._saved: dict[str, SavedFile] = {}  # The same at the latest checkpoint.
        self._outdated: list[str] = []

    def get(self, name: str) -> LocalState:
        if name not in self._files or name in self._held:
            return self._held.get(name, {})
        file = self.path / self._files[name]
        state: LocalState = torch.load(file, map_location="cpu", weights_only=False)
        return state

    def put(self, name: str, state: LocalState, weight_bytes: int) -> None:
        old, saved = self._files.pop(name, None), self._saved.get(name)
        if old and not (saved and saved.name == old):
            (self.path / old).unlink()
        if name in self._held or len(self._held) < max(1, _HELD_WEIGHT_BYTES // weight_bytes):
            self._held[name] = state
        else:
            self._write(name, state)

    def save(self) -> dict[str, SavedFile]:
        """Put the states of this rank's replicas on the disk, and return their files."""
        for name in self._held.keys() - self._files.keys():
            self._write(name, self._held[name])
        new = {n: f for n, f in self._files.items() if f != self._saved.get(n, ("",))[0]}
        if not new:
            return self._saved
        for file in self._outdated:
            (self.path / file).unlink(missing_ok=True)
        self._outdated = [self._saved[name].name for name in new if name in self._saved]
        for name, file in new.items():
            sync(self.path / file)
            self._saved[name] = SavedFile(file, record_of(self.path / file))
        sync(self.path)
        return self._saved

    def recover(self, files: Iterable[SavedFile]) -> None:
        """Bring back those of a checkpoint's files that this folder has anywhere."""
        found, places = set(), [self.path, *reversed(self._checkpoints.paths())]
        for name, record in files:
            self.path.mkdir(exist_ok=True)  # Also for the user, who may have to restore the file.
            copies = (place / name for place in places if (place / name).exists())
            if source := next((copy for copy in copies if record_of(copy) == record), None):
                found.add(name)
                if source != self.path / name:
                    (self.path / name).unlink(missing_ok=True)
                    link_or_copy(source, self.path / name)
        # The others stay until this run saves: another site's newer checkpoint may refer to them.
        self._outdated = list({file.name for file in self.path.glob(f"{PREFIX}*.pt")} - found)

    def resume(self, files: Mapping[str, SavedFile]) -> None:
        """Go on from the files of this rank's replicas, after `recover`."""
        for name, file in files.items():
            if not (self.path / file.name).exists():
                raise ResumeError(
                    f"The replica {name!r} keeps its local state where it trains, and "
                    f"{self.path.parent} lacks the file {file.name} or has it damaged. Pass the "
                    "folder with which that replica last trained, or copy the file from there "
                    f"into {self.path}. If it is lost, keep that replica down: pass None for it."
                )
            self._files[name], self._saved[name] = file.name, file

    def _write(self, name: str, state: LocalState) -> None:
        path = self.path / f"{PREFIX}{uuid.uuid4().hex}.pt"
        try:
            self.path.mkdir(exist_ok=True)
            with path.open("wb") as file:
                torch.save(state, file)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
            cause = error if isinstance(error, OSError) else error.__context__
            if not isinstance(cause, OSError):
                raise
            raise self._checkpoints.write_error(f"the local state of {name!r}", cause) from error
        self._files[name] = path.name
