"""Computing the samples once, into files from which a killed save continues.

A *piece* is a file for a range of ids: *frames* of pickled rows, and then a summary of them. Pieces
and frames are cut by the data alone. They lie in a folder that only this user can enter.
"""

from __future__ import annotations

import functools
import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from samerun._dataset.cache_key.key import Identity
from samerun._dataset.dataset import Dataset
from samerun._dataset.operations.saving.folder import Folder, written_whole
from samerun._dataset.operations.saving.rows import (
    Row,
    as_row,
    merged_schema,
    size_of,
    with_inherited_gaps,
)
from samerun._dataset.operations.saving.writer import Columns, Writer
from samerun._dataset.operations.scan import scan_ids
from samerun._dataset.recipe.sampling import read_samples
from samerun._order.seeds import Ids
from samerun._sources.files.schema import LABEL
from samerun._sources.files.source import FileSource
from samerun._storage.cache.inputs import Inputs, watching

_LEAST_PIECES, _MOST_PIECE_ROWS = 32, 4096
_FIRST_FRAME_ROWS, _MOST_FRAME_ROWS, _FRAME_BYTES = 4, 256, 1 << 20
_NAMED = "named.json"


class Frame(NamedTuple):
    piece: str
    offset: int
    first: int
    rows: int
    size: int

    def load(self, work: Path) -> list[Row]:
        with open(work / self.piece, "rb") as file:
            file.seek(self.offset)
            rows: list[Row] = pickle.load(file)
        return rows


class Staged(NamedTuple):
    frames: list[Frame]
    columns: Columns
    inputs: Inputs
    """The files that the transforms used."""


def stage(
    data: Dataset, folder: Folder, writer: Writer, key: Identity, workers: int | None
) -> Staged:
    """Compute the pieces that an earlier call has not left, and sum up all of them."""
    count, work = len(data), folder.work
    step = min(_MOST_PIECE_ROWS, max(_FIRST_FRAME_ROWS, -(-count // _LEAST_PIECES)))
    if not _can_continue(work, key):
        folder.start_work()
        with watching(key.paths) as named, written_whole(work / _NAMED, work) as file:
            file.write(f"{key}\n".encode() + named.dumps())
    starts = range(0, count, step)
    left = [range(at, min(at + step, count)) for at in starts if not (work / _name(at)).exists()]
    compute = functools.partial(_compute, data, writer, _declared(data), work)
    chunks, total = (np.arange(ids.start, ids.stop) for ids in left), sum(map(len, left))
    for _ in scan_ids(compute, chunks, workers=workers, what="save()", total=total):
        pass
    frames, columns, inputs = [], None, _named(work)[1]
    for start in starts:
        piece = _summary(work / _name(start))
        frames += piece.frames
        columns = _merged(columns, piece.columns)
        inputs.add(piece.inputs)
    if columns is None or not columns.schema.names:
        folder.discard_work()
        raise ValueError("The samples are empty, so there is no column to save. Add one in map().")
    schema = pa.schema(map(with_inherited_gaps, columns.schema))
    return Staged(frames, columns._replace(schema=schema), inputs)


def _name(start: int) -> str:
    return f"{start}.piece"


def _named(work: Path) -> tuple[str, Inputs]:
    key, _, inputs = (work / _NAMED).read_bytes().partition(b"\n")
    return key.decode(), Inputs.loads(inputs)


def _can_continue(work: Path, key: Identity) -> bool:
    try:
        earlier, inputs = _named(work)
    except FileNotFoundError:
        return False
    if earlier != key:
        return False
    # All or none: a file that a transform loads once is noted by one piece, and shapes the others.
    pieces = [_summary(path).inputs for path in work.glob("*.piece")]
    written = set[str]().union(*(piece.written for piece in pieces))
    return all(
        Inputs(each.opened, each.named, written).are_unchanged() for each in [inputs, *pieces]
    )


def _declared(data: Dataset) -> Columns:
    """Return the columns whose types the files give. Python's values would not tell them."""
    node = data._by_sample()
    sources = node.sources()
    files = [source for source in sources if isinstance(source, FileSource)]
    if not node.is_untransformed or len(files) < len(sources):
        return Columns(pa.schema([]), frozenset())
    schema = pa.schema(
        field.remove_metadata()
        for field in files[0].fields
        if LABEL not in (field.metadata or {})
        and not pa.types.is_null(field.type)
        and all(field in file.fields for file in files)
    )
    return Columns(schema, frozenset())


def _compute(data: Dataset, writer: Writer, typed: Columns, work: Path, ids: Ids) -> None:
    name, frames, columns = _name(int(ids[0])), [], None
    count, declared = _FIRST_FRAME_ROWS, {field.name: field for field in typed.schema}
    with watching() as inputs, written_whole(work / name, work) as file:
        while len(some := ids[:count]):
            rows = [as_row(sample, declared) for sample in read_samples(data, some, None)]
            schema = pa.schema(
                declared.get(column) or writer.field_of(column, [row.get(column) for row in rows])
                for column in dict.fromkeys(column for row in rows for column in row)
            )
            columns = _merged(columns, Columns(schema, frozenset(writer.survey(rows, schema))))
            sizes = list(map(size_of, rows))
            fitting = max(1, _FRAME_BYTES // max(1, *sizes))
            for at in range(0, len(rows), fitting):
                part, size = rows[at : at + fitting], sum(sizes[at : at + fitting])
                frames.append(Frame(name, file.tell(), int(some[at]), len(part), size))
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
            ids, count = ids[count:], min(4 * count, _MOST_FRAME_ROWS, fitting)
        assert columns is not None
        end = file.tell()
        pickle.dump(Staged(frames, columns, inputs), file)
        file.write(end.to_bytes(8, "little"))


def _summary(piece: Path) -> Staged:
    with open(piece, "rb") as file:
        file.seek(-8, 2)
        file.seek(int.from_bytes(file.read(), "little"))
        summary: Staged = pickle.load(file)
    return summary


def _merged(a: Columns | None, b: Columns) -> Columns:
    if a is None:
        return b
    is_same = a.schema.equals(b.schema, check_metadata=True)
    return Columns(
        a.schema if is_same else merged_schema(a.schema, b.schema), a.remarks | b.remarks
    )
