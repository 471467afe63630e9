"""Columns that are written in folder names, as in `year=2024/lang=de/part-0.parquet`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from urllib.parse import unquote

import pyarrow as pa

_MISSING = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_columns(names: list[str]) -> list[tuple[pa.Field, Sequence[int | str | None]]]:
    """Return each column, and its value for each file.

    It is text unless every value is an integer that would be written back the same way.

    >>> [values for _, values in partition_columns(["y=24/zip=01/a", "y=25/zip=12/a"])]
    [[24, 25], ['01', '12']]
    """
    pairs = [[folder.partition("=") for folder in name.split("/")[:-1]] for name in names]
    files = [{unquote(key): value for key, sign, value in file if key and sign} for file in pairs]
    columns: list[tuple[pa.Field, Sequence[int | str | None]]] = []
    for key in dict.fromkeys(key for file in files for key in file):
        texts = [file.get(key, _MISSING) for file in files]
        is_integer = all(text == _MISSING or _INTEGER.fullmatch(text) for text in texts)
        parse: Callable[[str], int | str] = int if is_integer else unquote
        values = [None if text == _MISSING else parse(text) for text in texts]
        kind = pa.int64() if is_integer else pa.large_string()
        columns.append((pa.field(key, kind, None in values), values))
    return columns
