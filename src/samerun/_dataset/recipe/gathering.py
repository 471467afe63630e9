"""Fast paths for batches of *stored rows*: untransformed rows of files or arrays.

Most such batches are gathered without making single samples. Where samples must be collated one by
one, a column still gets the type that the files fix, whichever rows the batch happens to hold.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from samerun._dataset.recipe.nodes import Leaf, Node, Part, Selected, locate
from samerun._errors import UndecodableError, show
from samerun._order.seeds import Ids
from samerun._samples.collate import collate
from samerun._samples.types import Batch
from samerun._sources.base import BatchSource, ColumnSpec, Source


def direct_reader(node: Node) -> Callable[[Ids], Batch] | None:
    """Return a function from ids to their batch, if the node needs no interpreter for any ids."""
    if isinstance(node, Selected):
        read = direct_reader(node.child)
        return None if read is None else functools.partial(_read_selected, node, read)
    first, *others = node.sources()
    if not node.is_direct or not isinstance(first, BatchSource):
        return None
    if isinstance(node, Leaf):
        return first.batch
    specs = first.column_specs()  # The only other direct node is a mix.
    if specs is None or any(source.column_specs() != specs for source in others):
        return None
    if all(map(first.joins, [first, *others])):
        return functools.partial(_read_jointly, node, first)
    return functools.partial(_read_mix, node)


def _read_selected(node: Selected, read: Callable[[Ids], Batch], ids: Ids) -> Batch:
    child_ids = node.child_ids(ids)
    try:
        return read(child_ids)
    except UndecodableError as error:
        raise error.renamed(child_ids.tolist(), ids.tolist()) from None


def _read_jointly(node: Node, first: BatchSource, ids: Ids) -> Batch:
    return first.joint_batch([(p.source, p.source_ids, p.rows) for p in node.resolve(ids)])


def _read_mix(node: Node, ids: Ids) -> Batch:
    parts: list[Any] = node.resolve(ids)
    return _merge([part.read(part.source.batch, ids[part.rows]) for part in parts], parts)


def gather_parts(parts: list[Part], ids: Ids) -> Batch | None:
    """Return the batch, or None unless all parts are stored rows with one dtype and shape."""
    sources = [p.source for p in parts if isinstance(p.source, BatchSource) and not p.functions]
    if len(sources) < len(parts):
        return None
    if len(parts) == 1:
        batch: Batch = parts[0].read(sources[0].batch, ids)
        return batch
    specs = [source.column_specs() for source in sources]
    if not specs or any(spec != specs[0] for spec in specs):
        return None
    batches = [p.read(s.batch, ids[p.rows]) for p, s in zip(parts, sources, strict=True)]
    if specs[0] is None:  # Bare arrays have no specs, so the batches themselves are compared.
        kinds = {(b.shape[1:], b.dtype) if type(b) is np.ndarray else None for b in batches}
        if len(kinds) > 1 or None in kinds:
            return None
    return _merge(batches, parts)


def _merge(batches: list[Batch], parts: list[Part]) -> Batch:
    """Join the parts' batches, with rows in the requested order."""
    if len(batches) == 1:
        return batches[0]
    rows = [part.rows for part in parts]
    order = np.empty(sum(map(len, rows)), np.int64)
    order[np.concatenate(rows)] = np.arange(len(order))
    return _merge_columns(batches, rows, order)


def _merge_columns(columns: list[Any], rows: list[Ids], order: Ids) -> Batch:
    first = columns[0]
    if isinstance(first, dict):
        return {key: _merge_columns([each[key] for each in columns], rows, order) for key in first}
    if isinstance(first, list):
        values = list(chain.from_iterable(columns))
        return list(map(values.__getitem__, order.tolist()))
    if first.ndim == 1:  # For single numbers, two quick passes beat one scatter.
        return np.concatenate(columns).take(order, mode="clip")
    merged = np.empty((len(order), *first.shape[1:]), np.result_type(*columns))
    for column, positions in zip(columns, rows, strict=True):
        merged[positions] = column
    return merged


def gather_arrays(node: Node, chunk: Ids) -> Iterator[Batch] | None:
    """Return a batch for each row of `chunk`, or None unless all sources are like arrays in memory.

    Resolving ids costs tens of microseconds a call, as much as copying a batch of tokens, so it is
    done once for many steps. A batch is then one gather by memory address, across all the arrays
    and maps. Joining a batch of each source instead would copy every row twice.
    """
    sources = [source for source in node.sources() if isinstance(source, BatchSource)]
    arrays_of: dict[Source, list[NDArray[np.generic]]] = {s: s.row_arrays() or [] for s in sources}
    arrays = list(chain.from_iterable(arrays_of.values()))
    if len(sources) < len(node.sources()) or not all(arrays_of.values()):
        return None
    if len({(array.dtype, array.shape[1:]) for array in arrays}) != 1:
        return None
    if len(arrays) == 1 and isinstance(node, Leaf):
        return map(sources[0].batch, chunk)  # A plain `take` is as fast.
    lowest = min(arrays, key=lambda array: array.ctypes.data)
    row_bytes = lowest[0].nbytes
    span = max(array.ctypes.data + array.nbytes for array in arrays) - lowest.ctypes.data
    if not 0 < span * row_bytes < 2**63:  # NumPy's limit for any array
        return None
    addresses = np.empty(chunk.size, np.int64)
    for source, rows, ids in locate(node, chunk.ravel()):
        own = arrays_of[source]
        first_ids = np.cumsum([0, *map(len, own[:-1])])
        starts = np.array([array.ctypes.data for array in own]) - first_ids * row_bytes
        numbers = first_ids.searchsorted(ids, side="right") - 1 if len(own) > 1 else 0
        addresses[rows] = starts[numbers] + ids * row_bytes
    # This view starts a row at every byte that the arrays span. Only real rows are read from it.
    shape = span - row_bytes + 1, row_bytes
    everything = as_strided(lowest.reshape(-1).view(np.uint8), shape, (1, 1), writeable=False)
    offsets = (addresses - lowest.ctypes.data).reshape(chunk.shape)
    records = everything.view(f"V{row_bytes}")[:, 0]

    def batches(arrays: list[NDArray[np.generic]]) -> Iterator[Batch]:
        """The reference to `arrays` keeps their memory alive meanwhile."""
        dtype, shape = lowest.dtype, (chunk.shape[1], *lowest.shape[1:])
        for step in offsets:
            for source in sources:
                source.check_files()
            yield np.ndarray(shape, dtype, records[step])

    return batches(arrays)


def has_stored_rows(node: Node) -> bool:
    return node.is_untransformed and all(isinstance(each, BatchSource) for each in node.sources())


def joint_spec(node: Node) -> ColumnSpec:
    """Return the common column spec if the node joins files with unequal types, or else None."""
    if not has_stored_rows(node):
        return None
    specs = [source.column_specs() for source in node.sources()]
    names = [sorted(spec) for spec in specs if spec is not None]
    if other := next((each for each in names if each != names[0]), None):
        raise ValueError(
            f"A concat or Mix joins files with the columns {show(names[0])} and files with "
            f"{show(other)}, so batches would differ in their keys. Give each read() the same "
            "columns=, or map() them to the same keys."
        )
    return common_spec(specs) if any(spec != specs[0] for spec in specs) else None


def common_spec(specs: list[Any]) -> ColumnSpec:
    """Return the dtypes and shapes that can hold the values of all the given specs.

    >>> small, large = (np.dtype("i1"), ()), (np.dtype("i4"), ())
    >>> common_spec([{"a": small, "b": small}, {"a": large, "b": None}])
    {'a': (dtype('int32'), ()), 'b': None}
    """
    first = specs[0]
    if all(isinstance(spec, dict) and spec.keys() == first.keys() for spec in specs):
        return {key: common_spec([spec[key] for spec in specs]) for key in first}
    if not all(isinstance(spec, tuple) and spec[1] == first[1] for spec in specs):
        return None
    dtypes = {dtype for dtype, _ in specs}
    if len(dtypes) > 1 and not all(dtype.kind in "iuf" for dtype in dtypes):
        return None
    return np.result_type(*dtypes), first[1]


def collate_as(spec: ColumnSpec, values: list[Any], ids: Ids) -> Batch:
    if isinstance(spec, dict):
        return {key: collate_as(spec[key], [value[key] for value in values], ids) for key in spec}
    if spec is None:
        return values
    dtype, shape = spec
    if dtype.kind == "f" and not shape:
        # One more row makes it a float column, so an integer that would be rounded is refused.
        return np.asarray(collate([*values, 0.0], np.append(ids, -1)))[:-1].astype(dtype)
    return np.array(values, dtype)


def float_columns(node: Node) -> dict[str, np.dtype[np.generic]]:
    return {name: dtype for each in node.sources() for name, dtype in each.float_columns().items()}


def restore_floats(batch: Batch, dtypes: dict[str, np.dtype[np.generic]]) -> Batch:
    """Turn a float column that holds only nulls in this batch, and so is a list, into NaNs."""
    if type(batch) is dict:
        for name, dtype in dtypes.items():
            column = batch.get(name)
            if type(column) is list and all(value is None for value in column):
                batch[name] = np.full(len(column), np.nan, dtype)
    return batch
