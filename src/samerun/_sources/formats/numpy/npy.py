"""Rows of NumPy arrays, along their first axis, and the `.npy` format, whose batch is an array.

A batch is one `take` from each mapped array that it touches. A local array is mapped where it lies,
inside an archive too. A compressed one is unpacked into the cache whole, and a remote one is copied
there a block at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import ArraySpec, ColumnSpec, describe_array
from samerun._sources.files.columns import Dense, Gathered
from samerun._sources.files.format import (
    BLOCK_BYTES,
    BadRecordError,
    Block,
    Index,
    IndexedFormat,
    Indexing,
    ReadRequest,
)
from samerun._sources.files.indexed_source import IndexedSource, group
from samerun._sources.files.schema import LABEL
from samerun._sources.files.shards import Shards
from samerun._sources.npy_header import MAGIC, NpyHeader, read_header
from samerun._storage.cache.store import CacheEntry, Write, key_of, protect_prefetched
from samerun._storage.content import Content
from samerun._storage.limits import WAY_OUT, LimitError
from samerun._storage.sizes import show_size

_Rows = tuple[NDArray[Any], np.dtype[Any]]
"""Mapped rows as raw bytes, and their dtype."""
_NAME = "array"
_UNREAD = "has bytes after the rows that its header counts, which are unread."


class StoredArray(NamedTuple):
    header: NpyHeader
    start: int | None
    """The offset of its header in the file's content, or None if it is deflated."""
    damage: str | None = None


class ArrayFormat(IndexedFormat):
    has_sparse_columns = True  # `ArrayFileSource` compares the files itself, with better messages.

    @classmethod
    def open(cls, request: ReadRequest) -> ArrayFileSource:
        return ArrayFileSource(Shards(cls, request))

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field:
        return a

    def check(self, header: NpyHeader, size: int, what: str, file: Indexing) -> None:
        """Refuse an array, stored in `size` bytes, that cannot be read by rows."""
        way_out = " Or name the other arrays with columns=." if self.name == "npz" else ""
        if header.dtype.hasobject:
            raise ValueError(
                f"{what} holds pickled Python objects, and loading those could run any code. Save "
                f"numbers or strings instead, or use Parquet for rows of unequal length.{way_out}"
            )
        if header.file_bytes != size:
            raise ValueError(
                f"{what} is damaged or cut off: its header claims {header.file_bytes:,} bytes, and "
                f"it has {size:,}. Copy or save it again, or let it be written to its end."
            )
        if not header.shape:
            raise ValueError(
                f"{what} is a single value, with no axis for rows. Save it with one.{way_out}"
            )
        limits = self.options.limits
        if header.row_bytes > limits.record_bytes:
            raise LimitError(
                f"{what} has rows of {show_size(header.row_bytes)}, past the limit of "
                f"{show_size(limits.record_bytes)}. {WAY_OUT}"
            )
        if not header.row_bytes:  # Empty rows take no bytes, so a header could claim any number.
            cells = math.prod(n or 1 for n in header.shape)
            file.check_expanded(what, min(cells, 2**63))

    def inflate(self, content: Content, name: str, write: Write) -> None:
        """Write out a deflated array with its header, or raise `BadRecordError`."""
        raise NotImplementedError

    def name_array(self, name: str, location: str) -> str:
        return f"The array {show(name)} of {location}" if self.name == "npz" else location


def index_of(
    wanted: dict[str, StoredArray], names: Iterable[str], alike: list[StoredArray]
) -> Index:
    """Size blocks by `alike`, all arrays of this length, so that `columns=` does not move them."""
    rows, row_bytes = alike[0].header.shape[0], sum(array.header.row_bytes for array in alike)
    # Rows can be read without the rest unless an array is deflated or in Fortran order.
    is_sliceable = row_bytes and not any(a.start is None or a.header.is_fortran for a in alike)
    step = max(1, BLOCK_BYTES // row_bytes if is_sliceable else rows)
    spans = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    blocks = [Block(stop - start, start, stop, (stop - start) * row_bytes) for start, stop in spans]
    return Index(pa.schema(pa.field(name, pa.binary(), False) for name in names), blocks, wanted)


class ArrayFileSource(IndexedSource[ArrayFormat]):
    """A sample is a dict of rows, by the arrays' names."""

    def __init__(self, shards: Shards[ArrayFormat]) -> None:
        super().__init__(shards)
        self._arrays = [
            {name: StoredArray(NpyHeader(*h), *rest) for name, (h, *rest) in shard.details.items()}
            for shard in shards.all
        ]
        self.specs = {name: self._common_spec(name) for name in self.schema.names}
        for i, field in enumerate(self.fields):
            if spec := self.specs.get(field.name):
                self.fields[i] = field.with_metadata({LABEL: describe_array(*spec)})

    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        return {
            name: array.tolist() if array.dtype.kind in "SU" else Dense(array)
            for name, array in self.take(ids).items()
        }

    def samples(self, ids: Ids) -> list[Sample]:
        gathered = self.gather(ids)
        names = [field.name for field in self.fields]
        # Iterating gives NumPy's scalars, so a batch has the same dtype after `map`.
        columns = [getattr(gathered[name], "array", gathered[name]) for name in names]
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    def column_specs(self) -> dict[str, ColumnSpec]:
        specs = {name: None if spec[0].kind in "SU" else spec for name, spec in self.specs.items()}
        return super().column_specs() | specs

    def _cached_size(self, number: int) -> int:
        shard, piece = self._pieces[number]
        return sum(
            max(1, piece.rows * array.header.row_bytes)
            for array in self._arrays[shard].values()
            if not self.shards.all[shard].is_mapped or array.start is None
        )

    def take(self, ids: Ids) -> dict[str, NDArray[Any]]:
        """Return these rows of each array, contiguous and in this machine's byte order."""
        numbers, bounds, rows, positions = group(self._boundaries, ids)
        keys = [(number, name) for name in self.specs for number in numbers]
        loaded = dict(zip(keys, self.mapped(keys, self._load), strict=True))
        for number in numbers:
            self.shards.all[self._pieces[number][0]].check_map()
        arrays, reasons = {}, dict[int, str]()
        for name, (dtype, shape) in self.specs.items():
            out = np.empty((len(ids), *shape), dtype)
            for number, start, stop in zip(numbers, bounds, bounds[1:], strict=False):
                if isinstance(mapped := loaded[number, name], str):
                    bad = (rows[start:stop] + self._boundaries[number]).tolist()
                    reasons |= dict.fromkeys(bad, mapped)
                elif out.nbytes:
                    _take(mapped[0], mapped[1], rows[start:stop], out[start:stop])
            arrays[name] = out if positions is None else out.take(positions, 0)
        if not reasons:
            for array in arrays.values():
                for row in _rows_of_bad_text(array):
                    reasons[int(ids[row])] = "its text holds a number that is no character"
        if reasons:
            raise self.undecodable(reasons)
        return arrays

    def _common_spec(self, name: str) -> ArraySpec:
        specs: dict[ArraySpec, str] = {}
        for shard, arrays in zip(self.shards.all, self._arrays, strict=True):
            if name not in arrays:
                raise ValueError(
                    f"{shard.file.location} lacks the array {name!r}, which other files have. "
                    "Name those that all have with columns=, or read the files apart."
                )
            header = arrays[name].header
            spec = header.dtype.newbyteorder("="), tuple(header.shape[1:])
            specs.setdefault(spec, self.shards.format.name_array(name, shard.file.location))
        widest = max(specs, key=lambda spec: spec[0].itemsize)
        for spec in specs:
            is_text = spec[0].kind == widest[0].kind and spec[0].kind in "SU"
            if spec[1] != widest[1] or not (is_text or spec[0] == widest[0]):
                raise ValueError(
                    f"{specs[spec]} has rows of {describe_array(*spec)}, but {specs[widest]} has "
                    f"rows of {describe_array(*widest)}. Save them alike, or read the files apart."
                )
        return widest

    def _fetch(self, number: int) -> int:
        entries = [self._load((number, name))[1] for name in self.specs]
        return sum(protect_prefetched(entry) for entry in entries if entry)

    def _load(self, key: tuple[int, str]) -> tuple[_Rows | str, CacheEntry | None]:
        """Return a piece of an array, or else why it is bad. Any thread may call it."""
        (number, piece), name, shards = self._pieces[key[0]], key[1], self.shards
        shard, (header, start, damage) = shards.all[number], self._arrays[number][name]
        if damage:
            return damage, None
        if start is not None:
            first = start + header.size + piece.start * header.row_bytes
            values, entry = shards.load(shard, first, first + piece.rows * header.row_bytes)
        else:
            try:
                entry = shards.cache.get(
                    key_of("block", "inflated", shard.file.key, name),
                    lambda write: shards.format.inflate(shards.open(shard).content, name, write),
                    f"an array of {shard.file.location}",
                )
            except BadRecordError as error:
                return str(error), None
            values = entry.data[header.size :]
        if header.is_fortran and header.row_bytes:
            cells = np.ndarray(header.shape, f"V{header.dtype.itemsize}", values, order="F")
            return (cells, header.dtype), entry
        return (np.ndarray((piece.rows, header.row_bytes), "u1", values), header.dtype), entry


def _take(mapped: NDArray[Any], dtype: np.dtype[Any], rows: Ids, out: NDArray[Any]) -> None:
    # Rows are taken as bytes, since `take` would copy all of an unaligned array, as in an archive.
    if mapped.dtype.kind == "V":
        out[...] = mapped[rows].view(dtype)
    elif dtype == out.dtype:
        mapped.take(rows, 0, out.reshape(len(out), -1).view("u1"), "clip")  # "raise" would buffer
    else:
        out[...] = np.ndarray(out.shape, dtype, mapped.take(rows, 0))


def _rows_of_bad_text(array: NDArray[Any]) -> list[int]:
    if array.dtype.names:
        return [row for name in array.dtype.names for row in _rows_of_bad_text(array[name])]
    if array.dtype.kind != "U" or not array.nbytes:
        return []
    codes = np.ascontiguousarray(array).reshape(len(array), -1).view("u4")
    return np.flatnonzero(codes.max(axis=1) > 0x10FFFF).tolist()


class Npy(ArrayFormat):
    name = "npy"

    @classmethod
    def open(cls, request: ReadRequest) -> ArrayFileSource:
        files, options = request.files, request.options
        if options.fill:
            raise ValueError(
                f"fill= does not apply to npy files, such as {files[0].location}. Leave it out."
            )
        whole = request._replace(options=dataclasses.replace(options, columns=None))
        return NpySource(Shards(cls, whole), options.columns)

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def index(self, file: Indexing) -> Index:
        header = read_header(file.content.open().read, file.location)
        size, claimed = file.content.size, header.file_bytes
        self.check(header, min(size, claimed), file.location, file)
        if file.content.read(claimed, claimed + len(MAGIC)) == MAGIC:
            raise ValueError(
                f"{file.location} holds several arrays, one after another. Save each in a file of "
                "its own, or join them into one."
            )
        if claimed < size:
            file.warnings.append(_UNREAD)
        array = StoredArray(header, 0)
        return index_of({_NAME: array}, [_NAME], [array])


class NpySource(ArrayFileSource):
    """Rows of .npy files, as bare arrays. `columns=` picks fields of a structured array."""

    def __init__(self, shards: Shards[ArrayFormat], columns: tuple[str, ...] | None) -> None:
        super().__init__(shards)
        self.fields, self._columns_asked = [], columns
        dtype, shape = self.specs[_NAME]
        if unknown := [name for name in columns or () if name not in (dtype.names or ())]:
            choose = f"Choose from {', '.join(map(repr, dtype.names))}." if dtype.names else ""
            raise ValueError(
                f"columns= names {show(unknown[0])}, which is not a field of the array in "
                f"{shards.all[0].file.location}. {choose or 'It has none, so leave columns= out.'}"
            )
        picked = np.dtype([(name, dtype[name]) for name in columns]) if columns else dtype
        self.row_spec = picked, shape

    def over(self, shards: Shards[ArrayFormat]) -> NpySource:
        return NpySource(shards, self._columns_asked)

    def version(self) -> object:
        return super().version(), self._columns_asked

    def column_types(self) -> dict[str, str]:
        return {"": describe_array(*self.row_spec)}

    def batch(self, ids: Ids) -> NDArray[Any]:
        self.start_batch()
        array = self.take(ids)[_NAME]
        if self._columns_asked:
            return array[list(self._columns_asked)].astype(self.row_spec[0])
        return array

    def samples(self, ids: Ids) -> list[Sample]:
        return list(self.batch(ids))

    def column_specs(self) -> Any:
        return None  # A batch is a bare array.
