"""Frozen weights, which checkpoints share instead of writing them again.

Tensors that no optimizer trains go into files of their own, each named after a digest of what it
holds. If the previous checkpoint has an intact file of that name, the next one links to it. So
content decides, and a weight that changes after all is written again. Each checkpoint still copies
and hashes these tensors, and reads the files that it links to.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
import xxhash

from samerun.torch._state.training_state import TrainingState, parameters_of
from samerun.torch._tensors import digests
from samerun.torch._tensors.plain import is_plain_tensor
from samerun.torch._tensors.shards import Piece, local

# With less than this, a checkpoint keeps its own copy, which no damage to another can reach.
MIN_BYTES = 64 << 10
_LARGE_BYTES, _FILE_BYTES = 1 << 20, 64 << 20


def groups_of(state: TrainingState) -> list[list[str]]:
    """Name the untrained tensors of each module that has frozen weights, in groups.

    One change rewrites a whole file. So what may well change is kept apart from large weights: an
    averaged model from a teacher, buffers from parameters, and small tensors such as adapters.
    """
    state.reshard()
    held = (p for _, optimizer in state.optimizers() for p in parameters_of(optimizer))
    trained = {_address(p) for p in held if p.requires_grad}
    groups: dict[tuple[str, bool, bool], list[str]] = {}
    for prefix, module in {"model": state.model, **state.extra_modules()}.items():
        frozen = set(map(_address, module.parameters())) - trained
        if not frozen:
            continue
        for name, value in module.state_dict().items():
            if isinstance(value, torch.Tensor) and (address := _address(value)) not in trained:
                is_large = value.numel() * value.itemsize >= _LARGE_BYTES
                key = prefix, address in frozen, is_large
                groups.setdefault(key, []).append(f"{prefix}.{name}")
    return list(groups.values())


def plan_files(groups: list[list[str]], pieces: Mapping[str, Piece]) -> dict[str, list[list[str]]]:
    """Return what each of a rank's frozen files holds: for each tensor, all names that have it.

    Tied weights come under several names, and are stored once.
    """
    files = {}
    for group in groups:
        names = [name for name in group if name in pieces and pieces[name].data.numel()]
        if sum(pieces[name].data.nbytes for name in names) < MIN_BYTES:
            continue
        by_digest: dict[str, list[str]] = {}
        for name in names:
            by_digest.setdefault(digests.of_value(pieces[name].data), []).append(name)
        for held in _fill_files(by_digest, pieces):
            places = [
                (d, name, pieces[name].offsets) for d, equal in held.items() for name in equal
            ]
            key = xxhash.xxh3_128_hexdigest(repr(places).encode())
            files[f"frozen-{key}.distcp"] = list(held.values())
    return files


def _fill_files(
    by_digest: dict[str, list[str]], pieces: Mapping[str, Piece]
) -> Iterator[dict[str, list[str]]]:
    """Cut `by_digest` into consecutive parts of about `_FILE_BYTES`."""
    held, size = {}, 0
    for digest, names in by_digest.items():
        held[digest] = names
        size += pieces[names[0]].data.nbytes
        if size >= _FILE_BYTES:
            yield held
            held, size = {}, 0
    if held:
        yield held


def _address(tensor: torch.Tensor) -> int:
    """Return what a parameter has in common with its detached entry in a state dict."""
    data = local(tensor)
    return data.data_ptr() if is_plain_tensor(data) else id(tensor)
