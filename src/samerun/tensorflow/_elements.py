"""Batches as tf.data elements, and the spec that they all fit.

A transform has no schema, so the spec comes from a few steps, read without moving the loader, and
from what files say of their columns. A later batch that does not fit is an error.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import tensorflow as tf

from samerun._loader.core import LoaderCore
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._samples.batches import NotByRowError, zip_columns
from samerun._samples.collate import rebuild
from samerun.tensorflow._columns import MisfitError, TensorType, to_tensor, type_of, type_of_field

_STEPS_TO_LOOK_AT = 4


class Elements:
    """Converts a loader's batches to tensors that all fit one `spec`.

    With `static_rows`, the spec gives the number of rows if every batch has the same. `batch_of`
    turns a step into the batch to convert, and its number of rows.
    """

    def __init__(
        self,
        core: LoaderCore,
        *,
        static_rows: bool = False,
        batch_of: Callable[[Step], tuple[object, int]] = lambda step: (step.batch, len(step.ids)),
    ) -> None:
        self._maker = core.reader.maker
        self._types: dict[str, TensorType] = {}
        examples = [batch_of(step) for step in _first_steps(core) if len(step.ids)]
        examples = examples or [_batch_of_another_rank(core)]
        for batch, rows in examples:
            self._structure = _walk(self._learn, self._columns(batch, rows))
        self._learn_from_files(core)
        is_fixed = core.order.last_batch != "keep" and not core.reader.skips_bad_rows
        if not (static_rows and is_fixed):
            for path, kind in self._types.items():
                shape = (None, *kind.shape[1:]) if kind.shape else ()
                self._types[path] = replace(kind, shape=shape)
        self.spec = _walk(lambda path, _: self._types[path].spec(), self._structure)
        self.example = examples[0]
        """A batch and its number of rows, which is not 0."""

    def of(self, batch: object, rows: int) -> object:
        paths = []

        def convert(path: str, column: object) -> tf.Tensor:
            if path not in self._types:
                raise MisfitError("the first batches did not have it")
            paths.append(path)
            return to_tensor(column, self._types[path])

        element = _walk(convert, self._columns(batch, rows))
        if missing := self._types.keys() - paths:
            raise _refusal(min(missing), "a batch lacks it")
        return element

    def _columns(self, batch: object, rows: int) -> object:
        """Mark the columns, so that any list that is left holds fields."""
        with contextlib.suppress(NotByRowError):
            return zip_columns(
                lambda columns: _MarkedColumn(columns[0]), [batch], [rows], self._maker
            )
        return _marked(batch)

    def _learn(self, path: str, column: object) -> None:
        kind = type_of(column)
        self._types[path] = self._types[path].merged(kind) if path in self._types else kind

    def _learn_from_files(self, core: LoaderCore) -> None:
        """Take from the files' schema the nulls and types that the first batches may not show."""
        if not core.reader.is_plain:
            return
        declared: dict[str, TensorType] = {}
        for source in core.reader.sources:
            for field in getattr(source, "fields", ()):
                path = f"[{field.name!r}]"
                is_list = (source.column_specs() or {}).get(field.name) is None
                if path in self._types and is_list and (kind := type_of_field(field)):
                    kind = kind if kind.dtype is not None else kind.merged(self._types[path])
                    declared[path] = declared.get(path, kind).merged(kind)
        self._types |= declared


@dataclass
class _MarkedColumn:
    values: object


def _marked(batch: object) -> object:
    if isinstance(batch, Mapping):
        return {key: _marked(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, list(map(_marked, batch)))
    return _MarkedColumn(batch)


def _walk(function: Callable[[str, object], object], tree: Any, path: str = "") -> object:
    if isinstance(tree, Mapping):
        return {key: _walk(function, value, f"{path}[{key!r}]") for key, value in tree.items()}
    if isinstance(tree, tuple | list):  # tf.data takes a list for a tensor.
        fields = [_walk(function, value, f"{path}[{i}]") for i, value in enumerate(tree)]
        return rebuild(tree, fields) if isinstance(tree, tuple) else tuple(fields)
    try:
        return function(path, tree and tree.values)
    except MisfitError as error:
        raise _refusal(path, str(error)) from None


def _refusal(path: str, reason: str) -> ValueError:
    return ValueError(
        f"batch{path} does not fit a tf.data element: {reason}. In map(), give it one type of "
        "number or text and a value for each null, and make it a list if its shape varies; or "
        "leave it out."
    )


def _batch_of_another_rank(core: LoaderCore) -> tuple[object, int]:
    """Return a batch and its rows, for a rank that has none of its own."""
    order, schedule = core.order, core.schedule
    index = schedule.locate(core.cursor.committed)[1]
    rows = min(core.micro_batch_size or 1, order.real_rows(index))
    return core.read_first_micro_batch(), rows


def _first_steps(core: LoaderCore) -> Iterator[Step]:
    numbers = list(islice(core.schedule.numbers(core.cursor.committed, ENDLESS), _STEPS_TO_LOOK_AT))
    return core.read_ahead(until=numbers[-1] + 1, allow_empty=True)
