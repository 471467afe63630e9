"""Parquet. A block is a row group, and only the wanted columns' bytes are fetched.

The index keeps the footer. Its statistics usually tell which columns have gaps; where they do not
and a batch's form depends on it, indexing reads that column.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from samerun._sources.sharded import schema as schemas
from samerun._sources.sharded.conform import as_plain
from samerun._sources.sharded.format import (
    BadRecordError,
    Block,
    Decoded,
    Index,
    Opened,
    TableFormat,
)
from samerun._sources.sharded.index import Indexing
from samerun._storage.content import Content
from samerun._storage.file import ReadError
from samerun._storage.limits import WAY_OUT, Limits

_MAGIC = b"PAR1"
_DAMAGE = (pa.ArrowException, OSError, UnicodeError, OverflowError)
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the rest take at least 8 bytes a value
_GAP_WORTH_READING = 4096


class Parquet(TableFormat):
    name = "parquet"

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(_MAGIC)

    def index_options(self) -> object:
        return self.options.columns

    def index(self, file: Indexing) -> Index:
        footer_bytes = _read_footer(file.content, self.options.limits)
        try:
            footer = _Footer(footer_bytes)
            wanted = [name for name in footer.leaves if self.options.wants(name)]
            blocks = [self._block(footer, group, wanted, file) for group in footer.groups()]
            fields = [self._field(footer, field, file.content) for field in footer.schema]
        except ReadError:
            raise
        except _DAMAGE as error:
            raise ValueError(
                f"{file.location} has a damaged or unsupported Parquet footer ({error}). "
                "Write it again, or leave it out."
            ) from None
        file.write(footer_bytes)
        return Index(pa.schema(fields), blocks)

    def decode(self, block: Block, file: Opened, schema: pa.Schema) -> Decoded:
        footer = _parsed(file.written.tobytes())
        names = [name for name in footer.leaves if name in set(schema.names)]
        if not names:
            return Decoded(pa.table({"": pa.nulls(block.rows)}))
        return Decoded(footer.read(file.content, block.start, names, self.options.limits))

    def _block(self, footer: _Footer, group: int, names: list[str], file: Indexing) -> Block:
        chunks = [chunk for name in names for chunk in footer.chunks(group, name)]
        rows = footer.metadata.row_group(group).num_rows
        if rows < 0 or any(0 <= chunk.num_values < rows for chunk in chunks):
            raise OSError(f"row group {group} claims {rows:,} rows")
        size = sum(
            max(
                chunk.total_uncompressed_size,
                chunk.num_values * _WIDTHS.get(chunk.physical_type, 8),
            )
            for chunk in chunks
        )
        self.options.limits.check_expanded(
            f"Row group {group} of {file.location}",
            min(sum(chunk.total_compressed_size for chunk in chunks), file.content.size),
            max(size, rows),
        )
        return Block(rows, group, group + 1, size)

    def _field(self, footer: _Footer, field: pa.Field, content: Content) -> pa.Field:
        """Return a field that is nullable only where this file may have gaps."""
        everywhere = pa.field(field.name, schemas.with_gaps(field.type))
        if not self.options.wants(field.name):
            return everywhere
        counts = set(footer.null_counts(field.name))
        if counts <= {0}:
            return _without_gaps(field)
        is_nested = types.is_struct(field.type) or types.is_fixed_size_list(field.type)
        dtype = schemas.numpy_dtype(field.type)
        if not is_nested and (dtype is None or dtype.kind == "f" or counts - {0, None}):
            return everywhere
        found = _without_gaps(field)
        for group in footer.groups():
            try:
                table = footer.read(content, group, [field.name], self.options.limits)
            except BadRecordError:
                continue  # Its rows fail when they are read.
            array = as_plain(table.column(0), everywhere.type)
            found = schemas.common_field(found, schemas.observed_field(field, array))
        return found


class _Footer:
    def __init__(self, stored: bytes) -> None:
        self.metadata = pq.read_metadata(pa.BufferReader(stored))
        written = self.metadata.schema.to_arrow_schema()
        self.schema = schemas.schema_of(written)
        self.leaves: dict[str, range] = {}
        """Parquet stores a nested column as several flat ones."""
        first = 0
        for name, field in zip(self.schema.names, written, strict=True):
            self.leaves[name] = range(first, first := first + _count_leaves(field.type))
        if first != self.metadata.num_columns:
            raise OSError("its columns do not match its schema")

    def groups(self) -> range:
        return range(self.metadata.num_row_groups)

    def chunks(self, group: int, name: str) -> list[Any]:
        row_group = self.metadata.row_group(group)
        return [row_group.column(leaf) for leaf in self.leaves[name]]

    def null_counts(self, name: str) -> Iterator[int | None]:
        for place, leaf in enumerate(self.leaves[name]):
            if self.metadata.schema.column(leaf).max_definition_level:
                for group in self.groups():
                    chunk = self.chunks(group, name)[place]
                    if chunk.num_values:
                        yield chunk.statistics.null_count if chunk.is_stats_set else None

    def read(self, content: Content, group: int, names: list[str], limits: Limits) -> pa.Table:
        chunks = {name: self.chunks(group, name) for name in names}
        fetched = _Fetched(content, [_extent(chunk) for each in chunks.values() for chunk in each])
        # Left as dictionaries, long values that repeat can be measured before they are written out.
        repeating = [
            self.leaves[name][0]
            for name, (chunk, *_) in chunks.items()
            if self.schema.field(name).type in (pa.large_string(), pa.large_binary())
            and chunk.has_dictionary_page
            and chunk.total_uncompressed_size * chunk.num_values > limits.expanded_bytes
            and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        ]
        try:
            reader = pq.ParquetFile(
                fetched,
                metadata=self.metadata,
                read_dictionary=repeating,
                pre_buffer=False,
                page_checksum_verification=True,
            ).reader
            leaves = [leaf for name in names for leaf in self.leaves[name]]
            table = reader.read_row_group(group, column_indices=leaves, use_threads=False)
            table.validate(full=True)
        except (ReadError, MemoryError):
            raise
        except _DAMAGE as error:
            raise BadRecordError(f"its row group, number {group}, is damaged ({error})") from None
        return table.rename_columns(names)


_parsed = functools.lru_cache(maxsize=8)(_Footer)


class _Fetched(io.RawIOBase):
    """A file of which some ranges are read ahead, with one request for neighbours."""

    def __init__(self, content: Content, extents: list[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(extents):
            if merged and start - merged[-1][1] <= _GAP_WORTH_READING:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._ranges = [(start, memoryview(content.read(start, stop))) for start, stop in merged]
        self._file = content.open()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> Any:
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


def _extent(chunk: Any) -> tuple[int, int]:
    start = chunk.data_page_offset
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
        start = chunk.dictionary_page_offset
    return start, start + chunk.total_compressed_size


def _count_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _without_gaps(field: pa.Field) -> pa.Field:
    kind = field.type
    if types.is_fixed_size_list(kind):
        kind = pa.list_(_without_gaps(kind.value_field), kind.list_size)
    elif types.is_struct(kind):
        kind = pa.struct(map(_without_gaps, kind))
    return pa.field(field.name, kind, types.is_null(kind))
