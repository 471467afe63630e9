"""A data set's samples as documents: sequences of integer tokens, checked and read in pieces.

Documents in Arrow tables and in `cache()` are found in place, as ranges of mapped arrays, so
measuring them reads no token. Any other document is read as a sample, through the user's
transforms, once for its length and again for each batch that holds a piece of it.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._dataset.operations.caching.layouts import Branch, LeafLayout
from samerun._dataset.operations.caching.source import CachedSource
from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, UndecodableError, show
from samerun._order.packing import Pieces
from samerun._order.seeds import Ids
from samerun._samples.collate import is_tensor
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.tables import TableSource

_CHUNK, _STORED_CHUNK, _MAPPED_AT_ONCE = 1 << 10, 1 << 14, 1 << 18  # in documents
# Documents that span rows are kept up to this many tokens, or each row would compute them again.
_MOST_KEPT_TOKENS = 1 << 23
_SEQUENCES = (list, tuple, range)
_INTEGERS = "Tokens are integers in a flat list, array or tensor, or they are bytes."
_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")

Tokens = NDArray[np.integer]


class Documents:
    def __init__(self, recipe: Recipe, column: str | None) -> None:
        self.recipe, self.column, self.node = recipe, column, recipe.by_sample()
        self._narrowed: dict[object, TableSource | None] = {}
        self._measured = 0
        self._long_documents: dict[int, Tokens] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Documents, (self.recipe, self.column)

    def chunk_size(self) -> int:
        """Return how many documents to measure at a time, so that they fit in memory."""
        middle = np.array([self.node.length // 2])
        is_stored = self.node.length and self.node.is_untransformed and self._find_stored(middle)
        return _STORED_CHUNK if is_stored else _CHUNK

    def lengths(self, ids: Ids) -> Ids:
        """Return each document's token count, and raise for invalid documents."""
        if self._measured >= _MAPPED_AT_ONCE:
            # Release the memory maps, which would otherwise grow to the size of the data.
            self._narrowed, self._measured = {}, 0
        self._measured += len(ids)
        lengths = np.empty(len(ids), np.int64)
        if stored := self._find_stored(ids):
            for group in stored:
                lengths[group.rows] = group.stops - group.starts
            return lengths
        for at in range(0, len(ids), _CHUNK):
            lengths[at : at + _CHUNK] = list(map(len, self._compute(ids[at : at + _CHUNK])))
        return lengths

    def read(self, pieces: Pieces, planned: Ids, long_from: int) -> list[Tokens]:
        """Return each piece's tokens, uncopied. `planned` has every document's length."""
        _, ids, starts, sizes = pieces
        if stored := self._find_stored(ids):
            order = np.concatenate([group.rows for group in stored]).argsort()
            firsts = np.concatenate([group.starts for group in stored])[order]
            stops = np.concatenate([group.stops for group in stored])[order]
            _check_unchanged(ids, stops - firsts, planned)
            unordered = [group.tokens for group in stored for _ in range(len(group.rows))]
            arrays, starts = map(unordered.__getitem__, order.tolist()), firsts + starts
        else:
            found = self._compute_or_reuse(np.unique(ids), planned, long_from)
            arrays = map(found.__getitem__, ids.tolist())
        ranges = zip(arrays, starts.tolist(), (starts + sizes).tolist(), strict=True)
        return [tokens[start:stop] for tokens, start, stop in ranges]

    def _compute_or_reuse(self, ids: Ids, planned: Ids, long_from: int) -> dict[int, Tokens]:
        """Return whole documents by id. Recent ones over `long_from` tokens are cached."""
        kept = self._long_documents
        found = {number: kept[number] for number in ids.tolist() if number in kept}
        missing = np.array([number for number in ids.tolist() if number not in found], np.int64)
        documents = self._compute(missing)
        _check_unchanged(missing, np.array([len(each) for each in documents]), planned)
        found.update(zip(missing.tolist(), documents, strict=True))
        if long := {number: each for number, each in found.items() if len(each) > long_from}:
            room, newest = _MOST_KEPT_TOKENS, {}
            for number, each in (long | kept).items():
                if room > 0:
                    newest[number] = each
                    room -= len(each)
            self._long_documents = newest  # replaced whole, since another thread may be reading it
        return found

    def _compute(self, ids: Ids) -> list[Tokens]:
        try:
            samples = read_samples(self.recipe, ids, no_rng_before="pack()")
        except UndecodableError as error:
            # A loader must not skip it: the ids are of documents, not rows, and the plan needs all.
            reason = next(iter(error.reasons.values()))
            raise SampleError(
                f"{reason} Repair the file, or leave the row out with select() before pack().",
                error.ids,
            ) from None
        if (arrays := _as_integer_arrays(samples, self.column)) is not None:
            return arrays
        pairs = zip(samples, ids.tolist(), strict=True)
        return [_tokens(_document(each, self.column, number), number) for each, number in pairs]

    def _find_stored(self, ids: Ids) -> list[_StoredDocuments] | None:
        """Return where the documents lie, or None unless all are plainly stored integers.

        The caller then reads the documents as samples, where an error can name them.
        """
        groups = []
        for rows, source, source_ids, functions, _ in self.node.resolve(ids):
            if functions:
                return None
            if isinstance(source, CachedSource):
                found = _in_cache(source, self.column, source_ids, rows)
            else:
                if source not in self._narrowed:
                    self._narrowed[source] = _narrow(source, self.column)
                found = _in_table(self._narrowed[source], source_ids, rows)
            if found is None:
                return None
            groups += found
        return groups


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


def _document(sample: Any, column: str | None, number: int) -> object:
    kind = type(sample)  # Common types skip the slow `isinstance(..., Mapping)`.
    if kind in (np.ndarray, list) or (kind is not dict and not isinstance(sample, Mapping)):
        if column is None:
            return sample
        raise TypeError(
            f"pack() was given column={column!r}, but sample {number} is {show(sample)}, which "
            "has no named columns. Leave column out, or map() each sample to a dict."
        )
    if column is None and len(sample) == 1:
        return next(iter(sample.values()))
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


class _StoredDocuments(NamedTuple):
    """Documents that are ranges of one array."""

    rows: Ids  # their positions among the requested ids
    tokens: Tokens
    starts: Ids
    stops: Ids


def _chosen(column: str | None, names: Sequence[str]) -> str | None:
    """Return the column that holds the tokens, which is the only one if none was named."""
    name = names[0] if column is None and len(names) == 1 else column
    return name if name in names else None


def _narrow(source: object, column: str | None) -> TableSource | None:
    """Return a source of the token column alone, so that no other is decoded."""
    if not isinstance(source, TableSource) or source.decodes_images:
        return None
    name = _chosen(column, list(source.column_specs()))
    if name is None or name not in source.schema.names:
        return None
    narrowed = source.narrowed([name])
    return narrowed if isinstance(narrowed, TableSource) else None


def _in_cache(
    source: CachedSource, column: str | None, ids: Ids, rows: Ids
) -> list[_StoredDocuments] | None:
    groups = []
    for leaf, some, stored in source.groups(ids):
        keys = (leaf.keys or ()) if isinstance(leaf, Branch) else ()
        if isinstance(leaf, Branch) and (name := _chosen(column, keys)) is not None:
            leaf = leaf.children[keys.index(name)]
        elif column is not None:
            return None
        if not isinstance(leaf, LeafLayout) or leaf.kind in ("text", "pickle"):
            return None
        if not leaf.is_ragged or leaf.shape or leaf.dtype not in _DTYPES:
            return None
        size = np.dtype(leaf.dtype).itemsize
        spans, misaligned = np.divmod(stored.spans(leaf), size)
        if misaligned.any():
            return None
        tokens = np.frombuffer(stored.data, leaf.dtype, len(stored.data) // size)
        groups.append(_StoredDocuments(rows if some is None else rows[some], tokens, *spans.T))
    return groups


def _in_table(source: TableSource | None, ids: Ids, rows: Ids) -> list[_StoredDocuments] | None:
    found = None if source is None else source.views_of_first_column(ids, _tokens_and_offsets)
    if found is None:
        return None
    blocks, boundaries, rows_in_block, sorted_positions = found
    if sorted_positions is not None:
        rows = rows[sorted_positions.argsort()]
    groups, next_rows = [], rows_in_block + 1
    for (tokens, offsets), (a, b) in zip(blocks, pairwise(boundaries), strict=True):
        starts, stops = offsets[rows_in_block[a:b]], offsets[next_rows[a:b]]
        groups.append(_StoredDocuments(rows[a:b], tokens, starts, stops))
    return groups


def _tokens_and_offsets(column: pa.Array) -> tuple[Tokens, ...]:
    """Return () unless every row is a sequence of integers."""
    if column.null_count:
        return ()
    if isinstance(column, pa.ListArray | pa.LargeListArray):
        if str(column.type.value_type) not in _DTYPES or column.values.null_count:
            return ()
        tokens = view_numbers(column.values, column.type.value_field)
    elif column.type in (pa.binary(), pa.large_binary()):
        tokens = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    else:
        return ()
    width = 8 if isinstance(column, pa.LargeListArray | pa.LargeBinaryArray) else 4
    offsets = column.buffers()[1]
    return tokens, np.frombuffer(offsets, f"i{width}", len(column) + 1, column.offset * width)
