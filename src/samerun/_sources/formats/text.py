"""Text files, in which each line is a row. `find_lines` reads in chunks, however long a line is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._samples.types import Sample
from samerun._sources.files.encodings import NOT_UTF8, chunk_bytes, head_text, prepare_text
from samerun._sources.files.format import BadRecordError, Index, Indexing
from samerun._sources.files.records import RecordFormat
from samerun._storage.content import Content

Positions = NDArray[np.int64]

_LF, _CR = b"\n\r"
# How much of a file shows whether a lone CR ends lines. Rows depend on it, so it is frozen.
_STYLE_BYTES = 1 << 20


class Text(RecordFormat):
    name = "text"
    takes = ("encoding",)
    grows_at_its_end = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return bool(head_text(head))

    def index(self, file: Indexing) -> Index:
        start = prepare_text(file, self.options.encoding)
        for lines in find_lines(file.content, start):
            file.add_lines(lines.starts, lines.stops)
        return Index(pa.schema([pa.field("text", pa.large_string(), False)]), file.record_blocks)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        try:
            return {"text": [str(record, "utf-8") for record in records]}
        except UnicodeDecodeError:
            raise BadRecordError(NOT_UTF8) from None


class Spans(NamedTuple):
    """The records that end in a chunk. Only the first can start before it."""

    chunk: bytes
    base: int
    """The chunk's offset in the content. `starts` and `stops` are offsets in the content too."""
    starts: Positions
    stops: Positions

    def only(self, which: slice | NDArray[np.bool_]) -> Spans:
        return self._replace(starts=self.starts[which], stops=self.stops[which])


def find_lines(content: Content, start: int) -> Iterator[Spans]:
    """Yield every line from `start` on, without its ending. The last one needs none."""
    has_cr_lines, size = _has_cr_lines(content, start), chunk_bytes(content)
    line_start, before = start, 0
    for base in range(start, content.size, size):
        chunk = content.read(base, base + size + 1)  # One more byte tells CR from CRLF.
        data = np.frombuffer(chunk, np.uint8)
        is_end = data == _LF
        if has_cr_lines:
            is_end |= (data == _CR) & ~np.append(is_end[1:], False)
        ends = np.flatnonzero(is_end[:size])
        if len(ends):
            is_crlf = (np.where(ends > 0, data[ends - 1], before) == _CR) & (data[ends] == _LF)
            starts = np.concatenate([[line_start], ends[:-1] + (base + 1)])
            yield Spans(chunk, base, starts, ends + base - is_crlf)
            line_start = base + int(ends[-1]) + 1
        before = int(data[:size][-1])
    if line_start < content.size:
        yield Spans(b"", content.size, np.array([line_start]), np.array([content.size]))


def _has_cr_lines(content: Content, start: int) -> bool:
    """Return whether lone CRs end lines. A stray CR in a file of LFs must not shift later rows."""
    for chunk in content.chunks(start, _STYLE_BYTES):
        if _CR in chunk:
            return chunk.count(b"\r") - chunk.count(b"\r\n") > chunk.count(b"\n")
        if _LF in chunk:
            break
    return False
