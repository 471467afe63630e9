"""A data set's samples as documents: sequences of integer tokens, checked and read in pieces.

Documents in Arrow tables and in `cache()` are found in place, as ranges of mapped arrays, so
measuring them reads no token. Any other document is read as a sample, through the user's
transforms, once for its length and again for each batch that holds a piece of it.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._dataset.operations.caching.source import CachedSource
from samerun._dataset.operations.packing import stored
from samerun._dataset.operations.packing.carry import Dtype, Values, carried_values
from samerun._dataset.operations.packing.stored import Column, Stored
from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, UndecodableError, show
from samerun._order.packing import Pieces
from samerun._order.seeds import Ids
from samerun._samples.collate import is_tensor
from samerun._sources.files.tables import TableSource

_CHUNK, _STORED_CHUNK, _MAPPED_AT_ONCE = 1 << 10, 1 << 14, 1 << 18  # in documents
# Documents that span rows are kept up to this many tokens, or each row would compute them again.
_MOST_KEPT_TOKENS = 1 << 23
_SEQUENCES = (list, tuple, range)
_INTEGERS = "Tokens are integers in a flat list, array or tensor, or they are bytes."

Tokens = NDArray[np.integer]
_Document = tuple[Values, ...]  # the tokens, and then each carried column


class Documents:
    def __init__(self, recipe: Recipe, column: str | None, carried: tuple[str, ...]) -> None:
        self.recipe, self.column, self.carried = recipe, column, carried
        self.node = recipe.by_sample()
        self._columns = [Column(column, carried, is_tokens=True), *map(Column, carried)]
        self._narrowed: dict[object, TableSource | None] = {}
        self._measured = 0
        self._long_documents: dict[int, _Document] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Documents, (self.recipe, self.column, self.carried)

    def chunk_size(self) -> int:
        """Return how many documents to measure at a time, so that they fit in memory."""
        middle = np.array([self.node.length // 2])
        is_stored = self.node.length and self.node.is_untransformed and self._find_stored(middle)
        return _STORED_CHUNK if is_stored else _CHUNK

    def measure(self, ids: Ids) -> tuple[Ids, list[set[Dtype]]]:
        """Return each document's length and each carried column's dtypes. Raise for bad ones."""
        if self._measured >= _MAPPED_AT_ONCE:
            # Release the memory maps, which would otherwise grow to the size of the data.
            self._narrowed, self._measured = {}, 0
        self._measured += len(ids)
        if found := self._find_stored(ids):
            return stored.lengths_in(found[0], len(ids)), [
                {group.sample_dtype() for group in groups if (group.stops > group.starts).any()}
                for groups in found[1:]
            ]
        lengths = np.empty(len(ids), np.int64)
        dtypes: list[set[Dtype]] = [set() for _ in self.carried]
        for at in range(0, len(ids), _CHUNK):
            tokens, *carried = self._compute(ids[at : at + _CHUNK])
            lengths[at : at + _CHUNK] = list(map(len, tokens))
            for seen, column in zip(dtypes, carried, strict=True):
                seen.update(values.dtype for values in column if len(values))
        return lengths, dtypes

    def read(self, pieces: Pieces, planned: Ids, long_from: int) -> list[list[Values]]:
        """Return each column's pieces, uncopied. `planned` has every document's length."""
        _, ids, starts, sizes = pieces
        if found := self._find_stored(ids):
            columns = list(map(stored.in_order, found))
            _check_unchanged(ids, columns[0][2], planned)
            return [_cut(arrays, firsts + starts, sizes) for arrays, firsts, _ in columns]
        by_id = self._compute_or_reuse(np.unique(ids), planned, long_from)
        documents = map(by_id.__getitem__, ids.tolist())
        return [_cut(arrays, starts, sizes) for arrays in zip(*documents, strict=True)]

    def _compute_or_reuse(self, ids: Ids, planned: Ids, long_from: int) -> dict[int, _Document]:
        """Return whole documents by id. Recent ones over `long_from` tokens are cached."""
        kept = self._long_documents
        found = {number: kept[number] for number in ids.tolist() if number in kept}
        missing = np.array([number for number in ids.tolist() if number not in found], np.int64)
        columns = self._compute(missing)
        _check_unchanged(missing, np.array([len(each) for each in columns[0]]), planned)
        found.update(zip(missing.tolist(), zip(*columns, strict=True), strict=True))
        if long := {number: each for number, each in found.items() if len(each[0]) > long_from}:
            room, newest = _MOST_KEPT_TOKENS, {}
            for number, each in (long | kept).items():
                if room > 0:
                    newest[number] = each
                    room -= sum(map(len, each))
            self._long_documents = newest  # replaced whole, since another thread may be reading it
        return found

    def _compute(self, ids: Ids) -> list[list[Values]]:
        """Return the documents' tokens, and then each carried column."""
        try:
            samples = read_samples(self.recipe, ids, no_rng_before="pack()")
        except UndecodableError as error:
            # A loader must not skip it: the ids are of documents, not rows, and the plan needs all.
            reason = next(iter(error.reasons.values()))
            raise SampleError(
                f"{reason} Repair the file, or leave the row out with select() before pack().",
                error.ids,
            ) from None
        if (tokens := _as_integer_arrays(samples, self.column)) is None:
            pairs = zip(samples, ids.tolist(), strict=True)
            tokens = [_tokens(_document(each, self._columns[0], n), n) for each, n in pairs]
        columns = [tokens]
        for name in self.carried:
            each = zip(samples, ids.tolist(), tokens, strict=True)
            columns.append([carried_values(s, number, name, len(t)) for s, number, t in each])
        return columns

    def _find_stored(self, ids: Ids) -> list[list[Stored]] | None:
        """Return where each column lies, or None unless all are plainly stored, and equally long.

        The caller then reads the documents as samples, where an error can name them.
        """
        columns: list[list[Stored]] = [[] for _ in self._columns]
        for rows, source, source_ids, functions, _ in self.node.resolve(ids):
            for groups, column in zip(columns, self._columns, strict=True):
                if functions or not (found := self._find_in(source, column, source_ids, rows)):
                    return None
                groups.extend(found)
        if self.carried:
            lengths = np.stack([stored.lengths_in(groups, len(ids)) for groups in columns])
            if (lengths != lengths[0]).any():
                return None
        return columns

    def _find_in(self, source: object, column: Column, ids: Ids, rows: Ids) -> list[Stored] | None:
        if isinstance(source, CachedSource):
            return stored.in_cache(source, column, ids, rows)
        if (source, column) not in self._narrowed:
            self._narrowed[source, column] = stored.narrow(source, column)
        table = self._narrowed[source, column]
        return None if table is None else stored.in_table(table, column, ids, rows)


def _cut(arrays: Iterable[Values], starts: Ids, sizes: Ids) -> list[Values]:
    ranges = zip(arrays, starts.tolist(), (starts + sizes).tolist(), strict=True)
    return [values[start:stop] for values, start, stop in ranges]


def _as_integer_arrays(samples: list[Any], column: str | None) -> list[Tokens] | None:
    """Return the documents if all are 1-D integer arrays. Several times faster than `_tokens`."""
    if column is not None:
        if set(map(type, samples)) != {dict}:
            return None
        samples = [sample.get(column) for sample in samples]
    if set(map(type, samples)) != {np.ndarray} or set(map(attrgetter("ndim"), samples)) != {1}:
        return None
    return samples if all(map(_fits_int64, set(map(attrgetter("dtype"), samples)))) else None


def _fits_int64(dtype: np.dtype[np.generic]) -> bool:
    return dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 8)


def _document(sample: Any, tokens: Column, number: int) -> object:
    column, kind = tokens.name, type(sample)  # Common types skip the slow `Mapping` check.
    if kind in (np.ndarray, list) or (kind is not dict and not isinstance(sample, Mapping)):
        if column is None:
            return sample
        raise TypeError(
            f"pack() was given column={column!r}, but sample {number} is {show(sample)}, which "
            "has no named columns. Leave column out, or map() each sample to a dict."
        )
    if column is None and len(sample) == 1:
        return next(iter(sample.values()))
    if column is None:
        column = tokens.among(list(sample))
    if column is None or column not in sample:
        asked = "needs column=" if column is None else f"was given column={column!r}"
        raise ValueError(
            f"pack() {asked}, and sample {number} has the columns {show(list(sample))}. "
            "Pass the one that holds the tokens."
        )
    return sample[column]


def _tokens(document: Any, number: int) -> Tokens:
    """Return a document as an array of integers that int64 holds exactly."""
    if isinstance(document, np.ndarray):
        if document.ndim == 1 and not np.ma.is_masked(document):
            if _fits_int64(document.dtype) or not document.size:
                return document
            if document.dtype.kind == "u" and int(document.max()) < 2**63:
                return document
        if document.ndim == 1 and document.dtype.kind == "O":
            return _tokens(document.tolist(), number)
    elif isinstance(document, _SEQUENCES):
        try:
            if not (document and isinstance(document[0], bool)):
                # Unlike NumPy, `struct.pack` refuses floats, and it is faster.
                return np.frombuffer(struct.pack(f"{len(document)}q", *document), np.int64)
        except (struct.error, TypeError):
            pass
    elif isinstance(document, bytes | bytearray):
        return np.frombuffer(document, np.uint8)
    elif is_tensor(document):
        if not document.is_floating_point() or not document.numel():
            return _tokens(document.numpy(force=True), number)
    elif isinstance(document, array | memoryview) or hasattr(document, "__array__"):
        return _tokens(np.asarray(document), number)
    raise _refusal(document, number)


def _refusal(document: Any, number: int) -> Exception:
    start = f"pack() cannot take sample {number}"
    if document is None:
        return ValueError(f"{start}: its tokens are missing. filter() it out, or give it [].")
    if isinstance(document, str):
        return TypeError(f"{start}, the text {show(document)}. Tokenise or encode it in map().")
    what = show(document)
    if hasattr(document, "shape"):
        what = f"which has {document.dtype} values of shape {tuple(document.shape)}"
    return TypeError(f"{start}, {what}. {_INTEGERS} They must fit in int64.")


def _check_unchanged(ids: Ids, lengths: Ids, planned: Ids) -> None:
    changed = np.flatnonzero(lengths != planned[ids])
    if len(changed):
        number, now = int(ids[changed[0]]), int(lengths[changed[0]])
        raise SampleError(
            f"Document {number} had {planned[number]:,} tokens when pack() planned its rows, and "
            f"has {now:,} now. The data has changed, or a transform depends on more than its own "
            "sample. Call pack() again, after cache() if the transform cannot be repeated."
        )
