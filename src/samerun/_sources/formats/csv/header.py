"""Whether a row names the columns, judged by how it differs from the rows below it."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from samerun._sources.formats.csv.values import BOOLEANS, MISSING, is_number

Row = list[str]

_DIGITS = re.compile(r"[-+$€£]?[0-9][-+0-9.,:/ TZ%]*")  # Dates, times, amounts and padded ids.
_YEAR = re.compile(r"(1[89]|20)[0-9][0-9]|2100")


@functools.lru_cache(maxsize=4096)
def _is_short_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in BOOLEANS or bool(_DIGITS.fullmatch(cell))


def is_value(cell: str) -> bool:
    return len(cell) < 100 and _is_short_value(cell)


def is_word(cell: str) -> bool:
    return cell not in MISSING and not is_value(cell)


def value_columns(rows: Sequence[Row]) -> list[int]:
    """Return the columns that hold mostly numbers, dates or booleans."""
    places = []
    for place, column in enumerate(zip(*rows, strict=True)):
        cells = [cell for cell in column if cell not in MISSING]
        if 3 * sum(map(is_value, cells)) > 2 * len(cells):
            places.append(place)
    return places


def is_clear_header(row: Row, below: Sequence[Row]) -> bool:
    """Say whether a row has words above values, and no value of its own but years."""
    has_values = any(is_value(cell) and not _YEAR.fullmatch(cell) for cell in row)
    return not has_values and any(is_word(row[place]) for place in value_columns(below))


def is_header(row: Row, below: Sequence[Row]) -> bool | None:
    """Say whether a table's first row is its header, or None if it could be either."""
    below = [other for other in below if other != row]
    places = value_columns(below)
    words = sum(is_word(row[place]) for place in places)
    own = [place for place, cell in enumerate(row) if is_value(cell)]
    if not own:
        # Among text, only labels that come again tell data from names.
        repeats = (sum(other[p] == cell for other in below) for p, cell in enumerate(row) if cell)
        return bool(words) or max(repeats, default=0) < 2
    if not below:
        return False
    labels = [row[place] for place in own]
    under = [other[place] for other in below for place in own if other[place] not in MISSING]
    if words:
        return True if words >= len(own) or _are_steps(labels) else None
    if all(map(_YEAR.fullmatch, labels)) and _are_steps(labels) and set(own) & set(places):
        is_over_years = 2 * sum(bool(_YEAR.fullmatch(cell)) for cell in under) > len(under)
        if len(labels) == 1:
            return False if is_over_years else None
        return None if is_over_years else True
    if labels == list(map(str, range(len(labels)))) and not any(map(is_word, row)):
        # pandas numbers the columns that have no names, and leaves the index's name empty.
        if row[0] == "" and below[0][0] == "0":
            return True
        if len(labels) == len(row) > 1 and not any(map(str.isdigit, under)):
            return True
        if len(labels) > 3 and below[0][0] != str(len(labels)):
            return None
    if not set(own) & set(places):  # Numbers above text, as in "id,2024" over "a,high".
        return True if any(map(is_word, row)) and all(map(_YEAR.fullmatch, labels)) else None
    return False


def _are_steps(labels: list[str]) -> bool:
    """Say whether values only rise or only fall, as years, dates and wavelengths do."""
    keys = [(len(re.split(r"[.,]", label)[0]), label) for label in labels]
    return len(set(keys)) == len(keys) and keys in (sorted(keys), sorted(keys, reverse=True))
