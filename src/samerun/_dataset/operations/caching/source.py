"""The source that `cache()` returns: stored chunks that stand in for the data they came from.

The source keeps the original data's fingerprint, boundaries and column types, so adding `cache()`
changes no order, no batch and no saved state.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samerun._dataset.operations.caching.layouts import Branch, Layout, LeafLayout, StoredRows
from samerun._dataset.recipe import gathering
from samerun._dataset.recipe.nodes import Leaf, Node
from samerun._dataset.recipe.origins import origins
from samerun._order.seeds import Ids
from samerun._samples.collate import collate
from samerun._samples.types import Batch, Sample
from samerun._sources import base
from samerun._sources.base import BatchSource, ColumnSpec, Origin, Outline, fingerprint_of
from samerun._storage.cache.results import ResultFile

BatchSpec: TypeAlias = "base.ArraySpec | str | Mapping[str, BatchSpec] | list[BatchSpec] | None"
"""How to collate a field: as a `ColumnSpec` says, by `DEFAULT`, or by a list into a tuple."""
DEFAULT: BatchSpec = "default"


class StoredChunk(NamedTuple):
    length: int
    layout: Layout
    buffers: list[int]  # the byte offset of each buffer
    classes: list[str]  # the names of the user's classes that it has instances of
    spec: BatchSpec  # of the batch that `map_batches` returned
    items_digest: str  # for a stream, the digest of the chunk's raw items


class CachedSource(BatchSource):
    """Reads cached samples. `original` is the node that computed them, or None for a stream."""

    def __init__(
        self,
        result: ResultFile,
        chunks: list[StoredChunk],
        classes: dict[str, type],
        original: Node | None,
    ) -> None:
        self._result, self._original = result, original
        self._classes = {name: classes[name] for chunk in chunks for name in chunk.classes}
        self._starts = np.cumsum([0, *(chunk.length for chunk in chunks)], dtype=np.int64)
        self._layouts = list(dict.fromkeys(chunk.layout for chunk in chunks))
        numbers = {layout: number for number, layout in enumerate(self._layouts)}
        self._layout_of = np.array([numbers[chunk.layout] for chunk in chunks], np.int64)
        most_buffers = max((len(chunk.buffers) for chunk in chunks), default=0)
        self._buffers = np.zeros((len(chunks), most_buffers), np.int64)
        for row, chunk in zip(self._buffers, chunks, strict=True):
            row[: len(chunk.buffers)] = chunk.buffers
        self.length = int(self._starts[-1])
        self.fingerprint = fingerprint_of("object", self.length, None)
        self._column_specs, self._floats = None, {}
        have_one_spec = chunks and all(chunk.spec == chunks[0].spec for chunk in chunks)
        self._spec = chunks[0].spec if have_one_spec else DEFAULT
        if original is not None:
            self.fingerprint, sources = original.fingerprint, original.sources()
            self.former_reading = base.former_reading(sources)
            self._floats = gathering.float_columns(original)
            if gathering.has_stored_rows(original):
                spec = gathering.common_spec([each.column_specs() for each in sources])
                self._column_specs = spec if isinstance(spec, dict) else None
                self._spec = spec or DEFAULT

    def __getstate__(self) -> dict[str, object]:
        # Workers only read, and the data that the samples came from may not even pickle.
        boundaries = self.boundaries().copy
        outline = Outline(self.length, self.fingerprint, boundaries, self.column_types())
        return vars(self) | {"_original": Leaf(outline)}

    def boundaries(self) -> Ids:
        return super().boundaries() if self._original is None else self._original.boundaries()

    def origins(self, row: int) -> list[Origin]:
        return super().origins(row) if self._original is None else origins(self._original, row)

    def float_columns(self) -> dict[str, np.dtype[np.generic]]:
        return self._floats

    def column_specs(self) -> dict[str, ColumnSpec] | None:
        return self._column_specs

    def column_types(self) -> dict[str, str] | None:
        return None if self._original is None else _column_types(self._original)

    def version(self) -> object:
        # The key alone would stay the same when a changed file has the samples computed again.
        return self._result.tag

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        if self._original is None:  # Like a wrapped object, a stream is known by its length alone.
            for length in range(max(low, 1), min(high + 1, self.length)):
                yield Outline(length, fingerprint_of("object", length, None))
            return
        for node in self._original.earlier(low, high):
            if node.fingerprint != self.fingerprint:
                types = functools.partial(_column_types, node)
                yield Outline(node.length, node.fingerprint, node.boundaries, types)

    def samples(self, ids: Ids) -> list[Sample]:
        samples: list[Sample] = [None] * len(ids)
        for layout, positions, rows in self.groups(ids):
            if positions is None:
                return rows.values(layout)
            for position, sample in zip(positions.tolist(), rows.values(layout), strict=True):
                samples[position] = sample
        return samples

    def batch(self, ids: Ids) -> Batch:
        layout, positions, rows = next(self.groups(ids))
        if positions is None:
            batch = _gathered(self._spec, layout, rows, ids, "")
        else:
            batch = _collated(self._spec, self.samples(ids), ids, "")
        return gathering.restore_floats(batch, self._floats)

    def groups(self, ids: Ids) -> Iterator[tuple[Layout, Ids | None, StoredRows]]:
        """Group `ids` by layout. Yield (layout, positions in `ids` or None for all, rows)."""
        self._result.check()
        chunks = self._starts.searchsorted(ids, side="right") - 1
        rows, numbers = ids - self._starts[chunks], self._layout_of[chunks]
        present = [0] if len(self._layouts) == 1 else sorted(set(numbers.tolist()))
        for number in present:
            positions = np.flatnonzero(numbers == number) if len(present) > 1 else None
            some = slice(None) if positions is None else positions
            buffers = self._buffers[chunks[some]]
            stored = StoredRows(self._result.data, buffers, rows[some], self._classes)
            yield self._layouts[number], positions, stored


def spec_of(batch: Batch) -> BatchSpec:
    """Say which columns of a batch are lists, which must not be stacked when it is remade."""
    if isinstance(batch, Mapping):
        return {key: spec_of(column) for key, column in batch.items()}
    if type(batch) is tuple:
        return list(map(spec_of, batch))
    return None if isinstance(batch, list) else DEFAULT


def _gathered(spec: BatchSpec, layout: Layout, rows: StoredRows, ids: Ids, field: str) -> Batch:
    """Return what `_collated` would, without making single samples where that can be avoided."""
    if isinstance(layout, Branch) and (inner := _specs_of_children(spec, layout)):
        names = layout.keys or range(len(inner))
        columns = [
            _gathered(each, child, rows, ids, f"{field}[{name!r}]")
            for each, child, name in zip(inner, layout.children, names, strict=True)
        ]
        return dict(zip(names, columns, strict=True)) if layout.keys else tuple(columns)
    if isinstance(layout, LeafLayout) and not layout.is_ragged:
        if isinstance(spec, str):
            return rows.stacked(layout)
        if isinstance(spec, tuple) and layout.kind != "tensor":
            return np.asarray(rows.stacked(layout), spec[0])
    return _collated(spec, rows.values(layout), ids, field)


def _collated(spec: BatchSpec, values: list[Any], ids: Ids, field: str) -> Batch:
    """Collate by the spec wherever the values fit it. `field` is their path, for errors."""
    if spec is None or isinstance(spec, tuple):
        return gathering.collate_as(spec, values, ids)
    if isinstance(spec, dict):
        if all(isinstance(value, Mapping) and value.keys() == spec.keys() for value in values):
            return {
                key: _collated(each, [value[key] for value in values], ids, f"{field}[{key!r}]")
                for key, each in spec.items()
            }
    elif isinstance(spec, list) and all(type(v) is tuple and len(v) == len(spec) for v in values):
        return tuple(
            _collated(each, [value[i] for value in values], ids, f"{field}[{i}]")
            for i, each in enumerate(spec)
        )
    return collate(values, ids, field)


def _specs_of_children(spec: BatchSpec, branch: Branch) -> list[BatchSpec]:
    """Return a spec for each child, or none if the spec does not fit the branch."""
    keys, count = branch.keys, len(branch.children)
    if isinstance(spec, str):
        return [spec] * count
    if isinstance(spec, dict) and keys is not None and spec.keys() == set(keys):
        return [spec[key] for key in keys]
    return spec if isinstance(spec, list) and keys is None and len(spec) == count else []


def _column_types(node: Node) -> dict[str, str] | None:
    """Return the source files' column types. A saved state records these even after `map`."""
    known = [source.column_types() for source in node.sources()]
    # Appended data of a new type must show, unless a transform may have converted it.
    distinct = [types for at, types in enumerate(known) if types not in known[:at]]
    return distinct[-1 if node.is_untransformed else 0]
