"""Keeping the types that files fix for their columns, where samples are collated one by one.

A column's type in a batch must not depend on which rows the batch happens to hold.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from samerun._dataset.recipe.nodes import Node
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.collate import collate
from samerun._samples.types import Batch
from samerun._sources.base import BatchSource, ColumnSpec


def has_stored_rows(node: Node) -> bool:
    """Return whether the samples are rows of files or arrays that no function has touched."""
    return node.is_untransformed and all(isinstance(each, BatchSource) for each in node.sources())


def joint_spec(node: Node) -> ColumnSpec:
    """Return the spec of batches that join files whose columns differ in type, and else None."""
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
    """Return the spec that holds the values of all of these.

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


def restore_floats(batch: Batch, dtypes: dict[str, np.dtype[np.generic]]) -> None:
    """Turn a float column that holds only nulls in this batch, and so is a list, into NaNs."""
    if type(batch) is not dict:
        return
    for name, dtype in dtypes.items():
        column = batch.get(name)
        if type(column) is list and all(value is None for value in column):
            batch[name] = np.full(len(column), np.nan, dtype)
