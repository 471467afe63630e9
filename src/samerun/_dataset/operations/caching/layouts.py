"""Encoding a chunk of samples as buffers of bytes, and decoding it with every type as it was.

A *layout* is the tree of dicts and tuples that a chunk's samples share. A leaf whose values have
one dtype and shape is stored as a matrix; any other leaf as flat bytes with offsets, pickled at
worst. All chunks lie in one mapped file, so a batch costs one gather per leaf, whatever chunks it
touches.
"""

from __future__ import annotations

import contextlib
import io
import math
import pickle
import sys
from collections.abc import Iterator
from importlib import import_module
from itertools import chain
from typing import Any, Literal, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.collate import is_tensor
from samerun._samples.types import Array, Sample
from samerun._storage.file import BytesLike
from samerun._workers import batch_pickling

_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}

Kind = Literal["number", "scalar", "array", "tensor", "list", "text", "bytes", "pickle"]
"""A "number" is one of Python's, and a "scalar" one of NumPy's."""


class Branch(NamedTuple):
    keys: tuple[str, ...] | None  # None for a tuple
    children: tuple[Layout, ...]


class LeafLayout(NamedTuple):
    kind: Kind
    buffer: int  # which of the chunk's buffers holds it; a ragged one has its offsets in the next
    is_ragged: bool
    dtype: str = "uint8"
    shape: tuple[int, ...] = ()  # of a value, less the first axis if it is ragged


Layout = Branch | LeafLayout


class ChunkEncoder:
    """Encodes one chunk. Instances of `classes` are stored with the class's name alone."""

    def __init__(self, classes: dict[str, type]) -> None:
        self.buffers: list[BytesLike] = []
        self.used_classes: set[str] = set()
        self._names = {id(cls): name for name, cls in classes.items()}

    def encode(self, values: list[Any]) -> Layout:
        first, kinds = values[0], set(map(type, values))
        kind = type(first) if len(kinds) == 1 else None
        # Dicts share a branch if they have the same text keys in the same order.
        if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, values))) == 1:
            return Branch(tuple(first), tuple(self.encode([v[k] for v in values]) for k in first))
        if kind is tuple and first and len(set(map(len, values))) == 1:
            return Branch(None, tuple(self.encode(list(c)) for c in zip(*values, strict=True)))
        with contextlib.suppress(OverflowError):
            if kind is not None and (leaf := self._leaf(kind, values)) is not None:
                return leaf
        return self._joined("pickle", list(map(self._pickled, values)))

    def _leaf(self, kind: type, values: list[Any]) -> LeafLayout | None:
        if kind in _PYTHON_NUMBERS:
            return self._fixed("number", np.array(values, _PYTHON_NUMBERS[kind]))
        if kind is str:
            return self._joined("text", [text.encode("utf-8", "surrogatepass") for text in values])
        if kind is bytes:
            return self._joined("bytes", values)
        if kind is list:
            return self._lists(values)
        if kind is np.ndarray or issubclass(kind, np.generic):
            dtype = values[0].dtype
            if dtype.kind not in "biufc" or not dtype.isnative or dtype.metadata is not None:
                return None
            if kind is np.ndarray:
                return self._arrays("array", values)
            keeps_its_type = np.dtype(dtype.name).type is kind
            return self._fixed("scalar", np.array(values)) if keeps_its_type else None
        if is_tensor(values[0]) and all(map(batch_pickling.is_plain_tensor, values)):
            return self._arrays("tensor", values)
        return None

    def _lists(self, values: list[list[object]]) -> LeafLayout | None:
        items = list(chain.from_iterable(values))
        kinds = set(map(type, items)) or {int}
        if len(kinds) > 1 or (dtype := _PYTHON_NUMBERS.get(kinds.pop())) is None:
            return None
        flat = np.fromiter(items, dtype, len(items))
        if dtype == "int64":
            narrow = flat.astype(np.int32)
            flat = narrow if (narrow == flat).all() else flat
        sizes = [len(value) * flat.itemsize for value in values]
        return self._ragged("list", flat, sizes, flat.dtype.name)

    def _arrays(self, kind: Kind, values: list[Any]) -> LeafLayout | None:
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
        self.buffers.append(flat)
        return LeafLayout(kind, len(self.buffers) - 1, False, dtype, shape)

    def _fixed(self, kind: Kind, array: NDArray[np.generic]) -> LeafLayout:
        self.buffers.append(array)
        return LeafLayout(kind, len(self.buffers) - 1, False, array.dtype.name)

    def _joined(self, kind: Kind, values: list[bytes]) -> LeafLayout:
        return self._ragged(kind, b"".join(values), list(map(len, values)), "uint8")

    def _ragged(
        self, kind: Kind, flat: BytesLike, sizes: list[int], dtype: str, shape: tuple[int, ...] = ()
    ) -> LeafLayout:
        self.buffers += [flat, np.cumsum([0, *sizes], dtype=np.int64)]
        return LeafLayout(kind, len(self.buffers) - 2, True, dtype, shape)

    def _pickled(self, value: object) -> bytes:
        stream = io.BytesIO()
        pickler = _ByNamePickler(stream, 5)
        pickler.names, pickler.used = self._names, self.used_classes
        try:
            pickler.dump(value)
        except Exception as error:
            raise TypeError(
                f"cache() cannot store a {type(value).__name__} of a sample ({error}). Return "
                "values that pickle, or move the map() that makes it after cache()."
            ) from error
        return stream.getvalue()


class _ByNamePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, value: object) -> str | None:
        # A class of the script, stored by value, would be another class in the next run.
        name: str | None = self.names.get(id(value))
        if name is not None:
            self.used.add(name)
        return name

    def reducer_override(self, value: Any) -> object:
        if is_tensor(value) and batch_pickling.is_plain_tensor(value):
            # Otherwise a view would bring along all of the tensor that it is part of.
            dtype = str(value.dtype).removeprefix("torch.")
            return _tensor, (bytearray(_raw(value)), dtype, tuple(value.shape))
        return super().reducer_override(value)


class _ByNameUnpickler(pickle.Unpickler):
    classes: dict[str, type]

    def persistent_load(self, name: str) -> type:
        return self.classes[name]


class StoredRows(NamedTuple):
    data: memoryview
    buffers: Ids  # for each sample, where each buffer of its chunk starts in `data`
    rows: Ids  # each sample's position in its chunk
    classes: dict[str, type]

    def values(self, layout: Layout) -> list[Sample]:
        if isinstance(layout, Branch):
            fields = zip(*map(self.values, layout.children), strict=True)
            if layout.keys is None:
                return list(fields)
            return [dict(zip(layout.keys, values, strict=True)) for values in fields]
        if layout.is_ragged:
            return list(self._ragged(layout))
        block = self.stacked(layout)
        if layout.kind == "number":
            numbers: list[Sample] = block.tolist()
            return numbers
        if layout.kind == "array" and not layout.shape:
            return list(map(np.array, block))
        return list(block)

    def stacked(self, leaf: LeafLayout) -> Array:
        in_torch = leaf.kind == "tensor"
        dtype = getattr(import_module("torch"), leaf.dtype) if in_torch else np.dtype(leaf.dtype)
        size = math.prod(leaf.shape) * dtype.itemsize
        raw = self._gather(self.buffers[:, leaf.buffer] + self.rows * size, size)
        return _shaped(leaf, raw, (len(self.rows), *leaf.shape))

    def spans(self, leaf: LeafLayout) -> Ids:
        """Return where each value of a ragged leaf starts and stops."""
        offsets = self._gather(self.buffers[:, leaf.buffer + 1] + self.rows * 8, 16)
        return offsets.view(np.int64).reshape(-1, 2) + self.buffers[:, leaf.buffer, None]

    def _gather(self, starts: Ids, size: int) -> NDArray[np.uint8]:
        # This view starts a `size`-byte record at every byte, so fancy indexing gathers the rows.
        count = len(self.data) - size + 1
        records: NDArray[np.void] = np.ndarray(count, f"V{size}", self.data, 0, (1,))
        return records[starts].view(np.uint8)

    def _ragged(self, leaf: LeafLayout) -> Iterator[object]:
        views = (self.data[start:stop] for start, stop in self.spans(leaf).tolist())
        if leaf.kind == "list":
            code: Any = np.dtype(leaf.dtype).char
            return (view.cast(code).tolist() for view in views)
        if leaf.kind == "text":
            return (str(view, "utf-8", "surrogatepass") for view in views)
        if leaf.kind == "bytes":
            return map(bytes, views)
        if leaf.kind == "pickle":
            return map(self._unpickled, views)
        return (_shaped(leaf, np.array(view), (-1, *leaf.shape)) for view in views)

    def _unpickled(self, view: memoryview) -> object:
        unpickler = _ByNameUnpickler(io.BytesIO(view))
        unpickler.classes = self.classes
        return unpickler.load()


def _raw(value: Any) -> bytes:
    if is_tensor(value):
        flat = value.resolve_conj().resolve_neg().contiguous().reshape(-1)
        value = flat.as_strided(flat.shape, (1,)).view(sys.modules["torch"].uint8).numpy()
    return bytes(value.tobytes())


def _shaped(leaf: LeafLayout, raw: NDArray[np.uint8], shape: tuple[int, ...]) -> Array:
    if leaf.kind == "tensor":
        return _tensor(raw, leaf.dtype, shape)
    return raw.view(leaf.dtype).reshape(shape)


def _tensor(raw: bytearray | NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> Array:
    import torch

    return torch.from_numpy(np.frombuffer(raw, np.uint8)).view(getattr(torch, dtype)).reshape(shape)
