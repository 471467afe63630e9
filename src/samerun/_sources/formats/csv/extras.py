"""Rows that are not data: blank ones, repeats of the header, and totals or notes at the end."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samerun._errors import show
from samerun._sources.files.columns import view_numbers
from samerun._sources.formats.csv import header, values
from samerun._sources.formats.csv.columns import CsvColumn
from samerun._sources.formats.csv.layout import CsvLayout
from samerun._sources.formats.csv.syntax import CsvChunk

FOOTER_ROWS = 8

_AROUND_NAMES = values.SPACES + '\ufeff"'  # A byte-order mark keeps a quote after it from opening.
_TOTAL = re.compile(
    r"((grand )?totals?|totale?|totaal|sum|summe|gesamt|合计|合計):?", re.IGNORECASE
)
_NOTE = re.compile(
    r"# |©|\(?\d+ (rows?|records?)\b|(sources?|notes?|total( \w+)?) ?:"
    r"|(generated|exported) (on|at|by)\b|end of (file|report|data)$",
    re.IGNORECASE,
)


def without_extras(chunk: CsvChunk, layout: CsvLayout, location: str) -> CsvChunk:
    """Leave out blank rows and repeated headers, and the spaces of a padded dialect."""
    table, names = chunk.table, layout.names
    if layout.dialect.is_padded:
        table = pa.table([pc.ascii_ltrim(c, " ") for c in table.columns], table.column_names)
    if not table.num_rows:
        return chunk
    is_extra = _rows_of(table, lambda _: [""], values.SPACES)
    if len(names) == 1:  # There, "" is how a null is written.
        is_extra &= values.lengths(table.column(0).combine_chunks()) > 0
    if layout.is_header_clear or (len(names) > 1 and any(map(header.is_word, names))):
        is_header = _rows_of(table, lambda i: [names[i]], _AROUND_NAMES)
        if layout.is_header_clear:
            _check_order(table, names, is_header | is_extra, location)
        is_extra |= is_header
    is_extra[list(chunk.bad)] = False
    if not is_extra.any():
        return chunk._replace(table=table)
    before = np.cumsum(is_extra)
    bad = {row - int(before[row]): reason for row, reason in chunk.bad.items()}
    return CsvChunk(chunk.size, table.filter(values.mask(~is_extra)), bad)


def _rows_of(
    table: pa.Table, allowed: Callable[[int], list[str]], around: str
) -> NDArray[np.bool_]:
    """Return for each row whether each of its cells is among those `allowed` in that column."""
    flags = np.ones(table.num_rows, bool)
    for i in range(table.num_columns):
        cells = table.column(i).combine_chunks()
        cells = pc.utf8_trim(cells.filter(values.mask(flags)) if i else cells, around)
        flags[flags.copy()] = view_numbers(pc.is_in(cells, values.texts(allowed(i))))
        if not flags.any():
            break
    return flags


def _check_order(
    table: pa.Table, names: list[str], is_known: NDArray[np.bool_], location: str
) -> None:
    for row in np.flatnonzero(_rows_of(table, lambda _: names, _AROUND_NAMES) & ~is_known)[:100]:
        cells = [column[row].as_py().strip(_AROUND_NAMES) for column in table.columns]
        if sorted(cells) == sorted(names):
            raise ValueError(
                f"{location} has its header again in another order, {show(cells)}, so the rows "
                "after it would be misread. Read the files that it was joined from."
            )


def is_note(cells: list[str]) -> bool:
    return len(cells) > 1 and not any(cells[1:]) and bool(_NOTE.match(cells[0]))


def is_called_total(cells: list[str]) -> bool:
    return any(map(header.is_value, cells)) and any(map(_TOTAL.fullmatch, cells))


def is_total(cells: list[str], columns: list[CsvColumn]) -> bool:
    """Return whether a cell is the sum of its column, to the digits that it shows."""
    for cell, column in zip(cells, columns, strict=True):
        for mark, reading in column.readings.items():
            if number := values.numbers(values.texts([cell]), mark):
                value = number.array[0].as_py()
                digits = len(cell.partition(mark)[2])
                if value and abs(value - reading.total) <= 0.5 * 0.1**digits + 1e-9 * abs(value):
                    return True
    return False
