"""A file's bytes by position, after any decompression or change of encoding.

A compressed stream has no positions, so it is unpacked once into the cache and read from there.
"""

from __future__ import annotations

import codecs
import io
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from samerun._storage.cache.store import Cache, CacheEntry, Write, key_of
from samerun._storage.file import File, ReadError
from samerun._storage.limits import Limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 8 << 20
DAMAGE = (OSError, EOFError, pa.ArrowException, zstd.ZstdError)
"""What reading a damaged stream raises. Catch `ReadError` first: it is an `OSError` too."""

_MAGIC = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_ZSTD_SKIPPABLE = b"\x2a\x4d\x18"


def compression_of(head: bytes) -> str | None:
    """Return the codec that a file's first bytes announce."""
    if head[1:4] == _ZSTD_SKIPPABLE and head[0] >> 4 == 5:
        return "zstd"
    return next((codec for magic, codec in _MAGIC.items() if head.startswith(magic)), None)


class Content:
    """Reads a file, or a buffer with its unpacked bytes. I/O fails with `ReadError` only."""

    def __init__(self, file: File, buffer: memoryview | None = None) -> None:
        self.file = file
        self.size = file.size if buffer is None else len(buffer)
        self._buffer, self.is_in_memory = buffer, buffer is not None

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, cut short at the end of the content."""
        stop = min(stop, self.size)
        if not 0 <= start < stop:
            return b""
        if self._buffer is None:
            return self.file.read(start, stop)
        return self._buffer[start:stop].tobytes()

    def view(self, start: int, stop: int) -> memoryview:
        """Return a range, without a copy if the content is mapped."""
        if self._buffer is None or start < 0:
            return memoryview(self.read(start, stop))
        return self._buffer[start : max(start, stop)]

    def chunks(self, start: int = 0, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        return (self.read(at, at + size) for at in range(start, self.size, size))

    def open(self) -> io.RawIOBase:
        """Return an unbuffered, seekable file. Each read of a URL is one request."""
        return _ContentFile(self)


class _ContentFile(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._content.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._content.size if size < 0 else self._position + size
        data = self._content.read(self._position, stop)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def decompressing(content: Content, codec: str, read_bytes: int = CHUNK_BYTES) -> Any:
    """Return a stream of the content, decompressed. Its `read` raises one of `DAMAGE`."""
    stored = io.BufferedReader(content.open(), read_bytes)
    if codec == "zstd":  # Arrow's reader refuses the windows of `zstd --long`, past 128 MiB.
        window = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdFile(stored, options={window: window.bounds()[1]})
    return pa.CompressedInputStream(stored, "gzip")  # It reads zlib too.


def copy_range(file: File, start: int, stop: int, cache: Cache, what: str) -> CacheEntry:
    """Return some of a remote file's bytes, through the cache. `what` is for messages."""

    def copy(write: Write) -> None:
        for at in range(start, stop, 4 * CHUNK_BYTES):
            write(file.read(at, min(at + 4 * CHUNK_BYTES, stop)))

    return cache.get(key_of("block", "range", file.key, start, stop), copy, what)


def unpack(
    file: File, codec: str | None, encoding: str | None, cache: Cache, limits: Limits
) -> CacheEntry:
    """Return a whole file decompressed, and converted from `encoding` to UTF-8."""

    def build(write: Write) -> None:
        if encoding is None:
            assert codec is not None
            _decompress(file, codec, limits, write)
            return
        plain = unpack(file, codec, None, cache, limits).data if codec else None
        try:
            for text in codecs.iterdecode(Content(file, plain).chunks(), encoding):
                write(text.encode())
        except UnicodeError as error:
            message = f"{file.location} is not {encoding} text ({error}). Pass its encoding=."
            raise ValueError(message) from None

    key = key_of("block", "unpacked", file.key, codec, encoding)
    return cache.get_often(key, build, file.location)


def _decompress(file: File, codec: str, limits: Limits, write: Write) -> None:
    stream, size = decompressing(Content(file), codec), 0
    while True:
        try:
            chunk = stream.read(CHUNK_BYTES)
        except ReadError:
            raise
        except DAMAGE as error:
            raise ValueError(
                f"{file.location} is a damaged or cut-off {codec} file ({error}), so its rows "
                "cannot be counted. Copy it again, or leave it out."
            ) from None
        if not chunk:
            return
        size += len(chunk)
        limits.check_expanded(file.location, file.size, size)
        write(chunk)
