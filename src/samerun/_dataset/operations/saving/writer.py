"""What a format provides for `save`, and the exact conversion to Arrow that all of them use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from samerun._dataset.operations.saving.rows import Row, UnfitError, field_of, merged_schema
from samerun._errors import show
from samerun._sources.files.schema import is_list, numpy_dtype

Groups = Iterator[list[Row]]  # a shard's rows, in groups that fit in memory
_MOST_US = 2**63 // 1000  # the microseconds that int64 nanoseconds can hold


class SavedColumns(NamedTuple):
    """What is known of all the rows. Every shard is written with it."""

    schema: pa.Schema
    findings: frozenset[str] = frozenset()  # all that `ShardWriter.inspect` has returned

    def __reduce__(self) -> tuple[object, ...]:
        # A pickled fixed-size list forgets that its items are not nullable.
        return _unpickle_columns, (self.schema.serialize().to_pybytes(), self.findings)

    def after(self, earlier: SavedColumns | None) -> SavedColumns:
        """Return the columns of some earlier rows and of these together."""
        if earlier is None:
            return self
        schema = earlier.schema
        if not schema.equals(self.schema, check_metadata=True):
            schema = merged_schema(schema, self.schema)
        return SavedColumns(schema, earlier.findings | self.findings)


def _unpickle_columns(schema: bytes, findings: frozenset[str]) -> SavedColumns:
    return SavedColumns(pa.ipc.read_schema(pa.py_buffer(schema)), findings)


class ShardWriter(ABC):
    """One is made before any sample is computed, so `__init__` should refuse a missing extra."""

    suffix: ClassVar[str]

    def field_of(self, name: str, values: list[object]) -> pa.Field:
        """Return the type of some of a column's values."""
        return field_of(name, values, name)

    def inspect(self, rows: list[Row], schema: pa.Schema) -> frozenset[str]:
        """Refuse early what the format cannot hold, and return what `write` must know of it."""
        return frozenset()

    @abstractmethod
    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        """Write one shard. Its bytes must depend on the arguments alone."""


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
    if is_list(kind):
        return _lists(values, kind, valid, path)
    if (dtype := numpy_dtype(kind)) is not None:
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
