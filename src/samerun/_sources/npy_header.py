"""The header of a `.npy` file, versions 1 to 3, parsed by NumPy. Nothing is run or unpickled."""

from __future__ import annotations

import ast
import functools
import io
import math
import re
import threading
from collections.abc import Callable
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from samerun._errors import show

MAGIC = np.lib.format.MAGIC_PREFIX

_MOST_BYTES = 256 << 10
_MOST_AXES = 31  # NumPy 1 allows 32.
_STRING_OR_PYTHON_2_LONG = re.compile(r"""((['"])(?:\\.|(?!\2).)*+\2?)|(?<=\d)L""")
_UNREADABLE = (SyntaxError, TokenError, ValueError, TypeError, LookupError, OverflowError, Warning)
# Before Python 3.11.8, `ast` can fail if two threads parse at once.
_parsing = threading.Lock()


class NpyHeader(NamedTuple):
    """A parsed header. The fields are JSON values, so that a file's index can store them."""

    descr: str
    shape: list[int]
    is_fortran: bool
    size: int
    """The header's length in bytes. The values follow it."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype(self.descr)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self.size + math.prod(self.shape) * self.dtype.itemsize


def read_header(read: Callable[[int], bytes], what: str) -> NpyHeader:
    """Parse the header at a stream's position. `what` names the stream in error messages."""
    start = read(8)
    if start[:6] != MAGIC or len(start) < 8:
        raise ValueError(
            f"{what} does not start like a NumPy array. Copy it again, or pass its format=."
        )
    if (version := start[6]) not in (1, 2, 3) or start[7]:
        raise ValueError(
            f"{what} has version {version}.{start[7]} of NumPy's format, and only 1.0 to 3.0 are "
            "known. Save it again with numpy.save."
        )
    width = 2 if version == 1 else 4
    length = int.from_bytes(read(width), "little")
    try:
        if length > _MOST_BYTES or len(stored := read(length)) < length:
            raise ValueError(f"it claims {length:,} bytes")
        return _parse(stored.decode("utf-8" if version == 3 else "latin-1"), 8 + width + length)
    except (*_UNREADABLE, RecursionError, MemoryError) as error:
        raise ValueError(
            f"{what} has a damaged or cut-off header: {show(str(error))}. Copy it again."
        ) from None


def _parse(text: str, size: int) -> NpyHeader:
    # NumPy has no public reader for version 3 (UTF-8), and warns of Python 2's "3L". So every
    # header is passed to it as version 2, in ASCII and without the L.
    plain = _STRING_OR_PYTHON_2_LONG.sub(r"\1", text).encode("ascii", "backslashreplace")
    stream = io.BytesIO(len(plain).to_bytes(4, "little") + plain)
    with _parsing:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream, len(plain))
    if any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"{show(shape)} is not a shape")
    if dtype.shape:
        raise ValueError("numpy.save would not write it")
    if len(shape) > _MOST_AXES or math.prod(n or 1 for n in shape) * dtype.itemsize >= 2**62:
        raise ValueError("its shape is too large")
    descr = dtype.str if dtype.names is None else dtype.descr
    return NpyHeader(repr(descr), list(shape), is_fortran and len(shape) > 1, size)


@functools.lru_cache(maxsize=256)
def _dtype(descr: str) -> np.dtype[Any]:
    with _parsing:
        return np.lib.format.descr_to_dtype(ast.literal_eval(descr))
