"""From what a loader yields to a digest for each row and column.

A list of two arrays may be two columns or two rows, and a dict may be a batch or one sample. A
single batch is ambiguous, so it is digested under every *structure* (way of splitting it) that
fits. The analysis picks the structure under which all launches give the same samples. A structure
that fails on one batch is not tried on later ones.
"""

from __future__ import annotations

import dataclasses
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest as _digest

from samerun._audit.trace import ENDS, Array, RowDigests
from samerun._loader.step import Step

_pack = struct.Struct("<Qd").pack
_SCALARS = (int, float, str, bytes, type(None))
_LOCATION_KEYS = ("__url__", "__local_path__")  # WebDataset's: where a sample lay, not what it is
_DIGITS = re.compile(rb"\d{1,15}")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_MAX_LISTED_COLUMNS, _MAX_ZIPPED_COLUMNS = 64, 4
_LABEL_COLUMNS, _LABEL_LENGTH = 3, 60


class BatchDigester:
    """Digests the batches of one loader."""

    def __init__(self, key: str | None) -> None:
        self._key = key
        self._structures: list[str] | None = None

    def read(self, item: object) -> list[dict[str, RowDigests]]:
        """Return the item, or each micro-batch of a `Step`, digested. Empty ones are left out."""
        batches: list[tuple[object, Array | None]] = [(item, None)]
        if isinstance(item, Step):
            masked = [(micro.batch, micro.mask) for micro in item.micro_batches if micro.mask.any()]
            batches = [(batch, None if mask.all() else mask) for batch, mask in masked]
        return [found for batch, keep in batches if (found := self._read(_plain(batch), keep))]

    def _read(self, item: object, keep: Array | None) -> dict[str, RowDigests]:
        """Return a batch under each structure, the likeliest first. `keep` is false on padding."""
        if item is None or (isinstance(item, list | tuple | dict) and not item):
            return {}
        found = {}
        for name in self._structures or _likeliest_first(item):
            columns = _STRUCTURES[name](item)
            if not columns or (self._key is not None and self._key not in columns):
                continue
            if keep is None or len(next(iter(columns.values()))) == len(keep):
                found[name] = _digested(columns, self._key, keep)
        if not found and keep is not None:  # The collate function has regrouped the rows.
            return self._read(item, None)
        if not found and self._key is not None:
            names = ", ".join(_listed_rows(item) or dict(_leaves(item)))[:200]
            raise LookupError(
                f"The key {self._key!r} is not a column of this batch, which has: "
                f"{names or 'no columns'}. Pass a column's name or a tuple's index."
            )
        self._structures = list(found)
        return found


def _plain(value: Any) -> Any:
    """Return a value as dicts, lists, tuples, arrays with an axis, and Python's scalars."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.ndim == 0 or value.dtype.kind in "OSUT" else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if key not in _LOCATION_KEYS}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, list | range):
        return [_plain(each) for each in value]
    return value if isinstance(value, _SCALARS) else _plain(_converted(value))


def _converted(value: Any) -> object:
    if hasattr(value, "detach"):  # torch
        if value.is_nested:
            return list(value.unbind())
        value = value.detach().cpu().to_dense()
        is_unknown_to_numpy = value.is_floating_point() and value.element_size() < 4
        return (value.float() if is_unknown_to_numpy else value).numpy(force=True)
    if hasattr(value, "columns") and hasattr(value, "iloc"):  # pandas
        return {name: value[name].to_numpy() for name in value.columns}
    if hasattr(value, "dense_shape"):  # TensorFlow's sparse tensors
        rows: list[list[Any]] = [[] for _ in range(int(value.dense_shape[0]))]
        for (row, *place), each in zip(value.indices.numpy(), value.values.numpy(), strict=True):
            rows[row].append((place, each))
        return rows
    for method in ("to_pydict", "to_list", "numpy"):  # Arrow, ragged tensors, TensorFlow
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__dict__") and repr(value) == object.__repr__(value):
        return vars(value)
    return _ADDRESS.sub("", repr(value))


# Structures. Each returns columns of equal length, or None if the item has another structure.

NamedColumns = dict[str, Any]


def _leaves(item: object, prefix: str = "", *, deep: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a batch or sample. `deep` opens lists of arrays too."""
    fields: Any = None
    if isinstance(item, dict):
        fields = item.items()
    elif isinstance(item, list | tuple):
        holds_arrays = bool(item) and isinstance(item[0], np.ndarray)
        if not prefix or (holds_arrays and (deep or isinstance(item, tuple))):
            fields = enumerate(item)
    if fields is None:
        yield prefix[:-1] or "value", item
        return
    for name, value in fields:
        if type(value) in _SCALARS or isinstance(value, np.ndarray):
            yield f"{prefix}{name}", value
        else:
            yield from _leaves(value, f"{prefix}{name}.", deep=deep)


def _even(columns: NamedColumns) -> NamedColumns | None:
    if any(isinstance(values, _SCALARS) for values in columns.values()):
        return None
    return columns if len({len(values) for values in columns.values()}) == 1 else None


def _columns(item: object) -> NamedColumns | None:
    if isinstance(item, list) and len(item) > _MAX_LISTED_COLUMNS:
        return None
    return _even({name: values for name, values in _leaves(item) if values is not None})


def _columns_beside_totals(item: object) -> NamedColumns | None:
    """A batch with fields that describe it as a whole, such as its number of tokens."""
    fields = dict(_leaves(item)) if isinstance(item, dict | tuple) else {}
    columns = {name: each for name, each in fields.items() if not isinstance(each, _SCALARS)}
    is_likely = len(columns) > 1 or any(getattr(each, "ndim", 1) > 1 for each in columns.values())
    return _even(columns) if is_likely and len(columns) < len(fields) else None


def _transposed_lists(item: object) -> NamedColumns | None:
    """torch collates a field that is a list into a list of tensors, one for each position."""
    columns = dict(_leaves(item, deep=True))
    return _even(columns) if columns.keys() != dict(_leaves(item)).keys() else None


def _time_major(item: object) -> NamedColumns | None:
    columns = dict(_leaves(item))
    shapes = [values.shape for values in columns.values() if getattr(values, "ndim", 1) > 1]
    # Without a 1-D column to give the batch size, most batches would fit. Images and wide rows are
    # unlikely to be time-major, and are costly to digest twice.
    is_likely = all(len(shape) <= 3 and shape[1] <= 2 * shape[0] for shape in shapes)
    if not shapes or (len(shapes) == len(columns) and not is_likely):
        return None
    swapped = {n: v.swapaxes(0, 1) for n, v in columns.items() if getattr(v, "ndim", 1) > 1}
    return _even(columns | swapped)


def _zipped(item: object) -> NamedColumns | None:
    """`tuple(zip(*samples))` gives a tuple of rows for each field, as in object detection."""
    if not isinstance(item, list | tuple) or not 1 < len(item) <= _MAX_ZIPPED_COLUMNS:
        return None
    if not all(isinstance(rows, tuple) and len(rows) == len(item[0]) for rows in item):
        return None
    return _by_field(zip(*item, strict=True))


def _by_field(samples: Iterable[object]) -> NamedColumns:
    rows = [dict(_leaves(sample)) for sample in samples]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _listed_rows(item: object) -> NamedColumns | None:
    if not isinstance(item, list) or not item:
        return None
    has_mixed_types = (isinstance(row, list) and len(set(map(type, row))) > 1 for row in item)
    if all(isinstance(row, dict | tuple) for row in item) or all(has_mixed_types):
        return _by_field(item)
    kinds = {(type(row), getattr(row, "dtype", 0), getattr(row, "ndim", 0)) for row in item}
    is_uniform = len(kinds) == 1 or all(isinstance(row, _SCALARS) for row in item)
    return {"value": item} if is_uniform else None


def _one_sample(item: object) -> NamedColumns | None:
    if isinstance(item, list) and (len(item) > _MAX_LISTED_COLUMNS or _listed_rows(item)):
        return {"value": [item]}
    return {name: [value] for name, value in _leaves(item)}


_STRUCTURES: dict[str, Callable[[object], NamedColumns | None]] = {
    "columns": _columns,
    "transposed lists": _transposed_lists,
    "time major": _time_major,
    "rows": _listed_rows,
    "zipped": _zipped,
    "one sample": _one_sample,
    "columns beside totals": _columns_beside_totals,
}


def _likeliest_first(item: Any) -> list[str]:
    names = list(_STRUCTURES)
    if _listed_rows(item) and (len(item) > 4 or isinstance(item[0], dict | tuple)):
        names.sort(key=lambda name: name != "rows")
    return names


# Digests.


def _digested(columns: NamedColumns, key: str | None, keep: Array | None) -> RowDigests:
    cells, ends = {}, {}
    shown: list[list[str]] = []
    for name, values in columns.items():
        if keep is not None:
            values = values[keep] if isinstance(values, np.ndarray) else [*compress(values, keep)]
        is_listed = isinstance(values, list) and len(values) > 1
        if is_listed and all(_is_ints(row) and len(row) == len(values[0]) for row in values):
            values = np.array(values)  # Lists of token ids may be padded, as arrays are.
        if isinstance(values, np.ndarray):
            if values.ndim == 1:
                values = values.tolist()
            elif values.size:
                values = np.ascontiguousarray(values)
                ends[name] = _ends(values)
        cells[name] = b"".join(map(_cell, values))
        if name == key or (key is None and len(shown) < _LABEL_COLUMNS):
            prefix = "" if name == "value" else f"{name}="
            shown.append([prefix + _label(value) for value in values])
    return RowDigests([", ".join(parts) for parts in zip(*shown, strict=True)], cells, ends)


def _is_ints(value: object) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(type(each) is int and abs(each) < 2**63 for each in items)


def _cell(value: object) -> bytes:
    """Return a `CELL` record. A text's number is its first digits, as in "img_17.jpg"."""
    if isinstance(value, int | float):
        return _pack(_digest(repr(value).encode()), value if abs(value) < 1e300 else math.nan)
    if _is_ints(value):
        value = np.array(value)
    if isinstance(value, np.ndarray):
        is_number = value.size and value.dtype.kind in "iuf"
        return _pack(_digest(value.tobytes()), value.item(0) if is_number else math.nan)
    if isinstance(value, str | bytes):
        data = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
        digits = _DIGITS.search(data, 0, _LABEL_LENGTH)
        return _pack(_digest(data), int(digits[0]) if digits else math.nan)
    if isinstance(value, dict):
        value = sorted(value.items())
    data = b"".join(map(_cell, value)) if isinstance(value, list | tuple) else repr(value).encode()
    return _pack(_digest(data), math.nan)


def _ends(rows: Any) -> bytes:
    """Return an `ENDS` record for each row, from which the analysis can undo any padding."""
    count, width = rows.shape[:2]
    raw = rows.reshape(count, width, -1).view(np.uint8)
    stops = width - (raw[:, ::-1] != raw[:, -1:]).any(axis=2).argmax(axis=1)
    starts = (raw != raw[:, :1]).any(axis=2).argmax(axis=1)
    ends = [
        (width, _digest(row[:stop]), _digest(row[-1]), _digest(row[start:]), _digest(row[0]))
        for row, start, stop in zip(raw, starts.tolist(), stops.tolist(), strict=True)
    ]
    return np.array(ends, ENDS).tobytes()


def _label(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str | bytes):
        return repr(value[:_LABEL_LENGTH]) + ("..." if len(value) > _LABEL_LENGTH else "")
    if isinstance(value, np.ndarray):
        value = value.flat[:4].tolist()
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > 3 else ""
        return f"[{', '.join(map(_label, value[:3]))}{more}]"
    return "{...}" if isinstance(value, dict) else str(value)[:_LABEL_LENGTH]
