"""`read`: a data set of the rows of existing files, in any supported format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.nodes import Leaf
from samerun._dataset.recipe.recipe import Recipe
from samerun._storage.paths import PathLike, Paths


def read(
    paths: Paths,
    *,
    format: str | None = None,
    split: str | None = None,
    columns: Iterable[str] | None = None,
    fill: Mapping[str, Any] | None = None,
    images: Literal["array", "bytes", "pil"] = "array",
    image_columns: Iterable[str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    text_columns: Iterable[str] | None = None,
    index: PathLike | None = None,
    check_limits: bool = True,
) -> Dataset:
    """Return the rows of files, as they are. A sample is a dict; for `.npy`, an array.

    The files are indexed now, unless the cache has their index, and that fixes each column's type.
    Options that are None are worked out from the files, and an ambiguous file is refused.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of them. Files are taken in the
            order of their paths, however they are listed.
        format: `"parquet"`, `"arrow"`, `"tfrecord"`, `"jsonl"`, `"json"`, `"text"`, `"csv"`,
            `"tsv"`, `"webdataset"`, `"images"`, `"npy"` or `"npz"`. By default the extension says,
            and then the content. In a folder of several formats, it picks that one's files.
            `"bytes"` makes a row of each file, of any kind.
        split: The one split to read, if a folder's file names or README define several.
        columns: The columns to read, in this order.
        fill: The value that replaces a null, by column.
        images: An image is an upright RGB `"array"`, its stored `"bytes"`, or a `"pil"` image.
        image_columns: Columns of bytes, or of `{bytes, path}` structs, to decode as `images` says.
        encoding: The text encoding of text, JSON and CSV files.
        delimiter: CSV: the character between fields.
        decimal: CSV: the decimal mark.
        header: CSV: whether the first row names the columns. If not, they are `f0`, `f1`, ...
        skip_lines: CSV: the lines before the table.
        text_columns: CSV: columns to keep as written, whatever they look like.
        index: A folder or URL where hosts share the files' indexes. Changes speed only.
        check_limits: False lifts the limits on record size, nesting, pixels and decompression.
    """
    # Imported here because pyarrow alone takes as long to import as the rest of samerun.
    from samerun._sources.files.options import Options
    from samerun._sources.opening import open_files

    options = Options.checked(
        split=split,
        columns=columns,
        fill=fill,
        images=images,
        image_columns=image_columns,
        encoding=encoding,
        delimiter=delimiter,
        decimal=decimal,
        header=header,
        skip_lines=skip_lines,
        text_columns=text_columns,
        index=index,
        check_limits=check_limits,
    )
    return Dataset(Recipe(Leaf(open_files(paths, format, options))))
