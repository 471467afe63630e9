"""How decoded rows lie in a cache entry, and how a batch is gathered from many entries.

Array columns are *packed* into rows, so that a shuffled row costs a cache miss or two instead of
one for each column. The other columns are Arrow batches, called *segments*, so that a large block
is never in memory whole. A JSON trailer says where each part lies, and why any rows are bad.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.batches import ALIGNMENT
from samerun._sources.files.columns import Dense, as_indices, to_dense, view_numbers
from samerun._sources.files.schema import array_spec, with_nulls
from samerun._storage.cache.store import Write
from samerun._storage.file import BytesLike
from samerun._storage.trailer import split_trailer, trailer

VERSION = 2
_PACKED_AT_A_TIME = 1 << 21  # bytes. With fewer, threads that pack wait longer for the GIL.
_GATHERED_AT_A_TIME = 512  # rows, which stay in the CPU's cache until they are unpacked
_CACHE_LINE = 64
_MOST_FETCHED_AHEAD = 256  # bytes of a row. The processor reads longer ones ahead by itself.
_WIDEST_BY_ADDRESS = 1 << 14  # NumPy refuses a view of wider rows that spans the address space.

_Bytes = NDArray[np.uint8]


class Segment(NamedTuple):
    """Consecutive rows to store: an array for each column, and why any of the rows are bad."""

    rows: int
    arrays: list[pa.Array]
    bad: Mapping[int, str]


class Loaded(NamedTuple):
    """An entry's rows in memory."""

    bad: Mapping[int, str]
    segments: Sequence[pa.RecordBatch] = ()
    firsts: Sequence[int] = ()
    """Each segment's first id."""
    packed: Any = None
    """The packed rows, as a 2-D array of bytes."""
    address: int = 0


class BlockLayout:
    def __init__(self, schema: pa.Schema, *, packs: bool) -> None:
        specs = [array_spec(field) if packs else None for field in schema]
        # Array column number i is the field "v<i>" of a packed row, and its null flag is "g<i>".
        parts = [(f"v{i}", *spec) for i, spec in enumerate(specs) if spec]
        parts.sort(key=lambda part: -part[1].itemsize)
        nulls = [(f"g{i}", bool) for i, f in enumerate(schema) if specs[i] and f.nullable]
        self._row = np.dtype([*parts, *nulls], align=True)
        self.width = self._row.itemsize
        self._spans = []
        """Adjacent fields of one type, copied in one call: the type, their names, their place."""
        fields: Mapping[str, Any] = self._row.fields or {}
        for kind, run in groupby(fields, lambda name: fields[name][0]):
            names, strides = list(run), np.empty((1, 1), kind).strides[1:]
            self._spans.append((kind, names, (fields[names[0]][1], (self.width, *strides))))
        self.packed = [(i, field) for i, field in enumerate(schema) if specs[i]]
        self._others = [i for i, spec in enumerate(specs) if not spec]
        self.rest = pa.schema(map(schema.field, self._others))
        self._stored = pa.schema((field.name, with_nulls(field.type)) for field in self.rest)

    def write(self, segments: Iterable[Segment], write: Write) -> None:
        """Store the rows. Packed rows must be contiguous, so the smaller of the two kinds waits."""
        rows, size, firsts, offsets, bad = 0, 0, [], [], dict[int, str]()
        held: list[BytesLike] = []
        packed_first = True
        for segment in segments:
            rest = b""
            if self._others:
                arrays = [segment.arrays[i] for i in self._others]
                rest = pa.RecordBatch.from_arrays(arrays, schema=self._stored).serialize()
                firsts.append(rows)
                offsets.append(size)
            if not rows:
                packed_first = segment.rows * self.width >= len(rest)
            (held.append if packed_first else write)(rest)
            for packed in self._pack(segment):
                write(packed) if packed_first else held.append(packed.copy())
            bad |= {rows + row: reason for row, reason in segment.bad.items()}
            rows, size = rows + segment.rows, size + len(rest)
            del segment, rest  # Or they would stay while the next is decoded.
        first = rows * self.width if packed_first else size
        for data in (bytes(-first % ALIGNMENT), *held):
            write(data)
        second = first + -first % ALIGNMENT
        starts = (0, second) if packed_first else (second, 0)
        write(trailer(json.dumps([rows, *starts, firsts, offsets, bad]).encode()))

    def _pack(self, segment: Segment) -> Iterator[_Bytes]:
        """Yield the packed rows, a few at a time and in one buffer."""
        if not self.width:
            return
        rows, arrays, _ = segment
        at_a_time = max(_PACKED_AT_A_TIME // self.width, min(len(self.packed), 1024), 1)
        buffer = np.zeros((min(at_a_time, rows), self.width), np.uint8)
        columns: dict[str, Any] = {}
        for i, field in self.packed:
            if arrays[i].null_count:
                columns[f"v{i}"], columns[f"g{i}"] = to_dense(arrays[i], field)
            else:
                columns[f"v{i}"] = view_numbers(arrays[i], field)
        no_nulls = np.zeros(rows, bool)
        for start in range(0, rows, at_a_time):
            count = min(at_a_time, rows - start)
            for kind, names, within in self._spans:
                values = [columns.get(name, no_nulls)[start : start + count] for name in names]
                out = np.ndarray((count, len(names), *kind.shape), kind.base, buffer, *within)
                if len(names) == 1:
                    out[:, 0] = values[0]
                    continue
                # Columns that lie a power of two apart would share one set of the CPU's cache.
                stacked = np.empty((len(names), count + 16), kind)[:, :count]
                out[...] = np.stack(values, out=stacked).swapaxes(0, 1)
            yield buffer[:count]

    def read(self, entry: memoryview, ids: range) -> Loaded:
        data, summary = split_trailer(entry)
        rows, packed_at, rest_at, firsts, offsets, bad = json.loads(summary.tobytes())
        assert rows == len(ids)  # A gather by address checks no bounds.
        packed = np.frombuffer(data, np.uint8, rows * self.width, packed_at)
        messages = (pa.py_buffer(data[rest_at + offset :]) for offset in offsets)
        return Loaded(
            {int(row): reason for row, reason in bad.items()},
            [pa.ipc.read_record_batch(message, self._stored) for message in messages],
            [ids.start + row for row in firsts],
            packed.reshape(rows, self.width),
            packed.ctypes.data,
        )

    def gather_packed(self, blocks: list[Loaded], which: Ids, rows: Ids) -> dict[str, Dense]:
        """Return the array columns of row `rows[i]` of `blocks[which[i]]`, for each i."""
        columns, copies = dict[str, NDArray[Any]](), []
        for kind, names, within in self._spans:
            padding = -len(rows) % ALIGNMENT if len(names) > 1 else 0  # to align each column
            out = np.empty((len(names), len(rows) + padding), kind)[:, : len(rows)]
            columns.update(zip(names, out, strict=True))
            copies.append((out, within, (len(names), *kind.shape)))
        starts = range(0, len(rows), _GATHERED_AT_A_TIME)
        parts = [slice(start, start + _GATHERED_AT_A_TIME) for start in starts]
        for part, packed in zip(parts, _packed_rows(blocks, which, rows, parts), strict=True):
            for out, within, shape in copies:
                values = np.ndarray((len(packed), *shape), out.dtype, packed, *within)
                out[:, part] = values.swapaxes(0, 1)
        return {f.name: Dense(columns[f"v{i}"], columns.get(f"g{i}")) for i, f in self.packed}


def _packed_rows(blocks: list[Loaded], which: Ids, rows: Ids, parts: list[slice]) -> Iterator[Any]:
    """Yield the bytes of each part's rows. The cost does not grow with the count of blocks."""
    width = blocks[0].packed.shape[1]
    if len(blocks) == 1 or not width:
        yield from (blocks[0].packed.take(rows[part], 0, mode="clip") for part in parts)
        return
    if width > _WIDEST_BY_ADDRESS:
        places = list(zip(which.tolist(), rows.tolist(), strict=True))
        yield from (np.array([blocks[i].packed[row] for i, row in places[part]]) for part in parts)
        return
    # These views span all the blocks, and start a row at every byte. Only real rows are read.
    addresses = np.array([block.address for block in blocks])
    lowest, highest = blocks[addresses.argmin()], blocks[addresses.argmax()]
    span = highest.address + highest.packed.size - lowest.address
    memory = as_strided(lowest.packed, (span,), (1,), writeable=False)
    records: NDArray[np.void] = np.ndarray(span - width + 1, f"V{width}", memory, strides=(1,))
    offsets = (addresses - lowest.address).take(which) + rows * width
    # A byte in each cache line that a row can touch.
    lines = [*range(0, width - math.gcd(width, _CACHE_LINE), _CACHE_LINE), width - 1]
    shifted = [memory[line:] for line in lines] if width <= _MOST_FETCHED_AHEAD else []
    for some in map(offsets.__getitem__, parts):
        # Taking single bytes is a loop so short that many of its cache misses overlap.
        for view in shifted:
            view.take(some, mode="clip")
        yield records[some]


def gather_rest(
    segments: list[pa.RecordBatch], bounds: list[int], rows: Ids, positions: Ids | None
) -> pa.RecordBatch:
    """Return rows of the segments, as `group` has sorted them, in their first order."""
    parts = []
    for segment, (start, stop) in zip(segments, pairwise(bounds), strict=True):
        if stop - start > 8:
            parts.append(segment.take(as_indices(rows[start:stop])))
        else:
            parts += [segment.slice(row, 1) for row in rows[start:stop].tolist()]
    table = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    return table if positions is None else table.take(as_indices(positions))
