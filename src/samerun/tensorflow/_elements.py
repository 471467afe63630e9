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

from samerun._loader.ahead import read_ahead
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._order.schedule import ENDLESS
from samerun._samples.batches import NotByRowError, zip_columns
from samerun._samples.collate import rebuild
from samerun.tensorflow._columns import Form, MisfitError, form_of, form_of_field, to_tensor

_STEPS_TO_LOOK_AT = 4


class Elements:
    """Converts a loader's batches.

    With `static_rows`, the spec has their size if it is fixed. `batch_of` returns what is made of a
    step, and its number of rows.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        static_rows: bool = False,
        batch_of: Callable[[Step], tuple[Any, int]] = lambda step: (step.batch, len(step.ids)),
    ) -> None:
        self._maker = loader._feed._maker
        self._forms: dict[str, Form] = {}
        examples = [batch_of(step) for step in _first_steps(loader) if len(step.ids)]
        examples = examples or [_another_ranks(loader)]
        for batch, rows in examples:
            self._shape = _walk(self._learn, self._columns(batch, rows))
        self._learn_from_files(loader)
        is_fixed = loader._order.last_batch != "keep" and not loader._feed.skips
        if not (static_rows and is_fixed):
            for path, form in self._forms.items():
                shape = (None, *form.shape[1:]) if form.shape else ()
                self._forms[path] = replace(form, shape=shape)
        self.spec = _walk(lambda path, _: self._forms[path].spec(), self._shape)
        self.example = examples[0]
        """A batch and its number of rows, which is not 0."""

    def of(self, batch: Any, rows: int) -> Any:
        paths = []

        def convert(path: str, column: Any) -> Any:
            if path not in self._forms:
                raise MisfitError("the first batches did not have it")
            paths.append(path)
            return to_tensor(column, self._forms[path])

        element = _walk(convert, self._columns(batch, rows))
        for path in self._forms.keys() - paths:
            raise _refusal(path, "a batch lacks it")
        return element

    def _columns(self, batch: Any, rows: int) -> Any:
        """Mark the columns, so that any list that is left holds fields."""
        with contextlib.suppress(NotByRowError):
            return zip_columns(lambda columns: _Column(columns[0]), [batch], [rows], self._maker)
        return _marked(batch)

    def _learn(self, path: str, column: Any) -> None:
        form = form_of(column)
        self._forms[path] = self._forms[path].merged(form) if path in self._forms else form

    def _learn_from_files(self, loader: Loader) -> None:
        """Take on the gaps and types that the first batches may not show."""
        if not loader._feed._is_plain:
            return
        told: dict[str, Form] = {}
        for source in loader._data.rows._node.sources():
            for field in getattr(source, "fields", ()):
                path = f"[{field.name!r}]"
                is_list = (source.column_forms() or {}).get(field.name) is None
                if path in self._forms and is_list and (form := form_of_field(field)):
                    form = form if form.dtype is not None else form.merged(self._forms[path])
                    told[path] = told.get(path, form).merged(form)
        self._forms |= told


@dataclass
class _Column:
    values: Any


def _marked(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _marked(value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, list(map(_marked, batch)))
    return _Column(batch)


def _walk(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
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
        "number or text and a value for each gap, and make it a list if its shape varies; or "
        "leave it out."
    )


def _another_ranks(loader: Loader) -> tuple[Any, int]:
    """Return a batch and its rows, for a rank that has none of its own."""
    order, schedule = loader._order, loader._schedule
    index = schedule.place(loader._committed)[1]
    rows = min(loader._micro_batch_size or 1, order.real_rows(index))
    return loader._read_first_micro_batch(), rows


def _first_steps(loader: Loader) -> Iterator[Step]:
    numbers = list(islice(loader._schedule.numbers(loader._committed, ENDLESS), _STEPS_TO_LOOK_AT))
    return read_ahead(loader, until=numbers[-1] + 1, allow_empty=True)
