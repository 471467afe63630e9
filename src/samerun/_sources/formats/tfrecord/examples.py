"""Finding the features of many records, without copying their values.

*Canonical* records, laid out as protobuf's own writers do, are read here, a level of nesting at a
time. Any other record is handed to protobuf, which refuses it or rewrites it as a canonical one.
An `Example` is a `SequenceExample` without feature lists, byte for byte, so both are read alike.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from samerun._errors import import_extra
from samerun._sources.files.columns import as_arrow
from samerun._sources.files.format import BadRecordError, too_large
from samerun._sources.formats.tfrecord import wire
from samerun._sources.formats.tfrecord.framing import FOOTER_BYTES, HEADER, FrameRun, find_damage
from samerun._sources.formats.tfrecord.wire import FIRST, NO_KIND, SECOND, ByteRanges, Bytes, Ints
from samerun._storage.limits import WAY_OUT, Limits

_PARSED_FIELD_BYTES = 64  # of memory for a field, which takes as few as 2 bytes in a record
# Each message's fields, numbered from 1. Maps are declared as the lists of entries that they are on
# the wire, because protobuf drops a map's entry silently if it has an unknown field.
_MESSAGES = {
    "BytesList": ["repeated bytes value"],
    "FloatList": ["packed fixed32 value"],  # As floats, a NaN's bits could change.
    "Int64List": ["packed int64 value"],
    "Feature": ["oneof BytesList bytes", "oneof FloatList floats", "oneof Int64List ints"],
    "FeatureList": ["repeated Feature step"],
    "FeatureEntry": ["optional bytes key", "optional Feature value"],
    "FeatureListEntry": ["optional bytes key", "optional FeatureList value"],
    "Features": ["repeated FeatureEntry entry"],
    "FeatureLists": ["repeated FeatureListEntry entry"],
    "Record": ["optional Features context", "optional FeatureLists lists"],
    "SavedNote": ["optional bytes note"],  # What `Dataset.save` adds to a record, as field 1000.
}
NOT_AN_EXAMPLE = "it is not an Example or a SequenceExample"


class Features(NamedTuple):
    """`Feature` messages of any names."""

    data: Bytes
    kinds: Bytes
    counts: Ints
    packed: ByteRanges
    """Where each feature's packed numbers lie in `data`."""
    strings: ByteRanges
    """Where the values of all `BytesList`s lie. `parents` holds each value's feature index."""

    def values(self, which: Ints) -> pa.Array:
        """Return the values of features that are of one kind and not empty, end to end."""
        kind = self.kinds[which[0]]
        if kind == wire.BYTES:
            mine = wire.ranges(self.strings.parents.searchsorted(which), self.counts[which])
            return wire.gather(self.data, self.strings.starts[mine], self.strings.stops[mine])
        packed = wire.gather_joined(self.data, self.packed.starts[which], self.packed.stops[which])
        return as_arrow(packed.view("<f4") if kind == wire.FLOATS else wire.varints(packed))


class NamedFeature(NamedTuple):
    """Where one name occurs, either as a feature or as a feature list."""

    rows: Ints
    features: Features
    which: Ints
    """The index in `features` for each row, or for each step of a feature list."""
    steps: Ints | None
    """For a feature list, how many steps each row has."""

    def some(self, start: int, stop: int) -> NamedFeature:
        """Return where it occurs in a range of the rows, which are numbered anew from 0."""
        a, b = self.rows.searchsorted((start, stop)).tolist()
        if self.steps is None:
            return NamedFeature(self.rows[a:b] - start, self.features, self.which[a:b], None)
        which = self.which[self.steps[:a].sum() : self.steps[:b].sum()]
        return NamedFeature(self.rows[a:b] - start, self.features, which, self.steps[a:b])


class Examples(NamedTuple):
    rows: int
    features: dict[str, NamedFeature]
    feature_lists: dict[str, NamedFeature]
    bad: dict[int, str]
    """Why some rows are bad. They have no features."""

    def some(self, start: int, stop: int) -> Examples:
        """Return a range of the rows, none of which is bad."""
        features, lists = (
            {name: own for name, each in named.items() if len((own := each.some(start, stop)).rows)}
            for named in (self.features, self.feature_lists)
        )
        return Examples(stop - start, features, lists, {})


def examples_of(run: FrameRun, limits: Limits) -> Examples:
    if run.data is None:
        return Examples(1, {}, {}, {0: too_large(int(run.offsets[-1] - run.offsets[0]), limits)})
    return read_examples(run.data, run.offsets - run.offsets[0], limits)


def read_examples(data: Bytes, offsets: Ints, limits: Limits) -> Examples:
    """Check and parse the frames that `data` holds end to end."""
    bad, rows = find_damage(data, offsets), np.arange(len(offsets) - 1)
    records = ByteRanges(offsets[:-1] + HEADER.size, offsets[1:] - FOOTER_BYTES, rows)
    most = limits.record_bytes // _PARSED_FIELD_BYTES
    # Try each very large record alone, so that the outcome does not depend on its neighbours.
    for row in np.flatnonzero(records.stops - records.starts > 2 * most).tolist():
        try:
            _ExampleParser(data, records.pick([row]), most)
        except wire.TooManyFieldsError:
            bad.setdefault(row, f"it has more than {most:,} features, steps or strings. {WAY_OUT}")
    records.starts[list(bad)] = records.stops[list(bad)] = offsets[list(bad)]
    parser = _ExampleParser(data, records)
    if parser.noncanonical:
        view, spans = data.data, zip(records.starts.tolist(), records.stops.tolist(), strict=True)
        parts: list[bytes | memoryview] = [view[start:stop] for start, stop in spans]
        for row in sorted(parser.noncanonical):
            try:
                parts[row] = canonical_record(bytes(parts[row]))
            except BadRecordError as error:
                parts[row], bad[row] = b"", str(error)
        data, offsets = wire.joined(parts)
        parser = _ExampleParser(data, ByteRanges(offsets[:-1], offsets[1:], rows))
        assert not parser.noncanonical
    return Examples(len(rows), parser.features, parser.feature_lists, bad)


class _ExampleParser:
    """Finds features; valid only if `noncanonical` is empty. `parents` are rows, unless noted."""

    def __init__(self, data: Bytes, records: ByteRanges, most_fields: int = 2**62) -> None:
        self._data, self._most_fields = data, most_fields
        self.noncanonical: set[int] = set()
        tags, sections, overrun = wire.fields(data, records, most_fields)
        self._flag(overrun)
        self._flag(sections.parents[(tags != FIRST) & (tags != SECOND)])
        self.features = dict(self._named_features(sections.where(tags == FIRST)))
        self.feature_lists = dict(self._named_lists(sections.where(tags == SECOND)))

    def _flag(self, rows: Ints) -> None:
        self.noncanonical.update(rows.tolist())

    def _named_features(self, sections: ByteRanges) -> Iterator[tuple[str, NamedFeature]]:
        if len(sections.starts):
            keys, values = self._entries(sections)
            features = self._features(values)
            for name, which in self._by_name(keys):
                yield name, NamedFeature(keys.parents[which], features, which, None)

    def _named_lists(self, sections: ByteRanges) -> Iterator[tuple[str, NamedFeature]]:
        if len(sections.starts):
            keys, values = self._entries(sections)
            steps = self._repeated(values)
            features = self._features(steps._replace(parents=values.parents[steps.parents]))
            counts = np.bincount(steps.parents, minlength=len(values.starts))
            firsts = wire.offsets_of(counts)
            for name, lists in self._by_name(keys):
                which = wire.ranges(firsts[lists], counts[lists])
                yield name, NamedFeature(keys.parents[lists], features, which, counts[lists])

    def _repeated(self, messages: ByteRanges) -> ByteRanges:
        """Return the values of messages that only repeat field 1, with the messages as parents."""
        tags, found, overrun = wire.fields(self._data, messages, self._most_fields)
        self._flag(messages.parents[overrun])
        self._flag(messages.parents[found.parents[tags != FIRST]])
        return found

    def _entries(self, maps: ByteRanges) -> tuple[ByteRanges, ByteRanges]:
        entries = self._repeated(maps)
        rows = maps.parents[entries.parents]
        key_tags, key_starts, key_stops = wire.field_at(self._data, entries.starts)
        tags, starts, stops = wire.field_at(self._data, key_stops)
        is_canonical = (key_tags == FIRST) & (tags == SECOND) & (stops == entries.stops)
        self._flag(rows[~is_canonical])
        keys, values = ByteRanges(key_starts, key_stops, rows), ByteRanges(starts, stops, rows)
        return keys.where(is_canonical), values.where(is_canonical)

    def _only_field(self, messages: ByteRanges) -> tuple[Bytes, ByteRanges]:
        """Return each message's one field. An empty message gives no tag and no bytes."""
        tags, starts, stops = wire.field_at(self._data, messages.starts)
        is_canonical = (stops == messages.stops) & (tags != NO_KIND)
        if not is_canonical.all():
            self._flag(messages.parents[~is_canonical & (messages.starts < messages.stops)])
            tags, starts = tags * is_canonical, np.where(is_canonical, starts, messages.stops)
        return tags, messages._replace(starts=starts)

    def _features(self, messages: ByteRanges) -> Features:
        rows = messages.parents
        kinds, lists = self._only_field(messages)
        is_bytes, is_floats, is_ints = (kinds == k for k in (wire.BYTES, wire.FLOATS, wire.INTS))
        self._flag(rows[~(is_bytes | is_floats | is_ints) & (kinds != NO_KIND)])
        of_bytes = np.flatnonzero(is_bytes)
        strings = self._repeated(lists.pick(of_bytes))
        strings = strings._replace(parents=of_bytes[strings.parents])
        if len(of_bytes):
            lists = lists._replace(starts=np.where(is_bytes, lists.stops, lists.starts))
        tags, packed = self._only_field(lists)
        sizes = packed.stops - packed.starts
        self._flag(rows[((tags != FIRST) & (tags != NO_KIND)) | (is_floats & (sizes & 3 != 0))])
        counts = sizes >> 2
        if len(of_bytes):
            counts += np.bincount(strings.parents, minlength=len(counts))
        if len(of_ints := np.flatnonzero(is_ints & (sizes > 0))):
            counts[of_ints] = self._count_varints(packed.pick(of_ints))
        return Features(self._data, kinds, counts, packed, strings)

    def _count_varints(self, lists: ByteRanges) -> Ints:
        if (lists.stops - lists.starts).max() <= 2:  # Labels, mostly: not worth a copy.
            self._flag(lists.parents[self._data.take(lists.stops - 1) > 0x7F])
            return lists.stops - lists.starts - (self._data.take(lists.starts) >> 7)
        goes_on = wire.gather_joined(self._data, lists.starts, lists.stops) > 0x7F
        offsets = wire.offsets_of(lists.stops - lists.starts)
        self._flag(lists.parents[goes_on[offsets[1:] - 1]])
        too_long = goes_on
        for shift in (1, 2, 4, 2):  # This marks each run of ten continuation bytes.
            too_long = too_long[shift:] & too_long[:-shift]
        self._flag(lists.parents[offsets.searchsorted(np.flatnonzero(too_long), "right") - 1])
        return np.add.reduceat(~goes_on, offsets[:-1], dtype=np.int64)

    def _by_name(self, keys: ByteRanges) -> Iterator[tuple[str, Ints]]:
        """Yield each name and its entries. If a row repeats a name, the last entry counts."""
        if not len(keys.starts):
            return
        encoded = wire.gather(self._data, keys.starts, keys.stops).dictionary_encode()
        names = encoded.dictionary.to_pylist()
        codes = np.frombuffer(encoded.indices.buffers()[1], np.int32, len(encoded))
        order = codes.astype(np.min_scalar_type(len(names))).argsort(kind="stable")
        bounds = pairwise(wire.offsets_of(np.bincount(codes)).tolist())
        for name, (start, stop) in zip(names, bounds, strict=True):
            entries = order[start:stop]
            rows = keys.parents[entries]
            if (is_repeated := rows[:-1] == rows[1:]).any():
                entries = entries[np.append(~is_repeated, True)]
            try:
                yield name.decode(), entries
            except UnicodeError:
                self._flag(rows)


def canonical_record(record: bytes) -> bytes:
    """Return a record with packed numbers, each key before its value, and no unknown fields."""
    try:
        message = message_class("Record").FromString(record)
    except (protobuf("message").DecodeError, RecursionError):
        raise BadRecordError(f"{NOT_AN_EXAMPLE}, or its protobuf is damaged") from None
    entries = [*message.context.entry, *message.lists.entry]
    sizes = message.context.ByteSize(), message.lists.ByteSize(), message.ByteSize()
    message.DiscardUnknownFields()
    # Fields may be added beside the features, as TensorFlow allows. Any others mean that this is
    # another message, which protobuf would read as an Example with values missing.
    is_foreign = (message.context.ByteSize(), message.lists.ByteSize()) != sizes[:2]
    if is_foreign or (not entries and message.ByteSize() != sizes[2]):
        raise BadRecordError(f"{NOT_AN_EXAMPLE}: it has fields that they lack")
    for entry in entries:
        try:
            name = entry.key.decode()
        except UnicodeError:
            raise BadRecordError(f"{NOT_AN_EXAMPLE}: a feature's name is not UTF-8") from None
        if not entry.HasField("value") and not name.isprintable():
            raise BadRecordError(f"{NOT_AN_EXAMPLE}: it has a message where a name belongs")
        entry.key = entry.key  # Setting both makes protobuf write them even if they are empty.
        entry.value.SetInParent()
    return bytes(message.SerializeToString())


def protobuf(module: str) -> Any:
    return import_extra(f"google.protobuf.{module}", "tfrecord", "Reading TFRecord files")


@functools.cache
def message_class(wanted: str) -> Any:
    file = protobuf("descriptor_pb2").FileDescriptorProto(name="samerun.proto", package="samerun")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields, 1000 if name == "SavedNote" else 1):
            label, kind, field_name = text.split()
            field = message.field.add(name=field_name, number=number)
            is_repeated = label in ("repeated", "packed")
            field.label = field.LABEL_REPEATED if is_repeated else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".samerun.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if label == "packed":
                field.options.packed = True
            if label == "oneof":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = protobuf("descriptor_pool").DescriptorPool()  # TensorFlow uses the default pool.
    pool.AddSerializedFile(file.SerializeToString())
    descriptor = pool.FindMessageTypeByName(f"samerun.{wanted}")
    return protobuf("message_factory").GetMessageClass(descriptor)
