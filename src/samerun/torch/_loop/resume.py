"""Giving every rank the run's starting state: that of the newest checkpoint, or else rank 0's.

Rank 0 locks the folder and gives the warnings. The folder's journal and checkpoints do not change
here, so a resume that is refused, or that never trains, leaves the run as it was.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from samerun._errors import ResumeError
from samerun._loader.core import LoaderCore
from samerun._loader.resuming import OnChange
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.recorder import RunStart
from samerun.torch import _agreement
from samerun.torch._checkpoints import restore
from samerun.torch._checkpoints.restore import IntactCheckpoint
from samerun.torch._loop.shared_folder import require_shared
from samerun.torch._loop.watches import Watches
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import GeneratorStates

_CALL = "Run()"


class StartingPoint(NamedTuple):
    start: RunStart
    """For the journal. Only rank 0's is complete."""
    generators: GeneratorStates | None
    """The checkpoint's. They are not in place yet, as the script may use them before its loop."""
    not_finite: str | None
    """The tensor that the checkpoint names as holding NaN or infinity."""


def resume(
    layout: Layout, loader: LoaderCore, folder: RunFolder, watches: Watches, on_change: OnChange
) -> StartingPoint:
    """Lock the folder, and set the state and the loader's position on every rank."""
    comm = layout.topology.comm
    comm.on_first(_CALL, folder.open)
    require_shared(comm, folder.path)
    start = RunStart(comm.size, watches.conditions.at_start, on_change)
    checkpoint = restore.find_newest(comm, folder.checkpoints)
    if checkpoint is None:
        comm.on_first(_CALL, lambda: _warn_of_lost_checkpoints(folder))
        watches.unfinished.check_start_without_checkpoint()
        resumed = StartingPoint(start, generators=None, not_finite=None)
    else:
        position = comm.on_first(_CALL, lambda: _move_loader(loader, checkpoint, on_change, start))
        generators = _load_state(layout, folder, checkpoint, watches, start)
        loader.load(position, "raise")
        resumed = StartingPoint(start, generators, checkpoint.manifest.get("not_finite"))
    comm.on_first(_CALL, watches.settings.check_schedulers_are_saved)
    layout.synchronize(is_resumed=checkpoint is not None)
    _agreement.require_same_samples(comm, loader)
    return resumed


def _move_loader(
    loader: LoaderCore, checkpoint: IntactCheckpoint, on_change: OnChange, start: RunStart
) -> Mapping[str, object]:
    """Move rank 0's loader to the checkpoint. Return its state, with any change of data applied."""
    try:
        start.data_changes = loader.load(checkpoint.manifest["loader"], on_change)
    except ResumeError as error:
        raise ResumeError(f"Cannot continue from {checkpoint.path}. {error}") from None
    return loader.cursor.state_at(loader.cursor.delivered)


def _load_state(
    layout: Layout,
    folder: RunFolder,
    checkpoint: IntactCheckpoint,
    watches: Watches,
    start: RunStart,
) -> GeneratorStates | None:
    comm, manifest, generators = layout.topology.comm, checkpoint.manifest, None

    def load() -> None:
        nonlocal generators
        if layout.has_checkpoint_part:
            generators = restore.load(layout, checkpoint.path)
        if comm.rank == 0:
            _warn_of_faults(folder, checkpoint)
            start.changed_conditions = watches.conditions.check_resume(checkpoint.path, manifest)
            watches.settings.check_resume(manifest.get("settings", {}))

    comm.on_all(_CALL, load)
    start.damaged = list(checkpoint.damaged)
    # A checkpoint without "conditions_in_loop" does not tell all that its steps depended on.
    has_changed = bool(start.changed_conditions or start.data_changes)
    start.is_exact_resume = "conditions_in_loop" in manifest and not has_changed
    watches.settings.checkpoint_lacks_settings = "settings" not in manifest
    watches.flags.resume(manifest.get("flags", {}), manifest.get("flags_between_loops", {}))
    return comm.on_first(_CALL, lambda: generators)


def _warn_of_lost_checkpoints(folder: RunFolder) -> None:
    if (step := folder.last_journaled_checkpoint()) is not None:
        warnings.warn(
            f"The journal in {folder.path} tells of a checkpoint at step {step}, but the "
            "folder has none, so the run starts over. To continue instead, put them back.",
            stacklevel=1,
        )


def _warn_of_faults(folder: RunFolder, checkpoint: IntactCheckpoint) -> None:
    if name := checkpoint.manifest.get("not_finite"):
        warnings.warn(
            f"The run continues from {checkpoint.path}, which is not finite: {name} holds NaN or "
            f"infinity. {folder.checkpoints.advice_after_nan()}",
            stacklevel=1,
        )
    if checkpoint.damaged:
        warnings.warn(
            f"A checkpoint is corrupt or torn ({restore.describe_damage(checkpoint.damaged)}). The "
            f"run falls back to {checkpoint.path} and computes the steps after it again.",
            stacklevel=1,
        )
