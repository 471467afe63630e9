"""Finding the messages of an Arrow IPC file or stream, and the sizes that they claim.

pyarrow decodes messages, but gives neither their offsets nor their decompressed sizes. This module
reads just those from the FlatBuffers metadata, as Arrow's File.fbs and Message.fbs lay it out. It
raises `BadRecordError` if it cannot find where each message starts and stops.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from samerun._sources.files.format import BadRecordError

FILE_MAGIC = b"ARROW1"
CONTINUATION = b"\xff\xff\xff\xff"
SCHEMA, DICTIONARY, BATCH = 1, 2, 3

_VERSION_4 = 3
_EARLY_COMPRESSION = b"ARROW:experimental_compression"

Read = Callable[[int, int], bytes | memoryview]


class IpcMessage(NamedTuple):
    kind: int
    start: int
    stop: int
    rows: int = 0
    dictionary_id: int = 0
    is_delta: bool = False
    expanded: int = 0
    """The decompressed size of the message's buffers, as the file states it."""
    is_compressed: bool = False


class IpcLayout:
    """A file's schema, as the message that starts a stream, and its other messages."""

    def __init__(self, read: Read, size: int, most_metadata: int) -> None:
        self._read, self._size, self._most_metadata = read, size, most_metadata
        self.has_end = True
        if bytes(read(0, len(FILE_MAGIC))) == FILE_MAGIC:
            footer = self.footer()
            self.schema, self.messages = _schema_message(footer), self._from_footer(footer)
        elif (first := self._message(0)) and first.kind == SCHEMA:
            self.schema, self.messages = bytes(read(0, first.stop)), self._following(first.stop)
        else:
            raise BadRecordError("it does not start with a schema")

    def footer(self) -> _FlatTable:
        tail = bytes(self._read(max(0, self._size - 10), self._size))
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != FILE_MAGIC or length + 18 > self._size:
            raise BadRecordError("it does not end with a footer")
        return self._metadata(self._size - 10 - length, length)

    def _from_footer(self, footer: _FlatTable) -> Iterator[IpcMessage]:
        total, known = 0, set()
        for field_id, kind in ((2, DICTIONARY), (3, BATCH)):
            for start, head, body in footer.structs(field_id, "<qi4xq"):
                message = self._message(start) if start > 0 else None
                if not message or (message.kind, message.stop) != (kind, start + head + body):
                    raise BadRecordError(f"its footer does not match the message at byte {start:,}")
                if (total := total + head + body) > self._size:
                    raise BadRecordError("its messages overlap")
                if kind == DICTIONARY:
                    if message.is_delta != (message.dictionary_id in known):
                        raise BadRecordError("it replaces a dictionary, which only a stream may")
                    known.add(message.dictionary_id)
                yield message

    def _following(self, at: int) -> Iterator[IpcMessage]:
        while at < self._size and (message := self._message(at)):
            if message.kind not in (DICTIONARY, BATCH):
                raise BadRecordError(f"the message at byte {at:,} is not a record batch")
            yield message
            at = message.stop
        self.has_end = at < self._size
        rest = bytes(self._read(at, min(at + 4096, self._size))).removeprefix(CONTINUATION)
        if any(rest) or self._size - at > 4096:
            raise BadRecordError(f"more follows the end of its stream, at byte {at:,}")

    def _message(self, start: int) -> IpcMessage | None:
        """Return the message at `start`, or None at the end-of-stream marker."""
        prefix = bytes(self._read(start, start + 8))
        skip = 4 if prefix.startswith(CONTINUATION) else 0  # Arrow before 0.15 left it out.
        (length,) = _unpack("<I", prefix, skip)
        if not length:
            return None
        metadata = self._metadata(start + skip + 4, length)
        body = start + skip + 4 + length
        kind, stop = metadata.number(1, "B"), body + metadata.number(3, "<q")
        if not body <= stop <= self._size:
            raise BadRecordError(f"the message at byte {start:,} runs past its end")
        message = IpcMessage(kind, start, stop)
        if kind not in (DICTIONARY, BATCH):
            return message
        batch = metadata.table(2)
        if kind == DICTIONARY:
            is_delta = bool(batch.number(2, "?"))
            message = message._replace(dictionary_id=batch.number(0, "<q"), is_delta=is_delta)
            batch = batch.table(1)
        rows = batch.number(0, "<q")
        if rows < 0 or rows != next(batch.structs(1, "<qq"), [rows])[0]:
            raise BadRecordError(f"the message at byte {start:,} claims {rows:,} rows")
        if not batch.offset(3) and _EARLY_COMPRESSION not in metadata.data:
            return message._replace(rows=rows, expanded=stop - body)
        expanded = 0
        for offset, length in batch.structs(2, "<qq"):
            # pyarrow refuses the other buffers before it allocates anything.
            if length >= 8 and body <= (at := body + offset) <= stop - 8:
                (claim,) = _unpack("<q", self._read(at, at + 8), 0)
                expanded += length if claim < 0 else claim  # -1 means that it is stored as it is.
        return message._replace(rows=rows, expanded=expanded, is_compressed=True)

    def _metadata(self, start: int, length: int) -> _FlatTable:
        if start + length > self._size:
            raise BadRecordError(f"the metadata at byte {start:,} runs past its end")
        if length > self._most_metadata:
            raise BadRecordError(f"it has {length:,} bytes of metadata, past the limit")
        data = bytes(self._read(start, start + length))
        return _FlatTable(data, _unpack("<I", data, 0)[0])


class _FlatTable(NamedTuple):
    """A FlatBuffers table. A field's id is its position in the table's definition."""

    data: bytes
    at: int

    def offset(self, field_id: int) -> int:
        """Return where a field is, or 0 if it was left at its default."""
        vtable = self.at - _unpack("<i", self.data, self.at)[0]
        if 4 + 2 * field_id >= _unpack("<H", self.data, vtable)[0]:
            return 0
        relative = _unpack("<H", self.data, vtable + 4 + 2 * field_id)[0]
        return self.at + relative if relative else 0

    def number(self, field_id: int, code: str) -> int:
        at = self.offset(field_id)
        return int(_unpack(code, self.data, at)[0]) if at else 0

    def table(self, field_id: int) -> _FlatTable:
        if not (at := self.offset(field_id)):
            raise BadRecordError("its metadata lacks a part")
        return _FlatTable(self.data, at + _unpack("<I", self.data, at)[0])

    def structs(self, field_id: int, code: str) -> Iterator[tuple[int, ...]]:
        if self.offset(field_id):
            start, size = self.table(field_id).at, struct.calcsize(code)
            for number in range(_unpack("<I", self.data, start)[0]):
                yield _unpack(code, self.data, start + 4 + number * size)


def schema_metadata(file: bytes) -> list[tuple[bytes, bytes]]:
    """Return the schema's metadata as (key, value) pairs. pyarrow's dict loses repeated keys."""
    footer = IpcLayout(lambda start, stop: file[start:stop], len(file), len(file)).footer()
    data, schema = footer.data, footer.table(1)

    def text(pair: _FlatTable, field_id: int) -> bytes:
        return b"".join(bytes(byte) for byte in pair.structs(field_id, "B"))

    offsets = enumerate(offset for (offset,) in schema.structs(2, "<I"))
    pairs = [_FlatTable(data, schema.table(2).at + 4 + 4 * i + offset) for i, offset in offsets]
    return [(text(pair, 0), text(pair, 1)) for pair in pairs]


def _unpack(code: str, data: bytes | memoryview, at: int) -> tuple[int, ...]:
    if not 0 <= at <= len(data) - struct.calcsize(code):
        raise BadRecordError("its metadata is incomplete")
    return struct.unpack_from(code, data, at)


def _schema_message(footer: _FlatTable) -> bytes:
    """Wrap a footer in a message whose header is the footer's schema.

    Not every writer repeats the schema at the start of a file, and writing it anew with pyarrow
    would number the dictionaries differently.
    """
    version = max(footer.number(0, "<h"), _VERSION_4)  # Early writers left it out of footers.
    # The root's offset, a vtable for version, header type and header, and the table itself.
    head = struct.pack("<I5H2xihBx", 16, 10, 12, 4, 6, 8, 12, version, SCHEMA)
    if (schema := footer.table(1).at) >= len(footer.data):
        raise BadRecordError("its footer lacks the schema")
    metadata = head + struct.pack("<I4x", 8 + schema) + footer.data + bytes(-len(footer.data) % 8)
    return CONTINUATION + len(metadata).to_bytes(4, "little") + metadata
