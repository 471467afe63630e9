"""NumPy's `.npy`. Rows are the first axis: a sample is an array or a scalar, a batch an array."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import describe_array
from samerun._sources.files.format import Index, Indexing, ReadRequest
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.formats.numpy.source import ArrayFormat, ArraySource, StoredArray, index_of
from samerun._sources.npy_header import MAGIC, read_header

_NAME = "array"


class Npy(ArrayFormat):
    name = "npy"

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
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
        if claimed > size and not header.dtype.hasobject:
            raise ValueError(
                f"{file.location} is cut off: its header claims {claimed:,} bytes, and it has "
                f"{size:,}. Copy it again, or let it be written to its end."
            )
        self.check(header, file.location, file)
        if file.content.read(claimed, claimed + len(MAGIC)) == MAGIC:
            raise ValueError(
                f"{file.location} holds several arrays, one after another. Save each in a file of "
                "its own, or join them into one."
            )
        if claimed < size:
            file.warnings.append(
                "has bytes after the rows that its header counts, which are unread."
            )
        array = StoredArray(header, 0)
        return index_of({_NAME: array}, [_NAME], [array])


class NpySource(ArraySource):
    """It has no columns. `columns=` picks fields of a structured array."""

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
