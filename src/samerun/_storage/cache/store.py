"""A folder of immutable, memory-mapped entries that all of a user's processes share.

An entry is a pure function of its key, so losing one costs time and nothing else. Its builder holds
`KEY.part` locked while others wait. A host that does not see that lock builds the entry too, so
each host writes a file of its own, and the first to finish gives it the entry's name. Nothing is
synced to disk. Instead an entry ends with a checksum, and its modification time is a *seal* that
only this boot of this host would set: after a crash or an edit the seal is off, and the checksum
decides. Its access time is when it was last used, and the oldest entries are evicted first.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import xxhash

from samerun._storage.file import ReadError, byte_view, map_file
from samerun._storage.locks import lease
from samerun._storage.locks.flock import is_gone, locked_part, release, remove_if_abandoned
from samerun._storage.network_fs import boot_id, host_id, revalidate
from samerun._storage.paths import local_path
from samerun._storage.sizes import left_by_eviction, parse_size, show_size

Kind = Literal["index", "block", "result"]
Write = Callable[[Any], None]
Build = Callable[[Write], None]
Check = Callable[[memoryview], bool]

MOST_IN_MEMORY = 1 << 30

_CHECKSUM_BYTES = 8
_BOOKED_AT_A_TIME = 1 << 20
_KEPT_AHEAD_NS = 600 * 10**9
_RECOUNTS = 16
_MOST_BUILDS = 4
_ENTRY = re.compile(r"[0-9a-f]{40}\.([0-9a-f]{8}\.)?(index|block|result)(\.part)?")
# Files that say who is at an entry: a host's part or mark of use, or a claim on a result.
_SIGN = re.compile(r"([0-9a-f]{40})\.(?:claim|([0-9a-f]{8})\.(?:used|\w+\.part))")
_SIGN_LASTS_S = 3600.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CacheEntry(NamedTuple):
    data: memoryview
    path: str | None
    """None if the cache could not take it, so that it is in this process's memory."""
    is_new: bool


class Usage(NamedTuple):
    """One file in the cache. The fields are in the order of eviction."""

    is_index: bool
    used_ns: int
    size: int
    path: str

    @property
    def kind(self) -> str:
        return self.path.removesuffix(".part").rpartition(".")[2]


_not_stored: dict[str, CacheEntry] = {}


def own_folder() -> str:
    return f"v1-user{os.getuid()}"


def key_of(kind: Kind, *parts: object) -> str:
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
        folder = os.path.join(os.path.abspath(os.path.expanduser(base)), own_folder())
        if size := os.environ.get("SAMERUN_CACHE_SIZE"):
            return cls(folder, parse_size("SAMERUN_CACHE_SIZE", size))
        existing = next(
            path for path in (Path(folder), *Path(folder).parents) if os.access(path, 0)
        )
        used = 0
        with contextlib.suppress(OSError):
            used = int.from_bytes(Path(folder, "ledger").read_bytes()[:8], "little")
        return cls(folder, max((shutil.disk_usage(existing).free + used) // 2, MOST_IN_MEMORY))

    def get(self, key: str, build: Build, what: str, is_valid: Check | None = None) -> CacheEntry:
        """Return an entry, which `build` writes unless some process has. `what` is for messages.

        One that `is_valid` rejects is built again.
        """
        path = os.path.join(self.folder, key)
        for _ in range(_MOST_BUILDS):  # Another host may evict what this one is writing.
            try:
                self.check_private()
                return _open(path, is_valid) or self._add(path, build, what, is_valid)
            except ReadError:
                raise
            except OSError as error:
                problem = error.strerror or str(error)
                if not is_gone(error):
                    break
        return self._in_memory(build, what, problem)

    def get_often(self, key: str, build: Build, what: str) -> CacheEntry:
        """`get` an entry that each of a file's blocks asks for. One in memory is kept for them."""
        if (kept := _not_stored.get(key)) is not None:
            return kept._replace(is_new=False)
        if (entry := self.get(key, build, what)).path is None:
            sizes = {older: len(each.data) for older, each in _not_stored.copy().items()}
            while sizes and sum(sizes.values()) + len(entry.data) > MOST_IN_MEMORY:
                del sizes[oldest := next(iter(sizes))]
                _not_stored.pop(oldest, None)
            _not_stored[key] = entry
        return entry

    def usage(self) -> list[Usage]:
        found = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for name in filter(_ENTRY.fullmatch, os.listdir(self.folder)):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path := os.path.join(self.folder, name))
                    is_index = name.endswith(".index")
                    found.append(Usage(is_index, status.st_atime_ns, status.st_size, path))
        return found

    def clear(self) -> None:
        """Remove every entry. Running jobs keep what they have mapped, and rebuild the rest."""
        if os.path.isdir(self.folder):
            self.book(0, keep=0)

    def evictions(self) -> int:
        """Return a number that changes whenever any process evicts."""
        try:
            return int.from_bytes(Path(self.folder, "ledger").read_bytes()[8:], "little")
        except OSError:
            return -1

    def has_another_host_evicted(self) -> bool:
        """Say whether the last eviction was another host's."""
        with contextlib.suppress(OSError):
            return self.evictions() >> 32 not in (-1, 0, int(host_id(self.folder), 16))
        return False

    def check_private(self) -> None:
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

    def _add(self, path: str, build: Build, what: str, is_valid: Check | None) -> CacheEntry:
        stem, kind = os.path.splitext(path)
        part = f"{stem}.{host_id(self.folder)}{kind}.part"
        with locked_part(f"{path}.part", what), _removed_after(f"{path}.part"):
            revalidate(path)
            if found := _open(path, is_valid):
                return found
            with locked_part(part, what) as fd, _removed_after(part):
                os.ftruncate(fd, 0)
                self._fill(fd, build)
                os.utime(fd, ns=(time.time_ns(), seal()))
                return _publish(part, path, is_valid)

    def _fill(self, fd: int, build: Build) -> None:
        digest, size, booked = xxhash.xxh3_64(), 0, 0

        def write(data: Any) -> None:
            nonlocal size, booked
            view = byte_view(data)
            digest.update(view)
            size += len(view)
            if size > self.limit:
                raise OSError(errno.EFBIG, f"its limit is {show_size(self.limit)}")
            self.write_all(fd, view)
            if size - booked >= _BOOKED_AT_A_TIME:
                self.book(size - booked)
                booked = size

        build(write)
        write(digest.digest())
        self.book(size - booked)

    def write_all(self, fd: int, view: memoryview) -> None:
        has_made_room = False
        while view:
            try:
                view = view[os.write(fd, view) :]
            except OSError as error:
                if error.errno not in _NO_ROOM or has_made_room:
                    raise
                has_made_room = True
                self.book(0, keep=sum(entry.size for entry in self.usage()) // 2)

    def book(self, added: int, keep: int | None = None) -> None:
        """Count bytes just written, and evict past the limit. The folder is rarely listed."""
        fd = os.open(os.path.join(self.folder, "ledger"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            ledger = os.pread(fd, 16, 0)
            used, evictions = (int.from_bytes(ledger[at : at + 8], "little") for at in (0, 8))
            used += added
            # Hosts that do not see each other's locks can overwrite each other's counts.
            stretch = max(self.limit // _RECOUNTS, _RECOUNTS * _BOOKED_AT_A_TIME)
            if used // stretch != (used - added) // stretch:
                used = max(used, sum(entry.size for entry in self.usage()))
            if keep is not None or used > self.limit or len(ledger) < 16:
                used = self._evict(left_by_eviction(self.limit) if keep is None else keep)
                evictions = int(host_id(self.folder), 16) << 32 | (evictions + 1) % 2**32
            os.pwrite(fd, used.to_bytes(8, "little") + evictions.to_bytes(8, "little"), 0)
        finally:
            release(fd)

    def _evict(self, keep: int) -> int:
        # Listed first, or a part that another host begins in between would seem abandoned.
        listed = sorted(self.usage())
        entries, used, elsewhere = [], 0, self._in_use_elsewhere(is_clearing=not keep)
        for entry in listed:
            if os.path.basename(entry.path) in elsewhere:
                pass
            elif not entry.path.endswith(".part") or entry.kind == "result":
                entries.append(entry)
            elif remove_if_abandoned(entry.path):
                continue
            used += entry.size
        for entry in entries:
            if keep and used <= keep:
                break
            # Removing a result that is in use would free nothing, so only clearing does.
            if entry.kind == "result" and (keep or entry.path.endswith(".part")):
                used -= entry.size * remove_if_abandoned(entry.path)
                continue
            with contextlib.suppress(FileNotFoundError):
                os.unlink(entry.path)
            used -= entry.size
        return used

    def _in_use_elsewhere(self, *, is_clearing: bool) -> set[str]:
        """Return the names that other hosts have lately been at, and remove outdated signs."""
        names, here = set(), host_id(self.folder)
        for sign in filter(None, map(_SIGN.fullmatch, os.listdir(self.folder))):
            name, digest, host = sign[0], sign[1], sign[2]
            path, is_mark = os.path.join(self.folder, name), name.endswith(".used")
            with contextlib.suppress(FileNotFoundError):
                is_old = time.time() - os.stat(path).st_mtime > _SIGN_LASTS_S
                is_ours = host == here if host else lease.is_from(path, here)
                if is_mark and (is_old or is_clearing):
                    os.unlink(path)
                elif not (is_old or is_ours):
                    names.add(f"{digest}.result" if is_mark else name)
                    names.update(() if host else [f"{digest}.result.part"])
                elif not host:
                    remove_if_abandoned(path)
        return names

    def _in_memory(self, build: Build, what: str, problem: str) -> CacheEntry:
        way_out = "Point SAMERUN_CACHE_DIR at a disk with room, or raise SAMERUN_CACHE_SIZE."
        sink = pa.BufferOutputStream()

        def write(data: Any) -> None:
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
        return CacheEntry(byte_view(sink.getvalue()), None, True)


@contextlib.contextmanager
def _removed_after(path: str) -> Iterator[None]:
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _publish(part: str, path: str, is_valid: Check | None) -> CacheEntry:
    """Give a finished file the entry's name, unless another host has just put a sound one there.

    That host has its file mapped, and over NFS a rename would take the bytes from under it.
    """
    try:
        os.link(part, path)
        return CacheEntry(map_file(path)[:-_CHECKSUM_BYTES], path, True)
    except OSError:
        if found := _open(path, is_valid):
            return found
    data = map_file(part)[:-_CHECKSUM_BYTES]
    os.rename(part, path)
    return CacheEntry(data, path, True)


def note_use(path: str, when_ns: int) -> None:
    """Record when an entry was last used, or a later time to keep it until then."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(when_ns, os.stat(path).st_mtime_ns))


def protect_prefetched(entry: CacheEntry) -> int:
    """Spare an entry that was fetched ahead until it has been used. Return its size there."""
    if not entry.path:
        return 0
    note_use(entry.path, time.time_ns() + _KEPT_AHEAD_NS)
    return len(entry.data)


def _open(path: str, is_valid: Check | None = None) -> CacheEntry | None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        status, view = os.fstat(fd), map_file(path)
        data = view[:-_CHECKSUM_BYTES]
        is_sealed = status.st_mtime_ns == seal() and os.path.samestat(status, os.stat(path))
        if not is_sealed and xxhash.xxh3_64_digest(data) != view[-_CHECKSUM_BYTES:]:
            return None
        if is_valid is not None and not is_valid(data):
            return None
        with contextlib.suppress(OSError):
            os.utime(fd, ns=(time.time_ns(), seal()))
        return CacheEntry(data, path, False)
    except OSError as error:
        if not is_gone(error):
            raise
        return None
    finally:
        os.close(fd)


@functools.cache
def seal() -> int:
    """Return a time in the past that is particular to this boot, and that any file system keeps."""
    boot = boot_id() or os.urandom(16)  # Without one, each process checks each entry once.
    return (10**9 + 2 * (xxhash.xxh32_intdigest(boot) % 2**28)) * 10**9


Entry = CacheEntry  # TRANSITION
keep_for_now = protect_prefetched  # TRANSITION
