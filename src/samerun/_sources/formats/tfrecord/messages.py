"""Protobuf's own classes for Examples. They rewrite the records that the fast parser cannot read.

An `Example` is a `SequenceExample` without feature lists, byte for byte, so one class reads both.
"""

from __future__ import annotations

import functools
from typing import Any

from samerun._errors import import_extra
from samerun._sources.files.format import BadRecordError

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
    pool = protobuf("descriptor_pool").DescriptorPool()  # TensorFlow's are in the default one.
    pool.AddSerializedFile(file.SerializeToString())
    descriptor = pool.FindMessageTypeByName(f"samerun.{wanted}")
    return protobuf("message_factory").GetMessageClass(descriptor)
