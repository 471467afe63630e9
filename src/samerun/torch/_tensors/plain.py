"""Ordinary dense tensors: telling them from other kinds, and copying them."""

from __future__ import annotations

from typing import TypeGuard, TypeVar

import torch

from samerun._samples.batches import map_leaves

T = TypeVar("T")

ALIGNMENT_BYTES = 512
"""Where a tensor of its own starts on a GPU. Kernels choose their path by the alignment."""


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Say whether this is a dense tensor or parameter, and not of a subclass such as DTensor."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not value.is_quantized and not value.is_nested


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's bits in row-major order. For a contiguous tensor this is a view."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def overwrite(old: object, new: T) -> T | torch.Tensor:
    """Copy `new` into the tensor `old`, which the user may refer to, and return `old`.

    If they are not plain tensors of one dtype and shape, just return `new`.
    """
    if not (is_plain_tensor(old) and is_plain_tensor(new)) or 0 in old.stride():
        return new
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return new
    old.detach().copy_(new)
    return old


def can_scale_together(tensors: list[torch.Tensor]) -> bool:
    """Say whether one foreach multiplication of these gives the bits of a loop over them."""
    kinds = {(tensor.dtype, tensor.is_cpu, tensor.is_cuda) for tensor in tensors}
    return kinds in ({(torch.float32, True, False)}, {(torch.float32, False, True)})


def to_device(batch: object, device: torch.device) -> object:
    """Copy a batch's tensors to the device, through pinned memory so that nothing waits."""
    if device.type == "cpu":
        return batch

    def move(value: object) -> object:
        if not isinstance(value, torch.Tensor):
            to = getattr(value, "to", None)
            return to(device) if callable(to) else value
        if device.type != "cuda" or not value.is_cpu or not is_plain_tensor(value):
            return value.to(device)
        # Not pin_memory(), which cannot copy an expanded tensor.
        return torch.empty_like(value, pin_memory=True).copy_(value).to(device, non_blocking=True)

    return map_leaves(move, batch)
