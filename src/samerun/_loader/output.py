"""Converting a batch's arrays to what `output=` asks for, without copying where that is safe."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from samerun._samples.batches import ALIGNMENT, map_leaves, span
from samerun._samples.collate import is_tensor
from samerun._samples.types import Batch

Output = Literal["numpy", "torch"]


def converter(output: Output | None) -> Callable[[Batch], Batch] | None:
    """Return the function that converts a batch, or None if batches stay as they are."""
    if output == "torch":
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise ImportError(
                "output='torch' needs PyTorch, which is not installed. Install it, or samerun's "
                "'torch' extra; or pass output='numpy'."
            ) from error
        return functools.partial(map_leaves, _tensor)
    return functools.partial(map_leaves, _array) if output == "numpy" else None


def _tensor(value: object) -> object:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return value
    import torch

    shareable = value.flags.writeable and value.flags.aligned and value.dtype.isnative
    if not shareable or (value.ndim and min(value.strides) < 0):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)


def _array(value: Any) -> object:
    if not is_tensor(value):
        return value
    try:
        return value.numpy(force=True)
    except TypeError as error:
        raise TypeError(
            f"output='numpy' cannot hold a {value.dtype} tensor ({error}). Convert it in map(), "
            "or leave output unset."
        ) from None


def aligned(batch: Batch) -> Any:
    """Put floating-point tensors on the boundary that torch's own allocations have.

    BLAS libraries may choose their order of summation by a buffer's alignment, and NumPy's
    alignment varies from one allocation to the next.
    """
    return map_leaves(_aligned, batch)


def _aligned(value: Any) -> object:
    if not is_tensor(value) or not value.is_floating_point() or value.is_sparse or value.is_nested:
        return value
    if value.data_ptr() % ALIGNMENT == 0 or not value.numel():
        return value
    shape, strides = value.shape, value.stride()
    return value.as_strided((span(shape, strides),), (1,)).clone().as_strided(shape, strides)
