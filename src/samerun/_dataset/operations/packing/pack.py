"""`pack`: rows of equal length, read through a plan of which documents' tokens each one holds.

One pass finds the documents' lengths, and the plan follows from those. Both are entries of the
host's cache, of 8 and about 40 bytes a document, and are only ever mapped. No token is copied until
a row is read.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.packing.documents import Documents, Tokens
from samerun._dataset.operations.scan import cached_bytes, check_workers, scan_all
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_choice, check_int, show
from samerun._order import packing
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import BatchSource, ColumnSpec, Source, fingerprint_of, former_reading
from samerun._storage.cache.store import Cache, Write, key_of

_COLUMNS = ("tokens", "positions", "segments")
_LONGEST_ROW = 2**31 - 1
_DIGEST_BYTES = 32


def packed(
    recipe: Recipe, length: int, column: str | None, split_documents: bool, workers: int | None
) -> Recipe:
    length = check_int("length", length, minimum=1)
    if length > _LONGEST_ROW:
        raise ValueError(f"length={length:,} is too large for a row. Keep it below 2**31.")
    if not isinstance(column, str | None):
        raise TypeError(f"column={show(column)} is not a column's name. Pass a str, or None.")
    check_choice("split_documents", split_documents, (True, False))
    documents, workers = Documents(recipe, column), check_workers(workers)
    return Recipe(Leaf(PackedSource(documents, length, split_documents, workers)))


class PackedSource(BatchSource):
    """The packed rows. Its transforms use no random numbers, so rows are as fixed as a file's.

    `version` is None, so a cache key hashes this object's transforms and their input files.
    """

    def __init__(self, documents: Documents, width: int, split: bool, workers: int | None) -> None:
        self._documents, self.width, self._split = documents, width, split
        key = cache_key("document lengths", documents.recipe, documents.column)
        measured = cached_bytes(key, functools.partial(self._measure, workers), "pack()")
        self._digest = measured[-_DIGEST_BYTES:].hex()
        self._plan = self._open_plan(lambda: measured)
        self.length = packing.row_count(self._plan[1], width)
        options = packing.ALGORITHM, documents.column, width, split, self._digest
        self.fingerprint = fingerprint_of("pack", documents.node.fingerprint, *options)
        self.former_reading = former_reading(documents.node.sources())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    def batch(self, ids: Ids) -> dict[str, Ids]:
        if not len(ids):
            return {name: np.empty((0, self.width), np.int64) for name in _COLUMNS}
        return self._assembled(len(ids), *self.pieces(ids))

    def joins(self, other: Source) -> bool:
        return isinstance(other, PackedSource) and other.width == self.width

    def joint_batch(self, parts: list[tuple[Any, Ids, Ids]]) -> dict[str, Ids]:
        """Batch rows of several packed sources. Sorting the pieces first copies each token once."""
        all_rows, all_sizes, all_runs = [], [], []
        for source, ids, positions in parts:
            rows, sizes, runs = source.pieces(ids)
            all_rows.append(positions.take(rows))
            all_sizes.append(sizes)
            all_runs += runs
        rows, count = np.concatenate(all_rows), sum(len(ids) for _, ids, _ in parts)
        order = rows.argsort(kind="stable")
        runs = list(map(all_runs.__getitem__, order.tolist()))
        return self._assembled(count, rows.take(order), np.concatenate(all_sizes).take(order), runs)

    def pieces(self, ids: Ids) -> tuple[Ids, Ids, list[Tokens]]:
        """For each document piece in rows `ids`, return its batch row, its size and its tokens."""
        lengths, spans = self._plan
        pieces = packing.pieces_in(spans, self.width, ids)
        runs = self._documents.read(pieces, lengths, long_from=2 * self.width)
        return pieces.rows, pieces.sizes, runs

    def _assembled(self, count: int, rows: Ids, sizes: Ids, runs: list[Tokens]) -> dict[str, Ids]:
        shape, firsts = (count, self.width), rows.searchsorted(np.arange(count))
        tokens = np.concatenate(runs, dtype=np.int64, casting="unsafe")  # They all fit.
        positions = packing.ranges(np.zeros_like(sizes), sizes)
        segments = (np.arange(1, len(sizes) + 1) - firsts[rows]).repeat(sizes)
        columns = dict(zip(_COLUMNS, (tokens, positions, segments), strict=True))
        if len(tokens) == count * self.width:
            return {name: values.reshape(shape) for name, values in columns.items()}
        is_filled = np.arange(self.width) < np.add.reduceat(sizes, firsts)[:, None]
        batch = {name: np.zeros(shape, np.int64) for name in _COLUMNS}
        for name, values in columns.items():
            batch[name][is_filled] = values
        return batch

    def samples(self, ids: Ids) -> list[Sample]:
        rows = zip(*self.batch(ids).values(), strict=True)
        return [dict(zip(_COLUMNS, row, strict=True)) for row in rows]

    def column_specs(self) -> dict[str, ColumnSpec]:
        return dict.fromkeys(_COLUMNS, (np.dtype(np.int64), (self.width,)))

    def column_types(self) -> dict[str, str]:
        return dict.fromkeys(_COLUMNS, f"int64[{self.width}]")

    def boundaries(self) -> Ids:
        """Derive blocks from the documents' blocks, unless best-fit packing has mixed them up."""
        if not self._split or not self.length:
            return super().boundaries()
        _, spans = self._plan
        firsts = spans[:, packing.DOCUMENT].searchsorted(self._documents.node.boundaries())
        offsets = spans[firsts[firsts < len(spans)], packing.OFFSET]
        return np.unique(np.append(offsets // self.width, self.length))

    @functools.cached_property
    def _plan(self) -> tuple[Ids, Ids]:
        """After unpickling, map the plan again, or rebuild it if the cache has evicted it."""
        return self._open_plan(self._measure_again)

    def _open_plan(self, measure: Callable[[], memoryview]) -> tuple[Ids, Ids]:
        """Return the documents' lengths, and the spans of `packing.plan`."""

        def build(write: Write) -> None:
            lengths = np.frombuffer(measure()[:-_DIGEST_BYTES], "<i8")
            write(lengths)
            for spans in packing.plan(lengths, self.width, split_documents=self._split):
                write(spans)

        key = key_of("index", packing.ALGORITHM, self._digest, self.width, self._split)
        data = Cache.from_environment().get(key, build, "the plan of pack()").data
        lengths = np.frombuffer(data, "<i8", self._documents.node.length)
        return lengths, np.frombuffer(data[lengths.nbytes :], np.int64).reshape(-1, 4)

    def _measure(self, workers: int | None) -> Iterator[bytes]:
        """Yield every document's length, and then a digest of them."""
        documents, digest = self._documents, hashlib.sha256()
        count, size = documents.node.length, documents.chunk_size()
        for lengths in scan_all(documents.lengths, count, size, workers, "pack()"):
            stored = lengths.astype("<i8", copy=False).tobytes()
            digest.update(stored)
            yield stored
        yield digest.digest()

    def _measure_again(self) -> memoryview:
        measured = b"".join(self._measure(workers=0))
        if measured[-_DIGEST_BYTES:].hex() != self._digest:
            raise ValueError(
                "The plan of pack() has left the cache, and the documents no longer have the "
                "lengths that it was made from, so the data or a transform has changed. Call "
                "pack() again."
            )
        return memoryview(measured)
