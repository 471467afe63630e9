"""The source that `cache()` returns: stored chunks, standing in for the data they came from."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.operations.caching.layouts import Branch, Column, Layout, Rows
from samerun._dataset.recipe import column_types as forms
from samerun._dataset.recipe.nodes import Leaf, Node
from samerun._order.seeds import Ids
from samerun._samples.collate import collate
from samerun._sources.base import BatchSource, Outline, fingerprint_of, former_reading
from samerun._storage.cache.results import Result

# Besides the forms of `forms`: what the default collation makes, and a list of forms for a tuple.
_DEFAULT = "default"


class Stored(NamedTuple):
    """One chunk."""

    length: int
    layout: Layout
    pieces: list[int]  # where each starts
    classes: list[str]
    form: Any  # of the batch that `map_batches` returned
    origin: str  # for a stream, the digest of the raw items


class CachedSource(BatchSource):
    def __init__(
        self, result: Result, chunks: list[Stored], classes: dict[str, type], origin: Node | None
    ) -> None:
        self._result, self._origin = result, origin
        self._classes = {name: classes[name] for chunk in chunks for name in chunk.classes}
        self._starts = np.cumsum([0, *(chunk.length for chunk in chunks)], dtype=np.int64)
        numbers = {layout: n for n, layout in enumerate(dict.fromkeys(c.layout for c in chunks))}
        self._layouts = list(numbers)
        self._layout_of = np.array([numbers[chunk.layout] for chunk in chunks], np.int64)
        self._pieces = np.zeros((len(chunks), max([0, *(len(c.pieces) for c in chunks)])), np.int64)
        for row, chunk in zip(self._pieces, chunks, strict=True):
            row[: len(chunk.pieces)] = chunk.pieces
        self.length = int(self._starts[-1])
        self.fingerprint = fingerprint_of("object", self.length, None)
        self._forms, self._floats = None, {}
        is_steady = chunks and all(chunk.form == chunks[0].form for chunk in chunks)
        self._form = chunks[0].form if is_steady else _DEFAULT
        if origin is not None:
            self.fingerprint = origin.fingerprint
            self.former_reading = former_reading(origin.sources())
            known = [source.column_forms() for source in origin.sources()]
            self._floats = forms.float_columns(origin)
            if origin.is_untransformed and all(
                isinstance(s, BatchSource) for s in origin.sources()
            ):
                self._forms = forms.common_form(known)
                self._form = self._forms or _DEFAULT

    def __getstate__(self) -> dict[str, Any]:
        # Workers only read, and the data that the samples came from may not even pickle.
        outline = Outline(self.length, self.fingerprint, self.cuts().copy, self.column_types())
        return vars(self) | {"_origin": Leaf(outline)}

    def cuts(self) -> Ids:
        return super().cuts() if self._origin is None else self._origin.cuts()

    def float_columns(self) -> dict[str, np.dtype[Any]]:
        return self._floats

    def column_forms(self) -> dict[str, Any] | None:
        return self._forms

    def column_types(self) -> dict[str, str] | None:
        return None if self._origin is None else _column_types(self._origin)

    def version(self) -> object:
        # The key alone would stay the same when a changed file has the samples computed again.
        return self._result.tag

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        if self._origin is None:  # A stream's samples are known as an object's are: by their count.
            for length in range(max(low, 1), min(high + 1, self.length)):
                yield Outline(length, fingerprint_of("object", length, None), None, lambda: None)
            return
        for node in self._origin.earlier(low, high):
            if node.fingerprint != self.fingerprint:
                types = functools.partial(_column_types, node)
                yield Outline(node.length, node.fingerprint, node.cuts, types)

    def samples(self, ids: Ids) -> list[Any]:
        samples: list[Any] = [None] * len(ids)
        for layout, places, rows in self.groups(ids):
            if places is None:
                return rows.values(layout)
            for place, sample in zip(places.tolist(), rows.values(layout), strict=True):
                samples[place] = sample
        return samples

    def batch(self, ids: Ids) -> Any:
        layout, places, rows = next(self.groups(ids))
        if places is None:
            batch = _gathered(self._form, layout, rows, ids, "")
        else:
            batch = _collated(self._form, self.samples(ids), ids, "")
        if self._floats:
            forms.restore_floats(batch, self._floats)
        return batch

    def groups(self, ids: Ids) -> Iterator[tuple[Layout, Ids | None, Rows]]:
        """Yield the samples of each layout, with their places in `ids` unless they are all."""
        self._result.check()
        chunks = self._starts.searchsorted(ids, side="right") - 1
        rows, numbers = ids - self._starts[chunks], self._layout_of[chunks]
        present = [0] if len(self._layouts) == 1 else sorted(set(numbers.tolist()))
        for number in present:
            places = np.flatnonzero(numbers == number) if len(present) > 1 else None
            mine = slice(None) if places is None else places
            found = Rows(self._result.data, self._pieces[chunks[mine]], rows[mine], self._classes)
            yield self._layouts[number], places, found


def form_of(batch: Any) -> Any:
    """Return which columns of a batch are lists, which must not stack when it is made again."""
    if isinstance(batch, Mapping):
        return {key: form_of(column) for key, column in batch.items()}
    if type(batch) is tuple:
        return list(map(form_of, batch))
    return None if isinstance(batch, list) else _DEFAULT


def _gathered(form: Any, layout: Layout, rows: Rows, ids: Ids, field: str) -> Any:
    """Return `_collated` of these rows, without making them one by one where that can be."""
    if isinstance(layout, Branch) and (inner := _inner_forms(form, layout.keys, layout.children)):
        names = layout.keys or range(len(inner))
        columns = [
            _gathered(each, child, rows, ids, f"{field}[{name!r}]")
            for each, child, name in zip(inner, layout.children, names, strict=True)
        ]
        return dict(zip(names, columns, strict=True)) if layout.keys else tuple(columns)
    if isinstance(layout, Column) and not layout.is_ragged:
        if isinstance(form, str):
            return rows.stacked(layout)
        if isinstance(form, tuple) and layout.kind != "tensor":
            return rows.stacked(layout).astype(form[0], copy=False)
    return _collated(form, rows.values(layout), ids, field)


def _collated(form: Any, values: list[Any], ids: Ids, field: str) -> Any:
    if form is None or isinstance(form, tuple):
        return forms.collate_as(form, values, ids)
    if isinstance(form, dict) and all(_has_keys(value, form) for value in values):
        return {k: _collated(form[k], [v[k] for v in values], ids, f"{field}[{k!r}]") for k in form}
    if isinstance(form, list) and all(type(v) is tuple and len(v) == len(form) for v in values):
        columns = enumerate(zip(form, *values, strict=True))
        return tuple(_collated(each, rest, ids, f"{field}[{i}]") for i, (each, *rest) in columns)
    return collate(values, ids, field)


def _has_keys(value: Any, form: dict[Any, Any]) -> bool:
    return isinstance(value, Mapping) and value.keys() == form.keys()


def _inner_forms(form: Any, keys: tuple[str, ...] | None, children: tuple[Any, ...]) -> list[Any]:
    if isinstance(form, str):
        return [form] * len(children)
    if isinstance(form, dict) and keys is not None and form.keys() == set(keys):
        return [form[key] for key in keys]
    return form if isinstance(form, list) and keys is None and len(form) == len(children) else []


def _column_types(node: Node) -> dict[str, str] | None:
    """Return the types of the files below, which is all that a state knows through a `map`."""
    known = [source.column_types() for source in node.sources()]
    # Appended data of a new type must show, unless a transform may have brought it into line.
    novel = [types for at, types in enumerate(known) if types not in known[:at]]
    return novel[-1 if node.is_untransformed else 0]
