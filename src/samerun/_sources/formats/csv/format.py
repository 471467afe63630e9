"""CSV and TSV. A block is a range of whole records, of about `BLOCK_BYTES`.

Indexing parses the whole file, because its last row can change a column's type. Rows that are not
data are left out: blank ones, repeats of the header, and totals or notes at the end.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from samerun._errors import show
from samerun._sources.files.columns import view_numbers
from samerun._sources.files.encodings import head_text, prepare_text
from samerun._sources.files.format import BLOCK_BYTES, Block, Index, Indexing, OpenShard
from samerun._sources.files.schema import unique_names
from samerun._sources.files.tables import Decoded, TableFormat
from samerun._sources.formats.csv import header, values
from samerun._sources.formats.csv.layout import CsvLayout, find_layout, has_escaped_quotes, is_table
from samerun._sources.formats.csv.syntax import CsvChunk, Dialect, Read, parse_chunks
from samerun._sources.formats.csv.values import CsvColumn

_FOOTER_ROWS = 8
# How much text to handle at once. Each column has a fixed cost each time, so with the same amount
# for any width, the time would grow with the square of the width.
_BYTES_PER_COLUMN, _MOST_AT_ONCE = 8 << 10, 64 << 20
_AROUND_NAMES = values.SPACES + '\ufeff"'  # A quote after a byte-order mark is parsed as text.
_TOTAL = re.compile(
    r"((grand )?totals?|totale?|totaal|sum|summe|gesamt|合计|合計):?", re.IGNORECASE
)
_NOTE = re.compile(
    r"# |©|\(?\d+ (rows?|records?)\b|(sources?|notes?|total( \w+)?) ?:"
    r"|(generated|exported) (on|at|by)\b|end of (file|report|data)$",
    re.IGNORECASE,
)


class Csv(TableFormat):
    name = "csv"
    version = 3
    takes = ("encoding", "delimiter", "decimal", "header", "skip_lines", "text_columns")
    grows_at_its_end = True
    delimiters: ClassVar[str] = ",;"
    """The delimiters by which this format is recognised. The first is the usual one."""

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        text = (head_text(head) or "").encode()
        is_other = text.lstrip().startswith((b"{", b"[", b"<"))
        return not is_other and is_table(text, cls.delimiters)

    def common_field(self, a: pa.Field, b: pa.Field) -> pa.Field:
        return values.common_field(a, b)

    def index_options(self) -> object:
        return super().index_options(), self.options.columns

    def index(self, file: Indexing) -> Index:
        options, start = self.options, prepare_text(file, self.options.encoding)
        layout = find_layout(file.content, start, options, self.delimiters[0])
        if layout is None:
            return Index(pa.schema([]), [])
        if has_escaped_quotes(file.content, layout):
            file.warnings.append(
                "seems to escape quotes with a backslash, as Spark does. Such fields are read as "
                "written, with their quotes. Save it with doubled quotes (in Spark, escape='\"')."
            )
        if layout.is_header_doubtful:
            file.warnings.append(
                "has a first row with sentences or gaps, which is taken as the columns' names. "
                "Pass header=False if it is data, skip_lines= if it is a title, or header=True."
            )
        names, as_text = unique_names(layout.names), options.text_columns or ()
        warnings = file.warnings.copy()
        blocks, found = self._scan(file, layout, names, _at_once(layout))
        if any(column.is_sure_by_neighbour and list(column.readings) == [","] for column in found):
            file.warnings = warnings
            blocks, found = self._scan(file, layout, names, 0)
        if blocks and (unknown := [name for name in as_text if name not in names]):
            raise ValueError(
                f"text_columns= names {show(unknown[0])}, which is not a column of "
                f"{file.location}. Choose from {', '.join(map(repr, names[:100]))}."
            )
        wanted = [options.wants(name) for name in names]
        delimiter = layout.dialect.delimiter
        marks = values.decimal_marks(found, wanted, delimiter, options.decimal, file.location)
        fields = [column.field(mark) for column, mark in zip(found, marks, strict=True)]
        is_empty = [f.type == pa.null() and not layout.names[i] for i, f in enumerate(fields)]
        if is_empty[-2:] == [False, True]:  # Every line merely ends with a delimiter.
            fields.pop()
        return Index(pa.schema(fields), blocks, {"layout": layout, "marks": marks})

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        dialect, *rest = file.shard.details["layout"]
        layout, marks = CsvLayout(Dialect(*dialect), *rest), file.shard.details["marks"]
        text, location = file.content.read(block.start, block.stop), file.shard.file.location
        span, at_once = range(len(text)), _at_once(layout)
        chunks = self._chunks(lambda a, b: text[a:b], span, layout, location, at_once)
        whole = pa.concat_tables(table for _, table in chunks)[: block.rows]  # without any footer
        table, reasons = _good_rows(whole), whole["reason"].combine_chunks()
        is_good = view_numbers(reasons.is_null())
        bad = {row: reasons[row].as_py() for row in np.flatnonzero(~is_good).tolist()}
        kinds, arrays = {field.name: field.type for field in schema}, {}
        for i, name in enumerate(file.shard.schema.names):
            if name in kinds:
                cells = table.column(i).combine_chunks()
                arrays[name] = values.spread(values.convert(cells, kinds[name], marks[i]), is_good)
        return Decoded(pa.table(arrays or {"": pa.nulls(block.rows)}), bad)

    def row_spans(self, file: OpenShard, rows: range) -> NDArray[np.int64] | None:
        parts, first = [np.empty((0, 2), np.int64)], 0
        for block in file.shard.blocks:
            if first < rows.stop and rows.start < first + block.rows:
                # The rows are the lines that are not empty, if all quotes pair up.
                data = np.frombuffer(file.content.read(block.start, block.stop), np.uint8)
                ends = np.flatnonzero((data == ord("\n")) | (data == ord("\r")))
                ends = ends[np.flatnonzero(data == ord('"')).searchsorted(ends) % 2 == 0]
                starts, stops = np.append(0, ends + 1), np.append(ends, len(data))
                spans = np.stack([starts, stops], axis=1)[starts < stops] + block.start
                if len(spans) != block.rows:
                    return None
                parts.append(spans[max(rows.start - first, 0) : rows.stop - first])
            first += block.rows
        return np.concatenate(parts)

    def _chunks(
        self, read: Read, span: range, layout: CsvLayout, where: str, at_once: int
    ) -> Iterator[CsvChunk]:
        width, most_bytes = len(layout.names), self.options.limits.record_bytes
        chunks = parse_chunks(read, span, layout.dialect, width, most_bytes, where, at_once)
        for size, table in chunks:
            yield CsvChunk(size, _without_extras(table, layout, where))

    def _scan(
        self, file: Indexing, layout: CsvLayout, names: list[str], at_once: int
    ) -> tuple[list[Block], list[CsvColumn]]:
        """Return the blocks, and the columns with what their cells show of their types.

        Types are inferred from `at_once` bytes at a time, or with 0 from each chunk and then from
        the last rows. The latter defines which cells are neighbours, so it is frozen.
        """
        as_text, marks = self.options.text_columns or (), self.options.decimal or ".,"
        found = [CsvColumn(name, "" if name in as_text else marks) for name in names]
        blocks = [Block(0, layout.start, layout.start, 0)]
        held: list[pa.Table] = []
        held_bytes, span = 0, range(layout.start, file.content.size)
        for chunk in self._chunks(file.content.read, span, layout, file.location, at_once):
            rows, start, stop, size = blocks.pop()
            if stop - start >= BLOCK_BYTES:
                blocks.append(Block(rows, start, stop, size))
                rows, start, size = 0, stop, 0
            size += chunk.table.drop_columns("reason").nbytes
            blocks.append(Block(rows + chunk.table.num_rows, start, stop + chunk.size, size))
            held.append(chunk.table)
            held_bytes += chunk.size
            if not at_once or (held_bytes >= at_once and stop + chunk.size < span.stop):
                # Hold the last rows back until it is known whether they are a footer.
                table = pa.concat_tables(held)
                cut = max(0, table.num_rows - _FOOTER_ROWS)
                _infer_types(table[:cut], found)
                held, held_bytes = [table[cut:]], 0
        footer = _add_last_rows(pa.concat_tables(held), found, file) if held else 0
        for i in reversed(range(len(blocks))):
            dropped = min(footer, blocks[i].rows)
            blocks[i] = blocks[i]._replace(rows=blocks[i].rows - dropped)
            footer -= dropped
        return [block for block in blocks if block.rows], found


class Tsv(Csv):
    name = "tsv"
    delimiters = "\t"


def _at_once(layout: CsvLayout) -> int:
    return min(len(layout.names) * _BYTES_PER_COLUMN, _MOST_AT_ONCE)


def _add_last_rows(table: pa.Table, found: list[CsvColumn], file: Indexing) -> int:
    """Pass the data rows of `table` to type inference, and return how many rows are a footer."""
    cut = max(0, table.num_rows - _FOOTER_ROWS)
    tail = table[cut:]
    cells = [[cell.strip(values.SPACES) for cell in c.to_pylist()] for c in tail.columns[:-1]]
    rows = [list(row) for row in zip(*cells, strict=True)]
    count = len(rows)
    while count and _is_note(rows[count - 1]):
        count -= 1
    if any(map(_is_note, rows[:count])) or not count:  # The data itself looks like notes.
        count = len(rows)
    last = rows[count - 1] if count > 2 else []
    is_called_total = any(map(header.is_value, last)) and any(map(_TOTAL.fullmatch, last))
    _infer_types(table[: cut + count - is_called_total], found)
    if is_called_total and _is_total(last, found):
        count -= 1
        file.warnings.append("ends with a row of totals, which is left out.")
    elif is_called_total:
        _infer_types(tail[count - 1 : count], found)
        file.warnings.append(
            "ends with a row that is called a total but is not the sum of a column, so it is kept. "
            "If it is not data, leave it out with select()."
        )
    elif count < len(rows):
        file.warnings.append(f"ends with a note, {show(rows[count][0])}, which is left out.")
    return len(rows) - count


def _infer_types(table: pa.Table, found: list[CsvColumn]) -> None:
    for column, cells in zip(found, _good_rows(table).columns, strict=True):
        if len(cells):
            column.add(cells.combine_chunks())


def _good_rows(table: pa.Table) -> pa.Table:
    reasons, cells = table["reason"], table.drop_columns("reason")
    return cells if reasons.null_count == len(reasons) else cells.filter(reasons.is_null())


def _without_extras(table: pa.Table, layout: CsvLayout, location: str) -> pa.Table:
    """Drop blank rows and repeated headers, and strip the spaces that pad delimiters."""
    if not table.num_rows:
        return table
    if layout.dialect.is_padded:
        table = pa.table([pc.ascii_ltrim(c, " ") for c in table.columns], table.column_names)
    names = layout.names
    if not _rows_matching(table, [["", *names]], _AROUND_NAMES).any():  # The first cells settle it.
        return table
    is_extra = _rows_matching(table, [[""]] * len(names), values.SPACES)
    if len(names) == 1:  # In a one-column file, "" is a null and not a blank row.
        is_extra &= values.lengths(table.column(0).combine_chunks()) > 0
    if layout.is_header_clear or (len(names) > 1 and any(map(header.is_word, names))):
        is_extra |= _rows_matching(table, [[name] for name in names], _AROUND_NAMES)
    if layout.is_header_clear:
        has_only_names = _rows_matching(table, [names] * len(names), _AROUND_NAMES)
        for row in np.flatnonzero(has_only_names & ~is_extra)[:100]:
            cells = [column[row].as_py().strip(_AROUND_NAMES) for column in table.columns[:-1]]
            if sorted(cells) == sorted(names):
                raise ValueError(
                    f"{location} has its header again in another order, {show(cells)}, so the rows "
                    "after it would be misread. Read the files that it was joined from."
                )
    is_extra &= view_numbers(table["reason"].combine_chunks().is_null())
    return table.filter(values.mask(~is_extra)) if is_extra.any() else table


def _rows_matching(table: pa.Table, allowed: list[list[str]], around: str) -> NDArray[np.bool_]:
    """Return for each row whether each of its cells is among those `allowed` in that column."""
    flags = np.ones(table.num_rows, bool)
    for i, texts in enumerate(allowed):
        cells = table.column(i).combine_chunks()
        cells = pc.utf8_trim(cells.filter(values.mask(flags)) if i else cells, around)
        flags[flags.copy()] = view_numbers(pc.is_in(cells, values.texts(texts)))
        if not flags.any():
            break
    return flags


def _is_note(cells: list[str]) -> bool:
    return len(cells) > 1 and not any(cells[1:]) and bool(_NOTE.match(cells[0]))


def _is_total(cells: list[str], columns: list[CsvColumn]) -> bool:
    """Return whether a cell is the sum of its column, to the digits that it shows."""
    for cell, column in zip(cells, columns, strict=True):
        for mark, reading in column.readings.items():
            if number := values.numbers(values.texts([cell]), mark):
                value, digits = number[0].as_py(), len(cell.partition(mark)[2])
                if value and abs(value - reading.total) <= 0.5 * 0.1**digits + 1e-9 * abs(value):
                    return True
    return False
