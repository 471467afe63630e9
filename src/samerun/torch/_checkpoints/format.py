"""The files that hold a checkpoint's state, a stored format (docs/reference/stored-formats.md).

The tensors are in the format of `torch.distributed.checkpoint` (DCP), so DCP's tools open them. The
rest of the state is one pickle, which refers to the tensors by name. Each rank writes one file of
tensors, and others for frozen weights. Then rank 0 adds DCP's metadata, the pickle and the
manifest. Verify a checkpoint against its manifest before reading it, so that nothing damaged is
unpickled.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from samerun._compat import PortableUnpickler
from samerun._compat.torch.distributed import quiet_checkpoint_writer
from samerun._compat.torch.loading import load_tensor
from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.manifest import (
    FileRecord,
    RunFacts,
    find_damage,
    read_manifest,
    record_of,
    write_manifest,
)
from samerun._storage.atomic import link_or_copy, sync
from samerun.torch._tensors import mapped
from samerun.torch._tensors.shards import Piece

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import WriteItem
    from torch.distributed.checkpoint.storage import WriteResult

_METADATA = ".metadata"
_STRUCTURE = "structure.pickle"


def import_dcp() -> Any:
    """Return `torch.distributed.checkpoint`, which is slow to import and not every rank needs."""
    import torch.distributed.checkpoint as dcp

    quiet_checkpoint_writer()
    return dcp


def write_pieces(
    path: Path,
    rank: int,
    pieces: dict[str, Piece],
    frozen: Mapping[str, list[list[str]]],
    previous: Path | None,
) -> None:
    """Write one rank's tensors into the folder `path`, and their metadata for `finish` to merge.

    `frozen` is the result of `plan_files`. Those that `previous` has intact are linked from there.
    """
    write_result = import_dcp().storage.WriteResult
    items = {name: _write_item(name, piece) for name, piece in pieces.items()}
    files, places, damaged = _link_intact(previous, path, frozen)
    results: list[WriteResult] = []
    for file_name, tensors in frozen.items():
        if file_name not in files:
            written = _write_file(path, rank, [items[names[0]] for names in tensors], pieces)
            (path / written[0].storage_data.relative_path).rename(path / file_name)
            places |= {r.index: replace(r.storage_data, relative_path=file_name) for r in written}
            files[file_name] = _synced_record(path / file_name)
        if previous and file_name in damaged:
            _repair(previous / file_name, damaged[file_name], path / file_name)
        for names in tensors:  # All names of a tensor point to its one copy.
            place = places[items[names[0]].index]
            results += [write_result(items[name].index, place.length, place) for name in names]
    done = {result.index.fqn for result in results}
    results += _write_file(path, rank, [items[name] for name in items if name not in done], pieces)
    pieces.clear()  # Frees the copy of the state.
    files |= {file.name: _synced_record(file) for file in path.glob(f"__{rank}_*")}
    (path / f"{rank}.note").write_bytes(pickle.dumps((list(items.values()), results, files)))


def _write_file(
    path: Path, rank: int, items: list[WriteItem], pieces: Mapping[str, Piece]
) -> list[WriteResult]:
    dcp = import_dcp()
    writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)
    # DCP names a rank's file after the index of the rank's plan in this list.
    plan = writer.prepare_global_plan([dcp.SavePlan(items)] * (rank + 1))[rank]
    written = contextlib.ExitStack()  # Offloaded state is in memory one tensor at a time.

    def resolve_data(item: WriteItem) -> torch.Tensor:
        written.close()
        written.callback(mapped.release, data := pieces[item.index.fqn].data)
        return data

    try:
        with written:
            return list(writer.write_data(plan, SimpleNamespace(resolve_data=resolve_data)).value())
    except RuntimeError as error:
        # torch.save reports a full disk as a RuntimeError, raised while handling the OSError.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        raise (cause or error) from None


def _link_intact(
    previous: Path | None, path: Path, wanted: Collection[str]
) -> tuple[dict[str, FileRecord], dict[object, Any], dict[str, FileRecord]]:
    """Link files of `previous`. Return their records, their tensors' places, and damaged ones."""
    if not (previous and wanted) or isinstance(manifest := read_manifest(previous), str):
        return {}, {}, {}

    def is_intact(name: str) -> bool:
        with contextlib.suppress(OSError):
            return not find_damage(previous, {name: manifest["files"][name]})
        return False

    shared = {name: record for name, record in manifest["files"].items() if name in wanted}
    linked = {name: record for name, record in shared.items() if is_intact(name)}
    damaged = {name: record for name, record in shared.items() if name not in linked}
    if not (linked and is_intact(_METADATA)):
        return {}, {}, damaged
    for name in linked:
        link_or_copy(previous / name, path / name)
    return linked, _read_metadata(previous).storage_data, damaged


def _repair(damaged: Path, record: FileRecord, fresh: Path) -> None:
    """Overwrite a frozen file in place, which reaches every checkpoint that links to it."""
    outcome = "So is every earlier checkpoint that shares the file, but not the new one"
    with contextlib.suppress(OSError):
        if record_of(fresh) == record:
            shutil.copyfile(fresh, damaged)
            sync(damaged)
            outcome = "It has been repaired from the weights in memory"
    notify(f"{damaged} was found damaged. {outcome}. Check the disk.")


def _read_metadata(path: Path) -> Any:
    with (path / _METADATA).open("rb") as file:  # It holds a pickled `Path`.
        return PortableUnpickler(file).load()


def _synced_record(file: Path) -> FileRecord:
    sync(file)  # torch syncs some of its files before it has flushed them.
    return record_of(file)


def finish(
    path: Path, ranks: int, structure: bytes, facts: RunFacts, linked: Mapping[Path, FileRecord]
) -> None:
    """Complete a checkpoint whose ranks have written their pieces, and wait for the disk."""
    dcp = import_dcp()
    notes = []
    for rank in range(ranks):
        note = path / f"{rank}.note"
        notes.append(pickle.loads(note.read_bytes()))
        note.unlink()
    plans = [dcp.SavePlan(items) for items, _, _ in notes]
    _, metadata = dcp.default_planner.create_default_global_save_plan(plans)
    # DCP's tools then nest the tensors one level deep, as in state["model"]["head.weight"].
    metadata.planner_data = {n: tuple(n.split(".", 1)) for n in metadata.state_dict_metadata}
    dcp.FileSystemWriter(path).finish(metadata, [results for _, results, _ in notes])
    (path / _STRUCTURE).write_bytes(structure)
    files = {name: _synced_record(path / name) for name in (_METADATA, _STRUCTURE)}
    for _, _, ranks_files in notes:
        files |= ranks_files
    for file, record in linked.items():
        link_or_copy(file, path / file.name)
        files[file.name] = record
    write_manifest(path, facts, files)


class CheckpointReader:
    """Reads any box (a slice along each dimension) of any tensor of a verified checkpoint."""

    def __init__(self, path: Path) -> None:
        import_dcp()
        self._path, metadata = path, _read_metadata(path)
        self._entries = metadata.state_dict_metadata
        self._places = {(i.fqn, i.offset): place for i, place in metadata.storage_data.items()}
        self.structure = (path / _STRUCTURE).read_bytes()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].size)

    def read(self, name: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> torch.Tensor:
        entry = self._entries[name]
        box = torch.empty(sizes, dtype=entry.properties.dtype, device="cpu")
        for chunk in entry.chunks:  # what one rank wrote
            if chunk.offsets == offsets and chunk.sizes == sizes and box.numel():
                return box.copy_(load_tensor(self._bytes(name, offsets), box.dtype))
            sides = zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)
            shared = [(max(a, b), min(a + m, b + n)) for a, m, b, n in sides]
            if all(start < stop for start, stop in shared):
                stored = load_tensor(self._bytes(name, chunk.offsets), box.dtype)
                _part(box, offsets, shared).copy_(_part(stored, chunk.offsets, shared))
        return box

    def _bytes(self, name: str, offsets: tuple[int, ...]) -> bytearray:
        place = self._places[name, offsets]
        data, done = bytearray(place.length), 0
        with io.FileIO(f"{self._path}/{place.relative_path}") as file:
            while done < place.length:
                count = os.preadv(file.fileno(), [memoryview(data)[done:]], place.offset + done)
                if not count:
                    raise ResumeError(f"{file.name} was cut short while it was read. Start again.")
                done += count
        return data


def _part(box: torch.Tensor, offsets: Sequence[int], part: list[tuple[int, int]]) -> torch.Tensor:
    """Narrow a box that lies at `offsets` to a start and a stop in each of the tensor's axes."""
    return box[tuple(slice(a - at, b - at) for at, (a, b) in zip(offsets, part, strict=True))]


def _write_item(name: str, piece: Piece) -> WriteItem:
    dcp, offsets = import_dcp(), torch.Size(piece.offsets)
    chunk = dcp.ChunkStorageMetadata(offsets, piece.data.shape)
    properties = dcp.metadata.TensorProperties(dtype=piece.data.dtype)
    data = dcp.planner.TensorWriteData(chunk, properties, torch.Size(piece.shape))
    index = dcp.metadata.MetadataIndex(name, offsets)
    item: WriteItem = dcp.WriteItem(index, dcp.planner.WriteItemType.SHARD, tensor_data=data)
    return item
