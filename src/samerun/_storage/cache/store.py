"""A folder of immutable, memory-mapped entries that all of a user's processes share.

An entry is a pure function of its key, so losing one costs only time. The process that builds it
locks `NAME.part` while others wait. A host that cannot see that lock builds the entry too, so each
host writes its own draft, and the first draft to be finished becomes the entry.

Nothing is synced to disk. Instead an entry ends with a checksum, and its mtime is set to a value
that is particular to this boot of this host. After a crash or an edit the mtime differs, and the
checksum is verified. A file named `ledger` counts the bytes, so that the folder is rarely listed.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import shutil
import struct
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash

from samerun._storage.cache.eviction import Usage, evict, list_usage
from samerun._storage.file import BytesLike, ReadError, byte_view, map_file
from samerun._storage.locks.flock import locked, release
from samerun._storage.network_fs import boot_id, host_id, is_gone, revalidate
from samerun._storage.paths import local_path
from samerun._storage.sizes import left_by_eviction, parse_size, show_size

Write = Callable[[BytesLike], None]
Build = Callable[[Write], None]
Check = Callable[[memoryview], bool]

MOST_IN_MEMORY = 1 << 30

FORMAT = 2
"""Raise this when stored bytes change their meaning, as when a class that entries pickle moves."""
_CHECKSUM_BYTES = 8
# The bytes in use; then the `host_id` of the last eviction, above a 32-bit count of evictions.
_LEDGER = struct.Struct("<QQ")
_RECORD_EVERY_BYTES = 1 << 20
_LEAST_WRITE_BYTES = 1 << 16
_RECOUNTS = 16
_PROTECTED_NS = 600 * 10**9
_MOST_BUILDS = 4
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CacheEntry(NamedTuple):
    data: memoryview
    path: str | None
    """None if the cache could not take the entry, which is then in this process's memory."""
    is_new: bool


_kept_in_memory: dict[str, CacheEntry] = {}


def own_folder() -> str:
    return f"v1-user{os.getuid()}"


def key_of(kind: str, *parts: object) -> str:
    """Return the key of an "index", "block" or "result". Users' `index=` folders hold such keys."""
    return f"{hashlib.blake2b(ascii(parts).encode(), digest_size=20).hexdigest()}.{kind}"


@dataclass(frozen=True)
class Cache:
    folder: str
    limit: int

    @classmethod
    def from_environment(cls) -> Cache:
        if given := os.environ.get("SAMERUN_CACHE_DIR"):
            base = local_path(given, "SAMERUN_CACHE_DIR")
        else:
            home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            base = local_path(home, "XDG_CACHE_HOME") / "samerun"
        # A folder of its own, so that users can share the base, and clearing touches nothing else.
        folder = Path(os.path.abspath(os.path.expanduser(base)), own_folder())
        if size := os.environ.get("SAMERUN_CACHE_SIZE"):
            return cls(str(folder), parse_size("SAMERUN_CACHE_SIZE", size))
        existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
        room = shutil.disk_usage(existing).free + _read_ledger(folder)[0]
        return cls(str(folder), max(room // 2, MOST_IN_MEMORY))

    def path_of(self, key: str) -> str:
        """Return where an entry is stored. One of another format has another name, and ages out."""
        return f"{self.folder}/{key_of(key.rpartition('.')[2], FORMAT, key)}"

    def get(self, key: str, build: Build, what: str, is_valid: Check | None = None) -> CacheEntry:
        """Return an entry, built if it is absent or `is_valid` rejects it. Messages name `what`."""
        try:
            return self.add(key, build, what, is_valid)
        except ReadError:
            raise
        except OSError as error:
            problem = error.strerror or str(error)
        return self._build_in_memory(build, what, problem)

    def add(self, key: str, build: Build, what: str, is_valid: Check | None = None) -> CacheEntry:
        """Like `get`, but raise OSError if the cache cannot take the entry."""
        path, builds = self.path_of(key), 0
        while True:
            try:
                self.check_private()
                return _open(path, is_valid) or self._add(path, build, what, is_valid)
            except OSError as error:
                builds += 1  # Another host may evict what this one is writing.
                if isinstance(error, ReadError) or not is_gone(error) or builds == _MOST_BUILDS:
                    raise

    def find(self, key: str) -> CacheEntry | None:
        """Return an entry, or None if it is absent or damaged or the cache cannot be used."""
        with contextlib.suppress(OSError):
            self.check_private()
            return _open(self.path_of(key), None)
        return None

    def get_often(self, key: str, build: Build, what: str) -> CacheEntry:
        """Like `get`, but an entry that the cache cannot take is kept for the next call."""
        if (kept := _kept_in_memory.get(key)) is not None:
            return kept._replace(is_new=False)
        entry = self.get(key, build, what)
        if entry.path is None:
            _kept_in_memory[key], size = entry, 0
            for kept_key, kept in reversed(_kept_in_memory.copy().items()):  # newest first
                size += len(kept.data)
                if size > MOST_IN_MEMORY:
                    _kept_in_memory.pop(kept_key, None)
        return entry

    @contextlib.contextmanager
    def turn(self, name: object, what: str) -> Iterator[None]:
        """Admit this host's threads one at a time for each name, if the cache can be used."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                # Named as a draft is, so that eviction removes it after a kill.
                path = self.path_of(key_of("block", "turn", host_id(self.folder), name))
                stack.enter_context(locked(f"{path}.part", what, remove_after=True))
            yield

    def usage(self) -> list[Usage]:
        return list_usage(self.folder)

    def clear(self) -> None:
        """Remove every entry. Running jobs keep what they have mapped, and rebuild the rest."""
        if os.path.isdir(self.folder):
            self.update_ledger(0, keep=0)

    def evictions(self) -> int:
        """Return a number that changes whenever any process evicts."""
        return _read_ledger(self.folder)[1]

    def has_another_host_evicted(self) -> bool:
        with contextlib.suppress(OSError):
            return self.evictions() >> 32 not in (-1, 0, int(host_id(self.folder), 16))
        return False

    def check_private(self) -> None:
        """Create the folder if need be, and make sure that no other user can write to it."""
        try:
            status = os.lstat(self.folder)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)
            status = os.lstat(self.folder)
        if status.st_uid != os.getuid():
            raise ReadError(
                f"The cache folder {self.folder} belongs to another user, who could change what "
                "you read. Set SAMERUN_CACHE_DIR to a folder of your own."
            )
        if status.st_mode & 0o077:
            os.chmod(self.folder, 0o700)

    def update_ledger(self, added: int, keep: int | None = None) -> None:
        """Count bytes just written. Evict if they pass the limit, or down to `keep` if given."""
        fd = os.open(os.path.join(self.folder, "ledger"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            ledger = os.pread(fd, _LEDGER.size, 0)
            before, evictions = _LEDGER.unpack(ledger.ljust(_LEDGER.size, b"\0"))
            used = before + added
            # Hosts that do not see each other's locks can overwrite each other's counts.
            recount_every = max(self.limit // _RECOUNTS, _RECOUNTS * _RECORD_EVERY_BYTES)
            if used // recount_every != before // recount_every:
                used = max(used, sum(entry.size for entry in self.usage()))
            if keep is not None or used > self.limit or len(ledger) < _LEDGER.size:
                used = evict(self.folder, left_by_eviction(self.limit) if keep is None else keep)
                evictions = int(host_id(self.folder), 16) << 32 | (evictions + 1) % 2**32
            os.pwrite(fd, _LEDGER.pack(used, evictions), 0)
        finally:
            release(fd)

    def _add(self, path: str, build: Build, what: str, is_valid: Check | None) -> CacheEntry:
        stem, kind = os.path.splitext(path)
        draft = f"{stem}.{host_id(self.folder)}{kind}.part"
        with locked(f"{path}.part", what, remove_after=True):
            revalidate(path)
            if found := _open(path, is_valid):
                return found
            with locked(draft, what, remove_after=True) as fd:
                file, checksum, waiting = Appender(self, fd), xxhash.xxh3_64(), bytearray()
                file.truncate(0)

                def write(data: BytesLike) -> None:
                    view = byte_view(data)
                    checksum.update(view)
                    if len(waiting) + len(view) < _LEAST_WRITE_BYTES:
                        waiting.extend(view)
                    else:
                        file.append(memoryview(bytes(waiting)), view)
                        waiting.clear()

                build(write)
                file.append(memoryview(waiting + checksum.digest()))
                file.record()
                os.utime(fd, ns=(time.time_ns(), trusted_mtime()))
                # Another host may have just written and mapped this entry. Over NFS, replacing the
                # file by a rename would break that host's map, so a link is tried first.
                try:
                    os.link(draft, path)
                    data = map_file(path)
                except OSError:
                    if found := _open(path, is_valid):
                        return found
                    data = map_file(draft)
                    os.rename(draft, path)
                return CacheEntry(data[:-_CHECKSUM_BYTES], path, is_new=True)

    def _build_in_memory(self, build: Build, what: str, problem: str) -> CacheEntry:
        way_out = "Point SAMERUN_CACHE_DIR at a disk with room, or raise SAMERUN_CACHE_SIZE."
        sink = pa.BufferOutputStream()

        def write(data: BytesLike) -> None:
            sink.write(data)
            if sink.tell() > MOST_IN_MEMORY:
                raise ReadError(
                    f"The cache in {self.folder} cannot take {what} ({problem}), which is too "
                    f"large to keep in memory. {way_out} Or split the file into smaller ones."
                )

        build(write)
        warnings.warn(
            f"The cache in {self.folder} cannot be used ({problem}), so each process keeps what "
            f"it decodes in its own memory, up to {show_size(MOST_IN_MEMORY)}. {way_out}",
            stacklevel=1,
        )
        return CacheEntry(byte_view(sink.getvalue()), None, is_new=True)


class Appender:
    """Writes a file of the cache, within the cache's limit."""

    def __init__(self, cache: Cache, fd: int) -> None:
        self._cache, self._fd = cache, fd
        self.size = self._recorded = 0

    def truncate(self, size: int) -> None:
        self.size = self._recorded = size
        if os.fstat(self._fd).st_size != size:  # ext4 flushes a truncated file when it is closed.
            os.ftruncate(self._fd, size)
        os.lseek(self._fd, size, os.SEEK_SET)

    def append(self, *views: memoryview) -> None:
        """Write all the bytes. If the disk is full, evict half the cache and try once more."""
        self.size += sum(map(len, views))
        if self.size > self._cache.limit:
            raise OSError(errno.EFBIG, f"its limit is {show_size(self._cache.limit)}")
        for view in views:
            has_made_room = False
            while view:
                try:
                    view = view[os.write(self._fd, view) :]
                except OSError as error:
                    if error.errno not in _NO_ROOM or has_made_room:
                        raise
                    has_made_room = True
                    used = sum(entry.size for entry in self._cache.usage())
                    self._cache.update_ledger(0, keep=used // 2)
        if self.size - self._recorded >= _RECORD_EVERY_BYTES:
            with contextlib.suppress(FileNotFoundError):  # The folder was removed.
                self.record()

    def record(self) -> None:
        """Add the file's growth to the ledger. Call it when the file is finished."""
        added, self._recorded = self.size - self._recorded, self.size
        self._cache.update_ledger(added)


def _read_ledger(folder: str | Path) -> tuple[int, int]:
    try:
        return _LEDGER.unpack_from(Path(folder, "ledger").read_bytes().ljust(_LEDGER.size, b"\0"))
    except OSError:
        return 0, -1


def note_use(path: str, when_ns: int) -> None:
    """Record when an entry was last used. An entry with a future time is evicted last."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(when_ns, os.stat(path).st_mtime_ns))


def protect_prefetched(entry: CacheEntry) -> int:
    """Spare an entry from eviction until it is used, and return the bytes that it takes on disk."""
    if not entry.path:
        return 0
    note_use(entry.path, time.time_ns() + _PROTECTED_NS)
    return len(entry.data)


def _open(path: str, is_valid: Check | None) -> CacheEntry | None:
    """Map an entry and note its use. Return None if it is absent, damaged or not valid."""
    try:
        with open(path, "rb", buffering=0) as file:
            status, view = os.fstat(file.fileno()), map_file(path)
            data, checksum = view[:-_CHECKSUM_BYTES], view[-_CHECKSUM_BYTES:]
            is_marked = status.st_mtime_ns == trusted_mtime()
            is_trusted = is_marked and os.path.samestat(status, os.stat(path))
            if not is_trusted and xxhash.xxh3_64_digest(data) != checksum:
                return None
            if is_valid is not None and not is_valid(data):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno(), ns=(time.time_ns(), trusted_mtime()))
    except OSError as error:
        if not is_gone(error):
            raise
        return None
    return CacheEntry(data, path, is_new=False)


@functools.cache
def trusted_mtime() -> int:
    """Return the mtime that marks a file as verified since this host's boot."""
    boot = boot_id() or os.urandom(16)  # Without one, each process verifies each entry once.
    # A time in the past, and an even number of seconds, which any file system can store.
    return (10**9 + 2 * (xxhash.xxh32_intdigest(boot) % 2**28)) * 10**9
