"""Tensors inside the small messages that ranks exchange."""

from __future__ import annotations

from typing import NamedTuple, TypeGuard

import torch

from samerun.torch._tensors.plain import as_bytes


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Say whether `full_tensor(value).clone()` can travel. Cloning awaits any all-reduce."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized)


class PortableTensor(NamedTuple):
    """A dense tensor's bits. It pickles many times as fast as a tensor, and names no rank's GPU."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    is_cpu: bool
    data: bytes

    @classmethod
    def of(cls, tensor: torch.Tensor) -> PortableTensor:
        data = as_bytes(tensor.detach().cpu()).numpy().tobytes()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.is_cpu, data)

    def on_cpu(self) -> torch.Tensor:
        if not self.data:  # frombuffer refuses an empty buffer.
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape)
