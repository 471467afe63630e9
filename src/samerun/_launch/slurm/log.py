"""A Slurm job's log: where it is, and copying it to stdout as it grows."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from samerun._storage.network_fs import revalidate


class LogLocation(NamedTuple):
    """Where a job writes: `name`, or else a file named for the job, relative to `folder`."""

    folder: str
    name: str | None

    def path(self, job_id: str) -> str:
        return os.path.join(self.folder, self.name or f"samerun-{job_id}.log")

    @property
    def parent(self) -> str:
        return os.path.dirname(self.path(""))


class LogTail:
    """Copies what is added to a file after `position`, byte for byte."""

    def __init__(self, path: str, position: int) -> None:
        self.path, self.position = path, position
        self.ending = b""
        """The last 4 KiB that were copied."""

    def copy(self) -> None:
        if not self.ending:
            revalidate(self.path)
        # Opened anew each time: that is when NFS looks for another host's writes.
        try:
            file = open(self.path, "rb")  # noqa: SIM115 - errors of stdout must not be caught
        except OSError:
            return
        with file:
            file.seek(self.position)
            while data := file.read(1 << 20):
                self.position += len(data)
                self.ending = (self.ending + data)[-4096:]
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
