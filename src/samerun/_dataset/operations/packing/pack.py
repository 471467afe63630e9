"""`pack`: rows of equal length, read through a plan of which documents' tokens each one holds.

One pass finds the documents' lengths, and the plan follows from those. Both are entries of the
host's cache, of 8 and about 40 bytes a document, and are only ever mapped. No token is copied until
a row is read.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.packing.carry import (
    CarryError,
    Dtype,
    Values,
    checked_carry,
    padding_in,
)
from samerun._dataset.operations.packing.documents import Documents
from samerun._dataset.operations.scan import cached_bytes, check_workers, scan_all
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.origins import documents_origins, origins
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_choice, check_int, show
from samerun._order import packing
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import (
    BatchSource,
    ColumnSpec,
    Origin,
    Source,
    fingerprint_of,
    former_reading,
)
from samerun._storage.cache.store import Cache, Write, key_of

_COLUMNS = ("tokens", "positions", "segments")
_LONGEST_ROW = 2**31 - 1
_DIGEST_BYTES = 32


def packed(
    recipe: Recipe,
    length: int,
    column: str | None,
    carry: object,
    split_documents: bool,
    workers: int | None,
) -> Recipe:
    length = check_int("length", length, minimum=1)
    if length > _LONGEST_ROW:
        raise ValueError(f"length={length:,} is too large for a row. Keep it below 2**31.")
    if not isinstance(column, str | None):
        raise TypeError(f"column={show(column)} is not a column's name. Pass a str, or None.")
    check_choice("split_documents", split_documents, (True, False))
    paddings = checked_carry(carry, reserved=_COLUMNS)
    documents, workers = Documents(recipe, column, tuple(paddings)), check_workers(workers)
    try:
        return Recipe(Leaf(PackedSource(documents, length, paddings, split_documents, workers)))
    except CarryError as error:  # It may come from a worker, which does not know a cache's files.
        number, reason = error.args
        file, row = origins(documents.node, number)[0]
        where = f", row {row} (counting from 0) of {file}" if file else ""
        raise ValueError(f"pack() cannot take sample {number}{where}: {reason}") from None


class PackedSource(BatchSource):
    """The packed rows. Its transforms use no random numbers, so rows are as fixed as a file's.

    `version` is None, so a cache key hashes this object's transforms and their input files.
    """

    def __init__(
        self,
        documents: Documents,
        width: int,
        paddings: Mapping[str, float],
        split: bool,
        workers: int | None,
    ) -> None:
        self._documents, self.width, self._split = documents, width, split
        key = cache_key("document lengths", documents.recipe, documents.column, *paddings)
        measured = cached_bytes(key, functools.partial(self._measure, workers), "pack()")
        self._digest = measured[-_DIGEST_BYTES:].hex()
        self._plan = self._open_plan(lambda: measured)
        self.length = packing.row_count(self._plan[1], width)
        codes = bytes(measured[self._plan[0].nbytes : -_DIGEST_BYTES]).decode()
        self._paddings: dict[str, np.generic] = dict.fromkeys(_COLUMNS, np.int64(0))
        for (name, padding), code in zip(paddings.items(), codes, strict=True):
            dtype = np.dtype(code) if self.length else np.array(padding).dtype
            self._paddings[name] = padding_in(dtype, name, padding)
        self.carry = [f"{name}={self._paddings[name].item()}" for name in paddings]
        """Each carried column and its padding value, as the fingerprint has them."""
        options = packing.ALGORITHM, documents.column, width, split, self._digest, *self.carry
        self.fingerprint = fingerprint_of("pack", documents.node.fingerprint, *options)
        self.former_reading = former_reading(documents.node.sources())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_plan"}

    def batch(self, ids: Ids) -> dict[str, Values]:
        if not len(ids):
            return {name: np.full((0, self.width), each) for name, each in self._paddings.items()}
        return self._assembled(len(ids), *self.pieces(ids))

    def joins(self, other: Source) -> bool:
        if not isinstance(other, PackedSource):
            return False
        return other.column_specs() == self.column_specs() and other.carry == self.carry

    def joint_batch(self, parts: list[tuple[Any, Ids, Ids]]) -> dict[str, Values]:
        """Batch rows of several packed sources. Sorting the pieces first copies each token once."""
        all_rows, all_sizes = [], []
        all_runs: list[list[Values]] = [[] for _ in range(1 + len(self.carry))]
        for source, ids, positions in parts:
            rows, sizes, runs = source.pieces(ids)
            all_rows.append(positions.take(rows))
            all_sizes.append(sizes)
            for column, more in zip(all_runs, runs, strict=True):
                column.extend(more)
        rows, count = np.concatenate(all_rows), sum(len(ids) for _, ids, _ in parts)
        order = rows.argsort(kind="stable")
        runs = [list(map(column.__getitem__, order.tolist())) for column in all_runs]
        return self._assembled(count, rows.take(order), np.concatenate(all_sizes).take(order), runs)

    def pieces(self, ids: Ids) -> tuple[Ids, Ids, list[list[Values]]]:
        """Return the batch row and size of each document piece in rows `ids`, and then its *runs*.

        Those are a list of the pieces' tokens, and a list for each carried column.
        """
        lengths, spans = self._plan
        pieces = packing.pieces_in(spans, self.width, ids)
        runs = self._documents.read(pieces, lengths, long_from=2 * self.width)
        return pieces.rows, pieces.sizes, runs

    def _assembled(
        self, count: int, rows: Ids, sizes: Ids, runs: list[list[Values]]
    ) -> dict[str, Values]:
        shape, firsts = (count, self.width), rows.searchsorted(np.arange(count))
        tokens = np.concatenate(runs[0], dtype=np.int64, casting="unsafe")  # They all fit.
        positions = packing.ranges(np.zeros_like(sizes), sizes)
        segments = (np.arange(1, len(sizes) + 1) - firsts[rows]).repeat(sizes)
        columns = dict(zip(_COLUMNS, (tokens, positions, segments), strict=True))
        for name, carried in zip(self._documents.carried, runs[1:], strict=True):
            dtype = self._paddings[name].dtype
            columns[name] = np.concatenate(carried, dtype=dtype, casting="safe")
        if len(tokens) == count * self.width:
            return {name: values.reshape(shape) for name, values in columns.items()}
        is_filled = np.arange(self.width) < np.add.reduceat(sizes, firsts)[:, None]
        batch = {name: np.full(shape, padding) for name, padding in self._paddings.items()}
        for name, values in columns.items():
            batch[name][is_filled] = values
        return batch

    def samples(self, ids: Ids) -> list[Sample]:
        rows = zip(*self.batch(ids).values(), strict=True)
        return [dict(zip(self._paddings, row, strict=True)) for row in rows]

    def origins(self, row: int) -> list[Origin]:
        pieces = packing.pieces_in(self._plan[1], self.width, np.array([row]))
        return documents_origins(self._documents.node, pieces.documents.tolist())

    def column_specs(self) -> dict[str, ColumnSpec]:
        return {name: (each.dtype, (self.width,)) for name, each in self._paddings.items()}

    def column_types(self) -> dict[str, str]:
        return {name: f"{each.dtype}[{self.width}]" for name, each in self._paddings.items()}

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
            lengths = np.frombuffer(measure(), "<i8", self._documents.node.length)
            write(lengths)
            for spans in packing.plan(lengths, self.width, split_documents=self._split):
                write(spans)

        key = key_of("index", packing.ALGORITHM, self._digest, self.width, self._split)
        data = Cache.from_environment().get(key, build, "the plan of pack()").data
        lengths = np.frombuffer(data, "<i8", self._documents.node.length)
        return lengths, np.frombuffer(data[lengths.nbytes :], np.int64).reshape(-1, 4)

    def _measure(self, workers: int | None) -> Iterator[bytes]:
        """Yield the lengths, a letter for each carried column's dtype, and the lengths' digest."""
        documents, digest = self._documents, hashlib.sha256()
        count, size = documents.node.length, documents.chunk_size()
        dtypes: list[set[Dtype]] = [set() for _ in documents.carried]
        for lengths, found in scan_all(documents.measure, count, size, workers, "pack()"):
            stored = lengths.astype("<i8", copy=False).tobytes()
            digest.update(stored)
            dtypes = list(map(set.union, dtypes, found))
            yield stored
        yield "".join(np.result_type(bool, *each).char for each in dtypes).encode()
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
