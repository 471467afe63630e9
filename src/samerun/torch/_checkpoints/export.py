"""A model's weights as one safetensors file.

The safetensors library needs all tensors in memory at once, which a sharded model never has. So
this module writes the file one tensor at a time, and asks the library only for dtype names.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from samerun._storage.atomic import replacing
from samerun.torch._tensors.plain import as_bytes


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict, tied weights under each of their names, in the file's order."""
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"The model's {name!r} is not a dense tensor, which is all that safetensors holds. "
                "Use torch.save(model.state_dict(), path) for this model."
            )
    # The widest dtype first, so that each tensor starts at a multiple of its element size.
    return dict(sorted(state.items(), key=lambda item: -item[1].itemsize))


def write(
    path: Path, tensors: Mapping[str, torch.Tensor], full_tensors: Iterable[torch.Tensor]
) -> None:
    """Write the whole file or none of it.

    `tensors` give the names, dtypes and shapes, and may be DTensors. `full_tensors` give the data.
    """
    header = _header(tensors)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for tensor in full_tensors:
                file.write(as_bytes(tensor.detach().cpu()).numpy().data)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Make room, or pass another path."
        raise OSError(error.errno, message) from error


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        empty_file = save({"": torch.empty(0, dtype=tensor.dtype)})
        kind = json.loads(empty_file[8:])[""]["dtype"]
        stop = start + tensor.numel() * tensor.itemsize
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries).encode()
    return text + b" " * (-len(text) % 8)  # The tensors start at a multiple of 8.
