"""A chunk of samples as columns of bytes, and back, with every type as it was.

A *layout* is the tree of dicts and tuples that a chunk's samples share. A leaf whose values have
one type and shape is a matrix of rows; any other is flat bytes with offsets, pickled at worst. All
chunks lie in one map, so a batch costs one gather for each column, however many chunks it touches.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import pickle
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from samerun._order.seeds import Ids
from samerun._samples.collate import is_tensor
from samerun._workers import batch_pickling

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}


class Branch(NamedTuple):
    keys: tuple[str, ...] | None  # None for a tuple
    children: tuple[Layout, ...]


class Column(NamedTuple):
    kind: str  # number, scalar, array, tensor, list, text, bytes or pickle
    piece: int  # which of the chunk's pieces holds it; a ragged one has its offsets in the next
    is_ragged: bool
    dtype: str = "uint8"
    shape: tuple[int, ...] = ()  # of a value, less the first axis if it is ragged


Layout = Branch | Column


class Encoder:
    """Encodes one chunk. Instances of `classes` are stored with the class's name alone."""

    def __init__(self, classes: dict[str, type]) -> None:
        self.pieces: list[Any] = []
        self.used_classes: set[str] = set()
        self._names = {id(cls): name for name, cls in classes.items()}

    def encode(self, values: list[Any]) -> Layout:
        first, kinds = values[0], set(map(type, values))
        kind = type(first) if len(kinds) == 1 else None
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, values))) == 1:
            return Branch(tuple(first), tuple(self.encode([v[k] for v in values]) for k in first))
        if kind is tuple and first and len(set(map(len, values))) == 1:
            return Branch(None, tuple(self.encode(list(c)) for c in zip(*values, strict=True)))
        with contextlib.suppress(OverflowError):
            if kind is not None and (column := self._column(kind, values)) is not None:
                return column
        return self._joined("pickle", list(map(self._pickled, values)))

    def _column(self, kind: type, values: list[Any]) -> Column | None:
        if kind in _PYTHON_NUMBERS:
            return self._fixed("number", np.array(values, _PYTHON_NUMBERS[kind]))
        if kind is str:
            return self._joined("text", [text.encode("utf-8", "surrogatepass") for text in values])
        if kind is bytes:
            return self._joined("bytes", values)
        if kind is list:
            return self._lists(values)
        if issubclass(kind, np.generic) and _is_plain(dtype := values[0].dtype):
            return (
                self._fixed("scalar", np.array(values))
                if np.dtype(dtype.name).type is kind
                else None
            )
        if kind is np.ndarray and _is_plain(values[0].dtype):
            return self._arrays("array", values)
        if is_tensor(values[0]) and all(map(batch_pickling.is_plain, values)):
            return self._arrays("tensor", values)
        return None

    def _lists(self, values: list[Any]) -> Column | None:
        items = list(chain.from_iterable(values))
        kinds = set(map(type, items)) or {int}
        if len(kinds) > 1 or (dtype := _PYTHON_NUMBERS.get(kinds.pop())) is None:
            return None
        flat = np.fromiter(items, dtype, len(items))
        if dtype == "int64" and ((narrow := flat.astype(np.int32)) == flat).all():
            flat = narrow
        sizes = [len(value) * flat.itemsize for value in values]
        return self._ragged("list", flat, sizes, flat.dtype.name)

    def _arrays(self, kind: str, values: list[Any]) -> Column | None:
        shapes = {tuple(value.shape) for value in values}
        shape = tuple(values[0].shape)
        if len({value.dtype for value in values}) > 1 or not math.prod(shape[1:]):
            return None
        if len({(len(each), each[1:]) for each in shapes}) > 1:
            return None
        dtype = str(values[0].dtype).removeprefix("torch.")
        flat = b"".join(map(_raw, values))
        if len(shapes) > 1 or not flat:
            return self._ragged(kind, flat, [value.nbytes for value in values], dtype, shape[1:])
        self.pieces.append(flat)
        return Column(kind, len(self.pieces) - 1, False, dtype, shape)

    def _fixed(self, kind: str, array: Any) -> Column:
        self.pieces.append(array)
        return Column(kind, len(self.pieces) - 1, False, array.dtype.name)

    def _joined(self, kind: str, values: list[bytes]) -> Column:
        return self._ragged(kind, b"".join(values), list(map(len, values)), "uint8")

    def _ragged(
        self, kind: str, flat: Any, sizes: list[int], dtype: str, shape: tuple[int, ...] = ()
    ) -> Column:
        self.pieces += [flat, np.cumsum([0, *sizes], dtype=np.int64)]
        return Column(kind, len(self.pieces) - 2, True, dtype, shape)

    def _pickled(self, value: Any) -> bytes:
        pickler = _Pickler(stream := io.BytesIO(), 5)
        pickler.names, pickler.used = self._names, self.used_classes
        try:
            pickler.dump(value)
        except Exception as error:
            raise TypeError(
                f"cache() cannot store a {type(value).__name__} of a sample ({error}). Return "
                "values that pickle, or move the map() that makes it after cache()."
            ) from error
        return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: Any) -> str | None:
        # A class of the script, stored by value, would be another class in the next run.
        name: str | None = self.names.get(id(value))
        if name is not None:
            self.used.add(name)
        return name

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) and batch_pickling.is_plain(value):
            # Otherwise a view would bring along all of the tensor that it is part of.
            dtype = str(value.dtype).removeprefix("torch.")
            return _tensor, (bytearray(_raw(value)), dtype, tuple(value.shape))
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    classes: dict[str, type]

    def persistent_load(self, name: str) -> type:
        return self.classes[name]


class Rows(NamedTuple):
    """Some samples of one layout."""

    data: memoryview
    pieces: Any  # for each sample, where each piece of its chunk starts
    rows: Ids  # each sample's place in its chunk
    classes: dict[str, type]

    def values(self, layout: Layout) -> list[Any]:
        if isinstance(layout, Branch):
            fields = zip(*map(self.values, layout.children), strict=True)
            keys = layout.keys
            return (
                list(fields) if keys is None else [dict(zip(keys, f, strict=True)) for f in fields]
            )
        if layout.is_ragged:
            return list(self._ragged(layout))
        block = self.stacked(layout)
        if layout.kind == "number":
            return block.tolist()  # type: ignore[no-any-return]
        if layout.kind == "array" and not layout.shape:
            return list(map(np.array, block))
        return list(block)

    def stacked(self, column: Column) -> Any:
        size = math.prod(column.shape) * _item_size(column)
        raw = self._gather(self.pieces[:, column.piece] + self.rows * size, size)
        return _shaped(column, raw, (len(self.rows), *column.shape))

    def spans(self, column: Column) -> Any:
        """Return where each value of a ragged column starts and stops."""
        offsets = self._gather(self.pieces[:, column.piece + 1] + self.rows * 8, 16)
        return offsets.view(np.int64).reshape(-1, 2) + self.pieces[:, column.piece, None]

    def _gather(self, starts: Ids, size: int) -> Any:
        # A record of this size begins at every byte.
        records: Any = np.ndarray(len(self.data) - size + 1, f"V{size}", self.data, 0, (1,))
        return records[starts].view(np.uint8)

    def _ragged(self, column: Column) -> Iterator[Any]:
        views = (self.data[start:stop] for start, stop in self.spans(column).tolist())
        if column.kind == "list":
            code: Any = np.dtype(column.dtype).char
            return (view.cast(code).tolist() for view in views)
        if column.kind == "text":
            return (str(view, "utf-8", "surrogatepass") for view in views)
        if column.kind == "bytes":
            return map(bytes, views)
        if column.kind == "pickle":
            return map(self._unpickled, views)
        return (_shaped(column, np.array(view), (-1, *column.shape)) for view in views)

    def _unpickled(self, view: memoryview) -> Any:
        unpickler = _Unpickler(io.BytesIO(view))
        unpickler.classes = self.classes
        return unpickler.load()


def _item_size(column: Column) -> int:
    if column.kind == "tensor":
        return int(getattr(importlib.import_module("torch"), column.dtype).itemsize)
    return np.dtype(column.dtype).itemsize


def _is_plain(dtype: Any) -> bool:
    return bool(dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None)


def _raw(value: Any) -> bytes:
    if is_tensor(value):
        flat = value.resolve_conj().resolve_neg().contiguous().reshape(-1)
        value = flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8).numpy()
    return value.tobytes()  # type: ignore[no-any-return]


def _shaped(column: Column, raw: Any, shape: tuple[int, ...]) -> Any:
    if column.kind == "tensor":
        return _tensor(raw, column.dtype, shape)
    return raw.view(column.dtype).reshape(shape)


def _tensor(raw: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(np.frombuffer(raw, np.uint8)).view(getattr(torch, dtype)).reshape(shape)
