"""Batches as tf.data elements, and the spec that they all fit.

A transform has no schema, so the spec comes from a few steps, read without moving the loader, and
from what files say of their columns. A later batch that does not fit is an error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from samerun._errors import show
from samerun._loader.core import LoaderCore
from samerun._loader.output import MarkedColumn, map_columns, mark_columns, native_array
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._samples.batches import NotByRowError
from samerun._samples.collate import is_tensor, rebuild
from samerun._sources.files import schema

_STEPS_TO_LOOK_AT = 4


class Elements:
    """Converts a loader's batches to tensors that all fit one `spec`.

    With `static_rows`, the spec gives the number of rows if every batch has the same. `batch_of`
    turns a step into the batch to convert, and its number of rows.
    """

    def __init__(
        self,
        core: LoaderCore,
        *,
        static_rows: bool = False,
        batch_of: Callable[[Step], tuple[object, int]] = lambda step: (step.batch, len(step.ids)),
    ) -> None:
        self._maker = core.reader.maker  # what made the batches, which says how to read their lists
        self._types: dict[str, TensorType] = {}
        start = core.cursor.committed
        *_, last = islice(core.schedule.numbers(start, ENDLESS), _STEPS_TO_LOOK_AT)
        steps = core.read_ahead(until=last + 1, allow_empty=True)
        examples = [batch_of(step) for step in steps if len(step.ids)]
        if not examples:  # This rank has no rows, so it looks at another's.
            real_rows = core.order.real_rows(core.schedule.locate(start)[1])
            examples = [(core.read_first_micro_batch(), min(core.micro_batch_size or 1, real_rows))]
        for batch, rows in examples:
            marked = self._marked(batch, rows)
            _walk(self._learn, marked)
        self._learn_from_files(core)
        is_fixed = core.order.last_batch != "keep" and not core.reader.skips_bad_rows
        if not (static_rows and is_fixed):
            for path, kind in self._types.items():
                shape = (None, *kind.shape[1:]) if kind.shape else ()
                self._types[path] = replace(kind, shape=shape)
        self.spec = _walk(lambda path, _: self._types[path].spec(), marked)
        self.example = examples[0]  # a batch and its number of rows, which is not 0

    def of(self, batch: object, rows: int) -> object:
        paths = []

        def convert(path: str, column: object) -> tf.Tensor:
            if path not in self._types:
                raise MisfitError("the first batches did not have it")
            paths.append(path)
            return to_tensor(column, self._types[path])

        element = _walk(convert, self._marked(batch, rows))
        if missing := self._types.keys() - paths:
            raise _refusal(min(missing), "a batch lacks it")
        return element

    def _marked(self, batch: Any, rows: int) -> object:
        with contextlib.suppress(NotByRowError):
            return mark_columns(batch, rows, self._maker)
        return _mark_leaves(batch)

    def _learn(self, path: str, column: object) -> None:
        kind = type_of(column)
        self._types[path] = self._types[path].merged(kind) if path in self._types else kind

    def _learn_from_files(self, core: LoaderCore) -> None:
        """Take from the files' schema the nulls and types that the first batches may not show."""
        if not core.reader.is_plain:
            return
        declared: dict[str, TensorType] = {}
        for source in core.reader.sources:
            for field in getattr(source, "fields", ()):
                path = f"[{field.name!r}]"
                is_list = (source.column_specs() or {}).get(field.name) is None
                if path in self._types and is_list and (kind := type_of_field(field)):
                    kind = kind if kind.dtype is not None else kind.merged(self._types[path])
                    declared[path] = declared.get(path, kind).merged(kind)
        self._types |= declared


def _mark_leaves(batch: object) -> object:
    if isinstance(batch, Mapping):
        return {key: _mark_leaves(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, list(map(_mark_leaves, batch)))
    return MarkedColumn(batch)


def _walk(function: Callable[[str, object], object], marked: object) -> object:
    def apply(path: str, column: object) -> object:
        try:
            return function(path, column)
        except MisfitError as error:
            raise _refusal(path, str(error)) from None

    return map_columns(apply, marked, list_type=tuple)  # tf.data takes a list for a tensor.


def _refusal(path: str, reason: str) -> ValueError:
    return ValueError(
        f"batch{path} does not fit a tf.data element: {reason}. In map(), give it one type of "
        "number or text and a value for each null, and make it a list if its shape varies; or "
        "leave it out."
    )


# One column as a tensor, whose type does not depend on the rows that it holds.


class MisfitError(ValueError):
    """A column has no tensor, or not the one that was promised."""


@dataclass(frozen=True)
class TensorType:
    """What the batches that have been seen tell of a column."""

    dtype: tf.DType | None = None  # None while no value has been seen
    shape: tuple[int | None, ...] = (None,)  # of the whole column; if it is ragged, all None
    is_ragged: bool = False
    has_nulls: bool = False
    """A missing row becomes an empty list. So rows that are no lists are each wrapped in one.

    Ragged rows are not, since Parquet's footers cannot tell a null from an empty list.
    """

    def spec(self) -> tf.TypeSpec:
        if self.dtype is None:
            raise MisfitError("it holds no value in the first batches, so its type is unknown")
        if self.is_ragged or self.has_nulls:
            axes = len(self.shape) + 1 if self.wraps_rows else len(self.shape)
            return tf.RaggedTensorSpec([None] * axes, self.dtype)
        return tf.TensorSpec(self.shape, self.dtype)

    def merged(self, other: TensorType) -> TensorType:
        has_nulls = self.has_nulls or other.has_nulls
        if self.dtype is None or other.dtype is None:
            known = other if self.dtype is None else self
            return replace(known, has_nulls=has_nulls and not known.holds_nan)
        if len(self.shape) != len(other.shape):
            raise MisfitError(f"it has {len(self.shape)} and then {len(other.shape)} dimensions")
        shape = tuple(a if a == b else None for a, b in zip(self.shape, other.shape, strict=True))
        dtype = self.dtype
        if dtype != other.dtype:
            if tf.string in (dtype, other.dtype):
                raise MisfitError("it holds both text and numbers")
            dtype = tf.as_dtype(np.promote_types(dtype.as_numpy_dtype, other.dtype.as_numpy_dtype))
        return TensorType(dtype, shape, self.is_ragged or other.is_ragged, has_nulls)

    @property
    def wraps_rows(self) -> bool:
        return self.has_nulls and not self.is_ragged

    @property
    def holds_nan(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating and len(self.shape) == 1


def type_of(column: object) -> TensorType:
    if not isinstance(column, list):
        array = _array(column)
        return TensorType(_dtype(array), array.shape)
    present = [row for row in column if row is not None]
    lengths, values = _flatten(present)
    dtype = _dtype(values) if len(values) else None
    shape = (None,) * (len(lengths) + 1)
    return TensorType(dtype, shape, bool(lengths), len(present) < len(column))


def type_of_field(field: pa.Field) -> TensorType | None:
    """Return what a file's Arrow field says of a column that batches hold as a list."""
    kind, depth = field.type, 0
    if schema.LABEL in (field.metadata or {}):
        return TensorType(has_nulls=field.nullable)
    while schema.is_list(kind):
        kind, depth = kind.value_type, depth + 1
    if schema.is_number(kind):
        dtype = tf.as_dtype(schema.numpy_dtype(kind))
    elif pa.types.is_large_string(kind) or pa.types.is_large_binary(kind):
        dtype = tf.string
    else:
        return None
    return TensorType(dtype, (None,) * (depth + 1), depth > 0, field.nullable)


def to_tensor(column: Any, kind: TensorType) -> tf.Tensor | tf.RaggedTensor:
    if not isinstance(column, list) and not (kind.is_ragged or kind.has_nulls):
        array = _array(column)
        if not tf.TensorShape(kind.shape).is_compatible_with(array.shape):
            raise MisfitError(f"it has the shape {array.shape}, after {kind.shape} at first")
        return _constant(array, kind.dtype)
    rows = list(column)
    is_present = np.array([row is not None for row in rows], bool)
    if kind.has_nulls or kind.is_ragged:
        rows = [row for row in rows if row is not None]
    elif not kind.holds_nan and not is_present.all():
        raise MisfitError("it has a missing value, after none in the first batches")
    lengths, values = _flatten(rows)
    depth = len(kind.shape) - 1
    if len(lengths) > depth or (len(values) and len(lengths) < depth):
        raise MisfitError(f"its rows have {len(lengths)} dimensions, after {depth} at first")
    flat = _constant(values, kind.dtype)
    lengths += [[]] * (depth - len(lengths))
    if kind.wraps_rows:
        lengths.insert(0, is_present)
    elif kind.is_ragged:
        outermost = np.zeros(len(is_present), np.int64)
        outermost[is_present] = lengths[0]
        lengths[0] = outermost
    if not lengths:
        return flat
    nested = [np.asarray(level, np.int64) for level in lengths]
    return tf.RaggedTensor.from_nested_row_lengths(flat, nested, validate=False)


def _flatten(rows: list[Any]) -> tuple[list[Any], NDArray[Any]]:
    """Return the lengths at each level of nested rows, and an array of the values in them."""
    lengths: list[Any] = []
    while rows and all(isinstance(row, list | tuple) for row in rows):
        lengths.append(list(map(len, rows)))
        rows = list(chain.from_iterable(rows))
    if rows and all(isinstance(row, np.ndarray) or is_tensor(row) for row in rows):
        arrays = list(map(_array, rows))
        if len({array.ndim for array in arrays}) > 1:
            raise MisfitError("its rows differ in their number of dimensions")
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), -1)
        for axis in range(shapes.shape[1]):
            lengths.append(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)))
        return lengths, np.concatenate([array.ravel() for array in arrays])
    if rows and all(isinstance(row, str | bytes) for row in rows):
        return lengths, np.array(rows, object)  # NumPy's own text drops trailing NULs.
    for row in rows:
        if not isinstance(row, int | float | complex | np.number | np.bool_ | None):
            raise MisfitError(f"no tensor can hold {show(row)} among its values")
    if any(row is None for row in rows):
        if not all(isinstance(row, float | np.floating | None) for row in rows):
            raise MisfitError("a value is missing inside one of its rows")
        rows = [np.nan if row is None else row for row in rows]
    if rows and all(type(row) is int for row in rows):  # NumPy would round huge ones to floats.
        return lengths, np.array(rows, np.uint64 if max(rows) >= 2**63 else np.int64)
    return lengths, np.array(rows)


def _array(value: object) -> NDArray[Any]:
    if np.ma.is_masked(value):
        raise MisfitError("it is a masked array")
    return native_array(value, tf.bfloat16.as_numpy_dtype)


def _dtype(array: NDArray[np.generic]) -> tf.DType:
    kind = array.dtype.kind
    if kind in "US" or (kind == "O" and all(isinstance(v, str | bytes) for v in array.flat)):
        return tf.string
    if kind in "biufc" or array.dtype.name == "bfloat16":
        return tf.as_dtype(array.dtype)
    raise MisfitError(f"no tensor can hold {show(array.flat[0] if array.size else array.dtype)}")


def _constant(array: NDArray[np.generic], dtype: tf.DType) -> tf.Tensor:
    """Convert to `dtype`, unless that would change a value."""
    if not array.size:
        return tf.zeros(array.shape, dtype)
    if (found := _dtype(array)) == dtype:
        return tf.constant(array, dtype)
    if tf.string not in (found, dtype):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype.as_numpy_dtype)
            copies = cast, cast.astype(array.dtype)
            if all(np.array_equal(each, array, equal_nan=True) for each in copies):
                return tf.constant(cast, dtype)
    raise MisfitError(f"it holds {found.name}, after {dtype.name} in the first batches")
