"""Guessing from a file's first rows its delimiter, where the table starts, and the header."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from typing import NamedTuple

from samerun._errors import show
from samerun._sources.files.options import Options
from samerun._sources.formats.csv import header
from samerun._sources.formats.csv.syntax import MOST_COLUMNS, Dialect, records, too_long
from samerun._sources.formats.csv.values import SPACES, is_number
from samerun._storage.content import Content

_DELIMITERS = ",;\t|"
_RARE_DELIMITERS = " :^~\x01"  # Too common in text, or too rare between fields, to be guessed.
_NOT_A_TABLE = re.compile(
    rb'\s*+(?:(?P<page><!doctype html|<html[\s>])|(?:\[\s*+)?\{\s*+"[^"]*+"\s*+:)', re.IGNORECASE
)
_IS_JSON = "holds JSON. Pass format='json'"
_IS_PAGE = "is a web page, as a failed download leaves. Download it again"
_SAMPLE_BYTES, _SAMPLE_LINES, _SAMPLE_CELLS = 1 << 18, 200, 20_000
_MOST_TITLES = 30
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)")
_SEP_LINE = re.compile(rb'"?sep=([\t -!#-~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_QUOTED_IN_TSV = re.compile(rb'(?<![^\t\r\n])"[^"]*+(?:""[^"]*+)*+"(?![^\t\r\n])')


class CsvLayout(NamedTuple):
    dialect: Dialect
    start: int
    """The offset of the first row of data."""
    names: list[str]
    """One for each field, as written. Without a header, all are empty."""
    is_header_clear: bool = False
    """Whether the names are words above numbers or dates, so no data row can look like them."""
    is_header_doubtful: bool = False
    """Whether the names were guessed, and could well be a title or a row of data."""


class _Line(NamedTuple):
    start: int
    stop: int
    cells: list[str]
    follows_blank: bool
    is_spaced: bool
    """Whether a space follows a delimiter, as in a sentence."""
    filled: int
    """How many cells are not empty."""
    is_comment: bool


class _Trial(NamedTuple):
    """The first lines that are not blank, split with one delimiter."""

    dialect: Dialect
    lines: list[_Line]
    width: int
    rank: tuple[float, ...]
    """Higher for the likelier delimiter."""

    def below(self, number: int) -> list[header.Row]:
        return [line.cells for line in self.lines[number + 1 :] if len(line.cells) == self.width]


def is_table(head: bytes, delimiters: str) -> bool:
    """Return whether text is clearly a table: equal rows, and a column of values or plain names."""
    for delimiter in delimiters:
        lines = _lines(head, Dialect(delimiter), is_all=False)
        rows = [line.cells for line in lines]
        if len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1:
            is_named = all(re.fullmatch(r"[\w.-]+", name) for name in rows[0])
            is_prose = delimiter != "\t" and f"{delimiter} ".encode() in head[: lines[0].stop]
            if not is_prose and (is_named or (len(rows) > 2 and header.value_columns(rows))):
                return True
    return False


def find_layout(content: Content, start: int, options: Options, usual: str) -> CsvLayout | None:
    """Return None for a file of blank lines. `usual` is the delimiter that the format implies."""
    location, limit = content.file.location, options.limits.record_bytes
    start = _after_lines(content, start, options.skip_lines or 0)
    hint = _SEP_LINE.match(content.read(start, start + _SAMPLE_BYTES))
    start += hint.end() if hint else 0
    delimiters = options.delimiter or (hint[1].decode() if hint else usual + _DELIMITERS)
    size = _SAMPLE_BYTES
    while True:
        head, is_all = content.read(start, start + size), start + size >= content.size
        if is_all or size >= limit or head.count(b"\n") + head.count(b"\r"):
            trial = _likeliest(head, delimiters, is_all, options)
            if is_all or len(trial.lines) >= 20 or (size >= min(limit, 1 << 24) and trial.lines):
                break
        if size >= limit:
            raise too_long(location, limit)
        size *= 4
    if not trial.lines:
        return None
    if trial.width > MOST_COLUMNS:
        raise ValueError(
            f"{location} has more than {MOST_COLUMNS:,} columns. Pass its delimiter= or format=."
        )
    if options.delimiter is None and not hint:
        if match := _NOT_A_TABLE.match(head):
            cause = _IS_PAGE if match["page"] else _IS_JSON
            raise ValueError(f"{location} {cause}. If it is really a table, pass its delimiter=.")
        _check_one_column(trial, location)
    layout = _layout(trial, options, location)
    if layout.dialect.delimiter == "\t" and b'"' not in head:
        is_quoted = not _has_bare_quotes(_around_first_quote(content, start + len(head)))
        layout = layout._replace(dialect=layout.dialect._replace(is_quoted=is_quoted))
    return layout._replace(start=start + layout.start)


def has_escaped_quotes(content: Content, layout: CsvLayout) -> bool:
    """Return whether the first rows write a quote inside quotes with a backslash, as Spark does."""
    ends = re.escape(layout.dialect.delimiter.encode()) + rb"\r\n"
    pattern = rb'(?<![^%s])"[^"\r\n]*+(?<=\\)"[^"%s]' % (ends, ends)
    head = content.read(layout.start, layout.start + _SAMPLE_BYTES)
    return layout.dialect.is_quoted and b'\\"' in head and bool(re.search(pattern, head))


def _check_one_column(trial: _Trial, location: str) -> None:
    """Refuse a single column that a rarer delimiter would cut into a table with numbers."""
    cells = [line.cells[0] for line in trial.lines if not line.is_comment]
    if trial.width > 1 or len(cells) < 2 or header.is_value(cells[0]):
        return
    for delimiter in _RARE_DELIMITERS:
        rows = [cell.split(delimiter, MOST_COLUMNS) for cell in cells[:20]]
        if len(rows[0]) == 1 or len(set(map(len, rows))) > 1:
            continue
        if any(all(map(is_number, column)) for column in zip(*rows[1:], strict=True)):
            raise ValueError(
                f"{location} has rows like {show(cells[1])}, which could be one column or "
                f"several. Pass delimiter={delimiter!r}, or delimiter=',' to keep them whole."
            )


def _after_lines(content: Content, start: int, count: int) -> int:
    while count and (chunk := content.read(start, start + _SAMPLE_BYTES)):
        whole = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        ends = [line.end() for line in itertools.islice(_LINE.finditer(chunk, 0, whole), count)]
        start, count = start + (ends[-1] if ends else len(chunk)), count - len(ends)
        if content.read(start - 1, start + 1) == b"\r\n":  # The chunk ended between the two.
            start += 1
    return start


def _around_first_quote(content: Content, start: int) -> bytes:
    for chunk in content.chunks(start):
        if (at := chunk.find(b'"')) >= 0:
            return content.read(start + at - 1, start + at + _SAMPLE_BYTES)
        start += len(chunk)
    return b""


def _has_bare_quotes(text: bytes) -> bool:
    """Return whether tab-separated text was written without quoting, so its quotes are text."""
    rest, quoted = _QUOTED_IN_TSV.subn(b"", text)
    return sum(b'"' in line for line in rest.splitlines()) >= max(quoted, 1)


def _lines(head: bytes, dialect: Dialect, is_all: bool) -> list[_Line]:
    lines: list[_Line] = []
    follows_blank, count = False, 0
    for record in records(head, dialect, 0, is_all):
        cells = [cell.decode(errors="replace").strip(SPACES) for cell in record.cells]
        if filled := sum(map(bool, cells)):
            is_spaced = any(cell.startswith(b" ") for cell in record.cells[1:])
            is_comment = cells[0].startswith("#")
            lines.append(_Line(*record[:2], cells, follows_blank, is_spaced, filled, is_comment))
            count += 0 if is_comment else len(cells)
            is_enough = count > _SAMPLE_CELLS and len(lines) >= 20
            if is_enough or (len(lines) >= _SAMPLE_LINES and count >= _SAMPLE_LINES):
                break
        follows_blank = not filled
    return lines


def _is_padded(head: bytes, dialect: Dialect) -> bool:
    """Return whether every delimiter outside quotes is followed by a space or a quote."""
    text = re.sub(rb'"[^"]*+"|(?m:^#.*)', b'"', head[: 1 << 14])
    delimiter = re.escape(dialect.delimiter.encode())
    if dialect.delimiter in "\t " or re.search(rb'%s[^ "\r\n%s]' % (delimiter, delimiter), text):
        return False
    return bool(re.search(delimiter + b" ", text))


def _likeliest(head: bytes, delimiters: str, is_all: bool, options: Options) -> _Trial:
    best = _try_delimiter(head, delimiters[0], is_all, options)
    for delimiter in dict.fromkeys(delimiters):
        if delimiter != delimiters[0] and delimiter.encode() in head:
            other = _try_delimiter(head, delimiter, is_all, options)
            # One column of TSV may be sentences with commas.
            is_prose = delimiters[0] == "\t" and other.dialect.is_padded
            if other.rank > best.rank and not (is_prose and len(other.lines[0].cells) == 1):
                best = other
    return best


def _try_delimiter(head: bytes, delimiter: str, is_all: bool, options: Options) -> _Trial:
    dialect = Dialect(delimiter, delimiter != "\t" or not _has_bare_quotes(head))
    dialect = dialect._replace(is_padded=_is_padded(head, dialect))
    lines = _lines(head, dialect, is_all)
    rows = [line.cells for line in itertools.dropwhile(lambda line: line.is_comment, lines)]
    rows = rows or [line.cells for line in lines] or [[""]]
    first, counts = rows[0], Counter(len(row) for row in rows[1:])
    fitting = {width: counts[width] + _fits(first, width, rows) for width in [len(first), *counts]}
    width = max(fitting, key=lambda width: (width > 1, fitting[width]))
    titles = next(n for n, row in enumerate(rows) if _fits(row, width, rows))
    is_table = (
        width > 1
        and fitting[width] >= 0.6 * (len(rows) - titles)
        and (not titles or (fitting[width] > 1 and titles <= min(_MOST_TITLES, fitting[width] + 3)))
        and not (options.decimal == delimiter and len(first) == 1 and width == 2)
    )
    if not is_table:
        width, titles = len(first), 0
    if width == 1:
        return _Trial(dialect._replace(is_padded=False), lines, 1, (0,))
    below = [row for row in rows[titles + 1 :] if len(row) == width]
    names = [*rows[titles], ""][:width]
    is_sure = titles + 1 + len(below) == len(rows) and header.is_clear_header(names, below[:20])
    share, values = fitting[width] / len(rows), len(header.value_columns(below[:20])) / width
    return _Trial(dialect, lines, width, (2 if is_table else 1, is_sure, not titles, share, values))


def _fits(names: header.Row, width: int, rows: list[header.Row]) -> bool:
    """Return whether a row has this width, ignoring a trailing delimiter on it or on `rows`."""
    if len(names) + 1 == width > 2:
        return not any(row[-1] for row in rows if len(row) == width)
    return len(names) == width or (len(names) == width + 1 and not names[-1] and width > 1)


def _layout(trial: _Trial, options: Options, location: str) -> CsvLayout:
    lines, width = trial.lines, trial.width
    number = 0 if options.skip_lines is not None else _first_of_table(trial)
    first, below = lines[number], trial.below(number)
    names = [*first.cells, ""][:width]
    if not _fits(first.cells, width, below):
        names, below = first.cells, []
    is_clear = options.header is not False and header.is_clear_header(names, below)
    if number and not is_clear:
        _check_titles(trial, number, location)
    has_header = header.is_header(names, below) if options.header is None else options.header
    if has_header is None:
        raise ValueError(
            f"The first row of {location}, {show(first.cells)}, could be names or data. Pass "
            "header=True or header=False."
        )
    if not has_header:
        return CsvLayout(trial.dialect, first.start, [""] * width)
    if options.header is None:
        is_sentence = first.is_spaced and not any(line.is_spaced for line in lines[number + 1 :])
        _check_second_header(names, below, is_sentence, location)
    names[0] = names[0].removeprefix("# ") if len(names[0]) > 2 else names[0]
    is_doubtful = not (options.header or is_clear) and header.is_doubtful(names, below)
    return CsvLayout(trial.dialect, first.stop, names, is_clear, is_doubtful)


def _first_of_table(trial: _Trial) -> int:
    """Return how many lines above the table are titles or comments."""
    lines, width = trial.lines, trial.width
    for number, line in enumerate(lines[:-1]):
        below = trial.below(number)
        if not _fits(line.cells, width, below):
            continue
        is_remark = line.cells[0].startswith(("# ", "##"))
        is_lone = line.filled == 1 and width > 1 and not header.is_value("".join(line.cells))
        is_apart = lines[number + 1].follows_blank and not all(o.follows_blank for o in lines[2:])
        if not below or not (is_remark or is_lone or is_apart):
            return number
        is_above_header = header.is_clear_header(below[0], below[1:])
        if is_above_header and (is_remark or is_lone or len(below) > 2):
            continue
        is_above_words = not any(map(header.is_value, below[0]))
        is_title = is_lone and bool(line.cells[0]) and (width > 2 or is_apart)
        if not ((is_above_words and (is_remark or is_title)) or (is_title and is_apart)):
            return number
    return len(lines) - 1


def _check_titles(trial: _Trial, number: int, location: str) -> None:
    """Raise if the line that would be skipped as a title may belong to the table."""
    above, first = trial.lines[number - 1 : number + 1]
    if above.is_comment or first.follows_blank:
        return
    could_be_one_column = trial.width == 2 or trial.dialect.is_padded or " " not in above.cells[0]
    if above.filled > 1 or (len(above.cells) == 1 and could_be_one_column):
        raise ValueError(
            f"{location} has {show(above.cells)} above rows of {trial.width:,} fields, such as "
            f"{show(first.cells)}. If that is a title, pass skip_lines= with the number of lines "
            "before the table. If it is the header, give it a name for each field, or pass the "
            "file's delimiter= (for a single column, one that the file does not have)."
        )


def _check_second_header(
    names: header.Row, below: list[header.Row], is_sentence: bool, location: str
) -> None:
    if len(below) < 2 or below[0] == names or any(map(header.is_value, below[0])):
        return
    positions = header.value_columns(below[1:])
    words = sum(header.is_word(below[0][i]) for i in positions)
    # A spreadsheet pads a title to the table's width.
    is_title = names[1:] == [""] and " " in names[0] and all(below[0])
    is_lone_unit = len(positions) > 1 and sum(map(bool, below[0])) == 1
    if is_title or (words and is_sentence) or (len(below) > 2 and words + is_lone_unit > 1):
        raise ValueError(
            f"{location} seems to have two rows of names or units: {show(names)} and "
            f"{show(below[0])}. Pass skip_lines= to start at the second, or header=True to read "
            "it as data."
        )
