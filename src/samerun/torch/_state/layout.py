"""Which rank holds which part of the training state, and everything that depends on it.

A `Layout` clips, digests, exports, saves and loads, so no other code depends on the sharding. All
layouts give the same bits and read each other's checkpoints. In the base class, every rank holds
everything, as in DDP. A new layout overrides what differs, and has a case in `choose_layout`.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

from samerun._compat.torch.distributed import fsdp_groups, reset_fsdp
from samerun._samples.batches import map_leaves
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import (
    SavedState,
    TrainingState,
    capture_generators,
    parameters_of,
)
from samerun.torch._state.zero1 import Zero1Partition, installed_partition
from samerun.torch._tensors import digests, serialize
from samerun.torch._tensors.plain import can_scale_together
from samerun.torch._tensors.serialize import Packed, broadcast_packed
from samerun.torch._tensors.shards import (
    Piece,
    box_of,
    gather_each,
    is_dtensor,
    local,
    sharded_like,
)

T = TypeVar("T")

_OPTIMIZER_STATE = re.compile(r".*\.state\.(\d+)\.")  # The number is a parameter's index.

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
        holders: Any = parameters
        if self.has_collective_passes:  # torch scales each `.grad`, so hand it the local shards.
            holders = [SimpleNamespace(grad=local(gradient)) for gradient in gradients]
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
        """Digest this rank's model, optimizer settings and extras. This is not a collective."""
        return {name: digests.of_value(part) for name, part in self.state.named_parts().items()}

    def export(self, call: str, list_tensors: ListTensors, write: WriteTensors) -> None:
        """Call `write(tensors, full_tensors)` on rank 0, with `list_tensors()`."""
        if self._comm.rank == 0:
            tensors = list_tensors()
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
        return self._comm.rank == 0

    def _piece(self, tensor: torch.Tensor, copy: bool) -> Piece:
        data = local(tensor).to("cpu", copy=True) if copy else local(tensor)
        return Piece(data, tuple(tensor.shape), box_of(tensor, self.topology.coordinate).offsets)

    def unpack(self, saved: SavedTensors) -> SavedState:
        """Read this rank's part of a checkpoint. Only ranks with a checkpoint part call it."""
        fetch = self._reader(saved)
        state: SavedState = serialize.unpack(saved.structure, fetch, self.state.device)
        return state

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        return lambda name: _read_full(saved, name)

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


class Zero1Layout(Layout):
    """Every rank holds the model, but only its own part of the optimizer's state."""

    _is_partitioned = True

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        super().__init__(state, topology)
        optimizer = state.optimizer
        self._partition = installed_partition(optimizer) or Zero1Partition(optimizer, topology.dp)

    def _gather_optimizer_state(self, call: str) -> dict[int, object]:
        structures = self._comm.on_all(call, lambda: self._pack_optimizer_state().structure)
        others_state: dict[int, object] = {}
        for structure in structures[1:]:
            others_state |= serialize.unpack_references(structure)["optimizer"]["state"]
        return others_state

    def _pack(self, others_state: dict[int, object]) -> Packed:
        """Each rank writes its own optimizer state, and rank 0's structure refers to all of it."""
        return super()._pack(others_state) if self._comm.rank == 0 else self._pack_optimizer_state()

    def _pack_optimizer_state(self) -> Packed:
        own = {"optimizer": {"state": self.state.optimizer.state_dict()["state"]}}
        return serialize.pack(own, unnamed=f"other.rank{self._comm.rank}")

    def _writes(self, tensor: torch.Tensor) -> bool:
        return True  # No two ranks pack the same tensor.

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        def read(name: str) -> torch.Tensor | None:
            match = _OPTIMIZER_STATE.match(name)
            if match and name.startswith("optimizer.") and not self._partition.owns(int(match[1])):
                return None
            return _read_full(saved, name)

        return read

    def apply(self, saved: SavedState) -> None:
        by_index = saved["optimizer"]["state"].items()
        saved["optimizer"]["state"] = {i: each for i, each in by_index if self._partition.owns(i)}
        super().apply(saved)

    def synchronize(self, *, is_resumed: bool) -> None:
        super().synchronize(is_resumed=is_resumed)
        self._partition.install()


class ShardedLayout(Layout):
    """The parameters are DTensors, under FSDP2 or tensor parallel.

    No rank ever holds the full model: norms, digests and exports gather a few tensors at a time.
    """

    has_collective_passes = True
    _is_partitioned = True

    def run_model(self, call: str, work: Callable[[], T]) -> list[T]:
        """On a failure, also abort the model's collectives, where other ranks may be blocked."""
        try:
            return self.topology.one_per_dp_rank(self._results_of(call, work))
        except Exception:
            if not self._comm.all_have_failed:
                # A collective still waits for the failed rank, and would block the exit.
                self.topology.abort_collectives()
            reset_fsdp(self.state.modules().values())
            raise

    def _results_of(self, call: str, work: Callable[[], T]) -> list[T]:
        try:
            result = work()
        except ReportedError as reported:
            raise reported.__cause__ or reported from None
        except Exception as error:
            with self.topology.reporting_failure():
                self._comm.all_gather(call, None, error)
            raise
        return self._comm.all_gather(call, result)

    def agree_on_name(self, call: str, found: list[str]) -> str | None:
        return super().agree_on_name(call, max(self._comm.all_gather(call, found[:1])))

    def _total_norm(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """Take each norm of a gathered gradient: combining shards' norms rounds differently."""
        call = "Run.clip_grad_norm"
        self._comm.all_gather(call, None)  # Gloo would abort if a rank were in another call.
        gathered = enumerate(gather_each(self.topology, call, gradients, on_first=False))
        own = {n: torch.linalg.vector_norm(full) for n, full in gathered if full is not None}
        values = torch.stack([norm.double() for norm in own.values()]).tolist() if own else []
        by_number: dict[int, float] = {}
        for theirs in self._comm.all_gather(call, dict(zip(own, values, strict=True))):
            by_number |= theirs
        in_order = [by_number[number] for number in range(len(by_number))]
        device = gradients[0].device if gradients else None
        norms = torch.tensor(in_order, dtype=torch.float64, device=device)
        typed = [norm.to(g.dtype.to_real()) for norm, g in zip(norms, gradients, strict=True)]
        return torch.nn.utils.get_total_norm(typed, foreach=False)

    def model_digest(self) -> str:
        call, state, digest = "Run.digest", self.state.model.state_dict(), hashlib.sha256()
        self._comm.all_gather(call, None)
        dtensors = list(filter(is_dtensor, state.values()))
        gathered = gather_each(self.topology, call, dtensors, on_first=True)
        items = ((name, next(gathered) if is_dtensor(v) else v) for name, v in state.items())
        digests.update_with_list(digest.update, items, len(state))
        return self._comm.on_first(call, digest.hexdigest)

    def gradient_digest(self, gradients: Sequence[torch.Tensor | None]) -> str:
        """The digest is of sums of integers, so the ranks can add up those of their shards."""
        sums = [part for g in gradients if g is not None for part in self._own_integer_sums(g)]
        if sums and self._comm.size > 1:
            joined = torch.cat([part.long() for part in sums])
            work = dist.all_reduce(joined, group=self._comm.group_for(joined.device), async_op=True)
            self._comm.wait("Run.backward", work, joined.device.type)
            totals = torch.split(joined, [len(part) for part in sums])
            sums = [total.to(part.dtype) for total, part in zip(totals, sums, strict=True)]
        return digests.of_sums([gradient is not None for gradient in gradients], sums)

    def _own_integer_sums(self, gradient: torch.Tensor) -> list[torch.Tensor]:
        """Return the full gradient's `integer_sums`, counting only the elements of this rank."""
        box = box_of(gradient, self.topology.coordinate)
        sums = list(digests.integer_sums(local(gradient)))
        if not is_dtensor(gradient):
            return [torch.zeros_like(part) for part in sums] if box.is_replica else sums
        # The row sums lie along the first axis, and the column sums along the others.
        axes = [slice(0, 1), slice(1, None)] if gradient.ndim > 1 else [slice(None)]
        padded = []
        for part, axis in zip(sums, axes, strict=True):
            full = part.new_zeros(gradient.shape[axis])
            if box.owned_numel:
                full[box.slices[axis]] = part.view(box.sizes[axis])
            padded.append(full.reshape(-1))
        return padded

    def state_digests(self) -> dict[str, str]:
        parts = self.state.named_parts().items()
        return {name: digests.of_value(map_leaves(local, part)) for name, part in parts}

    def export(self, call: str, list_tensors: ListTensors, write: WriteTensors) -> None:
        tensors = list_tensors()
        self._comm.all_gather(call, None)
        gathered = gather_each(self.topology, call, list(tensors.values()), on_first=True)

        def write_or_send() -> None:
            try:
                if self._comm.rank == 0:
                    write(tensors, (full for full in gathered if full is not None))
            finally:
                for _ in gathered:  # Every rank must take part in all the collectives.
                    pass

        self._comm.on_all(call, write_or_send)

    def _reader(self, saved: SavedTensors) -> serialize.Fetch:
        """Shard each saved tensor like the live tensor of that name, or else like its parameter."""
        parameters = self.state.parameters()
        templates = serialize.pack(self.state.capture()).tensors
        templates |= {f"gradients.{name}": value for name, value in parameters.items()}
        for prefix, optimizer in self.state.optimizers():
            templates |= {f"{prefix}.state.{i}.": p for i, p in enumerate(parameters_of(optimizer))}

        def read(name: str) -> torch.Tensor:
            template = templates.get(name)
            if template is None and (match := _OPTIMIZER_STATE.match(name)):
                template = templates.get(match[0])
            if template is None and name.startswith("extras."):
                # A lazily built average has no live tensor: match a parameter by name suffix.
                endings = (name[dot.end() :] for dot in re.finditer(r"\.", name))
                template = next((parameters[each] for each in endings if each in parameters), None)
            if not is_dtensor(template) or tuple(template.shape) != saved.shape(name):
                return _read_full(saved, name)
            box = box_of(template, self.topology.coordinate)
            shard = saved.read(name, box.offsets, box.sizes)
            return sharded_like(template, shard.to(template.device))

        return read


def choose_layout(state: TrainingState, topology: Topology, shard_optimizer: bool) -> Layout:
    """Return the layout of a state that has passed `_checks.check_sharding`."""
    if state.has_dtensors():
        return ShardedLayout(state, topology)
    if shard_optimizer:
        return Zero1Layout(state, topology)
    return Layout(state, topology)


def _read_full(saved: SavedTensors, name: str) -> torch.Tensor:
    shape = saved.shape(name)
    return saved.read(name, (0,) * len(shape), shape)
