"""Checking that all ranks have the same data, model and arguments, and saying where they differ.

Each rank lists *facts*: named values, such as "the seed". The ranks compare digests of their facts,
and send the facts themselves only if the digests differ. Every function that takes a communicator
or a topology is a collective.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import torch

from samerun._errors import SampleError
from samerun._loader.core import LoaderCore
from samerun._loader.state import sampling_options
from samerun._loader.step import Step, details_of
from samerun._samples.batches import map_leaves
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import is_plain_tensor
from samerun.torch._tensors.shards import is_dtensor, local

Facts = Mapping[str, object]


def differences(ours: Facts, theirs: Facts, here: str, there: str) -> str:
    """Name the first few facts that differ, or return "" if none does.

    >>> differences({"seed": 1, "x": 0}, {"seed": 2, "x": 0}, "here", "there")
    'seed is 1 here and 2 there'
    """
    found = [
        f"{name} is {ours.get(name, 'absent')} {here} and {theirs.get(name, 'absent')} {there}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]
    more = f"; and {len(found) - 3:,} more" if len(found) > 3 else ""
    return "; ".join(found[:3]) + more


def disagreement(comm: Communicator, call: str, facts: Facts) -> str:
    """Describe, on every rank, how the ranks' facts differ. Return "" if they are equal."""
    if comm.size == 1:
        return ""
    odd = _first_differing_rank(comm.all_gather(call, digests.of_value(sorted(facts.items()))))
    if odd is None:
        return ""
    both = comm.all_gather(call, facts if comm.rank in (0, odd) else {})
    return differences(both[0], both[odd], "on rank 0", f"on rank {odd}")


def require(comm: Communicator, call: str, facts: Facts) -> None:
    if found := disagreement(comm, call, facts):
        raise ValueError(
            f"The ranks disagree in {call}: {found}. Give every rank the same data, seed, model "
            "and arguments; the loader gives each its own share."
        )


def loader_facts(loader: LoaderCore) -> dict[str, object]:
    order, cursor = loader.order, loader.cursor
    facts: dict[str, object] = {
        "the data's length": order.epoch_order.length,
        "the data's fingerprint": order.epoch_order.fingerprint,
    }
    if order.mixture is not None:
        for source in order.mixture.sources:
            data = f"{source.epoch_order.length:,} samples ({source.epoch_order.fingerprint})"
            facts[f"the source {source.name!r}"] = f"{data} of weight {source.weight}"
    blocks = order.epoch_order.blocks
    return facts | {
        "the seed": order.seed,
        "shuffle": order.shuffle,
        "global_batch_size": str(order.sizes),
        **{name: value or None for name, value in sampling_options(order).items()},
        "micro_batch_size": loader.micro_batch_size,
        "micro_batches_per_round": loader.per_round,
        "the blocks": blocks.digest if blocks else None,
        "last_batch": order.last_batch,
        "skip_steps": order.skips.pairs,
        "the loader's next step": cursor.committed,
        "the checksum of the loader's state": cursor.state_at(cursor.committed)["checksum"],
    }


def raw_digest(step: Step | None) -> str | None:
    """Return a digest of the raw items that this rank has read for a step of a `Stream`."""
    items = None if step is None else details_of(step).raw_items
    return None if items is None else digests.of_value(map_leaves(_contents, items))


def require_same_items(by_rank: list[str | None], where: str) -> None:
    """Raise unless `raw_digest` gave the same value on every rank."""
    if (odd := _first_differing_rank(by_rank)) is not None:
        raise ValueError(
            f"The Stream yields other raw items on rank {odd} than on rank 0, in {where}. If it "
            "shards itself by rank, remove that: the loader shards it, and twice would lose data. "
            "Otherwise sort its file listings, and seed any shuffle of its own."
        )


def model_facts(state: TrainingState) -> dict[str, object]:
    facts: dict[str, object] = dict(state.outline())
    for name, tensor in state.parameters().items():
        facts[f"the model's parameter {name}"] = "trainable" if tensor.requires_grad else "frozen"
    for number, group in enumerate(state.optimizer.param_groups):
        for key, value in group.items():
            if key != "params" and isinstance(value, int | float | tuple):
                facts[f"the optimizer's {key} in group {number}"] = repr(value)
    # Tensors do not show a dropout rate, an activation, or a module that was left in eval mode.
    for name, module in state.modules().items():
        # A user's `extra_repr` may print an address or a device, which would differ by rank.
        is_builtin = type(module).extra_repr.__module__.startswith("torch.nn.modules.")
        text = f"{type(module).__name__}({module.extra_repr() if is_builtin else ''})"
        mode = "" if module.training else " in eval mode"
        facts[f"the model's module {name}".strip()] = text + mode
    return facts


def require_same_samples(comm: Communicator, loader: LoaderCore, call: str = "Run()") -> None:
    """Compare one micro-batch across ranks: a wrapped data set's fingerprint ignores contents."""
    if comm.size == 1 or loader.order.kind == "stream":  # Every step compares a stream's items.
        return
    first = _first_micro_batch(loader)
    if len(set(comm.all_gather(call, first))) == 1:
        return
    # Read again: a transform with its own generator differs even on one rank, which is allowed.
    by_rank = comm.all_gather(call, first if first == _first_micro_batch(loader) else None)
    if None not in by_rank:
        odd = _first_differing_rank(by_rank)
        raise ValueError(
            f"The ranks disagree in {call}: the same samples of the data have other contents on "
            f"rank {odd} than on rank 0. Build the same data set on every rank: seed whatever "
            "generates or splits it, and sort file listings."
        )


def drift(topology: Topology, call: str, state: TrainingState) -> str:
    """Say how the ranks' copies of the model differ, or return "" if they do not."""
    if topology.comm.size == 1:
        return ""
    tensors = state.model.state_dict() | state.parameters()
    for name, module in state.extra_modules().items():
        tensors |= module.state_dict(prefix=f"{name}.")
    facts = {
        f"the digest of {name}": digests.of_tensors([value.detach()])
        for name, value in tensors.items()
        if is_plain_tensor(value)
    }
    return disagreement(topology.comm, call, facts) or _unequal_replicas(topology, call, tensors)


def _unequal_replicas(topology: Topology, call: str, tensors: Mapping[str, torch.Tensor]) -> str:
    """Name a DTensor of which two ranks hold the same shard, with different values."""
    mine = {}
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            mesh = tensor.device_mesh
            axes = [n for n, each in enumerate(tensor.placements) if not each.is_replicate()]
            if math.prod(map(mesh.size, axes)) < topology.comm.size:
                shard = tuple(map(mesh.get_local_rank, axes))
                mine[name, shard] = digests.of_tensors([local(tensor).detach()])
    seen: dict[object, tuple[int, str]] = {}
    for rank, theirs in enumerate(topology.comm.all_gather(call, mine)):
        for (name, shard), digest in theirs.items():
            first, expected = seen.setdefault((name, shard), (rank, digest))
            if digest != expected:
                return f"{name} has other values on rank {rank} than on rank {first}"
    return ""


def _first_differing_rank(by_rank: Sequence[str | None]) -> int | None:
    return next((rank for rank, digest in enumerate(by_rank) if digest != by_rank[0]), None)


def _first_micro_batch(loader: LoaderCore) -> str | None:
    try:
        return digests.of_value(loader.read_first_micro_batch())
    except SampleError:
        return None  # The step that needs these samples will raise the error.


def _contents(value: Any) -> object:
    """Unwrap a value that `digests.of_value` would otherwise hash by its type's name alone."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, date | time | timedelta | Decimal | range | UUID):
        return str(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, set | frozenset):
        return sorted(digests.of_value(map_leaves(_contents, member)) for member in value)
    if hasattr(type(value), "to_pylist"):  # Arrow
        return map_leaves(_contents, value.to_pylist())
    if isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
        return value
    return getattr(value, "__dict__", None) or value
