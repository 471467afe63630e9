"""Taking apart, joining and copying samples and batches: trees of dicts, tuples and columns."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from itertools import chain
from typing import Any, Literal

import numpy as np

from samerun._errors import counted, show
from samerun._samples.collate import is_tensor, rebuild
from samerun._samples.types import Batch, Column, Sample

ALIGNMENT = 64
"""The alignment of torch's own allocations, in bytes. Alignment can change a kernel's sums."""

IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (list, tuple, Mapping)
_leaf_types: set[type] = set()  # arrays and tensors, which skip the slow `Mapping` check

# What made a batch, which decides how a list in it is read. From the default collation, and inside
# a dict or tuple from `map_batches`, a list holds rows. Any other list may hold fields instead,
# except from `predict`, where it always holds rows.
BatchMaker = Literal["default", "map_batches", "collate", "predict"]


class NotByRowError(ValueError):
    """A batch has a part that is not a column with one entry per row."""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of the dicts, tuples and lists in `tree`, with `function` applied inside."""
    kind = type(tree)
    if kind in _leaf_types:
        return function(tree)
    if kind in IMMUTABLE:
        return tree
    if kind is dict:
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if kind is list:
        if IMMUTABLE.issuperset(map(type, tree)):
            return tree.copy()
        return [map_leaves(function, value) for value in tree]
    if kind is tuple or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return rebuild(tree, [map_leaves(function, value) for value in tree])
    if isinstance(tree, MutableMapping):
        return _refill(tree, {key: map_leaves(function, value) for key, value in tree.items()})
    if kind is np.ndarray or is_tensor(tree):
        _leaf_types.add(kind)
    return function(tree)


def _refill(like: Mapping[Any, object], values: dict[object, object]) -> Mapping[Any, object]:
    """Return a mapping of the same class as `like`, with other values under the same keys."""
    if type(like) is dict or not isinstance(like, MutableMapping):
        return values
    # A shallow copy of a non-dict mapping may share its storage with the original.
    shallow = isinstance(like, dict) or hasattr(type(like), "__copy__")
    refilled = copy.copy(like) if shallow else copy.deepcopy(like)
    for key, value in values.items():
        refilled[key] = value
    return refilled


def copy_sample(sample: Sample) -> Any:
    """Copy a sample's containers and arrays, so that a transform cannot edit the data set."""
    return map_leaves(_copy_array, sample)


def copy_containers(samples: list[Any]) -> list[Any]:
    """Copy the samples' dicts and lists, which collate functions often pop from and pad."""
    types = set(map(type, samples))
    if types == {tuple} and _are_leaves(chain.from_iterable(samples)):
        return samples
    if types == {dict} and _are_leaves(chain.from_iterable(map(dict.values, samples))):
        return list(map(dict.copy, samples))
    return [map_leaves(lambda leaf: leaf, sample) for sample in samples]


def _are_leaves(values: Iterable[object]) -> bool:
    return not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, values)))


def _copy_array(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    return value.clone() if is_tensor(value) else value


def zip_columns(
    function: Callable[[list[Any]], Any],
    batches: list[Any],
    rows: list[int],
    maker: BatchMaker = "default",
) -> Any:
    """Apply `function` to each column of several batches, which have `rows` rows each."""

    def inside(parts: Iterable[Any]) -> Any:
        return zip_columns(
            function, list(parts), rows, "default" if maker == "map_batches" else maker
        )

    first = batches[0]
    if _is_array(first):
        return function(_checked_columns(batches, rows))
    if all(isinstance(batch, Mapping) and batch.keys() == first.keys() for batch in batches):
        return _refill(first, {key: inside(batch[key] for batch in batches) for key in first})
    if all(_is_text_column(batch, count) for batch, count in zip(batches, rows, strict=True)):
        return function([list(batch) for batch in batches])
    if all(isinstance(batch, tuple) and len(batch) == len(first) for batch in batches):
        fields = list(map(inside, zip(*batches, strict=True)))
        if maker == "predict" and type(first).__module__ == "torch.return_types":
            return type(first)(fields)  # So that topk()'s result keeps its `.indices`.
        return rebuild(first, fields)
    if maker != "predict" and _are_lists_of_fields(batches, rows, maker):
        return list(map(inside, zip(*batches, strict=True)))
    return function(_checked_columns(batches, rows))


def _checked_columns(columns: list[Any], rows: list[int]) -> list[Any]:
    for column, count in zip(columns, rows, strict=True):
        if not (_is_array(column) or isinstance(column, list)) or len(column) != count:
            found = f"shape {tuple(column.shape)}" if _is_array(column) else show(column)
            raise NotByRowError(f"a batch of {counted(count, 'row')} holds {found}")
    return columns


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_tensor(value)) and value.ndim > 0


def _is_text_column(value: Any, count: int) -> bool:
    """Recognise the tuple in which PyTorch's `default_collate` leaves a field of text."""
    is_tuple = type(value) is tuple and len(value) == count
    return is_tuple and all(isinstance(entry, str | bytes) for entry in value)


def _are_lists_of_fields(batches: list[Any], rows: list[int], maker: BatchMaker) -> bool:
    """Return whether lists hold fields rather than rows. Refuse lists that could hold either."""
    if _are_lists_of_columns(batches, rows):
        kinds = {(v.dtype, v.ndim) if _is_array(v) else None for batch in batches for v in batch}
        if len(kinds) > 1 or list(map(len, batches)) != rows:  # Then they cannot be rows.
            return True
    if maker == "default" or not all(
        isinstance(batch, list) and len(batch) == len(batches[0]) and _are_fields(batch, count)
        for batch, count in zip(batches, rows, strict=True)
    ):
        return False
    if list(map(len, batches)) == rows:
        raise NotByRowError(
            f"{maker} returned a list of {rows[0]} parts with {rows[0]} entries each, which could "
            "hold either rows or fields (for fields, return a tuple)"
        )
    return True


def _are_fields(parts: Collection[object], count: int) -> bool:
    return len(parts) > 0 and all(_could_be_field(part, count) for part in parts)


def _could_be_field(value: Any, count: int) -> bool:
    if isinstance(value, Mapping):
        return _are_fields(value.values(), count)
    if isinstance(value, list | tuple):
        # A tuple of mixed types, such as (image, label), is a sample.
        alike = isinstance(value, list) or len(set(map(type, value)) - {type(None)}) <= 1
        return (alike and len(value) == count) or _are_fields(value, count)
    return _is_array(value) and len(value) == count


def _are_lists_of_columns(batches: list[Any], rows: list[int]) -> bool:
    """Recognise `[inputs, labels]`, which is what PyTorch's `default_collate` makes of tuples."""
    return all(
        isinstance(batch, list)
        and len(batch) == len(batches[0])
        and any(map(_is_array, batch))
        and all(len(f) == count if _is_array(f) else isinstance(f, _CONTAINERS) for f in batch)
        for batch, count in zip(batches, rows, strict=True)
    )


def split_rows(batch: Batch, count: int) -> list[Sample]:
    columns = zip_columns(lambda column: iter(column[0]), [batch], [count])
    return [map_leaves(next, columns) for _ in range(count)]


def join(batches: list[Batch], rows: list[int], maker: BatchMaker = "default") -> Batch:
    joined: Batch = zip_columns(_concatenate, batches, rows, maker)
    return joined


def _concatenate(columns: list[Any]) -> Column:
    if any(isinstance(column, list) for column in columns):
        values = [value for column in columns for value in column]
        arrays = [column for column in columns if not isinstance(column, list)]
        lists = [column for column in columns if isinstance(column, list)]
        floats = [a for a in arrays if type(a) is np.ndarray and (a.ndim, a.dtype.kind) == (1, "f")]
        if floats and all(value is None for column in lists for value in column):
            # A batch of nothing but nulls could not tell that its column holds floats.
            return np.array(values, floats[0].dtype)
        # Any other column with a null is a list, and stays one beside batches that had none.
        return values
    if len({column.shape[1:] for column in columns}) > 1:
        row_types = {(tuple(column.shape[1:]), str(column.dtype)) for column in columns}
        raise NotByRowError(f"their rows have unequal shapes: {sorted(row_types)}")
    concatenate = sys.modules["torch"].cat if is_tensor(columns[0]) else np.concatenate
    joined: Column = concatenate(columns)
    return joined


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return the distance from an array's first element to just past its last, in stride units."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
