"""The lock that lets only one live run use a folder.

The lock is a `flock`, which the kernel releases when the last descriptor closes, and NFS honours. A
POSIX record lock would be lost as soon as the process read the file, as a backup of the folder
does. A forked child closes its copy of the descriptor, so it cannot keep a dead run's lock alive.

On some mounts, a lock is visible only on its node. So the holder also takes a *lease*: a file that
it keeps renewing. After a kill, a run on another node waits for the lease to expire.

In an elastic job, each restart is an *attempt*. A rank 0 that is frozen or cut off can outlive its
attempt. A later attempt then replaces the lock file, and the old rank notices that and stops.

The lock file and the lease both hold a note: the holder's pid and host, then its attempt.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import socket
import time
import warnings
import weakref
from pathlib import Path

from samerun import _heartbeat
from samerun._storage.locks.lease import Lease

_CHECK_EVERY_S = 0.5
_TAKE_OVER_AFTER_S = 2.0
_LEASE_S = 8.0

_held: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()


def _release_in_child() -> None:
    for lock in list(_held.values()):
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)


def require_held() -> None:
    """Raise if a later attempt has taken over a folder that this process has locked."""
    if _held:  # This runs in every step, and listing even an empty weak dictionary is slow.
        for lock in list(_held.values()):
            lock.require_held()


class FolderLock:
    """The lock on one run folder. Garbage collection releases it, if `release` has not."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / ".lock"
        self._resources = contextlib.ExitStack()  # the locked file and the lease
        weakref.finalize(self, self._resources.close)
        # On elastic nodes: the locked file's inode, and when to check next that it is still there.
        self._inode, self._check_at = 0, float("inf")
        self._lease = Lease(str(folder / ".claim"), _LEASE_S)
        self.is_training = False
        """While False, a newer run in this process may take the lock, as in a notebook rerun."""

    def acquire(self) -> None:
        """Take the lock unless this object has it. Raise RuntimeError if a live run has it."""
        if (holder := _held.get(self._folder)) is self:
            return
        if holder is not None:
            if holder.is_training:
                raise self._in_use("a loop over steps() in this process")
            holder.release()
        attempt = os.environ.get(_heartbeat.ATTEMPT_VARIABLE, "")
        deadline = time.monotonic() + _TAKE_OVER_AFTER_S
        while (note := self._try_flock(attempt)) is not None:
            who, _, theirs = note.partition("\n")
            if not _supersedes(attempt, theirs):
                raise self._in_use(who or "another process")
            if time.monotonic() > deadline:
                self._path.unlink(missing_ok=True)
                time.sleep(_CHECK_EVERY_S)  # Gives a live holder time to notice and stop.
            time.sleep(0.05)
        try:
            self._take_lease(attempt, deadline)
        except BaseException:
            self.release()
            raise
        _held[self._folder] = self
        _heartbeat.use_folder(self._folder)

    def _take_lease(self, attempt: str, deadline: float) -> None:
        by_force = False
        with contextlib.suppress(OSError):  # A full disk must not stop a resume.
            while rival := self._lease.take(by_force=by_force):
                who, _, theirs = rival.note.partition("\n")
                if _supersedes(attempt, theirs):
                    by_force = time.monotonic() > deadline
                elif rival.is_live:
                    raise self._in_use(who or "another process")
                time.sleep(0.05)
        if by_force:
            time.sleep(2 * _CHECK_EVERY_S)  # Gives a live holder time to notice and stop.

    def require_held(self) -> None:
        if self._lease.is_lost():
            raise RuntimeError(
                f"Another run, or a later attempt of this job, has taken over {self._folder} while "
                "this one stood still. This rank stops, so that only one run writes there."
            )
        if time.monotonic() < self._check_at:
            return
        with contextlib.suppress(FileNotFoundError):
            if self._path.stat().st_ino == self._inode:
                self._check_at = time.monotonic() + _CHECK_EVERY_S
                return
        raise RuntimeError(
            f"A later attempt of this job has taken over {self._folder}, or its .lock was deleted. "
            "This rank stops, so that only one run writes there."
        )

    def _try_flock(self, attempt: str) -> str | None:
        """Lock the file and return None, or return the note of the process that has locked it."""
        file = self._resources.enter_context(io.FileIO(self._path, "a+"))
        ours = f"process {os.getpid()} on {socket.gethostname()}\n{attempt}"
        self._lease = Lease(str(self._folder / ".claim"), _LEASE_S, ours)
        self._resources.callback(self._lease.release)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                note = os.pread(file.fileno(), 400, 0).decode(errors="replace").strip()
                self.release()
                return note
            warnings.warn(
                f"The file system of {self._folder} has no locks ({error.strerror}), so a "
                f"second run is kept out only while this one shows signs of life, and a restart "
                f"after a kill waits {_LEASE_S:.0f} s. Mount it with locks to be safe.",
                stacklevel=1,
            )
        if attempt:
            self._inode, self._check_at = os.fstat(file.fileno()).st_ino, 0.0
        with contextlib.suppress(OSError):  # A full disk must not stop a resume.
            file.truncate(0)
            file.write(ours.encode())
        return None

    def release(self) -> None:
        self.is_training = False
        self._resources.close()
        if _held.get(self._folder) is self:
            del _held[self._folder]

    def _in_use(self, who: str) -> RuntimeError:
        return RuntimeError(
            f"The folder {self._folder} is locked: it is in use by another live run ({who}). "
            "Wait for that one or stop it, or give this run another folder."
        )


def _supersedes(ours: str, theirs: str) -> bool:
    """Return whether `ours` is a later attempt of the same job than `theirs`.

    >>> _supersedes("a 10", "a 9"), _supersedes("a 9", "a 10"), _supersedes("b 10", "a 9")
    (True, False, False)
    """
    (job, _, number), (their_job, _, their_number) = ours.partition(" "), theirs.partition(" ")
    is_comparable = job == their_job and number.isdecimal() and their_number.isdecimal()
    return is_comparable and int(number) > int(their_number)
