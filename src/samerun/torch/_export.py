"""A model's weights as one safetensors file."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file


def export(model: torch.nn.Module, path: Path) -> None:
    """Write the state dict, tied weights under each of their names. A failure leaves no file."""
    tensors = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"The model's {name!r} is not a dense tensor, which is all that safetensors holds. "
                "Use torch.save(model.state_dict(), path) for this model."
            )
        tensors[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        save_file(tensors, draft, metadata={"format": "pt"})
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}. Make room, or pass another path.") from error
    finally:
        draft.unlink(missing_ok=True)
