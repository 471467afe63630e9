"""Shared memory that has no name, so it cannot outlive the processes that hold it.

A buffer carries one pickled message at a time. Its arrays lie beside the pickle, not inside it, so
they are copied once on the way in and at most once on the way out.
"""

from __future__ import annotations

import mmap
import os
import struct
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from samerun._samples.batches import ALIGNMENT

# The sample being worked on, and the number of pieces. The pieces' sizes follow.
_HEADER = struct.Struct("<qq")
_FIRST_BYTES = 1 << 16  # Enough for an error. Pages that are never written take no memory.


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("samerun")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedBuffer:
    """One process's handle on a block of shared memory that grows to fit."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _anonymous_file() if fd is None else fd
        self._memory: mmap.mmap | None = None
        weakref.finalize(self, os.close, self.fd).atexit = False
        if fd is None:
            os.ftruncate(self.fd, _FIRST_BYTES)

    def map(self) -> None:
        """Map the memory early: mapping takes a file descriptor, and a task may leave none."""
        self._memory = mmap.mmap(self.fd, 0)

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        """Store a message: a pickle, and then its arrays as bytes."""
        sizes = [len(piece) for piece in pieces]
        starts, end = _offsets(sizes)
        if self._memory is None or len(self._memory) < end:
            if os.fstat(self.fd).st_size < end:
                os.ftruncate(self.fd, end + end // 4)
            self._memory = mmap.mmap(self.fd, 0)
        struct.pack_into(f"<qq{len(sizes)}q", self._memory, 0, -1, len(sizes), *sizes)
        for start, size, piece in zip(starts, sizes, pieces, strict=True):
            self._memory[start : start + size] = piece

    def read(self, *, private: bool = False) -> tuple[NDArray[np.uint8], list[memoryview]]:
        """Return the whole memory, which lives as long as any view of it, and each piece's view.

        With `private`, what this process writes to them stays hidden from the others.
        """
        if self._memory is None or len(self._memory) < os.fstat(self.fd).st_size:
            access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            self._memory = mmap.mmap(self.fd, 0, access=access)
        _, count = _HEADER.unpack_from(self._memory)
        sizes = struct.unpack_from(f"<{count}q", self._memory, _HEADER.size)
        memory = np.frombuffer(self._memory, np.uint8)
        view, (starts, _) = memory.data, _offsets(sizes)
        return memory, [view[at : at + size] for at, size in zip(starts, sizes, strict=True)]

    def note_sample(self, sample_id: int) -> None:
        """Record the sample being worked on, for the error message if this process dies."""
        os.pwrite(self.fd, struct.pack("<q", sample_id), 0)

    def noted_sample(self) -> int:
        """Return the sample that was last recorded since the last `write`, or -1."""
        return int.from_bytes(os.pread(self.fd, 8, 0), "little", signed=True)


def _offsets(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Return each piece's aligned start, and the end of the last."""
    starts, end = [], _HEADER.size + 8 * len(sizes)
    for size in sizes:
        starts.append(end + -end % ALIGNMENT)
        end = starts[-1] + size
    return starts, end


def copy_out(buffer: memoryview) -> NDArray[np.uint8]:
    """Copy a buffer into this process's own memory, aligned as it was in shared memory."""
    memory = np.empty(len(buffer) + ALIGNMENT, np.uint8)
    start = -memory.__array_interface__["data"][0] % ALIGNMENT
    copy = memory[start : start + len(buffer)]
    copy.data[:] = buffer
    return copy
