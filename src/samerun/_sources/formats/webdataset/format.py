"""WebDataset: tar archives in which consecutive members with one key are a row.

The index holds only where each row starts and stops. Reading a row parses its few headers again,
which costs microseconds and needs no table of names.
"""

from __future__ import annotations

import functools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from samerun._errors import show
from samerun._samples.types import Sample
from samerun._sources.files.format import BadRecordError, Index, Indexing, ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.files.records import RecordFormat, RecordSource
from samerun._sources.files.schema import LABEL, SAVED, common_saved_field, is_saved, saved_schema
from samerun._sources.files.shards import Shards
from samerun._sources.formats.images.pixels import ImageDecoder
from samerun._sources.formats.webdataset import members
from samerun._storage.content import CHUNK_BYTES, Content
from samerun._storage.threads import map_in_threads

KEY = "__key__"

# A key and a column. Hidden files, such as macOS's `._a.jpg`, and `__meta__/` match nothing.
_NAME = re.compile(r"(?:\./)*+(?!__[^/]*__(?:/|$))((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_NOTE = b"__samerun__/columns-1"  # the first member of a shard that `Dataset.save` wrote
_MOST_COLUMNS, _MOST_GROUPS, _MOST_NAMED = 10_000, 256, 5
_ROWS_AT_A_TIME = 4096
_KEYS_REMEMBERED = 50_000
_LOCAL_WINDOW, _SMALL_WINDOW = 1 << 20, 32 << 10
_LINKS = (
    "has links, which are passed over and never followed. If they stand for data, make it again "
    "with tar --dereference --hard-dereference."
)
_SCATTERED = (
    "has members with one key that are not next to each other, so they make separate rows with "
    "gaps. Make it again with tar --sort=name."
)


@dataclass(slots=True)
class _TarSample:
    key: str
    start: int
    stop: int = 0
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    flaw: str | None = None


class WebDataset(RecordFormat):
    name = "webdataset"
    version = 2
    takes = ("images", "encoding")
    has_sparse_columns = True
    indexes_in_python = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.images = ImageDecoder(options)

    @classmethod
    def open(cls, request: ReadRequest) -> RecordSource:
        shards = Shards(cls, request)
        source = RecordSource(shards)
        if any((column.metadata or {}).get(LABEL) == b"image" for column in source.schema):
            shards.format.images.check_installed()
        groups = []
        for shard in shards.all:
            groups += [(shard.file.location, _SampleGroup(*g)) for g in shard.details["groups"]]
        if warning := _describe_odd(groups, request.options):
            warnings.warn(warning, stacklevel=5)
        return source

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return members.is_header(head[: members.BLOCK])

    def index_options(self) -> object:
        return None

    def index(self, file: Indexing) -> Index:
        indexer = _TarIndexer(file)
        samples = _samples(indexer.find_members())
        try:
            while some := list(islice(map(indexer.add, samples), _ROWS_AT_A_TIME)):
                file.add_records(*zip(*some, strict=True))
        except BadRecordError as error:
            raise ValueError(
                f"The rows of {file.location} cannot be counted: {error}. Copy or make it again, "
                "or leave it out."
            ) from None
        details = {"groups": [] if indexer.noted else list(indexer.groups.values())}
        return Index(indexer.noted or indexer.schema(), file.record_blocks, details)

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field | None:
        is_either_saved = is_saved(a) or is_saved(b)
        return common_saved_field(a, b) if is_either_saved else super().common_field(a, b)

    def parse(self, records: list[memoryview], schema: pa.Schema) -> dict[str, list[Sample]]:
        samples = list(map(_only_sample, records))
        columns: dict[str, list[Sample]] = {}
        for column in schema:
            name = column.name
            if is_saved(column) and json.loads(column.metadata[SAVED])[0] == "key":
                columns[name] = [unquote(sample.key.partition("%-")[0]) for sample in samples]
                continue
            if name == KEY and not is_saved(column):
                columns[name] = [sample.key for sample in samples]
                continue
            if is_saved(column):
                name, decode = members.saved_decoder(column, self.options, self.images)
            else:
                decode = members.decoder_of(name, self.options, self.images)
            stored = [
                (sample.key, record[slice(*sample.spans[name])] if name in sample.spans else None)
                for record, sample in zip(records, samples, strict=True)
            ]
            threads = 1
            if members.kind_of(name) == "image":
                threads = self.images.threads([len(data) for _, data in stored if data])
            value = functools.partial(_value, name, decode)
            columns[column.name] = map_in_threads(value, stored, threads)
        return columns


def _value(column: str, decode: members.Decode, member: tuple[str, memoryview | None]) -> Sample:
    key, data = member
    try:
        return None if data is None else decode(data)
    except BadRecordError as error:
        raise BadRecordError(f"in its member {show(f'{key}.{column}')}, {error}") from None


def _only_sample(record: memoryview) -> _TarSample:
    found = members.find_members(lambda a, b: record[a:b].tobytes(), len(record), are_checked=True)
    samples = list(_samples(found))
    if len(samples) != 1:
        raise BadRecordError("its tar headers are not those that were indexed")
    if samples[0].flaw:
        raise BadRecordError(samples[0].flaw)
    return samples[0]


def _split(name: bytes) -> re.Match[str] | None:
    return _NAME.fullmatch(name.decode(errors="surrogateescape"))


def _samples(found: Iterator[members.Member]) -> Iterator[_TarSample]:
    sample = None
    for kind, name, first, start, stop in found:
        if kind == "end" and sample:  # The next archive may well use the same keys.
            yield sample
            sample = None
        if kind not in ("file", "partial") or (match := _split(name)) is None:
            continue
        key, column = match[1], match[2].lower()
        if not column.isascii():  # Arrow's names must be UTF-8.
            column = column.encode(errors="backslashreplace").decode()
        if sample is None or sample.key != key:
            if sample:
                yield sample
            sample = _TarSample(key, first)
        if column in sample.spans or column == KEY:
            sample.flaw = f"it has the member {show(match[0])} twice"
        elif kind == "partial":
            sample.flaw = f"its member {show(match[0])} is sparse, or otherwise not stored whole"
        sample.spans[column], sample.stop = (start, stop), stop
        if len(sample.spans) > _MOST_COLUMNS:
            raise _too_many_columns(column)
    if sample:
        yield sample


def _too_many_columns(example: str) -> BadRecordError:
    return BadRecordError(
        f"it has over {_MOST_COLUMNS:,} columns, such as {show(example)}. A column is all that "
        "follows the first dot of a member's name, so keys must have no dots"
    )


class _TarIndexer:
    """Collects an archive's columns and warnings while it is indexed."""

    def __init__(self, file: Indexing) -> None:
        self._file = file
        self.noted: pa.Schema | None = None
        self.groups: dict[frozenset[str], _SampleGroup] = {}
        self._good_rows = 0
        self._counts: Counter[str] = Counter()
        self._columns_by_key: dict[str, tuple[str, ...]] = {}

    def find_members(self) -> Iterator[members.Member]:
        content, kind = self._file.content, None
        for member in members.find_members(_HeaderReader(content).read, content.size):
            kind = member[0]
            if kind == "link" and _split(member[1]) and _LINKS not in self._file.warnings:
                self._file.warnings.append(_LINKS)
            if member[:3] == ("file", _NOTE, 0) and member[4] <= min(content.size, CHUNK_BYTES):
                self.noted = saved_schema(content.read(*member[3:]))
            yield member
        if kind != "end":
            raise BadRecordError(
                "it lacks the zeros that end a tar, so it is cut off or its writer was not closed"
            )

    def add(self, sample: _TarSample) -> tuple[int, int]:
        is_good, own = sample.flaw is None, frozenset(sample.spans)
        self._good_rows += is_good
        if is_good and (own in self.groups or len(self.groups) < _MOST_GROUPS):
            columns, rows, keys = self.groups.get(own) or (sorted(own), 0, [])
            keys = keys if rows >= _MOST_NAMED else [*keys, sample.key]
            self.groups[own] = _SampleGroup(columns, rows + 1, keys)
        for column in sample.spans:
            self._counts[column] += 1 if is_good else 0
            if len(self._counts) > _MOST_COLUMNS:
                raise _too_many_columns(column)
        before = self._columns_by_key.get(sample.key)
        if before and own.isdisjoint(before) and _SCATTERED not in self._file.warnings:
            self._file.warnings.append(_SCATTERED)
        if len(self._columns_by_key) < _KEYS_REMEMBERED:
            self._columns_by_key[sample.key] = tuple(islice(sample.spans, 8))
        return sample.start, sample.stop

    def schema(self) -> pa.Schema:
        counts = ((name, count) for name, count in self._counts.items() if name != KEY)
        fields = [members.field_of(name).with_nullable(n < self._good_rows) for name, n in counts]
        return pa.schema([pa.field(KEY, pa.large_string(), False), *fields])


class _HeaderReader:
    """Serves small reads from larger ones. Between long members, it reads only the headers."""

    def __init__(self, content: Content) -> None:
        self._content, self._start, self._data = content, 0, b""
        self._size = _LOCAL_WINDOW if content.file.is_local else CHUNK_BYTES

    def read(self, start: int, stop: int) -> bytes:
        if start < self._start or min(stop, self._content.size) > self._start + len(self._data):
            has_leapt = start > self._start + len(self._data) + self._size // 4
            ahead = start + (_SMALL_WINDOW if has_leapt else self._size)
            self._start, self._data = start, self._content.read(start, max(stop, ahead))
        return self._data[start - self._start : stop - self._start]


class _SampleGroup(NamedTuple):
    """The samples of one archive that have the same columns."""

    columns: list[str]
    rows: int
    keys: list[str]
    """The keys of the first few samples."""


def _describe_odd(groups: list[tuple[str, _SampleGroup]], options: Options) -> str | None:
    """Return a warning about samples whose misnamed members make unusual columns, or None.

    "a.jpeg" among ".jpg" makes a column of its own, and so does the dot in "v1.2.jpg". A member
    that is merely optional is not reported. `groups` pairs each group with its archive's location.
    """
    totals: Counter[frozenset[str]] = Counter()
    for _, group in groups:
        totals[frozenset(group.columns)] += group.rows
    usual = max(totals, key=lambda s: (totals[s], -"".join(s).count(".")), default=frozenset())
    odd = [
        (location, group, extra)
        for location, group in groups
        if (extra := _misnamed(set(group.columns), usual, totals, options))
    ]
    if not odd:
        return None
    names = [f"{key}.{extra[0]}" for _, group, extra in odd for key in group.keys]
    rows = sum(group.rows for _, group, _ in odd)
    more = " and others" if rows > min(len(names), _MOST_NAMED) else ""
    return (
        f"The names of {', '.join(names[:_MOST_NAMED])}{more}, first in {odd[0][0]}, give their "
        f"samples columns such as {odd[0][2][0]!r} in place of the usual "
        f"{', '.join(map(repr, sorted(usual)[:10]))}, so some values are None. A column is all "
        "that follows the first dot of a name. Rename them, or name both kinds in columns=."
    )


def _misnamed(
    own: set[str], usual: frozenset[str], totals: dict[frozenset[str], int], options: Options
) -> list[str]:
    """Return the columns that seem to be usual ones under another name."""
    extra, lacked = sorted(own - usual), usual - own
    if options.columns is not None and any(map(options.wants, extra)):
        return []
    dotted = [name for name in extra if any(name.endswith(f".{other}") for other in usual)]
    is_rare = totals[frozenset(own)] < totals[usual]
    if any(map(options.wants, lacked)):
        kinds = {"bytes", *map(members.kind_of, lacked)}  # An unknown extension could be anything.
        return dotted or [name for name in extra if is_rare and members.kind_of(name) in kinds]
    # "a.1.jpg" and "a.1.cls" straight after "a.jpg" and "a.cls" become columns of that sample.
    is_swallowed = all(any(name.endswith(f".{other}") for name in dotted) for other in usual)
    return dotted if is_swallowed and is_rare else []
