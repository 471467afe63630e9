"""The header of a NumPy array file, versions 1 to 3. Nothing in it is run or unpickled."""

from __future__ import annotations

import ast
import functools
import math
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samerun._errors import show

MAGIC = b"\x93NUMPY"

_MOST_BYTES = 256 << 10
_MOST_AXES = 31  # NumPy 1 allows 32.
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=\s*[,)])")
_UNREADABLE = (
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    RecursionError,
    MemoryError,
    Warning,
)
# Before Python 3.11.8, parsing in two threads at once can fail.
_parsing = threading.Lock()


class NpyHeader(NamedTuple):
    """It is JSON, so that an index can hold it."""

    descr: str
    shape: list[int]
    is_fortran: bool
    size: int
    """Of the header itself, which the values follow."""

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
    """Parse the next bytes of a stream, which messages call `what`."""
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
    except (*_UNREADABLE, OverflowError) as error:
        raise ValueError(
            f"{what} has a damaged or cut-off header: {show(str(error))}. Copy it again."
        ) from None


def _parse(text: str, size: int) -> NpyHeader:
    try:
        fields = _literal(text)
    except SyntaxError:
        fields = _literal(_PYTHON_2_LONG.sub("", text))
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("its keys are not descr, fortran_order and shape")
    shape, is_fortran = fields["shape"], fields["fortran_order"]
    if not isinstance(shape, tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"{show(shape)} is not a shape")
    header = NpyHeader(repr(fields["descr"]), list(shape), is_fortran, size)
    if not isinstance(is_fortran, bool) or header.dtype.shape:
        raise ValueError("numpy.save would not write it")
    if len(shape) > _MOST_AXES or math.prod(n or 1 for n in shape) * header.dtype.itemsize >> 62:
        raise ValueError("its shape is too large")
    return header._replace(is_fortran=is_fortran and len(shape) > 1)


def _literal(text: str) -> Any:
    with _parsing:
        return ast.literal_eval(text)


@functools.lru_cache(maxsize=256)
def _dtype(descr: str) -> np.dtype[Any]:
    return np.lib.format.descr_to_dtype(_literal(descr))
