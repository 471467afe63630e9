"""A file as it was when it was listed. Reading one that has changed since is an error."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

BytesLike = bytes | bytearray | memoryview | NDArray[Any]
"""Contiguous memory. Arrow's buffers will do too."""

# File times are coarse. A file younger than this could change again and keep the same times.
_TICK_NS = 20_000_000


class ReadError(OSError):
    """A file could not be read. Its rows may be sound, so `on_error="skip"` never skips them."""


@dataclass(slots=True)
class File(ABC):
    location: str
    """The absolute path, or the URL without credentials. Messages show it."""
    size: int
    version: str
    """Changes whenever the file is written: its times, or its ETag."""
    name: str = ""
    """The path below the folder that the user named, with slashes."""

    is_local: ClassVar[bool]

    @property
    def key(self) -> str:
        """Identifies this version in cache keys. Users' `index=` folders depend on its format."""
        return f"{self.location}:{self.size}:{self.version}"

    @abstractmethod
    def read(self, start: int, stop: int) -> bytes:
        """Return all the bytes in a range within the file, or raise `ReadError`."""

    def changed_error(self) -> ReadError:
        return ReadError(
            f"{self.location} has changed since samerun.read listed it. Let it be written to its "
            "end, then call samerun.read again."
        )


@dataclass(slots=True)
class LocalFile(File):
    is_local: ClassVar[bool] = True

    @classmethod
    def at(cls, path: str, status: os.stat_result) -> LocalFile:
        age_ns = time.time_ns() - status.st_ctime_ns
        if 0 <= age_ns < _TICK_NS:
            time.sleep((_TICK_NS - age_ns) / 1e9)
        return cls(path, status.st_size, version_of(status))

    def read(self, start: int, stop: int) -> bytes:
        try:
            with open(self.location, "rb") as handle:
                handle.seek(start)
                data = handle.read(stop - start)
                status = os.fstat(handle.fileno())
        except OSError as error:
            raise self.read_error(error) from error
        self.check(status)
        return data

    def map(self) -> memoryview:
        """Map the whole file. Call `check` before each use: reading a truncated map is fatal."""
        try:
            view = map_file(self.location)
        except OSError as error:
            raise self.read_error(error) from error
        self.check()
        return view

    def check(self, status: os.stat_result | None = None) -> None:
        try:
            status = status or os.stat(self.location)
        except OSError as error:
            raise self.read_error(error) from error
        if status.st_size != self.size or version_of(status) != self.version:
            raise self.changed_error()

    def read_error(self, error: OSError) -> ReadError:
        return ReadError(f"Cannot read {self.location}: {error.strerror or error}.")


class Stamp(NamedTuple):
    """The parts of a local file's version."""

    inode: str
    mtime_ns: str
    ctime_ns: str

    @classmethod
    def of(cls, version: str) -> Stamp:
        inode, _, times = version.partition("-")
        mtime_ns, _, ctime_ns = times.rpartition("-")
        return cls(inode, mtime_ns, ctime_ns)


def version_of(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def map_file(path: str) -> memoryview:
    """Map a file read-only. Unlike Python's own maps, Arrow's keep no descriptor open."""
    with pa.memory_map(os.fsencode(path)) as file:
        return byte_view(file.read_buffer())


def byte_view(buffer: Any) -> memoryview:
    view = memoryview(buffer)
    return view.cast("B") if view.nbytes else memoryview(b"")
