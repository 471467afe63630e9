"""Giving a file's decoded columns the data set's types, without losing a value."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from samerun._errors import show
from samerun._sources.sharded.schema import describe, with_gaps


def conform(table: pa.Table | pa.RecordBatch, schema: pa.Schema, location: str) -> list[pa.Array]:
    """Return one array for each field. A column that the table lacks is all gaps."""
    places = {name: place for place, name in enumerate(table.schema.names)}
    arrays = []
    for field in schema:
        kind = with_gaps(field.type)
        if field.name not in places:
            arrays.append(pa.nulls(table.num_rows, kind))
            continue
        try:
            arrays.append(as_plain(table.column(places[field.name]), kind))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"The column {field.name!r} of {location} does not fit {describe(field)}, which "
                f"it is in the data set as a whole: {show(str(error))}. Leave it out with "
                "columns=, or read the files apart."
            ) from None
    return arrays


def as_plain(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """Return a column as one array of a plain type."""
    if isinstance(column, pa.ChunkedArray):
        chunks = [as_plain(chunk, kind) for chunk in column.chunks] or [pa.nulls(0, kind)]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if column.type == kind:
        return column
    if isinstance(column, pa.ExtensionArray):
        return as_plain(column.storage, kind)
    if types.is_null(column.type):
        return pa.nulls(len(column), kind)
    if types.is_run_end_encoded(column.type):
        return as_plain(pc.run_end_decode(column), kind)
    if types.is_dictionary(column.type):
        return as_plain(column.dictionary, kind).take(column.indices)
    return column.cast(kind)


def expanded_size(table: pa.Table | pa.RecordBatch) -> int:
    """Return about how many bytes a table takes once its dictionaries are written out."""
    size: int = table.get_total_buffer_size()
    for column in table.columns:
        for chunk in getattr(column, "chunks", [column]):
            if types.is_dictionary(chunk.type) and _is_text(chunk.dictionary.type):
                size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    return size


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
