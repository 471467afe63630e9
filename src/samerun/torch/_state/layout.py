"""Which rank holds which part of the training state, and everything that depends on it.

A run asks its layout to clip, digest, export, save and load, and never asks which kind it is. All
layouts give the same bits and read each other's checkpoints. `Layout` itself is the replicated one,
in which every rank holds everything. A new layout overrides what differs, and is added to `choose`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import CapturedState, SavedState, TrainingState
from samerun.torch._tensors import digests, serialize
from samerun.torch._tensors.broadcast import broadcast_packed
from samerun.torch._tensors.plain import can_scale_together
from samerun.torch._tensors.serialize import Packed
from samerun.torch._tensors.shards import Piece, box_of, is_dtensor, local

T = TypeVar("T")

ListTensors = Callable[[torch.nn.Module], Mapping[str, torch.Tensor]]
WriteTensors = Callable[[Mapping[str, torch.Tensor], Iterable[torch.Tensor]], None]


class Snapshot(NamedTuple):
    """One rank's part of a checkpoint. Only rank 0's structure is stored."""

    structure: bytes
    pieces: dict[str, Piece]


class SavedTensors(Protocol):
    """A checkpoint, of which any box of any tensor can be read."""

    structure: bytes

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor: ...


class Layout:
    """Every rank holds the whole state. Unless a method says otherwise, all ranks must call it."""

    has_collective_passes = False
    """Whether the model's forward and backward passes run collectives of their own."""
    _is_partitioned = False  # Whether no rank holds the whole state.

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        self.state, self.topology = state, topology
        self._comm = topology.comm

    def run_model(self, call: str, work: Callable[[], T]) -> list[T]:
        """Do work that runs the model. Return each data-parallel rank's result, or raise on all."""
        return self.topology.one_per_dp_rank(self._comm.on_all(call, work))

    def keep_gradients_alive(self, parameters: Iterable[torch.Tensor]) -> None:
        """Protect the parameters' present gradients from the garbage collector, if they need it."""

    def agree_on_name(self, call: str, found: list[str]) -> str | None:
        """Return one name on all ranks, given those that each has found in its own tensors."""
        return found[0] if found else None

    def clip_grad_norm(self, max_norm: float) -> float:
        """Clip as `clip_grad_norm_(..., foreach=False)` does, and return the old norm."""
        parameters = self.state.parameters().values()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = self._total_norm(gradients)
        # torch scales what it finds at `.grad`, and of a DTensor that must be this rank's shard.
        holders: Any = [SimpleNamespace(grad=local(gradient)) for gradient in gradients]
        fused = can_scale_together(gradients)
        torch.nn.utils.clip_grads_with_norm_(holders, max_norm, norm, foreach=fused)
        return float(norm)

    def _total_norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(gradients, foreach=False)

    def model_digest(self) -> str:
        """Return `digests.of_model` of the full model."""
        return digests.of_model(self.state.model)

    def gradient_digest(self, gradients: Sequence[torch.Tensor | None]) -> str:
        """Return, on rank 0, `digests.of_tensors` of the full gradients."""
        return digests.of_tensors(gradients) if self._comm.rank == 0 else ""

    def state_digests(self) -> dict[str, str]:
        """Digest what this rank holds of each part that a script might change. It sends nothing."""
        return {name: digests.of_value(part) for name, part in self.state.named_parts().items()}

    def export(self, list_tensors: ListTensors, write: WriteTensors) -> None:
        """Call `write(tensors, full_tensors)` on rank 0, for the tensors that the model lists."""
        if self._comm.rank == 0:
            tensors = list_tensors(self.state.model)
            write(tensors, tensors.values())

    @property
    def has_checkpoint_part(self) -> bool:
        """Whether this rank writes and reads checkpoints."""
        return self._comm.rank == 0 or self._is_partitioned

    def make_writers(self) -> Communicator:
        """Connect the ranks that write checkpoints, on a group that a background thread may use."""
        if self._is_partitioned:
            return Communicator.of_all_ranks(own_group=True)
        return Communicator.alone()

    def snapshot(self, call: str, *, copy: bool) -> Snapshot | None:
        """Return this rank's part of a checkpoint, if any. With `copy` it is in new host memory."""
        snapshot, pack_own = None, self._packer(call)

        def take() -> None:
            nonlocal snapshot
            if self.has_checkpoint_part:
                packed = pack_own()
                tensors = packed.tensors.items()
                pieces = {name: self._piece(t, copy) for name, t in tensors if self._writes(t)}
                snapshot = Snapshot(packed.structure, pieces)

        self._comm.on_all(call, take)
        return snapshot

    def _packer(self, call: str) -> Callable[[], Packed]:
        """Return the function that packs this rank's part. All ranks call this, so it may talk."""
        return lambda: serialize.pack(self.state.for_checkpoint())

    def _writes(self, tensor: torch.Tensor) -> bool:
        """Say whether this rank writes what it holds of a tensor that it has packed."""
        if is_dtensor(tensor) and tensor.numel():
            return box_of(tensor, self.topology.coordinate).owned_numel > 0
        return self._comm.rank == 0

    def _piece(self, tensor: torch.Tensor, copy: bool) -> Piece:
        data = local(tensor).to("cpu", copy=True) if copy else local(tensor)
        return Piece(data, tuple(tensor.shape), box_of(tensor, self.topology.coordinate).offsets)

    def unpack(self, saved: SavedTensors) -> SavedState:
        """Read this rank's part of a checkpoint. Only ranks with a checkpoint part call it."""
        state: SavedState = serialize.unpack(
            saved.structure, self._reader(saved), self.state.device
        )
        return state

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        return lambda name: read_full(saved, name)

    def apply(self, saved: SavedState) -> None:
        """Put what `unpack` has returned into the model, the optimizer and the extras."""
        self.state.apply(saved)

    def synchronize(self, *, is_resumed: bool) -> None:
        """Give all ranks the state of rank 0, apart from what they have read from a checkpoint."""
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
                    self._adopt(received)
                state.set_non_persistent_buffers(received["unsaved"])

        packed = broadcast_packed(self.topology, call, pack_own, has_dtensors=state.has_dtensors())
        self._comm.on_all(call, adopt)

    def _adopt(self, received: CapturedState) -> None:
        self.state.apply(received)


def read_full(saved: SavedTensors, name: str) -> torch.Tensor:
    shape = saved.shape(name)
    return saved.read(name, (0,) * len(shape), shape)
