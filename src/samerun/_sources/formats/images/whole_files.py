"""Folders in which each file is a row: images, or the bytes of files of any kind."""

from __future__ import annotations

import dataclasses

import pyarrow as pa

from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource, IndexedSource
from samerun._sources.folders.folder import own_folder
from samerun._sources.folders.splits import word_in
from samerun._sources.formats import FORMATS, FROM_PATHS
from samerun._sources.formats.images import metadata
from samerun._sources.formats.images.format import ImageFolder, without_strays
from samerun._storage.cache.store import Cache
from samerun._storage.file import File

_IMAGE_SUFFIXES = tuple(f".{suffix}" for suffix in FORMATS["images"].suffixes.split())


class Bytes:
    takes = ()

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return False  # It is only ever asked for.


class ByteFolder(ImageFolder):
    format_name = "bytes"
    content = pa.field("bytes", pa.large_binary(), False)
    shows_path = True

    def decode(self, data: bytes | memoryview) -> bytes:
        return bytes(data)


def table_options(options: Options) -> Options:
    """Return the options for a table of metadata, which may or may not have a `label` or `path`."""
    if options.columns is None or set(options.columns) & set(FROM_PATHS):
        return dataclasses.replace(options, columns=None, fill={})
    names = [name for name in options.columns if name not in ("image", "bytes", metadata.KEY)]
    return dataclasses.replace(options, columns=(metadata.KEY, *names), fill={})


def open_folder(
    format: str, files: list[File], table: FileSource | None, listed: list[File], options: Options
) -> FileSource:
    """Return `files`, joined with any table of metadata. `listed` has those of other splits too."""
    kind, cache = ByteFolder if format == "bytes" else ImageFolder, Cache.from_environment()
    if table is None:
        files = files if format == "bytes" else without_strays(files)
        return _folder(kind, files, listed, options, cache)
    assert isinstance(table, IndexedSource)
    samples = [file for file in files if format == "bytes" or _is_image(file)]
    files, rows = metadata.match(table, files, samples, listed)
    # The table's own label or path comes before that of the folders.
    asked = set(options.columns or ["path"] * kind.shows_path) - set(table.schema.names)
    names = kind.content.name, *(name for name in FROM_PATHS if name in asked)
    own = dataclasses.replace(options, columns=names, fill={})
    return metadata.WithMetadata(_folder(kind, files, listed, own, cache), table, rows, options)


def _is_image(file: File) -> bool:
    return file.name.lower().endswith(_IMAGE_SUFFIXES)


def _folder(
    kind: type[ImageFolder], files: list[File], listed: list[File], options: Options, cache: Cache
) -> ImageFolder:
    if options.split is None:
        return kind(files, options, cache)
    start = own_folder(options.split, files)
    classes = _all_classes([f for f in listed if kind is ByteFolder or _is_image(f)], start)
    files = [dataclasses.replace(file, name=file.name[len(start) :]) for file in files]
    if start and not any("/" in file.name for file in files):
        _refuse_a_class(start, listed, options.split)
    return kind(files, options, cache, classes)


def _refuse_a_class(start: str, listed: list[File], split: str) -> None:
    """Refuse a folder such as train/ that lies beside bus/ and car/, and beside no other split."""
    above = start[: start.rfind("/", 0, -1) + 1]
    names = (file.name.removeprefix(above) for file in listed if file.name.startswith(above))
    folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    if len(folders) > 2 and sum(bool(word_in(folder)) for folder in folders) == 1:
        raise ValueError(
            f"{start} lies among {', '.join(folders[:5])}: classes, it seems, and not splits. "
            f"Leave split={split!r} out, or pass that folder itself."
        )


def _all_classes(listed: list[File], start: str) -> set[str]:
    """Return the classes of the splits that share some with the one whose folder is `start`."""
    above = start[: start.rfind("/", 0, -1) + 1]
    by_split: dict[str, set[str]] = {}
    for file in listed:
        parts = file.name.removeprefix(above).split("/")
        split, *below = parts if start else ["", *parts]
        if file.name.startswith(above) and len(below) > 1:
            by_split.setdefault(split, set()).add(below[0])
    ours = by_split.get(start[len(above) : -1], set())
    return ours.union(*(classes for classes in by_split.values() if classes & ours))
