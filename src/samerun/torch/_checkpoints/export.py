"""A module's weights as one safetensors file.

The safetensors library needs all tensors in memory at once, which a sharded model never has. So
this module writes the file one tensor at a time, and asks the library only for dtype names.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from samerun._compat.torch.core import uncompiled
from samerun._errors import show
from samerun._storage.atomic import replacing
from samerun.torch._state.training_state import TrainingState
from samerun.torch._tensors.plain import as_bytes


def find(state: TrainingState, module: object) -> tuple[str, torch.nn.Module]:
    """Return a module of the run, ready to be read, with its name. None stands for the model."""
    wanted = state.model if module is None else uncompiled(module)
    if not isinstance(wanted, torch.nn.Module):
        raise TypeError(f"module={show(module)} cannot be exported. Pass a torch.nn.Module.")
    owners: dict[str, object] = {"model": state.model, **state.extra_modules()}
    for name, extra in state.extras.items():  # An averager of the user's own may hold its module.
        owners |= {f"extras.{name}.{k}": v for k, v in getattr(extra, "__dict__", {}).items()}
    for prefix, owner in owners.items():
        if isinstance(owner, torch.nn.Module):
            for name, each in owner.named_modules(prefix=prefix):
                if each is wanted:
                    state.reshard()
                    return name, wanted
    raise ValueError(
        f"The {type(wanted).__name__} to export is not part of this run, so its weights may differ "
        "by rank, and a resume does not restore them. Pass the model, an extra or a submodule of "
        "either, or add this module to extras."
    )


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
