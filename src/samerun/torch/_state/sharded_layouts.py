"""The layouts in which no rank holds the whole training state, and the choice among all layouts."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from samerun._compat.torch.distributed import reset_fsdp
from samerun._samples.batches import map_leaves
from samerun.torch._comm.topology import Topology
from samerun.torch._state.layout import (
    Layout,
    ListTensors,
    ReportedError,
    SavedTensors,
    WriteTensors,
    read_full,
)
from samerun.torch._state.training_state import (
    SavedState,
    TrainingState,
    parameters_of,
)
from samerun.torch._state.zero1 import Zero1Partition, installed_partition
from samerun.torch._tensors import digests, serialize
from samerun.torch._tensors.gathering import Gatherer
from samerun.torch._tensors.serialize import Packed
from samerun.torch._tensors.shards import (
    box_of,
    is_dtensor,
    local,
    sharded_like,
)

T = TypeVar("T")

_OPTIMIZER_STATE = re.compile(r".*\.state\.(\d+)\.")  # The number is a parameter's index.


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
            return read_full(saved, name)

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

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        super().__init__(state, topology)
        self._gatherer = Gatherer(topology)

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
            if hasattr(error, "caused_by_another_rank"):
                self.topology.abort_collectives()  # At once: a ring of replicas fails one by one.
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
        gathered = enumerate(self._gatherer.each(call, gradients, on_first=False))
        own = {n: torch.linalg.vector_norm(full) for n, full in gathered if full is not None}
        values = torch.stack(list(own.values())).tolist() if own else []
        by_number: dict[int, float] = {}
        for theirs in self._comm.all_gather(call, dict(zip(own, values, strict=True))):
            by_number |= theirs
        in_order = [by_number[number] for number in range(len(by_number))]
        dtypes = [gradient.dtype for gradient in gradients]
        device = gradients[0].device if gradients else None
        norms = torch.tensor(in_order, dtype=torch.float64, device=device)
        if len(set(dtypes)) == 1:
            total: torch.Tensor = torch.linalg.vector_norm(norms.to(dtypes[0].to_real()))
            return total
        typed = [norm.to(dtype.to_real()) for norm, dtype in zip(norms, dtypes, strict=True)]
        return torch.nn.utils.get_total_norm(typed, foreach=False)  # It groups them by dtype.

    def model_digest(self) -> str:
        call, state, digest = "Run.digest", self.state.model.state_dict(), hashlib.sha256()
        self._comm.all_gather(call, None)
        dtensors = list(filter(is_dtensor, state.values()))
        gathered = self._gatherer.each(call, dtensors, on_first=True)
        items = ((name, next(gathered) if is_dtensor(v) else v) for name, v in state.items())
        digests.update_with_list(digest.update, items, len(state))
        return self._comm.on_first(call, digest.hexdigest)

    def gradient_digest(self, gradients: Sequence[torch.Tensor | None]) -> Callable[[], str]:
        """The digest is of sums of integers, so the ranks can add up those of their shards."""
        if self.topology.coordinate.replica > 0:
            return str
        sums = [part for g in gradients if g is not None for part in self._own_integer_sums(g)]
        groups = [
            g for name, g in self.topology.groups.items() if name != "replica" and g.size() > 1
        ]
        if sums and groups:
            joined = torch.cat(sums).long()
            for group in groups:
                work = dist.all_reduce(joined, group=group, async_op=True)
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
        gathered = self._gatherer.each(call, list(tensors.values()), on_first=True)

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
                return read_full(saved, name)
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
