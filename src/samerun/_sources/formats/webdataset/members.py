"""Decoding a WebDataset member by its last extension. Nothing here can run a file's code."""

from __future__ import annotations

import contextlib
import functools
import gzip
import io
import json
import math
import re
import tokenize
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import show
from samerun._samples.types import Sample
from samerun._sources.files.columns import to_values
from samerun._sources.files.conform import as_plain
from samerun._sources.files.encodings import detect_encoding, marked_encoding
from samerun._sources.files.format import BadRecordError
from samerun._sources.files.options import Options
from samerun._sources.files.schema import LABEL, SAVED, with_nulls
from samerun._sources.formats import IMAGE_SUFFIXES
from samerun._sources.formats.images.pixels import ImageDecoder, image_field
from samerun._sources.formats.json.records import check_values, is_deeper
from samerun._storage.limits import WAY_OUT
from samerun._storage.sizes import show_size

Data = bytes | memoryview
Decode = Callable[[Data], Sample]

_KINDS = {
    **dict.fromkeys(IMAGE_SUFFIXES.split(), "image"),
    **dict.fromkeys(("cls", "cls2", "index", "inx"), "integer"),
    **dict.fromkeys(("txt", "text", "transcript", "id"), "text"),  # An id may start with 0.
    **dict.fromkeys(("json", "jsn"), "json"),
    "npy": "array",
}
_INTEGER = re.compile(rb"(?:\xef\xbb\xbf)?\s*([-+]?\d{1,100})\s*")
_CHUNK = 1 << 20


def kind_of(column: str) -> str:
    """Name what a column holds.

    >>> [kind_of(name) for name in ("seg.png", "txt.gz", "pth")]
    ['image', 'text', 'bytes']
    """
    return _KINDS.get(column.removesuffix(".gz").rpartition(".")[2], "bytes")


def field_of(column: str) -> pa.Field:
    if (kind := kind_of(column)) == "image":
        return image_field(column)
    if kind in ("json", "array"):
        return pa.field(column, pa.large_binary(), False, {LABEL: kind})
    types = {"integer": pa.int64(), "text": pa.large_string(), "bytes": pa.large_binary()}
    return pa.field(column, types[kind], False)


def decoder_of(column: str, options: Options, images: ImageDecoder) -> Decode:
    decoders: dict[str, Decode] = {
        "image": images.decode,
        "integer": _integer,
        "text": functools.partial(_text, encoding=options.encoding),
        "json": functools.partial(_json, options=options),
        "array": _array,
        "bytes": bytes,
    }
    decode = decoders[kind_of(column)]
    if column.rpartition(".")[2] == "gz":
        return lambda data: decode(gunzip(data, options.limits.record_bytes))
    return decode


def saved_decoder(field: pa.Field, options: Options, images: ImageDecoder) -> tuple[str, Decode]:
    """Return the extension under which `Dataset.save` stored a column, and how to decode it."""
    how, extension = json.loads(field.metadata[SAVED])
    own: dict[str, Decode] = {
        "text": _exact_text,
        "array": lambda data: _array(data)[()],  # One without axes becomes a scalar.
        "arrow": functools.partial(_arrow_value, field=field),
    }
    return extension, own.get(how) or decoder_of(extension, options, images)


def _exact_text(data: Data) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeError as error:
        raise BadRecordError(f"it is not UTF-8 text ({error})") from None


def _arrow_value(data: Data, field: pa.Field) -> Sample:
    try:
        batch = pa.ipc.open_stream(bytes(data)).read_next_batch()
        batch.validate(full=True)
        [value] = to_values(as_plain(batch.column(0), with_nulls(field.type)), field)
    except (pa.ArrowException, OSError, ValueError, IndexError, StopIteration) as error:
        raise BadRecordError(f"it is not an Arrow stream of one value ({error})") from None
    return value


def _integer(data: Data) -> int:
    if (match := _INTEGER.fullmatch(data)) and -(2**63) <= (value := int(match[1])) < 2**63:
        return value
    raise BadRecordError(f"{show(bytes(data[:40]))} is not a 64-bit integer")


def _text(data: Data, encoding: str | None) -> str:
    if encoding is None:
        with contextlib.suppress(UnicodeError):  # Most members are UTF-8, so try that first.
            return str(data, "utf-8").removeprefix("\ufeff")
    marked = None if encoding else marked_encoding(bytes(data[:4]))
    found = encoding or marked or detect_encoding([bytes(data)], allow_damage=False)
    try:
        text = str(data, found)
    except UnicodeError as error:
        tried = encoding or marked or "UTF-8 or cp1252"
        raise BadRecordError(f"it is not {tried} text ({error}). Pass its encoding=") from None
    if found == "cp1252" and not encoding:
        warnings.warn(
            "Some text members of a WebDataset are not UTF-8, so they are read as cp1252. If that "
            "is wrong, or to silence this, pass encoding=.",
            stacklevel=1,
        )
    return text.removeprefix("\ufeff") if marked else text


def _json(data: Data, options: Options) -> Sample:
    check_values(data, options.limits)
    text, most = _text(data, options.encoding), options.limits.nesting
    if text.count("[") + text.count("{") > most and is_deeper(text.encode(errors="replace"), most):
        raise BadRecordError(f"its JSON is nested past the limit of {most} levels. {WAY_OUT}")
    try:
        # Not orjson, which rounds integers past 64 bits, and refuses the NaN that Python writes.
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRecordError(f"it is not valid JSON ({error})") from None


def _array(data: Data) -> NDArray[Any]:
    npy, stream = np.lib.format, io.BytesIO(data)
    try:
        version = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.hasobject:
            raise BadRecordError("it is an array of pickled objects, which are never loaded")
        # NumPy would first allocate whatever the header claims.
        if math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
            raise ValueError(f"its size does not fit its shape, {shape}")
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False)
    except (ValueError, TypeError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise BadRecordError(f"it is not a valid .npy array ({error})") from None


def gunzip(data: Data, most: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            # Measured first, so that a member past the limit never takes memory.
            first = stream.read(_CHUNK)
            size = len(first)
            while size <= most and (chunk := stream.read(_CHUNK)):
                size += len(chunk)
            if size > most:
                raise BadRecordError(f"it expands past the limit of {show_size(most)}. {WAY_OUT}")
            if size == len(first):
                return first
            stream.seek(0)
            return stream.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise BadRecordError(f"it is not valid gzip ({error})") from None
