"""`ShardWriter`, the interface of `save()`'s formats, and the Parquet and Arrow writers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, ClassVar, NamedTuple

import pyarrow as pa
from pyarrow import types

from samerun._dataset.operations.saving.rows import (
    Row,
    UnfitError,
    field_of,
    merged_schema,
    to_array,
)
from samerun._sources.files.schema import is_list

Groups = Iterator[list[Row]]  # a shard's rows, in groups that fit in memory


class SavedColumns(NamedTuple):
    """The schema and format-specific findings of all rows. Every shard is written with these."""

    schema: pa.Schema
    findings: frozenset[str] = frozenset()  # all that `ShardWriter.inspect` has returned

    def __reduce__(self) -> tuple[object, ...]:
        # A pickled fixed-size list forgets that its items are not nullable.
        return _unpickle_columns, (self.schema.serialize().to_pybytes(), self.findings)

    def after(self, earlier: SavedColumns | None) -> SavedColumns:
        """Return the result of merging these columns into those of `earlier` rows."""
        if earlier is None:
            return self
        schema = earlier.schema
        if not schema.equals(self.schema, check_metadata=True):
            schema = merged_schema(schema, self.schema)
        return SavedColumns(schema, earlier.findings | self.findings)


def _unpickle_columns(schema: bytes, findings: frozenset[str]) -> SavedColumns:
    return SavedColumns(pa.ipc.read_schema(pa.py_buffer(schema)), findings)


class ShardWriter(ABC):
    """Writes one format. Built before any work, so `__init__` should check its dependencies."""

    suffix: ClassVar[str]

    def field_of(self, name: str, values: list[object]) -> pa.Field:
        return field_of(name, values, name)

    def inspect(self, rows: list[Row], schema: pa.Schema) -> frozenset[str]:
        """Raise for rows that the format cannot hold. The result goes into `columns.findings`."""
        return frozenset()

    @abstractmethod
    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        """Write one shard. Its bytes must depend on the arguments alone."""


class ParquetWriter(ShardWriter):
    suffix = "parquet"

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        import pyarrow.parquet as pq  # The other formats do not need it.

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
    suffix = "arrow"  # Its shards are not compressed, so they can be read in place.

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
