"""CPU tensors that lie in mapped files, and take memory only while they are used.

Each file loses its name at once, so its room comes back with its tensor, even after a kill. The
room is reserved first: a write to a mapping on a full disk would end the process with SIGBUS.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any, cast

import torch

from samerun._compat.torch.core import local
from samerun._storage.sizes import show_size
from samerun.torch._tensors.plain import is_plain_tensor


def new_storage(size: int, folder: Path) -> torch.UntypedStorage:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix="samerun-") as file:
            os.posix_fallocate(file.fileno(), 0, size)
            storage: Any = torch.UntypedStorage.from_file(file.name, True, size)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Cannot keep {show_size(size)} of tensors in {folder}: {error.strerror}. Make room, "
            "or pass plan_memory an offload_folder= on another disk. No checkpoint has changed.",
        ) from error
    return cast(torch.UntypedStorage, storage)


def empty_like(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Return a mapped tensor with this one's dtype, shape and strides."""
    storage = new_storage(tensor.untyped_storage().nbytes(), folder)
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_mapped(tensor: torch.Tensor) -> bool:
    shard = local(tensor)
    return is_plain_tensor(shard) and shard.untyped_storage().filename is not None


def release(tensor: torch.Tensor) -> None:
    """Give back the memory that using a mapped tensor has taken. Its values stay in its file."""
    if is_mapped(tensor):
        storage = local(tensor).untyped_storage()
        start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
