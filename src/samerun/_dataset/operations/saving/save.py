"""`save`: shards that `read` and other libraries read.

No shard can be written before every column's type is known, and no sample is computed twice. So the
samples are first *staged* on disk, and the shards written from there, both in parallel. The cost is
room for a second, uncompressed copy until the folder appears.
"""

from __future__ import annotations

import errno
import functools
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from samerun._dataset.cache_key.key import CacheKey, cache_key
from samerun._dataset.operations.saving.folder import SaveFolder, written_whole
from samerun._dataset.operations.saving.rows import UnfitError
from samerun._dataset.operations.saving.staging import Frame, Staged, stage
from samerun._dataset.operations.saving.writer import SavedColumns, ShardWriter
from samerun._dataset.operations.scan import Chunk, check_workers, scan
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_choice
from samerun._order.seeds import Ids
from samerun._storage.paths import PathLike
from samerun._world import World

T = TypeVar("T")
_Shard = list[list[Frame]]  # its row groups

# Each format's module in this package, and its class. Only the one in use is imported.
WRITERS = {
    "parquet": "tables:ParquetWriter",
    "arrow": "tables:ArrowWriter",
    "tfrecord": "tfrecord:TfRecordWriter",
    "webdataset": "webdataset:WebDatasetWriter",
}

# A row group or a shard ends once it has this many rows, or this many bytes before encoding.
GROUP_LIMITS = 8192, 4 << 20
SHARD_LIMITS = 1 << 18, 128 << 20

# Raise it when staged files, the classes that they pickle, or shards change. Work that a killed
# call of another version left is then discarded unread.
WORK_VERSION = 2


def save(
    recipe: Recipe, directory: PathLike, format: str, overwrite: bool, workers: int | None
) -> None:
    check_choice("format", format, tuple(WRITERS))
    check_choice("overwrite", overwrite, (False, True))
    workers, folder = check_workers(workers), SaveFolder(directory)
    writer: ShardWriter = pkgutil.resolve_name(f"{__package__}.{WRITERS[format]}")()
    if not recipe.length:
        raise ValueError(
            "The data set is empty, so its columns are unknown and read() would refuse the "
            "shards. Check len(data) before saving."
        )
    versions = WORK_VERSION, pa.__version__, GROUP_LIMITS, SHARD_LIMITS
    key = cache_key("save", format, versions, recipe)
    # Finding this very data there is no error if another rank, or a call that this one waited
    # for, may have saved it.
    on_arrival, has_peers = folder.manifest(), World.detect().world_size > 1
    if has_peers and folder.holds(key):
        return
    with folder.locked():
        if (has_peers or folder.manifest() != on_arrival) and folder.holds(key):
            return
        try:
            folder.check_replaceable(overwrite)
        except FileExistsError as error:
            if has_peers and folder.manifest():
                error.add_note(_unlike_other_ranks(key))
            raise
        try:
            staged = stage(recipe, folder, writer, key, workers)
            key.note_side_effects()
            shards = _write_shards(staged, folder, writer, workers)
            folder.publish(shards, key, staged.inputs, overwrite)
        except UnfitError:
            folder.discard_work()
            raise
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise OSError(
                error.errno,
                f"There is no room to save {folder.path} ({error.strerror}). Saving needs room for "
                "the shards and an uncompressed copy. Make room and repeat the call, which "
                f"continues, or delete {folder.work}.",
            ) from None


def _unlike_other_ranks(key: CacheKey) -> str:
    reason = "its functions, values or input files differ from this rank's"
    if key.failure:
        reason = f"this data cannot be compared with it ({key.failure})"
    return f"If another rank has just saved it, {reason}. Call save() on one rank only."


def _write_shards(
    staged: Staged, folder: SaveFolder, writer: ShardWriter, workers: int | None
) -> list[Path]:
    """Write the shards that an earlier call has not, and return the paths of all."""
    groups = _grouped(staged.frames, GROUP_LIMITS, lambda frame: [frame])
    shards = _grouped(groups, SHARD_LIMITS, lambda group: group)
    digits = max(5, len(str(len(shards))))
    paths = [folder.new / f"part-{i:0{digits}}.{writer.suffix}" for i in range(len(shards))]
    folder.new.mkdir(exist_ok=True)
    left = [(path, shard) for path, shard in zip(paths, shards, strict=True) if not path.exists()]
    chunks = (Chunk(np.arange(*_id_range(shard)), (path, shard)) for path, shard in left)
    work = functools.partial(_write_shard, writer, staged.columns, folder.work)
    total = sum(len(range(*_id_range(shard))) for _, shard in left)
    workers = workers if len(left) > 1 else 0
    for _ in scan(work, chunks, workers=workers, what="save(), writing", total=total):
        pass
    return paths


def _grouped(
    items: list[T], limits: tuple[int, int], frames_of: Callable[[T], list[Frame]]
) -> list[list[T]]:
    """Group consecutive items. A group ends once its frames reach the limit of rows or bytes."""
    groups: list[list[T]] = []
    most_rows, most_bytes = rows, size = limits
    for item in items:
        if rows >= most_rows or size >= most_bytes:
            groups.append([])
            rows = size = 0
        groups[-1].append(item)
        rows += sum(frame.rows for frame in frames_of(item))
        size += sum(frame.size for frame in frames_of(item))
    return groups


def _id_range(shard: _Shard) -> tuple[int, int]:
    first, last = shard[0][0], shard[-1][-1]
    return first.first_id, last.first_id + last.rows


def _write_shard(
    writer: ShardWriter, columns: SavedColumns, work: Path, ids: Ids, path: Path, shard: _Shard
) -> None:
    groups = ([row for frame in group for row in frame.load(work)] for group in shard)
    with written_whole(path, work) as file:
        writer.write(file, groups, columns, int(ids[0]))
