"""Taking apart, joining and copying samples and batches: trees of dicts, tuples and columns."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from samerun._dataset.collate import is_tensor, rebuild
from samerun._errors import show

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})


class NotByRowError(ValueError):
    """A batch has a part that is not a column with one entry per row."""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of the dicts, tuples and lists in `tree`, with `function` applied inside."""
    kind = type(tree)
    if kind in _IMMUTABLE:
        return tree
    if kind is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if kind is list:
        if _IMMUTABLE.issuperset(map(type, tree)):
            return tree.copy()
        return [map_leaves(function, value) for value in tree]
    if kind is tuple or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return rebuild(tree, [map_leaves(function, value) for value in tree])
    if isinstance(tree, MutableMapping):
        mapped = copy.copy(tree)
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    return function(tree)


def own_copy(sample: Any) -> Any:
    """Copy a sample's containers and arrays, so that a transform cannot edit the data set."""
    return map_leaves(_copy_array, sample)


def _copy_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    return value.clone() if is_tensor(value) else value


def zip_columns(function: Callable[[list[Any]], Any], batches: list[Any], rows: list[int]) -> Any:
    """Apply `function` to each column of several batches, which have `rows` rows each."""
    first = batches[0]
    if all(isinstance(batch, Mapping) and batch.keys() == first.keys() for batch in batches):
        return {key: zip_columns(function, [b[key] for b in batches], rows) for key in first}
    if all(isinstance(batch, tuple) and len(batch) == len(first) for batch in batches):
        fields = zip(*batches, strict=True)
        return rebuild(first, [zip_columns(function, list(field), rows) for field in fields])
    for column, count in zip(batches, rows, strict=True):
        is_array = (isinstance(column, np.ndarray) or is_tensor(column)) and column.ndim > 0
        if not (is_array or isinstance(column, list)) or len(column) != count:
            found = f"shape {tuple(column.shape)}" if is_array else show(column)
            raise NotByRowError(f"a batch of {count} rows holds {found}")
    return function(batches)


def split_rows(batch: Any, count: int) -> list[Any]:
    """Return the samples of a batch."""
    return [zip_columns(lambda c, row=row: c[0][row], [batch], [count]) for row in range(count)]  # type: ignore[misc]


def join(batches: list[Any], rows: list[int]) -> Any:
    """Return the rows of several batches as one batch."""
    return zip_columns(_concatenate, batches, rows)


def _concatenate(columns: list[Any]) -> Any:
    if any(isinstance(column, list) for column in columns):
        # A column with a gap is a list, and stays one beside batches that had no gap.
        return [value for column in columns for value in column]
    forms = {(tuple(column.shape[1:]), str(column.dtype)) for column in columns}
    if len({shape for shape, _ in forms}) > 1:
        raise NotByRowError(f"their rows have unequal shapes: {sorted(forms)}")
    return sys.modules["torch"].cat(columns) if is_tensor(columns[0]) else np.concatenate(columns)
