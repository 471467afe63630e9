"""`torch.load` and `load_state_dict`, for checkpoints of thousands of tensors.

The first takes a quarter of a millisecond for the smallest tensor. The second takes a time that
grows with the square of a `Sequential`'s length or a parameter group's: 2 s for 2,500 layers.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from samerun._compat import TORCH

_HEAD_BYTES = 4096
_MANY_CHILDREN = 200


def load_tensor(saved: bytearray, dtype: torch.dtype) -> torch.Tensor:
    """Return the tensor of this dtype that `torch.save` wrote. It may share memory with `saved`."""
    start = _start_of(b"data/0", saved)
    if start and (view := _view_in(bytes(saved[:start]))):
        count = (len(saved) - start) // dtype.itemsize
        return torch.frombuffer(saved, dtype=dtype, count=count, offset=start).as_strided(*view)
    tensor: torch.Tensor = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    return tensor


def _start_of(name: bytes, saved: bytes | bytearray) -> int:
    """Return where an early member of torch's uncompressed zip file starts, or 0."""
    name = b"archive/" + name
    if (place := saved.find(name, 0, _HEAD_BYTES)) < 0:
        return 0
    # A member's header ends with the length of its padding, its name, and that padding.
    return place + len(name) + int.from_bytes(saved[place - 2 : place], "little")


class _Describer(pickle.Unpickler):
    """Calls nothing, and gives each call as a tuple of the function's name and its arguments."""

    def find_class(self, module: str, name: str) -> Any:
        return lambda *arguments: (name, *arguments)

    def persistent_load(self, storage: object) -> None:
        return None


@functools.lru_cache(256)
def _view_in(head: bytes) -> tuple[tuple[int, ...], tuple[int, ...], int] | None:
    """Return a tensor's shape, strides and offset, if it has no more than those and its bytes."""
    if head.startswith(sys.byteorder.encode(), _start_of(b"byteorder", head)):
        match _Describer(io.BytesIO(head[_start_of(b"data.pkl", head) :])).load():
            case ("_rebuild_tensor_v2", None, offset, shape, strides, False, ("OrderedDict",)):
                return shape, strides, offset
    return None


class _Keys(NamedTuple):
    """What a hook is given after a module has loaded its state."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_state_dict(model: Module, state: Mapping[str, Any]) -> None:
    """Call `model.load_state_dict(state)`, unless that would be slow and can be done for it."""
    is_stock = getattr(model.load_state_dict, "__func__", None) is Module.load_state_dict
    is_wide = is_stock and any(len(each._modules) >= _MANY_CHILDREN for each in model.modules())
    if not (is_wide and _load_wide(model, state)):
        model.load_state_dict(state)  # After a failure, it says what is wrong.


def _load_wide(model: Module, state: Mapping[str, Any]) -> bool:
    """Load as torch does, but go through a module's keys only once. Say whether all went well."""
    TORCH.require_of(model, "Run", "_load_from_state_dict", "_load_state_dict_post_hooks")
    metadata = getattr(state, "_metadata", None)
    keys, errors = _Keys([], []), list[str]()

    def load(module: Any, own: dict[str, Any], prefix: str) -> None:
        version = (metadata or {}).get(prefix[:-1], {})
        module._load_from_state_dict(own, prefix, version, True, *keys, errors)
        by_child = defaultdict[str, dict[str, Any]](dict)
        for key, value in own.items():  # Only now, since a hook may have changed them.
            if key.startswith(prefix):
                by_child[key[: key.find(".", len(prefix)) + 1]][key] = value
        for name, child in module._modules.items():
            if child is not None:
                load(child, by_child[f"{prefix}{name}."], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            if hook(module, keys) is not None:
                errors.append("A hook has returned a value.")

    own: Any = OrderedDict(state)
    if metadata is not None:
        own._metadata = metadata
    load(model, own, "")
    return not (any(keys) or errors)


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Do as `optimizer.load_state_dict(state)`, which seeks each tensor's index in its group."""
    is_stock = getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    if is_stock and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", True):
        groups, start = [], 0
        for group in state["param_groups"]:
            indices = range(start, start := start + len(group["params"]))
            groups.append(group | {"params": indices} if group["params"] == [*indices] else group)
        state = state | {"param_groups": groups}
    optimizer.load_state_dict(state)
