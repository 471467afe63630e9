"""Splitting CSV text into records and fields, as an Arrow table of strings.

A quote opens a field only at the field's start, and only if the matching quote ends that field. Any
other quote is text, so an unclosed one cannot swallow later rows. Arrow parses well-formed records.
Regular expressions here parse the others, which are then rewritten so that Arrow reads them alike.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from samerun._errors import counted
from samerun._sources.files.encodings import NOT_UTF8
from samerun._sources.files.format import BLOCK_BYTES
from samerun._sources.formats.csv.values import spread, texts
from samerun._storage.limits import WAY_OUT, LimitError
from samerun._storage.sizes import show_size

# Blocks are made of whole chunks, so this is frozen.
CHUNK_BYTES = 4 << 20
MOST_COLUMNS = 100_000

_INSIDE = rb'[^"]*+(?:""[^"]*+)*+'
_REST_OF_LINE = re.compile(rb"[^\r\n]*+(\r?\n?)")
_EMPTY_LINES = re.compile(rb"[\r\n]++")
_ESCAPES = [("\ufdd0", "\ufdd0\ufdd1"), ("\0", "\ufdd0\ufdd2")]

Read = Callable[[int, int], bytes]


class Dialect(NamedTuple):
    delimiter: str
    is_quoted: bool = True
    is_padded: bool = False
    """Whether spaces follow each delimiter."""


class CsvRecord(NamedTuple):
    start: int
    stop: int
    cells: list[bytes]
    is_unclosed: bool


class CsvChunk(NamedTuple):
    size: int
    """The bytes of text that it was parsed from."""
    table: pa.Table
    """A column for each field, and a last one that says why a row is bad, or else is null. A bad
    row keeps its first field, and the others are empty."""


def records(data: bytes, dialect: Dialect, start: int, is_all: bool) -> Iterator[CsvRecord]:
    """Yield each record, and one for each run of empty lines.

    Unless `data` is all that is left of the file, stop before a record that may be incomplete.
    """
    field, opening = _field_patterns(dialect)
    delimiter = dialect.delimiter.encode()
    while start < len(data):
        if empty := _EMPTY_LINES.match(data, start):
            yield CsvRecord(start, empty.end(), [b""], False)
            start = empty.end()
            continue
        end, is_unclosed = _REST_OF_LINE.match(data, start), False
        assert end is not None
        if not dialect.is_quoted or data.find(b'"', start, end.start(1)) < 0:
            cells = data[start : end.start(1)].split(delimiter, MOST_COLUMNS)
        else:
            at, cells = start - 1, []
            while not cells or (data.startswith(delimiter, at) and len(cells) <= MOST_COLUMNS):
                match = field.match(data, at + 1)
                assert match is not None
                if match[1] is None and (opened := opening.match(data, at + 1)):
                    if opened.end() == len(data) and not is_all:
                        return
                    is_unclosed |= data.count(b'"', *match.span()) == 1 and delimiter != b"\t"
                cells.append(match[0] if match[1] is None else match[1].replace(b'""', b'"'))
                at = match.end()
            end = _REST_OF_LINE.match(data, at)
            assert end is not None
        if end.start(1) == len(data) and not is_all:
            return
        yield CsvRecord(start, end.end(), cells, is_unclosed)
        start = end.end()


def parse_chunks(
    read: Read,
    span: range,
    dialect: Dialect,
    width: int,
    most_bytes: int,
    location: str,
    joined_bytes: int = 0,
) -> Iterator[CsvChunk]:
    """Parse a span of whole records, a few megabytes at a time. Empty lines are left out.

    Well-formed chunks are joined until they hold `joined_bytes`, but never across a block's end.
    """
    start = block_end = span.start
    size = usual = min(CHUNK_BYTES, most_bytes)
    while start < span.stop:
        if start >= block_end:
            block_end, may_join = start + BLOCK_BYTES, joined_bytes > usual
        chunk, stop = None, min(start + size, span.stop)
        if may_join:
            least = min(joined_bytes, block_end - start)
            chunk = _parse_joined(read, range(start, span.stop), usual, least, dialect, width)
            may_join = chunk is not None
        if chunk := chunk or _parse_chunk(read(start, stop), dialect, width, stop == span.stop):
            yield chunk
            start, size = start + chunk.size, usual
        elif size < most_bytes:
            size = min(2 * size, most_bytes)
        else:
            raise too_long(location, most_bytes)


def too_long(location: str, most_bytes: int) -> LimitError:
    return LimitError(
        f"{location} has a row past the limit of {show_size(most_bytes)}, or a quote that is not "
        f"closed within it. {WAY_OUT}"
    )


def _parse_chunk(data: bytes, dialect: Dialect, width: int, is_all: bool) -> CsvChunk | None:
    """Parse the whole records at the start of `data`, if there are any."""
    if not (is_all or _after_last_line(data, len(data))):
        return None
    if size := _regular_size(data, dialect, is_all):
        with contextlib.suppress(pa.ArrowInvalid):
            return CsvChunk(size, _parse(memoryview(data)[:size], dialect, width, {}))
    return _parse_malformed(data, dialect, width, is_all)


def _parse_joined(
    read: Read, span: range, chunk_bytes: int, least: int, dialect: Dialect, width: int
) -> CsvChunk | None:
    """Parse the first chunks of a span as one, until they hold `least` bytes, if well-formed."""
    start = span.start
    while start < min(span.start + least, span.stop):
        stop = min(start + chunk_bytes, span.stop)
        if not (size := _regular_size(read(start, stop), dialect, stop == span.stop)):
            return None
        start += size
    with contextlib.suppress(pa.ArrowInvalid):
        return CsvChunk(start - span.start, _parse(read(span.start, start), dialect, width, {}))
    return None


def _after_last_line(data: bytes, stop: int) -> int:
    newline = data.rfind(b"\n", 0, stop)
    return max(newline, data.rfind(b"\r", newline + 1, stop)) + 1


def _regular_size(data: bytes, dialect: Dialect, is_all: bool) -> int:
    """Return where the last whole record ends, or 0 if there is none or a quote is out of place."""
    size = len(data) if is_all else _after_last_line(data, len(data))
    if not (size and dialect.is_quoted and b'"' in data):
        return size
    codes = np.frombuffer(data, np.uint8, size)
    quotes = np.flatnonzero(codes == ord('"'))
    is_edge = np.zeros(256, bool)
    is_edge[list(f'"\r\n{dialect.delimiter}'.encode())] = True
    # With mode="clip", a quote at either end of the data counts as its own neighbour, and passes.
    for neighbours in (quotes[::2] - 1, quotes[1::2] + 1):
        if not is_edge[codes.take(neighbours, mode="clip")].all():
            return 0
    if len(quotes) % 2 and size == len(data):
        return 0
    while (before := int(quotes.searchsorted(size))) % 2:
        size = _after_last_line(data, int(quotes[before - 1]))
    return size


def _parse_malformed(data: bytes, dialect: Dialect, width: int, is_all: bool) -> CsvChunk | None:
    """Do what `_parse_chunk` does, after rewriting the malformed records."""
    regular, delimiter = _regular_record(dialect, width), dialect.delimiter.encode()
    is_text = _is_utf8(data)
    lines: list[bytes] = []
    bad: dict[int, str] = {}
    at = 0
    while True:
        while (match := regular.match(data, at)) and (is_text or _is_utf8(match[0])):
            lines.append(match[0])
            at = match.end()
        if (record := next(records(data, dialect, at, is_all), None)) is None:
            return CsvChunk(at, _parse(b"".join(lines), dialect, width, bad)) if at else None
        at, cells = record.stop, record.cells
        is_blank = len(cells) != width and not any(cell.strip(b" \t") for cell in cells)
        if is_blank or data[record.start] in b"\r\n":
            continue
        reason = None if _is_utf8(b",".join(cells)) else NOT_UTF8
        if record.is_unclosed:
            reason = "it opens a quote that is not closed"
        elif len(cells) > 1 and width == 1:
            reason = (
                f"it holds {dialect.delimiter!r} outside quotes, but the table has one column. If "
                "that is text, pass a delimiter= that the file does not have"
            )
        elif len(cells) != width:
            reason = f"it has {counted(len(cells), 'field')} instead of {width:,}"
        if reason:
            bad[len(lines)] = reason
            cells = [cells[0].decode(errors="replace").encode() or b" ", *[b""] * (width - 1)]
        if dialect.is_quoted:
            cells = [b'"%s"' % cell.replace(b'"', b'""') for cell in cells]
        lines.append(delimiter.join(cells) + b"\n")


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _parse(data: bytes | memoryview, dialect: Dialect, width: int, bad: dict[int, str]) -> pa.Table:
    # The empty line keeps Arrow from dropping a byte-order mark, and from refusing an empty text.
    text, names = b"".join([b"\n", data]), list(map(str, range(width)))
    # Older releases of Arrow can miss a delimiter that follows a zero byte (GH-50481).
    escapes = _ESCAPES if b"\0" in text else []
    for plain, escaped in escapes:
        text = text.replace(plain.encode(), escaped.encode())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char='"' if dialect.is_quoted else False,
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    for plain, escaped in reversed(escapes):
        table = pa.table([pc.replace_substring(c, escaped, plain) for c in table.columns], names)
    if not bad:
        return table.append_column("reason", pa.nulls(table.num_rows, pa.large_string()))
    is_bad = np.zeros(table.num_rows, bool)
    is_bad[list(bad)] = True
    return table.append_column("reason", spread(texts(bad.values()), is_bad))


@functools.lru_cache(maxsize=32)
def _field_patterns(dialect: Dialect) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Return the patterns of a field, and of an opening quote with all that it could enclose."""
    ends = re.escape(dialect.delimiter.encode()) + rb"\r\n"
    spaces = b"" if dialect.delimiter == " " else b" *+"
    opening = spaces + b'"' if dialect.is_padded else b'"'
    field = rb'%s(%s)"%s(?![^%s])|[^%s]*+' % (opening, _INSIDE, spaces, ends, ends)
    return re.compile(field), re.compile(rb'%s%s"?%s' % (opening, _INSIDE, spaces))


@functools.lru_cache(maxsize=32)
def _regular_record(dialect: Dialect, width: int) -> re.Pattern[bytes]:
    delimiter = re.escape(dialect.delimiter.encode())
    field = rb"[^%s\r\n]*+" % delimiter
    if dialect.is_quoted:
        field = rb'(?>"%s"|(?!%s")%s)' % (_INSIDE, b" *+" if dialect.is_padded else b"", field)
    return re.compile(rb"(?![\r\n])%s(?:%s%s){%d}+[\r\n]++" % (field, delimiter, field, width - 1))
