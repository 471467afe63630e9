"""Digests of models, batches and gradients. Journals store them, so the recipes are frozen."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
import xxhash

from samerun.torch._tensors.gpu import fetch_later
from samerun.torch._tensors.plain import as_bytes, is_plain_tensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_QUICK_DTYPES = {torch.float32: "float32", torch.int64: "int64", torch.uint8: "uint8"}

_Update = Callable[[bytes | memoryview], None]


def of_model(model: torch.nn.Module) -> str:
    """Return the SHA-256 of a state dict's names, dtypes, shapes and bits."""
    digest = hashlib.sha256()
    _update_with(digest.update, model.state_dict())
    return digest.hexdigest()


def of_value(value: object) -> str:
    """Return a quick digest of a tree of arrays, numbers and text. Other leaves count by type."""
    digest = xxhash.xxh3_64()
    _update_with(digest.update, value)
    return digest.hexdigest()


def of_tensors(tensors: Sequence[torch.Tensor | None]) -> str:
    """Return a digest of tensors that reads them on their device.

    It covers each tensor's row sums and column sums, with the bits taken as integers. Such sums
    wrap around instead of rounding, so they depend neither on the kernel nor on how a tensor is
    sharded, and a change of up to three elements always shows.
    """
    return start_of_tensors(tensors)()


def start_of_tensors(tensors: Sequence[torch.Tensor | None]) -> Callable[[], str]:
    """Start `of_tensors`, and return a function that waits for it."""
    sums = [part for tensor in tensors if tensor is not None for part in integer_sums(tensor)]
    return of_sums([tensor is not None for tensor in tensors], sums)


def of_sums(present: Sequence[bool], sums: Sequence[torch.Tensor]) -> Callable[[], str]:
    """Start `of_tensors`, given which tensors are not None and their `integer_sums`.

    The function that it returns waits for the device, and gives the digest.
    """
    if not sums:
        return lambda: xxhash.xxh3_64_hexdigest(bytes(present))
    fetch = fetch_later(torch.cat(list(sums)))
    return lambda: xxhash.xxh3_64_hexdigest(bytes(present) + fetch().numpy().tobytes())


def update_with_list(update: _Update, items: Iterable[object], count: int) -> None:
    """Add a list of `count` items to a hash. The items need not all exist at once."""
    update(b"list%d:" % count)
    for item in items:
        _update_with(update, item)


def integer_sums(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """Return the row sums and column sums of a tensor's bits, or a vector's bits themselves."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    integer = _INTEGERS[tensor.element_size()]
    bits = tensor.view(integer)
    if bits.ndim < 2:
        return (bits if bits.ndim else bits.reshape(1),)
    rows = bits if bits.ndim == 2 else bits.flatten(1)
    return rows.sum(1, dtype=integer), rows.sum(0, dtype=integer)


def _update_with(update: _Update, value: object) -> None:
    if isinstance(value, torch.Tensor):
        _update_with_tensor(update, value)
    elif type(value) in (list, tuple):  # Most batches. The checks below take longer than hashing.
        update_with_list(update, value, len(value))  # type: ignore[arg-type]
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        update(f"{value.dtype.name}{tuple(value.shape)}".encode())
        update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, str | bytes):
        raw = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        update(b"text%d:%b" % (len(raw), raw))
    elif isinstance(value, bool | int | float | complex | None):
        update(f"{value!r};".encode())
    elif isinstance(value, Mapping):
        _update_with(update, list(value.items()))
    elif isinstance(value, list | tuple):
        update_with_list(update, value, len(value))
    elif isinstance(value, np.ndarray):
        _update_with(update, value.tolist())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        _update_with(update, [getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(type(value), "__array_interface__"):
        _update_with(update, np.asarray(value))
    else:
        update(f"<{type(value).__name__}>".encode())


def _update_with_tensor(update: _Update, tensor: torch.Tensor) -> None:
    if (name := _QUICK_DTYPES.get(tensor.dtype)) and is_plain_tensor(tensor):
        array = tensor.numpy(force=True)
        update(f"{name}{array.shape}".encode())
        update(array.ravel().data)
        return
    tensor = tensor.detach()
    if tensor.is_nested:
        _update_with(update, tensor.unbind())
    elif tensor.is_quantized:
        _update_with(update, tensor.dequantize())
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        _update_with(update, (tuple(sparse.shape), sparse.indices(), sparse.values()))
    else:
        update(f"{str(tensor.dtype).removeprefix('torch.')}{tuple(tensor.shape)}".encode())
        if tensor.numel():
            update(as_bytes(tensor.cpu()).numpy().data)
