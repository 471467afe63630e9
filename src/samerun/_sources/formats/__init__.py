"""One module for each file format, and the choice among them: by extension, then by content.

A format's module is imported only when it is needed. To add one, write it and give it a line in
`FORMATS`. The module has a class with `recognises(head)` and `takes`, and `open_files(files,
options, cache)` if it needs another source than its class implies.
"""

from __future__ import annotations

import importlib
import re
from typing import Any, NamedTuple

import pyarrow as pa

from samerun._errors import check_choice
from samerun._sources.formats.huggingface import without_strays
from samerun._sources.sharded.format import HEAD_BYTES, RecordFormat, TableFormat
from samerun._sources.sharded.options import Options
from samerun._sources.sharded.records import RecordSource
from samerun._sources.sharded.shards import Shards
from samerun._sources.sharded.source import FileSource
from samerun._sources.sharded.tables import TableSource
from samerun._storage.cache import Cache
from samerun._storage.content import Content, compression_of, decompressing
from samerun._storage.file import File, ReadError
from samerun._storage.listing import list_files
from samerun._storage.paths import Paths


class _Known(NamedTuple):
    module: str
    class_name: str
    suffixes: str


# In the order in which they are asked whether they recognise a file's content.
FORMATS = {
    "parquet": _Known("parquet", "Parquet", "parquet parq pq"),
    "arrow": _Known("arrow", "Arrow", "arrow arrows feather ipc arrow_file"),
    "npy": _Known("npy", "Npy", "npy"),
    "npz": _Known("npz", "Npz", "npz"),
    "images": _Known("images", "Images", "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm"),
    "webdataset": _Known("webdataset", "WebDataset", "tar tgz tzst"),
    "tfrecord": _Known("tfrecord", "TfRecord", "tfrecord tfrecords tfrec tfr"),
    "jsonl": _Known("jsonl", "JsonLines", "jsonl ndjson jsonlines ldjson"),
    "json": _Known("json", "Json", "json"),
    "tsv": _Known("csv", "Tsv", "tsv tab"),
    "csv": _Known("csv", "Csv", "csv"),
    "text": _Known("text", "Text", "txt text log"),
}

_BY_SUFFIX = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes.split()}
_SUFFIX = re.compile(r"\.([a-z_]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_PACKED = re.compile(r"\.(bz2|xz|lz4|zip|7z|rar|(?P<sheet>xls[xmb]?|ods))$")
# What tools leave beside the data. It is passed over unless it is named, or there is nothing else.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(txt|rst|cff))?|.*\.(md|crc|idx|md5|sha256|lock)"
    r"|(dataset_infos?|dataset_dict|state|features)\.json|thumbs\.db|desktop\.ini|~\$.*"
)
_ONLY_SOME_TAKE = (
    "images",
    "encoding",
    "delimiter",
    "decimal",
    "header",
    "skip_lines",
    "text_columns",
)


def open_files(paths: Paths, format: str | None, options: Options) -> FileSource:
    check_choice("format", format, (*FORMATS, None))
    files, named = list_files(paths)
    name, files = _choose(files, named, format)
    if name == "arrow":
        files = without_strays(files, named)
    module, kind = _load(name)
    for option in _ONLY_SOME_TAKE:
        if option not in kind.takes and getattr(options, option) != getattr(Options, option):
            raise ValueError(
                f"{option}= does not apply to {name} files, such as {files[0].location}. "
                "Leave it out, or pass another format=."
            )
    cache = Cache.from_environment()
    if hasattr(module, "open_files"):
        source: FileSource = module.open_files(files, options, cache)
        return source
    shards = Shards(files, reader := kind(options), cache)
    if isinstance(reader, TableFormat) and not reader.prefers_records(shards):
        return TableSource(shards, reader)
    assert isinstance(reader, RecordFormat)
    return RecordSource(shards, reader)


def _load(name: str) -> tuple[Any, Any]:
    module = importlib.import_module(f"{__name__}.{FORMATS[name].module}")
    return module, getattr(module, FORMATS[name].class_name)


def _choose(files: list[File], named: set[str], format: str | None) -> tuple[str, list[File]]:
    """Return the format, and those files that are data."""
    _refuse_splits(files, named)
    files = [f for f in files if f.location in named or not _NOT_DATA.fullmatch(_base(f))] or files
    names = [_by_extension(file) for file in files]
    if format is not None:
        if not any(
            n == format for f, n in zip(files, names, strict=True) if f.location not in named
        ):
            return format, files
        pairs = zip(files, names, strict=True)
        return format, [f for f, name in pairs if name in (format, None) or f.location in named]
    # Files without a known extension are taken to be like the first that has the same one.
    unknown = {
        _ending(f): f
        for f, name in zip(files[::-1], names[::-1], strict=True)
        if not name and f.size
    }
    examples = {name: file for file, name in zip(files[::-1], names[::-1], strict=True) if name}
    for file in unknown.values():
        examples.setdefault(_by_content(file), file)
    if examples.keys() == {"json", "jsonl"}:
        return "json", files  # It reads either.
    if len(examples) > 1:
        found = "; ".join(f"{name}: {file.location}" for name, file in sorted(examples.items()))
        raise ValueError(
            f"The files are of several formats ({found}). Pick one with format=, or pass a glob "
            "that matches only the data."
        )
    return next(iter(examples), "text"), files


def _refuse_splits(files: list[File], named: set[str]) -> None:
    for file in files:
        if _base(file) == "dataset_dict.json" and file.location not in named:
            folder = file.location.rpartition("/")[0]
            below = (f.location[len(folder) + 1 :] for f in files if f.location.startswith(folder))
            splits = sorted({name.partition("/")[0] for name in below if "/" in name})
            raise ValueError(
                f"{folder} holds the splits {', '.join(splits)}, which must not be read as one. "
                f"Pass the folder of one, such as {folder}/{(splits or ['train'])[-1]}."
            )


def _base(file: File) -> str:
    return file.location.rpartition("/")[2].lower()


def _ending(file: File) -> str:
    return re.sub(r"\d+", "0", _base(file).partition(".")[2])


def _by_extension(file: File) -> str | None:
    match = _SUFFIX.search(re.sub(r"\.(gz|gzip|zst|zstd)$", "", _base(file)))
    return _BY_SUFFIX.get(match[1]) if match else None


def _by_content(file: File) -> str:
    head = Content(file).read(0, HEAD_BYTES)
    packed = _PACKED.search(_base(file))
    for name in FORMATS:
        if packed and name == "text":
            continue
        kind = _load(name)[1]
        codec = kind.compression(head) if hasattr(kind, "compression") else compression_of(head)
        if kind.recognises(_inflated_head(file, codec) if codec else head):
            return name
    if packed:
        way_out = "Save it as CSV" if packed["sheet"] else "Unpack it, or use gzip or zstd"
        raise ValueError(f"{file.location} is a {packed[0]} file, which is not read. {way_out}.")
    raise ValueError(
        f"{file.location} has no known extension, and its content does not tell its format. Pass "
        f"format= ({', '.join(FORMATS)}), or a glob that matches only the data."
    )


def _inflated_head(file: File, codec: str) -> bytes:
    try:
        head: bytes = decompressing(Content(file), codec, 1 << 16).read(HEAD_BYTES)
    except ReadError:
        raise
    except (OSError, pa.ArrowException):
        return b""
    return head
