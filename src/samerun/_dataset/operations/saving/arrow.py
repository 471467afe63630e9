"""Arrow IPC files, uncompressed so that they are read in place. A group is a record batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from samerun._dataset.operations.saving.arrays import to_batch
from samerun._dataset.operations.saving.rows import Row
from samerun._dataset.operations.saving.writer import Columns, Writer, customary


class Arrow(Writer):
    suffix = "arrow"

    def write(self, file: BinaryIO, groups: Iterator[list[Row]], columns: Columns, at: int) -> None:
        schema = pa.schema(map(customary, columns.schema))
        with pa.ipc.new_file(file, schema) as writer:
            for rows in groups:
                writer.write_batch(to_batch(rows, schema))
