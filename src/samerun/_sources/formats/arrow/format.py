"""Arrow IPC: files (Feather version 2) and streams. A block is a record batch.

Indexing decodes every batch once, to check its buffers and to see which columns have nulls. The
index keeps the schema and each message's offsets. A block is then decoded as a stream of its own:
the schema, the dictionaries that are in force, and its batches.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._sources.base import fingerprint_of
from samerun._sources.files import schema as schemas
from samerun._sources.files.columns import time_zone
from samerun._sources.files.conform import as_plain, expanded_size
from samerun._sources.files.format import BadRecordError, Block, Index, Indexing, OpenShard, Shard
from samerun._sources.files.options import Options
from samerun._sources.files.tables import Decoded, TableFormat
from samerun._sources.formats.arrow import messages as ipc
from samerun._sources.formats.arrow.messages import BATCH, IpcLayout, IpcMessage
from samerun._storage.content import CHUNK_BYTES, Content, compression_of
from samerun._storage.file import LocalFile

# Batches are merged into one block while it is below both sizes. Frozen, for `shuffle="blocks"`.
_TINY_ROWS, _TINY_BYTES = 256, 64 << 10
# Joining a block's batches copies them. Above this total, blocks are joined once and cached.
_MOST_JOINED_IN_PLACE = 16 << 20
_MOST_COPIED = 32 << 20
_FEATHER_1 = b"FEA1"
_DAMAGE = (pa.ArrowException, OSError, ValueError, OverflowError, StopIteration)
_ENCODED = (pa.DictionaryType, pa.RunEndEncodedType, pa.UnionType)
_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_MESSAGE = np.dtype(
    [("start", "<i8"), ("stop", "<i8"), ("id", "<i8"), ("is_batch", "?"), ("is_delta", "?")]
)

# One map of a file serves all its blocks, for as long as one of them is in use.
_maps: weakref.WeakValueDictionary[str, memoryview] = weakref.WeakValueDictionary()


class Arrow(TableFormat):
    name = "arrow"
    indexes_wanted_columns = True

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        if head.startswith((ipc.FILE_MAGIC + b"\0\0", _FEATHER_1 + b"\0\0\0\0")):
            return True
        length, root = (int.from_bytes(head[at : at + 4], "little") for at in (4, 8))
        return head.startswith(ipc.CONTINUATION) and length % 8 == 0 and 0 < root < length < 1 << 28

    def index(self, file: Indexing) -> Index:
        if file.content.read(0, 4) == _FEATHER_1:
            raise ValueError(
                f"{file.location} is a Feather version 1 file, which is not Arrow IPC. Write it "
                "again with pyarrow.feather.write_feather."
            )
        read = _MessageReader(file.content).read
        try:
            layout = IpcLayout(read, file.content.size, self.options.limits.record_bytes)
            indexer = _ArrowIndexer(file, layout.schema, read, self.options)
            for message in layout.messages:
                indexer.add(message)
        except BadRecordError as error:
            raise ValueError(
                f"{file.location} is damaged, cut off or not an Arrow file: {error}. Copy it "
                "again, or pass its format=."
            ) from None
        if not layout.has_end:
            file.warnings.append("lacks the mark that ends an Arrow stream, so it may be cut off.")
        return indexer.finish()

    def is_in_place(self, shards: list[Shard]) -> bool:
        if not all(shard.is_mapped for shard in shards):
            return False
        layouts = {shard.details["layout"] for shard in shards}
        joined = sum(shard.details["joined"] for shard in shards)
        return len(layouts) == 1 and None not in layouts and joined <= _MOST_JOINED_IN_PLACE

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        details = file.shard.details
        if reason := details["damaged"].get(str(block.start)):
            raise BadRecordError(reason)
        messages = np.frombuffer(file.written[details["schema_bytes"] :], _MESSAGE, block.stop)
        mine, is_simple = messages[block.start :], details["layout"] is not None
        wanted = np.concatenate([_current_dictionaries(messages[: block.start]), mine])
        try:
            decoder = _BatchDecoder(file.written[: details["schema_bytes"]], schema.names)
            if not decoder.names:
                return Decoded(pa.table({"": pa.nulls(block.rows)}))
            decoder.queue.extend(_fetch(file.content, wanted, is_simple))
            is_remote = not file.shard.file.is_local  # An ETag is weaker proof of no change.
            batches = [decoder.next_batch(validate=is_remote) for _ in mine[mine["is_batch"]]]
        except BadRecordError as error:
            raise BadRecordError(f"its record batch is damaged ({error})") from None
        if len(batches) == 1:
            return Decoded(batches[0])
        return Decoded(pa.concat_batches(batches) if is_simple else pa.Table.from_batches(batches))


class _ArrowIndexer:
    """Builds a file's index from its messages, in order."""

    def __init__(self, file: Indexing, schema: bytes, read: ipc.Read, options: Options) -> None:
        self._file, self._schema, self._read, self._options = file, schema, read, options
        self._decoder = _BatchDecoder(schema, options.columns)
        for name in self._decoder.names:
            for field in _all_fields(self._decoder.schema.field(name)):
                if (zone := getattr(field.type, "tz", None)) and field.type.unit != "ns":
                    time_zone(zone, f"The column {name!r} of {file.location}")
        file.write(schema)
        self._fields: dict[str, pa.Field] = {}
        self._blocks: list[Block] = []
        self._damaged: dict[str, str] = {}
        self._dictionaries: dict[int, list[IpcMessage]] = {}
        self._dictionary_bytes: dict[int, int] = {}
        self._count = self._joined = self._block_bytes = 0
        self._is_compressed = self._has_failed = False

    def add(self, message: IpcMessage) -> None:
        self._is_compressed |= message.is_compressed
        if message.kind == BATCH and not message.rows:
            return
        row = message.start, message.stop, message.dictionary_id, message.kind == BATCH
        self._file.write(np.array([(*row, message.is_delta)], _MESSAGE).tobytes())
        self._count += 1
        if message.kind == BATCH:
            self._add_batch(message)
            return
        key = message.dictionary_id
        if not message.is_delta:
            self._dictionaries[key], self._dictionary_bytes[key] = [], 0
        self._dictionaries.setdefault(key, []).append(message)
        self._dictionary_bytes[key] = self._dictionary_bytes.get(key, 0) + message.expanded
        what = f"{self._file.location}, with its dictionaries,"
        self._file.check_expanded(what, sum(self._dictionary_bytes.values()))
        self._feed(message)

    def finish(self) -> Index:
        decoder = self._decoder
        fields = [self._fields.get(f.name, schemas.without_nulls(f)) for f in decoder.schema]
        written = [decoder.written.field(i) for i in decoder.positions]
        kinds = [f.type for f in written]
        stored = [str(k.storage_type if isinstance(k, pa.ExtensionType) else k) for k in kinds]
        layout = fingerprint_of(repr(sorted(zip(decoder.names, stored, strict=True))))
        is_simple = not self._is_compressed and all(map(_is_cheap_to_gather, written))
        details = {
            "schema_bytes": len(self._schema),
            "damaged": self._damaged,
            "joined": self._joined,
            # Equal in files whose batches can be joined as stored; None if they cannot be.
            "layout": layout if is_simple else None,
        }
        return Index(pa.schema(fields), self._blocks, details)

    def _add_batch(self, message: IpcMessage) -> None:
        number, stored = self._count - 1, message.stop - message.start
        self._check_size(message, max(message.expanded, message.rows))
        try:
            size = self._examine(message) if self._decoder.names else 0
        except BadRecordError as error:
            self._has_failed = True
            where = f"its record batch, at byte {message.start:,},"
            self._damaged[str(number)] = f"{where} is damaged ({str(error)[:200]})"
            self._blocks.append(Block(message.rows, number, number + 1, stored))
            self._block_bytes = _TINY_BYTES  # Keep later batches out of the damaged block.
            return
        last = self._blocks[-1] if self._blocks else None
        if last and last.rows < _TINY_ROWS and max(self._block_bytes, stored) < _TINY_BYTES:
            if last.stop - last.start == 1:  # Its first batch will be copied too.
                self._joined += self._block_bytes
            self._joined += stored
            self._blocks[-1] = Block(
                last.rows + message.rows, last.start, number + 1, last.size + size
            )
            self._block_bytes += stored
        else:
            self._blocks.append(Block(message.rows, number, number + 1, size))
            self._block_bytes = stored

    def _examine(self, message: IpcMessage) -> int:
        """Check a batch and note its nulls. Return its size once it is decoded."""
        if self._has_failed:  # pyarrow's reader is unreliable after an error, so make a new one.
            self._decoder = _BatchDecoder(self._schema, self._options.columns)
            self._has_failed = False
            in_force = (each for known in self._dictionaries.values() for each in known)
            for dictionary in sorted(in_force, key=lambda each: each.start):
                self._feed(dictionary)
        self._feed(message)
        batch = self._decoder.next_batch(validate=True)
        size = expanded_size(batch)
        self._check_size(message, size)
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            own = self._decoder.schema.field(name)
            try:
                seen = schemas.observed_field(own, as_plain(array, schemas.with_nulls(own.type)))
            except MemoryError:
                raise
            except pa.ArrowException as error:
                raise ValueError(
                    f"The column {name!r} of {self._file.location} has a type that cannot be read "
                    f"({error}). Leave it out with columns=."
                ) from None
            self._fields[name] = schemas.common_field(self._fields.get(name, seen), seen)
        return size

    def _feed(self, message: IpcMessage) -> None:
        if self._decoder.names:
            self._decoder.queue.append(pa.py_buffer(self._read(message.start, message.stop)))

    def _check_size(self, message: IpcMessage, size: int) -> None:
        stored = message.stop - message.start + sum(self._dictionary_bytes.values())
        what = f"The record batch at byte {message.start:,} of {self._file.location}"
        self._options.limits.check_expanded(what, min(stored, self._file.content.file.size), size)


class _MessageReader:
    """Reads ahead, so that small messages share a request, and maps large ones where possible."""

    def __init__(self, content: Content) -> None:
        self._content, self._start, self._bytes = content, 0, memoryview(b"")

    def read(self, start: int, stop: int) -> memoryview:
        file = self._content.file
        if stop - start > _MOST_COPIED:
            if isinstance(file, LocalFile) and not compression_of(file.read(0, 8)):
                return file.map()[start:stop]
            return self._content.view(start, stop)
        if not self._start <= start <= stop <= self._start + len(self._bytes):
            ahead = start + (1 << 16 if file.is_local else CHUNK_BYTES)
            self._start, self._bytes = start, self._content.view(start, max(stop, ahead))
        return self._bytes[start - self._start : stop - self._start]


def _current_dictionaries(messages: NDArray[np.void]) -> NDArray[np.void]:
    """Return each dictionary's last full version, and the deltas since."""
    messages = messages[~messages["is_batch"]]
    keep = np.ones(len(messages), bool)
    for key in np.unique(messages["id"]):
        is_mine = messages["id"] == key
        last = np.flatnonzero(is_mine & ~messages["is_delta"]).max(initial=0)
        keep[:last] &= ~is_mine[:last]
    return messages[keep]  # type: ignore[no-any-return]


def _fetch(content: Content, messages: NDArray[np.void], share_map: bool) -> Iterator[pa.Buffer]:
    """Yield the messages' bytes. Adjacent messages are fetched in one read."""
    file, ranges = content.file, list[list[int]]()
    for start, stop in messages[["start", "stop"]].tolist():
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] = stop
        else:
            ranges.append([start, stop])
    if share_map and isinstance(content.view(0, 1).obj, pa.Buffer):  # The content is mapped.
        whole = _maps.setdefault(f"{file.location}:{file.key}", content.view(0, content.size))
        return (pa.py_buffer(whole).slice(start, stop - start) for start, stop in ranges)
    return (pa.py_buffer(content.view(start, stop)) for start, stop in ranges)


def _all_fields(field: pa.Field) -> Iterator[pa.Field]:
    yield field
    kind = getattr(field.type, "storage_type", field.type)
    for i in range(kind.num_fields):
        yield from _all_fields(kind.field(i))


def _is_cheap_to_gather(column: pa.Field) -> bool:
    """Return whether rows of several batches can be picked and joined quickly, as stored."""
    for field in _all_fields(column):
        kind = getattr(field.type, "storage_type", field.type)
        if isinstance(kind, _ENCODED + _VIEWS) or kind in (pa.string_view(), pa.binary_view()):
            return False
        is_marked = b"ARROW:extension:name" in (field.metadata or {})
        if field is not column and (is_marked or isinstance(field.type, pa.ExtensionType)):
            return False
    return True


class _BufferQueue(deque[pa.Buffer]):
    """Buffers that pyarrow reads as one stream, without a copy."""

    closed = False

    def read(self, size: int) -> pa.Buffer | bytes:
        if not self:
            return b""
        part = self.popleft()
        if part.size > size:
            self.appendleft(part.slice(size))
        return part.slice(0, min(size, part.size))


class _BatchDecoder:
    """Decodes the columns `names` (all, if empty) of the messages added to its `queue`."""

    def __init__(self, schema: bytes | memoryview, names: Sequence[str] | None) -> None:
        self.queue = _BufferQueue([pa.py_buffer(schema)])
        try:
            self.written = pa.ipc.read_schema(pa.py_buffer(schema))
            self.schema = schemas.schema_of(self.written)
            self.positions = [i for i, n in enumerate(self.schema.names) if not names or n in names]
            options = pa.ipc.IpcReadOptions(included_fields=self.positions, use_threads=False)
            self._reader = pa.ipc.open_stream(self.queue, options=options)
        except _DAMAGE as error:
            raise BadRecordError(f"its schema cannot be read ({error})") from None
        self.names = [self.schema.names[position] for position in self.positions]
        self._order = [name for name in names or self.names if name in self.names]

    def next_batch(self, *, validate: bool) -> pa.RecordBatch:
        """Raise `BadRecordError` if pyarrow refuses the bytes."""
        try:
            columns = dict(zip(self.names, self._reader.read_next_batch().columns, strict=True))
            # Drop extension types defined in Python, which are known only if they are imported.
            arrays = [columns[name] for name in self._order]
            arrays = [a.storage if isinstance(a.type, pa.ExtensionType) else a for a in arrays]
            batch = pa.RecordBatch.from_arrays(arrays, self._order)
            if validate:
                batch.validate()
                for array in arrays:
                    # Writers put a time of day in a date64, or 24:00 in a time. Neither is unsafe.
                    if pa.types.is_date64(array.type) or pa.types.is_time(array.type):
                        array = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
                    array.validate(full=True)
            return batch
        except MemoryError:
            raise
        except _DAMAGE as error:
            raise BadRecordError(error) from None
