"""The table of file formats. To add one, write a `Format` class and give it a line here."""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

from samerun._sources.files.format import Format


class FormatEntry(NamedTuple):
    target: str
    """The class, as "module:name" below this package. It is imported only when it is needed."""
    suffixes: str

    def load(self) -> type[Format]:
        format: type[Format] = pkgutil.resolve_name(f"{__name__}.{self.target}")
        return format


IMAGE_SUFFIXES = "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm"

PATH_COLUMNS = ("path", "label", "class_name")
"""The columns that "images" and "bytes", in which each file is a row, make from its path."""

# For a file without a known suffix, the formats are asked in this order whether they recognise it.
FORMATS = {
    "parquet": FormatEntry("parquet.format:Parquet", "parquet parq pq"),
    "arrow": FormatEntry("arrow.format:Arrow", "arrow arrows feather ipc arrow_file"),
    "npy": FormatEntry("numpy.npy:Npy", "npy"),
    "npz": FormatEntry("numpy.npz:Npz", "npz"),
    "images": FormatEntry("images.format:Images", IMAGE_SUFFIXES),
    "webdataset": FormatEntry("webdataset.format:WebDataset", "tar tgz tzst"),
    "tfrecord": FormatEntry("tfrecord.format:TfRecord", "tfrecord tfrecords tfrec tfr"),
    "jsonl": FormatEntry("json.jsonl:JsonLines", "jsonl ndjson jsonlines ldjson"),
    "json": FormatEntry("json.jsonl:Json", "json"),
    "tsv": FormatEntry("csv.format:Tsv", "tsv tab"),
    "csv": FormatEntry("csv.format:Csv", "csv"),
    "text": FormatEntry("text:Text", "txt text log"),
    "bytes": FormatEntry("images.format:Bytes", ""),
}
