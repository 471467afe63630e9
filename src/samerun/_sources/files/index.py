"""A file's index: built once, kept in the cache, and optionally shared through a folder or URL.

It holds what the format wrote (for records, where each starts and stops), then a JSON summary, then
the summary's length. Only the summary is loaded; the rest stays mapped.

A local file's shared index is found by its name, size, mtime and sampled bytes. On a mounted bucket
its inode and ctime differ by host, so they are stored before the index instead.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import ArrayLike

from samerun._sources.files.format import HEAD_BYTES, Block, Format, Index
from samerun._sources.fingerprints import digest_of_samples
from samerun._storage.cache.store import Cache, CacheEntry, Write, key_of
from samerun._storage.content import Content, unpack
from samerun._storage.file import File, ReadError, Stamp
from samerun._storage.limits import Limits
from samerun._storage.network_fs import revalidate
from samerun._storage.paths import is_url, url_in

# Records whose first bytes lie in the same stretch of this size make a block. It is frozen.
BLOCK_BYTES = 16 << 20
_LAYOUT_VERSION = 1
_STAMP_BYTES = 80


@dataclass(slots=True)
class Shard:
    file: File
    schema: pa.Schema
    blocks: list[Block]
    details: Mapping[str, Any]
    codec: str | None
    encoding: str | None
    """What its text is changed from, to UTF-8."""
    size: int
    """Of its content, which `codec` and `encoding` make differ from the file."""
    digest: str
    warnings: list[str]

    @property
    def rows(self) -> int:
        return sum(block.rows for block in self.blocks)

    @property
    def is_packed(self) -> bool:
        """Whether its content is a copy in the cache."""
        return bool(self.codec or self.encoding)


class Indexing:
    """The file that a format is indexing."""

    def __init__(self, file: File, codec: str | None, cache: Cache, limits: Limits, write: Write):
        self.location = file.location
        self.write = write
        """Adds bytes to the index. Record formats leave that to `add_records`."""
        self.warnings: list[str] = []
        """Given whenever the file is read, after its location: "is not UTF-8, so ..."."""
        self.encoding: str | None = None
        self._unpack = functools.partial(unpack, file, codec, cache=cache, limits=limits)
        self.content = Content(file, self._unpack(None).data if codec else None)
        self._blocks: list[Block] = []

    def transcode(self, encoding: str) -> None:
        """Make `content`, now and whenever the file is read, its text in UTF-8. A mark stays."""
        self.encoding = encoding
        self.content = Content(self.content.file, self._unpack(encoding).data)

    def add_records(self, starts: ArrayLike, stops: ArrayLike) -> None:
        """Note where the next rows lie in `content`."""
        spans = np.stack([np.asarray(starts, "<i8"), np.asarray(stops, "<i8")], axis=1)
        if not len(spans):
            return
        self.write(spans)
        for part in np.split(spans, np.flatnonzero(np.diff(spans[:, 0] // BLOCK_BYTES)) + 1):
            rows, start, stop = len(part), int(part[0, 0]), int(part[-1, 1])
            if self._blocks and self._blocks[-1].start // BLOCK_BYTES == start // BLOCK_BYTES:
                last = self._blocks.pop()
                rows, start = rows + last.rows, last.start
            self._blocks.append(Block(rows, start, stop, stop - start))

    def record_blocks(self) -> list[Block]:
        return self._blocks


def load(file: File, format: Format, cache: Cache) -> Shard:
    """Return a file's summary, and leave its index in the shared folder if there is one."""
    entry = entry_of(file, format, cache)
    if format.options.index is not None:
        _publish(file, format, entry.data)
    return _summary(file, entry)


def summary_of(file: File, format: Format, cache: Cache) -> Shard:
    """Return a file's summary, and share nothing."""
    return _summary(file, entry_of(file, format, cache))


def _summary(file: File, entry: CacheEntry) -> Shard:
    summary = json.loads(_split(entry.data)[1].tobytes())
    summary["schema"] = _schema(summary["schema"])
    summary["blocks"] = [Block(*block) for block in summary["blocks"] if block[0]]
    return Shard(file, **summary)


def entry_of(file: File, format: Format, cache: Cache) -> CacheEntry:
    def build(write: Write) -> None:
        shared = None if format.options.index is None else _find_shared(file, format)
        if shared is None:
            _build(file, format, cache, write)
        else:
            write(shared)

    return cache.get_often(_key(file.key, format), build, f"the index of {file.location}")


def written_part(index: memoryview) -> memoryview:
    return _split(index)[0]


def _split(index: memoryview) -> tuple[memoryview, memoryview]:
    start = len(index) - 8 - int.from_bytes(index[-8:], "little")
    return index[:start], index[start:-8]


def _key(identity: str, format: Format) -> str:
    how = format.name, format.version, format.index_options(), format.options.limits
    return key_of("index", _LAYOUT_VERSION, identity, how)


def _build(file: File, format: Format, cache: Cache, write: Write) -> None:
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
    text = json.dumps(summary).encode()
    write(text + len(text).to_bytes(8, "little"))


@functools.lru_cache(maxsize=64)  # Equal shards then share one object, in memory and in pickles.
def _schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def _shared_paths(file: File, format: Format) -> list[str]:
    """Return where a file's index is shared, and then where earlier releases shared it."""
    assert format.options.index is not None
    folder, identities = format.options.index, [file.key]
    if not is_url(folder) and (url := url_in(folder)):  # It came as an absolute `Path`.
        folder = url
    if file.is_local:  # Other hosts may mount it elsewhere, so its bytes stand in for its folder.
        name, digest = os.path.basename(file.location), digest_of_samples(file.read, file.size)
        versions = f"written {Stamp.of(file.version).mtime_ns}", file.version
        identities = [f"{name}:{file.size}:{version}:{digest}" for version in versions]
    return [f"{folder.rstrip('/')}/{_key(each, format)}" for each in identities]


def _find_shared(file: File, format: Format) -> memoryview | None:
    path, *earlier = _shared_paths(file, format)
    if not file.is_local:
        return _fetch(path)
    if (stored := _fetch(path)) is not None:
        then = Stamp.of(stored[:_STAMP_BYTES].tobytes().decode().strip())
        now = Stamp.of(file.version)
        # The same inode with another ctime was written again, and its mtime set back.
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
            # Not mapped: over NFS, a host that replaces it would take the bytes from under us.
            stored = memoryview(Path(path).read_bytes())
        except OSError:
            return None
    return stored[:-8] if xxhash.xxh3_64_digest(stored[:-8]) == stored[-8:] else None


def _publish(file: File, format: Format, index: memoryview) -> None:
    if _find_shared(file, format) is not None:
        return
    path = _shared_paths(file, format)[0]
    head = file.version.encode().ljust(_STAMP_BYTES) if file.is_local else b""
    digest = xxhash.xxh3_64(head)
    digest.update(index)
    pieces: list[bytes | memoryview] = [head, index, digest.digest()]
    part = f"{os.path.dirname(path)}/.{os.urandom(8).hex()}.part"
    try:
        if is_url(path):
            from samerun._storage.remote import write_url

            write_url(path, memoryview(b"".join(pieces)))
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(part, "wb") as written:
            written.writelines(pieces)
        os.rename(part, path)
    except OSError as error:
        if not is_url(path):
            with contextlib.suppress(OSError):
                os.unlink(part)
        cause = error if isinstance(error, ReadError) else f"{error.strerror}."
        warnings.warn(
            f"An index could not be saved in the index= folder: {cause} Other hosts will build "
            "their own.",
            stacklevel=1,
        )
