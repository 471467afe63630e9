"""`save`: shards that `read` and other libraries read.

No shard can be written before every column's type is known, and no sample is computed twice. So the
samples are first *staged* on disk, and the shards written from there, both in parallel. The cost is
room for a second, uncompressed copy until the folder appears.

A killed save continues from the staged files. Each covers a range of ids: *frames* of pickled rows,
then a summary. Their sizes depend on the data alone, and their folder is private to the user.
"""

from __future__ import annotations

import errno
import functools
import mmap
import pickle
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from samerun._dataset.cache_key.key import CacheKey, cache_key
from samerun._dataset.operations.saving.folder import SaveFolder, written_whole
from samerun._dataset.operations.saving.rows import (
    Row,
    UnfitError,
    as_row,
    size_of,
    with_inherited_nulls,
)
from samerun._dataset.operations.saving.writer import SavedColumns, ShardWriter
from samerun._dataset.operations.scan import Chunk, check_workers, chunks_of, scan
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.recipe.reader import read_samples
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_choice
from samerun._order.seeds import Ids
from samerun._sources.files.schema import LABEL
from samerun._sources.files.source import FileSource
from samerun._storage.cache.inputs import Inputs, watching
from samerun._storage.paths import PathLike
from samerun._storage.trailer import split_trailer, trailer
from samerun._world import World

T = TypeVar("T")

# Each format's module in this package, and its class. Only the one in use is imported.
WRITERS = {
    "parquet": "writer:ParquetWriter",
    "arrow": "writer:ArrowWriter",
    "tfrecord": "tfrecord:TfRecordWriter",
    "webdataset": "webdataset:WebDatasetWriter",
}

# A row group or a shard ends once it has this many rows, or this many bytes before encoding.
GROUP_LIMITS = 8192, 4 << 20
SHARD_LIMITS = 1 << 18, 128 << 20

# Raise it when staged files, the classes that they pickle, or shards change. Work that a killed
# call of another version left is then discarded unread.
WORK_VERSION = 2
_LEAST_FILES, _MOST_FILE_ROWS = 32, 4096
_FIRST_FRAME_ROWS, _MOST_FRAME_ROWS, _FRAME_BYTES = 4, 256, 1 << 20
_HEADER = "named.json"  # the cache key of the save, and the files that the key names


class Frame(NamedTuple):
    file_name: str
    offset: int
    first_id: int
    rows: int
    size: int

    def load(self, work: Path) -> list[Row]:
        with open(work / self.file_name, "rb") as file:
            file.seek(self.offset)
            rows: list[Row] = pickle.load(file)
        return rows


class Staged(NamedTuple):
    frames: list[Frame]
    columns: SavedColumns
    inputs: Inputs  # the files that the transforms used


_Shard = list[list[Frame]]  # its row groups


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
    # The folder may already hold this very data, saved by another rank or by a call that held the
    # lock. That is no error.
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
                reason = "its functions, values or input files differ from this rank's"
                if key.failure:
                    reason = f"this data cannot be compared with it ({key.failure})"
                advice = "Call save() on one rank only."
                error.add_note(f"If another rank has just saved it, {reason}. {advice}")
            raise
        try:
            staged = _stage(recipe, folder, writer, key, workers)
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


def _write_shards(
    staged: Staged, folder: SaveFolder, writer: ShardWriter, workers: int | None
) -> list[Path]:
    """Write the missing shards, and return the paths of all."""
    groups = _grouped(staged.frames, GROUP_LIMITS, lambda frame: [frame])
    shards = _grouped(groups, SHARD_LIMITS, lambda group: group)
    digits = max(5, len(str(len(shards))))
    paths = [folder.new / f"part-{i:0{digits}}.{writer.suffix}" for i in range(len(shards))]
    folder.new.mkdir(exist_ok=True)
    pairs = zip(paths, shards, strict=True)
    left = [(_ids_in(shard), path, shard) for path, shard in pairs if not path.exists()]
    chunks = (Chunk(np.arange(ids.start, ids.stop), (path, shard)) for ids, path, shard in left)
    work = functools.partial(_write_shard, writer, staged.columns, folder.work)
    total = sum(len(ids) for ids, _, _ in left)
    workers = workers if len(left) > 1 else 0
    for _ in scan(work, chunks, workers=workers, what="save(), writing", total=total):
        pass
    return paths


def _grouped(
    items: list[T], limits: tuple[int, int], frames_of: Callable[[T], list[Frame]]
) -> list[list[T]]:
    """Group consecutive items. A group ends once its frames reach the limit of rows or bytes."""
    groups: list[list[T]] = []
    most_rows, most_bytes = limits
    rows = size = 0
    for item in items:
        if not groups or rows >= most_rows or size >= most_bytes:
            groups.append([])
            rows = size = 0
        groups[-1].append(item)
        rows += sum(frame.rows for frame in frames_of(item))
        size += sum(frame.size for frame in frames_of(item))
    return groups


def _ids_in(shard: _Shard) -> range:
    first, last = shard[0][0], shard[-1][-1]
    return range(first.first_id, last.first_id + last.rows)


def _write_shard(
    writer: ShardWriter, columns: SavedColumns, work: Path, ids: Ids, path: Path, shard: _Shard
) -> None:
    groups = ([row for frame in group for row in frame.load(work)] for group in shard)
    with written_whole(path, work) as file:
        writer.write(file, groups, columns, int(ids[0]))


def _stage(
    recipe: Recipe, folder: SaveFolder, writer: ShardWriter, key: CacheKey, workers: int | None
) -> Staged:
    """Write the staged files that are still missing, and return a summary of all of them."""
    count, work = recipe.length, folder.work
    step = min(_MOST_FILE_ROWS, max(_FIRST_FRAME_ROWS, -(-count // _LEAST_FILES)))
    if not _can_continue(work, key):
        folder.discard_work()
        work.mkdir(0o700)
        with written_whole(work / _HEADER, work) as file:
            file.write(f"{key}\n".encode() + Inputs.naming(key.paths).dumps())
    starts = range(0, count, step)
    left = {start for start in starts if not (work / f"{start}.piece").exists()}
    chunks = (chunk for chunk in chunks_of(count, step) if chunk.ids[0] in left)
    total = sum(min(step, count - start) for start in left)
    compute = functools.partial(_stage_file, recipe, writer, _declared(recipe.by_sample()), work)
    for _ in scan(compute, chunks, workers=workers, what="save()", total=total):
        pass
    frames, columns, inputs = [], None, _read_header(work)[1]
    for start in starts:
        summary = _read_summary(work / f"{start}.piece")
        frames += summary.frames
        columns = summary.columns.after(columns)
        inputs.add(summary.inputs)
    if columns is None or not columns.schema.names:
        folder.discard_work()
        raise ValueError("The samples are empty, so there is no column to save. Add one in map().")
    schema = pa.schema(map(with_inherited_nulls, columns.schema))
    return Staged(frames, columns._replace(schema=schema), inputs)


def _read_header(work: Path) -> tuple[str, Inputs]:
    key, _, inputs = (work / _HEADER).read_bytes().partition(b"\n")
    return key.decode(), Inputs.loads(inputs)


def _read_summary(path: Path) -> Staged:
    with open(path, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    summary: Staged = pickle.loads(split_trailer(data)[1])
    return summary


def _can_continue(work: Path, key: CacheKey) -> bool:
    try:
        earlier_key, named = _read_header(work)
    except FileNotFoundError:
        return False
    if earlier_key != key:
        return False
    # Keep all staged files or none: an input loaded once is recorded in one, but affects all.
    used = [_read_summary(path).inputs for path in work.glob("*.piece")]
    written = {path for each in used for path in each.written}
    return all(Inputs(each.opened, each.named, written).are_unchanged() for each in [named, *used])


def _declared(node: Node) -> SavedColumns:
    """Return the column types that the source files declare, which Python values would lose."""
    sources = node.sources()
    files = [source for source in sources if isinstance(source, FileSource)]
    if not node.is_untransformed or len(files) < len(sources):
        return SavedColumns(pa.schema([]))
    schema = pa.schema(
        field.remove_metadata()
        for field in files[0].fields
        if LABEL not in (field.metadata or {})
        and not pa.types.is_null(field.type)
        and all(field in file.fields for file in files)
    )
    return SavedColumns(schema)


def _stage_file(
    recipe: Recipe, writer: ShardWriter, typed: SavedColumns, work: Path, ids: Ids
) -> None:
    """Reads begin with a few samples, and grow if the samples are small."""
    name, frames, columns = f"{ids[0]}.piece", [], None
    count, declared = _FIRST_FRAME_ROWS, {field.name: field for field in typed.schema}
    with written_whole(work / name, work) as file, watching() as inputs:
        while len(ids):
            some, ids = ids[:count], ids[count:]
            rows = [as_row(sample, declared) for sample in read_samples(recipe, some)]
            schema = pa.schema(
                declared.get(column) or writer.field_of(column, [row.get(column) for row in rows])
                for column in dict.fromkeys(column for row in rows for column in row)
            )
            columns = SavedColumns(schema, writer.inspect(rows, schema)).after(columns)
            sizes = list(map(size_of, rows))
            frame_rows = max(1, _FRAME_BYTES // max(1, *sizes))
            for at in range(0, len(rows), frame_rows):
                part, size = rows[at : at + frame_rows], sum(sizes[at : at + frame_rows])
                frames.append(Frame(name, file.tell(), int(some[at]), len(part), size))
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            count = min(4 * count, _MOST_FRAME_ROWS, frame_rows)
        assert columns is not None
        file.write(trailer(pickle.dumps(Staged(frames, columns, inputs))))
