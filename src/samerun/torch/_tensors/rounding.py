"""Rounding without bias, by draws that depend only on a key and on an element's index.

So any rank can round any part of a tensor, on any device, and gets the bits of rounding the whole.
Stored runs depend on the recipe, which is frozen (docs/reference/training/rounding.md).
"""

from __future__ import annotations

import torch

_FIRST, _SECOND = 0x85EBCA6B - (1 << 32), 0xC2B2AE35 - (1 << 32)


def uniform(key: bytes, indices: torch.Tensor) -> torch.Tensor:
    """Return a float32 in [0, 1) for each of the integer `indices`. `key` has 8 bytes.

    Indices that are 2**32 apart get the same draw.
    """
    first, second = (int.from_bytes(half, "little", signed=True) for half in (key[:4], key[4:]))
    words = _mix(_mix(indices.to(torch.int32) ^ first).add_(second))
    return words.bitwise_and_(0xFF_FFFF).float().mul_(2.0**-24)


def _mix(words: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finaliser, in place. The masks turn torch's signed shifts into logical ones."""
    words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF)).mul_(_FIRST)
    words.bitwise_xor_((words >> 13).bitwise_and_(0x7_FFFF)).mul_(_SECOND)
    return words.bitwise_xor_((words >> 16).bitwise_and_(0xFFFF))
