"""What a format provides for `save`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO, ClassVar, NamedTuple

import pyarrow as pa
from pyarrow import types

from samerun._dataset.operations.saving.rows import Row, field_of
from samerun._sources.files.schema import is_list


class Columns(NamedTuple):
    """What all the rows have in common. Every shard is written with it."""

    schema: pa.Schema
    remarks: frozenset[str]
    """All that `Writer.survey` has returned."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled fixed-size list forgets that its items have no gaps.
        return _columns, (self.schema.serialize().to_pybytes(), self.remarks)


def _columns(schema: bytes, remarks: frozenset[str]) -> Columns:
    return Columns(pa.ipc.read_schema(pa.py_buffer(schema)), remarks)


class Writer(ABC):
    """Made before any sample is computed, so that is where a missing extra is refused."""

    suffix: ClassVar[str]

    def field_of(self, name: str, values: list[Any]) -> pa.Field:
        """Return the type of some of a column's values."""
        return field_of(name, values, name)

    def survey(self, rows: list[Row], schema: pa.Schema) -> set[str]:
        """Refuse early what the format cannot hold, and remark on what `write` must know."""
        return set()

    @abstractmethod
    def write(self, file: BinaryIO, groups: Iterator[list[Row]], columns: Columns, at: int) -> None:
        """Write a shard whose first row is number `at`. The bytes depend on nothing else."""


def customary(field: pa.Field, *, is_missable: bool = False) -> pa.Field:
    """Return a plain field as other readers expect it: with 32-bit offsets and no metadata.

    Lists that may be missing lose their fixed size, as in a batch. Parquet cannot read them back.
    """
    kind, is_missable = field.type, is_missable or field.nullable
    if is_list(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) and not is_missable else -1
        kind = pa.list_(customary(kind.value_field, is_missable=is_missable), size)
    elif types.is_struct(kind):
        kind = pa.struct(customary(member, is_missable=is_missable) for member in kind)
    else:
        kind = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)
    return pa.field(field.name, kind, field.nullable)
