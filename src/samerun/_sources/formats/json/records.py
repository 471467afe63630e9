"""Finding the records of a JSON file, and parsing them to what `json.loads` gives.

Records lie on lines, in one array, or one after another. To find them, quotes and brackets are
counted a chunk at a time, and nothing is parsed. orjson parses them where it agrees with `json`: it
refuses NaN, Infinity and lone surrogates, and silently rounds integers past 64 bits.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from samerun._errors import show
from samerun._sources.files.encodings import NOT_UTF8, chunk_bytes
from samerun._sources.files.format import BadRecordError
from samerun._sources.formats.text import Positions, Spans, find_lines
from samerun._storage.content import Content
from samerun._storage.limits import NO_LIMITS, WAY_OUT, Limits

JsonLayout = Literal["lines", "array", "sequence"]
Record = bytes | memoryview

AS_TEXT = "To get its lines as they are, pass format='text'."
MOST_VALUES = 1 << 23
"""The most values in one record. A parsed value takes up to 30 times the bytes of its text."""

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_SPACE = b" \t\r\n"
# How much of a file shows its layout. Rows depend on it, so it is frozen.
_LAYOUT_BYTES = 1 << 16
_CHUNK = 1 << 20
_DECODER = json.JSONDecoder()
_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def find_layout(content: Content, start: int) -> JsonLayout:
    """Guess the layout from a file's start. A damaged first line still counts as "lines"."""
    start = _skip_space(content, start, content.size)
    text = content.read(start, start + _LAYOUT_BYTES).decode(errors="replace")
    lines = map(str.strip, text.replace("\r", "\n").split("\n"))
    first, *others = list(filter(None, lines)) or [""]
    end = _end_of_value(text, is_cut=start + _LAYOUT_BYTES < content.size)
    is_one_line = end is not None and end <= len(first)
    is_before_row = bool(others) and others[0].startswith("{") and others[0].endswith("}")
    if text.startswith("["):
        is_stray_line = is_one_line or (end is None and first != "[")
        return "lines" if is_stray_line and is_before_row else "array"
    if not text.startswith("{"):
        return "lines"
    if end is None:
        return "sequence" if first == "{" and not is_before_row else "lines"
    if not others:
        return "sequence" if text[end:].lstrip().startswith("{") else "lines"
    if first == "{}":  # It looks the same in both layouts, so the next object decides.
        following = next((line for line in others if line != "{}"), "")
        return "sequence" if following == "{" else "lines"
    # A first line cut off before a value parses as if it went on in the next, if that is the last.
    is_broken_off = end == len(text) and len(others) == 1 and others[0].startswith("{")
    return "lines" if is_one_line or is_broken_off else "sequence"


def _end_of_value(text: str, is_cut: bool) -> int | None:
    """Return where the first JSON value ends (the text's end if cut off), or None if damaged."""
    try:
        return _DECODER.raw_decode(text)[1]
    except json.JSONDecodeError as error:
        is_at_end = len(text.rstrip()) - error.pos < 16 or error.msg.startswith("Unterminated")
        return len(text) if is_cut and is_at_end else None
    except (ValueError, RecursionError):
        return None


def find_records(content: Content, start: int, layout: JsonLayout) -> Iterator[Spans]:
    """Yield each record, perhaps with white space round it."""
    if layout == "lines":
        return (_without_blanks(content, lines) for lines in find_lines(content, start))
    start = _skip_space(content, start, content.size)
    found = _punctuation(content.chunks(start, chunk_bytes(content)), start)
    return (_elements if layout == "array" else _sequence)(content, start, found)


def find_quotes(data: NDArray[np.uint8]) -> Positions:
    """Return the offsets of the quotes that no backslash escapes."""
    quotes = np.flatnonzero(data == _QUOTE)
    suspects = np.flatnonzero((data[quotes - 1] == _BACKSLASH) & (quotes > 0))
    if not len(suspects):
        return quotes
    if not (data[quotes[suspects] - 2] == _BACKSLASH).any():
        return np.delete(quotes, suspects)
    slashes = np.flatnonzero(data == _BACKSLASH)
    runs = slashes[np.diff(slashes, prepend=-2) > 1]
    positions = quotes[suspects]
    lengths = positions - runs[runs.searchsorted(positions) - 1]
    return np.delete(quotes, suspects[lengths % 2 == 1])


def _without_blanks(content: Content, lines: Spans) -> Spans:
    chunk, base, starts, stops = lines
    is_kept = stops > starts
    is_doubtful = starts < base
    if chunk:
        is_doubtful |= np.frombuffer(chunk, np.uint8).take(starts - base, mode="clip") <= 32
    for row in (is_kept & is_doubtful).nonzero()[0].tolist():
        start, stop = int(starts[row]), int(stops[row])
        has_text = bool(chunk[max(0, start - base) : max(0, stop - base)].strip(_SPACE))
        is_kept[row] = has_text or (start < base and _skip_space(content, start, stop) < stop)
    return lines.only(is_kept)


def _skip_space(content: Content, start: int, stop: int) -> int:
    size = 256
    while start < stop:
        chunk = content.read(start, min(start + size, stop))
        if rest := chunk.lstrip(_SPACE):
            return start + len(chunk) - len(rest)
        start, size = start + len(chunk), chunk_bytes(content)
    return stop


class _Punctuation(NamedTuple):
    """A chunk and its offset, with those of its brackets and commas that are outside strings."""

    chunk: bytes
    base: int
    positions: Positions
    signs: NDArray[np.uint8]
    depths: Positions
    """The nesting depth after each bracket or comma."""


def _punctuation(chunks: Iterable[bytes], base: int = 0) -> Iterator[_Punctuation]:
    depth = in_string = is_escaped = 0
    for chunk in chunks:
        data = np.frombuffer(chunk, np.uint8)
        quotes = find_quotes(data[is_escaped:]) + is_escaped
        folded = data | 32  # Square brackets become curly ones.
        positions = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (data == _COMMA))
        positions = positions[quotes.searchsorted(positions) % 2 == in_string]
        signs = folded[positions]
        depths = depth + np.cumsum((signs == ord("{")).astype(np.int64) - (signs == ord("}")))
        yield _Punctuation(chunk, base, positions + base, data[positions], depths)
        base += len(chunk)
        depth = int(depths[-1]) if len(depths) else depth
        in_string = (in_string + len(quotes)) % 2
        is_escaped = min(len(chunk) - len(chunk.rstrip(b"\\")), len(chunk) - is_escaped) % 2


def _elements(content: Content, last: int, found: Iterator[_Punctuation]) -> Iterator[Spans]:
    """Yield the elements of the array that opens at the offset `last`."""
    for chunk, base, positions, signs, depths in found:
        is_bound = (signs == _COMMA) & (depths == 1)
        closings = np.flatnonzero(depths == 0)
        if len(closings):
            is_bound[closings[0] :] = False
        bounds = np.concatenate([[last], positions[is_bound]])
        yield Spans(chunk, base, bounds[:-1] + 1, bounds[1:])
        last = int(bounds[-1])
        if len(closings):
            end = int(positions[closings[0]])
            if signs[closings[0]] != ord("]"):
                break
            if _skip_space(content, end + 1, content.size) < content.size:
                raise ValueError(
                    f"{content.file.location} goes on after the JSON array that ends at byte "
                    f"{end:,}, so its rows are not clear. Write one array of objects, or one "
                    f"object a line. {AS_TEXT}"
                )
            if _skip_space(content, last + 1, end) < end:
                yield Spans(chunk, base, np.array([last + 1]), np.array([end]))
            return
    raise _unbalanced(content, last)


def _sequence(content: Content, last: int, found: Iterator[_Punctuation]) -> Iterator[Spans]:
    """Yield the values that follow one another from the offset `last` on."""
    for chunk, base, positions, signs, depths in found:
        if depths.min(initial=0) < 0:
            break
        bounds = np.concatenate([[last], positions[(depths == 0) & (signs != _COMMA)] + 1])
        yield Spans(chunk, base, bounds[:-1], bounds[1:])
        last = int(bounds[-1])
    if _skip_space(content, last, content.size) < content.size:
        raise _unbalanced(content, last)


def _unbalanced(content: Content, at: int) -> ValueError:
    return ValueError(
        f"{content.file.location} is cut off or damaged: its JSON brackets or quotes do not pair "
        f"up after byte {at:,}, so its rows cannot be counted. Copy or write it again. {AS_TEXT}"
    )


class ParsedRows(NamedTuple):
    good: list[dict[str, Any]]
    reasons: list[str]
    """Why the other records are bad."""
    needs_checks: bool
    """Whether orjson alone might have let a wrong row through."""


def load_rows(records: Sequence[Record], limits: Limits) -> ParsedRows:
    nesting = limits.nesting
    try:
        if max(map(len, records), default=0) > MOST_VALUES:
            for record in records:
                check_values(record, limits)
        values = list(map(orjson.loads, records))
        if set(map(type, values)) <= {dict} and not any(_examine(values, nesting)):
            return ParsedRows(values, [], False)
    except (orjson.JSONDecodeError, BadRecordError):
        pass
    good, reasons, needs_checks = [], [], False
    for record in records:
        try:
            needs_checks |= len(record) > MOST_VALUES
            check_values(record, limits)
            row = _load_object(record)
            is_deep, has_huge = _examine([row], nesting)
            needs_checks |= is_deep or has_huge
            if is_deep:
                raise BadRecordError(f"it is nested past the limit of {nesting} levels. {WAY_OUT}")
            good.append(_load_with_stdlib(record) if has_huge else row)
        except BadRecordError as error:
            reasons.append(str(error))
    return ParsedRows(good, reasons, needs_checks)


def check_values(record: Record, limits: Limits) -> None:
    """Refuse a record of too many values before parsing it, by counting commas and brackets."""
    if len(record) > MOST_VALUES and limits != NO_LIMITS:
        signs = (found.signs.tobytes() for found in _punctuation(_chunks(record)))
        counts = accumulate(len(some.translate(None, b"]}")) for some in signs)
        if any(count > MOST_VALUES for count in counts):
            raise BadRecordError(f"it has more than the limit of {MOST_VALUES:,} values. {WAY_OUT}")


def is_deeper(text: bytes, most: int) -> bool:
    return any(found.depths.max(initial=0) > most for found in _punctuation(_chunks(text)))


def _chunks(record: Record) -> Iterator[bytes]:
    return (bytes(record[at : at + _CHUNK]) for at in range(0, len(record), _CHUNK))


def of_type(kind: type, values: list[Any], kinds: set[type]) -> list[Any]:
    """Return the values of one type. `kinds` has the types of them all."""
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is kind]


def is_unicode(text: str) -> bool:
    """Return whether text is free of lone surrogates, which a column's name cannot hold."""
    return text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text)


def _load_object(record: Record) -> dict[str, Any]:
    try:
        value = orjson.loads(record)
    except orjson.JSONDecodeError:
        value = _load_with_stdlib(record)
    if not isinstance(value, dict):
        raise BadRecordError(f"it is {_KINDS.get(type(value), 'a number')}, not a JSON object")
    if not is_unicode("".join(value)):
        raise BadRecordError("one of its keys has half of a surrogate pair, so names no column")
    return value


def _load_with_stdlib(record: Record) -> Any:
    try:
        # Files that were joined keep the byte-order mark of each.
        return json.loads(str(record, "utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecordError(NOT_UTF8) from None
    except json.JSONDecodeError as error:
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        cause = f"{error.msg.removesuffix(' at')} at character {error.pos:,}"
        raise BadRecordError(f"it is not valid JSON ({cause}, in {show(near)})") from None
    except RecursionError:
        raise BadRecordError("it is nested past the limit of what Python can parse") from None
    except ValueError as error:
        raise BadRecordError(f"it has an integer that Python refuses ({error})") from None


def _examine(level: list[Any], nesting: int) -> tuple[bool, bool]:
    """Return whether values are nested too deeply, and whether a float may be a rounded integer."""
    has_huge = False
    for depth in range(nesting + 1):
        kinds = set(map(type, level))
        if floats := of_type(float, level, kinds):
            has_huge = has_huge or min(floats) <= -(2**63) or max(floats) >= 2**63
        if dict not in kinds and list not in kinds:
            return False, has_huge
        if depth < nesting:
            inside = map(dict.values, of_type(dict, level, kinds))
            level = list(chain.from_iterable(chain(inside, of_type(list, level, kinds))))
    return True, has_huge
