"""Converting columns between Arrow arrays, NumPy arrays and lists of Python values.

The field alone decides a column's dtype and shape, never the rows in the batch. Results own their
memory, unless a function says otherwise. Small Arrow arrays are built from buffers, because
`pyarrow.array` imports pandas.
"""

from __future__ import annotations

import contextlib
import datetime
import re
import zoneinfo
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._errors import show
from samerun._samples.types import Batch, Sample
from samerun._sources.files import schema as schemas
from samerun._sources.files.schema import LABEL, array_spec, numpy_dtype, with_nulls

_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3]):?([0-5][0-9])?")


class Dense(NamedTuple):
    """A NumPy column that owns its memory, and which of its NaNs stand for nulls."""

    array: NDArray[Any]
    nulls: NDArray[np.bool_] | None = None


Gathered: TypeAlias = "Dense | pa.Array | list[Any]"
"""A column as a source gathers it. An Arrow array has a plain type (see `plain_type`)."""


def to_column(gathered: Gathered, field: pa.Field) -> Batch:
    """Return a batch's column: an array, a dict of columns, or a list."""
    if isinstance(gathered, Dense):
        return gathered.array
    if spec := array_spec(field):
        if isinstance(gathered, list):
            return np.array(gathered, spec[0])
        return to_dense(gathered, field).array
    if not schemas.is_dict_of_columns(field):
        return to_values(gathered, field)
    names = [inner.name for inner in field.type]
    if isinstance(gathered, list):
        parts = [[row[name] for row in gathered] for name in names]
    else:
        parts = gathered.flatten()
    return dict(zip(names, map(to_column, parts, field.type), strict=True))


def to_values(gathered: Gathered, field: pa.Field) -> list[Any]:
    """Return one value for each sample, with None for nulls."""
    if isinstance(gathered, list):
        return gathered
    if isinstance(gathered, Dense):
        # Use Python numbers where they collate to the same values, and NumPy scalars otherwise.
        array, kind, size = gathered.array, gathered.array.dtype.kind, gathered.array.itemsize
        is_native = kind in "bi" or (kind == "u" and size < 8) or (kind == "f" and size == 8)
        values = array.tolist() if is_native and array.ndim == 1 else list(array)
        return _set_nulls(values, gathered.nulls)
    if array_spec(field) or numpy_dtype(field.type) is not None:
        return to_values(to_dense(gathered, field), field)
    return _python_values(gathered, field)


def to_arrow(gathered: Gathered, field: pa.Field) -> Gathered:
    """Return an Arrow array, or a list of the values if Arrow has no type for them."""
    if isinstance(gathered, Dense):
        if gathered.array.dtype.kind not in "biufmM":
            return list(gathered.array)
        shape = gathered.array.shape
        nulls = None if gathered.nulls is None or len(shape) > 1 else gathered.nulls.copy()
        array = pa.array(gathered.array.ravel(), mask=nulls)
        for size in shape[:0:-1]:
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array.view(field.type) if types.is_temporal(field.type) else array
    if isinstance(gathered, list) and LABEL not in (field.metadata or {}):
        with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            return pa.array(gathered, with_nulls(field.type))
    return gathered


def to_dense(array: pa.Array, field: pa.Field) -> Dense:
    """Copy numbers, or fixed-size lists of them, out of Arrow."""
    numbers = view_numbers(array, field).copy()
    nulls = _null_mask(array)
    if nulls is not None and numbers.dtype.kind == "f":
        numbers[nulls] = np.nan
    return Dense(numbers, nulls)


def view_numbers(array: pa.Array, field: pa.Field | None = None) -> NDArray[Any]:
    """Return numbers, or fixed-size lists of them, without a copy. Nulls hold any value."""
    kind = array.type if field is None else field.type
    if types.is_fixed_size_list(kind):
        flat = view_numbers(fixed_items(array), kind.value_field)
        return flat.reshape(len(array), kind.list_size, *flat.shape[1:])
    dtype = numpy_dtype(kind)
    assert dtype is not None
    data = array.buffers()[1] or b""
    if dtype.kind == "b":
        return _bits(data, array)
    offset = array.offset * dtype.itemsize if len(array) else 0
    return np.frombuffer(data, dtype, len(array), offset)


def as_arrow(numbers: NDArray[Any], is_valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Return contiguous numbers as an Arrow array, without a copy."""
    buffers = [None if is_valid is None else bitmap(is_valid), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def as_indices(rows: NDArray[np.integer]) -> pa.Array:
    """Return row numbers for Arrow's `take`."""
    return as_arrow(np.ascontiguousarray(rows, np.int64))


def as_binary(data: object, offsets: NDArray[np.int64], kind: pa.DataType = None) -> pa.Array:
    """Return the bytes between offsets as `large_binary`, or as `kind`, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind or pa.large_binary(), len(offsets) - 1, buffers)


def bitmap(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _bits(buffer: pa.Buffer, array: pa.Array) -> NDArray[np.bool_]:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8)[first : first + (skip + len(array) + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[skip : skip + len(array)].view(bool)


def _null_mask(array: pa.Array) -> NDArray[np.bool_] | None:
    return ~_bits(array.buffers()[0], array) if array.null_count else None


def fixed_items(array: pa.FixedSizeListArray) -> pa.Array:
    size = array.type.list_size
    return array.values.slice(array.offset * size, len(array) * size)


def _set_nulls(values: list[Any], nulls: NDArray[np.bool_] | None) -> list[Sample]:
    if nulls is not None:
        for row in np.flatnonzero(nulls).tolist():
            values[row] = None
    return values


def _python_values(array: pa.Array, field: pa.Field, in_list: bool = False) -> list[Sample]:
    """Return what `to_pylist` would, but the same whether or not pandas is installed."""
    kind, convert = field.type, _python_list_items if in_list else to_values
    if types.is_struct(kind):
        parts = list(map(convert, array.flatten(), kind))
        names = [inner.name for inner in kind]
        rows = zip(*parts, strict=True) if parts else [()] * len(array)
        return _set_nulls([dict(zip(names, row, strict=True)) for row in rows], _null_mask(array))
    if types.is_fixed_size_list(kind):
        flat, size = _python_list_items(fixed_items(array), kind.value_field), kind.list_size
        lists = [flat[row * size : (row + 1) * size] for row in range(len(array))]
        return _set_nulls(lists, _null_mask(array))
    if (types.is_large_list(kind) or types.is_map(kind)) and len(array):
        offsets = view_numbers(array.offsets)
        items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        flat = _python_list_items(items, pa.field("", items.type))
        if types.is_map(kind):
            flat = [tuple(pair.values()) for pair in flat]
        lists = [flat[start:stop] for start, stop in pairwise((offsets - offsets[0]).tolist())]
        return _set_nulls(lists, _null_mask(array))
    if types.is_timestamp(kind) and kind.tz:
        return _local_times(array, time_zone(kind.tz, "A column"))
    try:
        return array.to_pylist()  # type: ignore[no-any-return]
    except (OverflowError, ValueError):
        if not types.is_temporal(kind):
            raise
    return list(map(_time, array))


def _python_list_items(array: pa.Array, field: pa.Field) -> list[Any]:
    if (dtype := numpy_dtype(field.type)) is None:
        return _python_values(array, field, in_list=True)
    numbers = view_numbers(array, field)
    return _set_nulls(list(numbers) if dtype.kind in "mM" else numbers.tolist(), _null_mask(array))


def time_zone(name: str, what: str) -> datetime.tzinfo:
    """Return a standard-library time zone. pyarrow's choice varies with installed packages."""
    if name in ("UTC", "Z"):
        return datetime.UTC
    if match := _OFFSET.fullmatch(name):
        offset = datetime.timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        return datetime.timezone(-offset if match[1] == "-" else offset)
    with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        return zoneinfo.ZoneInfo(name)
    raise ValueError(
        f"{what} has the time zone {show(name)}, which this machine does not know. Install the "
        "database of zones (pip install tzdata), or leave the column out with columns=."
    )


def _local_times(array: pa.Array, zone: datetime.tzinfo) -> list[Sample]:
    naive = array.view(pa.timestamp(array.type.unit))
    times = _python_values(naive, pa.field("", naive.type))
    for row, time in enumerate(times):
        if isinstance(time, datetime.datetime):
            try:
                times[row] = time.replace(tzinfo=datetime.UTC).astimezone(zone)
            except OverflowError:
                times[row] = np.datetime64(time, array.type.unit)
    return times


def _time(scalar: pa.Scalar) -> object:
    """Convert to a Python time, or to a NumPy one if it is out of range for `datetime`."""
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):
        kind = scalar.type
        unit: Any = getattr(kind, "unit", "D" if types.is_date32(kind) else "ms")
        is_instant = types.is_timestamp(kind) or types.is_date(kind)
        return (np.datetime64 if is_instant else np.timedelta64)(scalar.value, unit)
