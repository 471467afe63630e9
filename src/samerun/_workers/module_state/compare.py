"""Whether a value that a worker made on import is as good as the training process's.

Keeping the worker's own keeps its identity, which a sentinel needs, and its file descriptors.
When in doubt the answer is no, and the training process's value wins.
"""

from __future__ import annotations

import contextlib
import os
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._workers import mapped_arrays

own_descriptors: set[int] = set()
"""The file descriptors that this worker opened while it imported the user's modules."""


def is_same(mine: object, parents: object) -> bool:
    try:
        return _same(mine, parents, {})
    except Exception:
        return False


def bindings(function: types.FunctionType) -> dict[str | int, object]:
    """Return a function's defaults by attribute name, and its closure's values by position."""
    names = "__defaults__", "__kwdefaults__"
    found: dict[str | int, object] = {name: getattr(function, name) for name in names}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            found[index] = cell.cell_contents
    return found


def _same(a: Any, b: Any, seen: dict[tuple[int, int], object]) -> bool:
    if a is b or (id(a), id(b)) in seen:
        return True
    if isinstance(a, np.ndarray) and type(b) is np.ndarray and not a.dtype.hasobject:
        first, second = mapped_arrays.file_region(a), mapped_arrays.file_region(b)
        if first or second:
            return first == second  # without reading the files
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    if type(a) is not type(b) or isinstance(a, type | types.ModuleType):
        return False
    if type(a) in (int, str):
        if a == b or a in own_descriptors:
            return True
        return str(a).replace(str(os.getpid()), str(os.getppid())) == str(b)  # made from the pid
    if type(a) in (float, complex):
        return repr(a) == repr(b)  # NaN equals itself, and -0.0 is not 0.0.
    if type(a) in (bool, bytes, bytearray, types.CodeType, re.Pattern):
        return bool(a == b)
    if type(a) in (set, frozenset) and a == b:
        return True
    if is_tensor(a):
        return bool(a.dtype == b.dtype and a.equal(b))
    seen[id(a), id(b)] = a, b  # held, so that their ids are not used again
    return all(_same(x, y, seen) for x, y in zip(_pieces(a), _pieces(b), strict=True))


def _pieces(value: Any) -> Iterable[object]:
    """Return what a value is made of, as pickling sees it."""
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, types.FunctionType):
        return value.__module__, value.__code__, bindings(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [id(value)]  # pickled by name, and these are two objects
    return [list(piece) if isinstance(piece, Iterator) else piece for piece in reduced]
