"""A file's index: its columns, its blocks, and whatever its format needs to find the rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from samerun._storage.cache.store import Cache, Write
from samerun._storage.content import Content, unpack
from samerun._storage.file import File, LocalFile
from samerun._storage.limits import Limits

# Records whose first bytes lie in the same stretch of this size make a block. It is frozen.
BLOCK_BYTES = 16 << 20


class Block(NamedTuple):
    """Consecutive rows that are fetched and decoded together.

    `shuffle="blocks"` depends on the boundaries, so they may depend on nothing but the file.
    """

    rows: int
    start: int
    stop: int
    """Where it lies, in the format's own units; for records, in bytes."""
    size: int
    """About how many bytes it takes, decoded."""


class Index(NamedTuple):
    schema: pa.Schema
    """A field is `nullable` only if this file has, or may have, nulls in it."""
    blocks: list[Block]
    details: Mapping[str, Any] = {}
    """A little JSON that decoding needs. Bulk goes to `Indexing.write`."""


@dataclass(slots=True)
class Shard:
    """An indexed file. The fields after `file` are stored under their names."""

    file: File
    schema: pa.Schema
    blocks: list[Block]
    details: Mapping[str, Any]
    codec: str | None
    encoding: str | None
    """The encoding from which its text is converted to UTF-8, if any."""
    size: int
    """The size of its content, after decompression and conversion."""
    digest: str
    warnings: list[str]

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @property
    def is_converted(self) -> bool:
        """Whether its content is a decompressed or transcoded copy in the cache."""
        return bool(self.codec or self.encoding)

    @property
    def is_mapped(self) -> bool:
        """Whether its content is read through a map of the file itself."""
        return self.file.is_local and not self.is_converted

    def check_map(self) -> None:
        """Raise `ReadError` if the file is mapped and has changed."""
        if isinstance(self.file, LocalFile) and not (self.codec or self.encoding):
            self.file.check()


class OpenShard(NamedTuple):
    shard: Shard
    content: Content
    written: memoryview
    """What the format passed to `Indexing.write`."""

    def spans(self) -> NDArray[np.int64]:
        return spans_in(self.written)


def spans_in(written: memoryview) -> NDArray[np.int64]:
    """Return each record's start and stop, as an array of shape (rows, 2)."""
    return np.frombuffer(written, "<i8").reshape(-1, 2)


class Indexing:
    """The file that a format is indexing."""

    def __init__(self, file: File, codec: str | None, cache: Cache, limits: Limits, write: Write):
        self.location = file.location
        self.write = write
        """Adds bytes to the index. Record formats leave that to `add_records`."""
        self.warnings: list[str] = []
        """Shown after the file's location whenever it is read: "is not UTF-8, so ..."."""
        self.encoding: str | None = None
        self._unpack = functools.partial(unpack, file, codec, cache=cache, limits=limits)
        self.content = Content(file, self._unpack(None).data if codec else None)
        self.record_blocks: list[Block] = []
        """The blocks that `add_records` has made."""

    def transcode(self, encoding: str) -> None:
        """Convert `content` to UTF-8, now and whenever the file is read. A mark is kept."""
        self.encoding = encoding
        self.content = Content(self.content.file, self._unpack(encoding).data)

    def add_records(self, starts: ArrayLike, stops: ArrayLike) -> None:
        """Note where the next rows lie in `content`."""
        spans = np.stack([np.asarray(starts, "<i8"), np.asarray(stops, "<i8")], axis=1)
        if not len(spans):
            return
        self.write(spans)
        blocks = self.record_blocks
        for part in np.split(spans, np.flatnonzero(np.diff(spans[:, 0] // BLOCK_BYTES)) + 1):
            rows, start, stop = len(part), int(part[0, 0]), int(part[-1, 1])
            if blocks and blocks[-1].start // BLOCK_BYTES == start // BLOCK_BYTES:
                last = blocks.pop()
                rows, start = rows + last.rows, last.start
            blocks.append(Block(rows, start, stop, stop - start))
