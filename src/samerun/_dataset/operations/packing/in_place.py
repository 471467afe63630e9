"""Finding stored documents where they lie, as ranges of mapped arrays.

Lengths then cost no token, and a piece of a long document costs only its own. Whatever is not
plainly a run of integers gives None here, and is read as a sample, where a fault gets its name.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._dataset.operations.caching.layouts import Branch, Column, Layout
from samerun._dataset.operations.caching.source import CachedSource
from samerun._order.seeds import Ids
from samerun._sources.base import Source
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.tables import TableSource

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")


class Flat(NamedTuple):
    """Some documents in one array."""

    places: Ids  # in the ids that were asked for
    tokens: NDArray[Any]
    starts: Ids
    stops: Ids


class Finder:
    """Finds one column's documents. Without a name, it is the sample or its only column."""

    def __init__(self, column: str | None) -> None:
        self._column = column
        self._narrowed: dict[Source, Source | None] = {}

    def find(self, source: Source, ids: Ids, places: Ids) -> list[Flat] | None:
        if isinstance(source, CachedSource):
            return self._in_cache(source, ids, places)
        if source not in self._narrowed:
            self._narrowed[source] = self._narrow(source)
        table = self._narrowed[source]
        return _in_table(table, ids, places) if isinstance(table, TableSource) else None

    def _narrow(self, source: Source) -> Source | None:
        """Return the files' one column, so that no other is decoded."""
        if not isinstance(source, TableSource) or source.decodes_images:
            return None
        names = list(source.column_forms())
        name = names[0] if self._column is None and len(names) == 1 else self._column
        if name is None or name not in names or name not in source.schema.names:
            return None
        return source.narrowed([name])

    def _in_cache(self, source: CachedSource, ids: Ids, places: Ids) -> list[Flat] | None:
        flats = []
        for layout, some, rows in source.groups(ids):
            if (leaf := self._leaf(layout)) is None:
                return None
            size = np.dtype(leaf.dtype).itemsize
            spans, misaligned = np.divmod(rows.spans(leaf), size)
            if misaligned.any():
                return None
            tokens = np.frombuffer(rows.data, leaf.dtype, len(rows.data) // size)
            flats.append(Flat(places if some is None else places[some], tokens, *spans.T))
        return flats

    def _leaf(self, layout: Layout) -> Column | None:
        if isinstance(layout, Branch) and (keys := layout.keys):
            name = keys[0] if self._column is None and len(keys) == 1 else self._column
            if name not in keys:
                return None
            layout = layout.children[keys.index(name)]
        elif self._column is not None:
            return None
        if not isinstance(layout, Column) or layout.kind in ("text", "pickle"):
            return None
        return (
            layout if layout.is_ragged and not layout.shape and layout.dtype in _INTEGERS else None
        )


def _in_table(source: TableSource, ids: Ids, places: Ids) -> list[Flat] | None:
    if (found := source.views_of_first_column(ids, _tokens_and_offsets)) is None:
        return None
    blocks, bounds, rows, moved = found
    places, after = places if moved is None else places[moved.argsort()], rows + 1
    return [
        Flat(places[start:stop], tokens, offsets[rows[start:stop]], offsets[after[start:stop]])
        for (tokens, offsets), (start, stop) in zip(blocks, pairwise(bounds), strict=True)
    ]


def _tokens_and_offsets(column: pa.Array) -> tuple[NDArray[Any], ...]:
    """Return an empty tuple unless every row is a run of integers."""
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
