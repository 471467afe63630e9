"""Pickling a `numpy.memmap`, or a view of one, as its file's name and not its bytes.

The name must still lead to the file that was mapped, so both processes check the inode.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ReplacedFileError(ValueError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]} was replaced after it was memory-mapped, so worker processes would "
            "read other data than this one. Map the file again, or pass workers=0."
        )


class FileRegion(NamedTuple):
    path: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[np.generic]


# The inode behind each mapping that has been checked. One mapping can have any number of views.
_inodes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def file_region(array: NDArray[np.generic]) -> FileRegion | None:
    """Return where the array lies in a file, if it does."""
    root = _root(array)
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or not array.size:
        return None
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None  # The file may not hold what the array does.
    path = os.path.realpath(root.filename)
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return FileRegion(path, offset, array.shape, array.strides, array.dtype)


def reduce(array: NDArray[np.generic]) -> object:
    """Return what `__reduce__` should for a mapped array, or None for any other."""
    if (region := file_region(array)) is None:
        return None
    root, inode = _root(array), os.stat(region.path).st_ino
    assert isinstance(root.base, mmap.mmap)
    if root.base not in _inodes and _is_mapped_from(root.ctypes.data, region.path):
        _inodes[root.base] = inode
    if _inodes.get(root.base) != inode:
        raise ReplacedFileError(region.path)
    return _map_again, (region, inode)


def _root(array: NDArray[np.generic]) -> NDArray[np.generic]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_mapped_from(address: int, path: str) -> bool:
    """Return whether `address` is mapped from `path`. The kernel tracks renames and deletions."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            start, stop = line[: line.index(b" ")].split(b"-")
            if int(start, 16) <= address < int(stop, 16):
                name = line.split(maxsplit=5)[-1].removesuffix(b"\n").replace(b"\\012", b"\n")
                return os.path.exists(name) and os.path.samefile(name, path)
    return True  # This system cannot tell.


def _map_again(region: FileRegion, inode: int) -> NDArray[np.generic]:
    with open(region.path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != inode:
            raise ReplacedFileError(region.path)
        memory = np.memmap(file, np.uint8, "r")
    return np.ndarray(region.shape, region.dtype, memory, region.offset, region.strides)
