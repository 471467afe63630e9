"""Parquet shards, with zstd and page checksums, and uncompressed Arrow ones, read in place."""

from __future__ import annotations

from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from samerun._dataset.operations.saving.rows import Row, UnfitError, to_array
from samerun._dataset.operations.saving.writer import Groups, SavedColumns, ShardWriter
from samerun._sources.files.schema import is_list


class ParquetWriter(ShardWriter):
    suffix = "parquet"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        schema = pa.schema(map(_portable, columns.schema))
        for field in schema:
            if _has_empty_dict(field.type):
                problem = "Parquet cannot hold a dict that never has a key"
                raise UnfitError(field.name, problem, "Drop it in map(), or pass format='arrow'")
        with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
            for rows in groups:
                writer.write_batch(_to_batch(rows, schema), row_group_size=len(rows))


def _has_empty_dict(kind: pa.DataType) -> bool:
    inner = [kind.field(i).type for i in range(kind.num_fields)]
    return any(map(_has_empty_dict, inner)) if inner else bool(types.is_struct(kind))


class ArrowWriter(ShardWriter):
    suffix = "arrow"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        schema = pa.schema(map(_portable, columns.schema))
        with pa.ipc.new_file(file, schema) as writer:
            for rows in groups:
                writer.write_batch(_to_batch(rows, schema))


def _to_batch(rows: list[Row], schema: pa.Schema) -> pa.RecordBatch:
    arrays = [to_array([row.get(f.name) for row in rows], f.type, f.name) for f in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _portable(field: pa.Field, *, may_be_null: bool = False) -> pa.Field:
    """Return the field as other readers expect it: with 32-bit offsets and no metadata.

    Lists that may be null lose their fixed size, as in a batch, or Parquet could not read them.
    """
    kind, may_be_null = field.type, may_be_null or field.nullable
    if is_list(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) and not may_be_null else -1
        kind = pa.list_(_portable(kind.value_field, may_be_null=may_be_null), size)
    elif types.is_struct(kind):
        kind = pa.struct(_portable(member, may_be_null=may_be_null) for member in kind)
    else:
        kind = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)
    return pa.field(field.name, kind, field.nullable)
