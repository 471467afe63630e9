"""Converting samples to rows of named columns, inferring column types, and making Arrow arrays.

Types are found for a few rows at a time and merged, so a column's type is that of all its values,
wherever the shards end. An array gives fixed-size lists along the axes on which all rows agree.
"""

from __future__ import annotations

import datetime
import decimal
from collections.abc import Container, Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._errors import show
from samerun._samples.collate import is_tensor
from samerun._sources.files import schema as schemas

Row = dict[str, object]

_ARRAYS = {b"samerun.arrays": b""}  # marks a field whose values are all arrays
_FLAT = frozenset({type(None), bool, int, float, str, bytes})
_MOST_US = 2**63 // 1000  # the microseconds that int64 nanoseconds can hold
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_SIMPLE = {
    bool: pa.bool_(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
    datetime.date: pa.date32(),
    datetime.timedelta: pa.duration("us"),
}


class UnfitError(ValueError):
    def __init__(self, column: str, problem: str, way_out: str = "Convert it in map()") -> None:
        super().__init__(f"Cannot save the column {show(column)}: {problem}. {way_out}.")
        self._parts = column, problem, way_out

    def __reduce__(self) -> tuple[object, ...]:
        return UnfitError, self._parts


def as_row(sample: Any, typed: Container[str] = ()) -> Row:
    """Return a sample as a dict of plain values and arrays. The `typed` columns are left alone.

    >>> as_row(3), as_row((3, "a"))
    ({'value': 3}, {'f0': 3, 'f1': 'a'})
    """
    if isinstance(sample, tuple) and not hasattr(sample, "_fields"):
        sample = {f"f{i}": value for i, value in enumerate(sample)}
    elif not isinstance(sample, Mapping | tuple):
        sample = {"value": sample}
    if typed:
        return {k: v if k in typed else _plain(v, k) for k, v in sample.items()}
    row: Row = _plain(sample, "")
    return row


def _plain(value: Any, path: str) -> Any:
    """Convert to the built-in types and NumPy arrays that every writer takes."""
    if type(value) in _FLAT:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str) or not (key or path):
                raise UnfitError(path or key, f"{show(key)} is no name", "Use text keys in map()")
        return {str(k): _plain(v, f"{path}.{k}" if path else k) for k, v in value.items()}
    if isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= _FLAT
        return list(value) if is_flat else [_plain(item, path) for item in value]
    if isinstance(value, np.generic | np.ndarray) or hasattr(value, "__array_interface__"):
        return _plain_array(value, path)
    if is_tensor(value):
        value = value.detach().cpu()
        is_exotic = str(value.dtype).startswith(("torch.bfloat16", "torch.float8"))
        return _plain_array((value.float() if is_exotic else value).numpy(force=True), path)
    if hasattr(value, "__dlpack__") and hasattr(value, "__array__"):
        return _plain_array(value, path)
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # pandas
        return _plain_array(value.to_numpy(), path)
    if isinstance(value, (*_TIMES, decimal.Decimal)):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise UnfitError(path, f"it holds a {type(value).__name__}, which no format has")


def _plain_array(value: object, path: str) -> object:
    if isinstance(value, np.ma.MaskedArray):
        return _plain(value.tolist(), path)
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind in "OSUT":
        return _plain(array.tolist(), path)
    if array.dtype.kind in "mM":
        if not _fits_ns(array):
            raise UnfitError(path, "it has a NumPy time that nanoseconds cannot hold")
        array = array.astype(f"{array.dtype.kind}8[ns]")
    elif array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise UnfitError(path, f"it holds {array.dtype}, which no format has")
    return array.astype(array.dtype.newbyteorder("="), copy=False)[()]


def _fits_ns(times: NDArray[np.generic]) -> bool:
    try:
        back = times.astype(f"{times.dtype.kind}8[ns]").astype(times.dtype)
    except (OverflowError, TypeError):
        return False
    return bool(np.array_equal(back, times, equal_nan=True))


def size_of(value: object) -> int:
    """Return about how many bytes a plain value takes. It decides where shards end."""
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if isinstance(value, np.ndarray):
        return 8 + value.nbytes
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        is_numbers = bool(value) and isinstance(value[0], int | float)
        return 8 + (8 * len(value) if is_numbers else sum(map(size_of, value)))
    return 8


def holds_arrays(field: pa.Field) -> bool:
    return bool(field.metadata == _ARRAYS)


def field_of(name: str, values: list[Any], path: str) -> pa.Field:
    """Return the field that holds all these plain values. `path` is for messages."""
    classes = dict.fromkeys(map(type, values))
    fields = []
    for cls in classes:
        alike = values if len(classes) == 1 else [v for v in values if type(v) is cls]
        for kind in _types_of(cls, alike, path):
            metadata = _ARRAYS if cls is np.ndarray else None
            fields.append(pa.field(name, kind, types.is_null(kind), metadata))
    return merged(fields or [pa.field(name, pa.null())], path)


def _types_of(cls: type, values: list[Any], path: str) -> list[pa.DataType]:
    if cls in _SIMPLE:
        return [_SIMPLE[cls]]
    if cls is int:
        if min(values) < -(2**63) or max(values) >= 2**64:
            raise UnfitError(path, "it has an integer past 64 bits", "Make it text in map()")
        return [pa.int64() if max(values) < 2**63 else pa.uint64()]
    if cls is list:
        item = field_of("item", list(chain.from_iterable(values)), path)
        return [pa.large_list(schemas.with_nulls(item.type))]
    if cls is dict:
        names = dict.fromkeys(chain.from_iterable(values))
        return [pa.struct(field_of(n, [v.get(n) for v in values], f"{path}.{n}") for n in names)]
    if cls is np.ndarray:
        return [_array_type(*spec) for spec in dict.fromkeys((v.dtype, v.shape) for v in values)]
    if issubclass(cls, np.generic):
        return [pa.from_numpy_dtype(values[0].dtype)]
    if cls is decimal.Decimal and not all(value.is_finite() for value in values):
        raise UnfitError(path, "it has a decimal that is not finite")
    if cls is datetime.time and any(value.tzinfo for value in values):
        raise UnfitError(path, "it has a time of day with a zone")
    if issubclass(cls, datetime.datetime):
        one_per_zone = {value.tzinfo: value for value in values}
        return [pa.infer_type([value]) for value in one_per_zone.values()]
    return [pa.infer_type(values)]


def _array_type(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> pa.DataType:
    kind = pa.from_numpy_dtype(dtype)
    for size in reversed(shape):
        item = pa.field("item", kind, nullable=False)
        kind = pa.list_(item, size) if size else pa.large_list(schemas.with_nulls(kind))
    return kind


def merged(fields: Iterable[pa.Field], path: str) -> pa.Field:
    """Return the field that holds the values of all these. Numbers are checked when converted."""
    first, *others = fields
    for other in others:
        if (common := _common(first, other)) is None:
            kinds = f"{schemas.describe(first)} and {schemas.describe(other)}"
            raise UnfitError(path, f"it holds both {kinds}", "Give it one type in map()")
        first = common
    return first


def _common(a: pa.Field, b: pa.Field) -> pa.Field | None:
    kinds, is_nullable = (a.type, b.type), a.nullable or b.nullable
    if any(map(types.is_null, kinds)):
        return schemas.common_field(a, b)
    is_labelled = any(schemas.LABEL in (field.metadata or {}) for field in (a, b))
    if is_labelled and a.metadata != b.metadata:
        return None
    if pa.uint64() in kinds and all(map(types.is_integer, kinds)):
        return pa.field(a.name, pa.uint64(), is_nullable)
    if all(map(types.is_decimal, kinds)):
        scale = max(0, *(kind.scale for kind in kinds))
        digits = scale + max(kind.precision - kind.scale for kind in kinds)
        make = pa.decimal128 if digits <= 38 else pa.decimal256
        return pa.field(a.name, make(digits, scale), is_nullable) if digits <= 76 else None
    if all(types.is_timestamp(kind) and kind.tz for kind in kinds) and a.type.tz != b.type.tz:
        a, b = (field.with_type(pa.timestamp(field.type.unit, "UTC")) for field in (a, b))
    common = schemas.common_field(a, b, _common)
    return common if common is None or a.metadata == b.metadata else common.remove_metadata()


def merged_schema(a: pa.Schema, b: pa.Schema) -> pa.Schema:
    """Return the columns of both. A column that either schema lacks becomes nullable."""
    sides = [{field.name: field for field in schema} for schema in (a, b)]
    return pa.schema(
        merged([side.get(name, pa.field(name, pa.null())) for side in sides], name)
        for name in sides[0] | sides[1]
    )


def with_inherited_nulls(field: pa.Field, may_be_null: bool = False) -> pa.Field:
    """Make the members of a nullable struct nullable too, as `read` does."""
    field = field.with_nullable(field.nullable or may_be_null)
    if not types.is_struct(field.type):
        return field
    return field.with_type(pa.struct(with_inherited_nulls(f, field.nullable) for f in field.type))


def to_array(values: Any, kind: pa.DataType, path: str) -> pa.Array:
    """Convert a list of plain values, or an array of rows. No value is ever rounded to fit."""
    if types.is_null(kind):
        return pa.nulls(len(values))
    present = np.ones(len(values), bool)
    if isinstance(values, list):
        present = np.array([value is not None for value in values], bool)
    valid = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    if types.is_struct(kind):
        members = [
            to_array([(v or {}).get(f.name) for v in values], f.type, f"{path}.{f.name}")
            for f in kind
        ]
        return pa.Array.from_buffers(kind, len(values), [valid], children=members)
    if schemas.is_list(kind):
        return _lists(values, kind, valid, path)
    if (dtype := schemas.numpy_dtype(kind)) is not None:
        if valid is not None:
            values = [value for value in values if value is not None]
        numbers = np.zeros(len(present), dtype)
        numbers[present] = exactly(values, dtype, path)
        data = np.packbits(numbers, bitorder="little") if dtype.kind == "b" else numbers.view("u1")
        return pa.Array.from_buffers(kind, len(present), [valid, pa.py_buffer(data)])
    if types.is_temporal(kind):  # Times outside Python's years come from files as NumPy scalars.
        values = [int(v.view("i8")) if isinstance(v, np.generic) else v for v in values]
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise UnfitError(path, f"a value does not fit its type ({error})") from None


def _lists(values: Any, kind: pa.DataType, valid: pa.Buffer | None, path: str) -> pa.Array:
    size = getattr(kind, "list_size", 0)
    if isinstance(values, np.ndarray):
        lengths = np.full(len(values), values.shape[1])
        items: Any = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    else:
        parts: list[Any] = [[None] * size if value is None else value for value in values]
        lengths = np.array(list(map(len, parts)), np.int64)
        filled = [part for part in parts if len(part)]
        specs = {(p.dtype, p.shape[1:]) if isinstance(p, np.ndarray) else None for p in filled}
        is_uniform = len(specs) == 1 and None not in specs
        items = np.concatenate(filled) if is_uniform else list(chain.from_iterable(filled))
    buffers = [valid]
    if not types.is_fixed_size_list(kind):
        offsets = np.append(0, lengths.cumsum())
        if offsets[-1] >= 2**31:
            raise UnfitError(path, "a row has over 2**31 items", "Split it")
        buffers.append(pa.py_buffer(offsets.astype("i8" if types.is_large_list(kind) else "i4")))
    children = [to_array(items, kind.value_type, path)]
    return pa.Array.from_buffers(kind, len(values), buffers, children=children)


def exactly(values: Any, dtype: np.dtype[np.generic], path: str) -> NDArray[np.generic]:
    """Return numbers as an array of their column's `dtype`, or refuse if one would change."""
    integers = []
    if isinstance(values, np.ndarray):
        if values.dtype == dtype or values.dtype.kind not in "iu":
            return values.astype(dtype, copy=False)
        integers = values.ravel().tolist()
    elif dtype.kind in "mM":
        for value in values:
            is_python = not isinstance(value, np.generic)
            if is_python and abs(int(np.array(value, f"{dtype.kind}8[us]").view("i8"))) > _MOST_US:
                raise UnfitError(path, f"its nanoseconds cannot reach {show(value)}")
    elif dtype.kind == "f" or dtype == np.uint64:
        integers = [int(value) for value in values if isinstance(value, int | np.integer)]
    for integer in integers:
        is_rounded = dtype.kind == "f" and float(integer) != integer
        if is_rounded or (dtype.kind == "u" and integer < 0):
            problem = f"its other values make it {dtype}, which cannot hold {show(integer)}"
            raise UnfitError(path, problem, "Give it one type in map(), or make it text")
    return np.array(values, dtype)
