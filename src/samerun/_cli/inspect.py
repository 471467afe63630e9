"""`samerun inspect PATH...`: what `samerun.read` makes of some files."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import re
import sys
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from samerun._cli.terminal import print_json, print_lines, printable
from samerun._errors import UndecodableError, counted
from samerun._sources.base import describe_array
from samerun._sources.files.options import Options
from samerun._sources.files.schema import describe
from samerun._sources.files.source import FileSource
from samerun._sources.formats import FORMATS
from samerun._sources.formats.numpy.npy import NpySource
from samerun._sources.opening import open_files
from samerun._storage.sizes import show_size

_MOST_CHARACTERS, _MOST_BYTES, _MOST_ITEMS, _MOST_KEYS, _MOST_DEPTH = 80, 16, 8, 32, 6
_MOST_LINE = 160
_WIDEST_NAME = 32

# The flag for each option of `read`, whose errors and warnings name the option.
_FLAGS = {
    "format": "--format NAME",
    "split": "--split NAME",
    "columns": "--columns A,B",
    "images": "--images array|bytes|pil",
    "image_columns": "--image-columns A,B",
    "encoding": "--encoding NAME",
    "delimiter": "--delimiter CHAR",
    "decimal": "--decimal CHAR",
    "header": "--header or --no-header",
    "skip_lines": "--skip-lines N",
    "text_columns": "--text-columns A,B",
    "index": "--index FOLDER",
    "check_limits": "--no-check-limits",
}
_OPTION = re.compile(rf"(?<![\w/-])({'|'.join(_FLAGS)})=(?![^\s/]*/)")


class _Unquoted(str):
    """Stands for a value that is not text, so it is printed without quotes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="+", help="a file, folder, glob, brace pattern or URL")
    add("--rows", metavar="N", type=_whole_number, default=3, help="rows to show (default 3)")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("options of samerun.read").add_argument
    add("--format", metavar="NAME", choices=list(FORMATS), help=", ".join(FORMATS))
    add("--split", metavar="NAME", help="the one split to read, such as train")
    names: dict[str, Any] = {"metavar": "A,B", "type": _names, "action": "extend"}
    add("--columns", **names, help="the columns to read")
    add("--images", choices=["array", "bytes", "pil"], help="what an image is read as")
    add("--image-columns", **names, help="columns of bytes to decode as images")
    add("--encoding", metavar="NAME", help="of text, JSON and CSV files")
    add("--delimiter", metavar="CHAR", help=r"between CSV fields; \t is a tab")
    add("--decimal", metavar="CHAR", choices=[".", ","], help="the decimal mark in CSV")
    add("--header", action=argparse.BooleanOptionalAction, help="whether CSV names its columns")
    add("--skip-lines", metavar="N", type=_whole_number, help="the lines before a CSV table")
    add("--text-columns", **names, help="CSV columns to keep as written")
    add("--index", metavar="FOLDER", help="a folder or URL where hosts share indexes")
    add("--no-check-limits", dest="check_limits", action="store_false", help="lift the size limits")


def run(args: argparse.Namespace) -> int:
    if args.delimiter == r"\t":
        args.delimiter = "\t"
    given = {name: getattr(args, name) for name in _FLAGS.keys() - {"format"}}
    with _for_a_terminal():
        options = Options.checked(**{k: v for k, v in given.items() if v is not None})
        report = _report(open_files(args.paths, args.format, options), args.rows)
    if args.json:
        print_json(report)
    else:
        print_lines(_lines(report))
    return 0


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"pass a whole number, 0 or more, not {text!r}")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text)]


@contextlib.contextmanager
def _for_a_terminal() -> Iterator[None]:
    """Make each warning one line, and add the flags for the options that messages name."""
    shown: set[str] = set()

    def show(message: object, *_: object, **__: object) -> None:
        text = _with_flags(str(message))
        if text not in shown:
            shown.add(text)
            print(printable(f"samerun inspect: warning: {text}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        try:
            yield
        except ValueError as error:
            raise ValueError(_with_flags(str(error))) from None


def _with_flags(message: str) -> str:
    flags = [f"{name}= is {_FLAGS[name]}" for name in dict.fromkeys(_OPTION.findall(message))]
    return f"{message} (Here, {'; '.join(flags)}.)" if flags else message


def _report(source: FileSource, rows: int) -> dict[str, Any]:
    """Return the fields of `--json`. A column's "gaps" is whether it has nulls."""
    return {
        "format": source.format_name,
        "files": source.file_count,
        "bytes": source.stored_bytes,
        "rows": source.length,
        "blocks": len(source.boundaries()) - 1,
        "columns": [
            {"name": field.name, "type": describe(field), "gaps": field.nullable}
            for field in source.fields
        ],
        "row_type": describe_array(*source.row_spec) if isinstance(source, NpySource) else None,
        "samples": [_sample(source, row) for row in range(min(rows, source.length))],
    }


def _sample(source: FileSource, row: int) -> dict[str, object]:
    try:
        [sample] = source.samples(np.array([row], np.int64))
    except UndecodableError as error:
        return {"row": row, "value": None, "error": _with_flags(error.reasons[row])}
    if isinstance(sample, dict):  # All of its columns are shown, however many there are.
        value = {name: _shortened(item) for name, item in sample.items()}
        return {"row": row, "value": value, "error": None}
    return {"row": row, "value": _shortened(sample), "error": None}


def _shortened(value: object, depth: int = 0) -> object:
    """Return a short stand-in for `value` that can be written as strict JSON."""
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return _Unquoted(f"<{describe_array(value.dtype, value.shape)}>")
    if isinstance(value, np.void) and value.dtype.names:
        value = {name: value[name] for name in value.dtype.names}
    if not isinstance(value, dict | list | tuple | np.ndarray):
        return _scalar(value)
    if depth == _MOST_DEPTH:
        return "..."
    if isinstance(value, dict):
        pairs = islice(value.items(), _MOST_KEYS)
        rest = {"...": f"{len(value) - _MOST_KEYS:,} more"} if len(value) > _MOST_KEYS else {}
        return {_truncated(str(key)): _shortened(item, depth + 1) for key, item in pairs} | rest
    most = max(_MOST_ITEMS >> depth, 2)
    items = [_shortened(item, depth + 1) for item in value[:most]]
    if len(value) > most:
        items.append(f"... {len(value) - most:,} more")
    return items


def _scalar(value: Any) -> object:
    if isinstance(value, np.floating):
        value = float(str(value))  # The shortest digits of a float32, not those of its double.
    elif isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, bytes):
        more = f"... ({counted(len(value), 'byte')})" if len(value) > _MOST_BYTES else ""
        return _Unquoted(f"{value[:_MOST_BYTES]!r}{more}")
    if type(value).__module__.startswith("PIL."):
        return _Unquoted(f"<{value.mode} image, {value.width} by {value.height}>")
    return _truncated(str(value))


def _truncated(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text):,} characters)"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"Format   {report['format']}"
    yield f"Files    {report['files']:,}"
    yield f"Size     {show_size(report['bytes'])}"
    yield f"Rows     {report['rows']:,}"
    yield f"Blocks   {report['blocks']:,}"
    columns = report["columns"]
    width = min(max((len(printable(c["name"])) for c in columns), default=0), _WIDEST_NAME)

    def line(name: str, text: str) -> str:
        return f"  {printable(_truncated(name)):{width}}  {text}"

    yield f"Each row {report['row_type']}" if report["row_type"] else f"Columns  {len(columns):,}"
    for column in columns:
        nulls = ", with nulls" if column["gaps"] else ""
        yield line(column["name"], _truncated(column["type"], _MOST_LINE) + nulls)
    for sample in report["samples"]:
        row, value = sample["row"], sample["value"]
        if sample["error"]:
            yield from ("", f"Row {row} is damaged", f"  {sample['error']}")
        elif not report["row_type"]:
            yield from ("", f"Row {row}", *(line(name, _text(value[name])) for name in value))
        else:
            yield from ("", f"Row {row}", f"  {_text(value)}")


def _text(value: object) -> str:
    text = value if isinstance(value, _Unquoted) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_LINE else f"{text[:_MOST_LINE]}..."
