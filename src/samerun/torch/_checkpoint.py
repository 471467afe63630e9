"""Writing, verifying and reading one checkpoint. This is a stored format: see docs/formats.md.

The tensors are in `torch.distributed.checkpoint`'s format, so its tools open them. A manifest holds
the version, the position and a checksum of every other file. Nothing is unpickled before it has
passed its checksum.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import xxhash

from samerun._errors import ResumeError
from samerun.torch._state import Packed

_FORMAT = "samerun.checkpoint"
_VERSION = 1
_MANIFEST = "manifest.json"
_STRUCTURE = "structure.pickle"


class DamagedError(Exception):
    """Says what is wrong with a checkpoint's files."""


def write(path: Path, packed: Packed, facts: dict[str, Any]) -> None:
    """Fill the new folder `path`, and wait until it is on the disk."""
    path.mkdir()
    nested: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in packed.tensors.items():
        part, _, key = name.partition(".")
        nested.setdefault(part, {})[key] = tensor
    with _engine() as engine:
        engine.save(nested, storage_writer=engine.FileSystemWriter(path), no_dist=True)
    _write_file(path / _STRUCTURE, packed.structure)
    files = {file.name: _describe(file) for file in sorted(path.iterdir())}
    manifest = {"format": _FORMAT, "version": _VERSION, **facts, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
    _write_file(path / _MANIFEST, text.encode())
    sync_folder(path)


def verify(path: Path) -> dict[str, Any]:
    """Return the manifest of a checkpoint whose files are all as they were written."""
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{_MANIFEST} is missing") from None
    except (ValueError, RecursionError):
        raise DamagedError(f"{_MANIFEST} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise DamagedError(f"{_MANIFEST} is not that of a samerun checkpoint")
    if type(version := manifest.get("version")) is int and version > _VERSION:
        raise ResumeError(
            f"The checkpoint {path} has format version {version}, which is newer than the version "
            f"{_VERSION} that this samerun reads. Upgrade samerun, or move that checkpoint away."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise DamagedError(f"{_MANIFEST} does not match its checksum")
    for name, written in manifest["files"].items():
        if not (path / name).exists():
            raise DamagedError(f"{name} is missing")
        found = _describe(path / name)
        if found["size"] != written["size"]:
            raise DamagedError(f"{name} has {found['size']:,} bytes instead of {written['size']:,}")
        if found != written:
            raise DamagedError(f"{name} does not match its checksum")
    return manifest


def read(path: Path) -> Packed:
    """Return the contents of a verified checkpoint, on the CPU."""
    with _engine() as engine:
        reader = engine.FileSystemReader(path)
        tensors = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            for name, entry in reader.read_metadata().state_dict_metadata.items()
        }
        engine.load(tensors, storage_reader=reader, no_dist=True)
    return Packed((path / _STRUCTURE).read_bytes(), tensors)


def sync_folder(path: Path) -> None:
    """Wait until a folder's entries are on the disk, where the file system can tell."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Several network file systems refuse this on a folder.
    finally:
        os.close(descriptor)


@contextmanager
def _engine() -> Iterator[Any]:
    """Lend `torch.distributed.checkpoint`, with its failures turned back into plain errors."""
    # Slow to import, and only rank 0 needs it.
    import torch.distributed.checkpoint as engine
    from torch.distributed.checkpoint.api import CheckpointException

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield engine
        except CheckpointException as failure:
            error, _ = failure.failures[0]
            # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError):
                cause = cause.__context__
            raise (cause or error) from None


def _write_file(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _describe(path: Path) -> dict[str, Any]:
    digest, size = xxhash.xxh3_128(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return {"size": size, "xxh3_128": digest.hexdigest()}


def _checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
