"""Choosing the format, and which of the listed files are data.

The format follows from the extension, or else from the first bytes. A file that the user `named`
by itself is always data. Saved states depend on the choice, so these rules must stay.
"""

from __future__ import annotations

import contextlib
import re
from typing import NamedTuple

from samerun._sources.files.format import HEAD_BYTES
from samerun._sources.folders import companions
from samerun._sources.folders.companions import base_name
from samerun._sources.folders.folder import DataFolder
from samerun._sources.folders.huggingface import without_stale_files
from samerun._sources.formats import FORMATS, PATH_COLUMNS
from samerun._storage.content import DAMAGE, Content, decompressing
from samerun._storage.file import File, ReadError

_BY_SUFFIX = {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes.split()}
_SUFFIX = re.compile(r"\.([a-z_]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_UNREADABLE = re.compile(r"\.(bz2|xz|lz4|zip|7z|rar|(?P<sheet>xls[xmb]?|ods))$")

_Names = tuple[str, ...] | None


class Choice(NamedTuple):
    format: str
    files: list[File]
    tables: list[File]
    """Tables of metadata, to be joined with `files`."""
    companions: list[File]
    """Files that were passed over, though they could have been data."""


def choose(
    files: list[File],
    named: set[str],
    folders: list[DataFolder],
    format: str | None,
    columns: _Names,
) -> Choice:
    def is_data(file: File) -> bool:
        is_other = format != "bytes" and companions.BOOK_KEEPING.fullmatch(base_name(file))
        return file.location in named or not (is_other or companions.is_documentation(file))

    files = list(filter(is_data, files)) or files
    if tables := _tables_to_join(files, format, columns):
        files = [file for file in files if not companions.is_metadata(file)]
        return Choice(format or "images", files, tables, [])
    passed_over = _companions([f for f in files if f.location not in named], folders, format)
    if left_out := set(map(id, passed_over)):
        files = [file for file in files if id(file) not in left_out]
    if format is None:
        try:
            format = common_format(files)
        except ValueError:
            if not (declared := _declared_data(files, named, folders)):
                raise
            format, files = common_format(declared), declared
    elif any(_by_extension(file) == format for file in files if file.location not in named):
        files = [f for f in files if _by_extension(f) in (format, None) or f.location in named]
    if format == "arrow":
        files = without_stale_files(files, named)
    return Choice(format, files, [], passed_over)


def _tables_to_join(files: list[File], format: str | None, columns: _Names) -> list[File]:
    """Return the tables of metadata, if they describe the other files."""
    tables = list(filter(companions.is_metadata, files))
    if not tables or len(tables) == len(files):
        return []
    if format is None:
        kinds = {_by_extension(file) for file in files if not companions.is_metadata(file)}
        return tables if "images" in kinds else []
    # format="images" picks the images alone, unless a column is wanted that they lack.
    wants_more = set(columns or ()) - {"image", *PATH_COLUMNS}
    return tables if format == "bytes" or (format == "images" and wants_more) else []


def _companions(files: list[File], folders: list[DataFolder], format: str | None) -> list[File]:
    """Return the scripts and descriptions that lie beside data of another format."""
    if format in ("text", "bytes") or not (likely := companions.likely_companions(files)):
        return []
    ids = set(map(id, likely))
    kinds = {_by_extension(file) for file in files if id(file) not in ids}
    if format is not None:  # Those with a known extension are left out for their format.
        return [file for file in likely if format in kinds and not _by_extension(file)]
    if kinds <= {"text", None}:  # Beside text, a script is text too, unless it is a repository's.
        scripts = [file for file in likely if base_name(file).endswith(".py")]
        is_repository = kinds == {"text"} and any(folder.card for folder in folders)
        return scripts if is_repository and len(scripts) == 1 else []
    # An empty file of no known kind stays: it has no rows, and saved fingerprints include it.
    likely = [file for file in likely if file.size or _by_extension(file)]
    return [file for file in likely if (_by_extension(file) or "other") not in kinds]


def _declared_data(files: list[File], named: set[str], folders: list[DataFolder]) -> list[File]:
    """Return the data among files of several formats, as a card or `dataset_info.json` marks it."""
    data = set(named)
    for folder in folders:
        present = {file.location for file in folder.files}
        own, declared = [file for file in files if file.location in present], {}
        with contextlib.suppress(ValueError):
            declared = folder.declared(own)
        found = [file for split in declared.values() for file in split]
        if not found and any(base_name(file) == "dataset_info.json" for file in folder.files):
            found = [file for file in own if companions.NUMBERED_SHARD.search(base_name(file))]
        if not found and (card := folder.card):  # The pictures that a card shows are not data.
            shown = (f for f in own if _by_extension(f) == "images" and f.name in card.text)
            ids = set(map(id, shown))
            found = [file for file in own if id(file) not in ids]
        data |= {file.location for file in found or own}
    return [file for file in files if file.location in data]


def common_format(files: list[File]) -> str:
    """Return the format of all these files, or raise ValueError."""
    examples: dict[str, File] = {}
    unknown: dict[str, File] = {}  # The first file with each unknown extension stands for the rest.
    for file in reversed(files):
        if name := _by_extension(file):
            examples[name] = file
        elif file.size:
            unknown[re.sub(r"\d+", "0", base_name(file).partition(".")[2])] = file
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


def _by_extension(file: File) -> str | None:
    name = base_name(file)
    _, dot, suffix = name.rpartition(".")
    if dot and suffix in _BY_SUFFIX:  # A million images should not each cost two searches.
        return _BY_SUFFIX[suffix]
    match = _SUFFIX.search(re.sub(r"\.(gz|gzip|zst|zstd)$", "", name))
    return _BY_SUFFIX.get(match[1]) if match else None


def _by_content(file: File) -> str:
    head = Content(file).read(0, HEAD_BYTES)
    unreadable = _UNREADABLE.search(base_name(file))
    for name, entry in FORMATS.items():
        if unreadable and name == "text":
            continue
        format = entry.load()
        codec = format.compression(head)
        if format.recognises(_inflated_head(file, codec) if codec else head):
            return name
    if unreadable:
        how = "Save it as CSV" if unreadable["sheet"] else "Unpack it, or use gzip or zstd"
        raise ValueError(f"{file.location} is a {unreadable[0]} file, which is not read. {how}.")
    raise ValueError(
        f"{file.location} has no known extension, and its content does not tell its format. Pass "
        f"format= ({', '.join(FORMATS)}), or a glob that matches only the data."
    )


def _inflated_head(file: File, codec: str) -> bytes:
    try:
        return bytes(decompressing(Content(file), codec, 1 << 16).read(HEAD_BYTES))
    except ReadError:
        raise
    except DAMAGE:
        return b""
