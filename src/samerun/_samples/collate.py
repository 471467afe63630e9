"""The default collate function.

Numbers and arrays stack; dicts and tuples collate field by field; everything else stays a list.
Samples that cannot share a column are an error that names them, never a quiet change of type.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from samerun._errors import SampleError, show
from samerun._order.seeds import Ids
from samerun._samples.types import Array, Batch, Sample

_NUMBERS = frozenset({"integer", "float", "scalar"})


def collate(values: list[Any], ids: Ids, field: str = "") -> Batch:
    """Collate one value per sample. `ids` and `field` only serve error messages.

    >>> collate([{"x": 1.5, "y": "a"}, {"x": None, "y": "b"}], np.arange(2))
    {'x': array([1.5, nan]), 'y': ['a', 'b']}
    """
    kind: str | None = _kind(type(values[0]))
    if kind == "tensor":
        # Only tensors stack, so the other samples' types need a look only if this fails. The
        # dtypes come second, since stacking brings the tensors into the CPU's cache sooner.
        try:
            stacked: Array = sys.modules["torch"].stack(values)
            if [value.dtype for value in values].count(stacked.dtype) == len(values):
                return stacked
        except (AttributeError, TypeError, ValueError, RuntimeError):
            pass
    types = set(map(type, values))
    kinds = {kind} if len(types) == 1 else set(map(_kind, types))
    if len(kinds) > 1:
        kind = None
    if kind == "tensor":
        return _stack(sys.modules["torch"].stack, values, ids, field)
    if kind == "array":
        is_masked = any(cls.__module__.startswith("numpy.ma") for cls in types)
        return _stack(np.ma.stack if is_masked else _stack_arrays, values, ids, field)
    if kind == "foreign array":
        return collate(list(map(np.asarray, values)), ids, field)
    if kinds <= _NUMBERS:
        return _numbers(values, types, ids, field)
    if kind == "tuple":
        try:
            columns = list(map(list, zip(*values, strict=True)))
        except ValueError:
            _refuse("length", len, values, ids, field)
        return rebuild(values[0], [collate(c, ids, f"{field}[{i}]") for i, c in enumerate(columns)])
    if kind == "dict":
        fields = _columns_by_key(values, types)
        if fields is None:
            _refuse("set of keys", lambda value: set(value.keys()), values, ids, field)
        return {key: collate(column, ids, f"{field}[{key!r}]") for key, column in fields.items()}
    if "float" in kinds and kinds <= {"float", "integer", "null"}:
        nan = type(next(value for value in values if _kind(type(value)) == "float"))("nan")
        return collate([nan if value is None else value for value in values], ids, field)
    if "null" not in kinds and len(kinds) > 1:
        _refuse("type", _describe_type, values, ids, field)
    return values


def _columns_by_key(values: list[Any], types: set[type]) -> dict[object, list[Any]] | None:
    """Return the mappings' values by key, or None if their keys differ."""
    keys = values[0].keys()
    if types == {dict}:  # These make up no missing key, so it is enough to count theirs.
        if sum(map(len, values)) != len(keys) * len(values):
            return None
    elif any(value.keys() != keys for value in values):
        return None
    try:
        return {key: [value[key] for value in values] for key in keys}
    except KeyError:
        return None


def rebuild(like: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    """Make a tuple of `fields`: a namedtuple if `like` is one."""
    return type(like)(*fields) if hasattr(like, "_fields") else tuple(fields)


def is_tensor(value: object) -> bool:
    return _kind(type(value)) == "tensor"


def _classify(cls: type) -> str:
    torch = sys.modules.get("torch")
    table: dict[str, type | tuple[type, ...]] = {
        "tensor": torch.Tensor if torch is not None else (),
        "array": np.ndarray,
        "object": (str, bytes),  # before NumPy's scalars, some of which are text
        "scalar": (np.timedelta64, complex),
        "integer": (int, np.integer, np.bool_),
        "float": (float, np.floating),
        "tuple": tuple,
        "dict": Mapping,
        "null": type(None),
    }
    for kind, bases in table.items():
        if issubclass(cls, bases):
            return kind
    if issubclass(cls, np.generic):
        return "scalar"
    is_foreign = hasattr(cls, "__dlpack__") and hasattr(cls, "__array__")  # JAX's, for example
    return "foreign array" if is_foreign else "object"


_kind: Callable[[type], str] = functools.lru_cache(maxsize=256)(_classify)


def _describe_type(value: object) -> str:
    return "number" if _kind(type(value)) in ("integer", "float") else type(value).__name__


def _stack_arrays(arrays: list[NDArray[np.generic]]) -> NDArray[np.generic]:
    first = arrays[0]
    is_image = first.ndim == 3 and 1 < first.shape[2] <= 4 and first.nbytes >= 4096
    if not is_image or any(a.shape != first.shape or a.dtype != first.dtype for a in arrays):
        return np.array(arrays)
    batch = np.empty((len(arrays), *first.shape), first.dtype)
    for row, image in zip(batch, arrays, strict=True):
        if image.strides[1] >= 0:
            row[...] = image
            continue
        # NumPy copies a mirrored image a pixel at a time. A channel at a time is 3 times as fast.
        for channel in range(first.shape[2]):
            row[..., channel] = image[..., channel]
    return batch


def _stack(stack: Callable[[list[Any]], Array], values: list[Any], ids: Ids, field: str) -> Array:
    dtypes = {value.dtype for value in values}
    if len(dtypes) > 1 and not all(getattr(dtype, "kind", "") in ("S", "U") for dtype in dtypes):
        _refuse("dtype", lambda value: value.dtype, values, ids, field)
    try:
        return stack(values)
    except (ValueError, RuntimeError):
        if len({tuple(value.shape) for value in values}) > 1:
            _refuse("shape", lambda value: tuple(value.shape), values, ids, field)
        raise


def _numbers(values: list[Any], types: set[type], ids: Ids, field: str) -> Array:
    if types == {int}:
        try:
            return np.fromiter(values, np.int64, len(values))
        except OverflowError:
            pass
    array = np.array(values)
    if len(types) == 1 and types != {int}:
        return array
    # NumPy widens a mix of types to floats, and huge integers to whatever fits this batch.
    widened = array.dtype.kind in "fcO" or types == {int}
    for sample_id, value in zip(ids.tolist(), values, strict=True):
        if widened and _kind(type(value)) == "integer" and abs(int(value)) > 2**53:
            if types == {int} and -(2**63) <= value < 2**63:
                continue
            raise SampleError(
                f"Sample {sample_id}{_at(field)} has the integer {value}, which its column cannot "
                "hold exactly. Give every sample the same NumPy type there, such as numpy.uint64, "
                "or make it a string.",
                [sample_id],
            )
    return array


def _refuse(
    what: str, describe: Callable[[Any], object], values: list[Sample], ids: Ids, field: str
) -> NoReturn:
    first = describe(values[0])
    row = next(row for row, value in enumerate(values) if describe(value) != first)
    raise SampleError(
        f"Cannot collate samples of unequal {what}{_at(field)}: sample {ids[0]} has {show(first)} "
        f"and sample {ids[row]} has {show(describe(values[row]))}. Make them equal in map(), "
        "return lists for ragged values, or pass your own collate=.",
        [int(ids[0]), int(ids[row])],
    )


def _at(field: str) -> str:
    return f" at {field}" if field else ""
