"""Giving every rank the same starting state: the run's own, or else its parent's or rank 0's.

Rank 0 locks the folder and gives the warnings. The journal and the checkpoints do not change
here, so a resume that is refused, or that never trains, leaves the run as it was.
"""

from __future__ import annotations

import contextlib
import math
import time
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path

from samerun._errors import ResumeError
from samerun._journal import EventFields
from samerun._loader.core import LoaderCore
from samerun._loader.resuming import OnChange
from samerun._notices import notify
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.folder import RunFolder, RunStart, make_folder
from samerun.torch import _agreement
from samerun.torch._checkpoints import mirroring
from samerun.torch._checkpoints.format import CheckpointReader
from samerun.torch._comm.communicator import Communicator
from samerun.torch._loop.finding import Checkpoint, find_newest, read_parent
from samerun.torch._loop.watches import Watches
from samerun.torch._state.branch import BranchSettings, lambda_rates
from samerun.torch._state.layout import Layout
from samerun.torch._state.training_state import GeneratorStates, SavedState

_CALL = "Run()"
VISIBLE_WITHIN_S = 5.0


def make_shared_folder(comm: Communicator, path: Path) -> RunFolder:
    """Have rank 0 make the folder, and return it under this rank's path, with links resolved."""
    comm.on_first(_CALL, lambda: make_folder(path))
    # NFS caches a failed look-up for up to a minute. mkdir asks the server again.
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return RunFolder(path.resolve())


def resume(
    layout: Layout,
    loader: LoaderCore,
    folder: RunFolder,
    watches: Watches,
    on_change: OnChange,
    start_from: Path | None,
) -> tuple[GeneratorStates | None, str | None]:
    """Lock the folder, and set the state and the loader's position on every rank.

    Returns the checkpoint's RNG states, and the tensor that its manifest flags as not finite. The
    first loop restores the RNG states, since the script may use random numbers before then.
    """
    comm = layout.topology.comm
    comm.on_first(_CALL, folder.open)
    is_shared = len(comm.keepers) == 1
    if comm.size > 1 and is_shared:
        _require_shared(comm, folder.path)
    fields: EventFields = {"world_size": comm.size, "conditions": watches.conditions.at_start}
    generators = not_finite = None
    finders = comm if is_shared else Communicator.alone()
    found = mirroring.newest(
        comm, folder, lambda: find_newest(finders, folder.checkpoints), start_from
    )
    if found is None:
        comm.on_first(_CALL, folder.warn_of_lost_checkpoints)
        if start_from is not None:
            found = read_parent(layout, start_from)
    if found is None:
        watches.unfinished.check_start_without_checkpoint()
        folder.start = RunStart(fields | {"changed": {}}, on_change)
    else:
        check_options(found, layout.state.options)
        not_finite = found.manifest.get("not_finite")
        changes, position = comm.on_first(_CALL, lambda: _move_loader(loader, found, on_change))
        generators = comm.on_all(_CALL, lambda: _load(layout, found, watches))[0]
        loader.load(position, "raise")
        folder.start = _take_over(found, watches, RunStart(fields, on_change, changes))
    comm.on_first(_CALL, watches.settings.check_schedulers_are_saved)
    layout.synchronize(is_resumed=found is not None)
    if found is not None:
        watches.between_loops.resume(found.manifest)
    _agreement.require_same_samples(comm, loader)
    return generators, not_finite


def check_options(found: Checkpoint, options: Mapping[str, object]) -> None:
    """Refuse a checkpoint of `Replicas` with other options, and mixing those with `Run`."""
    saved = found.manifest.get("replicas", {})
    if bool(saved) != bool(options):
        raise ResumeError(
            f"Cannot continue from {found.path}, which {'Replicas' if saved else 'a Run'} saved. "
            "Use another folder. To start from its weights, export() them and load that file."
        )
    if other := _agreement.differences(saved, options, "in the checkpoint", "now"):
        raise ResumeError(
            f"Cannot continue from {found.path}, which was saved with other options: {other}. "
            "Restore what differs, or give this run a new folder."
        )


def _take_over(found: Checkpoint, watches: Watches, start: RunStart) -> RunStart:
    """Give the watches what a loaded checkpoint records, and complete `start` with it."""
    manifest, changed = found.manifest, watches.conditions.changed
    watches.flags.resume(manifest.get("flags", {}), manifest.get("flags_between_loops", {}))
    fields = start.fields | {"changed": changed}
    if found.is_parents:
        return start._replace(fields=fields | {"start_from": str(found.path)})
    watches.steering.stops = manifest.get("stops", [])
    watches.settings.checkpoint_lacks_settings = "settings" not in manifest
    # Without "conditions_in_loop", there is no telling whether the conditions are the same.
    is_exact = "conditions_in_loop" in manifest and not (changed or start.data_changes)
    return start._replace(fields=fields, damaged=list(found.damaged), is_exact=is_exact)


def _require_shared(comm: Communicator, path: Path) -> None:
    """Refuse a folder that some rank cannot see: after a restart, any of them may be rank 0."""

    def make_marker() -> Path:
        marker = path / f".shared-{uuid.uuid4().hex}"
        marker.touch()
        return marker

    def wait_for_marker() -> None:
        deadline = time.monotonic() + VISIBLE_WITHIN_S
        while not (path / marker.name).exists():
            if time.monotonic() > deadline:
                raise ValueError(
                    f"The ranks disagree on the run's folder: {path} on rank {comm.rank} is not "
                    f"the {marker.parent} of rank 0. Pass one folder, on a shared file system."
                )
            time.sleep(0.1)

    marker = comm.on_first(_CALL, make_marker)
    try:
        comm.on_all(_CALL, wait_for_marker)
    finally:
        if comm.rank == 0:
            marker.unlink(missing_ok=True)


def _move_loader(
    loader: LoaderCore, found: Checkpoint, on_change: OnChange
) -> tuple[list[str], Mapping[str, object]]:
    """Move rank 0's loader to the checkpoint. Return the changes of data, and the new state."""
    try:
        changes = loader.load(found.manifest["loader"], on_change)
    except ResumeError as error:
        raise ResumeError(f"Cannot continue from {found.path}. {error}") from None
    return changes, loader.cursor.state_at(loader.cursor.delivered)


def _load(layout: Layout, found: Checkpoint, watches: Watches) -> GeneratorStates | None:
    """Load this rank's part of a checkpoint. Rank 0 also warns, and returns the RNG states."""
    if not layout.has_checkpoint_part:
        return None
    path, manifest, damaged, is_parents, state = found
    saved, outline = state or layout.unpack(CheckpointReader(path)), layout.state.outline()
    if other := _agreement.differences(saved["outline"], outline, "in the checkpoint", "now"):
        way_out = "remove start_from" if is_parents else "give this run a new folder"
        raise ResumeError(
            f"Cannot continue from {path}, which was saved by another model, optimizer or extras: "
            f"{other}. Restore what differs, or {way_out}."
        )
    if is_parents:
        _take_scripts_settings(layout, found, watches, saved)
        layout.apply(saved)
    else:
        _apply_and_check_functions(layout, saved)
    if not layout.topology.comm.is_keeper:
        return None
    if name := manifest.get("not_finite"):
        warnings.warn(
            f"The run continues from {path}, which is not finite: {name} holds NaN or "
            f"infinity. {CheckpointDirectory(path.parent.parent).advice_after_nan()}",
            stacklevel=1,
        )
    if damaged:
        warnings.warn(
            f"A checkpoint is corrupt or torn ({'; '.join(damaged.values())}). The run falls back "
            f"to {path} and computes the steps after it again.",
            stacklevel=1,
        )
    watches.conditions.check_resume(path, manifest)
    if not is_parents:
        watches.settings.check_resume(manifest.get("settings", {}))
    return saved["generators"]


def _apply_and_check_functions(layout: Layout, saved: SavedState) -> None:
    """Load a run's own state, and warn if a `LambdaLR`'s function has changed since."""
    before = lambda_rates(layout.state, saved["extras"])
    layout.apply(saved)
    for name, pairs in before.items():
        differing = [pair for pair in pairs if not math.isclose(*pair)]
        # If loading has changed its rates, the function reads state that may have moved since.
        if differing and pairs == lambda_rates(layout.state, saved["extras"]).get(name):
            given, had = differing[0]
            if layout.topology.comm.rank == 0:
                warnings.warn(
                    f"The script's settings have changed: extras[{name!r}] has another function, "
                    f"which gives the rate {given:g} where the run had {had:g}. The run keeps the "
                    "old rate until the scheduler's next step(). For a branch that takes the new "
                    "one at once, pass another folder, and this one as start_from=.",
                    stacklevel=1,
                )


def _take_scripts_settings(
    layout: Layout, parent: Checkpoint, watches: Watches, saved: SavedState
) -> None:
    """Write the settings that a branch's script has changed into its parent's state."""
    is_first = layout.topology.comm.rank == 0
    if (recorded := parent.manifest.get("settings")) is not None:
        changes = BranchSettings(layout.state, watches.settings, recorded, saved).apply()
        if changes and is_first:
            notify(f"this run branches from {parent.path} with changes: {'; '.join(changes)}.")
        if is_first and (unknown := sorted(watches.settings.of_extras - recorded.keys())):
            notify(
                f"{parent.path} does not record what its script constructed for "
                f"{', '.join(unknown[:8])}, so the branch takes the checkpoint's values."
            )
    elif is_first:
        warnings.warn(
            f"{parent.path} does not record the settings that its script constructed, so the "
            "branch takes the checkpoint's learning rate and other settings, and ignores this "
            "script's. To change one, assign it after Run(...).",
            stacklevel=1,
        )
