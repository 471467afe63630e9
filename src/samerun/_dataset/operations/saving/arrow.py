"""Arrow IPC files, uncompressed so that they are read in place. A group of rows is a batch."""

from __future__ import annotations

from typing import BinaryIO

import pyarrow as pa

from samerun._dataset.operations.saving.arrays import to_batch
from samerun._dataset.operations.saving.writer import (
    Groups,
    SavedColumns,
    ShardWriter,
    portable_field,
)


class ArrowWriter(ShardWriter):
    suffix = "arrow"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        schema = pa.schema(map(portable_field, columns.schema))
        with pa.ipc.new_file(file, schema) as writer:
            for rows in groups:
                writer.write_batch(to_batch(rows, schema))
