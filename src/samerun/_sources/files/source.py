"""The base of sources over files: which columns come out, in which form, and what fills nulls."""

from __future__ import annotations

import copy
import functools
import hashlib
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from samerun._errors import UndecodableError, show
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, CachePlan, Outline, fingerprint_of
from samerun._sources.files.columns import Dense, Gathered, to_arrow, to_column, to_values
from samerun._sources.files.earlier import outlines
from samerun._sources.files.format import Block
from samerun._sources.files.index import Shard
from samerun._sources.files.options import Options
from samerun._sources.files.partitions import partition_columns
from samerun._sources.files.schema import (
    LABEL,
    array_spec,
    describe,
    is_number,
    nullable_parts,
    with_nulls,
)
from samerun._sources.files.shards import Shards
from samerun._storage.cache.open_maps import OpenMaps
from samerun._storage.cache.store import CacheEntry
from samerun._storage.sizes import show_size
from samerun._storage.threads import map_in_threads

# A block that is built this often, each time soon after the last, does not stay in the cache.
_REBUILDS, _SOON_BATCHES = 4, 32


class FileSource(BatchSource):
    """Rows with named columns."""

    format_name: str
    file_count: int
    stored_bytes: int

    def set_columns(
        self, fields: Sequence[pa.Field], known: Sequence[str], options: Options
    ) -> None:
        """Choose among `fields`. `known` names every column, wanted or not, for messages."""
        by_name = {field.name: field for field in fields}
        names = list(by_name) if options.columns is None else options.columns
        for option, asked, have in (("columns", names, known), ("fill", options.fill, names)):
            if unknown := [name for name in asked if name not in have]:
                raise ValueError(
                    f"{option}= names {show(unknown[0])}, which is not a column. Choose from "
                    f"{', '.join(map(repr, have[:100]))}."
                )
        self._names, self._image_kind = list(names), options.images
        self._stored = [by_name[name] for name in names]
        has_images = any((f.metadata or {}).get(LABEL) == b"image" for f in self._stored)
        self.decodes_images = has_images and options.images != "bytes"
        self._fill = {name: _fill_value(by_name[name], v) for name, v in options.fill.items()}
        self.fields = [f.with_nullable(False) if f.name in self._fill else f for f in self._stored]

    @abstractmethod
    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        """Return the stored columns of these rows, or raise `UndecodableError`."""

    @abstractmethod
    def narrowed(self, names: Sequence[str]) -> FileSource:
        """Return the same rows with some of `fields`. It fetches and decodes no others."""

    @abstractmethod
    def undecodable(self, reasons: Mapping[int, str]) -> UndecodableError:
        """Return the error for these ids, with each one's file and row."""

    def with_columns(self, names: Sequence[str], options: Options) -> Self:
        """Return a copy that gives out only these columns."""
        other = copy.copy(self)
        vars(other).pop("_forms", None)
        other.set_columns(self._stored, self._names, options.narrowed(names))
        return other

    def arrays(self, ids: Ids) -> dict[str, Any]:
        """Return each column as an Arrow array, or as a list if Arrow has no type for it."""
        return {name: to_arrow(column, field) for name, column, field in self._columns(ids)}

    def batch(self, ids: Ids) -> Any:
        return {name: to_column(column, field) for name, column, field in self._columns(ids)}

    def samples(self, ids: Ids) -> list[Any]:
        columns = [to_values(column, field) for _, column, field in self._columns(ids)]
        rows = zip(*columns, strict=True) if columns else [()] * len(ids)
        return [dict(zip(self._names, row, strict=True)) for row in rows]

    def column_specs(self) -> dict[str, Any]:
        return self._specs

    def column_types(self) -> dict[str, str]:
        types = {}
        for field in self.fields:
            text, nulls = describe(field), nullable_parts(field)
            text += f" as {self._image_kind}" * (text == "image")
            types[field.name] = text + f", with gaps in {', '.join(nulls)}" * bool(nulls)
        return types

    @functools.cached_property
    def _specs(self) -> dict[str, Any]:
        return {field.name: _spec(field) for field in self.fields}

    def _columns(self, ids: Ids) -> Iterator[tuple[str, Gathered, pa.Field]]:
        gathered = self.gather(ids)
        for name, stored, field in zip(self._names, self._stored, self.fields, strict=True):
            if name in self._fill:
                yield name, _filled(gathered[name], stored, self._fill[name]), field
            else:
                yield name, gathered[name], field


class IndexedSource(FileSource):
    """Rows in indexed files. Subclasses gather them from *pieces*: blocks, or whole files."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.schema, self.open_maps = shards, shards.schema, OpenMaps(shards.cache)
        self.first_ids = np.cumsum([0] + [shard.rows for shard in shards.all], dtype=np.int64)
        self.length = int(self.first_ids[-1])
        self.fingerprint = fingerprint_of("read", self.length, shards.fingerprint)
        self.format_name, self.file_count = shards.format.name, len(shards.all)
        self.stored_bytes = sum(shard.file.size for shard in shards.all)
        schemas = {id(shard.schema): shard.schema for shard in shards.all}.values()
        known = list(dict.fromkeys(name for schema in schemas for name in schema.names))
        found = partition_columns([shard.file.name for shard in shards.all])
        self._partitions = [(field, values) for field, values in found if field.name not in known]
        added = [field for field, _ in self._partitions]
        known += [field.name for field in added]
        self.set_columns([*self.schema, *added], known, shards.options)
        self._batches = 0
        self._last_built: dict[Hashable, int] = {}
        self._rebuilds: Counter[Hashable] = Counter()

    @abstractmethod
    def gather_stored(self, ids: Ids) -> dict[str, Gathered]: ...

    @abstractmethod
    def over(self, shards: Shards) -> IndexedSource:
        """Return a source of this kind over other files or columns."""

    def narrowed(self, names: Sequence[str]) -> FileSource:
        return self.over(self.shards.narrowed(names))

    def version(self) -> object:
        shards = self.shards
        files = ascii([(shard.file.key, shard.file.name) for shard in shards.listed])
        digest = hashlib.sha256(files.encode()).hexdigest()
        return self.format_name, shards.format.version, shards.options.version(), digest

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        return outlines(self, low, high)

    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        self._batches += 1
        self.open_maps.start_batch()
        columns = self.gather_stored(ids) if len(self.schema) else {}
        if self._partitions:
            owners = (self.first_ids.searchsorted(ids, side="right") - 1).tolist()
            for field, values in self._partitions:
                columns[field.name] = [values[owner] for owner in owners]
        return columns

    def boundaries(self) -> Ids:
        # A compressed file can only be fetched whole, whatever blocks it has inside.
        sizes = [[s.rows] if s.codec else [b.rows for b in s.blocks] for s in self.shards.all]
        return np.cumsum([0] + [rows for shard in sizes for rows in shard], dtype=np.int64)

    def blocks(self) -> list[tuple[Shard, Block]]:
        return [(shard, block) for shard in self.shards.all for block in shard.blocks]

    def plan(
        self, boundaries: Ids, sizes: list[int], fetch: Callable[[int], int]
    ) -> CachePlan | None:
        limit, is_local = self.shards.cache.limit, self.shards.is_local
        return (
            CachePlan(boundaries, np.array(sizes), fetch, limit, is_local) if any(sizes) else None
        )

    def hold(
        self, keys: Sequence[Any], load: Callable[[Any], tuple[Any, CacheEntry | None]]
    ) -> list[Any]:
        """Return the value of each key, and load those that this process does not hold."""
        values = list(map(self.open_maps.get, keys))
        missing = [position for position, value in enumerate(values) if value is None]
        if missing:
            self.open_maps.before_loading()
            loaded = map_in_threads(
                load, [keys[position] for position in missing], self.shards.threads
            )
            for position, (value, entry) in zip(missing, loaded, strict=True):
                values[position] = value
                self.open_maps.put(keys[position], value, entry)
                if entry is not None and entry.is_new and len(keys) > 1:
                    self._note_built(keys[position])
        return values

    def undecodable(self, reasons: Mapping[int, str]) -> UndecodableError:
        sentences = {}
        for sample_id, reason in reasons.items():
            number = int(self.first_ids.searchsorted(sample_id, side="right")) - 1
            row, file = sample_id - self.first_ids[number], self.shards.all[number].file
            sentences[sample_id] = cannot_decode(int(row), file.location, reason)
        return UndecodableError(sentences)

    def _note_built(self, key: Hashable) -> None:
        is_soon = self._batches - self._last_built.get(key, -_SOON_BATCHES) < _SOON_BATCHES
        self._last_built[key] = self._batches
        self._rebuilds[key] = self._rebuilds[key] + 1 if is_soon else 0
        if self._rebuilds[key] == _REBUILDS:
            warnings.warn(
                f"The cache, of {show_size(self.shards.cache.limit)}, cannot keep the blocks that "
                "are in use, so they are fetched and decoded again and again. Raise "
                "SAMERUN_CACHE_SIZE, or pass shuffle='blocks' if you have not.",
                stacklevel=1,
            )


def cannot_decode(row: int, location: str, reason: str) -> str:
    return f"Cannot decode row {row} (counting from 0) of {location}: {reason.rstrip('.')}."


def group(boundaries: Ids, ids: Ids) -> tuple[list[int], list[int], Ids, Ids | None]:
    """Sort ids by the piece that holds them.

    Returns the pieces, where each one's rows start among the sorted ones (and the last's end), each
    sorted row's place in its piece, and where each id went, or None if none moved.
    """
    if len(boundaries) == 2:
        return [0], [0, len(ids)], ids, None
    if int(boundaries[-1]) << (bits := len(ids).bit_length()) < 2**63:
        keys = np.sort(ids << bits | np.arange(len(ids)))  # several times as fast as argsort
        order, ordered = keys & ((1 << bits) - 1), keys >> bits
    else:
        ordered = ids[order := ids.argsort()]
    pieces = boundaries.searchsorted(ordered, side="right") - 1
    if pieces[0] == pieces[-1]:
        return [int(pieces[0])], [0, len(ids)], ids - boundaries[pieces[0]], None
    firsts = [0, *(np.flatnonzero(pieces[1:] != pieces[:-1]) + 1).tolist()]
    positions = np.empty_like(order)
    positions[order] = np.arange(len(ids))
    return pieces[firsts].tolist(), [*firsts, len(ids)], ordered - boundaries[pieces], positions


def _spec(field: pa.Field) -> Any:
    if pa.types.is_struct(field.type) and field.type.num_fields and not field.nullable:
        return {inner.name: _spec(inner) for inner in field.type}
    return array_spec(field)


def _fill_value(field: pa.Field, value: Any) -> Any:
    """Return `value` as a sample would have it, if the column can hold it exactly."""
    if pa.types.is_null(field.type) or LABEL in (field.metadata or {}):
        return value
    try:
        array = pa.array([value], with_nulls(field.type))
        [open_maps] = to_values(array, field.with_nullable(False))
        is_exact = (
            pa.types.is_floating(field.type) or not is_number(field.type) or open_maps == value
        )
    except (pa.ArrowException, TypeError, ValueError, OverflowError):
        is_exact = False
    if value is None or not is_exact:
        raise ValueError(
            f"fill= gives {show(value)} for the column {field.name!r}, which holds "
            f"{describe(field)}. Give a value of that type."
        )
    return open_maps


def _filled(column: Gathered, field: pa.Field, fill: Any) -> Gathered:
    if not isinstance(column, Dense):
        whole = field.with_nullable(False)
        return [copy.deepcopy(fill) if v is None else v for v in to_values(column, whole)]
    if column.nulls is not None:
        column.array[column.nulls] = fill
    return Dense(column.array)
