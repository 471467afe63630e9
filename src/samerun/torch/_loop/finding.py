"""Finding the checkpoint to start from: a run's newest, or the one that `start_from` names.

The ranks divide a checkpoint's files among themselves to verify them, so each file is read once.
A branch's *parent* is only read, and never locked. It may still be training, and then deletes and
replaces checkpoints at any time. So a read that the parent has disturbed is done again.
"""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple

from samerun import _journal
from samerun._errors import ResumeError
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import Manifest, find_damage, read_manifest
from samerun.torch._checkpoints.format import CheckpointReader
from samerun.torch._comm.communicator import Communicator
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import SavedState

_CALL = "Run()"
_ATTEMPTS = 10
_WAY_OUT = "Pass a run's folder, or one of its checkpoints, like 'runs/a/checkpoints/best'."


class Checkpoint(NamedTuple):
    path: Path
    manifest: Manifest
    damaged: dict[str, str]
    """The names of the newer checkpoints that were passed over, and what is wrong with each."""
    is_parents: bool = False
    state: SavedState | None = None
    """This rank's part, if it has been read already."""


def find_newest(comm: Communicator, directory: CheckpointDirectory) -> Checkpoint | None:
    """Return the newest checkpoint that passes its checksums, or None if the run has none."""
    damaged: dict[str, str] = {}
    for name in reversed(comm.on_first(_CALL, lambda: [path.name for path in directory.paths()])):
        manifest = _verify(comm, directory.path / name)
        if not isinstance(manifest, str):
            return Checkpoint(directory.path / name, manifest, damaged)
        damaged[name] = f"in {name}, {manifest}"
    if damaged:
        raise ResumeError(
            f"Every checkpoint in {directory.path} is damaged ({'; '.join(damaged.values())}). "
            "Restore one from a backup, or move that folder away to train from the start."
        )
    return None


def _verify(comm: Communicator, path: Path) -> Manifest | str:
    """Return a checkpoint's manifest on every rank, or else what is wrong with the checkpoint."""
    manifest = comm.on_first(_CALL, lambda: read_manifest(path))
    if isinstance(manifest, str):
        return manifest
    largest_first = sorted(manifest["files"].items(), key=lambda item: -item[1]["size"])

    def damage_in_share(rank: int) -> str | None:
        return find_damage(path, dict(largest_first[rank :: comm.size]))

    for rank, damage in enumerate(comm.on_all(_CALL, lambda: damage_in_share(comm.rank))):
        if damage and rank > 0:  # Recheck on rank 0: the other node's view may be stale.
            damage = comm.on_first(_CALL, functools.partial(damage_in_share, rank))
        if damage:
            return damage
    return manifest


def read_parent(layout: Layout, start_from: Path) -> Checkpoint:
    """Return the checkpoint that a branch starts from, verified and read."""
    comm = layout.topology.comm
    path = comm.on_first(_CALL, start_from.resolve)
    for _ in range(_ATTEMPTS):
        before = comm.on_first(_CALL, lambda: _contents(path))
        try:
            found = _read(layout, _find_parent(comm, path))
        except Exception:  # All ranks have raised.
            if comm.on_first(_CALL, lambda: _contents(path)) == before:
                raise
        else:
            if comm.on_first(_CALL, functools.partial(read_manifest, found.path)) == found.manifest:
                return found
    raise ResumeError(
        f"The run that writes {path} has replaced its checkpoint during each of {_ATTEMPTS} "
        "attempts to read it. Pass start_from= a checkpoint that stays, such as one that has a "
        "name of its own."
    )


def _find_parent(comm: Communicator, path: Path) -> Checkpoint:
    if comm.on_first(_CALL, lambda: _is_run_folder(path)):
        if (found := find_newest(comm, CheckpointDirectory(path))) is None:
            raise ResumeError(f"start_from is {path}, a run that has no checkpoint. {_WAY_OUT}")
        return found
    if isinstance(manifest := _verify(comm, path), str):
        raise ResumeError(
            f"start_from is {path}, which is damaged or is no checkpoint: {manifest}. {_WAY_OUT}"
        )
    return Checkpoint(path, manifest, {})


def _is_run_folder(path: Path) -> bool:
    """Tell a run's folder from a checkpoint, and refuse a path that can be neither."""
    if path.is_file():
        raise ResumeError(
            f"start_from is {path}, which is a file. {_WAY_OUT} To start from weights alone, such "
            "as a safetensors file, load them into the model before Run(...)."
        )
    if not path.is_dir():
        raise ResumeError(
            f"start_from is {path}, which does not exist, and this run has no checkpoint of its "
            f"own. {_WAY_OUT}"
        )
    return CheckpointDirectory(path).path.is_dir() or (path / _journal.FILE_NAME).exists()


def _read(layout: Layout, found: Checkpoint) -> Checkpoint:
    state = None

    def read() -> None:
        nonlocal state
        if layout.has_checkpoint_part:
            state = layout.unpack(CheckpointReader(found.path))

    layout.topology.comm.on_all(_CALL, read)
    return found._replace(is_parents=True, state=state)


def _contents(path: Path) -> tuple[object, list[str]]:
    """Return what changes if the checkpoint `path`, or one of the run `path`, is replaced."""
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(CheckpointDirectory(path).path)
    return read_manifest(path), sorted(name for name in names if not name.startswith("."))
