"""What a format provides for `save`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, ClassVar, NamedTuple

import pyarrow as pa

from samerun._dataset.operations.saving.rows import Row, field_of, merged_schema

Groups = Iterator[list[Row]]  # a shard's rows, in groups that fit in memory


class SavedColumns(NamedTuple):
    """What is known of all the rows. Every shard is written with it."""

    schema: pa.Schema
    findings: frozenset[str] = frozenset()  # all that `ShardWriter.inspect` has returned

    def __reduce__(self) -> tuple[object, ...]:
        # A pickled fixed-size list forgets that its items are not nullable.
        return _unpickle_columns, (self.schema.serialize().to_pybytes(), self.findings)

    def after(self, earlier: SavedColumns | None) -> SavedColumns:
        """Return the columns of some earlier rows and of these together."""
        if earlier is None:
            return self
        schema = earlier.schema
        if not schema.equals(self.schema, check_metadata=True):
            schema = merged_schema(schema, self.schema)
        return SavedColumns(schema, earlier.findings | self.findings)


def _unpickle_columns(schema: bytes, findings: frozenset[str]) -> SavedColumns:
    return SavedColumns(pa.ipc.read_schema(pa.py_buffer(schema)), findings)


class ShardWriter(ABC):
    """One is made before any sample is computed, so `__init__` should refuse a missing extra."""

    suffix: ClassVar[str]

    def field_of(self, name: str, values: list[object]) -> pa.Field:
        """Return the type of some of a column's values."""
        return field_of(name, values, name)

    def inspect(self, rows: list[Row], schema: pa.Schema) -> frozenset[str]:
        """Refuse early what the format cannot hold, and return what `write` must know of it."""
        return frozenset()

    @abstractmethod
    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        """Write one shard. Its bytes must depend on the arguments alone."""
