"""A state as a pickled structure, and the tensors that it refers to by name.

Checkpoints and the broadcast from rank 0 both use this form. It keeps each tensor's dtype and
strides, on which the bits of later steps depend, and does not say how a tensor is sharded.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samerun._compat import PortableUnpickler
from samerun._errors import ResumeError
from samerun.torch._comm.topology import Topology
from samerun.torch._tensors.plain import as_bytes, is_plain_tensor
from samerun.torch._tensors.shards import dimension_names, is_dtensor, local

# A name, strides, and whether the tensor was on an accelerator. Checkpoints store these.
Reference = tuple[str, tuple[int, ...], bool]
# Returns the tensor of a name in new memory, or None for one that this rank does not need.
Fetch = Callable[[str], torch.Tensor | None]
Move = Callable[[str, torch.Tensor | None], torch.Tensor | None]


class Packed(NamedTuple):
    structure: bytes
    tensors: dict[str, torch.Tensor]


@dataclass
class _RemoteTensor:
    """A tensor that another rank holds."""

    reference: Reference


def pack(state: Mapping[str, object], unnamed: str = "other.tensor") -> Packed:
    """Name each tensor by its path, like `model.head.weight`, or `unnamed` if inside an object."""
    paths = {id(tensor): path for path, tensor in _tensor_paths(state, "")}
    tensors: dict[str, torch.Tensor] = {}
    known: dict[int, tuple[torch.Tensor, Reference]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value.reference if type(value) is _RemoteTensor else None
            if not is_plain_tensor(value) and not is_dtensor(value):
                return None
            if id(value) not in known:
                name = paths.get(id(value), unnamed)
                if name in tensors:
                    name = f"{name}#{len(tensors)}"
                tensors[name] = value.detach() if value.requires_grad else value
                known[id(value)] = value, (name, _strides(value), value.device.type != "cpu")
            return known[id(value)][1]

    structure = io.BytesIO()
    Pickler(structure, protocol=5).dump(state)
    return Packed(structure.getvalue(), tensors)


def unpack(
    structure: bytes, fetch: Fetch, device: torch.device, move: Move = lambda _, tensor: tensor
) -> Any:
    """Return the state that was packed. What was on an accelerator goes to `device`.

    Each tensor then goes through `move`, before the next is fetched.
    """
    placed: dict[str, torch.Tensor | None] = {}

    def place(reference: Reference) -> torch.Tensor | None:
        name, strides, was_on_device = reference
        if name not in placed:
            placed[name] = tensor = fetch(name)
            if is_plain_tensor(tensor):
                # load_state_dict copies into the model, so its tensors can stay on the CPU.
                target = device if was_on_device and not name.startswith("model.") else "cpu"
                if target != "cpu" or tensor.stride() != strides:
                    copy = torch.empty_strided(
                        tensor.shape, strides, dtype=tensor.dtype, device=target
                    )
                    placed[name] = copy.copy_(tensor)
            placed[name] = move(name, placed[name])
        return placed[name]

    return _load(structure, place)


def unpack_references(structure: bytes) -> Any:
    """Unpack a structure from another rank, with placeholders that `pack` keeps as references."""
    return _load(structure, _RemoteTensor)


def _load(structure: bytes, resolve: Callable[[Reference], object]) -> object:
    class Unpickler(PortableUnpickler):
        def persistent_load(self, reference: Reference) -> object:
            return resolve(reference)

        def find_class(self, module: str, name: str) -> object:
            if not module.startswith("samerun._"):
                return super().find_class(module, name)
            try:  # A private module can move from one release to the next, unlike a public name.
                is_function = name in ("concat", "read", "rng", "seed_all", "tokens")
                return super().find_class("samerun" if is_function else module, name)
            except (ImportError, AttributeError):
                raise ResumeError(
                    "The checkpoint's state holds a whole samerun object, such as a Dataset or a "
                    f"Loader, that another release pickled ({module}.{name}). Resume with that "
                    "release, with the object left out of state_dict() or replaced by "
                    "loader.state_dict(), until it has written a new checkpoint."
                ) from None

    return Unpickler(io.BytesIO(structure)).load()


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    if is_dtensor(tensor):
        return torch.empty(tensor.shape, device="meta").stride()
    return torch.empty_like(tensor, device="meta").stride()


def _tensor_paths(value: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in children:
            if not isinstance(item, int | float):
                yield from _tensor_paths(item, f"{path}.{key}")


def broadcast_packed(
    topology: Topology, call: str, pack_own: Callable[[], Packed], *, has_dtensors: bool
) -> Packed:
    """Return what `pack_own` gives on rank 0. Of a DTensor, each rank keeps its own shard.

    Plain tensors travel one at a time, through host memory.
    """
    comm = topology.comm
    tensors: dict[str, torch.Tensor] = {}

    def describe() -> tuple[bytes, dict[str, tuple[torch.Size, torch.dtype]]]:
        if comm.rank == 0 or has_dtensors:
            packed = pack_own()
            tensors.update(packed.tensors)
        if comm.rank > 0:
            return b"", {}
        plain = {name: (t.shape, t.dtype) for name, t in tensors.items() if not is_dtensor(t)}
        return packed.structure, plain

    structure, plain = comm.on_all(call, describe)[0]
    for name, (shape, dtype) in plain.items():
        if comm.rank > 0:
            tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        if tensors[name].numel():
            comm.broadcast(call, as_bytes(tensors[name].cpu()))
    for tensor in filter(is_dtensor, tensors.values()):
        # Along each mesh dimension that does not shard it, copy the first rank's shard.
        placements = dict(zip(dimension_names(tensor), tensor.placements, strict=True))
        for name, group in topology.groups.items():
            is_replicated = name not in placements or placements[name].is_replicate()
            if is_replicated and group.size() > 1 and local(tensor).numel():
                shard = local(tensor).contiguous()
                dist.broadcast(shard, group=group, group_src=0)
                local(tensor).copy_(shard)
    return Packed(structure, tensors)
