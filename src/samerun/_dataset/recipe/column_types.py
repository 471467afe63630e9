"""Keeping the types that files fix for their columns, where several files' samples meet.

A *form* is a column's dtype and row shape in a batch, a dict of forms, or None for a list.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np

from samerun._dataset.recipe.nodes import Node
from samerun._errors import show
from samerun._order.seeds import Ids
from samerun._samples.collate import collate
from samerun._sources.base import BatchSource


def mixed_form(node: Node) -> Any:
    """Return the batches' form if they join files whose columns differ in form, and else None."""
    sources = node.sources()
    if not node.is_untransformed or not all(isinstance(each, BatchSource) for each in sources):
        return None
    known = [source.column_forms() for source in sources]
    names = [sorted(form) for form in known if form is not None]
    if other := next((each for each in names if each != names[0]), None):
        raise ValueError(
            f"A concat or Mix joins files with the columns {show(names[0])} and files with "
            f"{show(other)}, so batches would differ in their keys. Give each read() the same "
            "columns=, or map() them to one form."
        )
    return common_form(known) if any(form != known[0] for form in known) else None


def common_form(forms: list[Any]) -> Any:
    """Return the form that holds the values of all of these.

    >>> small, large = (np.dtype("i1"), ()), (np.dtype("i4"), ())
    >>> common_form([{"a": small, "b": small}, {"a": large, "b": None}])
    {'a': (dtype('int32'), ()), 'b': None}
    """
    first = forms[0]
    if all(isinstance(form, dict) and form.keys() == first.keys() for form in forms):
        return {key: common_form([form[key] for form in forms]) for key in first}
    if not all(isinstance(form, tuple) and form[1] == first[1] for form in forms):
        return None
    dtypes = {dtype for dtype, _ in forms}
    if len(dtypes) > 1 and not all(dtype.kind in "iuf" for dtype in dtypes):
        return None
    return np.result_type(*dtypes), first[1]


def collate_as(form: Any, values: list[Any], ids: Ids) -> Any:
    if isinstance(form, dict):
        return {key: collate_as(form[key], [value[key] for value in values], ids) for key in form}
    if form is None:
        return values
    if form[0].kind == "f" and not form[1]:
        # One more row makes it a float column, so an integer that would be rounded is refused.
        return collate([*values, 0.0], np.append(ids, -1))[:-1].astype(form[0])
    return np.array(values, form[0])


def merge(pieces: list[Any], places: list[Ids]) -> Any:
    """Join batches of one form, whose rows go to these places."""
    if len(pieces) == 1:
        return pieces[0]
    order = np.empty(sum(map(len, places)), np.int64)
    order[np.concatenate(places)] = np.arange(len(order))
    return _merged(pieces, places, order)


def _merged(pieces: list[Any], places: list[Ids], order: Ids) -> Any:
    first = pieces[0]
    if isinstance(first, dict):
        return {key: _merged([piece[key] for piece in pieces], places, order) for key in first}
    if isinstance(first, list):
        return list(map(list(chain.from_iterable(pieces)).__getitem__, order.tolist()))
    if first.ndim == 1:  # For single numbers, two quick passes beat one scatter.
        return np.concatenate(pieces).take(order, mode="clip")
    merged = np.empty((len(order), *first.shape[1:]), np.result_type(*pieces))
    for piece, rows in zip(pieces, places, strict=True):
        merged[rows] = piece
    return merged


def float_columns(node: Node) -> dict[str, np.dtype[Any]]:
    return {name: kind for each in node.sources() for name, kind in each.float_columns().items()}


def restore_floats(batch: Any, dtypes: dict[str, np.dtype[Any]]) -> None:
    """Make NaN of a float column that is all gaps in this batch, which hides its type."""
    for name, dtype in dtypes.items() if type(batch) is dict else ():
        if type(column := batch.get(name)) is list and all(value is None for value in column):
            batch[name] = np.full(len(column), np.nan, dtype)
