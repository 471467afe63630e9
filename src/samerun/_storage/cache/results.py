"""Cache entries that are written piece by piece, and continued after a kill.

A result is one file of *frames*, each with its size and checksum. It grows as `KEY.part`, whose
builder holds a claim; the next builder keeps the frames that are whole. The last frame describes
the others, and the file appears by a rename. Whoever reads it holds one descriptor, so the bytes
stay even if the name is cleared. Eviction respects a reader's shared lock on it, and since other
hosts may not see that, a *mark of use* which the reader touches now and then.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from samerun._storage.cache.store import Cache, seal
from samerun._storage.file import ReadError, byte_view, map_file
from samerun._storage.locks.flock import locked_part
from samerun._storage.locks.lease import Lease, leased
from samerun._storage.network_fs import host_id, revalidate
from samerun._storage.sizes import show_size

ALIGNMENT = 16
_HEADER = struct.Struct("<QQ")  # the size of what follows, and its checksum
_END = struct.Struct("<Q8s")  # the last frame's place, and a tag that only this file has
_BOOKED_AT_A_TIME = 1 << 20
_MARK_EVERY_S = 60.0


class ResultFile:
    """A finished result, mapped. A copy in another process of this host reads the same bytes."""

    def __init__(self, fd: int, path: str) -> None:
        """Take over the descriptor. Raise `ReadError` if the file is damaged."""
        self._fd, self._path, self._mark_at = fd, path, 0.0
        weakref.finalize(self, os.close, fd)
        self.data = map_file(f"/dev/fd/{fd}")
        self._sound = len(self.data), seal()
        if len(self.data) < _HEADER.size + _END.size:
            raise self._damaged()
        self._last, self.tag = _END.unpack(self.data[-_END.size :])
        self.check()

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_again, (self._path, f"/proc/{os.getpid()}/fd/{self._fd}", self.tag)

    def summary(self) -> memoryview:
        return self.data[self._last + _HEADER.size : -_END.size]

    def frames(self) -> list[memoryview]:
        return [frame for _, frame in _frames(self.data[: self._last])]

    def check(self) -> None:
        """Call before each use. It reads the file only after a change of it, or a reboot."""
        try:
            status = os.fstat(self._fd)
        except FileNotFoundError:  # Another host has cleared it, and FUSE still has the bytes.
            return
        except OSError as error:
            raise ReadError(
                f"The samples that cache() stored in {self._path} are gone ({error.strerror}): "
                "another host has cleared or replaced them. Restart the script, and give each "
                "host a SAMERUN_CACHE_DIR on a disk of its own."
            ) from None
        if time.monotonic() > self._mark_at:
            self._leave_mark()
        if (status.st_size, status.st_mtime_ns) == self._sound:
            return
        if status.st_size != len(self.data):
            raise self._damaged()
        ends = [(place, len(frame)) for place, frame in _frames(self.data[: -_END.size])][-1:]
        if ends != [(self._last + _HEADER.size, len(self.summary()))]:
            raise self._damaged()
        self._sound = status.st_size, status.st_mtime_ns

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with contextlib.suppress(OSError):
            os.utime(self._fd, ns=(time.time_ns(), seal()))
            self._sound = len(self.data), seal()

    def _leave_mark(self) -> None:
        self._mark_at = time.monotonic() + _MARK_EVERY_S
        with contextlib.suppress(OSError):
            host = host_id(os.path.dirname(self._path))
            mark = f"{self._path.removesuffix('.result')}.{host}.used"
            os.close(os.open(mark, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))

    def _damaged(self) -> ReadError:
        return ReadError(
            f"The samples that cache() stored in {self._path} have been damaged. Call cache() "
            "again, or restart the script, to compute them anew."
        )


def find(cache: Cache, key: str) -> ResultFile | None:
    """Return the finished result, unless there is none or it is damaged."""
    with _explained(cache):
        cache.check_private()
    path = os.path.join(cache.folder, key)
    try:
        return ResultFile(os.open(path, os.O_RDONLY), path)
    except (FileNotFoundError, ReadError):
        return None


def _find_again(path: str, owners: str, tag: bytes) -> ResultFile:
    for place in (path, owners):
        with contextlib.suppress(OSError):
            if (result := ResultFile(os.open(place, os.O_RDONLY | os.O_NONBLOCK), path)).tag == tag:
                return result
    raise ReadError(
        f"The samples that cache() stored in {path} are gone or damaged, or are on another host. "
        "Call cache() in this process to compute them anew."
    )


@contextlib.contextmanager
def writing(cache: Cache, key: str, what: str) -> Iterator[ResultWriter]:
    """Wait until no other process is building this result. Work that is left over is kept."""
    path = os.path.join(cache.folder, key)
    with contextlib.ExitStack() as stack:
        with _explained(cache):
            cache.check_private()
            claim = stack.enter_context(leased(f"{path.removesuffix('.result')}.claim", what))
            revalidate(path)
            revalidate(f"{path}.part")
            fd = stack.enter_context(locked_part(f"{path}.part", what))
        try:
            yield ResultWriter(cache, path, fd, claim)
        finally:
            with contextlib.suppress(OSError):
                if not os.fstat(fd).st_size and not claim.is_lost():
                    os.unlink(f"{path}.part")


class ResultWriter:
    def __init__(self, cache: Cache, path: str, fd: int, claim: Lease) -> None:
        self._cache, self._path, self._fd, self._claim = cache, path, fd, claim
        self._size = self._booked = 0
        self.has_grown = False

    def left_over(self) -> list[tuple[int, memoryview]]:
        """Return an earlier builder's whole frames, with their places. They last until `keep`."""
        return list(_frames(map_file(f"/dev/fd/{self._fd}")))

    def keep(self, size: int) -> None:
        """Go on after this many bytes, which must be where a frame ends. Call it before `add`."""
        self._require_claim()
        self._size = self._booked = size
        os.ftruncate(self._fd, size)
        os.lseek(self._fd, size, os.SEEK_SET)

    def add(self, pieces: Sequence[Any]) -> int:
        """Append a frame, and return the place of its first piece."""
        views, digest = [byte_view(piece) for piece in pieces], xxhash.xxh3_64()
        views.append(memoryview(bytes(-sum(map(len, views)) % ALIGNMENT)))
        for view in views:
            digest.update(view)
        place, self.has_grown = self._size + _HEADER.size, True
        self._write([memoryview(_HEADER.pack(sum(map(len, views)), digest.intdigest())), *views])
        return place

    def finish(self, summary: bytes, *, publish: bool) -> ResultFile:
        last = self.add([summary]) - _HEADER.size
        self._write([memoryview(_END.pack(last, os.urandom(8)))])
        # An earlier builder may have woken and written once more. With no seal, all is checked.
        if not self._claim.has_taken_over:
            os.utime(self._fd, ns=(time.time_ns(), seal()))
        result = ResultFile(os.open(f"/dev/fd/{self._fd}", os.O_RDONLY), self._path)
        # If the folder was removed meanwhile, this process still has its data.
        with contextlib.suppress(FileNotFoundError):
            if not os.path.samestat(os.fstat(self._fd), os.stat(part := f"{self._path}.part")):
                return result
            os.rename(part, self._path) if publish else os.unlink(part)
            self._cache.book(self._size - self._booked)
        return result

    def _require_claim(self) -> None:
        if self._claim.is_lost():
            raise ReadError(
                f"This process stood still for so long that another host took over {self._path} "
                "from it. Call cache() again, or give each host a SAMERUN_CACHE_DIR of its own."
            )

    def _write(self, views: list[memoryview]) -> None:
        self._require_claim()
        with _explained(self._cache):
            self._size += sum(map(len, views))
            if self._size > self._cache.limit:
                raise OSError(errno.EFBIG, f"its limit is {show_size(self._cache.limit)}")
            for view in views:
                self._cache.write_all(self._fd, view)
            if self._size - self._booked >= _BOOKED_AT_A_TIME:
                with contextlib.suppress(FileNotFoundError):
                    self._cache.book(self._size - self._booked)
                self._booked = self._size


def _frames(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    place = _HEADER.size
    while place <= len(data):
        size, checksum = _HEADER.unpack(data[place - _HEADER.size : place])
        frame = data[place : place + size]
        if len(frame) != size or xxhash.xxh3_64_intdigest(frame) != checksum:
            return
        yield place, frame
        place += size + _HEADER.size


@contextlib.contextmanager
def _explained(cache: Cache) -> Iterator[None]:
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


Result = ResultFile  # TRANSITION
Writer = ResultWriter  # TRANSITION
