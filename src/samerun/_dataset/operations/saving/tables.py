"""Parquet shards with zstd and page checksums, and uncompressed Arrow ones that are read in place."""

from __future__ import annotations

from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from samerun._dataset.operations.saving.arrays import to_batch
from samerun._dataset.operations.saving.rows import UnfitError
from samerun._dataset.operations.saving.writer import (
    Groups,
    SavedColumns,
    ShardWriter,
    portable_field,
)


class ParquetWriter(ShardWriter):
    suffix = "parquet"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        schema = pa.schema(map(portable_field, columns.schema))
        for field in schema:
            if _has_empty_dict(field.type):
                problem = "Parquet cannot hold a dict that never has a key"
                raise UnfitError(field.name, problem, "Drop it in map(), or pass format='arrow'")
        with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
            for rows in groups:
                writer.write_batch(to_batch(rows, schema), row_group_size=len(rows))


def _has_empty_dict(kind: pa.DataType) -> bool:
    inner = [kind.field(i).type for i in range(kind.num_fields)]
    return any(map(_has_empty_dict, inner)) if inner else bool(pa.types.is_struct(kind))


class ArrowWriter(ShardWriter):
    suffix = "arrow"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        schema = pa.schema(map(portable_field, columns.schema))
        with pa.ipc.new_file(file, schema) as writer:
            for rows in groups:
                writer.write_batch(to_batch(rows, schema))
