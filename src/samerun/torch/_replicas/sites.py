"""Sites that share no folder.

Each folder has a *keeper*, the first rank that sees it, which writes the journal and checkpoints
there as rank 0 does for a `Run`. All ranks have the model, so that sends nothing. After a restart,
a site that has been down is sent the newest checkpoint, without the other replicas' local state.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from samerun import _journal
from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.folder import RunFolder, make_folder
from samerun._run_folder.manifest import FileRecord, Manifest, write_manifest
from samerun._storage.atomic import replacing
from samerun.torch._comm.communicator import Communicator
from samerun.torch._loop.finding import find_newest
from samerun.torch._loop.resume import check_options
from samerun.torch._replicas.roster import CALL
from samerun.torch._replicas.store import PREFIX

_History = dict[tuple[int, str], object]  # Who took part in each round, and its change's digest.


class _Found(NamedTuple):
    """A folder's newest checkpoint, and the rounds that led to it."""

    progress: tuple[int, ...]
    manifest: Manifest | None
    history: _History
    unconfirmed_from: int = sys.maxsize
    """The round of the checkpoint before, if this site has not restarted since. Whoever went on
    otherwise from there had trained with this site, and was killed before it could save."""


_NOTHING = _Found((-1,), None, {})


def make_own_folder(comm: Communicator, path: Path) -> RunFolder:
    """Make this rank's folder, and set the communicator's `keepers`."""
    token = comm.on_first(CALL, uuid.uuid4).hex
    markers = [path / f".site-{token}-{rank}" for rank in range(comm.size)]

    def mark() -> None:
        make_folder(path)
        markers[comm.rank].touch()

    try:
        comm.on_all(CALL, mark)
        first = comm.on_all(CALL, lambda: [marker.exists() for marker in markers].index(True))
    finally:
        with contextlib.suppress(OSError):
            markers[comm.rank].unlink()
    comm.keepers = sorted(set(first))
    return RunFolder(path.resolve())


def catch_up(comm: Communicator, folder: RunFolder, options: Mapping[str, object]) -> None:
    """Give every folder the newest checkpoint of any, and the journal that goes with it."""
    if len(comm.keepers) == 1:
        return
    found = comm.on_all(CALL, lambda: _look(folder, options) if comm.is_keeper else _NOTHING)
    source = max(comm.keepers, key=lambda rank: found[rank].progress)
    progress, manifest, history, _ = found[source]
    for rank in comm.keepers:
        differing = [at for at, own in found[rank].history.items() if history.get(at, own) != own]
        if not differing:
            continue
        fork = min(differing)[0]
        if yielding := [each for each in (rank, source) if found[each].unconfirmed_from <= fork]:
            comm.on_all(CALL, functools.partial(_give_up, folder, comm.rank == yielding[0]))
            catch_up(comm, folder, options)
            return
        raise ResumeError(
            f"The sites on the ranks {source} and {rank} have trained apart from round {fork} on, "
            f"up to the rounds {progress[0]} and {found[rank].progress[0]}, or their folders are "
            "those of two runs. Pass each site this run's folder, or choose the side to go on from "
            f"and at the other sites move the checkpoints after round {fork} out of the folder."
        )
    behind = [rank for rank in comm.keepers if found[rank].progress < progress]
    if manifest is None or not behind:
        return
    is_behind, directory = comm.rank in behind, folder.checkpoints
    draft = comm.on_all(CALL, lambda: directory.make_draft() if is_behind else Path())[comm.rank]
    shared = {name: each for name, each in manifest["files"].items() if not name.startswith(PREFIX)}
    for name in shared:
        _copy(comm, source, directory.path_of(progress[0]) / name, behind, draft / name)
    _copy(comm, source, folder.journal.path, behind, folder.journal.path)
    comm.on_all(CALL, lambda: _publish(folder, draft, manifest, shared) if is_behind else None)


def _look(folder: RunFolder, options: Mapping[str, object]) -> _Found:
    """Lock the folder, and say what it has."""
    folder.open()
    if (found := find_newest(Communicator.alone(), folder.checkpoints)) is None:
        return _NOTHING
    check_options(found, options)  # Before another run's checkpoint can reach the other sites.
    for name, damage in found.damaged.items():
        warnings.warn(f"A checkpoint is corrupt or torn ({damage}) and set aside.", stacklevel=1)
        folder.checkpoints.set_aside(name)
    path, history, started_at = folder.journal.path, _History(), sys.maxsize
    path.touch()
    history |= {(number, "who"): who for number, who in _journal.read_rounds(path).items()}
    for line in _journal.read_all(path):
        if isinstance(line, _journal.StepLine):
            history[line.step, "change"] = line.gradient
        elif isinstance(line, _journal.Event) and line.name == "start":
            started_at = line.at_step
    manifest = found.manifest
    history = {at: each for at, each in history.items() if at[0] < manifest["step"]}
    earlier = [step for step in folder.checkpoints.steps()[:-1] if step > started_at]
    # `save` or `stop` between two loops replaces the checkpoint of that round.
    progress = manifest["step"], len(manifest.get("stops", ())), "changed_between_loops" in manifest
    return _Found(progress, manifest, history, *earlier[-1:])


def _give_up(folder: RunFolder, is_this_site: bool) -> None:
    if is_this_site:
        newest = folder.checkpoints.paths()[-1]
        folder.checkpoints.set_aside(newest.name)
        warnings.warn(f"{newest} is set aside: the other sites went on without it.", stacklevel=1)


def _copy(comm: Communicator, source: int, file: Path, receivers: list[int], target: Path) -> None:
    """Send a file of the rank `source` to the `receivers`, which write it as their `target`."""
    data = torch.empty(0, dtype=torch.uint8, device="cpu")

    def read() -> int:
        nonlocal data
        if comm.rank == source:
            data = torch.from_numpy(np.fromfile(file, np.uint8))
        return len(data)

    def write() -> None:
        if comm.rank in receivers:
            with replacing(target) as draft:
                draft.write_bytes(data.numpy().data)

    size = comm.on_all(CALL, read)[source]
    if comm.rank in receivers:
        data = data.new_empty(size)
    sends = [(rank, data) for rank in receivers if comm.rank == source and size]
    receives = [(source, data)] if comm.rank in receivers and size else []
    comm.wait(CALL, comm.start_transfer(sends, receives))
    comm.on_all(CALL, write)


def _publish(
    folder: RunFolder, draft: Path, manifest: Manifest, files: dict[str, FileRecord]
) -> None:
    write_manifest(draft, manifest, files)
    # No older checkpoint goes yet: this site's own local state is in one of them.
    folder.checkpoints.publish(draft, manifest["step"], keep=sys.maxsize)
    notify(f"{folder.path} was behind, and has got round {manifest['step']} from another site.")
