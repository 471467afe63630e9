"""Building a file's index once, keeping it in the cache, and sharing it through `index=`.

A stored index is what the format wrote, with a JSON summary as its trailer. Only the summary is
loaded; the rest stays mapped. Users keep shared indexes, so their names and layout are frozen.

A local file's shared index is named after the file's name, size, mtime and sampled bytes. On a
mounted bucket its inode and ctime differ by host, so those are stored before the index instead.
"""

from __future__ import annotations

import base64
import functools
import json
import os
import warnings
from pathlib import Path

import pyarrow as pa
import xxhash

from samerun._sources.files.format import HEAD_BYTES, Block, Index, IndexedFormat, Indexing, Shard
from samerun._sources.fingerprints import digest_of_samples
from samerun._storage.atomic import replacing
from samerun._storage.cache.store import Cache, CacheEntry, Write, key_of
from samerun._storage.content import Content
from samerun._storage.file import File, ReadError, Stamp
from samerun._storage.network_fs import revalidate
from samerun._storage.paths import is_url, url_in
from samerun._storage.trailer import split_trailer, trailer

_LAYOUT_VERSION = 1
_STAMP_BYTES = 80


def load_shard(file: File, format: IndexedFormat, cache: Cache, *, share: bool = True) -> Shard:
    """Return a file's summary. With `share`, also leave its index in any `index=` folder."""
    entry = entry_of(file, format, cache)
    if share and format.options.index is not None:
        _publish(file, format, entry.data)
    summary = json.loads(split_trailer(entry.data)[1].tobytes())
    summary["schema"] = _schema(summary["schema"])
    summary["blocks"] = [Block(*block) for block in summary["blocks"] if block[0]]
    return Shard(file, **summary)


def entry_of(file: File, format: IndexedFormat, cache: Cache) -> CacheEntry:
    def build(write: Write) -> None:
        shared = None if format.options.index is None else _find_shared(file, format)
        if shared is None:
            _build(file, format, cache, write)
        else:
            write(shared)

    return cache.get_often(_key(file.key, format), build, f"the index of {file.location}")


def _key(file_key: str, format: IndexedFormat) -> str:
    return key_of("index", _LAYOUT_VERSION, file_key, format.key_parts())


def _build(file: File, format: IndexedFormat, cache: Cache, write: Write) -> None:
    codec = format.compression(Content(file).read(0, HEAD_BYTES))
    indexing = Indexing(file, codec, cache, format.options.limits, write)
    index = format.index(indexing) if indexing.content.size else Index(pa.schema([]), [])
    summary = {
        "schema": base64.b64encode(index.schema.serialize()).decode(),
        "blocks": index.blocks,
        "details": index.details,
        "codec": codec,
        "encoding": indexing.encoding,
        "size": indexing.content.size,
        "digest": digest_of_samples(file.read, file.size),
        "warnings": indexing.warnings,
    }
    write(trailer(json.dumps(summary).encode()))


@functools.lru_cache(maxsize=64)  # Equal shards then share one object, in memory and in pickles.
def _schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def shared_paths(file: File, format: IndexedFormat) -> list[str]:
    """Return where a file's index is shared, and then where earlier releases shared it."""
    assert format.options.index is not None
    folder, file_keys = format.options.index, [file.key]
    if not is_url(folder) and (url := url_in(folder)):  # It came as an absolute `Path`.
        folder = url
    if file.is_local:  # Other hosts may mount it elsewhere, so its bytes stand in for its folder.
        name, digest = os.path.basename(file.location), digest_of_samples(file.read, file.size)
        versions = f"written {Stamp.of(file.version).mtime_ns}", file.version
        file_keys = [f"{name}:{file.size}:{version}:{digest}" for version in versions]
    return [f"{folder.rstrip('/')}/{_key(each, format)}" for each in file_keys]


def _find_shared(file: File, format: IndexedFormat) -> memoryview | None:
    path, *earlier = shared_paths(file, format)
    if not file.is_local:
        return _fetch(path)
    if (stored := _fetch(path)) is not None:
        then = Stamp.of(stored[:_STAMP_BYTES].tobytes().decode().strip())
        now = Stamp.of(file.version)
        # The same inode with another ctime means that it was rewritten and its mtime set back.
        if then.inode != now.inode or then.ctime_ns == now.ctime_ns:
            return stored[_STAMP_BYTES:]
    return _fetch(earlier[0])


def _fetch(path: str) -> memoryview | None:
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
