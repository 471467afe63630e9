"""The base of sources over indexed files.

Subclasses gather rows from *pieces*: blocks or whole files, mapped in place or from the cache.
"""

from __future__ import annotations

import functools
import hashlib
import re
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from samerun._order.seeds import Ids
from samerun._sources.base import CachePlan, Origin, Outline, Source, fingerprint_of
from samerun._sources.files.columns import Gathered
from samerun._sources.files.format import Block, Shard
from samerun._sources.files.shards import FormatT, Shards
from samerun._sources.files.source import FileSource
from samerun._sources.fingerprints import MAX_OLD_ENDS, digest_of_samples, fingerprints_up_to
from samerun._storage.cache.open_maps import OpenMaps
from samerun._storage.cache.store import CacheEntry
from samerun._storage.file import File
from samerun._storage.sizes import show_size
from samerun._storage.threads import map_in_threads

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

# A block that is rebuilt this often, each time within so many batches, is thrashing the cache.
_REBUILDS, _SOON_BATCHES = 4, 32
_MOST_BETWEEN_ROWS = 4096  # bytes of blank lines, or of a header
_MOST_TABULATED = 1 << 16
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(slots=True, kw_only=True)
class _FilePrefix(File):
    """The first `size` bytes of a local file."""

    whole: File
    is_local: ClassVar[bool] = True

    def read(self, start: int, stop: int) -> bytes:
        return self.whole.read(start, min(stop, self.size))


class IndexedSource(FileSource, Generic[FormatT]):
    maps_whole_files = True
    """Whether a local or unpacked file is one piece. If not, the pieces are always the blocks."""

    def __init__(self, shards: Shards[FormatT]) -> None:
        self.shards, self.schema, self.open_maps = shards, shards.schema, OpenMaps(shards.cache)
        self.first_ids = np.cumsum([0] + [shard.rows for shard in shards.all], dtype=np.int64)
        self.length = int(self.first_ids[-1])
        self.fingerprint = fingerprint_of("read", self.length, shards.fingerprint)
        self.format_name, self.file_count = shards.format.name, len(shards.all)
        self.stored_bytes = sum(shard.file.size for shard in shards.all)
        schemas = {id(shard.schema): shard.schema for shard in shards.all}.values()
        known = list(dict.fromkeys(name for schema in schemas for name in schema.names))
        found = _partition_columns([shard.file.name for shard in shards.all])
        self._partitions = [(field, values) for field, values in found if field.name not in known]
        added = [field for field, _ in self._partitions]
        known += [field.name for field in added]
        self.set_columns([*self.schema, *added], known, shards.options)
        self._pieces: list[tuple[int, Block]] = []
        """For each piece, its shard's number and its extent in that shard."""
        for number, shard in enumerate(shards.all):
            if self.maps_whole_files and (shards.is_local or shard.is_converted):
                self._pieces.append((number, Block(shard.rows, 0, shard.size, shard.size)))
            else:
                self._pieces += [(number, block) for block in shard.blocks]
        self._boundaries = np.cumsum([0] + [b.rows for _, b in self._pieces], dtype=np.int64)
        self._batches = 0
        self._builds: dict[Hashable, tuple[int, int]] = {}
        """By key: the batch that last built the entry, and its count of quick rebuilds in a row."""

    @abstractmethod
    def gather_stored(self, ids: Ids) -> dict[str, Gathered]:
        """Return the columns that the files hold, without those that come from folder names."""

    @abstractmethod
    def _cached_size(self, number: int) -> int:
        """Return about how many bytes a piece takes in the cache, or 0 if it is read in place."""

    @abstractmethod
    def _fetch(self, number: int) -> int:
        """Put a piece in the cache, and return its size there. Any thread may call it."""

    def over(self, shards: Shards[FormatT]) -> FileSource:
        """Return a source of the same class that reads other files or columns."""
        return type(self)(shards)

    def narrowed(self, names: Sequence[str]) -> FileSource:
        return self.over(self.shards.narrowed(names))

    def version(self) -> object:
        files = ascii([(shard.file.key, shard.file.name) for shard in self.shards.listed])
        digest = hashlib.sha256(files.encode()).hexdigest()
        return self.format_name, self.shards.format.version, self.shards.options.version(), digest

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        """Yield former versions. Each costs a hash, and a few reads if it ends inside a file."""
        low, first, listed = max(low, 1), 0, self.shards.listed
        for count, finish in enumerate(fingerprints_up_to(self.shards.digests())):
            if first > high:
                return
            shard = listed[count]
            file, stop = shard.file, first + shard.rows
            inside = range(max(low, first) - first, min(high, stop, low + MAX_OLD_ENDS) + 1 - first)
            for rows, size in self._former_sizes(shard, inside):
                head = _FilePrefix(file.location, size, file.version, file.name, whole=file)
                files = finish(size, digest_of_samples(head.read, size))
                yield self._outline(first + rows, files, count, head)
            if low <= stop <= high and count + 1 < len(listed):
                yield self._outline(stop, finish(file.size, shard.digest), count + 1)
            first = stop

    def _outline(self, length: int, files: str, count: int, head: File | None = None) -> Outline:
        """Describe the first `count` files, followed by `head`. `files` is their fingerprint."""

        @functools.cache
        def source() -> Source:
            try:
                return self.over(self.shards.first(count, head))
            except ValueError as error:
                # These files cannot be read with today's options, so no state has these types.
                return Outline(length, "", column_types={"": str(error)})

        own = fingerprint_of("read", length, files)
        return Outline(length, own, lambda: source().boundaries(), lambda: source().column_types())

    def _former_sizes(self, shard: Shard, counts: range) -> Iterator[tuple[int, int]]:
        """Yield (rows, size) for each size the file could have had with one of `counts` rows."""
        if not (counts and self.shards.format.grows_at_its_end and shard.is_mapped):
            return
        around = range(max(counts.start - 1, 0), min(counts.stop, shard.rows))
        if (spans := self.shards.format.row_spans(self.shards.open(shard), around)) is None:
            return
        for rows in counts:
            start, stop = spans[rows - 1 - around.start].tolist() if rows else (-1, 0)
            following = int(spans[rows - around.start, 0]) if rows in around else shard.size
            between = shard.file.read(stop, min(following, stop + _MOST_BETWEEN_ROWS))
            if rows and between.strip():
                continue  # A comma, say: the rows are in a JSON array, whose end was overwritten.
            sizes = [stop + match.end() for match in re.finditer(rb"\r\n|\r|\n", between)]
            if start < stop:  # A last line that is not empty may have lacked its line ending.
                sizes.insert(0, stop)
            yield from ((rows, size) for size in sizes if size < shard.size)

    def start_batch(self) -> None:
        self._batches += 1
        self.open_maps.start_batch()

    def gather(self, ids: Ids) -> Mapping[str, Gathered]:
        self.start_batch()
        columns = self.gather_stored(ids) if len(self.schema) else {}
        if self._partitions:
            files = (self.first_ids.searchsorted(ids, side="right") - 1).tolist()
            for field, values in self._partitions:
                columns[field.name] = [values[number] for number in files]
        return columns

    def boundaries(self) -> Ids:
        # A compressed file can only be fetched whole, whatever blocks it has inside.
        sizes = [[s.rows] if s.codec else [b.rows for b in s.blocks] for s in self.shards.all]
        return np.cumsum([0] + [rows for shard in sizes for rows in shard], dtype=np.int64)

    def cache_plan(self) -> CachePlan | None:
        sizes = np.array(list(map(self._cached_size, range(len(self._boundaries) - 1))))
        cache, is_local = self.shards.cache, self.shards.is_local
        plan = CachePlan(self._boundaries, sizes, self._fetch, cache.limit, is_local)
        return plan if sizes.any() else None

    def mapped(
        self, keys: Sequence[_Key], load: Callable[[_Key], tuple[_Value, CacheEntry | None]]
    ) -> list[_Value]:
        """Return each key's value from this process's open maps, and `load` the missing ones."""
        values = list(map(self.open_maps.get, keys))
        missing = [i for i, value in enumerate(values) if value is None]
        if missing:
            self.open_maps.before_loading()
            loaded = map_in_threads(load, [keys[i] for i in missing], self.shards.threads)
            for i, (value, entry) in zip(missing, loaded, strict=True):
                values[i] = value
                self.open_maps.put(keys[i], value, entry)
                if entry is not None and entry.is_new and len(keys) > 1:
                    self._note_built(keys[i])
        return values

    def origins(self, row: int) -> list[Origin]:
        number = int(self.first_ids.searchsorted(row, side="right")) - 1
        return [Origin(self.shards.all[number].file.location, int(row - self.first_ids[number]))]

    def _note_built(self, key: Hashable) -> None:
        last, rebuilds = self._builds.get(key, (-_SOON_BATCHES, 0))
        rebuilds = rebuilds + 1 if self._batches - last < _SOON_BATCHES else 0
        self._builds[key] = self._batches, rebuilds
        if rebuilds == _REBUILDS:
            warnings.warn(
                f"The cache, of {show_size(self.shards.cache.limit)}, cannot keep the blocks that "
                "are in use, so they are fetched and decoded again and again. Raise "
                "SAMERUN_CACHE_SIZE, or pass shuffle='blocks' if you have not.",
                stacklevel=1,
            )


class PieceFinder:
    """Finds the pieces that hold ids, by a table: a binary search for each id is much slower."""

    def __init__(self, boundaries: Ids) -> None:
        self._boundaries, length = boundaries, int(boundaries[-1])
        self._shift = (length // min(64 * len(boundaries), _MOST_TABULATED)).bit_length()
        self._table = boundaries.searchsorted(np.arange(0, length, 1 << self._shift), "right") - 1

    def find(self, ids: Ids) -> tuple[list[int], Ids, Ids]:
        """Return the pieces in use, each id's position among those, and its row in that piece."""
        boundaries = self._boundaries
        pieces = self._table.take(ids >> self._shift)
        later = (ids >= boundaries[1:].take(pieces)).nonzero()[0]
        pieces[later] = boundaries.searchsorted(ids[later], "right") - 1
        is_used = np.zeros(len(boundaries) - 1, bool)
        is_used[pieces if len(ids) else 0] = True
        numbers, rows = is_used.nonzero()[0], ids - boundaries.take(pieces)
        if len(numbers) == len(is_used):
            return numbers.tolist(), pieces, rows
        positions = np.empty(len(is_used), np.int64)
        positions[numbers] = np.arange(len(numbers))
        return numbers.tolist(), positions.take(pieces), rows


def group(boundaries: Ids, ids: Ids) -> tuple[list[int], list[int], Ids, Ids | None]:
    """Sort ids by the piece that holds them.

    Returns the pieces in use; where each one's rows start among the sorted rows, and where the last
    stop; each sorted row's number within its piece; and each id's position among the sorted rows,
    or None if the order is unchanged.
    """
    if len(boundaries) == 2:
        return [0], [0, len(ids)], ids, None
    bits = len(ids).bit_length()
    if int(boundaries[-1]) << bits < 2**63:
        keys = np.sort(ids << bits | np.arange(len(ids)))  # several times as fast as argsort
        order, ordered = keys & ((1 << bits) - 1), keys >> bits
    else:
        order = ids.argsort()
        ordered = ids[order]
    pieces = boundaries.searchsorted(ordered, side="right") - 1
    if pieces[0] == pieces[-1]:
        return [int(pieces[0])], [0, len(ids)], ids - boundaries[pieces[0]], None
    firsts = [0, *(np.flatnonzero(pieces[1:] != pieces[:-1]) + 1).tolist()]
    positions = np.empty_like(order)
    positions[order] = np.arange(len(ids))
    return pieces[firsts].tolist(), [*firsts, len(ids)], ordered - boundaries[pieces], positions


def _partition_columns(names: list[str]) -> list[tuple[pa.Field, Sequence[int | str | None]]]:
    """Return the columns in folder names such as `year=2024/`, with their value for each file.

    A column is text unless all its values are integers without leading zeros.

    >>> [values for _, values in _partition_columns(["y=24/zip=01/a", "y=25/zip=12/a"])]
    [[24, 25], ['01', '12']]
    """
    pairs = [[folder.partition("=") for folder in name.split("/")[:-1]] for name in names]
    files = [{unquote(key): value for key, sign, value in file if key and sign} for file in pairs]
    columns: list[tuple[pa.Field, Sequence[int | str | None]]] = []
    for key in dict.fromkeys(key for file in files for key in file):
        texts = [file.get(key, _NULL_PARTITION) for file in files]
        is_integer = all(text == _NULL_PARTITION or _INTEGER.fullmatch(text) for text in texts)
        parse: Callable[[str], int | str] = int if is_integer else unquote
        values = [None if text == _NULL_PARTITION else parse(text) for text in texts]
        kind = pa.int64() if is_integer else pa.large_string()
        columns.append((pa.field(key, kind, None in values), values))
    return columns
