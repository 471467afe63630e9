"""Making the run's folder, and checking that all ranks see the same one."""

from __future__ import annotations

import contextlib
import time
import uuid
from pathlib import Path

from samerun._run_folder.folder import make_folder
from samerun.torch._comm.communicator import Communicator

_CALL = "Run()"
VISIBLE_WITHIN_S = 5.0


def make_shared(comm: Communicator, path: Path) -> Path:
    """Have rank 0 make the folder, and return this rank's path to it, with links resolved."""
    comm.on_first(_CALL, lambda: make_folder(path))
    # NFS remembers for up to a minute that a name was missing. Making it asks the server again.
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def require_shared(comm: Communicator, path: Path) -> None:
    """Refuse a folder that some rank cannot see: after a restart, any of them may be rank 0."""
    if comm.size == 1:
        return

    def make_marker() -> Path:
        marker = path / f".shared-{uuid.uuid4().hex}"
        marker.touch()
        return marker

    marker = comm.on_first(_CALL, make_marker)

    def wait_for_marker() -> None:
        deadline = time.monotonic() + VISIBLE_WITHIN_S
        while not (path / marker.name).exists():
            if time.monotonic() > deadline:
                raise ValueError(
                    f"The ranks disagree on the run's folder: {path} on rank {comm.rank} is not "
                    f"the {marker.parent} of rank 0. Pass one folder, on a shared file system."
                )
            time.sleep(0.1)

    try:
        comm.on_all(_CALL, wait_for_marker)
    finally:
        if comm.rank == 0:
            marker.unlink(missing_ok=True)
