"""Whether a value that a worker made on import is as good as the training process's.

Keeping the worker's own keeps its identity, which a sentinel needs, and its handles. When in doubt
the answer is no, and the training process's value wins.
"""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._workers import mapped_arrays, process


def is_same(mine: Any, parents: Any) -> bool:
    try:
        return _same(mine, parents, {})
    except Exception:
        return False


def bindings(function: types.FunctionType) -> dict[Any, Any]:
    """Return what a function holds on to: its defaults by name, and its closure by position."""
    found: dict[Any, Any] = {n: getattr(function, n) for n in ("__defaults__", "__kwdefaults__")}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            found[index] = cell.cell_contents
    return found


def _same(a: Any, b: Any, seen: dict[tuple[int, int], object]) -> bool:
    if a is b or (id(a), id(b)) in seen:
        return True
    if isinstance(a, np.ndarray) and type(b) is np.ndarray and not a.dtype.hasobject:
        if (place := mapped_arrays.file_region(a)) or mapped_arrays.file_region(b):
            return place == mapped_arrays.file_region(b)  # without reading the files
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    if type(a) is not type(b) or isinstance(a, type | types.ModuleType):
        return False
    if type(a) in (int, str):
        return a == b or process.is_own(a, b)
    if type(a) in (float, complex):
        return repr(a) == repr(b)
    if type(a) in (bool, bytes, bytearray, types.CodeType, re.Pattern):
        return bool(a == b)
    if type(a) in (set, frozenset) and a == b:
        return True
    if is_tensor(a):
        return bool(a.dtype == b.dtype and a.equal(b))
    seen[id(a), id(b)] = a, b  # held, so that their ids are not used again
    return all(_same(x, y, seen) for x, y in zip(_pieces(a), _pieces(b), strict=True))


def _pieces(value: Any) -> Any:
    if type(value) in (list, tuple, set, frozenset):
        return value
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, types.FunctionType):
        return value.__module__, value.__code__, bindings(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [id(value)]  # pickled by name, and these are two objects
    return [list(piece) if isinstance(piece, Iterator) else piece for piece in reduced]
