"""The checkpoints of one run: which is the newest good one, and how they come and go.

A checkpoint is written under a hidden name and appears by one rename. Old ones go only after that,
and by a rename too. So at any instant, every visible checkpoint is whole.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from samerun._compat import exists
from samerun._errors import ResumeError
from samerun.torch._checkpoints import format as _checkpoint
from samerun.torch._comm.communicator import Communicator

_START = "Run()"
_NAME = re.compile(r"step-(\d{8,})")


class Found(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    damaged: dict[str, str]
    """The newer checkpoints that were passed over, and what is wrong with each."""


class Shelf:
    """A run's `checkpoints` folder. Only the process that holds the run's lock may change it."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._folder, self._keep = run_folder / "checkpoints", keep

    def newest(self, comm: Communicator) -> Found | None:
        """Return the newest checkpoint that passes its checksums, or None if there is none.

        All ranks call this, and share the files out to check them.
        """
        damaged: dict[str, str] = {}
        for name in reversed(comm.on_first(_START, lambda: [path.name for path in self._paths()])):
            manifest = _verified(comm, self._folder / name)
            if isinstance(manifest, dict):
                return Found(self._folder / name, manifest, damaged)
            damaged[name] = manifest
        if damaged:
            raise ResumeError(
                f"Every checkpoint in {self._folder} is damaged ({describe(damaged)}). Restore one "
                "from a backup, or move that folder away to train from the start."
            )
        return None

    def newest_finite(self) -> Path | None:
        """Return the newest checkpoint that is not known to hold NaN or infinity."""
        for path in reversed(self._paths()):
            with contextlib.suppress(_checkpoint.DamagedError, ResumeError):
                if not _checkpoint.read_manifest(path).get("not_finite"):
                    return path
        return None

    def what_remains(self) -> str:
        """Tell the user, after a write has failed, what can still be done."""
        with contextlib.suppress(OSError):
            if self._paths():
                return (
                    "Earlier checkpoints are intact. Make room or repair the folder, then start "
                    "again to continue from them."
                )
        if not os.path.exists(self._folder.parent):
            return (
                f"The run's folder {self._folder.parent} was deleted or moved during training, "
                "with its checkpoints. Put it back to continue; otherwise the run starts over."
            )
        return "The folder has no checkpoint. Make room or repair it, then start the run over."

    def set_aside(self, name: str) -> None:
        """Keep a damaged checkpoint for inspection, under a name that no run will look at."""
        (self._folder / name).rename(self._folder / f"damaged-{name}-{uuid.uuid4().hex[:6]}")

    def add(
        self,
        writers: Communicator,
        step: int,
        structure: bytes,
        pieces: dict[str, _checkpoint.Piece],
        facts: dict[str, Any],
    ) -> None:
        """Save the checkpoint that continues at `step`, together. A failure changes nothing.

        The newest finite checkpoint stays, however many that are not finite come after it.
        """
        path, call = self._folder / f"step-{step:08d}", f"the checkpoint at step {step}"

        def begin() -> str:
            self._folder.mkdir(exist_ok=True)
            self._sweep()
            (draft := self._hidden_path()).mkdir()
            return draft.name

        def publish() -> None:
            _checkpoint.finish(draft, writers.size, structure, {"step": step, **facts})
            draft.rename(path)
            _checkpoint.sync_folder(self._folder)
            _checkpoint.sync_folder(self._folder.parent)
            finite = self.newest_finite()
            for old in self._paths()[: -self._keep]:
                if old != finite:
                    old.rename(self._hidden_path())

        try:
            draft = self._folder / writers.on_first(call, begin)
            writers.on_all(call, lambda: _checkpoint.write_pieces(draft, writers.rank, pieces))
            writers.on_first(call, publish)
        except OSError as error:
            problem = f"Cannot write the checkpoint {path}: {error.strerror or error}."
            raise OSError(error.errno, f"{problem} {self.what_remains()}") from error
        finally:
            if writers.rank == 0:
                self._sweep()

    def _paths(self) -> list[Path]:
        entries = self._folder.iterdir() if exists(self._folder) else ()
        numbered = [(int(m[1]), path) for path in entries if (m := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(numbered)]

    def _hidden_path(self) -> Path:
        return self._folder / f".partial-{uuid.uuid4().hex}"

    def _sweep(self) -> None:
        """Delete drafts and discarded checkpoints, those of a killed run too."""
        for path in list(self._folder.glob(".partial-*")):
            shutil.rmtree(path, ignore_errors=True)


def _verified(comm: Communicator, path: Path) -> dict[str, Any] | str:
    """Return a checkpoint's manifest on every rank, or else what is wrong with the checkpoint."""

    def read() -> dict[str, Any] | str:
        try:
            return _checkpoint.read_manifest(path)
        except _checkpoint.DamagedError as damage:
            return str(damage)

    if isinstance(manifest := comm.on_first(_START, read), str):
        return manifest
    files = manifest["files"]

    def damage_in_share(rank: int) -> str | None:
        names = sorted(files, key=lambda name: -files[name]["size"])[rank :: comm.size]
        return next(filter(None, (_checkpoint.damage_in(path / n, files[n]) for n in names)), None)

    for rank, damage in enumerate(comm.on_all(_START, lambda: damage_in_share(comm.rank))):
        if damage and rank:  # One node's stale view must not cost the run a good checkpoint.
            damage = comm.on_first(_START, functools.partial(damage_in_share, rank))
        if damage:
            return damage
    return manifest


def describe(damaged: dict[str, str]) -> str:
    return "; ".join(f"in {name}, {damage}" for name, damage in damaged.items())
