"""`FileSource`, the base of sources over files: which columns come out, and what fills nulls."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse

import pyarrow as pa

from samerun._errors import UndecodableError, show
from samerun._order.seeds import Ids
from samerun._samples.types import Batch, Sample
from samerun._sources.base import BatchSource, CachePlan, ColumnSpec, Origin
from samerun._sources.files import schema as schemas
from samerun._sources.files.columns import Dense, Gathered, to_arrow, to_column, to_values
from samerun._sources.files.options import Options
from samerun._sources.files.schema import LABEL, describe, is_number, with_nulls


class FileSource(BatchSource):
    """Rows with named columns. A subclass calls `set_columns`, and implements the rest."""

    format_name: str
    file_count: int
    stored_bytes: int

    def set_columns(
        self, fields: Sequence[pa.Field], known: Sequence[str], options: Options
    ) -> None:
        """Pick the wanted columns from `fields`. `known` names every column, for error messages."""
        by_name = {field.name: field for field in fields}
        names = list(by_name) if options.columns is None else options.columns
        for option, asked, have in ("columns", names, known), ("fill", options.fill, names):
            if unknown := list(filterfalse(set(have).__contains__, asked)):
                raise ValueError(
                    f"{option}= names {show(unknown[0])}, which is not a column. Choose from "
                    f"{', '.join(map(repr, have[:100]))}."
                )
        self._names, self._options = list(names), options
        self._stored = [by_name[name] for name in names]
        has_images = any((f.metadata or {}).get(LABEL) == b"image" for f in self._stored)
        self.decodes_images = has_images and options.images != "bytes"
        self._fill = {name: _fill_value(by_name[name], v) for name, v in options.fill.items()}
        self.fields = [f.with_nullable(False) if f.name in self._fill else f for f in self._stored]
        self._specs = {field.name: _spec(field) for field in self.fields}

    @abstractmethod
    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        """Return the stored columns of these rows, or raise `UndecodableError`."""

    @abstractmethod
    def origins(self, row: int) -> list[Origin]:
        """Return the one file that holds a row, and the row's number there."""

    def undecodable(self, reasons: Mapping[int, str]) -> UndecodableError:
        """Return the error for these ids, with each one's file and row."""
        sentences = {}
        for sample_id, reason in reasons.items():
            [(file, row)] = self.origins(sample_id)
            where = f"row {row} (counting from 0) of {file}"
            sentences[sample_id] = f"Cannot decode {where}: {reason.rstrip('.')}."
        return UndecodableError(sentences)

    def narrowed(self, names: Sequence[str]) -> FileSource:
        """Return a source with only these columns, which must not fetch or decode the others."""
        other = copy.copy(self)
        other.set_columns(self._stored, self._names, self._options.narrowed(names))
        return other

    def arrays(self, ids: Ids) -> dict[str, pa.Array | list[Sample]]:
        """Return each column as an Arrow array, or as a list if Arrow has no type for it."""
        return {name: to_arrow(column, field) for name, column, field in self._columns(ids)}

    def batch(self, ids: Ids) -> Batch:
        return {name: to_column(column, field) for name, column, field in self._columns(ids)}

    def samples(self, ids: Ids) -> list[Sample]:
        columns = [to_values(column, field) for _, column, field in self._columns(ids)]
        rows = zip(*columns, strict=True) if columns else [()] * len(ids)
        return [dict(zip(self._names, row, strict=True)) for row in rows]

    def column_specs(self) -> dict[str, ColumnSpec]:
        return self._specs

    def column_types(self) -> dict[str, str]:
        types = {}
        for field in self.fields:
            text = describe(field)
            if text == "image":
                text += f" as {self._options.images}"
            if parts := schemas.nullable_parts(field):
                text += f", with gaps in {', '.join(parts)}"  # Saved states hold this wording.
            types[field.name] = text
        return types

    def _columns(self, ids: Ids) -> Iterator[tuple[str, Gathered, pa.Field]]:
        gathered = self.gather(ids)
        for name, stored, field in zip(self._names, self._stored, self.fields, strict=True):
            if name in self._fill:
                yield name, _filled(gathered[name], stored, self._fill[name]), field
            else:
                yield name, gathered[name], field


class FileSourceWrapper(FileSource):
    """Changes or adds to the columns of another source, and keeps its rows and blocks."""

    def __init__(self, inner: FileSource) -> None:
        self._inner, self.length, self.fingerprint = inner, inner.length, inner.fingerprint
        self.format_name, self.former_reading = inner.format_name, inner.former_reading
        self.file_count, self.stored_bytes = inner.file_count, inner.stored_bytes

    def origins(self, row: int) -> list[Origin]:
        return self._inner.origins(row)

    def boundaries(self) -> Ids:
        return self._inner.boundaries()

    def cache_plan(self) -> CachePlan | None:
        return self._inner.cache_plan()


def _spec(field: pa.Field) -> ColumnSpec:
    if schemas.is_dict_of_columns(field):
        return {inner.name: _spec(inner) for inner in field.type}
    return schemas.array_spec(field)


def _fill_value(field: pa.Field, value: object) -> object:
    """Return `value` as a sample would have it, if the column can hold it exactly."""
    if pa.types.is_null(field.type) or LABEL in (field.metadata or {}):
        return value
    try:
        array = pa.array([value], with_nulls(field.type))
        [cast] = to_values(array, field.with_nullable(False))
        is_exact = pa.types.is_floating(field.type) or not is_number(field.type) or cast == value
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        is_exact = False
    if value is None or not is_exact:
        raise ValueError(
            f"fill= gives {show(value)} for the column {field.name!r}, which holds "
            f"{describe(field)}. Give a value of that type."
        )
    return cast


def _filled(column: Gathered, field: pa.Field, fill: object) -> Gathered:
    if not isinstance(column, Dense):
        whole = field.with_nullable(False)
        return [copy.deepcopy(fill) if v is None else v for v in to_values(column, whole)]
    if column.nulls is not None:
        column.array[column.nulls] = fill
    return Dense(column.array)
