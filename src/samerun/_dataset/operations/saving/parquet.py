"""Parquet shards, compressed with zstd and with page checksums. A group is a row group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from samerun._dataset.operations.saving.arrays import to_batch
from samerun._dataset.operations.saving.rows import Row, UnfitError
from samerun._dataset.operations.saving.writer import Columns, Writer, customary


class Parquet(Writer):
    suffix = "parquet"

    def write(self, file: BinaryIO, groups: Iterator[list[Row]], columns: Columns, at: int) -> None:
        schema = pa.schema(map(customary, columns.schema))
        for field in schema:
            if _has_empty_dict(field.type):
                problem = "Parquet cannot hold a dict that never has a key"
                raise UnfitError(field.name, problem, "Drop it in map(), or pass format='arrow'")
        with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
            for rows in groups:
                writer.write_batch(to_batch(rows, schema), row_group_size=len(rows))


def _has_empty_dict(kind: pa.DataType) -> bool:
    inner = [kind.field(place).type for place in range(kind.num_fields)]
    return any(map(_has_empty_dict, inner)) if inner else bool(pa.types.is_struct(kind))
