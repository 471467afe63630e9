"""A lock that holds among hosts, even where each sees only its own `flock`.

A *claim* is a file that only one process can create. Its holder keeps it under `flock`, and a
thread counts *beats* in it. A claim whose `flock` is free and that was made on this host is dead.
One from another host is dead once its count has stood still for a time, so no clocks are compared.
A holder that was only frozen for that long has lost the claim, which `is_lost` tells it.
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

from samerun._storage.locks.flock import is_at, is_gone, pauses, try_lock
from samerun._storage.network_fs import host_id, revalidate

BEAT_S = 0.5
WORK_PATIENCE_S = 20.0
"""How long a process may seem dead before another takes over its work."""

_COUNT_BYTES, _NAME_BYTES, _FILE_BYTES = 16, 24, 512
_UNSIGNED_S = 2.0
_SETTLE_S = 1.5

_held: weakref.WeakSet[Lease] = weakref.WeakSet()


class LeaseHolder(NamedTuple):
    note: str
    is_live: bool
    """False while there has been no sign of life."""


class Lease:
    def __init__(self, path: str, patience_s: float, note: str = "") -> None:
        self._path, self._patience_s, self._note = path, patience_s, os.fsencode(note)
        self._seen: bytes | None = None
        self._seen_at, self._is_rival_live = 0.0, False
        self._name, self._count, self._beat_at, self._is_lost = b"", 0, 0.0, False
        self._file: io.FileIO | None = None
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self.has_taken_over = False
        """Whether it was taken from another host's process, which may yet wake up."""

    def take(self, *, by_force: bool = False) -> LeaseHolder | None:
        """Take the claim, or return who has it. Repeat the call to learn whether they live."""
        host = host_id(os.path.dirname(self._path)).encode()
        while not self._create(host):
            if rival := self._remove_if_dead(host, by_force):
                return rival
        # Hosts that found it dead at the same moment may each remove it. The last one wins.
        was_silent = time.monotonic() - self._seen_at > _UNSIGNED_S
        if self._seen is not None and (was_silent or not self._is_rival_live):
            self.has_taken_over = True
            time.sleep(_SETTLE_S)
            self._beat()
            if self._is_lost:
                self.release()
                return LeaseHolder("", is_live=False)
        return None

    def is_lost(self) -> bool:
        if self._file is not None and time.monotonic() - self._beat_at > 2 * BEAT_S:
            self._beat()
        return self._is_lost

    def release(self) -> None:
        if self._file is None or self._thread is None:
            return
        self._stop.set()
        if self._thread is not threading.current_thread():  # A finalizer can run on any thread.
            self._thread.join()
        self._beat()
        if not self._is_lost:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        self._close()

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None

    def _create(self, host: bytes) -> bool:
        try:
            file = io.FileIO(self._path, "x+")
        except FileExistsError:
            return False
        self._name, self._is_lost = host + os.urandom(8).hex().encode(), False
        try:
            if not _lock_if_possible(file.fileno()):  # Then a free lock says nothing of its life.
                self._name = os.urandom(12).hex().encode()
            # Of one size, since other hosts may remember a size.
            file.write((b"0" * _COUNT_BYTES + self._name + self._note).ljust(_FILE_BYTES))
            os.close(os.dup(file.fileno()))  # NFS sends what was written at each close.
        except BaseException:
            file.close()
            os.unlink(self._path)
            raise
        self._file, self._beat_at, self._stop = file, time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="samerun-claim", daemon=True)
        self._thread.start()
        _held.add(self)
        return True

    def _remove_if_dead(self, host: bytes, by_force: bool) -> LeaseHolder | None:
        revalidate(self._path)
        try:
            with io.FileIO(self._path, "r+") as file:
                is_locked, text = _is_locked(file.fileno()), file.read(_FILE_BYTES)
                rival = self._watch(text, is_locked)
                is_ours = text[_COUNT_BYTES:].startswith(host)
                # One without a name was left by a kill at its very start, or by an older release.
                patience_s = self._patience_s if text else _UNSIGNED_S
                is_silent = time.monotonic() - self._seen_at > patience_s
                if not by_force and (is_locked or not (is_ours or is_silent)):
                    return rival
                self._is_rival_live = is_ours or by_force
                if is_at(file.fileno(), self._path):
                    os.unlink(self._path)
        except OSError as error:
            if not is_gone(error):
                raise
        return None

    def _watch(self, text: bytes, is_locked: bool) -> LeaseHolder:
        if is_locked or text != self._seen:
            self._is_rival_live = is_locked or bool(self._seen and text)
            self._seen, self._seen_at = text, time.monotonic()
        note = text[_COUNT_BYTES + _NAME_BYTES :].decode(errors="replace").strip()
        return LeaseHolder(note, self._is_rival_live)

    def _keep(self) -> None:
        while not self._stop.wait(BEAT_S) and not self._is_lost:
            self._beat()

    def _beat(self) -> None:
        now = time.monotonic()
        try:
            with io.FileIO(self._path, "r+") as file:
                if os.pread(file.fileno(), _NAME_BYTES, _COUNT_BYTES) != self._name:
                    self._is_lost = True
                    return
                self._count += 1
                file.write(b"%0*x" % (_COUNT_BYTES, self._count))
        except OSError as error:
            # After a silence, another may have come and gone. Otherwise a user has deleted it.
            self._is_lost |= is_gone(error) and now - self._beat_at > self._patience_s
        self._beat_at = now


@contextlib.contextmanager
def leased(path: str, what: str) -> Iterator[Lease]:
    """Wait until no other process is at this work. `what` is for messages."""
    claim = Lease(path, WORK_PATIENCE_S)
    try:
        for _ in pauses(what):
            if claim.take() is None:
                break
        yield claim
    finally:
        claim.release()


def is_from(path: str, host: str) -> bool:
    """Say whether a claim was made by processes with this `host_id`."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()[_COUNT_BYTES:].startswith(host.encode())
    return False


def _lock_if_possible(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
    except OSError:
        return False
    return True


def _is_locked(fd: int) -> bool:
    try:
        return not try_lock(fd)
    except OSError:  # The file system has no locks.
        return False


def _let_go_in_child() -> None:
    for claim in list(_held):
        claim._close()


os.register_at_fork(after_in_child=_let_go_in_child)
