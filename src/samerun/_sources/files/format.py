"""What a file format provides.

Every format implements `Format`. Most do so through `IndexedFormat`: they *index* each file once,
and later turn its bytes into rows in one of two ways. A `RecordFormat` parses just the records
that a batch needs. A `TableFormat` decodes whole blocks, which the cache keeps. Either kind knows
nothing of caches, URLs or compression.

Indexing raises ValueError for a file whose rows cannot be counted. A row that can be counted but
not decoded must neither fail indexing nor affect the columns' types: it fails when it is read.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._sources.files import schema as schemas
from samerun._sources.files.index import Index, Indexing, OpenShard, Shard
from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource
from samerun._storage.cache.store import Cache
from samerun._storage.content import compression_of
from samerun._storage.file import File
from samerun._storage.limits import WAY_OUT, Limits
from samerun._storage.sizes import show_size

HEAD_BYTES = 4096


class BadRecordError(Exception):
    """Bytes that were read in full cannot be decoded. The message says why, without a period."""


def too_large(size: int, limits: Limits) -> str:
    """Return why a record that is past the limit is bad."""
    return f"it is {show_size(size)}, past the limit of {show_size(limits.record_bytes)}. {WAY_OUT}"


def like_others(count: int) -> str:
    """Return what follows the first of `count` files in a message about all of them."""
    return f" (like {count - 1:,} more files)" if count > 1 else ""


class ReadRequest(NamedTuple):
    files: list[File]
    options: Options
    cache: Cache
    listed: Sequence[File] = ()
    """All that the user's paths named, including other splits' files."""
    metadata: FileSource | None = None
    """A table to join with `files`, if each of them is a row."""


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
    """Whether threads that index local files would only queue for the GIL."""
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
        """Return all but the file that an index or a decoded block depends on. Keys hash it."""
        return self.name, self.version, self.index_options(), self.options.limits

    @abstractmethod
    def index(self, file: Indexing) -> Index:
        """Count the rows of a non-empty file and find its columns, in bounded memory."""

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        """Return the column that holds the values of both, or None if there is none."""
        return schemas.common_field(a, b)

    def final_schema(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        """Return the data set's columns, given what `common_field` merged from these files."""
        return schema

    def row_spans(self, file: OpenShard, rows: range) -> NDArray[np.int64] | None:
        """If `grows_at_its_end`, return these rows' starts and stops, or None if in doubt."""
        return file.spans()[rows.start : rows.stop]
