"""Casting a file's decoded columns to the data set's plain types, without losing a value.

`expanded_size` predicts the memory needed: dictionary and run-end encodings can expand a lot.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from samerun._errors import show
from samerun._sources.files.columns import as_indices, bitmap, fixed_items, view_numbers
from samerun._sources.files.schema import describe, is_list, member_names, plain_type, with_nulls

Numbers = NDArray[Any]


def conform(table: pa.Table | pa.RecordBatch, schema: pa.Schema, location: str) -> list[pa.Array]:
    """Return one array for each field. A column that the table lacks is all nulls."""
    positions = {name: i for i, name in enumerate(table.schema.names)}
    arrays = []
    for field in schema:
        kind = with_nulls(field.type)
        if field.name not in positions:
            arrays.append(pa.nulls(table.num_rows, kind))
            continue
        try:
            arrays.append(as_plain(table.column(positions[field.name]), kind))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"The column {field.name!r} of {location} does not fit {describe(field)}, which "
                f"it is in the data set as a whole: {show(str(error))}. Leave it out with "
                "columns=, or read the files apart."
            ) from None
    return arrays


def joined(tables: list[pa.Table | pa.RecordBatch]) -> pa.Table | pa.RecordBatch:
    """Return tables of one schema end to end. Each column is one array, unless it is encoded."""
    if len(tables) == 1:
        return tables[0]
    table = pa.concat_tables(
        each if isinstance(each, pa.Table) else pa.Table.from_batches([each]) for each in tables
    )
    columns = [c if _is_encoded(c.type) else c.combine_chunks() for c in table.columns]
    return pa.table(columns, table.column_names)


def _is_encoded(kind: pa.DataType) -> bool:
    views = pa.ListViewType, pa.LargeListViewType
    if isinstance(kind, (pa.DictionaryType, pa.RunEndEncodedType, pa.BaseExtensionType, *views)):
        return True
    return any(_is_encoded(kind.field(i).type) for i in range(kind.num_fields))


def as_plain(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """Return a column as one array of a plain type."""
    if isinstance(column, pa.ChunkedArray):
        chunks = [as_plain(chunk, kind) for chunk in column.chunks] or [pa.nulls(0, kind)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if column.type == kind:
        return column
    if types.is_null(column.type) or not len(column):
        return pa.nulls(len(column), kind)
    if isinstance(column.type, pa.FixedShapeTensorType) and column.type.shape:
        return as_plain(_nested_tensors(column), kind)
    if isinstance(column, pa.ExtensionArray):
        is_flag = isinstance(column.type, pa.Bool8Type)
        return as_plain(column.storage.cast(pa.bool_()) if is_flag else column.storage, kind)
    if types.is_run_end_encoded(column.type):
        runs, lengths = _runs(column)
        return as_plain(runs, kind).take(as_indices(np.repeat(np.arange(len(runs)), lengths)))
    if types.is_dictionary(column.type):
        return as_plain(column.dictionary, kind).take(column.indices)
    # Arrow's own casts support few nested encodings, and misread list views.
    if types.is_struct(column.type) and types.is_struct(kind):
        members = dict(zip(member_names(column.type), _members(column), strict=True))
        absent = pa.nulls(len(column))
        parts = [as_plain(members.get(field.name, absent), field.type) for field in kind]
        return _nested_like(column, kind, parts)
    if types.is_fixed_size_list(column.type) and types.is_fixed_size_list(kind):
        if column.type.list_size == kind.list_size:
            return _nested_like(column, kind, [as_plain(fixed_items(column), kind.value_type)])
    elif (is_list(column.type) and types.is_large_list(kind)) or (
        types.is_map(column.type) and types.is_map(kind)
    ):
        return _as_ragged(column, kind)
    return column.cast(kind)


def _as_ragged(column: pa.Array, kind: pa.DataType) -> pa.Array:
    items, starts, sizes = _spans(column)
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    if types.is_map(kind):
        pair = [as_plain(items.field(0), kind.key_type), as_plain(items.field(1), kind.item_type)]
        items = _nested_like(items, kind.field(0).type, pair)
        return _nested_like(column, kind, [items], pa.py_buffer(offsets.astype(np.int32)))
    items = as_plain(items, kind.value_type)
    if not np.array_equal(starts, offsets[:-1]):
        shifts = np.repeat(starts - offsets[:-1], sizes)
        items = items.take(as_indices(shifts + np.arange(offsets[-1])))
    return _nested_like(column, kind, [items], pa.py_buffer(offsets))


def _nested_tensors(column: pa.Array) -> pa.Array:
    """Return tensors as lists of lists, with their axes in the order that readers see."""
    shape, order, rows = column.type.shape, column.type.permutation, len(column)
    kind = with_nulls(plain_type(column.type))
    levels = [kind]
    for _ in shape:
        levels.append(levels[-1].value_type)
    array = as_plain(fixed_items(column.storage), levels.pop())
    if order:
        stored = np.arange(len(array)).reshape(rows, *shape)
        array = array.take(as_indices(stored.transpose(0, *(axis + 1 for axis in order)).ravel()))
    counts = np.cumprod([rows] + [level.list_size for level in levels]).tolist()
    for level, count in zip(levels[:0:-1], counts[-2:0:-1], strict=True):
        array = pa.Array.from_buffers(level, count, [None], children=[array])
    return _nested_like(column.storage, kind, [array])


def _nested_like(
    column: pa.Array, kind: pa.DataType, parts: list[pa.Array], *buffers: pa.Buffer
) -> pa.Array:
    """Return a nested array with the length and the nulls of `column`."""
    valid = bitmap(_is_valid(column)) if column.null_count else None
    return pa.Array.from_buffers(kind, len(column), [valid, *buffers], children=parts)


def _members(column: pa.StructArray) -> list[pa.Array]:
    # Not flatten(), which cannot hand the struct's nulls down to run-end encoded members.
    return [column.field(i) for i in range(column.type.num_fields)]


def _spans(column: pa.Array) -> tuple[pa.Array, Numbers, Numbers]:
    """Return the items of any kind of list, and each row's start and size among them."""
    if types.is_fixed_size_list(column.type):
        size, rows = column.type.list_size, len(column)
        return fixed_items(column), np.arange(rows) * size, np.full(rows, size)
    offsets = view_numbers(column.offsets).astype(np.int64)
    if isinstance(column, pa.ListViewArray | pa.LargeListViewArray):
        return column.values, offsets, view_numbers(column.sizes) * _is_valid(column)
    items = column.values.slice(offsets[0], offsets[-1] - offsets[0])
    return items, offsets[:-1] - offsets[0], np.diff(offsets)


def _runs(column: pa.RunEndEncodedArray) -> tuple[pa.Array, Numbers]:
    """Return the value and the length of each run."""
    ends = view_numbers(column.run_ends).astype(np.int64) - column.offset
    return column.values.slice(0, len(ends)), np.diff(ends.clip(0, len(column)), prepend=0)


def _is_valid(array: pa.Array) -> NDArray[np.bool_]:
    return view_numbers(pc.is_valid(array))


def expanded_size(table: pa.Table | pa.RecordBatch) -> int:
    """Return about how many bytes a table takes once its encodings are written out."""
    chunks = [chunk for column in table.columns for chunk in getattr(column, "chunks", [column])]
    return int(sum(_expanded_bytes(chunk, None) for chunk in chunks))


def _expanded_bytes(array: pa.Array, times: Numbers | None) -> float:
    """Return an array's expanded bytes. `times` says how often each row is repeated, if at all."""
    array = getattr(array, "storage", array)
    kind, rows = array.type, len(array)
    if not rows:
        return 0.0
    count = float(rows if times is None else times.sum())
    if types.is_fixed_size_list(kind) and times is None:
        return count / 8 + _expanded_bytes(fixed_items(array), None)
    if types.is_struct(kind):
        return count / 8 + sum(_expanded_bytes(member, times) for member in _members(array))
    if types.is_run_end_encoded(kind):
        runs, lengths = _runs(array)
        if times is not None:
            lengths = np.diff(np.append(0, times.cumsum())[lengths.cumsum()], prepend=0)
        return 8 * count + _expanded_bytes(runs, lengths.astype(float))
    if types.is_dictionary(kind) or is_list(kind) or types.is_map(kind):
        return 8 * count + _size_of_items(array, times)
    if plain_type(kind) not in (pa.large_string(), pa.large_binary()):
        is_sized = types.is_primitive(kind) or types.is_decimal(kind)
        return count * kind.bit_width / 8 if is_sized and not types.is_null(kind) else count
    if types.is_string_view(kind) or types.is_binary_view(kind):
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * rows, 16 * array.offset)[::4]
    else:
        lengths = view_numbers(pc.binary_length(array))
    if array.null_count:
        lengths = lengths * _is_valid(array)
    return 8 * count + float(lengths.sum(dtype=float) if times is None else (lengths * times).sum())


def _size_of_items(array: pa.Array, times: Numbers | None) -> float:
    """Return the expanded bytes of a list array's items, or of a dictionary array's values."""
    is_dictionary = types.is_dictionary(array.type)
    items, starts, sizes = (array.dictionary, None, None) if is_dictionary else _spans(array)
    is_view = isinstance(array, pa.ListViewArray | pa.LargeListViewArray)
    if times is None and not is_dictionary and not is_view:
        return _expanded_bytes(items, None)
    weights = np.ones(len(array)) if times is None else times
    # Null and run-end arrays store no bytes per item, so there may be too many items to weigh.
    if len(items) > 8 * items.get_total_buffer_size() + (1 << 20):
        return _expanded_bytes(items, None) * float(weights.sum())
    if starts is None or sizes is None:
        is_valid = _is_valid(array.indices)
        indices = view_numbers(array.indices)[is_valid].astype(np.int64)
        return _expanded_bytes(items, np.bincount(indices, weights[is_valid], len(items)))
    starts = np.where(sizes, starts, 0)
    opened, closed = (np.bincount(at, weights, len(items) + 1) for at in (starts, starts + sizes))
    return _expanded_bytes(items, (opened - closed).cumsum()[:-1])
