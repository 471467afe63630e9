"""The samples of a data set as documents: runs of integer tokens, checked and read by the piece.

A column of lists or bytes in files or in the cache is read as one flat array, with no Python object
for a document. Everything else is read as samples, through the user's transforms.
"""

from __future__ import annotations

import copy
import sys
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._dataset.dataset import Dataset
from samerun._dataset.nodes import Part
from samerun._dataset.sampling import read_samples
from samerun._errors import SampleError, UndecodableError, show
from samerun._order.packing import Pieces, ranges
from samerun._order.seeds import Ids
from samerun._sources.sharded.columns import Dense, view_numbers
from samerun._sources.sharded.tables import TableSource

# Documents that span rows are kept up to this many tokens, or each row would compute them again.
_MOST_KEPT_TOKENS = 1 << 23
_INTEGERS = "Tokens are integers in a flat list, array or tensor, or they are bytes."


class _Flat(NamedTuple):
    """Some documents, as ranges of one array."""

    tokens: NDArray[Any]
    starts: Ids
    lengths: Ids


class Documents:
    def __init__(self, data: Dataset, column: str | None) -> None:
        self.data, self.column = data, column
        self._node = data._by_sample()
        self._kept: dict[int, NDArray[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Documents, (self.data, self.column)

    @property
    def are_stored(self) -> bool:
        """Whether they come from columns as they are, so that reading runs no user's code."""
        sources = self._node.sources()
        return self._node.is_untransformed and all(isinstance(s, TableSource) for s in sources)

    def lengths(self, ids: Ids) -> Ids:
        """Return how many tokens these documents have, and refuse what is not a document."""
        if (flats := self._flats(ids, is_one_pass=True)) is None:
            return np.fromiter(map(len, self._from_samples(ids)), np.int64, len(ids))
        lengths = np.empty(len(ids), np.int64)
        for places, flat in flats:
            lengths[places] = flat.lengths
        return lengths

    def read(self, pieces: Pieces, planned: Ids, long_from: int) -> NDArray[Any]:
        """Return the pieces' tokens end to end. `planned` has every document's length."""
        _, ids, starts, sizes = pieces
        if (flats := self._flats(ids, is_one_pass=False)) is None:
            found = self._whole(np.unique(ids), planned, long_from)
            cuts = zip(ids.tolist(), starts.tolist(), (starts + sizes).tolist(), strict=True)
            parts = [found[number][start:stop] for number, start, stop in cuts]
            return np.concatenate(parts, dtype=np.int64, casting="unsafe")  # checked to fit
        tokens = np.empty(sizes.sum(), np.int64)
        for places, flat in flats:
            _check_unchanged(ids[places], flat.lengths, planned)
            taken = flat.tokens.take(ranges(flat.starts + starts[places], sizes[places]))
            if len(flats) == 1:
                return taken
            tokens[ranges((sizes.cumsum() - sizes)[places], sizes[places])] = taken
        return tokens

    def _whole(self, ids: Ids, planned: Ids, long_from: int) -> dict[int, NDArray[Any]]:
        kept = self._kept
        found = {number: kept[number] for number in ids.tolist() if number in kept}
        missing = np.array([number for number in ids.tolist() if number not in found], np.int64)
        documents = self._from_samples(missing)
        _check_unchanged(missing, np.array([len(each) for each in documents]), planned)
        found.update(zip(missing.tolist(), map(np.asarray, documents), strict=True))
        if long := {number: each for number, each in found.items() if len(each) > long_from}:
            room, newest = _MOST_KEPT_TOKENS, {}
            for number, each in (long | kept).items():
                if room > 0:
                    newest[number], room = each, room - len(each)
            self._kept = newest  # replaced whole, since another thread may be reading it
        return found

    def _from_samples(self, ids: Ids) -> list[Any]:
        try:
            samples = read_samples(self.data, ids, "pack()")
        except UndecodableError as error:
            # No loader may skip it: its ids are those of documents, and the plan counts on them.
            reason = next(iter(error.reasons.values()))
            raise SampleError(
                f"{reason} Repair the file, or leave the row out with select() before pack().",
                error.ids,
            ) from None
        pairs = zip(samples, ids.tolist(), strict=True)
        return [_tokens(_document(each, self.column, number), number) for each, number in pairs]

    def _flats(self, ids: Ids, *, is_one_pass: bool) -> list[tuple[Ids, _Flat]] | None:
        """Return None unless all are flat and sound. Read as samples, a fault gets its name."""
        flats = []
        for part in self._node.parts(np.arange(len(ids)), ids):
            if part.functions or (flat := self._flat(part, is_one_pass)) is None:
                return None
            flats.append((part.rows, flat))
        return flats

    def _flat(self, part: Part, is_one_pass: bool) -> _Flat | None:
        source = part.source
        if not isinstance(source, TableSource) or source.decodes_images:
            return None
        names = list(source.column_forms())
        name = names[0] if self.column is None and len(names) == 1 else self.column
        if name not in names:
            return None
        if is_one_pass:
            # A copy lets go of its maps, which would otherwise grow to the size of the data.
            source = copy.copy(source)
            source.held = copy.copy(source.held)
        try:
            return _flat_column(source.gather(part.source_ids)[name])
        except UndecodableError:
            return None


def _flat_column(column: Any) -> _Flat | None:
    if isinstance(column, Dense):
        table = column.array
        if table.ndim != 2 or not _always_fits(table.dtype) or np.any(column.gaps):
            return None
        rows, width = table.shape
        return _Flat(table.ravel(), np.arange(rows) * width, np.full(rows, width))
    if not isinstance(column, pa.LargeListArray | pa.LargeBinaryArray) or column.null_count:
        return None
    if isinstance(column, pa.LargeBinaryArray):
        tokens = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    elif pa.types.is_integer(column.type.value_type) and not column.values.null_count:
        tokens = view_numbers(column.values, column.type.value_field)
    else:
        return None
    offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, column.offset * 8)
    return _Flat(tokens, offsets[:-1], np.diff(offsets)) if _fits(tokens) else None


def _always_fits(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "i" or (dtype.kind == "u" and dtype.itemsize < 8)


def _fits(tokens: NDArray[Any]) -> bool:
    if _always_fits(tokens.dtype) or not tokens.size:
        return True
    return tokens.dtype.kind == "u" and int(tokens.max()) < 2**63


def _document(sample: Any, column: str | None, number: int) -> Any:
    if column is None and type(sample) in (np.ndarray, list):
        return sample
    if type(sample) is not dict and not isinstance(sample, Mapping):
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


def _tokens(document: Any, number: int) -> Any:
    """Return a document as an array of integers that int64 holds exactly."""
    if isinstance(document, np.ndarray):
        if document.ndim == 1 and _fits(document) and not np.ma.is_masked(document):
            return document
        if document.ndim == 1 and document.dtype.kind == "O":
            return _tokens(document.tolist(), number)
    elif isinstance(document, list | tuple | range):
        try:
            if not (document and isinstance(document[0], bool)):
                return array("q", document)
        except (TypeError, OverflowError):
            pass
    elif isinstance(document, bytes | bytearray):
        return np.frombuffer(document, np.uint8)
    elif isinstance(document, getattr(sys.modules.get("torch"), "Tensor", ())):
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
    if hasattr(document, "shape"):
        what = f"{document.dtype} values of shape {tuple(document.shape)}"
        return TypeError(f"{start}, which has {what}. {_INTEGERS} They must fit in int64.")
    return TypeError(f"{start}, {show(document)}. {_INTEGERS} They must fit in int64.")


def _check_unchanged(ids: Ids, lengths: Ids, planned: Ids) -> None:
    if len(changed := np.flatnonzero(lengths != planned[ids])):
        number, now = int(ids[changed[0]]), int(lengths[changed[0]])
        raise SampleError(
            f"Document {number} had {planned[number]:,} tokens when pack() planned its rows, and "
            f"has {now:,} now. The data has changed, or a transform depends on more than its own "
            "sample. Call pack() again, after cache() if the transform cannot be repeated."
        )
