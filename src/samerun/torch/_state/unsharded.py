"""Norms and digests of a sharded model, with the bits that the unsharded one gives."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from samerun.torch._comm.topology import Topology
from samerun.torch._tensors import digests
from samerun.torch._tensors.shards import assemble, box_of, is_split, local


def total_norm(topology: Topology, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """Norms that are combined from shards have other bits, so one rank takes each whole."""
    call = "Run.clip_grad_norm"
    topology.ranks.gather(call, None)  # Gloo would abort if a rank were in another call.
    norms = {
        number: torch.linalg.vector_norm(whole)
        for number, whole in enumerate(assemble(topology, call, gradients, on_first=False))
        if whole is not None
    }
    values = torch.stack([norm.double() for norm in norms.values()]).tolist() if norms else []
    found: dict[int, float] = {}
    for theirs in topology.ranks.gather(call, dict(zip(norms, values, strict=True))):
        found |= theirs
    device = gradients[0].device if gradients else None
    each = torch.tensor([found[n] for n in range(len(found))], dtype=torch.float64, device=device)
    typed = [norm.to(g.dtype.to_real()) for norm, g in zip(each, gradients, strict=True)]
    return torch.nn.utils.get_total_norm(typed, foreach=False)


def model_digest(topology: Topology, model: torch.nn.Module) -> str:
    """Return `_digests.of_model` on every rank. Rank 0 sees the tensors go by one at a time."""
    call, state, digest = "Run.digest", model.state_dict(), hashlib.sha256()
    topology.ranks.gather(call, None)
    wholes = assemble(topology, call, list(filter(is_split, state.values())), on_first=True)
    items = ((name, next(wholes) if is_split(value) else value) for name, value in state.items())
    digests.feed_items(digest.update, items, len(state))
    return topology.ranks.first(call, digest.hexdigest)


def gradient_digest(topology: Topology, gradients: Sequence[torch.Tensor | None]) -> str:
    """Return `_digests.of_tensors`. Its sums are of integers, so each rank can add its share."""
    parts = [p for g in gradients if g is not None for p in _placed_sums(topology, g)]
    sums: Sequence[torch.Tensor] = parts
    if parts and topology.ranks.size > 1:
        joined = torch.cat([part.long() for part in parts])
        work = dist.all_reduce(joined, group=topology.ranks.group_for(joined.device), async_op=True)
        topology.ranks.wait("Run.backward", work, joined.device.type)
        totals = torch.split(joined, [len(part) for part in parts])
        sums = [total.to(part.dtype) for total, part in zip(totals, parts, strict=True)]
    return digests.of_sums([gradient is not None for gradient in gradients], sums)


def _placed_sums(topology: Topology, gradient: torch.Tensor) -> list[torch.Tensor]:
    """Return this rank's terms of the whole tensor's sums, with zeros for the others' terms."""
    box = box_of(gradient, topology.place)
    sums = list(digests.integer_sums(local(gradient)))
    if not is_split(gradient):
        return [torch.zeros_like(part) for part in sums] if box.is_copy else sums
    axes = [slice(0, 1), slice(1, None)] if gradient.ndim > 1 else [slice(None)]
    placed = [part.new_zeros(gradient.shape[axis]) for part, axis in zip(sums, axes, strict=True)]
    for whole, part, axis in zip(placed, sums, axes, strict=True) if box.share else ():
        whole[box.slices[axis]] = part.view(box.sizes[axis])
    return [whole.reshape(-1) for whole in placed]
