"""Which rank holds which part of the training state, and everything that depends on it.

A `Layout` clips, digests, exports, saves and loads, so no other code depends on the sharding. All
layouts give the same bits and read each other's checkpoints. In the base class, every rank holds
everything, as in DDP. The others are in `sharded_layouts`, and override what differs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from samerun._compat.torch.distributed import fsdp_groups
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.offload import installed_offload
from samerun.torch._state.training_state import (
    SavedState,
    TrainingState,
    capture_generators,
)
from samerun.torch._state.zero1 import installed_partition
from samerun.torch._tensors import digests, serialize
from samerun.torch._tensors.gpu import fetch_later
from samerun.torch._tensors.plain import can_scale_together
from samerun.torch._tensors.serialize import Packed, broadcast_packed
from samerun.torch._tensors.shards import (
    Piece,
    box_of,
    is_dtensor,
    local,
)

T = TypeVar("T")

ListTensors = Callable[[], Mapping[str, torch.Tensor]]
WriteTensors = Callable[[Mapping[str, torch.Tensor], Iterable[torch.Tensor]], None]


class ReportedError(Exception):
    """Wraps, inside `run_model`, an error that has already been sent to every rank."""


class Snapshot(NamedTuple):
    """One rank's part of a checkpoint. Only rank 0's structure is stored."""

    structure: bytes
    pieces: dict[str, Piece]


class SavedTensors(Protocol):
    """Reads any box (a slice along each dimension) of any tensor of a checkpoint."""

    structure: bytes

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor: ...


class Layout:
    """Every rank holds the whole state. Unless a method says otherwise, all ranks must call it."""

    has_collective_passes = False
    """Whether the model's passes run collectives, as they do under FSDP or tensor parallel."""
    _is_partitioned = False  # Whether no rank holds the whole state.

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        self.state, self.topology = state, topology
        self._comm = topology.comm
        self.fsdp_groups = fsdp_groups(state.modules().values())

    def run_model(self, call: str, work: Callable[[], T]) -> list[T]:
        """Run the model in `work`. Return each data-parallel rank's result, or raise on all."""
        return self.topology.one_per_dp_rank(self._comm.on_all(call, work))

    def agree_on_name(self, call: str, found: list[str]) -> str | None:
        """Return the same tensor name on all ranks, picked from the names that each has `found`."""
        return found[0] if found else None

    def clip_grad_norm(self, parameters: Sequence[torch.Tensor], max_norm: float) -> float:
        """Clip as `clip_grad_norm_(..., foreach=False)` does, and return the old norm."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self._total_norm(gradients)
        # Within the limit torch multiplies by 1, which changes no real number. Finding that out
        # would make the host wait for a GPU.
        is_within_limit = norm.is_cpu and float(max_norm) / (norm + 1e-6) >= 1
        if is_within_limit and not any(map(torch.is_complex, gradients)):
            return float(norm)
        fetch = fetch_later(norm)
        holders: Any = parameters
        if self.has_collective_passes:  # torch scales each `.grad`, so hand it the local shards.
            holders = [SimpleNamespace(grad=local(gradient)) for gradient in gradients]
        fused = can_scale_together(gradients)
        torch.nn.utils.clip_grads_with_norm_(holders, max_norm, norm, foreach=fused)
        return float(fetch())

    def _total_norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(gradients, foreach=False)

    def model_digest(self) -> str:
        """Return `digests.of_model` of the full model."""
        return digests.of_model(self.state.model)

    def gradient_digest(self, gradients: Sequence[torch.Tensor | None]) -> Callable[[], str]:
        """Start `digests.of_tensors` of the full gradients. On rank 0, the result gives it."""
        return digests.start_of_tensors(gradients) if self._comm.is_keeper else str

    def state_digests(self) -> dict[str, str]:
        """Digest this rank's model, optimizer settings and extras. This is not a collective."""
        return {name: digests.of_value(part) for name, part in self.state.named_parts().items()}

    def export(self, call: str, list_tensors: ListTensors, write: WriteTensors) -> None:
        """Call `write(tensors, full_tensors)` on rank 0, with `list_tensors()`."""
        if self._comm.is_keeper:
            tensors = list_tensors()
            write(tensors, tensors.values())

    @property
    def has_checkpoint_part(self) -> bool:
        """Whether this rank writes and reads checkpoints."""
        return self._comm.is_keeper or self._is_partitioned

    def make_writers(self) -> Communicator:
        """Connect the ranks that write checkpoints, on a group that a background thread may use."""
        if self._is_partitioned:
            return Communicator.of_all_ranks(own_group=True)
        return Communicator.alone()

    def snapshot(self, call: str, *, copy: bool) -> Snapshot | None:
        """Return this rank's part of a checkpoint, if any. With `copy` it is in new host memory."""
        snapshot, others_state = None, self._gather_optimizer_state(call)

        def take() -> None:
            nonlocal snapshot
            if self.has_checkpoint_part:
                structure, tensors = self._pack(others_state)
                pieces = {n: self._piece(t, copy) for n, t in tensors.items() if self._writes(t)}
                snapshot = Snapshot(structure, pieces)

        self._comm.on_all(call, take)
        return snapshot

    def _gather_optimizer_state(self, call: str) -> dict[int, object]:
        """Return the optimizer state that rank 0 lacks, with references in place of its tensors."""
        return {}

    def _pack(self, others_state: dict[int, object]) -> Packed:
        saved = self.state.capture()
        if others_state:
            merged = saved["optimizer"]["state"] | others_state
            saved["optimizer"]["state"] = dict(sorted(merged.items()))
        saved["outline"] = self.state.outline()
        saved["generators"] = capture_generators(self.state.device)
        return serialize.pack(saved)

    def _writes(self, tensor: torch.Tensor) -> bool:
        """Say whether this rank writes its copy or shard of a tensor to the checkpoint."""
        if is_dtensor(tensor) and tensor.numel():
            return box_of(tensor, self.topology.coordinate).owned_numel > 0
        return self._comm.is_keeper

    def _piece(self, tensor: torch.Tensor, copy: bool) -> Piece:
        data = local(tensor).to("cpu", copy=True) if copy else local(tensor)
        return Piece(data, tuple(tensor.shape), box_of(tensor, self.topology.coordinate).offsets)

    def unpack(self, saved: SavedTensors) -> SavedState:
        """Read this rank's part of a checkpoint. Only ranks with a checkpoint part call it."""
        fetch, device = self._reader(saved), self.state.device
        if offload := installed_offload(self.state.optimizer):
            offload.forget_places()

        def move(name: str, tensor: torch.Tensor | None) -> torch.Tensor | None:
            is_state = name.startswith("optimizer.state.")
            return offload.place(tensor) if offload and is_state else tensor

        state: SavedState = serialize.unpack(saved.structure, fetch, device, move)
        return state

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        return lambda name: read_full(saved, name)

    def apply(self, saved: SavedState) -> None:
        """Load the result of `unpack` into the model, the optimizer and the extras."""
        self.state.apply(saved)

    def synchronize(self, *, is_resumed: bool) -> None:
        """Broadcast rank 0's state, except the parts that each rank has read from a checkpoint."""
        if self._comm.size == 1:
            return
        call, state = "Run()", self.state
        sends_state = not (is_resumed and self._is_partitioned)

        def pack_own() -> Packed:
            captured: Mapping[str, object] = state.capture() if sends_state else {}
            return serialize.pack({**captured, "unsaved": state.non_persistent_buffers()})

        def adopt() -> None:
            if self._comm.rank > 0:
                received = serialize.unpack(packed.structure, packed.tensors.pop, state.device)
                if sends_state:
                    if installed_partition(state.optimizer):
                        # After an earlier Run with ZeRO-1, rank 0 has only part of this state.
                        received["optimizer"]["state"] = state.optimizer.state_dict()["state"]
                    state.apply(received)
                state.set_non_persistent_buffers(received["unsaved"])

        packed = broadcast_packed(self.topology, call, pack_own, has_dtensors=state.has_dtensors())
        self._comm.on_all(call, adopt)


def read_full(saved: SavedTensors, name: str) -> torch.Tensor:
    shape = saved.shape(name)
    return saved.read(name, (0,) * len(shape), shape)
