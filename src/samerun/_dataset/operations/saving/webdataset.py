"""WebDataset shards: a row is consecutive tar members, one for each column that has a value.

A member's extension says how to decode it, so a column gains one unless its name already fits. The
first member, which other readers skip, has the columns' own names and types for `read`.
"""

from __future__ import annotations

import io
import itertools
import json
import re
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import types

from samerun._dataset.operations.saving.rows import Row, UnfitError, exactly, holds_arrays, to_array
from samerun._dataset.operations.saving.writer import Groups, SavedColumns, ShardWriter
from samerun._sources.files import schema as schemas
from samerun._sources.files.columns import to_values
from samerun._sources.files.schema import LABEL, SAVED, array_spec, is_list, is_number
from samerun._sources.formats.webdataset.format import KEY
from samerun._sources.formats.webdataset.members import kind_of

_HEADER = "__samerun__/columns-1"
_EXTENSIONS = {"text": "txt", "integer": "cls", "json": "json", "array": "npy", "bytes": "bin"}
_ANY_JSON = {LABEL: b"json"}
# Characters that would end a key early, leave the folder, hide a member, or be taken for an escape.
_UNSAFE_IN_KEY = re.compile(r"[.%\\\x00-\x1f\x7f]|^[/_]|/(?=/|\Z)")


class WebDatasetWriter(ShardWriter):
    suffix = "tar"

    def field_of(self, name: str, values: list[object]) -> pa.Field:
        """Let a column that is named as JSON hold any JSON, as it does in a WebDataset."""
        if kind_of(name) != "json" or all(value is None for value in values):
            return super().field_of(name, values)
        return pa.field(name, pa.large_binary(), any(v is None for v in values), _ANY_JSON)

    def write(self, file: BinaryIO, groups: Groups, columns: SavedColumns, first_id: int) -> None:
        encodings = list(_encodings(columns.schema))
        fields = [_header_field(*each) for each in encodings]
        _add_member(file, _HEADER, pa.schema(fields).serialize().to_pybytes())
        has_keys = any(encoding == "key" for _, encoding, _ in encodings)
        numbers, last_key = itertools.count(first_id), None
        for rows in groups:
            members = {
                extension: _encoded([row.get(field.name) for row in rows], field, encoding)
                for field, encoding, extension in encodings
                if encoding != "key"
            }
            keys = _escaped_keys(rows) if has_keys else None
            for i, number in zip(range(len(rows)), numbers, strict=False):
                key = f"{number:012d}" if keys is None else keys[i]
                # Neighbours with one key would be read as one row.
                last_key = f"{key}%-{number}" if key in ("", last_key) else key
                present = [(name, each[i]) for name, each in members.items() if each[i] is not None]
                for extension, data in present or [("_none", b"")]:
                    _add_member(file, f"{last_key}.{extension}", data or b"")
        file.write(bytes(2 * tarfile.BLOCKSIZE))


def _escaped_keys(rows: list[Row]) -> list[str]:
    keys = to_array([row[KEY] for row in rows], pa.large_string(), KEY).to_pylist()
    return [_UNSAFE_IN_KEY.sub(lambda match: f"%{ord(match[0]):02X}", key) for key in keys]


def _add_member(file: BinaryIO, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    header = member.tobuf(tarfile.PAX_FORMAT, "utf-8")
    file.writelines((header, data, bytes(-len(data) % tarfile.BLOCKSIZE)))


def _encodings(schema: pa.Schema) -> Iterator[tuple[pa.Field, str, str]]:
    """Yield each column, its encoding, and a unique file extension for its tar members."""
    taken = set()
    for number, field in enumerate(schema):
        encoding = _encoding_of(field)
        stem = re.sub(r"[^a-z0-9_.-]", "_", field.name.lower())[-100:].strip("._") or "column"
        found = "gzip" if stem.rpartition(".")[2] == "gz" else kind_of(stem)
        if (encoding, found) == ("bytes", "image"):
            encoding = found
        extension = stem if encoding == found else f"{stem}.{_EXTENSIONS.get(encoding, encoding)}"
        while extension in taken:
            extension = f"{number}.{extension}"
        taken.add(extension)
        yield field, encoding, extension


def _encoding_of(field: pa.Field) -> str:
    kind = field.type
    if field.metadata == _ANY_JSON:
        return "json"
    if types.is_large_string(kind):
        return "key" if field.name == KEY and not field.nullable else "text"
    if types.is_large_binary(kind):
        return "bytes"
    if types.is_integer(kind) and kind != pa.uint64():
        return "integer"
    if _is_json(kind, in_list=False):
        return "array" if holds_arrays(field) else "json"
    return "array" if holds_arrays(field) or array_spec(field.with_nullable(False)) else "arrow"


def _is_json(kind: pa.DataType, *, in_list: bool) -> bool:
    """Return whether values of this type keep their Python types through a JSON round trip."""
    if types.is_struct(kind):
        return all(_is_json(member.type, in_list=in_list) for member in kind)
    if is_list(kind):
        return (in_list or types.is_large_list(kind)) and _is_json(kind.value_type, in_list=True)
    if is_number(kind):
        return in_list or kind not in (pa.uint64(), pa.float32(), pa.float16())
    return kind in (pa.large_string(), pa.null())


def _header_field(field: pa.Field, encoding: str, extension: str) -> pa.Field:
    metadata = {SAVED: json.dumps([encoding, extension]).encode()}
    is_ragged_array = encoding == "array" and not array_spec(field.with_nullable(False))
    if encoding == "image" or is_ragged_array or field.metadata == _ANY_JSON:
        return pa.field(field.name, pa.large_binary(), field.nullable, metadata | {LABEL: encoding})
    return field.with_metadata(metadata)


def _encoded(values: list[object], field: pa.Field, encoding: str) -> list[bytes | None]:
    name, kind = field.name, schemas.with_nulls(field.type)
    present = [value for value in values if value is not None]
    if encoding == "array":
        encoded = [_npy(value, field) for value in present]
    elif encoding == "arrow":
        encoded = [_arrow_stream(to_array([value], kind, name)) for value in present]
    elif field.metadata == _ANY_JSON:
        encoded = [_any_json(value, name) for value in present]
    else:
        typed = to_values(to_array(present, kind, name), field)
        if encoding in ("json", "integer"):
            typed = list(map(json.dumps, typed))
        encoded = [value.encode() if isinstance(value, str) else value for value in typed]
    rest = iter(encoded)
    return [None if value is None else next(rest) for value in values]


def _npy(value: object, field: pa.Field) -> bytes:
    kind = field.type
    while is_list(kind):
        kind = kind.value_type
    dtype, stream = schemas.numpy_dtype(kind), io.BytesIO()
    assert dtype is not None
    if is_list(field.type):
        array = exactly(np.asarray(value), dtype, field.name)
    else:
        array = exactly([value], dtype, field.name).reshape(())
    np.save(stream, array.copy("C"), allow_pickle=False)
    return stream.getvalue()


def _arrow_stream(array: pa.Array) -> bytes:
    batch, sink = pa.record_batch([array], ["value"]), io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def _any_json(value: object, name: str) -> bytes:
    def number(item: object) -> object:
        if isinstance(item, np.generic | np.ndarray) and item.dtype.kind in "biuf":
            return item.tolist()
        problem = f"its name makes it JSON, which cannot hold a {type(item).__name__}"
        raise UnfitError(name, problem, "Rename it in map(), or parse it with json.loads")

    return json.dumps(value, default=number).encode()
