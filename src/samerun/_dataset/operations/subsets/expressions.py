"""Evaluating a `pyarrow.compute` expression on the columns that it names."""

from __future__ import annotations

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import acero

from samerun._dataset.operations.subsets.picking import ColumnPicker, Values
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import name_samples, show
from samerun._order.seeds import Ids
from samerun._sources.formats.arrow.messages import schema_metadata

# A column that is all nulls in a chunk has no type, and some functions need one. These are tried.
_TYPES_TO_TRY = (pa.large_string(), pa.large_list(pa.null()), pa.timestamp("us"), pa.bool_())


class ExpressionFilter:
    """Called with ids, it returns those for which the expression is true."""

    def __init__(self, recipe: Recipe, expression: pc.Expression) -> None:
        self._expression = expression
        try:
            # Pickling writes an expression as an Arrow file, with its tree in the metadata.
            self.serialized: bytes = expression.__reduce__()[1][0].to_pybytes()
        except pa.ArrowException:
            raise ValueError(
                f"filter() cannot tell which columns {expression} reads. Give each by its name, "
                "as in pyarrow.compute.field('label')."
            ) from None
        names = _column_names(self.serialized)
        self.picker = ColumnPicker(recipe, names, "The expression in filter()")

    def __call__(self, ids: Ids) -> Ids:
        keep = np.zeros(len(ids), bool)
        for rows, columns in self.picker.pick(ids):
            arrays = {name: _as_arrow(name, each, ids[rows]) for name, each in columns.items()}
            keep[rows] = self._mask(arrays or {"": pa.nulls(len(rows))}, ids[rows])
        return ids[keep]

    def _mask(self, arrays: dict[str, pa.Array], ids: Ids) -> NDArray[np.bool_]:
        try:
            result = _evaluate_untyped(self._expression, arrays)
        except pa.ArrowException as error:
            types = ", ".join(f"{name!r} is {array.type}" for name, array in arrays.items())
            raise ValueError(
                f"filter() cannot evaluate {self._expression} on {name_samples(ids[:1].tolist())} "
                f"and those after it, where {types}: {str(error).splitlines()[0]}. Change the "
                "expression, or pass a function of a sample."
            ) from None
        if result.type not in (pa.bool_(), pa.null()):
            raise TypeError(
                f"filter() needs an expression that is true or false, but {self._expression} "
                f"gives {result.type}. Compare it with something, as in field('x') > 0."
            )
        mask: NDArray[np.bool_] = result.cast(pa.bool_()).fill_null(False).to_numpy()
        return mask


def _column_names(serialized: bytes) -> list[str]:
    names, members = dict[str, None](), 0
    pairs = iter(schema_metadata(serialized))
    for key, value in pairs:
        if key == b"nested_field_ref":  # A column's name follows, and then those of its members.
            members = int(value) - 1
            key, value = next(pairs)
        elif members:
            members -= 1
            continue
        if key == b"field_ref":
            names[value.decode()] = None
    return list(names)


def _evaluate_untyped(expression: pc.Expression, arrays: dict[str, pa.Array]) -> pa.ChunkedArray:
    try:
        return _evaluate(expression, arrays)
    except pa.ArrowException:
        unknown = {name: len(array) for name, array in arrays.items() if array.type == pa.null()}
        if not unknown:
            raise
        for kind in _TYPES_TO_TRY:
            with contextlib.suppress(pa.ArrowException):
                typed = {name: pa.nulls(rows, kind) for name, rows in unknown.items()}
                return _evaluate(expression, arrays | typed)
        raise


def _evaluate(expression: pc.Expression, arrays: dict[str, pa.Array]) -> pa.ChunkedArray:
    plan = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(pa.table(arrays))),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(plan).to_table(use_threads=False).column(0)


def _as_arrow(name: str, values: Values, ids: Ids) -> pa.Array:
    if not isinstance(values, list):
        return values
    try:
        # Arrow takes NumPy's scalars, but neither tensors nor arrays of several axes.
        return pa.array([_listed(value) for value in values])
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"The column {name!r} has no one Arrow type in {name_samples(ids.tolist())}: "
            f"{show(str(error))}. Give filter() a function of a sample instead of an expression."
        ) from None


def _listed(value: object) -> object:
    if hasattr(value, "tolist") and not isinstance(value, np.generic):
        return value.tolist()
    return value
