"""One module for each file format, and the choice among them: by extension, then by content.

A format's module is imported only when it is needed. To add one, write it and give it a line in
`FORMATS`. The module has a class with `recognises(head)` and `takes`, and `open_files(files,
options, cache)` if it needs another source than its class implies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import re
import warnings
from typing import Any, NamedTuple

from samerun._errors import check_choice
from samerun._sources.files.format import HEAD_BYTES, RecordFormat, TableFormat
from samerun._sources.files.options import Options
from samerun._sources.files.records import RecordSource
from samerun._sources.files.shards import Shards
from samerun._sources.files.source import FileSource
from samerun._sources.files.tables import TableSource
from samerun._sources.folders import companions
from samerun._sources.folders.companions import base_name
from samerun._sources.folders.folder import DataFolder, folders_of, refuse_saved_splits, take_split
from samerun._sources.folders.huggingface import without_strays
from samerun._sources.folders.splits import split_to_suggest
from samerun._storage.cache.store import Cache
from samerun._storage.content import DAMAGE, Content, compression_of, decompressing
from samerun._storage.file import File, ReadError
from samerun._storage.listing import list_each, merged
from samerun._storage.paths import Paths


class _Known(NamedTuple):
    module: str
    class_name: str
    suffixes: str


# In the order in which they are asked whether they recognise a file's content.
FORMATS = {
    "parquet": _Known("parquet.format", "Parquet", "parquet parq pq"),
    "arrow": _Known("arrow.format", "Arrow", "arrow arrows feather ipc arrow_file"),
    "npy": _Known("numpy.npy", "Npy", "npy"),
    "npz": _Known("numpy.npz", "Npz", "npz"),
    "images": _Known(
        "images.format", "Images", "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm"
    ),
    "webdataset": _Known("webdataset.format", "WebDataset", "tar tgz tzst"),
    "tfrecord": _Known("tfrecord.format", "TfRecord", "tfrecord tfrecords tfrec tfr"),
    "jsonl": _Known("json.jsonl", "JsonLines", "jsonl ndjson jsonlines ldjson"),
    "json": _Known("json.array", "Json", "json"),
    "tsv": _Known("csv.format", "Tsv", "tsv tab"),
    "csv": _Known("csv.format", "Csv", "csv"),
    "text": _Known("text", "Text", "txt text log"),
    "bytes": _Known("images.whole_files", "Bytes", ""),
}

_BY_SUFFIX = {suffix: name for name, known in FORMATS.items() for suffix in known.suffixes.split()}
_SUFFIX = re.compile(r"\.([a-z_]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_PACKED = re.compile(r"\.(bz2|xz|lz4|zip|7z|rar|(?P<sheet>xls[xmb]?|ods))$")
_ONLY_SOME_TAKE = (
    "images",
    "encoding",
    "delimiter",
    "decimal",
    "header",
    "skip_lines",
    "text_columns",
)


_ONE_FILE_A_ROW = ("images", "bytes")
FROM_PATHS = ("path", "label", "class_name")
"""The columns that those formats make of a file's path."""


class Choice(NamedTuple):
    """What is read of the files that were listed."""

    format: str
    files: list[File]
    tables: list[File]
    """Of metadata, to be joined with `files`."""
    companions: list[File]
    """Those that were passed over, though they could have been data."""


def open_files(paths: Paths, format: str | None, options: Options) -> FileSource:
    check_choice("format", format, (*FORMATS, None))
    listed, named = merged(listings := list_each(paths))
    folders = folders_of(listings, named)
    if options.split is None:
        refuse_saved_splits(listed, named)
    files = listed if options.split is None else take_split(options.split, folders, listed, named)
    choice = _choose(files, named, folders, format, options)
    # Whoever names `path` sees each file's split, and has asked for all of them.
    are_samples = choice.format in _ONE_FILE_A_ROW
    is_meant = options.split is not None or (are_samples and "path" in (options.columns or ()))
    mixed = None if is_meant else _mixed_splits(folders, choice.files, are_samples)
    try:
        source = _open(choice, listed, options)
    except ValueError as error:
        if mixed and "split=" not in str(error):  # A test split often lacks the labels, say.
            error.args = (f"{error} Also, {mixed[0]} Pass {mixed[1]} to read one.",)
        raise
    if mixed:
        warnings.warn(
            f"{mixed[0]} They are read as one data set. Pass {mixed[1]} to read one, or a list "
            "with a path for each to read several.",
            stacklevel=3,
        )
    if choice.companions and choice.format in ("json", "jsonl", "text"):
        source.former_reading = (
            f"If the state was saved while {choice.companions[0].location} was read as data, pass "
            "samerun.read a list of the files, with that one, to go on in that way."
        )
    return source


def _mixed_splits(
    folders: list[DataFolder], data: list[File], are_samples: bool
) -> tuple[str, str] | None:
    """Return a sentence on the first folder that has several splits, and the option for one."""
    locations = {file.location for file in data}
    for folder in folders:
        if splits := folder.mixed_splits(locations, are_samples=are_samples):
            example = split_to_suggest(splits)
            option = f"split={example!r}" if example else "a narrower glob"
            return f"{folder.root} holds the splits {', '.join(splits)}.", option
    return None


def _open(choice: Choice, listed: list[File], options: Options) -> FileSource:
    takes = _load(choice.format)[1].takes + ("images",) * bool(options.image_columns)
    table_format = _one_format(choice.tables) if choice.tables else None
    takes += _load(table_format)[1].takes if table_format else ()
    for option in _ONLY_SOME_TAKE:
        if option not in takes and getattr(options, option) != getattr(Options, option):
            way_out = "name the image_columns=" if option == "images" else "pass another format="
            raise ValueError(
                f"{option}= does not apply to {choice.format} files, such as "
                f"{choice.files[0].location}. Leave it out, or {way_out}."
            )
    below = dataclasses.replace(options, fill={}) if options.image_columns else options
    # These modules import this one.
    if choice.format in _ONE_FILE_A_ROW:
        from samerun._sources.formats.images.whole_files import open_folder, table_options

        plain = table_options(options)
        table = _open_format(table_format, choice.tables, plain) if table_format else None
        source = open_folder(choice.format, choice.files, table, listed, below)
    else:
        source = _open_format(choice.format, choice.files, below)
    if options.image_columns:
        from samerun._sources.formats.images.columns import WithImages

        return WithImages(source, options)
    return source


def _open_format(name: str, files: list[File], options: Options) -> FileSource:
    module, kind = _load(name)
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


def _choose(
    files: list[File],
    named: set[str],
    folders: list[DataFolder],
    format: str | None,
    options: Options,
) -> Choice:
    def is_data(file: File) -> bool:
        is_other = format != "bytes" and companions.is_book_keeping(file)
        return file.location in named or not (is_other or companions.is_documentation(file))

    files = list(filter(is_data, files)) or files
    if tables := _tables_to_join(files, format, options):
        files = [file for file in files if not companions.is_metadata(file)]
        return Choice(format or "images", files, tables, [])
    passed_over = _companions([f for f in files if f.location not in named], folders, format)
    if left_out := set(map(id, passed_over)):
        files = [file for file in files if id(file) not in left_out]
    if format is None:
        try:
            format = _one_format(files)
        except ValueError:
            if not (declared := _declared_data(files, named, folders)):
                raise
            format, files = _one_format(declared), declared
    elif any(_by_extension(file) == format for file in files if file.location not in named):
        files = [f for f in files if _by_extension(f) in (format, None) or f.location in named]
    if format == "arrow":
        files = without_strays(files, named)
    return Choice(format, files, [], passed_over)


def _tables_to_join(files: list[File], format: str | None, options: Options) -> list[File]:
    """Return the tables of metadata, if they describe the other files."""
    tables = list(filter(companions.is_metadata, files))
    if not tables or len(tables) == len(files):
        return []
    if format is None:
        kinds = {_by_extension(file) for file in files if not companions.is_metadata(file)}
        return tables if "images" in kinds else []
    # format="images" picks the images alone, unless a column is wanted that they lack.
    wants_more = set(options.columns or ()) - {"image", *FROM_PATHS}
    return tables if format == "bytes" or (format == "images" and wants_more) else []


def _companions(files: list[File], folders: list[DataFolder], format: str | None) -> list[File]:
    """Return the scripts and descriptions that lie beside data of another format."""
    if format in ("text", "bytes") or not (likely := companions.likely_companions(files)):
        return []
    ids = set(map(id, likely))
    kinds = {_by_extension(file) for file in files if id(file) not in ids}
    if format is not None:  # The rest of them are of other formats, and so not picked.
        return [file for file in likely if format in kinds and not _by_extension(file)]
    if kinds <= {"text", None}:  # Beside text, a script is text too, unless it is a repository's.
        scripts = [file for file in likely if base_name(file).endswith(".py")]
        is_repository = kinds == {"text"} and any(folder.card for folder in folders)
        return scripts if is_repository and len(scripts) == 1 else []
    # An empty file of no known kind never was in the way, and saved states know it.
    likely = [file for file in likely if file.size or _by_extension(file)]
    return [file for file in likely if (_by_extension(file) or "other") not in kinds]


def _declared_data(files: list[File], named: set[str], folders: list[DataFolder]) -> list[File]:
    """Return the data among files of several formats, where the folder's own tool has marked it."""
    data = set(named)
    for folder in folders:
        present = {file.location for file in folder.files}
        own, declared = [file for file in files if file.location in present], {}
        with contextlib.suppress(ValueError):
            declared = folder.declared(own)
        found = [file for split in declared.values() for file in split]
        if not found and any(base_name(file) == "dataset_info.json" for file in folder.files):
            found = list(filter(companions.is_numbered_shard, own))
        if not found and (card := folder.card):  # The pictures that it shows are not data.
            shown = (f for f in own if _by_extension(f) == "images" and f.name in card.text)
            ids = set(map(id, shown))
            found = [file for file in own if id(file) not in ids]
        data |= {file.location for file in found or own}
    return [file for file in files if file.location in data]


def _one_format(files: list[File]) -> str:
    names = [_by_extension(file) for file in files]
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
        return "json"  # It reads either.
    if len(examples) > 1:
        found = "; ".join(f"{name}: {file.location}" for name, file in sorted(examples.items()))
        raise ValueError(
            f"The files are of several formats ({found}). Pick one with format=, pass a glob "
            "that matches only the data, or pass format='bytes' to make a row of each file."
        )
    return next(iter(examples), "text")


def _ending(file: File) -> str:
    return re.sub(r"\d+", "0", base_name(file).partition(".")[2])


def _by_extension(file: File) -> str | None:
    _, dot, suffix = (name := base_name(file)).rpartition(".")
    if dot and suffix in _BY_SUFFIX:  # A million images should not each cost two searches.
        return _BY_SUFFIX[suffix]
    match = _SUFFIX.search(re.sub(r"\.(gz|gzip|zst|zstd)$", "", name))
    return _BY_SUFFIX.get(match[1]) if match else None


def _by_content(file: File) -> str:
    head = Content(file).read(0, HEAD_BYTES)
    packed = _PACKED.search(base_name(file))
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
    except DAMAGE:
        return b""
    return head
