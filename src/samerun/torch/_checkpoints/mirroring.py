"""The calls in which all ranks wait for the run's mirror. Without a mirror they do nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

from samerun import _heartbeat
from samerun._errors import ResumeError
from samerun._run_folder.folder import RunFolder
from samerun._run_folder.manifest import Manifest
from samerun._run_folder.mirror.fetcher import Fetcher
from samerun._run_folder.mirror.pair import Pair
from samerun._run_folder.mirror.uploader import Uploader
from samerun._storage.remote.folders import Folder
from samerun.torch._comm.communicator import Communicator

_CALL = "the transfer of the run's mirror"


class _Found(Protocol):
    @property
    def manifest(self) -> Manifest: ...


F = TypeVar("F", bound=_Found)


def attach(comm: Communicator, folder: RunFolder, place: Folder | None, keep: int) -> None:
    def make(place: Folder) -> None:
        folder.mirror = Uploader(Pair(place, folder.checkpoints), keep)

    if place is not None:
        comm.on_all(_CALL, lambda: make(place))


def newest(
    comm: Communicator,
    folder: RunFolder,
    find: Callable[[], F | None],
    start_from: Path | None,
) -> F | None:
    """Return `find()`, the folder's newest intact checkpoint, after fetching any newer one."""
    if (mirror := folder.mirror) is None:
        return find()
    found = None
    with contextlib.suppress(ResumeError):  # It is raised below, unless the mirror helps.
        found = find()
    fetcher = Fetcher(mirror.pair, None if found is None else found.manifest["step"])

    def finish() -> bool:
        if fetcher.has_fetched:
            folder.open()  # Takes note of the new journal.
        elif found is not None:
            mirror.wake()  # The last upload may not have arrived.
        return fetcher.has_fetched

    _follow(comm, fetcher.fetch(start_from))
    return find() if comm.on_first(_CALL, finish) or found is None else found


def flush(comm: Communicator, folder: RunFolder) -> None:
    """Send what the mirror lacks, and wait while that makes progress."""
    if (mirror := folder.mirror) is not None:
        _heartbeat.enter("saving", if_in="training")
        comm.on_first(_CALL, mirror.wake)
        _follow(comm, mirror.wait())


def _follow(comm: Communicator, work: Iterator[bool]) -> None:
    """Have rank 0 work in stages, so that no collective waits long enough to time out."""
    while comm.on_first(_CALL, lambda: next(work, False)):
        pass
