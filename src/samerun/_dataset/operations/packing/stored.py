"""Finding a column of documents in place, as ranges of the arrays that `cache()` or Arrow maps."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from samerun._dataset.operations.caching.layouts import Branch, LeafLayout
from samerun._dataset.operations.caching.source import CachedSource
from samerun._dataset.operations.packing.carry import Dtype, Values
from samerun._order.seeds import Ids
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.tables import TableSource

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
# As NumPy names them, and then the names of Arrow's that differ.
_NUMBERS = (*_INTEGERS, "bool", "float16", "float32", "float64", "halffloat", "float", "double")


class Stored(NamedTuple):
    """Documents that are ranges of one array."""

    rows: Ids  # their positions among the requested ids
    values: Values
    starts: Ids
    stops: Ids
    is_list: bool  # whether a sample has them as a list of Python's numbers

    def sample_dtype(self) -> Dtype:
        """Return the dtype that the values have when they are read as a sample."""
        if not self.is_list or self.values.dtype.kind == "b":
            return self.values.dtype
        return np.dtype(np.float64 if self.values.dtype.kind == "f" else np.int64)


def in_order(groups: list[Stored]) -> tuple[list[Values], Ids, Ids]:
    """Return each document's array, its start there and its length, in the requested order."""
    order = np.concatenate([group.rows for group in groups]).argsort()
    starts = np.concatenate([group.starts for group in groups])[order]
    stops = np.concatenate([group.stops for group in groups])[order]
    unordered = [group.values for group in groups for _ in range(len(group.rows))]
    return list(map(unordered.__getitem__, order.tolist())), starts, stops - starts


def lengths_in(groups: list[Stored], count: int) -> Ids:
    lengths = np.empty(count, np.int64)
    for group in groups:
        lengths[group.rows] = group.stops - group.starts
    return lengths


class Column(NamedTuple):
    """A column to find: the tokens, or one that is carried."""

    name: str | None  # None for the only column that is not `carried`
    carried: tuple[str, ...] = ()
    is_tokens: bool = False

    def among(self, names: Sequence[str]) -> str | None:
        """Return which of a sample's columns this is, if any."""
        if self.name is not None:
            return self.name if self.name in names else None
        others = [name for name in names if name not in self.carried]
        return others[0] if len(others) == 1 else None


def narrow(source: object, column: Column) -> TableSource | None:
    """Return a source of this column alone, so that no other is decoded."""
    if not isinstance(source, TableSource) or source.decodes_images:
        return None
    name = column.among(list(source.column_specs()))
    if name is None or name not in source.schema.names:
        return None
    narrowed = source.narrowed([name])
    return narrowed if isinstance(narrowed, TableSource) else None


def in_cache(source: CachedSource, column: Column, ids: Ids, rows: Ids) -> list[Stored] | None:
    groups, dtypes = [], _INTEGERS if column.is_tokens else _NUMBERS
    for leaf, some, stored in source.groups(ids):
        keys = (leaf.keys or ()) if isinstance(leaf, Branch) else ()
        if isinstance(leaf, Branch) and (name := column.among(keys)) is not None:
            leaf = leaf.children[keys.index(name)]
        elif column.name is not None:
            return None
        if not isinstance(leaf, LeafLayout) or leaf.kind in ("text", "pickle"):
            return None
        if not leaf.is_ragged or leaf.shape or leaf.dtype not in dtypes:
            return None
        size = np.dtype(leaf.dtype).itemsize
        spans, misaligned = np.divmod(stored.spans(leaf), size)
        if misaligned.any():
            return None
        values = np.frombuffer(stored.data, leaf.dtype, len(stored.data) // size)
        positions = rows if some is None else rows[some]
        groups.append(Stored(positions, values, spans[:, 0], spans[:, 1], leaf.kind == "list"))
    return groups


def in_table(source: TableSource, column: Column, ids: Ids, rows: Ids) -> list[Stored] | None:
    found = source.views_of_first_column(ids, _token_view if column.is_tokens else _view)
    if found is None:
        return None
    blocks, boundaries, rows_in_block, sorted_positions = found
    if sorted_positions is not None:
        rows = rows[sorted_positions.argsort()]
    groups, next_rows = [], rows_in_block + 1
    for (values, offsets, is_list), (a, b) in zip(blocks, pairwise(boundaries), strict=True):
        starts, stops = offsets[rows_in_block[a:b]], offsets[next_rows[a:b]]
        groups.append(Stored(rows[a:b], values, starts, stops, is_list))
    return groups


def _token_view(column: pa.Array) -> tuple[object, ...]:
    return _view(column, _INTEGERS)


def _view(column: pa.Array, dtypes: Sequence[str] = _NUMBERS) -> tuple[object, ...]:
    """Return (values, offsets, is_list), or () unless every row is a sequence of `dtypes`."""
    if column.null_count:
        return ()
    if is_list := isinstance(column, pa.ListArray | pa.LargeListArray):
        if str(column.type.value_type) not in dtypes or column.values.null_count:
            return ()
        values = view_numbers(column.values, column.type.value_field)
    elif column.type in (pa.binary(), pa.large_binary()):
        values = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    else:
        return ()
    width = 8 if isinstance(column, pa.LargeListArray | pa.LargeBinaryArray) else 4
    raw = column.buffers()[1]
    return values, np.frombuffer(raw, f"i{width}", len(column) + 1, column.offset * width), is_list
