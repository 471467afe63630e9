"""A state as a pickled structure, and the tensors that it refers to by name.

The same pair goes into a checkpoint and from rank 0 to the others. It keeps each tensor's type and
strides, on which the bits of later steps depend, and does not say how a tensor is sharded.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samerun._compat import PortableUnpickler
from samerun.torch._tensors.shards import is_split

Reference = tuple[str, tuple[int, ...], bool]  # a name, strides, and whether on an accelerator


class Packed(NamedTuple):
    structure: bytes
    tensors: dict[str, torch.Tensor]


@dataclass
class _Elsewhere:
    """A tensor that another rank holds."""

    reference: Reference


def pack(state: Mapping[str, Any], unnamed: str = "other.tensor") -> Packed:
    """Split a state. A tensor is named by its path, as in `model.head.weight`."""
    paths = {id(tensor): path for path, tensor in _tensor_paths(state, "")}
    tensors: dict[str, torch.Tensor] = {}
    known: dict[int, tuple[torch.Tensor, Reference]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> object:
            if type(value) is _Elsewhere:
                return value.reference
            if not is_plain_tensor(value) and not is_split(value):
                return None
            if id(value) not in known:
                name = paths.get(id(value), unnamed)
                if name in tensors:
                    name = f"{name}#{len(tensors)}"
                tensors[name] = value.detach()
                known[id(value)] = value, (name, _strides(value), value.device.type != "cpu")
            return known[id(value)][1]

    structure = io.BytesIO()
    Pickler(structure, protocol=5).dump(state)
    return Packed(structure.getvalue(), tensors)


def unpack(structure: bytes, fetch: Callable[[str], Any], device: torch.device) -> dict[str, Any]:
    """Join a state again. What was on an accelerator goes to `device`."""
    placed: dict[str, Any] = {}

    def place(reference: Reference) -> Any:
        name, strides, was_on_device = reference
        if name not in placed:
            placed[name] = tensor = fetch(name)
            if is_plain_tensor(tensor):
                # The model copies into its own tensors, so it needs no second set on the device.
                target = device if was_on_device and not name.startswith("model.") else "cpu"
                room = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=target)
                placed[name] = room.copy_(tensor)
        return placed[name]

    return _load(structure, place)


def references(structure: bytes) -> dict[str, Any]:
    """Return another rank's state without its tensors, to be packed as a part of this rank's."""
    return _load(structure, _Elsewhere)


def _load(structure: bytes, resolve: Callable[[Reference], Any]) -> dict[str, Any]:
    class Unpickler(PortableUnpickler):
        def persistent_load(self, reference: Reference) -> Any:
            return resolve(reference)

    state: dict[str, Any] = Unpickler(io.BytesIO(structure)).load()
    return state


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    if is_split(tensor):
        return torch.empty(tensor.shape, device="meta").stride()
    return torch.empty_like(tensor, device="meta").stride()


def _tensor_paths(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float):
                yield from _tensor_paths(item, f"{path}.{key}")


def is_plain_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return bool(value.layout == torch.strided and not value.is_quantized and not value.is_nested)
