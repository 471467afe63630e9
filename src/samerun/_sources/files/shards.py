"""A data set's files, indexed: their common columns, their fingerprint, and access to each."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

import pyarrow as pa

from samerun._errors import show
from samerun._sources.files.format import IndexedFormat, OpenShard, ReadRequest, Shard, like_others
from samerun._sources.files.index import entry_of, load_shard
from samerun._sources.files.schema import describe
from samerun._sources.fingerprints import Files, fingerprint_files
from samerun._storage.cache.store import Cache, CacheEntry
from samerun._storage.content import Content, copy_range, unpack
from samerun._storage.file import File, LocalFile
from samerun._storage.progress import progress_line
from samerun._storage.threads import map_in_threads, thread_count
from samerun._storage.trailer import split_trailer

# The work on smaller files is mostly Python's, where threads only queue for the GIL.
_SMALL_FILE_BYTES = 128 << 10

FormatT = TypeVar("FormatT", bound=IndexedFormat, covariant=True)


class Shards(Generic[FormatT]):
    """`listed` has every file, for the fingerprint. `all` has those with rows."""

    def __init__(self, format_class: type[FormatT], request: ReadRequest) -> None:
        files, cache, format = request.files, request.cache, format_class(request.options)
        self.format, self.cache, self.is_local = format, cache, files[0].is_local
        self.options, self.threads = format.options, thread_count(self.is_local)
        if self.is_local and sum(file.size for file in files) < _SMALL_FILE_BYTES * len(files):
            self.threads = 1
        in_python = self.is_local and format.indexes_in_python
        self.listed = _index_all(files, format, cache, 1 if in_python else self.threads)
        self.all = [shard for shard in self.listed if shard.blocks]
        if not self.all:
            where = files[0].location
            if len(files) > 1:
                where += f" and {len(files) - 1:,} more files"
            raise ValueError(f"There are no {format.name} rows in {where}. Pass files with data.")
        _warn(self.listed)
        self.fingerprint = fingerprint_files(self.digests())
        self.schema = _common_schema(self.all, format)
        """The wanted columns, in the files' order."""

    def digests(self) -> Files:
        return [(shard.file.location, shard.file.size, shard.digest) for shard in self.listed]

    def of(self, listed: list[Shard]) -> Self:
        """Return these files with the columns that they would have alone, and no fingerprint."""
        other = copy.copy(self)
        other.listed, other.all = listed, [shard for shard in listed if shard.blocks]
        if not other.all:
            raise ValueError("The files have no rows.")
        other.fingerprint, other.schema = "", _common_schema(other.all, self.format)
        return other

    def narrowed(self, names: Sequence[str]) -> Self:
        """Return the same files and indexes, of which only these columns are wanted."""
        other = copy.copy(self)
        other.options = self.options.narrowed(names)
        other.schema = pa.schema(field for field in self.schema if field.name in names)
        return other

    def index(self, shard: Shard) -> CacheEntry:
        """Return what the format wrote while indexing this file."""
        entry = entry_of(shard.file, self.format, self.cache)
        return entry._replace(data=split_trailer(entry.data)[0])

    def load(self, shard: Shard, start: int, stop: int) -> tuple[memoryview, CacheEntry | None]:
        """Map a range of a file's content. Return it with the cache entry that holds it, if any."""
        file = shard.file
        if shard.is_converted:
            entry = unpack(file, shard.codec, shard.encoding, self.cache, self.options.limits)
            return entry.data[start:stop], entry
        if isinstance(file, LocalFile):
            return file.map()[start:stop], None
        entry = copy_range(file, start, stop, self.cache, f"a block of {file.location}")
        return entry.data, entry

    def open(self, shard: Shard, *, mapped: bool = False) -> OpenShard:
        is_loaded = shard.is_converted or (mapped and self.is_local)
        buffer = self.load(shard, 0, shard.size)[0] if is_loaded else None
        return OpenShard(shard, Content(shard.file, buffer), self.index(shard).data)


def _index_all(files: list[File], format: IndexedFormat, cache: Cache, threads: int) -> list[Shard]:
    shards: dict[int, Shard] = {}

    def index(number: int) -> None:
        shards[number] = load_shard(files[number], format, cache)

    # The ranks of a host start at different files, and so share the work. After a failure, each
    # goes through the files in order, so that all of them report the same file.
    numbers, first = list(range(len(files))), hash((os.getpid(),)) % len(files)
    with progress_line(lambda: f"indexed {len(shards):,} of {len(files):,} files"):
        try:
            map_in_threads(index, numbers[first:] + numbers[:first], threads)
        except ValueError:
            if not first:
                raise
        map_in_threads(index, [number for number in numbers if number not in shards], threads)
    return [shards[number] for number in numbers]


def _warn(shards: list[Shard]) -> None:
    locations: dict[str, list[str]] = {}
    for shard in shards:
        for text in shard.warnings:
            locations.setdefault(text, []).append(shard.file.location)
    for text, files in locations.items():
        warnings.warn(f"{files[0]}{like_others(len(files))} {text}", stacklevel=7)


def _common_schema(shards: list[Shard], format: IndexedFormat) -> pa.Schema:
    fields: dict[str, tuple[pa.Field, Shard]] = {}
    # Equal schemas are one object, so only the first file with each needs merging.
    distinct = {id(shard.schema): shard for shard in reversed(shards)}
    examples = [shard for shard in shards if distinct[id(shard.schema)] is shard]
    for shard in examples:
        for field in shard.schema:
            if not format.options.wants(field.name):
                continue
            known, first = fields.get(field.name, (None, shard))
            common = field if known is None else format.common_field(known, field)
            if common is None:
                raise ValueError(
                    f"The column {field.name!r} is {describe(known)} in {first.file.location} and "
                    f"{describe(field)} in {shard.file.location}. Leave it out with columns=, or "
                    "read those files apart."
                )
            fields[field.name] = common, first
    for shard in examples:
        for name in sorted(fields.keys() - set(shard.schema.names)):
            field, first = fields[name]
            if not format.has_sparse_columns and format.options.columns is None:
                raise ValueError(
                    f"{shard.file.location} lacks the column {name!r}, which {first.file.location} "
                    f"has; its own are {show(shard.schema.names)}. If the files belong together, "
                    "name what you want with columns=, and what a file lacks is None."
                )
            fields[name] = field.with_nullable(True), first
    return format.final_schema(pa.schema(field for field, _ in fields.values()), shards)
