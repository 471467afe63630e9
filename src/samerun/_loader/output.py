"""Converting a batch's columns for `output=` and for adapters, without copying where it is safe."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from samerun._samples.batches import ALIGNMENT, BatchMaker, map_leaves, span, zip_columns
from samerun._samples.collate import is_tensor, rebuild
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
        return _to_torch
    return functools.partial(map_leaves, _array) if output == "numpy" else None


def micro_batch_converter(
    convert: Callable[[Batch], Batch] | None, aligns: bool
) -> Callable[[Batch], Batch]:
    """Return a function that applies a `converter`, and then `aligned` if it `aligns`."""
    from_numpy = importlib.import_module("torch").from_numpy if convert is _to_torch else None

    def finish(batch: Any) -> Any:
        if type(batch) is np.ndarray:  # Tokens are read so fast that each call here shows.
            if from_numpy is None:
                return batch
            if batch.dtype.kind in "iu" and batch.flags.behaved:
                try:
                    return from_numpy(batch)
                except ValueError:  # Its byte order or strides need a copy.
                    pass
        batch = batch if convert is None else convert(batch)
        return aligned(batch) if aligns else batch

    return finish


def _to_torch(batch: Batch) -> Any:
    return map_leaves(_tensor, batch)


def _tensor(value: object) -> object:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return value
    import torch

    if value.flags.behaved:  # writable and aligned
        try:
            return torch.from_numpy(value)
        except ValueError:  # Its byte order or strides need a copy.
            pass
    return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))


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


def native_array(column: Any, bfloat16: DTypeLike) -> NDArray[Any]:
    """Return a tensor or array in native byte order. NumPy lacks bfloat16, so pass a library's."""
    if is_tensor(column):
        if str(column.dtype) == "torch.bfloat16":
            return np.asarray(column.float().numpy(force=True), bfloat16)
        column = column.numpy(force=True)
    array = np.asarray(column)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@dataclass
class MarkedColumn:
    """Marks a column in a batch, so that a list of values is not mistaken for a list of columns."""

    values: Any


def mark_columns(batch: Batch, rows: int, maker: BatchMaker) -> object:
    return zip_columns(lambda columns: MarkedColumn(columns[0]), [batch], [rows], maker)


def map_columns(
    function: Callable[[str, Any], object], tree: Any, path: str = "", list_type: type = list
) -> object:
    """Apply `function` to each `MarkedColumn`'s path and values. All mappings become dicts."""
    if isinstance(tree, MarkedColumn):
        return function(path, tree.values)
    inside = functools.partial(map_columns, function, list_type=list_type)
    if isinstance(tree, Mapping):
        return {key: inside(part, f"{path}[{key!r}]") for key, part in tree.items()}
    parts = [inside(part, f"{path}[{index}]") for index, part in enumerate(tree)]
    return rebuild(tree, parts) if isinstance(tree, tuple) else list_type(parts)
