"""Writing, verifying and reading one checkpoint. This is a stored format: see docs/formats.md.

The tensors are in `torch.distributed.checkpoint`'s format, so its tools open them. A manifest holds
the version, the position and a checksum of every other file. Nothing is unpickled before it has
passed its checksum.
"""

from __future__ import annotations

import json
import os
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import xxhash

from samerun._compat import PortableUnpickler, exists
from samerun._compat.torch import quiet_checkpoint_writer
from samerun._errors import ResumeError

_FORMAT = "samerun.checkpoint"
_VERSION = 1
_MANIFEST = "manifest.json"
_STRUCTURE = "structure.pickle"


class DamagedError(Exception):
    """Says what is wrong with a checkpoint's files."""


class Piece(NamedTuple):
    """A tensor, or the part of one that this rank writes."""

    data: torch.Tensor
    shape: tuple[int, ...]
    offsets: tuple[int, ...]


def import_engine() -> Any:
    """Return `torch.distributed.checkpoint`, which is slow to import and not every rank needs."""
    import torch.distributed.checkpoint as engine

    quiet_checkpoint_writer()
    return engine


def write_pieces(path: Path, rank: int, pieces: dict[str, Piece]) -> None:
    """Write one rank's file into the folder `path`, and a note of it for `finish`."""
    engine = import_engine()
    items = [_write_item(name, piece) for name, piece in pieces.items()]
    writer = engine.FileSystemWriter(path, per_thread_copy_ahead=0)
    plan = writer.prepare_global_plan([engine.SavePlan(items)] * (rank + 1))[rank]
    source = SimpleNamespace(resolve_data=lambda item: pieces[item.index.fqn].data)
    try:
        results = writer.write_data(plan, source).value()
    except RuntimeError as error:
        # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise (cause or error) from None
    pieces.clear()
    files = {}
    for file in path.glob(f"__{rank}_*"):
        _sync_file(file)
        files[file.name] = _describe(file)
    (path / f"{rank}.note").write_bytes(pickle.dumps((items, results, files)))


def finish(path: Path, ranks: int, structure: bytes, facts: dict[str, Any]) -> None:
    """Complete a checkpoint whose ranks have written their pieces, and wait for the disk."""
    engine, notes = import_engine(), []
    for note in (path / f"{rank}.note" for rank in range(ranks)):
        notes.append(pickle.loads(note.read_bytes()))
        note.unlink()
    plans = [engine.SavePlan(items) for items, _, _ in notes]
    _, metadata = engine.default_planner.create_default_global_save_plan(plans)
    metadata.planner_data = {n: tuple(n.split(".", 1)) for n in metadata.state_dict_metadata}
    engine.FileSystemWriter(path).finish(metadata, [results for _, results, _ in notes])
    _sync_file(path / ".metadata")
    _write_file(path / _STRUCTURE, structure)
    files = {name: _describe(path / name) for name in (".metadata", _STRUCTURE)}
    for _, _, theirs in notes:
        files |= theirs
    manifest = {"format": _FORMAT, "version": _VERSION, **facts, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
    _write_file(path / _MANIFEST, text.encode())
    sync_folder(path)


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a checkpoint's manifest, if that is as it was written."""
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
    return manifest


def damage_in(file: Path, written: dict[str, Any]) -> str | None:
    """Say how a file differs from its entry in the manifest, if it does."""
    if not exists(file):
        return f"{file.name} is missing"
    if (size := file.stat().st_size) != written["size"]:
        return f"{file.name} has {size:,} bytes instead of {written['size']:,}"
    return None if _describe(file) == written else f"{file.name} does not match its checksum"


class Contents:
    """A verified checkpoint, of which any box of any tensor can be read."""

    def __init__(self, path: Path) -> None:
        self._reader = import_engine().FileSystemReader(path)
        with (path / ".metadata").open("rb") as file:  # torch notes the folder's path in it.
            metadata = PortableUnpickler(file).load()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._entries = metadata.state_dict_metadata
        self.structure = (path / _STRUCTURE).read_bytes()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].size)

    def read(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor:
        engine, entry = import_engine(), self._entries[name]
        box = torch.empty(sizes, dtype=entry.properties.dtype, device="cpu")

        def place(item: Any) -> torch.Tensor:
            pairs = zip(item.dest_offsets, item.lengths, strict=True)
            return box[tuple(slice(start, start + length) for start, length in pairs)]

        chunk = engine.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        items = engine.planner_helpers.create_read_items_for_chunk_list(name, entry, [chunk])
        target = SimpleNamespace(resolve_tensor=place, commit_tensor=lambda *_: None)
        self._reader.read_data(engine.LoadPlan(items if box.numel() else []), target).wait()
        return box


def sync_folder(path: Path) -> None:
    """Wait until a folder's entries are on the disk, where the file system can tell."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        pass  # Several network file systems refuse this on a folder.
    finally:
        os.close(descriptor)


def _write_item(name: str, piece: Piece) -> Any:
    engine, offsets = import_engine(), torch.Size(piece.offsets)
    chunk = engine.ChunkStorageMetadata(offsets, piece.data.shape)
    properties = engine.metadata.TensorProperties(dtype=piece.data.dtype)
    data = engine.planner.TensorWriteData(chunk, properties, torch.Size(piece.shape))
    index = engine.metadata.MetadataIndex(name, offsets)
    return engine.WriteItem(index, engine.planner.WriteItemType.SHARD, tensor_data=data)


def _write_file(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_file(path: Path) -> None:
    """torch syncs some of its files before it has flushed them."""
    with path.open("r+b") as file:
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
