"""`Dataset.save`: shards that `read` and other libraries read.

No shard can be written before every column's type is known, and no sample is computed twice. So the
samples are first *staged* on disk, and the shards written from there, both in parallel. The cost is
room for a second, uncompressed copy until the folder appears. To add a format, write a `Writer` and
give it a line in `FORMATS`.
"""

from __future__ import annotations

import errno
import functools
import importlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from samerun._dataset.cache_key.key import Identity, identity
from samerun._dataset.dataset import Dataset
from samerun._dataset.operations.saving import staging
from samerun._dataset.operations.saving.folder import Folder, written_whole
from samerun._dataset.operations.saving.rows import UnfitError
from samerun._dataset.operations.saving.staging import Frame
from samerun._dataset.operations.saving.writer import Columns, Writer
from samerun._dataset.operations.scan import Chunk, check_workers, scan_chunks
from samerun._errors import check_choice
from samerun._order.seeds import Ids
from samerun._storage.paths import PathLike
from samerun._world import World

FORMATS = {
    "parquet": "Parquet",
    "arrow": "Arrow",
    "tfrecord": "TfRecord",
    "webdataset": "WebDataset",
}

# A group or a shard ends once it has this many rows, or this many bytes before encoding.
GROUP_LIMITS = 8192, 4 << 20
SHARD_LIMITS = 1 << 18, 128 << 20

_WORK_VERSION = 1  # Raise it when pieces or shards change, so that older work is not continued.


def save(
    data: Dataset, directory: PathLike, format: str, overwrite: bool, workers: int | None
) -> None:
    check_choice("format", format, tuple(FORMATS))
    check_choice("overwrite", overwrite, (False, True))
    workers, folder = check_workers(workers), Folder(directory)
    writer: Writer = getattr(importlib.import_module(f"{__package__}.{format}"), FORMATS[format])()
    if not len(data):
        raise ValueError(
            "The data set is empty, so its columns are unknown and read() would refuse the "
            "shards. Check len(data) before saving."
        )
    releases = _WORK_VERSION, pa.__version__, GROUP_LIMITS, SHARD_LIMITS
    key = identity("save", format, releases, data)
    # A folder that holds this very data is another rank's work, or else an earlier call's.
    on_arrival, has_peers = folder.marker(), World.detect().world_size > 1
    if has_peers and folder.holds(key):
        return
    with folder.locked():
        if (has_peers or folder.marker() != on_arrival) and folder.holds(key):
            return
        try:
            folder.check_replaceable(overwrite)
        except FileExistsError as error:
            if has_peers and folder.marker():
                error.add_note(_unlike_other_ranks(key))
            raise
        try:
            _write(data, folder, writer, key, overwrite, workers)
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


def _unlike_other_ranks(key: Identity) -> str:
    reason = "its functions, values or input files differ from this rank's"
    if key.obstacle:
        reason = f"this data cannot be compared with it ({key.obstacle})"
    return f"If another rank has just saved it, {reason}. Call save() on one rank only."


def _write(
    data: Dataset,
    folder: Folder,
    writer: Writer,
    key: Identity,
    overwrite: bool,
    workers: int | None,
) -> None:
    staged = staging.stage(data, folder, writer, key, workers)
    key.allow_for_effects()
    groups = _cut([[frame] for frame in staged.frames], GROUP_LIMITS)
    shards = _cut([[frame for [frame] in group] for group in groups], SHARD_LIMITS)
    width = max(5, len(str(len(shards))))
    paths = [folder.new / f"part-{i:0{width}}.{writer.suffix}" for i in range(len(shards))]
    folder.new.mkdir(exist_ok=True)
    left = [(path, shard) for path, shard in zip(paths, shards, strict=True) if not path.exists()]
    chunks = (Chunk(np.arange(*_span(shard)), (path, shard)) for path, shard in left)
    work = functools.partial(_write_shard, writer, staged.columns, folder.work)
    total = sum(len(range(*_span(shard))) for _, shard in left)
    if len(left) < 2:
        workers = 0
    for _ in scan_chunks(work, chunks, workers=workers, what="save(), writing", total=total):
        pass
    folder.publish(paths, key, staged.inputs, overwrite)


def _cut(runs: list[list[Frame]], limits: tuple[int, int]) -> list[list[list[Frame]]]:
    """Gather consecutive runs of frames until each gathering reaches a limit."""
    gathered: list[list[list[Frame]]] = []
    rows, size = limits
    for run in runs:
        if rows >= limits[0] or size >= limits[1]:
            gathered.append([])
            rows = size = 0
        gathered[-1].append(run)
        rows += sum(frame.rows for frame in run)
        size += sum(frame.size for frame in run)
    return gathered


def _span(shard: list[list[Frame]]) -> tuple[int, int]:
    return shard[0][0].first, shard[-1][-1].first + shard[-1][-1].rows


def _write_shard(
    writer: Writer, columns: Columns, work: Path, ids: Ids, path: Path, shard: list[list[Frame]]
) -> None:
    groups = ([row for frame in group for row in frame.load(work)] for group in shard)
    with written_whole(path, work) as file:
        writer.write(file, groups, columns, int(ids[0]))
