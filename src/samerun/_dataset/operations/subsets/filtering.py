"""`filter`: one pass decides which ids stay, and the host's cache keeps them.

The result is a selection, so it reads, shuffles and resumes as cheaply as any data set. Its index
takes 8 bytes for each kept row, is written as the pass goes, and is mapped rather than loaded.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._dataset.cache_key.key import cache_key
from samerun._dataset.operations.scan import cached_bytes, check_workers, scan_all
from samerun._dataset.operations.subsets.picking import SAMPLES_AT_A_TIME, ColumnPicker, Values
from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import name_samples, show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample, Transform
from samerun._sources.formats.arrow.messages import schema_metadata

# A column that is all nulls in a chunk has no type, and some functions need one. These are tried.
_TYPES_TO_TRY = (pa.large_string(), pa.large_list(pa.null()), pa.timestamp("us"), pa.bool_())


def kept_ids(
    recipe: Recipe,
    length: int,
    mapped: Callable[[Transform], Recipe],
    predicate: object,
    workers: int | None,
) -> Ids:
    """Return the ids below `length` that pass. `mapped` adds a transform to the recipe."""
    workers = check_workers(workers)
    keep: Callable[[Ids], Ids]
    if isinstance(predicate, getattr(sys.modules.get("pyarrow.compute"), "Expression", ())):
        by_expression = _ExpressionFilter(recipe, predicate)
        key = cache_key("filter by expression", recipe, length, by_expression.serialized)
        keep, chunk_size = by_expression, by_expression.picker.chunk_size
    elif callable(predicate):
        # As the last transform, the predicate is seeded like one, and its failure names the sample.
        answers = mapped(functools.partial(_accepts, predicate))
        keep = functools.partial(_accepted, answers)
        key, chunk_size = cache_key("filter", answers, length), SAMPLES_AT_A_TIME
    else:
        raise TypeError(
            f"filter() takes a function of a sample or a pyarrow.compute expression, not "
            f"{show(predicate)}. For a mask, use select(numpy.flatnonzero(mask))."
        )
    run = functools.partial(scan_all, keep, length, chunk_size, workers, "filter()")
    return np.frombuffer(cached_bytes(key, run, "filter()"), np.int64)


def _accepted(answers: Recipe, ids: Ids) -> Ids:
    return ids.compress(np.array(read_samples(answers, ids), bool))


def _accepts(predicate: Transform, sample: Sample) -> bool:
    answer: Any = predicate(sample)
    if answer is True or answer is False:
        return answer
    if isinstance(answer, pa.Scalar):
        answer = answer.as_py()
    if inspect.iscoroutine(answer):
        answer.close()  # Otherwise Python would also warn that nobody awaited it.
    # `bool()` would treat all of these as true, or judge them by their length.
    is_unfinished = inspect.isawaitable(answer) or isinstance(answer, Iterator) or callable(answer)
    is_array = isinstance(answer, pa.Array | pa.ChunkedArray)
    if is_unfinished or is_array or any(size != 1 for size in getattr(answer, "shape", ())):
        raise TypeError(
            f"The predicate of filter() returned {show(answer)}, which is neither true nor false. "
            "Return one bool, with any() or all() if there are several."
        )
    return bool(answer)


class _ExpressionFilter:
    """Returns the ids for which a `pyarrow.compute` expression is true. Reads only its columns."""

    def __init__(self, recipe: Recipe, expression: Any) -> None:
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
            result = _evaluate(self._expression, arrays)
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


def _evaluate(expression: object, arrays: dict[str, pa.Array]) -> pa.ChunkedArray:
    """Return the expression's value for each row. All-null columns try `_TYPES_TO_TRY`."""
    from pyarrow import acero  # It is slow to import, and only expressions need it.

    unknown = {name: len(array) for name, array in arrays.items() if array.type == pa.null()}
    kinds, errors = [pa.null(), *_TYPES_TO_TRY] if unknown else [pa.null()], []
    for kind in kinds:
        try:
            table = pa.table(arrays | {name: pa.nulls(n, kind) for name, n in unknown.items()})
            source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table))
            plan = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
            return plan.to_table(use_threads=False).column(0)
        except pa.ArrowException as error:
            errors.append(error)
    raise errors[0]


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


def _listed(value: Any) -> object:
    is_array = hasattr(value, "tolist") and not isinstance(value, np.generic)
    return value.tolist() if is_array else value
