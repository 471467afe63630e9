"""Whether a row names the columns, judged by how it differs from the rows below it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from samerun._sources.formats.csv.values import BOOLEANS, MISSING, is_number

Row = list[str]

_DIGITS = re.compile(r"[-+$€£]?[0-9][-+0-9.,:/ TZ%]*")  # Dates, times, amounts and padded ids.
_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}$")
# With the marks of Chinese, Japanese, Hindi and Arabic, and a closing quote.
_SENTENCE_END = re.compile(r"(?:(?P<question>[?\uff1f\u061f])|[.!。\uff01।])[\"'”»]?\s*$")
_YEAR = re.compile(r"(1[89]|20)[0-9][0-9]|2100")


def is_value(cell: str) -> bool:
    return len(cell) < 100 and _is_short_value(cell)


@functools.lru_cache(maxsize=4096)
def _is_short_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in BOOLEANS or bool(_DIGITS.fullmatch(cell))


def is_word(cell: str) -> bool:
    return cell not in MISSING and not is_value(cell)


def value_columns(rows: Sequence[Row]) -> list[int]:
    """Return the indices of the columns that hold mostly numbers, dates or booleans."""
    return [i for i, column in enumerate(zip(*rows, strict=True)) if _has_values(column)]


def _has_values(column: Sequence[str]) -> bool:
    cells = [cell for cell in column if cell not in MISSING]
    return 3 * sum(map(is_value, cells)) > 2 * len(cells)


def is_clear_header(row: Row, below: Sequence[Row]) -> bool:
    """Return whether a row has words above numeric columns, and no numbers except years."""
    has_values = any(is_value(cell) and not _YEAR.fullmatch(cell) for cell in row)
    columns = enumerate(zip(*below, strict=True))
    return not has_values and any(_has_values(cells) and is_word(row[i]) for i, cells in columns)


def is_header(row: Row, below: Sequence[Row]) -> bool | None:
    """Return whether a table's first row is its header, or None if it could be either."""
    below = [other for other in below if other != row]
    if not any(map(is_value, row)) and is_clear_header(row, below):
        return True
    positions = value_columns(below)
    words = sum(is_word(row[i]) for i in positions)
    own = [i for i, cell in enumerate(row) if is_value(cell)]
    if not own:
        # In a table of text, the row is data only if a cell recurs below or fits a pattern there.
        repeats = (sum(other[p] == cell for other in below) for p, cell in enumerate(row) if cell)
        if words or max(repeats, default=0) > 1:
            return bool(words)
        if _is_like_below(row, below, _address_kind):
            return False
        return None if len(below) > 1 and _is_like_below(row, below, _serial_kind) else True
    if not below:
        return False
    labels = [row[i] for i in own]
    under = [other[i] for other in below for i in own if other[i] not in MISSING]
    if words:
        return True if words >= len(own) or _are_monotonic(labels) else None
    if all(map(_YEAR.fullmatch, labels)) and _are_monotonic(labels) and set(own) & set(positions):
        is_over_years = 2 * sum(bool(_YEAR.fullmatch(cell)) for cell in under) > len(under)
        if len(labels) == 1:
            return False if is_over_years else None
        return None if is_over_years else True
    if labels == list(map(str, range(len(labels)))):
        # pandas numbers the columns that have no names, and leaves the index's name empty.
        if row[0] == "" and below[0][0] == "0":
            return True
        if len(labels) > 1 and all(row) and not any(map(str.isdigit, under)):
            named = [i for i in range(len(row)) if i not in own]
            return None if any(other[p] == row[p] for other in below for p in named) else True
        most_labels = 2 if any("." in cell for cell in under) else 3
        if len(labels) > most_labels and below[0][0] != str(len(labels)):
            return None
    if not set(own) & set(positions):  # Numbers above text, as in "id,2024" over "a,high".
        return True if any(map(is_word, row)) and all(map(_YEAR.fullmatch, labels)) else None
    return False


def is_doubtful(row: Row, below: Sequence[Row]) -> bool:
    """Return whether a row above text has empty cells like a title, or sentences like those below.

    A questionnaire's header of questions is not doubtful above its answers.
    """
    if below and all(below[0]) and not all(row[1:]):
        return True
    if all(map(_sentence_kind, row)):
        return _is_like_below(row, below, lambda cell: _sentence_kind(cell) and "either")
    return _is_like_below(row, below, _sentence_kind)


def _is_like_below(row: Row, below: Sequence[Row], kind: Callable[[str], str | None]) -> bool:
    """Return whether `kind` puts some cell of `row` in the same class as most cells below it."""
    return any(
        2 * sum(kind(other[i]) == own for other in below) > len(below)
        for i, own in enumerate(map(kind, row))
        if own
    )


def _address_kind(cell: str) -> str | None:
    """Return "://" for a URL, or the suffix of a file name or email address, or else None."""
    if cell.startswith(("http://", "https://", "s3://", "gs://")):
        return "://"
    ending = _ENDING.search(cell[-6:])
    return ending[0].lower() if ending else None


def _serial_kind(cell: str) -> str | None:
    """Return a short cell's pattern, as "LJ0-0" for "LJ001-0002", or None if it has no digits."""
    pattern, count = re.subn(r"[0-9]+", "0", cell) if len(cell) < 100 else ("", 0)
    return pattern if count else None


def _sentence_kind(cell: str) -> str | None:
    if end := _SENTENCE_END.search(cell[-8:]):
        return "question" if end["question"] else "statement"
    return "statement" if cell.count(" ") > 5 else None


def _are_monotonic(labels: list[str]) -> bool:
    """Return whether values only rise or only fall, as years, dates and wavelengths do."""
    keys = [(len(re.split(r"[.,]", label)[0]), label) for label in labels]
    return len(set(keys)) == len(keys) and keys in (sorted(keys), sorted(keys, reverse=True))
