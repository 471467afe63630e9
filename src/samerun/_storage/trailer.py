"""Metadata at the end of a byte string, for writers that know it only once the body is written.

The layout is the body, the metadata, and the metadata's length in 8 little-endian bytes.
"""

from __future__ import annotations

_LENGTH_BYTES = 8


def trailer(metadata: bytes) -> bytes:
    """Return what to write after the body."""
    return metadata + len(metadata).to_bytes(_LENGTH_BYTES, "little")


def split_trailer(data: memoryview) -> tuple[memoryview, memoryview]:
    """Return the body and the metadata, without copying them.

    >>> body, metadata = split_trailer(memoryview(b"rows" + trailer(b"{}")))
    >>> bytes(body), bytes(metadata)
    (b'rows', b'{}')
    """
    end = len(data) - _LENGTH_BYTES
    start = end - int.from_bytes(data[end:], "little")
    return data[:start], data[start:end]
