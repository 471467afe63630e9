"""Making sure that all ranks run the same run, and telling them when they do not."""

from __future__ import annotations

import datetime
import decimal
import os
import uuid
from collections.abc import Mapping
from typing import Any

import torch

from samerun._errors import SampleError
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._samples.batches import map_leaves
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors import digests as _digests
from samerun.torch._tensors.serialize import is_plain_tensor
from samerun.torch._tensors.shards import box_of, is_split, local

_CALL = "Run()"
_TOLD_BY_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    range,
    uuid.UUID,
)


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], here: str, there: str) -> str:
    """Name the first few facts that differ.

    >>> differences({"seed": 1, "x": 0}, {"seed": 2, "x": 0}, "here", "there")
    'seed is 1 here and 2 there'
    """
    found = [
        f"{name} is {ours.get(name, 'absent')} {here} and {theirs.get(name, 'absent')} {there}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]
    return "; ".join(found[:3]) + (f"; and {len(found) - 3:,} more" if len(found) > 3 else "")


def disagreement(comm: Communicator, call: str, facts: Mapping[str, Any]) -> str:
    """Say, on every rank, where the ranks' facts differ. Only digests travel if they do not."""
    if comm.size == 1:
        return ""
    digests = comm.all_gather(call, _digests.of_value(sorted(facts.items())))
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return ""
    both = comm.all_gather(call, facts if comm.rank in (0, odd) else {})
    return differences(both[0], both[odd], "on rank 0", f"on rank {odd}")


def require(comm: Communicator, call: str, facts: Mapping[str, Any]) -> None:
    if found := disagreement(comm, call, facts):
        raise ValueError(
            f"The ranks disagree in {call}: {found}. Give every rank the same data, seed, model "
            "and arguments; the loader does the sharing out."
        )


def loader_facts(loader: Loader) -> dict[str, Any]:
    order, sources = loader._order, {}
    for strand in order.mixture.strands if order.mixture else ():
        course = strand.course
        sources[f"the source {strand.name!r}"] = (
            f"{course.length:,} samples ({course.fingerprint}) of weight {strand.weight}"
        )
    return {
        "the data's length": order.course.length,
        "the data's fingerprint": order.course.fingerprint,
        **sources,
        "the seed": order.seed,
        "shuffle": order.shuffle,
        "global_batch_size": order.global_batch_size,
        "micro_batch_size": loader._schedule.micro_batch_size,
        "micro_batches_per_round": loader._schedule.per_round,
        "the blocks": order.course.blocks and order.course.blocks.digest,
        "last_batch": order.last_batch,
        "skip_steps": order.skips.pairs,
        "the loader's next step": loader._committed,
        "the checksum of the loader's state": loader._state_at(loader._committed)["checksum"],
    }


def raw_digest(step: Step | None) -> str | None:
    """Return a digest of the raw items that this rank has read for a step of a `Stream`."""
    if step is None or step._raw_items is None:
        return None
    return _digests.of_value(map_leaves(_contents, step._raw_items))


def require_same_items(digests: list[str | None], where: str) -> None:
    if odd := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), 0):
        raise ValueError(
            f"The Stream yields other raw items on rank {odd} than on rank 0, in {where}. If it "
            "shards itself by rank, remove that: the loader shards it, and twice would lose data. "
            "Otherwise sort its file listings, and seed any shuffle of its own."
        )


def model_facts(state: TrainingState) -> dict[str, Any]:
    frozen = {
        f"the model's parameter {name}": "trainable" if parameter.requires_grad else "frozen"
        for name, parameter in state.parameters().items()
    }
    groups = [{**group, "params": None} for group in state.optimizer.param_groups]
    settings = {
        f"the optimizer's {key} in group {number}": repr(value)
        for number, group in enumerate(groups)
        for key, value in group.items()
        if isinstance(value, int | float | tuple)
    }
    # Tensors do not show a dropout rate, an activation, or a module that was left in eval mode.
    modules = {
        f"the model's module {name}".strip(): (
            f"{type(module).__name__}({module.extra_repr() if _is_stock(module) else ''})"
            f"{'' if module.training else ' in eval mode'}"
        )
        for name, module in state.modules().items()
    }
    return state.outline() | frozen | settings | modules


def require_same_samples(comm: Communicator, loader: Loader) -> None:
    """Compare one micro-batch. A wrapped object's fingerprint says nothing of its contents."""
    if comm.size == 1 or loader._order.kind == "stream":  # Its items are compared in every step.
        return
    first = _first_micro_batch(loader)
    if len(set(comm.all_gather(_CALL, first))) == 1:
        return
    # A transform with a generator of its own differs from itself, and is outside the promise.
    digests = comm.all_gather(_CALL, first if first == _first_micro_batch(loader) else None)
    if None not in digests:
        odd = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        raise ValueError(
            f"The ranks disagree in {_CALL}: the same samples of the data have other contents on "
            f"rank {odd} than on rank 0. Build the same data set on every rank: seed whatever "
            "generates or splits it, and sort file listings."
        )


def drift(topology: Topology, call: str, state: TrainingState) -> str:
    """Say how the ranks' models differ, or nothing while they are one model."""
    if (comm := topology.comm).size == 1:
        return ""
    tensors = state.model.state_dict() | state.parameters()
    for name, extra in state.extras.items():
        if isinstance(extra, torch.nn.Module):
            tensors |= extra.state_dict(prefix=f"extras.{name}.")
    digests = {
        f"the digest of {name}": _digests.of_tensors([value.detach()])
        for name, value in tensors.items()
        if is_plain_tensor(value)
    }
    return disagreement(comm, call, digests) or _unequal_copies(topology, call, tensors)


def _unequal_copies(topology: Topology, call: str, tensors: Mapping[str, Any]) -> str:
    """Name a part of a sharded tensor that two ranks hold with different values."""
    if "tp" not in topology.groups:
        return ""
    last = topology.coordinates[-1]  # If any rank holds a copy, this one does.
    copied = {n: t for n, t in tensors.items() if is_split(t) and box_of(t, last).is_copy}
    mine = [_digests.of_tensors([local(tensor).detach()]) for tensor in copied.values()]
    seen: dict[object, tuple[int, str]] = {}
    for rank, theirs in enumerate(topology.comm.all_gather(call, mine)):
        for (name, tensor), digest in zip(copied.items(), theirs, strict=True):
            part = name, *box_of(tensor, topology.coordinates[rank])[:2]
            first, expected = seen.setdefault(part, (rank, digest))
            if digest != expected:
                return f"{name} has other values on rank {rank} than on rank {first}"
    return ""


def _first_micro_batch(loader: Loader) -> str | None:
    try:
        return _digests.of_value(loader._read_first_micro_batch())
    except SampleError:
        return None  # The step that needs these samples will say so.


def _contents(value: Any) -> Any:
    """Open up a value that a digest would know by its type alone."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, _TOLD_BY_TEXT):
        return str(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, set | frozenset):
        return sorted(_digests.of_value(map_leaves(_contents, member)) for member in value)
    if hasattr(type(value), "to_pylist"):  # Arrow
        return map_leaves(_contents, value.to_pylist())
    if isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
        return value
    return getattr(value, "__dict__", None) or value


def _is_stock(module: torch.nn.Module) -> bool:
    """Say whether a module describes itself without an address or a device index."""
    return type(module).extra_repr.__module__.startswith("torch.nn.modules.")
