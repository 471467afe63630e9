"""Taking a snapshot of a sample or a batch, and telling whether two of them differ.

The checks of the user's code rely on these functions, and must never fail a correct program. So a
value that cannot be copied is returned as it is, and values that cannot be compared count as equal.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from samerun._samples.batches import map_leaves, span
from samerun._samples.collate import is_tensor

if TYPE_CHECKING:
    import torch

_ATOMS = frozenset({int, bool, str, bytes, type(None)})
_MAX_DEPTH = 8
_MAX_RECORD_DEPTH = 3  # A record is a dataclass or a `SimpleNamespace`.
# An object that has one of these methods may not be harmless to copy.
_SPECIAL_METHODS = "__del__", "__copy__", "__getstate__", "__reduce__", "__reduce_ex__", "__call__"
_SPARSEST_VIEW = 64  # A view that fills under 1/64 of the memory it spans is copied compactly.


def snapshot(value: object, *, objects: bool = False) -> Any:
    """Copy containers, dataclasses and arrays; with `objects`, also plain objects with arrays.

    Strides are kept, because kernels choose their order of summation by memory layout.
    """
    if type(value) is np.ndarray and value.flags.forc:
        return value.copy("K")
    try:
        return map_leaves(functools.partial(_copy_leaf, objects, _MAX_RECORD_DEPTH), value)
    except Exception:
        return value


def _copy_leaf(objects: bool, depth: int, value: Any) -> object:
    if type(value) is np.ndarray and value.flags.forc:
        return value.copy("K")
    if is_tensor(value):
        return _copy_tensor(value)
    if isinstance(value, np.ndarray):
        return _copy_array(value)
    if not depth or not (_is_record(value) or (objects and _holds_arrays(value))):
        return value.copy() if type(value) in (bytearray, deque) else value
    record, inner = copy.copy(value), functools.partial(_copy_leaf, False, depth - 1)
    for name, field in _fields(value).items():
        object.__setattr__(record, name, map_leaves(inner, field))
    return record


def _copy_tensor(value: torch.Tensor) -> torch.Tensor:
    if value.layout != sys.modules["torch"].strided or value.is_contiguous():
        return value.clone()
    extent = span(value.shape, value.stride())
    if extent > _SPARSEST_VIEW * value.numel():
        return value.clone()
    return value.as_strided((extent,), (1,)).clone().as_strided(value.shape, value.stride())


def _copy_array(array: NDArray[np.generic]) -> NDArray[np.generic]:
    if isinstance(array, np.memmap) and array.mode == "r":
        return array  # A read-only map may be huge, and mostly never read.
    is_numeric = type(array) is np.ndarray and array.dtype.kind in "biufc"
    if array.flags.c_contiguous or not is_numeric:
        return array.copy(order="K")
    extent = span(array.shape, array.strides) + array.itemsize - 1
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not is_regular or extent > _SPARSEST_VIEW * array.nbytes:
        return array.copy(order="K")
    flat = as_strided(array, (extent // array.itemsize,), (array.itemsize,)).copy()
    return np.ndarray(array.shape, array.dtype, flat, strides=array.strides)


def _is_record(value: object) -> bool:
    return type(value) is types.SimpleNamespace or hasattr(type(value), "__dataclass_fields__")


def _holds_arrays(value: object) -> bool:
    """Return whether this is a plain object, harmless to copy, with arrays among its attributes."""
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict or not any(map(_is_array, fields.values())):
        return False
    classes = type(value).__mro__[:-1]
    return not any(name in vars(each) for each in classes for name in _SPECIAL_METHODS)


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def _fields(value: Any) -> dict[str, object]:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def addresses(
    value: Any, *, but: Container[int] = (), depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, int]]:
    """Yield the addresses of a value's mutable parts, leaving out the objects with ids in `but`.

    Two values that yield a common address share memory.
    """
    if type(value) in _ATOMS or not depth or id(value) in but:
        return
    if _is_array(value):
        with contextlib.suppress(RuntimeError):  # A sparse tensor has no one block of memory.
            start = value.data_ptr() if is_tensor(value) else value.__array_interface__["data"][0]
            if value.nbytes:
                yield from (("start", start), ("end", start + value.nbytes))
        return
    has_fields = _is_record(value) or _holds_arrays(value)
    if has_fields or isinstance(value, list | dict | bytearray | deque):
        yield "object", id(value)
    if isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, Mapping):
        parts = list(value.values())
    else:
        parts = list(_fields(value).values()) if has_fields else []
    if not (_ATOMS | {float}).issuperset(map(type, parts)):
        for part in parts:
            yield from addresses(part, but=but, depth=depth - 1)


def differ(a: object, b: object) -> bool:
    """Tell whether two values are known to differ. A NaN equals itself.

    >>> differ({"x": np.array([np.nan])}, {"x": np.array([np.nan])}), differ([1, "a"], [1, "b"])
    (False, True)
    """
    try:
        return _differ(a, b, _MAX_DEPTH)
    except Exception:
        return False


def _differ(a: Any, b: Any, depth: int) -> bool:
    if a is b or not depth:
        return False
    if type(a) is not type(b):
        # A memory map comes from a worker as an array.
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return type(a).__name__ != type(b).__name__
    elif type(a) in _ATOMS or type(a) is bytearray:
        return bool(a != b)
    if isinstance(a, float | complex | np.generic):
        return bool(a != b and (a == a or b == b))
    if isinstance(a, np.ndarray):
        return _arrays_differ(a, b, depth)
    if is_tensor(a):
        if a.dtype != b.dtype or a.shape != b.shape:
            return True
        a, b = a.detach().cpu(), b.detach().cpu()
        return not a.equal(b) and _arrays_differ(_as_array(a), _as_array(b), depth)
    if isinstance(a, list | tuple | deque):
        return len(a) != len(b) or any(_differ(x, y, depth - 1) for x, y in zip(a, b, strict=True))
    if isinstance(a, Mapping):
        shared = [key for key in a if key in b]
        return len(a) != len(b) or any(_differ(a[key], b[key], depth - 1) for key in shared)
    if hasattr(type(a), "__array_interface__"):  # Pillow's images
        return _arrays_differ(np.asarray(a), np.asarray(b), depth)
    if not _is_record(a) and not hasattr(a, "__dict__"):
        return False
    mine, other = _fields(a), _fields(b)
    public = [name for name in mine.keys() & other.keys() if not name.startswith("_")]
    return any(_differ(mine[name], other[name], depth - 1) for name in public)


def _as_array(tensor: torch.Tensor) -> NDArray[np.generic]:
    is_small_float = tensor.is_floating_point() and tensor.element_size() < 4
    # A tensor that NumPy has a view of can never be resized again.
    return (tensor.float() if is_small_float else tensor.clone()).numpy(force=True)


def _arrays_differ(a: NDArray[np.generic], b: NDArray[np.generic], depth: int) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return True
    if a.dtype.hasobject or a.dtype.names or np.ma.isMaskedArray(a):
        return _differ(a.tolist(), b.tolist(), depth - 1)
    unequal = a != b
    if not unequal.any():
        return False
    a, b = a[unequal], b[unequal]
    return bool(((a == a) | (b == b)).any())
