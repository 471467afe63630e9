"""Decoding chosen Arrow IPC messages with pyarrow, as if they made a stream."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Sequence

import pyarrow as pa
from pyarrow import types

from samerun._sources.files import schema as schemas
from samerun._sources.files.format import BadRecordError

_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, StopIteration)


class _BufferQueue(io.RawIOBase):
    """A stream of the buffers that are appended to `parts`."""

    def __init__(self) -> None:
        self.parts: deque[pa.Buffer] = deque()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> pa.Buffer | bytes:
        if not self.parts:
            return b""
        part = self.parts.popleft()
        if part.size > size:
            self.parts.appendleft(part.slice(size))
        return part.slice(0, min(size, part.size))


class BatchDecoder:
    """Decodes the messages that it is fed, without copying them. No `names` means all.

    Where pyarrow refuses the bytes, it raises `BadRecordError`, as `validate` does.
    """

    def __init__(self, schema: bytes | memoryview, names: Sequence[str] | None) -> None:
        self._queue = _BufferQueue()
        self.feed(schema)
        try:
            self.written = pa.ipc.read_schema(pa.py_buffer(schema))
            self.schema = schemas.schema_of(self.written)
            self.positions = [i for i, n in enumerate(self.schema.names) if not names or n in names]
            options = pa.ipc.IpcReadOptions(included_fields=self.positions, use_threads=False)
            self._reader = pa.ipc.open_stream(self._queue, options=options)
        except _DAMAGE as error:
            raise BadRecordError(error) from None
        self.names = [self.schema.names[position] for position in self.positions]
        self._order = [name for name in names or self.names if name in self.names]

    def feed(self, messages: pa.Buffer | bytes | memoryview) -> None:
        buffer = messages if isinstance(messages, pa.Buffer) else pa.py_buffer(messages)
        self._queue.parts.append(buffer)

    def next_batch(self) -> pa.RecordBatch:
        try:
            columns = dict(zip(self.names, self._reader.read_next_batch().columns, strict=True))
            # Drop extension types defined in Python, which are known only if they are imported.
            arrays = [columns[name] for name in self._order]
            arrays = [a.storage if isinstance(a.type, pa.ExtensionType) else a for a in arrays]
            return pa.RecordBatch.from_arrays(arrays, self._order)
        except MemoryError:
            raise
        except _DAMAGE as error:
            raise BadRecordError(error) from None


def validate(batch: pa.RecordBatch) -> None:
    try:
        batch.validate()
        for array in batch.columns:
            # Several writers put a time of day in a date64, or 24:00 in a time. Neither is unsafe.
            if types.is_date64(array.type) or types.is_time(array.type):
                array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
            array.validate(full=True)
    except _DAMAGE as error:
        raise BadRecordError(error) from None
