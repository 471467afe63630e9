"""The formats in which each file is a row: images, and the bytes of files of any kind."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import ClassVar

from samerun._sources.files.format import HEAD_BYTES, Format, ReadRequest, like_others
from samerun._sources.files.indexed_source import IndexedSource
from samerun._sources.files.source import FileSource
from samerun._sources.folders.folder import own_folder
from samerun._sources.folders.splits import word_in
from samerun._sources.formats import IMAGE_SUFFIXES, PATH_COLUMNS
from samerun._sources.formats.images import metadata
from samerun._sources.formats.images.folder import ByteFolder, ImageFolder
from samerun._sources.formats.images.pixels import is_image
from samerun._storage.content import Content
from samerun._storage.file import File

_DOTTED_SUFFIXES = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES.split())


class Bytes(Format):
    source_class: ClassVar[type[ImageFolder]] = ByteFolder

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        files, options, _, listed, table = request
        kind = cls.source_class
        if table is None:
            return _folder(kind, files if kind is ByteFolder else _only_images(files), request)
        assert isinstance(table, IndexedSource)
        samples = [file for file in files if kind is ByteFolder or _is_image(file)]
        files, rows = metadata.match(table, files, samples, listed)
        # The table's own label or path takes precedence over that of the folders.
        default = ["path"] if kind.shows_path else []
        asked = set(options.columns or default) - set(table.schema.names)
        names = kind.content.name, *(name for name in PATH_COLUMNS if name in asked)
        own = request._replace(options=dataclasses.replace(options, columns=names, fill={}))
        return metadata.WithMetadata(_folder(kind, files, own), table, rows, options)


class Images(Bytes):
    takes = ("images",)
    source_class = ImageFolder

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return is_image(head) and head[257:262] != b"ustar"  # A tar starts with any name.


def _only_images(files: list[File]) -> list[File]:
    """Leave out files of an unknown extension, such as annotations, unless they are images too."""
    unknown: dict[str, list[File]] = {}
    for file in files:
        if not _is_image(file):
            _, dot, suffix = file.name.rpartition("/")[2].lower().rpartition(".")
            unknown.setdefault(suffix if dot and not suffix.isdigit() else "", []).append(file)
    others = []
    for group in unknown.values():
        if not any(is_image(Content(file).read(0, HEAD_BYTES)) for file in group[:8]):
            others += group
    if len(others) in (0, len(files)):
        return files
    if named := [file for file in others if file.size]:
        warnings.warn(
            f"{named[0].location}{like_others(len(named))} is not an image of a known kind, so it "
            "is left out. To silence this, pass a glob that matches only the images.",
            stacklevel=6,
        )
    left_out = set(map(id, others))
    return [file for file in files if id(file) not in left_out]


def _is_image(file: File) -> bool:
    return file.name.lower().endswith(_DOTTED_SUFFIXES)


def _folder(kind: type[ImageFolder], files: list[File], request: ReadRequest) -> ImageFolder:
    _, options, cache, listed, _ = request
    if options.split is None:
        return kind(files, options, cache)
    start = own_folder(options.split, files)
    classes = _all_classes([f for f in listed if kind is ByteFolder or _is_image(f)], start)
    files = [dataclasses.replace(file, name=file.name[len(start) :]) for file in files]
    if start and not any("/" in file.name for file in files):
        _refuse_a_class(start, listed, options.split)
    return kind(files, options, cache, classes)


def _refuse_a_class(start: str, listed: Sequence[File], split: str) -> None:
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
