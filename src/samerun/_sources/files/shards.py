"""A data set's files, indexed: their common columns, their fingerprint, and access to each.

Each file is indexed once. The cache keeps what the format wrote, with a JSON summary as a trailer.
Only the summary is loaded. Users share indexes in an `index=` folder: names and layout are frozen.
In the cache, the indexes of a `Bundle` lie end to end in one entry, with their spans as a trailer.

A local file's shared index is named after the file's name, size, mtime and sampled bytes. Inode
and ctime differ by host on a mounted bucket, so they are in the index's header, not in its name.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import functools
import json
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Generic, Self, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from samerun._errors import show
from samerun._sources.files.format import (
    HEAD_BYTES,
    Block,
    Bundle,
    Index,
    IndexedFormat,
    Indexing,
    OpenShard,
    ReadRequest,
    Shard,
    like_others,
)
from samerun._sources.files.schema import describe
from samerun._sources.fingerprints import Files, digest_of_samples, fingerprint_files
from samerun._storage.atomic import replacing
from samerun._storage.cache.open_maps import OpenMaps
from samerun._storage.cache.store import Cache, CacheEntry, Write, key_of
from samerun._storage.content import Content, copy_range, unpack
from samerun._storage.file import BytesLike, File, LocalFile, ReadError, Stamp, byte_view
from samerun._storage.network_fs import revalidate
from samerun._storage.paths import is_url, url_in
from samerun._storage.progress import progress_line
from samerun._storage.threads import map_in_threads, thread_count
from samerun._storage.trailer import split_trailer, trailer

# Work on smaller files is mostly Python code that holds the GIL, so threads would not help.
_SMALL_FILE_BYTES = 128 << 10
LARGEST_BUNDLED = 512 << 10
_BUNDLE_FILES, _BUNDLE_BYTES = 64, 4 << 20  # on average
ROOM_FOR_BUNDLES = 8  # A bundle brings in rows that are not yet due, so all must fit with ease.
_LAYOUT_VERSION = 1
_STAMP_BYTES = 80
FormatT = TypeVar("FormatT", bound=IndexedFormat, covariant=True)


class Shards(Generic[FormatT]):
    """Indexed files. `listed` has every file, for the fingerprint. `all` has those with rows."""

    def __init__(self, format_class: type[FormatT], request: ReadRequest) -> None:
        files, cache, format = request.files, request.cache, format_class(request.options)
        self.format, self.cache, self.is_local = format, cache, files[0].is_local
        self.options, self.threads = format.options, thread_count(self.is_local)
        if self.is_local and sum(file.size for file in files) < _SMALL_FILE_BYTES * len(files):
            self.threads = 1
        self._open_bundles = OpenMaps(cache)
        in_python = self.is_local and format.indexes_in_python
        self.listed = _index_all(files, format, cache, 1 if in_python else self.threads)
        self.all = [shard for shard in self.listed if shard.blocks]
        if not self.all:
            more = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
            where = files[0].location + more
            raise ValueError(f"There are no {format.name} rows in {where}. Pass files with data.")
        warned: dict[str, list[str]] = {}
        for shard in self.listed:
            for text in shard.warnings:
                warned.setdefault(text, []).append(shard.file.location)
        for text, locations in warned.items():
            warnings.warn(f"{locations[0]}{like_others(len(locations))} {text}", stacklevel=6)
        self.fingerprint = fingerprint_files(self.digests())
        self.schema = _common_schema(self.all, format)
        """The wanted columns, in the files' order."""

    def digests(self) -> Files:
        return [(shard.file.location, shard.file.size, shard.digest) for shard in self.listed]

    def first(self, count: int, last: File | None) -> Self:
        """Return a copy with only the first `count` files and `last`, and their merged schema."""
        other = copy.copy(self)
        other.listed = self.listed[:count]
        if last is not None:
            other.listed += _load_shards([last], self.format, self.cache, share=False)
        other.all = [shard for shard in other.listed if shard.blocks]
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
        if shard.bundle is not None:
            with contextlib.suppress(ReadError):  # It was evicted, and another file has changed.
                entry = self._open_bundle(shard.bundle)
                return entry._replace(data=split_trailer(_member(entry.data, shard.place))[0])
        entry = _index_entry(shard.file, self.format, self.cache)
        return entry._replace(data=split_trailer(entry.data)[0])

    def _open_bundle(self, bundle: Bundle) -> CacheEntry:
        self._open_bundles.start_batch()
        entry: CacheEntry | None = self._open_bundles.get(bundle)
        if entry is None:
            self._open_bundles.before_loading()
            entry = _bundle_entry(bundle, self.format, self.cache)
            self._open_bundles.put(bundle, entry._replace(is_new=False), entry)
        return entry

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
        if shard.is_converted or (mapped and self.is_local):
            content = Content(shard.file, self.load(shard, 0, shard.size)[0])
        else:
            content = _stored(shard.file, whole=shard.bundle is not None and len(shard.blocks) == 1)
        return OpenShard(shard, content, self.index(shard).data)


def _stored(file: File, *, whole: bool) -> Content:
    """Return a file's bytes as they are stored. `whole` reads them at once, to open it but once."""
    return Content(file, memoryview(file.read(0, file.size)) if whole else None)


def _bundled(files: list[File]) -> list[list[File]]:
    """Cut the files into bundles and single files.

    Whether a file starts a bundle depends on that file, and not on how many come before it. So
    adding or changing a file leaves the entries of most bundles as they are.
    """
    is_small = [file.is_local and file.size <= LARGEST_BUNDLED for file in files]
    if sum(is_small) < _BUNDLE_FILES:
        return [[file] for file in files]
    cuts = [0]
    for i, file in enumerate(files[1:], 1):
        draw = xxhash.xxh32_intdigest(os.fsencode(file.location)) / 2**32
        is_cut = draw < max(1 / _BUNDLE_FILES, file.size / _BUNDLE_BYTES)
        if is_cut or i - cuts[-1] == 4 * _BUNDLE_FILES or not (is_small[i - 1] and is_small[i]):
            cuts.append(i)
    return [files[start:stop] for start, stop in pairwise([*cuts, len(files)])]


def _index_all(files: list[File], format: IndexedFormat, cache: Cache, threads: int) -> list[Shard]:
    groups, shards = _bundled(files), dict[int, list[Shard]]()

    def index(number: int) -> None:
        shards[number] = _load_shards(groups[number], format, cache)

    def progress() -> str:
        return f"indexed {sum(map(len, list(shards.values()))):,} of {len(files):,} files"

    # The ranks of a host start at different files, and so share the work. After a failure, each
    # goes through the files in order, so that all of them report the same file.
    numbers, first = list(range(len(groups))), hash((os.getpid(),)) % len(groups)
    with progress_line(progress):
        try:
            map_in_threads(index, numbers[first:] + numbers[:first], threads)
        except ValueError:
            if not first:
                raise
        map_in_threads(index, [number for number in numbers if number not in shards], threads)
    return [shard for number in numbers for shard in shards[number]]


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


def _load_shards(
    files: list[File], format: IndexedFormat, cache: Cache, *, share: bool = True
) -> list[Shard]:
    """Return a file's summary, or a bundle's. `share` leaves each index in any `index=` folder."""
    bundle, shards = None, []
    if len(files) == 1:
        indexes = [_index_entry(files[0], format, cache).data]
    else:
        keys = [file.key for file in files]
        bundle = Bundle(files, key_of("index", "bundle", _LAYOUT_VERSION, keys, format.key_parts()))
        data = _bundle_entry(bundle, format, cache).data
        indexes = [_member(data, place) for place in range(len(files))]
    for place, (file, index) in enumerate(zip(files, indexes, strict=True)):
        if share and format.options.index is not None:
            _publish(file, format, index)
        summary = json.loads(str(split_trailer(index)[1], "ascii"))
        summary["schema"] = _schema(summary["schema"])
        summary["blocks"] = [Block(*block) for block in summary["blocks"] if block[0]]
        shards.append(Shard(file, bundle, place, **summary))
    return shards


def _index_entry(file: File, format: IndexedFormat, cache: Cache) -> CacheEntry:
    def build(write: Write) -> None:
        next(_write_indexes([file], format, cache, write))

    return cache.get_often(_key(file.key, format), build, f"the index of {file.location}")


def _bundle_entry(bundle: Bundle, format: IndexedFormat, cache: Cache) -> CacheEntry:
    def build(write: Write) -> None:
        spans, start, size = [], 0, 0

        def add(data: BytesLike) -> None:
            nonlocal size
            write(data)
            size += len(byte_view(data))

        for _ in _write_indexes(bundle.files, format, cache, add):
            spans.append((start, size))
            add(bytes(-size % 8))  # An index may be read as an array.
            start = size
        write(trailer(np.array(spans, "<i8").tobytes()))

    return cache.get_often(bundle.key, build, f"the index of {bundle.files[0].location}")


def _member(bundle_entry: memoryview, place: int) -> memoryview:
    indexes, spans = split_trailer(bundle_entry)
    start, stop = struct.unpack_from("<qq", spans, 16 * place)
    return indexes[start:stop]


def _write_indexes(
    files: list[File], format: IndexedFormat, cache: Cache, write: Write
) -> Iterator[None]:
    """Copy each file's index from `index=`, or else build it. Yield after each."""

    def find_or_start(file: File) -> memoryview | Indexing:
        if format.options.index is not None and (shared := _find_shared(file, format)) is not None:
            return shared
        stored = _stored(file, whole=len(files) > 1)
        codec = format.compression(stored.read(0, HEAD_BYTES))
        return Indexing(stored, codec, cache, format.options.limits, write)

    every = list(map(find_or_start, files))
    indexes = format.index_each([f for f in every if isinstance(f, Indexing) and f.content.size])
    for file in every:
        if not isinstance(file, Indexing):
            write(file)
            yield
            continue
        index = next(indexes) if file.content.size else Index(pa.schema([]), [])
        summary = {
            "schema": base64.b64encode(index.schema.serialize()).decode(),
            "blocks": index.blocks,
            "details": index.details,
            "codec": file.codec,
            "encoding": file.encoding,
            "size": file.content.size,
            "digest": digest_of_samples(file.stored.read, file.stored.size),
            "warnings": file.warnings,
        }
        write(trailer(json.dumps(summary).encode()))
        yield


def _key(file_key: str, format: IndexedFormat) -> str:
    return key_of("index", _LAYOUT_VERSION, file_key, format.key_parts())


@functools.lru_cache(maxsize=64)  # Equal shards then share one object, in memory and in pickles.
def _schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def shared_paths(file: File, format: IndexedFormat) -> list[str]:
    """Return where a file's index is shared, and then where earlier releases shared it."""
    assert format.options.index is not None
    folder, file_keys = format.options.index, [file.key]
    if not is_url(folder) and (url := url_in(folder)):  # a URL that `Path` has mangled
        folder = url
    if file.is_local:  # Other hosts may mount it elsewhere, so key it by content, not folder.
        name, digest = os.path.basename(file.location), digest_of_samples(file.read, file.size)
        versions = f"written {Stamp.of(file.version).mtime_ns}", file.version
        file_keys = [f"{name}:{file.size}:{version}:{digest}" for version in versions]
    return [f"{folder.rstrip('/')}/{_key(each, format)}" for each in file_keys]


def _find_shared(file: File, format: IndexedFormat) -> memoryview | None:
    path, *earlier = shared_paths(file, format)
    if not file.is_local:
        return _read_shared_index(path)
    if (stored := _read_shared_index(path)) is not None:
        then = Stamp.of(stored[:_STAMP_BYTES].tobytes().decode().strip())
        now = Stamp.of(file.version)
        # The same inode with another ctime means the file was rewritten and its mtime set back.
        if then.inode != now.inode or then.ctime_ns == now.ctime_ns:
            return stored[_STAMP_BYTES:]
    return _read_shared_index(earlier[0])


def _read_shared_index(path: str) -> memoryview | None:
    """Return a shared index, unless it is absent or damaged."""
    if is_url(path):
        from samerun._storage.remote import read_url

        stored = memoryview(read_url(path) or b"")
    else:
        revalidate(path)
        try:
            # Not mapped: over NFS, a map becomes invalid when another host replaces the file.
            stored = memoryview(Path(path).read_bytes())
        except OSError:
            return None
    return stored[:-8] if xxhash.xxh3_64_digest(stored[:-8]) == stored[-8:] else None


def _publish(file: File, format: IndexedFormat, index: memoryview) -> None:
    if _find_shared(file, format) is not None:
        return
    path = shared_paths(file, format)[0]
    head = file.version.encode().ljust(_STAMP_BYTES) if file.is_local else b""
    digest = xxhash.xxh3_64(head)
    digest.update(index)
    pieces: list[bytes | memoryview] = [head, index, digest.digest()]
    try:
        if is_url(path):
            from samerun._storage.remote import write_url

            write_url(path, memoryview(b"".join(pieces)))
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # Not flushed to the disk: after a crash, the checksum shows any damage.
        with replacing(path, durable=False) as draft, draft.open("wb") as written:
            written.writelines(pieces)
    except OSError as error:
        cause = error if isinstance(error, ReadError) else f"{error.strerror}."
        warnings.warn(
            f"An index could not be saved in the index= folder: {cause} Other hosts will build "
            "their own.",
            stacklevel=1,
        )
