"""Decoding a row group, in batches of rows if it is large.

pyarrow holds a page of each column while it reads, so beyond the batch, memory depends on how the
file was written. The headers of the first pages tell that, and how far a dictionary can expand.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from samerun._sources.files.columns import view_numbers
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.tables import SEGMENT_BYTES, DecodedInParts
from samerun._sources.formats.parquet.footer import DAMAGE, Footer, open_parquet
from samerun._sources.formats.parquet.thrift import PAGE_HEAD_BYTES, Chunks, read_page
from samerun._storage.content import CHUNK_BYTES, Content
from samerun._storage.file import LocalFile, ReadError
from samerun._storage.limits import Limits

_GAP_WORTH_READING = 4096  # unwanted bytes between two chunks that are fetched in one request
_MOST_AT_ONCE = SEGMENT_BYTES * 3 // 2
_USUAL_PAGE_BYTES, _LOCAL_READ_BYTES = 1 << 20, 1 << 16
# Rows that vary in size are read in batches this much smaller, in case the long ones lie together.
_MOST_UNEVEN = 16
_ROWS_TO_PEEK = 32

_Read = Callable[[int, int], bytes]
_Tables = Iterator[pa.Table | pa.RecordBatch]


class RowGroup:
    """Some columns of one row group. `chunks` has those of all its columns."""

    def __init__(self, footer: Footer, number: int, chunks: Chunks, names: list[str]) -> None:
        self._footer, self._number, self._names, columns = footer, number, names, footer.columns
        self._leaves, every = columns.leaves_of(names), chunks.tolist()
        self._chunks = [every[leaf] for leaf in self._leaves]
        self._rows = self._batch_rows = every[0][0]
        self._as_dictionaries: list[int] = []
        self._page_bytes = 0

    def read(self, content: Content, limits: Limits) -> DecodedInParts:
        most = sum(values * size for _, values, _, _, size, _, _ in self._chunks)
        if self._footer.has_rows and most <= _MOST_AT_ONCE:
            return DecodedInParts(self._tables(None, 0))
        extents = [(start, stop) for _, _, start, stop, *_ in self._chunks]
        is_streamed = sum(stop - start for start, stop in extents) > _MOST_AT_ONCE
        source: object = None
        local, read_bytes = None, 0  # Without a size, each chunk is read whole.
        if content.is_in_memory:
            source = pa.BufferReader(content.view(0, content.size))
        elif isinstance(content.file, LocalFile):
            local, read_bytes = content.file, _LOCAL_READ_BYTES * is_streamed
        else:
            ahead = [(a, b) for a, b in extents if b - a <= CHUNK_BYTES or not is_streamed]
            source, read_bytes = _PrefetchedFile(content, ahead), CHUNK_BYTES * is_streamed
        read = source.read_range if isinstance(source, _PrefetchedFile) else content.read
        allowed = limits.most_expanded(content.file.size)
        is_large = self._plan(read, source or content.open(), allowed) > _MOST_AT_ONCE
        # A page is held as it is stored, decompressed, and if it is a dictionary, decoded.
        buffer_bytes = 3 * self._page_bytes + 1 if is_large else 0
        tables = self._of_local(local, read_bytes) if local else self._tables(source, read_bytes)
        return DecodedInParts(tables, buffer_bytes)

    def _plan(self, read: _Read, source: object, allowed: int) -> int:
        """Choose the rows of a batch, and return about how many bytes all the rows take."""
        columns, chunks = self._footer.columns, list(zip(self._leaves, self._chunks, strict=True))
        allowed //= max(sum(columns.is_text[leaf] for leaf in self._leaves), 1)
        total, batch_bytes = 0, SEGMENT_BYTES
        if any(columns.is_in_list[leaf] or columns.is_text[leaf] for leaf in self._leaves):
            batch_bytes //= _MOST_UNEVEN
        # Batches end at the footer's count of rows, and so would hide that it is too low.
        may_be_cut = all(columns.is_in_list[leaf] or chunk[1] == chunk[0] for leaf, chunk in chunks)
        for leaf, (rows, values, start, stop, size, _, repeats) in chunks:
            page, count = size, 0
            may_expand = repeats and columns.is_text[leaf] and size * values > _MOST_AT_ONCE
            if may_expand or size > CHUNK_BYTES:
                page, count = read_page(read(start, start + PAGE_HEAD_BYTES))
            self._page_bytes += min(max(page, _USUAL_PAGE_BYTES), size)
            if may_expand:
                # No value is longer than the dictionary, so this many rows stay within the limit.
                safe_rows = allowed * rows // (max(page if count else size, 1) * values)
                # One row of a list may hold every value. But a dictionary that is huge even as it
                # is stored would take several times its size to measure, or to read as it is.
                is_huge = count and min(page, stop - start) > SEGMENT_BYTES
                if columns.is_in_list[leaf] and safe_rows < rows and not is_huge:
                    safe_rows = rows * (values * self._longest(source, leaf, count) <= allowed)
                likely = max(size, values * page // count if count else 0)
                if safe_rows and may_be_cut and likely <= allowed:
                    size, self._batch_rows = likely, min(self._batch_rows, safe_rows)
                else:  # Its size is then checked before it expands.
                    self._as_dictionaries.append(leaf)
                    batch_bytes += size  # Each batch copies the dictionary.
                    self._page_bytes += size
            total += size
        if total > _MOST_AT_ONCE and may_be_cut:
            self._batch_rows = min(self._batch_rows, max(self._rows * batch_bytes // total, 1))
        return total

    def _longest(self, source: object, leaf: int, count: int) -> float:
        """Return the bytes of the longest of the `count` values in a dictionary."""
        options = {"read_dictionary": [leaf], "buffer_size": _USUAL_PAGE_BYTES}
        with contextlib.suppress(*DAMAGE):  # Decoding reports it.
            file = open_parquet(source, metadata=self._footer.file.metadata, **options)
            for batch in file.iter_batches(_ROWS_TO_PEEK, [self._number], [leaf], False):
                array = batch.column(0)
                while array.type.num_fields:
                    array = array.field(0) if isinstance(array, pa.StructArray) else array.values
                if not count or not isinstance(array, pa.DictionaryArray):
                    break
                if len(array.dictionary) >= count:  # It is empty until a row has a value.
                    return int(view_numbers(pc.binary_length(array.dictionary)).max())
        return math.inf

    def _of_local(self, file: LocalFile, read_bytes: int) -> _Tables:
        """Let pyarrow read a file itself, which needs neither the GIL nor a copy in Python."""
        try:
            file.check()
            # Not mapped: reading a map of a file that is being overwritten kills the process.
            with pa.OSFile(os.fsencode(file.location)) as source:
                for table in self._tables(source, read_bytes):
                    file.check()
                    yield table
                    del table
        except BadRecordError:
            file.check()
            raise
        except ReadError:
            raise
        except OSError as error:
            raise file.read_error(error) from error

    def _tables(self, source: object, read_bytes: int) -> _Tables:
        """Read from `source`, or if it is None, from the file that the footer has open."""
        group, options = self._number, {"column_indices": self._leaves, "use_threads": False}
        try:
            file, is_named = self._footer.file, self._footer.columns.are_names_kept
            if source is not None:
                buffers = {"read_dictionary": self._as_dictionaries, "buffer_size": read_bytes}
                file = open_parquet(source, metadata=file.metadata, **buffers)
            if self._batch_rows < self._rows:
                tables = file.iter_batches(self._batch_rows, [group], **options)
            else:
                tables = [file.read_row_group(group, **options)]
            for table in tables:
                table.validate(full=True)
                yield table if is_named else table.rename_columns(self._names)
                del table
        except (ReadError, MemoryError):
            raise
        except DAMAGE as error:
            if getattr(error, "errno", None):  # The system failed: the file may be sound.
                raise
            raise BadRecordError(f"its row group, number {group}, is damaged ({error})") from None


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

    def read_range(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return bytes(self.read(stop - start) or b"")
