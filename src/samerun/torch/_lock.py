"""One live run to a folder.

This is `flock`, which the kernel drops with the last descriptor, and NFS honours. A record lock
would be lost as soon as the process read the file, as a backup of the folder does. A forked child
closes its copy of the descriptor, so that it cannot keep a dead run's lock alive.
"""

from __future__ import annotations

import fcntl
import io
import os
import socket
import warnings
import weakref
from pathlib import Path

_held: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()


def _let_go_in_child() -> None:
    for lock in list(_held.values()):
        lock.release()


os.register_at_fork(after_in_child=_let_go_in_child)


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._close: weakref.finalize[[], FolderLock] | None = None
        self.is_training = False
        """While False, a newer run in this process may take over, as when a cell is run again."""

    def acquire(self) -> None:
        if (holder := _held.get(self._folder)) is self:
            return
        if holder is not None:
            if holder.is_training:
                raise self._in_use("a loop over steps() in this process")
            holder.release()
        file = io.FileIO(self._folder / ".lock", "a+")
        self._close = weakref.finalize(self, file.close)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                who = os.pread(file.fileno(), 200, 0).decode(errors="replace").strip()
                self.release()
                raise self._in_use(who or "another process") from None
            warnings.warn(
                f"The file system of {self._folder} has no locks ({error.strerror}), so nothing "
                "stops a second run from using that folder. Mount it with locks to be safe.",
                stacklevel=1,
            )
        _held[self._folder] = self
        try:
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        except OSError:
            pass  # The note only improves a message, and a full disk must not stop a resume.

    def release(self) -> None:
        self.is_training = False
        if self._close is not None:
            self._close()
        if _held.get(self._folder) is self:
            del _held[self._folder]

    def _in_use(self, who: str) -> RuntimeError:
        return RuntimeError(
            f"The folder {self._folder} is locked: it is in use by another live run ({who}). "
            "Wait for that one or stop it, or give this run another folder."
        )
