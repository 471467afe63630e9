"""Finding the records of a JSON file: on lines, in one array, or one after another.

Nothing is parsed to find them. Quotes and brackets are counted a chunk at a time.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from samerun._sources.files.encodings import chunk_bytes
from samerun._sources.formats.text import Positions, Spans, find_lines
from samerun._storage.content import Content

JsonLayout = Literal["lines", "array", "sequence"]

AS_TEXT = "To get its lines as they are, pass format='text'."

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_SPACE = b" \t\r\n"
# How much of a file shows its layout. Rows depend on it, so it is frozen.
_LAYOUT_BYTES = 1 << 16


def find_layout(content: Content, start: int) -> JsonLayout:
    """Guess the layout from a file's start. A damaged first line still counts as "lines"."""
    start = _skip_space(content, start, content.size)
    text = content.read(start, start + _LAYOUT_BYTES).decode(errors="replace")
    first, *others = [line.strip() for line in re.split(r"[\r\n]", text) if line.strip()] or [""]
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
    # A line that breaks off before a value seems to go on in the next, if the text ends there.
    is_broken_off = end == len(text) and len(others) == 1 and others[0].startswith("{")
    return "lines" if is_one_line or is_broken_off else "sequence"


def _end_of_value(text: str, is_cut: bool) -> int | None:
    """Return where the first value ends, which may be with the text, or None if it is damaged."""
    try:
        return json.JSONDecoder().raw_decode(text)[1]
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
    return _elements(content, start) if layout == "array" else _sequence(content, start)


def find_quotes(data: NDArray[np.uint8]) -> Positions:
    """Return the offsets of the quotes that no backslash escapes."""
    quotes = np.flatnonzero(data == _QUOTE)
    suspects = np.flatnonzero((data[quotes - 1] == _BACKSLASH) & (quotes > 0))
    if not len(suspects):
        return quotes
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
    for row in np.flatnonzero(is_kept & is_doubtful).tolist():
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


def _punctuation(
    content: Content, start: int
) -> Iterator[tuple[bytes, int, Positions, NDArray[np.uint8], Positions]]:
    """Yield each chunk and its offset, with its brackets and commas that are outside strings.

    Those come as three arrays: their offsets, their characters, and the depth after each.
    """
    depth = in_string = is_escaped = 0
    size = chunk_bytes(content)
    for base in range(start, content.size, size):
        chunk = content.read(base, base + size)
        data = np.frombuffer(chunk, np.uint8)
        quotes = find_quotes(data[is_escaped:]) + is_escaped
        folded = data | 32  # Square brackets become curly ones.
        positions = np.flatnonzero((folded == ord("{")) | (folded == ord("}")) | (data == _COMMA))
        positions = positions[quotes.searchsorted(positions) % 2 == in_string]
        signs = folded[positions]
        depths = depth + np.cumsum((signs == ord("{")).astype(np.int64) - (signs == ord("}")))
        yield chunk, base, positions + base, data[positions], depths
        depth = int(depths[-1]) if len(depths) else depth
        in_string = (in_string + len(quotes)) % 2
        is_escaped = min(len(chunk) - len(chunk.rstrip(b"\\")), len(chunk) - is_escaped) % 2


def _elements(content: Content, start: int) -> Iterator[Spans]:
    location, last = content.file.location, start
    for chunk, base, positions, signs, depths in _punctuation(content, start):
        is_cut = (signs == _COMMA) & (depths == 1)
        closings = np.flatnonzero(depths == 0)
        if len(closings):
            is_cut[closings[0] :] = False
        bounds = np.concatenate([[last], positions[is_cut]])
        yield Spans(chunk, base, bounds[:-1] + 1, bounds[1:])
        last = int(bounds[-1])
        if len(closings):
            end = int(positions[closings[0]])
            if signs[closings[0]] != ord("]"):
                break
            if _skip_space(content, end + 1, content.size) < content.size:
                raise ValueError(
                    f"{location} goes on after the JSON array that ends at byte {end:,}, so its "
                    "rows are not clear. Write one array of objects, or one object a line. "
                    f"{AS_TEXT}"
                )
            if _skip_space(content, last + 1, end) < end:
                yield Spans(chunk, base, np.array([last + 1]), np.array([end]))
            return
    raise _unbalanced(location, last)


def _sequence(content: Content, start: int) -> Iterator[Spans]:
    last = start
    for chunk, base, positions, signs, depths in _punctuation(content, start):
        if len(depths) and depths.min() < 0:
            break
        bounds = np.concatenate([[last], positions[(depths == 0) & (signs != _COMMA)] + 1])
        yield Spans(chunk, base, bounds[:-1], bounds[1:])
        last = int(bounds[-1])
    if _skip_space(content, last, content.size) < content.size:
        raise _unbalanced(content.file.location, last)


def _unbalanced(location: str, position: int) -> ValueError:
    return ValueError(
        f"{location} is cut off or damaged: its JSON brackets or quotes do not pair up after byte "
        f"{position:,}, so its rows cannot be counted. Copy or write it again. {AS_TEXT}"
    )
