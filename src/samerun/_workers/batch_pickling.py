"""Pickling batches between processes: arrays out of band, with their strides kept.

Strides matter because kernels choose their order of summation by memory layout, and a batch from a
worker must give the same bits as one made in the training process.
"""

from __future__ import annotations

import io
import pickle
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from samerun._samples.batches import span
from samerun._samples.collate import is_tensor

if TYPE_CHECKING:
    from torch import Tensor

_Sizes = tuple[int, ...]
Buffers = list[bytes | memoryview]
"""A pickle, followed by the memory of the arrays that it refers to."""

# A view that spans more than this many times its own size is sent as a contiguous copy.
_SPARSEST_VIEW = 64
_MOST_COPIED_BYTES = 2**26

# Classes that went to a worker, by `id`. Their instances must come back as the very same class:
# cloudpickle would send the class back too, and overwrite its methods with the worker's copies.
sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
received_classes: dict[type, int] = {}


class BatchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self.stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self.stream, protocol=5, buffer_callback=self._buffers.append)

    def buffers(self) -> Buffers:
        return [self.stream.getvalue(), *(buffer.raw() for buffer in self._buffers)]

    def reducer_override(self, value: Any) -> object:
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_array(np.asarray(value))
        if isinstance(value, type) and value in received_classes:
            return _sent_class, (received_classes[value],)
        if is_tensor(value) and is_plain_tensor(value):
            return _reduce_tensor(value)
        return super().reducer_override(value)


def dumps(value: object) -> Buffers:
    pickler = BatchPickler()
    pickler.dump(value)
    return pickler.buffers()


def loads(buffers: Sequence[Any]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


def local_copy(value: object) -> Any:
    """Return a deep copy, made by pickling, which shares classes and read-only arrays."""
    pickler = _LocalPickler()
    pickler.dump(value)
    stream, *arrays = [memoryview(buffer) for buffer in pickler.buffers()]
    if sum(array.nbytes for array in arrays if not array.readonly) > _MOST_COPIED_BYTES:
        raise pickle.PicklingError("Its arrays are too large to copy.")
    return loads([stream, *(array if array.readonly else bytearray(array) for array in arrays)])


class _LocalPickler(BatchPickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, type) and value.__module__ != "builtins":
            sent_classes[id(value)] = value
            return _sent_class, (id(value),)
        return super().reducer_override(value)


def _sent_class(class_id: int) -> type:
    return sent_classes[class_id]


def _reduce_array(array: NDArray[np.generic]) -> object:
    if array.flags.c_contiguous or array.dtype.kind not in "biufc":
        return array.__reduce_ex__(5)
    strides = tuple(stride // array.itemsize for stride in array.strides)
    extent = span(array.shape, strides)
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not is_regular or extent > _SPARSEST_VIEW * array.size:
        return np.ascontiguousarray(array).__reduce_ex__(5)
    return _strided_array, (as_strided(array, (extent,), (array.itemsize,)), array.shape, strides)


def _strided_array(flat: NDArray[np.generic], shape: _Sizes, strides: _Sizes) -> object:
    return np.ndarray(shape, flat.dtype, flat, strides=[s * flat.itemsize for s in strides])


def is_plain_tensor(tensor: Tensor) -> bool:
    """Say whether a tensor is on the CPU and no more than its bytes, dtype, shape and strides."""
    torch = sys.modules["torch"]
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__
    dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_cpu
    return bool(dense and not special and tensor.numel())


def _reduce_tensor(tensor: Tensor) -> object:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    shape, strides = tuple(tensor.shape), tensor.stride()
    if (extent := span(shape, strides)) > _SPARSEST_VIEW * tensor.numel():
        return _reduce_tensor(tensor.contiguous())
    flat = tensor.as_strided((extent,), (1,)).view(sys.modules["torch"].uint8)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _strided_tensor, (pickle.PickleBuffer(flat.numpy().data), dtype, shape, strides)


def _strided_tensor(buffer: memoryview, dtype: str, shape: _Sizes, strides: _Sizes) -> Tensor:
    import torch

    # Through NumPy, which keeps the buffer exported and so its memory in place.
    flat = torch.from_numpy(np.frombuffer(buffer, np.uint8))
    return flat.view(getattr(torch, dtype)).as_strided(shape, strides)
