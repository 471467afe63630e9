"""Which JSON columns a decoded block can hold exactly, and how it holds them.

A *leaf* is a column of a batch that is not a dict of columns. A block has a column for each leaf.
Arrow keeps neither the order of an object's keys nor which of a list's floats were written as
integers, so it can hold no other objects and few other lists. Python would take as long to build
those from any stored form as from their text.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from samerun._sources.files.schema import array_spec, is_dict_of_columns

ITEMS = b"samerun.items"
"""In a list field's metadata, if its lists are short and have one of `ITEM_TYPES`: which."""
ITEM_TYPES = {str(kind).encode(): kind for kind in (pa.null(), pa.int64(), pa.large_string())}
_SCALARS = (pa.large_string(), pa.bool_(), pa.int64(), pa.float64(), pa.null())


def leaves_of(fields: Iterable[pa.Field]) -> Iterator[pa.Field]:
    for field in fields:
        yield from leaves_of(field.type) if is_dict_of_columns(field) else [field]


def nested(fields: Iterable[pa.Field], leaves: Iterator[Any]) -> dict[str, Any]:
    """Return the columns of `fields`, given those of their leaves."""
    return {
        field.name: nested(field.type, leaves) if is_dict_of_columns(field) else next(leaves)
        for field in fields
    }


def sample_type(field: pa.Field) -> pa.DataType | None:
    """Return the Arrow type that gives back a column's parsed values, or None if there is none."""
    if (item := ITEM_TYPES.get((field.metadata or {}).get(ITEMS, b""))) is not None:
        return pa.large_list(item)
    return field.type if field.type in _SCALARS else None


def stored_schema(schema: pa.Schema) -> pa.Schema | None:
    """Return a block's columns, with `schema` in the metadata, or None if a leaf has no type."""
    fields = []
    for i, leaf in enumerate(leaves_of(schema)):
        if (kind := leaf.type if array_spec(leaf) else sample_type(leaf)) is None:
            return None
        fields.append(pa.field(str(i), kind, leaf.nullable))
    return pa.schema(fields, {"rows": schema.serialize().to_pybytes()})


def schema_of_rows(stored: pa.Schema) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(stored.metadata[b"rows"]))
