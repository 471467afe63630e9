"""Finding the lines of UTF-8 text, a chunk at a time however long they are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._sources.files.encodings import chunk_bytes
from samerun._sources.files.index import Indexing
from samerun._storage.content import Content
from samerun._storage.limits import Limits

Positions = NDArray[np.int64]

_LF, _CR = b"\n\r"
# How much of a file shows whether a lone CR ends lines. Rows depend on it, so it is frozen.
_STYLE_BYTES = 1 << 20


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


def check_index(file: Indexing, rows: int, limits: Limits) -> None:
    """Count the index against the expansion limit: an empty line takes 16 times its size there."""
    limits.check_expanded(file.location, file.content.file.size, 16 * rows)


def _has_cr_lines(content: Content, start: int) -> bool:
    """Return whether a lone CR ends a line. Among LFs it must not shift all later rows."""
    for chunk in content.chunks(start, _STYLE_BYTES):
        if _CR in chunk:
            return chunk.count(b"\r") - chunk.count(b"\r\n") > chunk.count(b"\n")
        if _LF in chunk:
            break
    return False
