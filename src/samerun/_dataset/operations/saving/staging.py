"""Computing the samples once, into files from which a killed save continues.

Each file holds a range of ids: *frames* of pickled rows, and then a summary of them. The sizes of
files and frames depend on the data alone. They lie in a folder that only this user can enter.
"""

from __future__ import annotations

import functools
import mmap
import pickle
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from samerun._dataset.cache_key.key import CacheKey
from samerun._dataset.operations.saving.folder import SaveFolder, written_whole
from samerun._dataset.operations.saving.rows import Row, as_row, size_of, with_inherited_nulls
from samerun._dataset.operations.saving.writer import SavedColumns, ShardWriter
from samerun._dataset.operations.scan import chunks_of, scan
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.sampling import read_samples
from samerun._order.seeds import Ids
from samerun._sources.files.schema import LABEL
from samerun._sources.files.source import FileSource
from samerun._storage.cache.inputs import Inputs, watching
from samerun._storage.trailer import split_trailer, trailer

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


def stage(
    recipe: Recipe, folder: SaveFolder, writer: ShardWriter, key: CacheKey, workers: int | None
) -> Staged:
    """Compute the files that an earlier call has not left, and return a summary of them all."""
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
    compute = functools.partial(_compute, recipe, writer, _declared(recipe.by_sample()), work)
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
    # All or nothing: an input that a transform loads once is noted in one file, but shapes all.
    used = [_read_summary(path).inputs for path in work.glob("*.piece")]
    written = {path for each in used for path in each.written}
    return all(Inputs(each.opened, each.named, written).are_unchanged() for each in [named, *used])


def _declared(node: Node) -> SavedColumns:
    """Return the columns whose types the source files give. Python's values would not tell them."""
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


def _compute(
    recipe: Recipe, writer: ShardWriter, typed: SavedColumns, work: Path, ids: Ids
) -> None:
    """Write one file. Samples are read a few at a time, and more once they prove to be small."""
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
