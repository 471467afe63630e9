"""Finding the documents of Arrow tables and of `cache()` in place, as ranges of mapped arrays.

Measuring them then reads no token, and a piece of a long document reads only its own. Whatever is
not plainly integers gives None here, and is read as a sample, where an error can name it.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._dataset.operations.caching.layouts import Branch, Layout, LeafLayout
from samerun._dataset.operations.caching.source import CachedSource
from samerun._order.seeds import Ids
from samerun._sources.base import Source
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.tables import TableSource

Tokens = NDArray[np.integer]

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")


class StoredDocuments(NamedTuple):
    """Documents that are ranges of one array."""

    rows: Ids  # their positions among the requested ids
    tokens: Tokens
    starts: Ids
    stops: Ids


class DocumentFinder:
    """Finds one column's documents. Without a name, that is the sample or its only column."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._narrowed: dict[Source, Source | None] = {}

    def find(self, source: Source, ids: Ids, rows: Ids) -> list[StoredDocuments] | None:
        if isinstance(source, CachedSource):
            return self._in_cache(source, ids, rows)
        if source not in self._narrowed:
            self._narrowed[source] = self._narrow(source)
        table = self._narrowed[source]
        return _in_table(table, ids, rows) if isinstance(table, TableSource) else None

    def _narrow(self, source: Source) -> Source | None:
        """Return the files' one column, so that no other is decoded."""
        if not isinstance(source, TableSource) or source.decodes_images:
            return None
        names = list(source.column_specs())
        name = names[0] if self._column is None and len(names) == 1 else self._column
        if name is None or name not in names or name not in source.schema.names:
            return None
        return source.narrowed([name])

    def _in_cache(self, source: CachedSource, ids: Ids, rows: Ids) -> list[StoredDocuments] | None:
        groups = []
        for layout, some, stored in source.groups(ids):
            if (leaf := self._leaf(layout)) is None:
                return None
            size = np.dtype(leaf.dtype).itemsize
            spans, misaligned = np.divmod(stored.spans(leaf), size)
            if misaligned.any():
                return None
            tokens = np.frombuffer(stored.data, leaf.dtype, len(stored.data) // size)
            groups.append(StoredDocuments(rows if some is None else rows[some], tokens, *spans.T))
        return groups

    def _leaf(self, layout: Layout) -> LeafLayout | None:
        if isinstance(layout, Branch) and (keys := layout.keys):
            name = keys[0] if self._column is None and len(keys) == 1 else self._column
            if name not in keys:
                return None
            layout = layout.children[keys.index(name)]
        elif self._column is not None:
            return None
        if not isinstance(layout, LeafLayout) or layout.kind in ("text", "pickle"):
            return None
        is_tokens = layout.is_ragged and not layout.shape and layout.dtype in _INTEGERS
        return layout if is_tokens else None


def _in_table(source: TableSource, ids: Ids, rows: Ids) -> list[StoredDocuments] | None:
    if (found := source.views_of_first_column(ids, _tokens_and_offsets)) is None:
        return None
    blocks, boundaries, rows_in_block, sorted_positions = found
    if sorted_positions is not None:
        rows = rows[sorted_positions.argsort()]
    groups, next_rows = [], rows_in_block + 1
    for (tokens, offsets), (a, b) in zip(blocks, pairwise(boundaries), strict=True):
        starts, stops = offsets[rows_in_block[a:b]], offsets[next_rows[a:b]]
        groups.append(StoredDocuments(rows[a:b], tokens, starts, stops))
    return groups


def _tokens_and_offsets(column: pa.Array) -> tuple[Tokens, ...]:
    """Return an empty tuple unless every row is a sequence of integers."""
    if column.null_count:
        return ()
    if isinstance(column, pa.ListArray | pa.LargeListArray):
        if str(column.type.value_type) not in _INTEGERS or column.values.null_count:
            return ()
        tokens = view_numbers(column.values, column.type.value_field)
    elif column.type in (pa.binary(), pa.large_binary()):
        tokens = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    else:
        return ()
    width = 8 if isinstance(column, pa.LargeListArray | pa.LargeBinaryArray) else 4
    offsets = np.frombuffer(
        column.buffers()[1], f"i{width}", len(column) + 1, column.offset * width
    )
    return tokens, offsets
