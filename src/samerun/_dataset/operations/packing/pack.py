"""`Dataset.pack`: rows of equal length, read through a plan.

One pass finds the documents' lengths, and the plan follows from those. Both are entries of the
host's cache, of 8 and about 40 bytes a document, and are only ever mapped. No token is copied until
a row is read.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.cache_key.key import identity
from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.operations.packing.documents import Documents
from samerun._dataset.operations.scan import check_workers, remembered, scan_ids
from samerun._dataset.recipe.nodes import Leaf
from samerun._errors import check_choice, check_int, show
from samerun._order import packing
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Source, fingerprint_of, former_reading
from samerun._storage.cache.store import Cache, Write, key_of

_COLUMNS = ("tokens", "positions", "segments")
_LONGEST_ROW = 2**31 - 1
_DIGEST_BYTES = 32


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


class _Plan(NamedTuple):
    lengths: Ids
    spans: Ids


class PackedSource(BatchSource):
    """It may run transforms, but none that draws, so its rows are as fixed as a file's.

    Its `version` is None, so that a strict key looks inside, at those transforms and their files.
    """

    def __init__(self, documents: Documents, width: int, split: bool, workers: int | None) -> None:
        self._documents, self._width, self._split = documents, width, split
        key = identity("document lengths", documents.data, documents.column)
        measured = remembered(key, functools.partial(self._measure, workers), "pack()")
        self._digest = measured[-_DIGEST_BYTES:].hex()
        self._plan = self._open_plan(lambda: measured)
        self.length = packing.row_count(self._plan.spans, width)
        recipe = packing.ALGORITHM, documents.column, width, split, self._digest
        self.fingerprint = fingerprint_of("pack", documents.data._node.fingerprint, *recipe)
        self.former_reading = former_reading(documents.data._node.sources())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    def batch(self, ids: Ids) -> dict[str, Ids]:
        if not len(ids):
            return {name: np.empty((0, self._width), np.int64) for name in _COLUMNS}
        return self._assembled(len(ids), *self._pieces(ids))

    def joins(self, other: Source) -> bool:
        return isinstance(other, PackedSource) and other._width == self._width

    def joint_batch(self, parts: list[tuple[Any, Ids, Ids]]) -> dict[str, Ids]:
        """Put the pieces in order, so that each token is still copied once."""
        found = [(places, *source._pieces(ids)) for source, ids, places in parts]
        rows = np.concatenate([places.take(rows) for places, rows, _, _ in found])
        order = rows.argsort(kind="stable")
        sizes = np.concatenate([sizes for _, _, sizes, _ in found]).take(order)
        runs = [run for *_, own in found for run in own]
        runs = list(map(runs.__getitem__, order.tolist()))
        return self._assembled(sum(len(ids) for _, ids, _ in parts), rows.take(order), sizes, runs)

    def _pieces(self, ids: Ids) -> tuple[Ids, Ids, list[Any]]:
        """Return each piece's row among `ids`, its size and its tokens."""
        pieces = packing.pieces_in(self._plan.spans, self._width, ids)
        runs = self._documents.read(pieces, self._plan.lengths, long_from=2 * self._width)
        return pieces.rows, pieces.sizes, runs

    def _assembled(self, count: int, rows: Ids, sizes: Ids, runs: list[Any]) -> dict[str, Ids]:
        shape, firsts = (count, self._width), rows.searchsorted(np.arange(count))
        tokens = np.concatenate(runs, dtype=np.int64, casting="unsafe")  # checked to fit
        positions = packing.ranges(np.zeros_like(sizes), sizes)
        segments = (np.arange(1, len(sizes) + 1) - firsts[rows]).repeat(sizes)
        columns = dict(zip(_COLUMNS, (tokens, positions, segments), strict=True))
        if len(tokens) == count * self._width:
            return {name: values.reshape(shape) for name, values in columns.items()}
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

    def cuts(self) -> Ids:
        """Follow the documents' blocks where rows do. Best fit draws on a whole window of them."""
        if not self._split or not self.length:
            return super().cuts()
        spans = self._plan.spans
        firsts = spans[:, packing.DOCUMENT].searchsorted(self._documents.data._node.cuts())
        slots = spans[firsts[firsts < len(spans)], packing.SLOT]
        return np.unique(np.append(slots // self._width, self.length))

    @functools.cached_property
    def _plan(self) -> _Plan:
        """A copy in another process maps the plan again, and remakes one that has been evicted."""
        return self._open_plan(self._measure_again)

    def _open_plan(self, measure: Callable[[], memoryview]) -> _Plan:
        def build(write: Write) -> None:
            write(lengths := np.frombuffer(measure()[:-_DIGEST_BYTES], "<i8"))
            for spans in packing.plan(lengths, self._width, split_documents=self._split):
                write(spans)

        key = key_of("index", packing.ALGORITHM, self._digest, self._width, self._split)
        data = Cache.from_environment().get(key, build, "the plan of pack()").data
        lengths = np.frombuffer(data, "<i8", len(self._documents.data))
        return _Plan(lengths, np.frombuffer(data[lengths.nbytes :], np.int64).reshape(-1, 4))

    def _measure(self, workers: int | None, write: Write) -> None:
        """Write every document's length, and then a digest of them."""
        documents, digest = self._documents, hashlib.sha256()
        chunks, total = documents.chunks(), len(documents.data)
        for lengths in scan_ids(
            documents.lengths, chunks, workers=workers, what="pack()", total=total
        ):
            write(stored := lengths.astype("<i8", copy=False).tobytes())
            digest.update(stored)
        write(digest.digest())

    def _measure_again(self) -> memoryview:
        self._measure(0, (measured := bytearray()).extend)
        if measured[-_DIGEST_BYTES:].hex() != self._digest:
            raise ValueError(
                "The plan of pack() has left the cache, and the documents no longer have the "
                "lengths that it was made from, so the data or a transform has changed. Call "
                "pack() again."
            )
        return memoryview(measured)
