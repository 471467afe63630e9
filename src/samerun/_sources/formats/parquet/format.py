"""Parquet. A block is a row group, and only the wanted columns' bytes are fetched.

The index keeps the footer and a table of column chunks, whose statistics usually show which columns
have nulls. If they do not, and a batch's dtype depends on the answer, indexing reads that column.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._sources.files import schema as schemas
from samerun._sources.files.conform import as_plain
from samerun._sources.files.format import BadRecordError, Block, Index, Indexing, OpenShard
from samerun._sources.files.tables import DecodedInParts, TableFormat
from samerun._sources.formats.parquet.footer import DAMAGE, MAGIC, Footer, read_footer
from samerun._sources.formats.parquet.row_groups import RowGroup
from samerun._sources.formats.parquet.thrift import CHUNK, Chunks, read_chunks
from samerun._storage.content import Content
from samerun._storage.file import ReadError


class Parquet(TableFormat):
    name = "parquet"
    indexes_wanted_columns = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def index(self, file: Indexing) -> Index:
        stored = read_footer(file.content, self.options.limits)
        try:
            footer = Footer(stored)
            metadata, columns = footer.file.metadata, footer.columns
            chunks = read_chunks(stored[len(MAGIC) :], metadata.num_columns)
            if len(chunks) != metadata.num_row_groups:
                raise OSError("its row groups cannot be counted")
            wanted = columns.leaves_of(list(filter(self.options.wants, columns.leaves)))
            blocks = [self._block(number, each, wanted, file) for number, each in enumerate(chunks)]
            fields = self._fields(footer, chunks, file.content)
        except ReadError:
            raise
        except DAMAGE as error:
            raise ValueError(
                f"{file.location} has a damaged or unsupported Parquet footer ({error}). "
                "Write it again, or leave it out."
            ) from None
        file.write(chunks.tobytes() + stored)
        return Index(pa.schema(fields), blocks, {"chunks": chunks.size})

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> DecodedInParts:
        chunks = np.frombuffer(file.written, CHUNK, file.shard.details["chunks"])
        content, wanted = file.content, set(schema.names)
        if content.is_in_memory and len(file.shard.blocks) == 1:
            footer = Footer(content.view(0, content.size), has_rows=True)
        else:
            footer = _parsed(_FooterBytes(file.shard.file.key, file.written[chunks.nbytes :]))
        if not (names := [name for name in footer.columns.leaves if name in wanted]):
            return DecodedInParts(iter([pa.table({"": pa.nulls(block.rows)})]))
        own = chunks.reshape(-1, footer.file.metadata.num_columns)[block.start]
        return RowGroup(footer, block.start, own, names).read(content, self.options.limits)

    def _block(self, group: int, chunks: Chunks, wanted: list[int], file: Indexing) -> Block:
        every = chunks.tolist()
        rows, size, stored = every[0][0] if every else 0, 0, 0
        if rows < 0 or any(every[leaf][1] < rows for leaf in wanted):
            raise OSError(f"row group {group} claims {rows:,} rows")
        for leaf in wanted:
            _, _, start, stop, decoded, _, _ = every[leaf]
            size, stored = size + decoded, stored + stop - start
        stored = min(stored, file.content.size)
        file.limits.check_expanded(f"Row group {group} of {file.location}", stored, max(size, rows))
        return Block(rows, group, group + 1, size)

    def _fields(self, footer: Footer, chunks: Chunks, file: Content) -> list[pa.Field]:
        """Return fields that are nullable only where this file may have nulls."""
        columns = footer.columns
        fields, nulls = list(columns.with_nulls), chunks["nulls"].T.tolist()
        for i, (name, leaves) in enumerate(columns.leaves.items()):
            if not self.options.wants(name):
                continue
            counts = {n for leaf in leaves if columns.is_optional[leaf] for n in nulls[leaf]}
            if counts <= {0}:
                fields[i] = columns.without_nulls[i]
                continue
            field = columns.fields[i]
            is_nested = types.is_struct(field.type) or types.is_fixed_size_list(field.type)
            dtype = schemas.numpy_dtype(field.type)
            if not is_nested and (dtype is None or dtype.kind == "f" or max(counts) > 0):
                continue
            kind, fields[i] = fields[i].type, columns.without_nulls[i]
            for number, own in enumerate(chunks):
                with contextlib.suppress(BadRecordError):  # Its rows fail when they are read.
                    found, group = fields[i], RowGroup(footer, number, own, [name])
                    for table in group.read(file, self.options.limits).tables:
                        observed = schemas.observed_field(field, as_plain(table.column(0), kind))
                        found = schemas.common_field(found, observed)
                    fields[i] = found
        return fields


@dataclasses.dataclass(frozen=True)
class _FooterBytes:
    """A footer, compared by its file's key: hashing a long one for each row group would be slow."""

    key: str
    footer: memoryview = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _parsed(stored: _FooterBytes) -> Footer:
    return Footer(stored.footer.tobytes())
