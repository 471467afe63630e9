"""Parquet. A block is a row group, and only the wanted columns' bytes are fetched.

The index keeps the footer and a table of column chunks, whose statistics usually show which columns
have nulls. If they do not, and a batch's dtype depends on the answer, indexing reads that column.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import types

from samerun._sources.files import schema as schemas
from samerun._sources.files.conform import as_plain
from samerun._sources.files.format import BadRecordError, Block, Index, Indexing, OpenShard
from samerun._sources.files.tables import Decoded, TableFormat
from samerun._storage.content import Content
from samerun._storage.file import ReadError
from samerun._storage.limits import WAY_OUT, Limits

_MAGIC = b"PAR1"
_DAMAGE = (pa.ArrowException, OSError, UnicodeError, OverflowError)
# As nanoseconds, the dates in 9999 that Spark and Hive tables hold would wrap around.
_INT96 = {"coerce_int96_timestamp_unit": "us"}
_GAP_WORTH_READING = 4096  # unwanted bytes between two chunks that are fetched in one request

_CHUNK = np.dtype(
    [(name, "<i8") for name in ("rows", "values", "start", "stop", "size", "nulls", "repeats")]
)
"""A column chunk. `size` is about its decoded bytes. `nulls` is -1 if unknown. `repeats` is 1 if
its values can be read as a dictionary."""

_STRUCT, _LIST, _SET, _BINARY, _DOUBLE, _BYTE = 12, 9, 10, 8, 7, 3
_ROW_GROUPS = 4
_WIDTHS = {0: 1, 1: 4, 4: 4}  # boolean, int32 and float; the rest take at least 8 bytes a value
_DELTA_ENCODINGS = {5, 6, 7}

_Chunks = NDArray[np.void]
_Struct = dict[int, Any]
"""A Thrift struct's values, by the fields' numbers in `parquet.thrift`."""


class Parquet(TableFormat):
    name = "parquet"
    indexes_wanted_columns = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(_MAGIC)

    def index(self, file: Indexing) -> Index:
        footer_bytes = _read_footer(file.content, self.options.limits)
        try:
            footer = _Footer(footer_bytes)
            chunks = read_chunks(footer_bytes[len(_MAGIC) :], footer.metadata.num_columns)
            if len(chunks) != footer.metadata.num_row_groups:
                raise OSError("its row groups cannot be counted")
            wanted = footer.leaves_of([name for name in footer.leaves if self.options.wants(name)])
            blocks = [self._block(number, each, wanted, file) for number, each in enumerate(chunks)]
            fields = [self._field(footer, chunks, field, file.content) for field in footer.schema]
        except ReadError:
            raise
        except _DAMAGE as error:
            raise ValueError(
                f"{file.location} has a damaged or unsupported Parquet footer ({error}). "
                "Write it again, or leave it out."
            ) from None
        file.write(chunks.tobytes() + footer_bytes)
        return Index(pa.schema(fields), blocks, {"chunks": chunks.size})

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        chunks = np.frombuffer(file.written, _CHUNK, file.shard.details["chunks"])
        footer = _parsed(_FooterBytes(file.shard.file.key, file.written[chunks.nbytes :]))
        wanted = set(schema.names)
        if not (names := [name for name in footer.leaves if name in wanted]):
            return Decoded(pa.table({"": pa.nulls(block.rows)}))
        chunks = chunks.reshape(-1, footer.metadata.num_columns)
        return Decoded(footer.read(file.content, chunks, block.start, names, self.options.limits))

    def _block(self, group: int, chunks: _Chunks, wanted: list[int], file: Indexing) -> Block:
        rows, chunks = int(chunks["rows"][0]) if len(chunks) else 0, chunks[wanted]
        if rows < 0 or (chunks["values"] < rows).any():
            raise OSError(f"row group {group} claims {rows:,} rows")
        size = sum(chunks["size"].tolist())
        stored = min(sum((chunks["stop"] - chunks["start"]).tolist()), file.content.size)
        file.limits.check_expanded(f"Row group {group} of {file.location}", stored, max(size, rows))
        return Block(rows, group, group + 1, size)

    def _field(self, footer: _Footer, chunks: _Chunks, field: pa.Field, file: Content) -> pa.Field:
        """Return a field that is nullable only where this file may have nulls."""
        everywhere = pa.field(field.name, schemas.with_nulls(field.type))
        if not self.options.wants(field.name):
            return everywhere
        leaves = [i for i in footer.leaves[field.name] if footer.column(i).max_definition_level]
        counts = set(chunks["nulls"][:, leaves].ravel().tolist())
        if counts <= {0}:
            return schemas.without_nulls(field)
        is_nested = types.is_struct(field.type) or types.is_fixed_size_list(field.type)
        dtype = schemas.numpy_dtype(field.type)
        if not is_nested and (dtype is None or dtype.kind == "f" or max(counts) > 0):
            return everywhere
        found = schemas.without_nulls(field)
        for group in range(len(chunks)):
            try:
                table = footer.read(file, chunks, group, [field.name], self.options.limits)
            except BadRecordError:
                continue  # Its rows fail when they are read.
            array = as_plain(table.column(0), everywhere.type)
            found = schemas.common_field(found, schemas.observed_field(field, array))
        return found


class _Footer:
    def __init__(self, stored: bytes) -> None:
        file = pq.ParquetFile(pa.BufferReader(stored), **_INT96)
        self.metadata, written = file.metadata, file.schema_arrow
        self.schema, self.column = schemas.schema_of(written), self.metadata.schema.column
        self.leaves: dict[str, range] = {}
        """For each column, the numbers of the flat (leaf) columns in which Parquet stores it."""
        first = 0
        for name, field in zip(self.schema.names, written, strict=True):
            self.leaves[name] = range(first, first + _count_leaves(field.type))
            first = self.leaves[name].stop
        if first != self.metadata.num_columns:
            raise OSError("its columns do not match its schema")

    def leaves_of(self, names: list[str]) -> list[int]:
        return [leaf for name in names for leaf in self.leaves[name]]

    def read(
        self, content: Content, chunks: _Chunks, group: int, names: list[str], limits: Limits
    ) -> pa.Table:
        leaves, chunks = self.leaves_of(names), chunks[group]
        fetched = _PrefetchedFile(content, chunks[leaves][["start", "stop"]].tolist())
        # Read long, repeated values as dictionaries, so their size is checked before they expand.
        most = chunks["repeats"] * chunks["size"].astype(float) * chunks["values"]
        large = [leaf for leaf in leaves if most[leaf] > limits.expanded_bytes]
        repeating = [leaf for leaf in large if self.column(leaf).physical_type == "BYTE_ARRAY"]
        try:
            reader = pq.ParquetFile(
                fetched,
                metadata=self.metadata,
                read_dictionary=repeating,
                pre_buffer=False,
                page_checksum_verification=True,
                **_INT96,
            ).reader
            table = reader.read_row_group(group, column_indices=leaves, use_threads=False)
            table.validate(full=True)
        except (ReadError, MemoryError):
            raise
        except _DAMAGE as error:
            raise BadRecordError(f"its row group, number {group}, is damaged ({error})") from None
        return table.rename_columns(names)


@dataclasses.dataclass(frozen=True)
class _FooterBytes:
    """A footer, compared by its file's key: hashing a long one for each row group would be slow."""

    key: str
    footer: memoryview = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _parsed(stored: _FooterBytes) -> _Footer:
    return _Footer(stored.footer.tobytes())


class _PrefetchedFile:
    """A file object that reads some ranges ahead, with one request for ranges that are close."""

    closed = False

    def __init__(self, content: Content, extents: list[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(extents):
            if merged and start - merged[-1][1] <= _GAP_WORTH_READING:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._ranges = [(start, memoryview(content.read(start, stop))) for start, stop in merged]
        self._file = content.open()
        self.seek, self.tell = self._file.seek, self._file.tell

    def read(self, size: int = -1) -> bytes | memoryview | None:
        position = self._file.tell()
        for start, view in self._ranges:
            if start <= position <= position + size <= start + len(view):
                self._file.seek(position + size)
                return view[position - start : position - start + size]
        return self._file.read(size)


def _read_footer(content: Content, limits: Limits) -> bytes:
    tail = content.read(max(0, content.size - 8), content.size)
    size = int.from_bytes(tail[:4], "little")
    location = content.file.location
    if tail[4:] == b"PARE":
        raise ValueError(f"{location} is an encrypted Parquet file. Decrypt it first.")
    if tail[4:] != _MAGIC or size + 12 > content.size:
        raise ValueError(
            f"{location} does not end with a Parquet footer: it is cut off, still being written, "
            "or of another format. Copy it again, or pass its format=."
        )
    if size > limits.record_bytes:
        raise ValueError(f"{location} has a footer of {size:,} bytes, past the limit. {WAY_OUT}")
    return _MAGIC + content.read(content.size - 8 - size, content.size)


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def read_chunks(footer: bytes, leaves: int) -> _Chunks:
    """Return a `_CHUNK` for each row group and flat column, or raise OSError.

    pyarrow exposes the same metadata, but aborts the whole process on some damaged footers. A
    footer is Thrift's compact encoding of the structs in parquet-format's `parquet.thrift`.
    """
    try:
        groups = _thrift_struct(footer, 0, is_footer=True)[0].get(_ROW_GROUPS, [])
        return np.array(groups, _CHUNK).reshape(len(groups), leaves)
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError, AttributeError):
        raise OSError("its row groups do not match its schema") from None


def _chunks_of(group: _Struct) -> _Chunks:
    """Return a `_CHUNK` for each `ColumnMetaData` of a `RowGroup`."""
    chunks = []
    for meta in (column[3] for column in group[1]):
        values, start, dictionary = meta[5], meta[9], meta.get(11, 0)
        if dictionary > 0 and (dictionary < start or not start):
            start = dictionary
        size = max(meta[6], values * _WIDTHS.get(meta[1], 8))
        nulls = meta.get(12, {}).get(3, -1) if values else 0
        # Some writers give no offset for the dictionary, but all name its encoding.
        repeats = not {2, 8}.isdisjoint(meta[2]) and _DELTA_ENCODINGS.isdisjoint(meta[2])
        chunks.append((group[3], values, start, start + meta[7], size, nulls, repeats))
    return np.array(chunks, _CHUNK)


def _thrift_struct(data: bytes, at: int, is_footer: bool = False) -> tuple[_Struct, int]:
    """Return a struct and where it ends. Row groups become chunks at once, to save memory."""
    fields: _Struct = {}
    number = 0
    while header := data[at]:
        kind, at = header & 15, at + 1
        if header > 15:
            number += header >> 4
        else:
            number, at = _thrift_value(data, at, 4)
        if 3 < kind < 7 and (byte := data[at]) < 128:  # Most fields are small integers.
            fields[number], at = (byte >> 1) ^ -(byte & 1), at + 1
        elif is_footer and number == _ROW_GROUPS and kind == _LIST:
            fields[number], at = _thrift_list(data, at, of_groups=True)
        elif kind > 2:  # A boolean's value is its kind.
            fields[number], at = _thrift_value(data, at, kind)
    return fields, at + 1


def _thrift_list(data: bytes, at: int, of_groups: bool = False) -> tuple[list[object], int]:
    count, kind, at = data[at] >> 4, data[at] & 15, at + 1
    if count == 15:
        count, at = _varint(data, at)
    if count > len(data) - at:
        raise ValueError
    items: list[object] = []
    for _ in range(count):
        value, at = _thrift_value(data, at, kind)
        items.append(_chunks_of(value) if of_groups else value)
    return items, at


def _thrift_value(data: bytes, at: int, kind: int) -> tuple[Any, int]:
    if 3 < kind < 7:
        number, at = _varint(data, at)
        return (number >> 1) ^ -(number & 1), at
    if kind == _STRUCT:
        return _thrift_struct(data, at)
    if kind == _BINARY:
        size, at = _varint(data, at)
        return None, at + size
    if kind in (_LIST, _SET):
        return _thrift_list(data, at)
    if kind <= _BYTE or kind == _DOUBLE:
        return None, at + (8 if kind == _DOUBLE else 1)
    raise ValueError


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) > 127:
        number |= (byte & 127) << shift
        shift, at = shift + 7, at + 1
        if shift > 63:
            raise ValueError
    return number | byte << shift, at + 1
