"""What a file format provides.

A format *indexes* each file once, and later turns its bytes into rows in one of two ways. A
`RecordFormat` parses the records that a batch needs, where they lie. A `TableFormat` decodes whole
blocks, which the cache keeps. Formats know nothing of caches, URLs or compression.

Indexing raises ValueError for a file whose rows cannot be counted. A row that can be counted but
not decoded must not fail it, nor shape the columns' types: it fails when it is read.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from samerun._sources.files import schema as schemas
from samerun._sources.files.options import Options
from samerun._storage.content import Content, compression_of

if TYPE_CHECKING:
    from samerun._sources.files.index import Indexing, Shard
    from samerun._sources.files.shards import Shards

HEAD_BYTES = 4096


class BadRecordError(Exception):
    """Bytes that were read in full cannot be decoded. The message says why, without a period."""


class Block(NamedTuple):
    """Consecutive rows that are fetched and decoded together.

    `shuffle="blocks"` depends on where they are cut, so that may depend on the file alone.
    """

    rows: int
    start: int
    stop: int
    """Where it lies, in the format's own terms; for records, in bytes."""
    size: int
    """About how many bytes it takes, decoded."""


class Index(NamedTuple):
    schema: pa.Schema
    """A field is `nullable` only if this file has, or may have, nulls in it."""
    blocks: list[Block]
    details: Mapping[str, Any] = {}
    """A little JSON that decoding needs. Bulk goes to `Indexing.write`."""


class Decoded(NamedTuple):
    table: pa.Table | pa.RecordBatch
    """Every row of the block. Columns are matched by name, and cast to the data set's types."""
    bad: Mapping[int, str] = {}
    """Why some rows, by their place in the block, are bad. They may hold anything, or nulls."""


class Format(ABC):
    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Part of every cache key. Raise it when an index or a decoded block changes."""
    takes: ClassVar[tuple[str, ...]] = ()
    """Which of the options that only some formats have are this one's."""
    has_sparse_columns: ClassVar[bool] = False
    """Whether it is normal for a file to lack columns that others have."""
    indexes_in_python: ClassVar[bool] = False
    """Whether threads that index local files would only queue for the GIL."""
    grows_at_its_end: ClassVar[bool] = False
    """Whether a file that is cut after any of its records is a whole file of the first ones."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        """Return whether a file that starts with these `HEAD_BYTES` is surely of this format."""
        return False

    @classmethod
    def compression(cls, head: bytes) -> str | None:
        """Return the codec in which a whole file is wrapped."""
        return compression_of(head)

    def index_options(self) -> object:
        """Return the options that an index depends on."""
        return [getattr(self.options, name) for name in self.takes if name != "images"]

    @abstractmethod
    def index(self, file: Indexing) -> Index:
        """Count a file's rows and find its columns, in bounded memory. It is never empty."""

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        """Return the column that holds the values of both, or None if there is none."""
        return schemas.common_field(a, b)

    def settled(self, schema: pa.Schema, shards: list[Shard]) -> pa.Schema:
        """Return the data set's columns, given what `common_field` made of these files' own."""
        return schema

    def row_spans(self, file: OpenShard, rows: range) -> Any:
        """If it grows at its end, return these rows' starts and stops, or None if in doubt."""
        return file.spans()[rows.start : rows.stop]


class RecordFormat(Format):
    """Its `index` calls `Indexing.add_records`."""

    @abstractmethod
    def parse(
        self, records: list[memoryview], schema: pa.Schema
    ) -> Mapping[str, list[Any]] | pa.RecordBatch:
        """Return each column of `schema`, with None for nulls, in memory of its own.

        The records can be of several files. If it raises `BadRecordError`, it is called again
        with each record alone.
        """


class TableFormat(Format):
    @abstractmethod
    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        """Decode at least those columns of `schema` that the file has.

        It runs in several threads. If it raises `BadRecordError`, all the block's rows are bad.
        """

    def is_in_place(self, shards: Shards) -> bool:
        """Return whether `decode` only points into a mapped file, so that a cache would not help."""
        return False

    def prefers_records(self, shards: Shards) -> bool:
        """For a format of both kinds, say which to use. That must change speed only."""
        return False


class OpenShard(NamedTuple):
    shard: Shard
    content: Content
    written: memoryview
    """What indexing wrote."""

    def spans(self) -> Any:
        """Return each record's start and stop, as an array of shape (rows, 2)."""
        return spans_in(self.written)


def spans_in(written: memoryview) -> Any:
    return np.frombuffer(written, "<i8").reshape(-1, 2)
