"""The stored output of `Dataset.cache()`, which is written in pieces and continued after a kill.

A result is one file of *frames*, each with its size and checksum. It grows as `NAME.part` under a
lease, and the next writer keeps the complete frames. The last frame summarises the others, and then
the file is renamed. A reader holds a descriptor, so the bytes stay even if the cache is cleared.
The reader's shared `flock` prevents eviction. Other hosts may not see that lock, so the reader also
touches a `.used` file every minute.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
import weakref
from collections.abc import Iterator, Sequence

import xxhash

from samerun._storage.cache.store import Appender, Cache, trusted_mtime
from samerun._storage.file import BytesLike, ReadError, byte_view, map_file
from samerun._storage.locks.flock import locked
from samerun._storage.locks.lease import Lease, leased
from samerun._storage.network_fs import host_id, revalidate

ALIGNMENT = 16
_HEADER = struct.Struct("<QQ")  # a frame's size and checksum
_END = struct.Struct("<Q8s")  # the summary's offset, and a random tag that identifies the file
_TOUCH_EVERY_S = 60.0


class ResultFile:
    """A finished result, mapped. A copy in another process of this host reads the same bytes."""

    def __init__(self, fd: int, path: str) -> None:
        """Take ownership of `fd`. Raise `ReadError` if the file is damaged."""
        self._fd, self._path, self._touch_at = fd, path, 0.0
        weakref.finalize(self, os.close, fd)
        self.data = map_file(f"/dev/fd/{fd}")
        self._verified = len(self.data), trusted_mtime()
        if len(self.data) < _HEADER.size + _END.size:
            raise self._damaged()
        self._summary_offset, self.tag = _END.unpack(self.data[-_END.size :])
        self.check()

    def __reduce__(self) -> tuple[object, ...]:
        return _reopen, (self._path, f"/proc/{os.getpid()}/fd/{self._fd}", self.tag)

    def summary(self) -> memoryview:
        return self.data[self._summary_offset + _HEADER.size : -_END.size]

    def frames(self) -> list[memoryview]:
        return [frame for _, frame in _whole_frames(self.data[: self._summary_offset])]

    def check(self) -> None:
        """Call before each use. It verifies the checksums only after a change or a reboot."""
        try:
            status = os.fstat(self._fd)
        except FileNotFoundError:  # Another host has cleared the file, but FUSE keeps the bytes.
            return
        except OSError as error:
            raise ReadError(
                f"The samples that cache() stored in {self._path} are gone ({error.strerror}): "
                "another host has cleared or replaced them. Restart the script, and give each "
                "host a SAMERUN_CACHE_DIR on a disk of its own."
            ) from None
        if time.monotonic() > self._touch_at:
            self._touch_at = time.monotonic() + _TOUCH_EVERY_S
            with contextlib.suppress(OSError):
                host = host_id(os.path.dirname(self._path))
                marker = f"{self._path.removesuffix('.result')}.{host}.used"
                os.close(os.open(marker, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        if (status.st_size, status.st_mtime_ns) == self._verified:
            return
        if status.st_size != len(self.data):
            raise self._damaged()
        spans = [(offset, len(frame)) for offset, frame in _whole_frames(self.data[: -_END.size])]
        if not spans or spans[-1] != (self._summary_offset + _HEADER.size, len(self.summary())):
            raise self._damaged()
        self._verified = status.st_size, status.st_mtime_ns

    def mark_used(self) -> None:
        """Keep the file from eviction for as long as this object lives."""
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with contextlib.suppress(OSError):
            os.utime(self._fd, ns=(time.time_ns(), trusted_mtime()))
            self._verified = len(self.data), trusted_mtime()

    def _damaged(self) -> ReadError:
        return ReadError(
            f"The samples that cache() stored in {self._path} have been damaged. Call cache() "
            "again, or restart the script, to compute them anew."
        )


def find(cache: Cache, key: str) -> ResultFile | None:
    """Return the finished result, unless there is none or it is damaged."""
    with _as_read_error(cache):
        cache.check_private()
    path = cache.path_of(key)
    try:
        return ResultFile(os.open(path, os.O_RDONLY), path)
    except (FileNotFoundError, ReadError):
        return None


def _reopen(path: str, descriptor_link: str, tag: bytes) -> ResultFile:
    """Open a result by its name, or else through the descriptor of the process that pickled it."""
    for candidate in (path, descriptor_link):
        with contextlib.suppress(OSError):
            result = ResultFile(os.open(candidate, os.O_RDONLY | os.O_NONBLOCK), path)
            if result.tag == tag:
                return result
    raise ReadError(
        f"The samples that cache() stored in {path} are gone or damaged, or are on another host. "
        "Call cache() in this process to compute them anew."
    )


@contextlib.contextmanager
def writing(cache: Cache, key: str, what: str) -> Iterator[ResultWriter]:
    """Wait until no other process is writing this result. The next writer resumes a draft."""
    path = cache.path_of(key)
    draft = f"{path}.part"
    with contextlib.ExitStack() as stack:
        with _as_read_error(cache):
            cache.check_private()
            lease = stack.enter_context(leased(f"{path.removesuffix('.result')}.claim", what))
            revalidate(path)
            revalidate(draft)
            fd = stack.enter_context(locked(draft, what))
        try:
            yield ResultWriter(cache, path, fd, lease)
        finally:
            with contextlib.suppress(OSError):
                if not os.fstat(fd).st_size and not lease.is_lost():
                    os.unlink(draft)


class ResultWriter:
    def __init__(self, cache: Cache, path: str, fd: int, lease: Lease) -> None:
        self._cache, self._path, self._fd, self._lease = cache, path, fd, lease
        self._file = Appender(cache, fd)
        self.has_grown = False

    def left_over(self) -> list[tuple[int, memoryview]]:
        """Return an earlier writer's whole frames, with their offsets. `keep` invalidates them."""
        return list(_whole_frames(map_file(f"/dev/fd/{self._fd}")))

    def keep(self, size: int) -> None:
        """Truncate the file to `size`, where a frame must end. Call it before the first `add`."""
        self._require_lease()
        self._file.truncate(size)

    def add(self, pieces: Sequence[BytesLike]) -> int:
        """Append the pieces as one frame, and return the offset of the first."""
        views, checksum = [byte_view(piece) for piece in pieces], xxhash.xxh3_64()
        padding = -sum(map(len, views)) % ALIGNMENT
        views.append(memoryview(bytes(padding)))
        for view in views:
            checksum.update(view)
        offset, self.has_grown = self._file.size + _HEADER.size, True
        self._write(memoryview(_HEADER.pack(sum(map(len, views)), checksum.intdigest())), *views)
        return offset

    def finish(self, summary: bytes, *, publish: bool) -> ResultFile:
        """End the file and open it for reading. Later processes find it only with `publish`."""
        summary_offset = self.add([summary]) - _HEADER.size
        self._write(memoryview(_END.pack(summary_offset, os.urandom(8))))
        # After a takeover the frozen writer may have resumed and written, so readers must verify.
        if not self._lease.has_taken_over:
            os.utime(self._fd, ns=(time.time_ns(), trusted_mtime()))
        result = ResultFile(os.open(f"/dev/fd/{self._fd}", os.O_RDONLY), self._path)
        draft = f"{self._path}.part"
        # If the folder was removed meanwhile, this process still has its data.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._fd), os.stat(draft)):
                if publish:
                    os.rename(draft, self._path)
                else:
                    os.unlink(draft)
                self._file.record()
        return result

    def _require_lease(self) -> None:
        if self._lease.is_lost():
            raise ReadError(
                f"This process stood still for so long that another host took over {self._path} "
                "from it. Call cache() again, or give each host a SAMERUN_CACHE_DIR of its own."
            )

    def _write(self, *views: memoryview) -> None:
        self._require_lease()
        with _as_read_error(self._cache):
            self._file.append(*views)


def _whole_frames(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield each frame with its offset, up to the first that is cut off or damaged."""
    offset = _HEADER.size
    while offset <= len(data):
        size, checksum = _HEADER.unpack_from(data, offset - _HEADER.size)
        frame = data[offset : offset + size]
        if len(frame) != size or xxhash.xxh3_64_intdigest(frame) != checksum:
            return
        yield offset, frame
        offset += size + _HEADER.size


@contextlib.contextmanager
def _as_read_error(cache: Cache) -> Iterator[None]:
    try:
        yield
    except ReadError:
        raise
    except OSError as error:
        raise ReadError(
            f"The cache in {cache.folder} cannot take the samples of cache() "
            f"({error.strerror or error}). Point SAMERUN_CACHE_DIR at a disk with room, or make "
            "room and raise SAMERUN_CACHE_SIZE: the next call continues where this one stopped."
        ) from error
