"""`Dataset.pack`: rows of equal length, read through a plan.

One pass finds the documents' lengths, and the plan follows from those. Both are entries of the
host's cache, of 8 and about 32 bytes a document, and are only ever mapped. No token is copied until
a row is read.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any

import numpy as np

from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.documents import Documents
from samerun._dataset.identity import identity
from samerun._dataset.nodes import Leaf
from samerun._dataset.scan import check_workers, remembered, scan_ids
from samerun._errors import check_choice, check_int, show
from samerun._order import packing
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, fingerprint_of
from samerun._storage.cache import Cache, Write, key_of

_COLUMNS = ("tokens", "positions", "segments")
_LONGEST_ROW = 2**31 - 1
_DIGEST_BYTES = 32
_CHUNK, _STORED_CHUNK = 1024, 8192  # documents


def packed(
    data: Dataset, length: int, column: str | None, split_documents: bool, workers: int | None
) -> Dataset:
    length = check_int("length", length, minimum=1)
    if length > _LONGEST_ROW:
        raise ValueError(f"length={length:,} is too large for a row. Keep it below 2**31.")
    if not isinstance(column, str | None):
        raise TypeError(f"column={show(column)} is not a column's name. Pass a str, or None.")
    check_choice("split_documents", split_documents, (True, False))
    documents = Documents(data, column)
    return from_node(Leaf(PackedSource(documents, length, split_documents, check_workers(workers))))


class PackedSource(BatchSource):
    """It may run transforms, but none that draws, so its rows are as fixed as a file's."""

    def __init__(self, documents: Documents, width: int, split: bool, workers: int | None) -> None:
        self._documents, self._width, self._split = documents, width, split
        self._key = identity("document lengths", documents.data, documents.column)
        self._lengths, self._digest = self._measure(workers)
        self.length = packing.row_count(self._spans, width)
        self._recipe = packing.ALGORITHM, documents.column, width, split, self._digest
        self.fingerprint = fingerprint_of("pack", documents.data._node.fingerprint, *self._recipe)

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name not in ("_lengths", "_spans")}

    def batch(self, ids: Ids) -> dict[str, Ids]:
        shape = len(ids), self._width
        if not len(ids):
            return {name: np.empty(shape, np.int64) for name in _COLUMNS}
        pieces = packing.pieces_in(self._spans, self._width, ids)
        sizes, firsts = pieces.sizes, pieces.rows.searchsorted(np.arange(len(ids)))
        tokens = self._documents.read(pieces, self._lengths, long_from=2 * self._width)
        positions = packing.ranges(np.zeros_like(sizes), sizes)
        segments = (np.arange(1, len(sizes) + 1) - firsts[pieces.rows]).repeat(sizes)
        columns = dict(zip(_COLUMNS, (tokens, positions, segments), strict=True))
        if len(tokens) == len(ids) * self._width:
            return {n: v.astype(np.int64, copy=False).reshape(shape) for n, v in columns.items()}
        is_filled = np.arange(self._width) < np.add.reduceat(sizes, firsts)[:, None]
        batch = {name: np.zeros(shape, np.int64) for name in _COLUMNS}
        for name, values in columns.items():
            batch[name][is_filled] = values
        return batch

    def samples(self, ids: Ids) -> list[Any]:
        rows = zip(*self.batch(ids).values(), strict=True)
        return [dict(zip(_COLUMNS, row, strict=True)) for row in rows]

    def column_forms(self) -> dict[str, Any]:
        return dict.fromkeys(_COLUMNS, (np.dtype(np.int64), (self._width,)))

    def column_types(self) -> dict[str, str]:
        return dict.fromkeys(_COLUMNS, f"int64[{self._width}]")

    def version(self) -> object:
        return str(identity(self._documents.data)), self._recipe

    def cuts(self) -> Ids:
        """Follow the documents' blocks where rows do. Best fit draws on a whole window of them."""
        if not self._split or not self.length:
            return super().cuts()
        spans = self._spans
        firsts = spans[:, packing.DOCUMENT].searchsorted(self._documents.data._node.cuts())
        slots = spans[firsts[firsts < len(spans)], packing.SLOT]
        return np.unique(np.append(slots // self._width, self.length))

    # A copy in another process maps the entries again, and makes those that have been evicted.

    @functools.cached_property
    def _lengths(self) -> Ids:
        lengths, digest = self._measure(workers=0)
        if digest != self._digest:
            raise ValueError(
                "The documents' lengths are no longer those that pack() planned its rows from, so "
                "the data or a transform has changed. Call pack() again."
            )
        return lengths

    @functools.cached_property
    def _spans(self) -> Ids:
        def build(write: Write) -> None:
            for spans in packing.plan(self._lengths, self._width, split_documents=self._split):
                write(spans)

        key = key_of("index", packing.ALGORITHM, self._digest, self._width, self._split)
        entry = Cache.from_environment().get(key, build, "the plan of pack()")
        return np.frombuffer(entry.data, np.int64).reshape(-1, 4)

    def _measure(self, workers: int | None) -> tuple[Ids, str]:
        """Return every document's length, and a digest of them."""
        documents, total = self._documents, len(self._documents.data)

        def build(write: Write) -> None:
            size, digest = _STORED_CHUNK if documents.are_stored else _CHUNK, hashlib.sha256()
            chunks = (np.arange(at, min(at + size, total)) for at in range(0, total, size))
            work = documents.lengths
            for lengths in scan_ids(work, chunks, workers=workers, what="pack()", total=total):
                write(stored := lengths.astype("<i8", copy=False))
                digest.update(stored.data)
            write(digest.digest())

        entry = remembered(self._key, build, "pack()")
        return np.frombuffer(entry[:-_DIGEST_BYTES], "<i8"), entry[-_DIGEST_BYTES:].hex()
