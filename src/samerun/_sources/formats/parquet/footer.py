"""A file's footer as pyarrow parses it, and the columns that it describes."""

from __future__ import annotations

from collections import deque
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from samerun._sources.files import schema as schemas
from samerun._storage.content import Content
from samerun._storage.limits import WAY_OUT, Limits

MAGIC = b"PAR1"
DAMAGE = (pa.ArrowException, OSError, UnicodeError, OverflowError)


def read_footer(content: Content, limits: Limits) -> bytes:
    """Return a file's footer, as a Parquet file of its own."""
    tail = content.read(max(0, content.size - 8), content.size)
    size = int.from_bytes(tail[:4], "little")
    location = content.file.location
    if tail[4:] == b"PARE":
        raise ValueError(f"{location} is an encrypted Parquet file. Decrypt it first.")
    if tail[4:] != MAGIC or size + 12 > content.size:
        raise ValueError(
            f"{location} does not end with a Parquet footer: it is cut off, still being written, "
            "or of another format. Copy it again, or pass its format=."
        )
    if size > limits.record_bytes:
        raise ValueError(f"{location} has a footer of {size:,} bytes, past the limit. {WAY_OUT}")
    return MAGIC + content.read(content.size - 8 - size, content.size)


def open_parquet(source: object, **options: Any) -> pq.ParquetReader:
    reader = pq.ParquetReader()  # `ParquetFile` takes half as long again to open a small file.
    reader.open(
        source,
        pre_buffer=False,
        arrow_extensions_enabled=True,
        page_checksum_verification=True,
        # As nanoseconds, the dates in 9999 that Spark and Hive tables hold would wrap around.
        coerce_int96_timestamp_unit="us",
        **options,
    )
    return reader


class Columns:
    """A file's columns, and the flat columns, or *leaves*, in which Parquet stores them."""

    def __init__(self, stored: pq.ParquetSchema, written: pa.Schema) -> None:
        self.stored, self.written = stored, written
        self.leaves: dict[str, range] = {}
        """The numbers of each column's leaves."""
        schema, first = schemas.schema_of(written), 0
        for name, field in zip(schema.names, written, strict=True):
            self.leaves[name] = range(first, first + _count_leaves(field.type))
            first = self.leaves[name].stop
        if first != len(stored):
            raise OSError("its columns do not match its schema")
        self.are_names_kept = schema.names == written.names
        leaves = list(map(stored.column, range(first)))
        self.is_optional = [leaf.max_definition_level > 0 for leaf in leaves]
        self.is_in_list = [leaf.max_repetition_level > 0 for leaf in leaves]
        self.is_text = [leaf.physical_type == "BYTE_ARRAY" for leaf in leaves]
        self.fields = list(schema)
        self.with_nulls = [pa.field(f.name, schemas.with_nulls(f.type)) for f in self.fields]
        self.without_nulls = list(map(schemas.without_nulls, self.fields))

    def leaves_of(self, names: list[str]) -> list[int]:
        return [leaf for name in names for leaf in self.leaves[name]]


# The files of a data set mostly have equal columns, which take longer to work out than to compare.
_recent: deque[Columns] = deque(maxlen=4)


class Footer:
    """Parses a footer, or with `has_rows`, a whole file that only one thread will read."""

    def __init__(self, stored: bytes | memoryview, *, has_rows: bool = False) -> None:
        self.file, self.has_rows = open_parquet(pa.BufferReader(stored)), has_rows
        self.columns = _columns_of(self.file)


def _columns_of(file: pq.ParquetReader) -> Columns:
    stored, written = file.metadata.schema, file.schema_arrow
    for known in list(_recent):
        if known.stored.equals(stored) and known.written.equals(written):
            return known
    _recent.appendleft(columns := Columns(stored, written))
    return columns


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1
