"""From parsed records to Arrow columns of the data set's types."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._sources.files.columns import as_arrow, bitmap
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.schema import with_nulls
from samerun._sources.formats.tfrecord import wire
from samerun._sources.formats.tfrecord.examples import NO_KIND, Examples, Features, NamedFeature
from samerun._sources.formats.tfrecord.shapes import KINDS, is_steps
from samerun._sources.formats.tfrecord.wire import Ints

_CHANGED = "its features differ from those that were indexed"


def feature_lists(examples: Examples, name: str, item: pa.DataType) -> pa.Array:
    """Return each row's values of a feature, however many they are."""
    return _rows(examples.features.get(name), pa.large_list(item), examples.rows)


def column(examples: Examples, field: pa.Field) -> pa.Array:
    name, kind = field.name, with_nulls(field.type)
    feature, feature_list = examples.features.get(name), examples.feature_lists.get(name)
    if not types.is_struct(kind):
        return _rows(feature_list if is_steps(kind) else feature, kind, examples.rows)
    has_either, children = np.zeros(examples.rows, bool), []
    for named, field in zip((feature, feature_list), kind, strict=True):
        children.append(_rows(named, field.type, examples.rows))
        has_either[named.rows if named else []] = True
    return pa.Array.from_buffers(kind, examples.rows, [bitmap(has_either)], children=children)


def _rows(named: NamedFeature | None, kind: pa.DataType, rows: int) -> pa.Array:
    if named is None:
        return pa.nulls(rows, kind)
    if named.steps is None:
        return _spread(_features(named.features, named.which, kind), named.rows, rows)
    steps = _features(named.features, named.which, kind.value_type)
    return _spread(_lists(steps, named.steps, kind), named.rows, rows)


def _features(features: Features, which: Ints, kind: pa.DataType) -> pa.Array:
    """Return one item for each of these features."""
    kinds, counts = features.kinds[which], features.counts[which]
    filled, item = np.flatnonzero(counts), getattr(kind, "value_type", kind)
    if any(KINDS[found] != item for found in np.flatnonzero(np.bincount(kinds[filled])).tolist()):
        raise BadRecordError(_CHANGED)
    values = features.values(which[filled]) if len(filled) else pa.nulls(0, item)
    if types.is_large_list(kind):
        present = np.flatnonzero(kinds != NO_KIND)
        return _spread(_lists(values, counts[present], kind), present, len(which))
    if (counts[filled] != getattr(kind, "list_size", 1)).any():
        raise BadRecordError(_CHANGED)
    if types.is_fixed_size_list(kind):
        values = pa.Array.from_buffers(kind, len(filled), [None], children=[values])
    return _spread(values, filled, len(which))


def _lists(values: pa.Array, counts: Ints, kind: pa.DataType) -> pa.Array:
    buffers = [None, pa.py_buffer(wire.offsets_of(counts))]
    return pa.Array.from_buffers(kind, len(counts), buffers, children=[values])


def _spread(array: pa.Array, positions: Ints, length: int) -> pa.Array:
    """Return an array that has these items at these ascending positions, and nulls between."""
    if len(positions) == length:
        return array
    if not len(positions):
        return pa.nulls(length, array.type)
    sources = np.full(length, -1, np.int64)
    sources[positions] = np.arange(len(positions))
    return array.take(as_arrow(sources, sources >= 0))
