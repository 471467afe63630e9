"""Finding the members of ustar, GNU and PAX archives, and decoding each by its last extension.

Python's tarfile takes ten times as long over a header, and stops silently at a damaged one or where
two archives are joined. Here every byte must belong to a header, a member, or zero padding.
Decoding never runs a file's code.
"""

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
from collections.abc import Callable, Iterator
from typing import Any, Literal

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
from samerun._sources.formats.images.pixels import ImageDecoder
from samerun._sources.formats.json.records import check_values, is_deeper
from samerun._storage.limits import WAY_OUT
from samerun._storage.sizes import show_size

_Read = Callable[[int, int], bytes]
MemberKind = Literal["file", "link", "partial", "other", "end"]
Member = tuple[MemberKind, bytes, int, int, int]
"""A tar member's kind and name, its first header's offset, and its data's start and stop."""

BLOCK = 512
_MOST_HEADER_BYTES = 16 << 20
_ZEROS = bytes(BLOCK)
_ADLER_MODULUS = 65521
# "partial": sparse, or continued from another volume, so that the stored bytes are not the file.
_KINDS_BY_FLAG: dict[int, MemberKind] = {
    **dict.fromkeys(b"0\x007", "file"),
    **dict.fromkeys(b"12", "link"),
    **dict.fromkeys(b"3456DNV", "other"),
}
_WITHOUT_BYTES = b"123456"
_EXTENSIONS = b"xXgLK"
_LONG_NAME, _OLD_SPARSE = b"LS"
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


def is_header(block: bytes) -> bool:
    try:
        stated = int(block[148:156].partition(b"\0")[0], 8)
    except ValueError:
        return False
    # A tar checksum sums the bytes, with its own field as spaces. Adler-32's low half sums in C.
    blanked = block[:148] + b"        " + block[156:]
    if (zlib.adler32(blanked, 0) & 0xFFFF) == stated % _ADLER_MODULUS:
        return len(block) == BLOCK
    return len(block) == BLOCK and stated == sum(memoryview(blanked).cast("b"))  # old Unixes


def find_members(read: _Read, size: int, are_checked: bool = False) -> Iterator[Member]:
    """Yield the members, and an "end" for each archive's closing zeros.

    `are_checked` skips the checksums, for bytes that indexing has checked and that hold no "end".
    """
    at = first = 0
    extended: dict[bytes, bytes] = {}
    while at < size:
        header = read(at, at + BLOCK)
        if not (len(header) == BLOCK if are_checked else is_header(header)):
            if at != first or header != _ZEROS:
                problem = "is cut off" if len(header) < BLOCK else "has no valid tar header"
                raise BadRecordError(f"it {problem} at byte {at:,}")
            at = first = _after_zeros(read, at, size)
            yield "end", b"", at, at, at
            continue
        flag, start = header[156], at + BLOCK
        has_more_map = flag == _OLD_SPARSE and header[482]  # A sparse map can span blocks.
        while has_more_map:
            has_more_map, start = any(read(start, start + BLOCK)[504:505]), start + BLOCK
        is_extension = flag in _EXTENSIONS
        length = _length(header, None if is_extension else extended.get(b"size"), at)
        if (stop := start + length) > size:
            raise BadRecordError(f"it is cut off inside the member at byte {first:,}")
        after = stop + -stop % BLOCK
        if is_extension:
            if length > _MOST_HEADER_BYTES:
                raise BadRecordError(f"it has a header of {length:,} bytes at byte {at:,}")
            if flag == _LONG_NAME:
                extended[b"path"] = read(start, stop).partition(b"\0")[0]
            elif flag in b"xX":
                _add_pax(extended, read(start, stop), at)
            at = after
            continue
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":  # GNU keeps times in the prefix's place.
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
        kind = "partial" if b"sparse" in extended else _KINDS_BY_FLAG.get(flag, "partial")
        yield "other" if name.endswith(b"/") else kind, name, first, start, stop
        at = first = after
        extended = {}


def _length(header: bytes, from_pax: bytes | None, at: int) -> int:
    if header[156] in _WITHOUT_BYTES:
        return 0
    if not from_pax and header[124] == 0x80:
        return int.from_bytes(header[125:136], "big")
    digits = from_pax or header[124:136].partition(b"\0")[0].strip() or b"0"
    try:
        if digits.isdigit():
            return int(digits, 10 if from_pax else 8)
    except ValueError:
        pass
    raise BadRecordError(f"the tar header at byte {at:,} has no valid size")


def _add_pax(extended: dict[bytes, bytes], text: bytes, at: int) -> None:
    """Add the path, size and sparseness from lines like `19 path=a/long.jpg` (19 bytes long)."""
    if b" path=" not in text and b" size=" not in text and b" GNU.sparse." not in text:
        return  # Most hold only times.
    start = 0
    while start < len(text) and text[start]:
        digits = text[start : start + 12].partition(b" ")[0]
        stop = start + int(digits) if digits.isdigit() else start
        key, equals, value = text[start + len(digits) + 1 : stop].partition(b"=")
        if not equals or stop > len(text) or not value.endswith(b"\n"):
            raise BadRecordError(f"the PAX header at byte {at:,} is damaged")
        if key in (b"path", b"size", b"GNU.sparse.name"):
            extended[key] = value[:-1]
        if key.startswith(b"GNU.sparse."):
            extended[b"sparse"] = b""
        start = stop


def _after_zeros(read: _Read, start: int, size: int) -> int:
    """Return where the next archive starts, or else `size`."""
    for at in range(start, size, 32 * BLOCK):
        chunk = read(at, at + 32 * BLOCK)
        if rest := chunk.lstrip(b"\0"):
            found = (at + len(chunk) - len(rest)) // BLOCK * BLOCK
            if found < start + 2 * BLOCK:  # An archive ends with two blocks, so this one was wiped.
                raise BadRecordError(f"it has no valid tar header at byte {start:,}")
            return found
    return size


def kind_of(column: str) -> str:
    """Name what a column holds.

    >>> [kind_of(name) for name in ("seg.png", "txt.gz", "pth")]
    ['image', 'text', 'bytes']
    """
    return _KINDS.get(column.removesuffix(".gz").rpartition(".")[2], "bytes")


def field_of(column: str) -> pa.Field:
    kind, types = kind_of(column), {"integer": pa.int64(), "text": pa.large_string()}
    label = {LABEL: kind} if kind in ("image", "json", "array") else None
    return pa.field(column, types.get(kind, pa.large_binary()), False, label)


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
    found = encoding or marked or detect_encoding(lambda: [bytes(data)], allow_damage=False)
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
