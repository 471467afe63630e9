"""CSV and TSV. A block is a range of whole records, of about `BLOCK_BYTES`.

Indexing parses the whole file, because its last row can change a column's type.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from samerun._errors import show
from samerun._sources.files.encodings import head_text, prepare_text
from samerun._sources.files.format import BLOCK_BYTES, Block, Index, Indexing, OpenShard
from samerun._sources.files.schema import unique_names
from samerun._sources.files.tables import Decoded, TableFormat
from samerun._sources.formats.csv import columns, extras, values
from samerun._sources.formats.csv.columns import CsvColumn
from samerun._sources.formats.csv.layout import CsvLayout, find_layout, has_escaped_quotes, is_table
from samerun._sources.formats.csv.syntax import CsvChunk, Dialect, Read, parse_chunks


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
        return columns.common_field(a, b)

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
        to_try = options.decimal or ".,"
        found = [CsvColumn(name, "" if name in as_text else to_try) for name in names]
        blocks = self._scan(file, layout, found)
        if blocks and (unknown := [name for name in as_text if name not in names]):
            raise ValueError(
                f"text_columns= names {show(unknown[0])}, which is not a column of "
                f"{file.location}. Choose from {', '.join(map(repr, names[:100]))}."
            )
        wanted = [options.wants(name) for name in names]
        delimiter = layout.dialect.delimiter
        marks = columns.decimal_marks(found, wanted, delimiter, options.decimal, file.location)
        fields = [column.field(mark) for column, mark in zip(found, marks, strict=True)]
        if _ends_with_delimiter(layout, fields):
            fields.pop()
        return Index(pa.schema(fields), blocks, {"layout": layout, "marks": marks})

    def decode(self, block: Block, file: OpenShard, schema: pa.Schema) -> Decoded:
        dialect, *rest = file.shard.details["layout"]
        layout, marks = CsvLayout(Dialect(*dialect), *rest), file.shard.details["marks"]
        text, location = file.content.read(block.start, block.stop), file.shard.file.location
        whole = _join(
            list(self._chunks(lambda a, b: text[a:b], range(len(text)), layout, location))
        )
        whole = _rows(whole, 0, block.rows)  # The last block may end with a footer.
        good = _good_rows(whole)
        table = _without_bad_rows(whole)
        kinds, arrays = {field.name: field.type for field in schema}, {}
        for i, name in enumerate(file.shard.schema.names):
            if name in kinds:
                cells = table.column(i).combine_chunks()
                converted = columns.convert(cells, kinds[name], marks[i])
                arrays[name] = values.spread(converted, good)
        return Decoded(pa.table(arrays or {"": pa.nulls(block.rows)}), whole.bad)

    def row_spans(self, file: OpenShard, rows: range) -> NDArray[np.int64] | None:
        parts, first = [np.empty((0, 2), np.int64)], 0
        for block in file.shard.blocks:
            if first < rows.stop and rows.start < first + block.rows:
                spans = _line_spans(file.content.read(block.start, block.stop)) + block.start
                if len(spans) != block.rows:
                    return None
                parts.append(spans[max(rows.start - first, 0) : rows.stop - first])
            first += block.rows
        return np.concatenate(parts)

    def _chunks(self, read: Read, span: range, layout: CsvLayout, where: str) -> Iterator[CsvChunk]:
        width, most_bytes = len(layout.names), self.options.limits.record_bytes
        for chunk in parse_chunks(read, span, layout.dialect, width, most_bytes, where):
            yield extras.without_extras(chunk, layout, where)

    def _scan(self, file: Indexing, layout: CsvLayout, found: list[CsvColumn]) -> list[Block]:
        """Return the blocks, and pass every cell to its column for type inference."""
        blocks = [Block(0, layout.start, layout.start, 0)]
        tail: list[CsvChunk] = []
        span = range(layout.start, file.content.size)
        for chunk in self._chunks(file.content.read, span, layout, file.location):
            rows, start, stop, size = blocks.pop()
            if stop - start >= BLOCK_BYTES:
                blocks.append(Block(rows, start, stop, size))
                rows, start, size = 0, stop, 0
            size += chunk.table.nbytes
            blocks.append(Block(rows + chunk.table.num_rows, start, stop + chunk.size, size))
            # Hold the last rows back until it is known whether they are a footer.
            both = _join([*tail, chunk])
            cut = max(0, both.table.num_rows - extras.FOOTER_ROWS)
            _add(_rows(both, 0, cut), found)
            tail = [_rows(both, cut, both.table.num_rows)]
        footer = _add_last_rows(tail[0], found, file) if tail else 0
        for i in reversed(range(len(blocks))):
            dropped = min(footer, blocks[i].rows)
            blocks[i] = blocks[i]._replace(rows=blocks[i].rows - dropped)
            footer -= dropped
        return [block for block in blocks if block.rows]


class Tsv(Csv):
    name = "tsv"
    delimiters = "\t"


def _line_spans(text: bytes) -> NDArray[np.int64]:
    """Return the spans of lines that are not blank. Those are the rows, if all quotes pair up."""
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero((data == ord("\n")) | (data == ord("\r")))
    ends = ends[np.flatnonzero(data == ord('"')).searchsorted(ends) % 2 == 0]
    starts, stops = np.append(0, ends + 1), np.append(ends, len(data))
    spans: NDArray[np.int64] = np.stack([starts, stops], axis=1)[starts < stops]
    return spans


def _ends_with_delimiter(layout: CsvLayout, fields: list[pa.Field]) -> bool:
    """Return whether just the last column has neither a name nor a value."""
    last = zip(layout.names[-2:], fields[-2:], strict=True)
    return [not name and pa.types.is_null(field.type) for name, field in last] == [False, True]


def _add_last_rows(tail: CsvChunk, found: list[CsvColumn], file: Indexing) -> int:
    """Pass those last rows that are data to the columns, and return how many are a footer."""
    cells = [[cell.strip(values.SPACES) for cell in c.to_pylist()] for c in tail.table.columns]
    rows = [list(row) for row in zip(*cells, strict=True)]
    count = len(rows)
    while count and extras.is_note(rows[count - 1]):
        count -= 1
    if any(map(extras.is_note, rows[:count])) or not count:  # Then the data itself looks like that.
        count = len(rows)
    is_called_total = count > 2 and extras.is_called_total(rows[count - 1])
    _add(_rows(tail, 0, count - 1 if is_called_total else count), found)
    if is_called_total and extras.is_total(rows[count - 1], found):
        count -= 1
        file.warnings.append("ends with a row of totals, which is left out.")
    elif is_called_total:
        _add(_rows(tail, count - 1, count), found)
        file.warnings.append(
            "ends with a row that is called a total but is not the sum of a column, so it is kept. "
            "If it is not data, leave it out with select()."
        )
    elif count < len(rows):
        file.warnings.append(f"ends with a note, {show(rows[count][0])}, which is left out.")
    return len(rows) - count


def _add(chunk: CsvChunk, found: list[CsvColumn]) -> None:
    for column, cells in zip(found, _without_bad_rows(chunk).columns, strict=True):
        if len(cells):
            column.add(cells.combine_chunks())


def _without_bad_rows(chunk: CsvChunk) -> pa.Table:
    return chunk.table.filter(values.mask(_good_rows(chunk))) if chunk.bad else chunk.table


def _good_rows(chunk: CsvChunk) -> NDArray[np.bool_]:
    flags = np.ones(chunk.table.num_rows, bool)
    flags[list(chunk.bad)] = False
    return flags


def _rows(chunk: CsvChunk, start: int, stop: int) -> CsvChunk:
    bad = {row - start: reason for row, reason in chunk.bad.items() if start <= row < stop}
    return CsvChunk(0, chunk.table.slice(start, stop - start), bad)


def _join(parts: list[CsvChunk]) -> CsvChunk:
    bad: dict[int, str] = {}
    first = 0
    for part in parts:
        bad |= {first + row: reason for row, reason in part.bad.items()}
        first += part.table.num_rows
    return CsvChunk(0, pa.concat_tables([part.table for part in parts]), bad)
