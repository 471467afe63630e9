"""What a file format provides.

Every format implements `Format`. Most do so through `IndexedFormat`: they *index* each file once,
and later turn its bytes into rows in one of two ways. A `RecordFormat` parses just the records
that a batch needs. A `TableFormat` decodes whole blocks, which the cache keeps. Either kind knows
nothing of caches, URLs or compression.

Indexing raises ValueError for a file whose rows cannot be counted. A row that can be counted but
not decoded must neither fail indexing nor affect the columns' types: it fails when it is read.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from samerun._sources.files import schema as schemas
from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource
from samerun._storage.cache.store import Cache, Write
from samerun._storage.content import Content, compression_of, unpack
from samerun._storage.file import File, LocalFile
from samerun._storage.limits import WAY_OUT, Limits
from samerun._storage.sizes import show_size

HEAD_BYTES = 4096
# Records that start in the same aligned range of this size make a block. The size is frozen.
BLOCK_BYTES = 16 << 20


class Block(NamedTuple):
    """Consecutive rows that are fetched and decoded together.

    The order of `shuffle="blocks"` depends on block boundaries, so only the file may decide them.
    """

    rows: int
    start: int
    stop: int
    """`start` and `stop` are in the format's own units: bytes for records, or row groups, say."""
    size: int
    """About how many bytes the decoded block takes."""


class Index(NamedTuple):
    schema: pa.Schema
    """A field is `nullable` only if this file has, or may have, nulls in it."""
    blocks: list[Block]
    details: Mapping[str, Any] = {}
    """Small JSON values that decoding needs. Large data goes to `Indexing.write`."""


@dataclass(slots=True, eq=False)
class Bundle:
    """Consecutive small local files that share cache entries, which cost more than their rows."""

    files: list[File]
    key: str
    """The key of the entry that holds their indexes."""


@dataclass(slots=True)
class Shard:
    """An indexed file. The fields from `schema` on are keys in the stored index: keep the names."""

    file: File
    bundle: Bundle | None
    place: int
    """Its number in the bundle."""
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
        """Return each record's start and stop, as an array of shape (rows, 2)."""
        return np.frombuffer(self.written, "<i8").reshape(-1, 2)


class Indexing:
    """The file that a format is indexing."""

    def __init__(
        self, stored: Content, codec: str | None, cache: Cache, limits: Limits, write: Write
    ) -> None:
        file, self.stored, self.codec = stored.file, stored, codec
        self.location, self.limits, self.line_count = file.location, limits, 0
        self.write = write
        """Adds bytes to the index. Record formats leave that to `add_records`."""
        self.warnings: list[str] = []
        """Shown after the file's location whenever it is read: "is not UTF-8, so ..."."""
        self.encoding: str | None = None
        self._unpack = functools.partial(unpack, file, codec, cache=cache, limits=limits)
        self.content = Content(file, self._unpack(None).data) if codec else stored
        self.record_blocks: list[Block] = []
        """The blocks that `add_records` has made."""

    def transcode(self, encoding: str) -> None:
        """Convert `content` to UTF-8, now and on every later read. A byte-order mark is kept."""
        self.encoding = encoding
        self.content = Content(self.content.file, self._unpack(encoding).data)

    def check_expanded(self, what: str, size: int) -> None:
        self.limits.check_expanded(what, self.content.file.size, size)

    def add_lines(self, starts: NDArray[np.int64], stops: NDArray[np.int64]) -> None:
        """Call `add_records`, but refuse rows so short and many that the index passes the limit."""
        self.line_count += len(starts)
        self.check_expanded(self.location, 16 * self.line_count)
        self.add_records(starts, stops)

    def add_records(self, starts: ArrayLike, stops: ArrayLike) -> None:
        """Note where the next rows lie in `content`."""
        spans = np.ascontiguousarray(np.array([starts, stops], "<i8").T)
        if not len(spans):
            return
        self.write(spans)
        blocks, parts = self.record_blocks, [spans]
        if spans[-1, 0] >= BLOCK_BYTES:
            parts = np.split(spans, np.flatnonzero(np.diff(spans[:, 0] // BLOCK_BYTES)) + 1)
        for part in parts:
            rows, start, stop = len(part), int(part[0, 0]), int(part[-1, 1])
            if blocks and blocks[-1].start // BLOCK_BYTES == start // BLOCK_BYTES:
                last = blocks.pop()
                rows, start = rows + last.rows, last.start
            blocks.append(Block(rows, start, stop, stop - start))


class BadRecordError(Exception):
    """Bytes that were read in full cannot be decoded. The message says why, without a period."""


def too_large(size: int, limits: Limits) -> str:
    """Return the reason to report for a record that is larger than the size limit."""
    return f"it is {show_size(size)}, past the limit of {show_size(limits.record_bytes)}. {WAY_OUT}"


def like_others(count: int) -> str:
    """Return " (like N more files)", for a message that names the first of `count` files."""
    return f" (like {count - 1:,} more files)" if count > 1 else ""


class ReadRequest(NamedTuple):
    files: list[File]
    options: Options
    cache: Cache
    listed: Sequence[File] = ()
    """Every file that the user's paths matched, including those of other splits."""
    metadata: FileSource | None = None
    """A metadata table to join with `files`, for formats in which each file is a row."""


class Format(Protocol):
    """A class in the table `FORMATS`. Subclass this to inherit the defaults."""

    takes: ClassVar[tuple[str, ...]] = ()
    """The format-specific options that apply to it, such as "encoding". Others are refused."""

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        """Return whether a file that starts with these `HEAD_BYTES` is surely of this format."""
        return False

    @classmethod
    def compression(cls, head: bytes) -> str | None:
        """Return the codec in which a whole file is wrapped."""
        return compression_of(head)

    @classmethod
    @abstractmethod
    def open(cls, request: ReadRequest) -> FileSource:
        """Return the rows of these files, or raise a ValueError that names the file at fault."""


class IndexedFormat(Format):
    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Part of every cache key. Raise it when an index or a decoded block changes."""
    has_sparse_columns: ClassVar[bool] = False
    """Whether it is normal for a file to lack columns that others have."""
    indexes_in_python: ClassVar[bool] = False
    """Whether indexing holds the GIL, so that threads would not speed it up for local files."""
    indexes_wanted_columns: ClassVar[bool] = False
    """Whether an index depends on `columns=`, and on no other option."""
    grows_at_its_end: ClassVar[bool] = False
    """Whether appending to a file adds rows and keeps the old ones, as it does for lines."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def index_options(self) -> object:
        """Return the options that an index depends on."""
        if self.indexes_wanted_columns:
            return self.options.columns
        return [getattr(self.options, name) for name in self.takes if name != "images"]

    def key_parts(self) -> object:
        """Return everything except the file that an index or block depends on, for cache keys."""
        return self.name, self.version, self.index_options(), self.options.limits

    @abstractmethod
    def index(self, file: Indexing) -> Index:
        """Count the rows of a non-empty file and find its columns, in bounded memory."""

    def index_each(self, files: list[Indexing]) -> Iterator[Index]:
        """Yield `index(file)` for each file, before writing anything for the next.

        A format can override this to share its fixed costs among the small files of a bundle.
        """
        return map(self.index, files)

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        """Return the column that holds the values of both, or None if there is none."""
        return schemas.common_field(a, b)

    def final_schema(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        """Return the data set's columns, given what `common_field` merged from these files."""
        return schema

    def row_spans(self, file: OpenShard, rows: range) -> NDArray[np.int64] | None:
        """If `grows_at_its_end`, return these rows' starts and stops, or None if in doubt."""
        return file.spans()[rows.start : rows.stop]
