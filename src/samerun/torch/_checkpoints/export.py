"""A model's weights as one safetensors file.

The library writes only tensors that are all in memory at once, which a sharded model's never are.
So it is asked for each type's name, and the file is then written a tensor at a time.
"""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from samerun.torch._tensors.digests import as_bytes


def tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict, tied weights under each of their names, in the file's order."""
    for name, value in (state := model.state_dict()).items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"The model's {name!r} is not a dense tensor, which is all that safetensors holds. "
                "Use torch.save(model.state_dict(), path) for this model."
            )
    # The widest first, so that each starts at a multiple of its element size.
    return dict(sorted(state.items(), key=lambda item: -item[1].itemsize))


def write(path: Path, forms: Mapping[str, torch.Tensor], wholes: Iterable[Any]) -> None:
    """Write whole tensors that have the names, types and shapes of `forms`, or else no file."""
    header, draft = _header(forms), path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for tensor in wholes:
                file.write(as_bytes(tensor.detach().cpu()).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Make room, or pass another path."
        raise OSError(error.errno, message) from error
    finally:
        if draft.exists():
            draft.unlink()


def _header(forms: Mapping[str, torch.Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in forms.items():
        kind = json.loads(save({"": torch.empty(0, dtype=tensor.dtype)})[8:])[""]["dtype"]
        stop = start + tensor.numel() * tensor.itemsize
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(entries).encode()
    return text + b" " * (-len(text) % 8)
