"""A lock that works across hosts, even where each host sees only its own `flock`.

A lease is a file that only one process can create. The holder keeps it under `flock`, and a thread
increments a heartbeat counter in it. Another process may remove it when its holder is dead:

- on the holder's host, as soon as the `flock` is free;
- on another host, once the counter has stood still for a time. No clocks are compared.

A holder that was only frozen for that long has lost the lease, and learns so from `is_lost`.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from samerun._storage.locks.flock import try_lock, wait_for_turn
from samerun._storage.network_fs import host_id, is_at, is_gone, revalidate

WORK_PATIENCE_S = 20.0
"""How long a process may seem dead before another takes over its work."""

# The file has the counter, the holder's id (which starts with its `host_id`), and a note.
_COUNTER_BYTES, _ID_BYTES, _FILE_BYTES = 16, 24, 512
_HEARTBEAT_S = 0.5
_SHORT_SILENCE_S = 2.0
_SETTLE_S = 1.5

_locked_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class LeaseHolder(NamedTuple):
    note: str
    is_live: bool
    """False until the holder's `flock` or heartbeat has been seen."""


class Lease:
    """A lease at `path`, which others take over after `patience_s` without a heartbeat."""

    def __init__(self, path: str, patience_s: float, note: str = "") -> None:
        self._path, self._patience_s, self._note = path, patience_s, os.fsencode(note)
        self.has_taken_over = False
        """Whether the lease was taken from another host's process, which may yet wake up."""
        # While another process holds the lease: the file's last content, and when we first saw it.
        self._seen: bytes | None = None
        self._seen_at, self._is_holder_known = 0.0, False
        # While this process holds the lease.
        self._id, self._beats, self._beat_at, self._is_lost = b"", 0, 0.0, False
        self._file: io.FileIO | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

    def take(self, *, by_force: bool = False) -> LeaseHolder | None:
        """Take the lease, or return its holder. Repeated calls show whether the holder is alive."""
        host = host_id(os.path.dirname(self._path)).encode()
        while not self._create(host):
            if holder := self._remove_if_dead(host, by_force):
                return holder
        # Several hosts may remove a dead holder's lease at once. The last to create it wins.
        was_silent = time.monotonic() - self._seen_at > _SHORT_SILENCE_S
        if self._seen is not None and (was_silent or not self._is_holder_known):
            self.has_taken_over = True
            time.sleep(_SETTLE_S)
            self._beat()
            if self._is_lost:
                self.release()
                return LeaseHolder("", is_live=False)
        return None

    def is_lost(self) -> bool:
        is_held = self._file is not None and not self._file.closed
        if is_held and time.monotonic() - self._beat_at > 2 * _HEARTBEAT_S:
            self._beat()  # This process was frozen, and its heartbeat thread has not run since.
        return self._is_lost

    def release(self) -> None:
        if self._file is None or self._file.closed or self._thread is None:
            return
        self._stop.set()
        if self._thread is not threading.current_thread():  # A finalizer can run on any thread.
            self._thread.join()
        self._beat()
        if not self._is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._file.close()

    def _create(self, host: bytes) -> bool:
        try:
            file = io.FileIO(self._path, "x+")
        except FileExistsError:
            return False
        self._id, self._is_lost = host + os.urandom(8).hex().encode(), False
        try:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:  # No flock here: omit our host id, or this host would think us dead.
                self._id = os.urandom(12).hex().encode()
            # The size never changes, since other hosts may cache it.
            file.write((b"0" * _COUNTER_BYTES + self._id + self._note).ljust(_FILE_BYTES))
            os.close(os.dup(file.fileno()))  # NFS sends what was written at each close.
        except BaseException:
            file.close()
            os.unlink(self._path)
            raise
        self._file, self._beat_at, self._stop = file, time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._keep_alive, name="samerun-lease", daemon=True)
        self._thread.start()
        _locked_files.add(file)
        return True

    def _remove_if_dead(self, host: bytes, by_force: bool) -> LeaseHolder | None:
        """Remove another process's lease, or return the holder if it may be alive."""
        revalidate(self._path)
        try:
            with io.FileIO(self._path, "r+") as file:
                is_locked = False
                with contextlib.suppress(OSError):  # The file system may have no locks.
                    is_locked = not try_lock(file.fileno())
                content = file.read(_FILE_BYTES)
                if is_locked or content != self._seen:
                    self._is_holder_known = is_locked or bool(self._seen and content)
                    self._seen, self._seen_at = content, time.monotonic()
                is_this_host = content[_COUNTER_BYTES:].startswith(host)
                # An empty file is from a holder killed as it began, or from an older release.
                patience_s = self._patience_s if content else _SHORT_SILENCE_S
                is_silent = time.monotonic() - self._seen_at > patience_s
                is_dead = not is_locked and (is_this_host or is_silent)
                if not is_dead and not by_force:
                    note = content[_COUNTER_BYTES + _ID_BYTES :].decode(errors="replace").strip()
                    return LeaseHolder(note, is_live=self._is_holder_known)
                self._is_holder_known = is_this_host or by_force  # Then `take` need not wait.
                if is_at(file.fileno(), self._path):
                    os.unlink(self._path)
        except OSError as error:
            if not is_gone(error):
                raise
        return None

    def _keep_alive(self) -> None:
        while not self._stop.wait(_HEARTBEAT_S) and not self._is_lost:
            self._beat()

    def _beat(self) -> None:
        """Increment the counter, or find that the lease is lost."""
        now = time.monotonic()
        try:
            with io.FileIO(self._path, "r+") as file:
                if os.pread(file.fileno(), _ID_BYTES, _COUNTER_BYTES) != self._id:
                    self._is_lost = True
                    return
                self._beats += 1
                file.write(b"%0*x" % (_COUNTER_BYTES, self._beats))
        except OSError as error:
            # After a freeze, another process may have taken over. Otherwise a user removed it.
            if is_gone(error) and now - self._beat_at > self._patience_s:
                self._is_lost = True
        self._beat_at = now


@contextlib.contextmanager
def leased(path: str, what: str) -> Iterator[Lease]:
    """Wait for a lease and hold it. `what` names the work, for the notice of a long wait."""
    lease = Lease(path, WORK_PATIENCE_S)
    try:
        wait_for_turn(lambda: lease.take() is None, what)
        yield lease
    finally:
        lease.release()


def is_from(path: str, host: str) -> bool:
    """Say whether a lease was taken by a process with this `host_id`."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()[_COUNTER_BYTES:].startswith(host.encode())
    return False


def _close_in_child() -> None:
    # A forked child's copy would keep the `flock` after the holder has died.
    for file in list(_locked_files):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
