"""Images together with tables.

`WithImages` decodes a table's columns of encoded images, for `image_columns=`. `WithMetadata` joins
files with a metadata table on `file_name`. It has one row per table row, in the files' order.
"""

from __future__ import annotations

import dataclasses
import functools
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from samerun._errors import UndecodableError, show
from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import ColumnSpec, ColumnTypes, Outline, fingerprint_of
from samerun._sources.files.columns import Gathered, to_values
from samerun._sources.files.format import BadRecordError, IndexedFormat, like_others
from samerun._sources.files.indexed_source import IndexedSource
from samerun._sources.files.options import Options
from samerun._sources.files.schema import LABEL, describe, is_list
from samerun._sources.files.source import FileSource, FileSourceWrapper
from samerun._sources.formats import PATH_COLUMNS
from samerun._sources.formats.images.pixels import ImageDecoder, image_field
from samerun._storage.file import File
from samerun._storage.threads import map_in_threads

_Encoded = bytes | dict[str, Any] | list["_Encoded"] | None
"""An image's bytes, Hugging Face's struct of `bytes` and `path`, or a list of either."""
_KEY = "file_name"
_KEY_AS_TYPED = re.compile(r"file[ _]?name", re.IGNORECASE)
_ROWS_AT_A_TIME = 1 << 14
_Table = IndexedSource[IndexedFormat]


class WithImages(FileSourceWrapper):
    """Decodes the image columns of `inner`, which has the wanted columns with nulls unfilled."""

    def __init__(self, inner: FileSource, options: Options) -> None:
        super().__init__(inner)
        self._decoder = ImageDecoder(options)
        fields = {field.name: field for field in inner.fields}
        self._encoded = [fields[name] for name in _to_decode(fields, options.image_columns or ())]
        for field in self._encoded:
            fields[field.name] = image_field(field.name).with_nullable(field.nullable)
        self.set_columns(list(fields.values()), list(fields), options)
        self._decoder.check_installed()

    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        columns, reasons = dict(self._inner.gather(ids)), {}
        for field in self._encoded:
            values = to_values(columns[field.name], field)
            threads = self._decoder.threads(list(map(_size, values)))
            columns[field.name] = map_in_threads(self._image_or_error, values, threads)
            for sample_id, image in zip(ids.tolist(), columns[field.name], strict=True):
                if isinstance(image, BadRecordError):
                    reasons[sample_id] = f"in its column {show(field.name)}, {image}"
        if reasons:
            raise self.undecodable(reasons)
        return columns

    def _image_or_error(self, value: _Encoded) -> Sample:
        try:
            return self._image(value)
        except BadRecordError as error:
            return error

    def _image(self, value: _Encoded) -> Sample:
        if isinstance(value, list):
            return list(map(self._image, value))
        if not isinstance(value, dict):
            return None if value is None else self._decoder.decode(value)
        if value["bytes"] is None and value.get("path"):
            raise BadRecordError(
                f"the image is not stored, only its path {show(value['path'])}. Leave the column "
                "out of image_columns=, and open the file in map()"
            )
        return self._image(value["bytes"])

    def narrowed(self, names: Sequence[str]) -> FileSource:
        return WithImages(self._inner.narrowed(names), self._options.narrowed(names))

    def column_specs(self) -> dict[str, ColumnSpec]:
        inner = self._inner.column_specs()  # The fields of an .npz do not give their specs.
        specs = {name: spec or inner[name] for name, spec in super().column_specs().items()}
        return specs | {field.name: None for field in self._encoded}

    def version(self) -> object:
        return self._inner.version(), self._options.version()

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        for old in self._inner.earlier(low, high):
            types = functools.partial(self._types_over, old)
            yield Outline(old.length, old.fingerprint, old.boundaries, types)

    def _types_over(self, old: Outline) -> ColumnTypes:
        """Return an earlier source's types, with the decoded type for each unchanged column."""
        inner, ours = self._inner.column_types(), self.column_types()
        types = old.column_types() or {}
        return {name: ours[name] if inner.get(name) == was else was for name, was in types.items()}


def _to_decode(fields: Mapping[str, pa.Field], names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if name not in fields:
            raise ValueError(
                f"image_columns= names {show(name)}, which is not a column that is read. Choose "
                f"from {', '.join(map(repr, list(fields)[:100])) or 'a format that has columns'}."
            )
        label = (fields[name].metadata or {}).get(LABEL)
        if label == b"image":
            continue  # Its format decodes it.
        if label != b"bytes" and (label or not _holds_bytes(fields[name].type)):
            raise ValueError(
                f"image_columns= names {show(name)}, which holds {describe(fields[name])}. Name a "
                "column of bytes or of {bytes, path} structs, or decode this one in map()."
            )
        yield name


def _holds_bytes(kind: pa.DataType) -> bool:
    if is_list(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind["bytes"].type
    return bool(pa.types.is_large_binary(kind) or pa.types.is_null(kind))


def _size(value: _Encoded) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    return len((value["bytes"] if isinstance(value, dict) else value) or b"")


class WithMetadata(FileSourceWrapper):
    def __init__(self, files: FileSource, table: FileSource, rows: Ids, options: Options) -> None:
        """`rows` has the table's row for each file."""
        super().__init__(files)
        self._table, self._table_rows = table, rows
        self.file_count += table.file_count
        self.stored_bytes += table.stored_bytes
        self.fingerprint = fingerprint_of("joined", files.fingerprint, table.fingerprint)
        own = [field.name for field in files.fields]
        fields = [*files.fields, *(field for field in table.fields if field.name not in own)]
        if own[0] in (field.name for field in table.fields) and options.columns is None:
            warnings.warn(
                f"The metadata has a column {own[0]!r}, which is left out, because that is the "
                "column of the files themselves. Rename it, or pass columns=.",
                stacklevel=6,
            )
        self.set_columns(fields, [field.name for field in fields], options)

    def set_columns(
        self, fields: Sequence[pa.Field], known: Sequence[str], options: Options
    ) -> None:
        """Also narrow the files and the table to the columns that each must give."""
        super().set_columns(fields, known, options)
        own = [field.name for field in self._inner.fields]
        others = [name for name in self._names if name not in own]
        self._inner = self._inner.narrowed([name for name in self._names if name in own])
        self._reads_table = bool(others)
        if others:
            self._table = self._table.narrowed(others)

    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        if not self._reads_table:
            return self._inner.gather(ids)
        rows = self._table_rows[ids]
        try:
            described = self._table.gather(rows)
        except UndecodableError as error:
            raise error.renamed(rows.tolist(), ids.tolist()) from None
        return {**described, **self._inner.gather(ids)}

    def version(self) -> object:
        return self._inner.version(), self._table.version(), self._options.version()


def table_options(options: Options) -> Options:
    """Return the options for a table of metadata, which may or may not have a `label` or `path`."""
    if options.columns is None or set(options.columns) & set(PATH_COLUMNS):
        return dataclasses.replace(options, columns=None, fill={})
    names = [name for name in options.columns if name not in ("image", "bytes", _KEY)]
    return dataclasses.replace(options, columns=(_KEY, *names), fill={})


def match(
    table: _Table, files: list[File], samples: list[File], listed: Sequence[File]
) -> tuple[list[File], Ids]:
    """Return the files that the table names, and its row for each.

    Warns of `samples` without a row. Skips rows that name `listed` files of other splits.
    """
    elsewhere = {file.location for file in listed}
    positions = {file.location: position for position, file in enumerate(files)}
    pairs, absent = [], []
    for row, (location, by) in enumerate(_locations(table)):
        if location in positions:
            pairs.append((positions[location], row))
        elif location not in elsewhere:
            absent.append((location, by))
    first = table.shards.all[0].file.location
    if absent:
        location, by = absent[0]
        raise ValueError(
            f"{by} names {location}{like_others(len(absent))}, which is not among the files. A "
            f"{_KEY} is a path from the table's own folder. Mend or remove such rows."
        )
    if not pairs:
        raise ValueError(f"{first} names none of these files. Pass a glob that leaves it out.")
    described = {files[position].location for position, _ in pairs}
    if left := [file for file in samples if file.location not in described]:
        warnings.warn(
            f"{left[0].location}{like_others(len(left))} has no row in {first.rpartition('/')[2]}, "
            "so it is left out. Give it one, or move it away.",
            stacklevel=6,
        )
    pairs.sort()
    return [files[position] for position, _ in pairs], np.array([row for _, row in pairs], np.int64)


def _locations(table: _Table) -> list[tuple[str, str]]:
    """Return the file that each row names, and the table that has the row."""
    alike = [name for name in table.schema.names if _KEY_AS_TYPED.fullmatch(name)]
    key = alike[0] if len(alike) == 1 else _KEY
    keys = table.narrowed([key]) if key in alike else None
    found = []
    for shard, first in zip(table.shards.all, table.first_ids.tolist(), strict=False):
        by = shard.file.location
        if keys is None or key not in shard.schema.names:
            raise ValueError(
                f"{by} has no column {_KEY!r} by which to join it with the files beside it; it has "
                f"{show(shard.schema.names)}. Add one, or pass a glob that matches only the data."
            )
        for start in range(first, first + shard.rows, _ROWS_AT_A_TIME):
            ids = np.arange(start, min(start + _ROWS_AT_A_TIME, first + shard.rows), dtype=np.int64)
            try:
                names = to_values(keys.gather(ids)[key], keys.fields[0])
            except UndecodableError as error:
                reason = next(iter(error.reasons.values()))
                raise ValueError(f"{reason} So its file is unknown. Mend or remove it.") from None
            for row, name in enumerate(names, start - first):
                if name is None or name == "":
                    raise ValueError(
                        f"Row {row} (counting from 0) of {by} has no {_KEY}. Mend or remove it."
                    )
                found.append((_resolved(by, str(name)), by))
    return found


def _resolved(table: str, name: str) -> str:
    """Return the location of a file that a table names, with slashes or backslashes.

    >>> _resolved("s3://b/set/metadata.csv", r".\\cats\\1.png")
    's3://b/set/cats/1.png'
    """
    scheme, mark, path = table.rpartition("://")
    joined = posixpath.join(posixpath.dirname(path), name.strip().replace("\\", "/"))
    return name if "://" in name else scheme + mark + posixpath.normpath(joined)
