"""A data set's columns, as an Arrow schema in which `nullable` means that nulls do occur.

Types are *plain*: without dictionaries, views and Arrow's other encodings. Every file contributes,
so a column's type does not depend on which rows share a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._sources.base import ArraySpec

LABEL = b"samerun.type"
"""In a field's metadata, names a type that Arrow lacks, such as "image"."""

SAVED = b"samerun.saved"
"""In a field's metadata, says how `Dataset.save` stored a column in a format without its type."""

Merge = Callable[[pa.Field, pa.Field], "pa.Field | None"]


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Return the type of the values, without the ways in which Arrow can encode them."""
    if isinstance(kind, pa.FixedShapeTensorType) and kind.shape:
        nested = plain_type(kind.value_type)
        for axis in reversed(kind.permutation or range(len(kind.shape))):
            nested = pa.list_(nested, kind.shape[axis])
        return nested
    if isinstance(kind, pa.Bool8Type):
        return pa.bool_()
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_field(kind.value_field).with_name("item"), kind.list_size)
    if types.is_map(kind):
        key, item = plain_type(kind.key_type), plain_type(kind.item_type)
        return pa.map_(with_nulls(key), with_nulls(item))
    if is_list(kind):
        return pa.large_list(with_nulls(plain_type(kind.value_type)))
    if types.is_struct(kind):
        return pa.struct(map(pa.Field.with_name, map(plain_field, kind), member_names(kind)))
    return kind


def member_names(kind: pa.StructType) -> list[str]:
    """Return a struct's names, numbered if they repeat, so that a dict can hold all its values."""
    names = [field.name for field in kind]
    return names if len(set(names)) == len(names) else unique_names(names)


def plain_field(field: pa.Field) -> pa.Field:
    # Drop the file's metadata, which could hold a `LABEL` key or name a stripped extension type.
    return pa.field(field.name, plain_type(field.type), field.nullable)


def with_nulls(kind: pa.DataType) -> pa.DataType:
    """Return a plain type that allows nulls everywhere, as Arrow arrays of it do."""
    if types.is_fixed_size_list(kind):
        return pa.list_(with_nulls(kind.value_type), kind.list_size)
    if types.is_struct(kind):
        return pa.struct([(field.name, with_nulls(field.type)) for field in kind])
    return kind


def without_nulls(field: pa.Field) -> pa.Field:
    """Return a plain field that allows no nulls, except in ragged lists."""
    kind = field.type
    if types.is_fixed_size_list(kind):
        kind = pa.list_(without_nulls(kind.value_field), kind.list_size)
    elif types.is_struct(kind):
        kind = pa.struct(map(without_nulls, kind))
    return pa.field(field.name, kind, types.is_null(kind), field.metadata)


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not types.is_map(kind)


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def numpy_dtype(kind: pa.DataType) -> np.dtype[Any] | None:
    """Return the dtype of a number, or of a time that is too fine for Python's classes."""
    if types.is_boolean(kind):
        return np.dtype(bool)
    if is_number(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.bit_width // 8}")
    if getattr(kind, "unit", None) == "ns":
        return np.dtype("M8[ns]" if types.is_timestamp(kind) else "m8[ns]")
    return None


def is_dict_of_columns(field: pa.Field) -> bool:
    """Return whether a batch holds this column as a dict with a column for each member."""
    return bool(types.is_struct(field.type) and field.type.num_fields and not field.nullable)


def array_spec(field: pa.Field) -> ArraySpec | None:
    """Return a row's dtype and shape, if a batch holds this column as an array."""
    if types.is_fixed_size_list(field.type):
        item = field.type.value_field
        inner = None if field.nullable or item.nullable else array_spec(item)
        return None if inner is None else (inner[0], (field.type.list_size, *inner[1]))
    dtype = numpy_dtype(field.type)
    return None if dtype is None or (field.nullable and dtype.kind != "f") else (dtype, ())


def observed_field(field: pa.Field, array: pa.Array) -> pa.Field:
    """Return a plain field that is nullable just where `array`, of its type, has nulls."""
    kind = field.type
    if types.is_fixed_size_list(kind):
        kind = pa.list_(observed_field(kind.value_field, array.flatten()), kind.list_size)
    elif types.is_struct(kind):
        kind = pa.struct(map(observed_field, kind, array.flatten()))
    return pa.field(field.name, kind, array.null_count > 0 or types.is_null(kind), field.metadata)


def common_field(a: pa.Field, b: pa.Field, inner: Merge | None = None) -> pa.Field | None:
    """Return a plain field that holds `a` and `b`, or None. `inner` merges nested fields."""
    if types.is_null(a.type) or types.is_null(b.type):
        return (b if types.is_null(a.type) else a).with_nullable(True)
    kind = _common_type(a.type, b.type, inner or common_field)
    return None if kind is None else pa.field(a.name, kind, a.nullable or b.nullable, a.metadata)


def _common_type(a: pa.DataType, b: pa.DataType, merge: Merge) -> pa.DataType | None:
    if a == b:
        return a
    if is_list(a) and is_list(b):
        if (item := merge(a.value_field, b.value_field)) is None:
            return None
        sizes = {getattr(a, "list_size", None), getattr(b, "list_size", None)}
        is_fixed = len(sizes) == 1 and None not in sizes
        return pa.list_(item, a.list_size) if is_fixed else pa.large_list(with_nulls(item.type))
    if types.is_struct(a) and types.is_struct(b):
        fields = {field.name: field.with_nullable(True) for field in [*a, *b]}
        fields |= {f.name: merge(f, b[f.name]) for f in a if b.get_field_index(f.name) >= 0}
        return None if any(f is None for f in fields.values()) else pa.struct(fields.values())
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in (a, b)):
        dtype = np.promote_types(numpy_dtype(a) or float, numpy_dtype(b) or float)
        is_lossy = dtype.kind == "f" and types.is_integer(a) and types.is_integer(b)
        return None if is_lossy else pa.from_numpy_dtype(dtype)
    if types.is_timestamp(a) and types.is_timestamp(b) and a.tz == b.tz:
        return max(a, b, key=lambda kind: ("s", "ms", "us", "ns").index(kind.unit))
    return None


def describe(field: pa.Field) -> str:
    """Name a column's type for people.

    >>> describe(pa.field("x", pa.list_(pa.float32(), 3)))
    'list of 3 float32'
    """
    kind = field.type
    if label := (field.metadata or {}).get(LABEL):
        return str(label.decode())
    if types.is_map(kind):
        return f"map of {describe(kind.key_field)} to {describe(kind.item_field)}"
    if is_list(kind):
        size = f"{kind.list_size} " if types.is_fixed_size_list(kind) else ""
        return f"list of {size}{describe(kind.value_field)}"
    if types.is_struct(kind):
        return "{" + ", ".join(f"{inner.name}: {describe(inner)}" for inner in kind) + "}"
    names = {"large_string": "text", "large_binary": "bytes", "null": "empty"}
    return str(numpy_dtype(kind)) if is_number(kind) else names.get(str(kind), str(kind))


def nullable_parts(field: pa.Field) -> list[str]:
    """Name the parts of a column that have nulls. Ragged lists always allow them inside."""
    kind = field.type
    parts = [field.name] if field.nullable else []
    if types.is_struct(kind) or types.is_fixed_size_list(kind):
        for i in range(kind.num_fields):
            parts += [f"{field.name}.{part}" for part in nullable_parts(kind.field(i))]
    return parts


def unique_names(names: Sequence[str]) -> list[str]:
    """Name unnamed columns by their position, and number the repeats.

    >>> unique_names(["a", "", "a", "a_2"])
    ['a', 'f1', 'a_3', 'a_2']
    """
    taken, unique = set(names), dict[str, None]()
    numbers: dict[str, int] = {}
    for position, given in enumerate(names):
        name = stem = given or f"f{position}"
        while name in unique or (name != given and name in taken):
            numbers[stem] = numbers.get(stem, 1) + 1
            name = f"{stem}_{numbers[stem]}"
        unique[name] = None
    return list(unique)


def saved_schema(note: bytes) -> pa.Schema | None:
    """Parse the schema that `Dataset.save` stores in a shard, or return None for other bytes."""
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(note))
    except (pa.ArrowException, OSError, ValueError):
        return None
    return schema if len(schema) and all(map(is_saved, schema)) else None


def is_saved(field: pa.Field) -> bool:
    return SAVED in (field.metadata or {})


def common_saved_field(a: pa.Field, b: pa.Field) -> pa.Field | None:
    """Return `common_field(a, b)` if `Dataset.save` stored both the same way, or else None."""
    is_alike = a.metadata == b.metadata and with_nulls(a.type) == with_nulls(b.type)
    is_either_empty = types.is_null(a.type) or types.is_null(b.type)
    return common_field(a, b) if is_alike or is_either_empty else None


def schema_of(fields: Iterable[pa.Field]) -> pa.Schema:
    """Return a schema of plain types and unique names, without the writer's metadata."""
    plain = list(map(plain_field, fields))
    return pa.schema(map(pa.Field.with_name, plain, unique_names([field.name for field in plain])))
