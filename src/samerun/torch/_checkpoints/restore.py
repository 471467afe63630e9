"""Finding a run's newest intact checkpoint, and loading it into any layout of the state.

The ranks divide a checkpoint's files among themselves to verify them, so each file is read once.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

from samerun._errors import ResumeError
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import (
    DamagedCheckpointError,
    Manifest,
    find_damage,
    read_manifest,
)
from samerun.torch._checkpoints.format import CheckpointReader
from samerun.torch._comm.communicator import Communicator
from samerun.torch._differences import differences
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import GeneratorStates

_CALL = "Run()"


class IntactCheckpoint(NamedTuple):
    path: Path
    manifest: Manifest
    damaged: dict[str, str]
    """The names of the newer checkpoints that were passed over, and what is wrong with each."""


def find_newest(comm: Communicator, directory: CheckpointDirectory) -> IntactCheckpoint | None:
    """Return the newest checkpoint that passes its checksums, or None if the run has none."""
    damaged: dict[str, str] = {}
    for name in reversed(comm.on_first(_CALL, lambda: [path.name for path in directory.paths()])):
        manifest = _verify(comm, directory.path / name)
        if not isinstance(manifest, str):
            return IntactCheckpoint(directory.path / name, manifest, damaged)
        damaged[name] = manifest
    if damaged:
        raise ResumeError(
            f"Every checkpoint in {directory.path} is damaged ({describe_damage(damaged)}). "
            "Restore one from a backup, or move that folder away to train from the start."
        )
    return None


def describe_damage(damaged: dict[str, str]) -> str:
    return "; ".join(f"in {name}, {damage}" for name, damage in damaged.items())


def load(layout: Layout, path: Path) -> GeneratorStates:
    """Put this rank's part of a checkpoint into the state, and return the generators' states."""
    saved = layout.unpack(CheckpointReader(path))
    if other := differences(saved["outline"], layout.state.outline(), "in the checkpoint", "now"):
        raise ResumeError(
            f"Cannot continue from {path}, which was saved by another model, optimizer or extras: "
            f"{other}. Restore what differs, or give this run a new folder."
        )
    layout.apply(saved)
    return saved["generators"]


def _verify(comm: Communicator, path: Path) -> Manifest | str:
    """Return a checkpoint's manifest on every rank, or else what is wrong with the checkpoint."""

    def read() -> Manifest | str:
        try:
            return read_manifest(path)
        except DamagedCheckpointError as damage:
            return str(damage)

    manifest = comm.on_first(_CALL, read)
    if isinstance(manifest, str):
        return manifest
    largest_first = sorted(manifest["files"].items(), key=lambda item: -item[1]["size"])

    def damage_in_share(rank: int) -> str | None:
        return find_damage(path, dict(largest_first[rank :: comm.size]))

    for rank, damage in enumerate(comm.on_all(_CALL, lambda: damage_in_share(comm.rank))):
        if damage and rank > 0:  # One node's stale view must not cost the run a good checkpoint.
            damage = comm.on_first(_CALL, functools.partial(damage_in_share, rank))
        if damage:
            return damage
    return manifest
