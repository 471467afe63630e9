"""The formats in which each file is a row, labelled by its class folder: images, and any bytes.

The file listing is the only index. It is kept in a few NumPy arrays that workers share, because a
million Python objects would be copied into every worker.
"""

from __future__ import annotations

import functools
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from samerun._order.seeds import Ids
from samerun._samples.types import Sample
from samerun._sources.base import CachePlan, Origin, Outline, fingerprint_of
from samerun._sources.files.columns import Gathered
from samerun._sources.files.format import (
    HEAD_BYTES,
    BadRecordError,
    Format,
    ReadRequest,
    like_others,
    too_large,
)
from samerun._sources.files.indexed_source import IndexedSource
from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource
from samerun._sources.folders.folder import own_folder
from samerun._sources.folders.splits import word_in
from samerun._sources.formats import IMAGE_SUFFIXES, PATH_COLUMNS
from samerun._sources.formats.images import tables
from samerun._sources.formats.images.pixels import ImageDecoder, image_field, is_image
from samerun._storage.cache.store import CacheEntry, protect_prefetched
from samerun._storage.content import Content, copy_range
from samerun._storage.file import File
from samerun._storage.paths import is_hidden
from samerun._storage.threads import map_in_threads, thread_count

# Saved states depend on these three, so they are frozen. Each image is fetched by itself, so small
# blocks cost nothing, and they mix the classes well.
_BLOCKS = 4096
_SAMPLED_FILES, _SAMPLED_BYTES = 32, 4096

_MOST_EARLIER = 2048  # former counts of files that are tried, at the cost of a fingerprint each
_CONTENTS = {"images": image_field("image"), "bytes": pa.field("bytes", pa.large_binary(), False)}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
_DOTTED_SUFFIXES = tuple(f".{suffix}" for suffix in IMAGE_SUFFIXES.split())


class _StringArray:
    """A list of strings, stored as one array of bytes and one of offsets."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        self.data = np.frombuffer(b"".join(encoded), np.uint8)
        self.bounds = np.cumsum([0, *map(len, encoded)], dtype=np.int64)

    def __getitem__(self, row: int) -> str:
        start, stop = self.bounds[row : row + 2].tolist()
        return self.data[start:stop].tobytes().decode(errors="surrogatepass")


class _FileRows(FileSource):
    def __init__(self, format_name: str, request: ReadRequest, all_classes: Iterable[str]) -> None:
        """`all_classes` adds other splits' classes, so that all splits have the same labels."""
        files, options, cache, _, _ = request
        self.format_name, self.content = format_name, _CONTENTS[format_name]
        self._first, self._cache, self._decoder = files[0], cache, ImageDecoder(options)
        self._root = files[0].location.removesuffix(files[0].name)
        self._file_names = _StringArray(file.name for file in files)
        self._versions = _StringArray(file.version for file in files)
        self._sizes = np.array([file.size for file in files], np.int64)
        self.length = self.file_count = len(files)
        self.stored_bytes = int(self._sizes.sum())
        self._choose_columns(files, options)
        if "image" in self._names:
            self._decoder.check_installed()
        sizes = {}
        if "label" in self._names:  # The files are sorted, so those of a class are together.
            tops = (file.name.partition("/")[0] for file in files)
            sizes = {name: sum(1 for _ in run) for name, run in groupby(tops)}
        classes = sorted({*sizes, *all_classes}) if sizes else []
        self._class_stops = np.cumsum([sizes.get(name, 0) for name in classes], dtype=np.int64)
        if sizes and options.split is None and self._first.is_local:
            _warn_of_other_labels(self._root, classes)
        self.fingerprint = self._fingerprint(self.length)

    def _choose_columns(self, files: list[File], options: Options) -> None:
        usual, others = [self.content], [pa.field("path", pa.large_string(), False)]
        if self.format_name == "bytes":
            usual.append(others.pop())
        if any("/" in file.name for file in files):
            usual.append(pa.field("label", pa.int64(), False))
            others.append(pa.field("class_name", pa.large_string(), False))
            if options.wants("label") or options.wants("class_name"):
                _check_classes(self._root, files, self.content.name, options.split)
        known = [field.name for field in usual + others]
        self.set_columns(usual + others if options.columns else usual, known, options)

    def _fingerprint(self, count: int) -> str:
        """Return the fingerprint of the first `count` files."""

        def middle(row: int) -> bytes:  # The starts of images are much alike.
            file = self._file(row)
            return Content(file).read(file.size // 2, file.size // 2 + _SAMPLED_BYTES)

        rows = {(count - 1) * i // (_SAMPLED_FILES - 1) for i in range(_SAMPLED_FILES)}
        bounds = self._file_names.bounds[: count + 1]
        digest = hashlib.sha256(self._file_names.data[: bounds[-1]].data)
        digest.update(bounds.astype("<i8").data)
        digest.update(self._sizes[:count].astype("<i8").data)
        # A class that only other splits have shifts the labels of later classes, so hash it too.
        is_absent = np.diff(self._class_stops, prepend=0) == 0
        digest.update(np.flatnonzero(is_absent & (self._class_stops < count)).astype("<i8").data)
        for sample in map_in_threads(middle, sorted(rows), thread_count(self._first.is_local)):
            digest.update(sample)
        return fingerprint_of(self.format_name, count, digest.hexdigest())

    def boundaries(self) -> Ids:
        return _boundaries(self.length)

    def version(self) -> object:
        digest = hashlib.sha256(self._sizes.data)
        for texts in (self._file_names, self._versions):
            digest.update(texts.bounds.data)
            digest.update(texts.data.data)
        if self._options.split is not None:  # Then other splits affect the labels.
            digest.update(self.fingerprint.encode())
        return self.format_name, self._root, self._options.version(), digest.hexdigest()

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        # Added files that sort last cannot renumber a class. Any others change the fingerprint.
        for count in range(max(low, 1), min(high + 1, self.length))[:_MOST_EARLIER]:
            boundaries = functools.partial(_boundaries, count)
            yield Outline(count, self._fingerprint(count), boundaries, self.column_types)

    def origins(self, row: int) -> list[Origin]:
        return [Origin(self._file(row).location, 0)]

    def cache_plan(self) -> CachePlan | None:
        if self._first.is_local or self.content.name not in self._names:
            return None
        boundaries = np.arange(self.length + 1, dtype=np.int64)
        return CachePlan(boundaries, self._sizes, self._fetch, self._cache.limit, False)

    def gather(self, ids: Ids) -> dict[str, Gathered]:
        rows = ids.tolist()
        columns: dict[str, Gathered] = {}
        if self.content.name in self._names:
            threads = thread_count(is_local=False)
            if self._first.is_local:
                threads = self._decoder.threads(self._sizes[rows].tolist())
            columns[self.content.name] = images = map_in_threads(self._image, rows, threads)
            pairs = zip(rows, images, strict=True)
            if bad := {row: str(each) for row, each in pairs if isinstance(each, BadRecordError)}:
                raise self.undecodable(bad)
        if "label" in self._names:
            columns["label"] = self._class_stops.searchsorted(ids, side="right").tolist()
        if "path" in self._names or "class_name" in self._names:
            columns["path"] = paths = [self._file_names[row] for row in rows]
            columns["class_name"] = [path.partition("/")[0] for path in paths]
        return columns

    def _image(self, row: int) -> Sample:
        """Return an image, or the error that says why it is bad."""
        file = self._file(row)
        if file.size > self._options.limits.record_bytes:
            return BadRecordError(too_large(file.size, self._options.limits))
        data = file.read(0, file.size) if file.is_local else self._entry(file).data
        try:
            return self._decoder.decode(data) if self.format_name == "images" else bytes(data)
        except BadRecordError as error:
            return error

    def _file(self, row: int) -> File:
        name, size, version = self._file_names[row], int(self._sizes[row]), self._versions[row]
        path = self._root + name
        return replace(self._first, location=path, size=size, version=version, name=name)

    def _entry(self, file: File) -> CacheEntry:
        return copy_range(file, 0, file.size, self._cache, file.location)

    def _fetch(self, row: int) -> int:
        file = self._file(row)
        is_too_large = file.size > self._options.limits.record_bytes
        return 0 if is_too_large else protect_prefetched(self._entry(file))


def _boundaries(length: int) -> Ids:
    count = min(length, _BLOCKS)
    return np.arange(count + 1, dtype=np.int64) * length // count


def _warn_of_other_labels(root: str, classes: list[str]) -> None:
    """Warn if this is the folder of a split, whose labels are not those of the training split."""
    above, name = os.path.split(root.rstrip("/"))
    if name.lower() not in _SPLITS or not os.access(train := f"{above}/train", os.R_OK | os.X_OK):
        return
    folders = (each for each in os.listdir(train) if os.path.isdir(f"{train}/{each}"))
    theirs = sorted(each for each in folders if not is_hidden(each))
    labels = {each: label for label, each in enumerate(theirs)}
    moved = [each for label, each in enumerate(classes) if labels.get(each, label) != label]
    if moved and name != "train":
        warnings.warn(
            f"{root} and {train} have different classes, so {moved[0]!r} has the label "
            f"{classes.index(moved[0])} here and {labels[moved[0]]} there. Read {above} with "
            "split=, which numbers the classes of all splits alike.",
            stacklevel=8,
        )


def _check_classes(root: str, files: list[File], content: str, split: str | None) -> None:
    """Refuse a layout in which the folders just below the root may not be the classes."""
    without_labels = f"or pass columns=[{content!r}, 'path'] to read them all without labels."
    below: dict[str, set[str]] = {}
    for file in files:
        top, *rest = file.name.split("/", 2)
        if not rest:
            raise ValueError(
                f"{file.location} lies beside the class folders, so it has no label. Move it into "
                f"one, pass a glob like '{root}*/*', {without_labels}"
            )
        below.setdefault(top, set()).update(rest[:-1])
    # "train" is also a class in many data sets, so one such name proves nothing.
    splits = [top for top in below if top.lower() in _SPLITS and split is None]
    nested = [top for top, inner in below.items() if len(inner) > 1]
    if len(splits) > 1 or (splits and (len(below) == 1 or splits[0] in nested)):
        example = next((top for top in splits if "train" in top.lower()), splits[0])
        raise ValueError(
            f"{root} holds {', '.join(splits)}: splits, it seems, and not classes. Pass "
            f"split={example!r} or the folder of one, {without_labels}"
        )
    if nested and (len(below) == 1 or any(below[t] == below[nested[0]] for t in nested[1:])):
        inner = ", ".join(sorted(below[nested[0]])[:3])
        raise ValueError(
            f"The classes in {root} could be its own folders, such as {nested[0]}, or those inside "
            f"them, such as {inner}. Pass the folder just above the classes, {without_labels}"
        )


class Bytes(Format):
    name = "bytes"

    @classmethod
    def open(cls, request: ReadRequest) -> FileSource:
        files, options, _, listed, table = request
        kind = cls.name
        if table is None:
            return _open_folder(kind, files if kind == "bytes" else _only_images(files), request)
        assert isinstance(table, IndexedSource)
        samples = [file for file in files if kind == "bytes" or _has_image_suffix(file)]
        files, rows = tables.match(table, files, samples, listed)
        # A label or path column of the table takes precedence over the one made from folder names.
        default = ["path"] if kind == "bytes" else []
        asked = set(options.columns or default) - set(table.schema.names)
        names = _CONTENTS[kind].name, *(name for name in PATH_COLUMNS if name in asked)
        own = request._replace(options=replace(options, columns=names, fill={}))
        return tables.WithMetadata(_open_folder(kind, files, own), table, rows, options)


class Images(Bytes):
    name = "images"
    takes = ("images",)

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return is_image(head) and head[257:262] != b"ustar"  # A tar's first name may match.


def _only_images(files: list[File]) -> list[File]:
    """Leave out files of an unknown extension, such as annotations, unless they are images too."""
    unknown: dict[str, list[File]] = {}
    for file in files:
        if not _has_image_suffix(file):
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


def _has_image_suffix(file: File) -> bool:
    return file.name.lower().endswith(_DOTTED_SUFFIXES)


def _open_folder(kind: str, files: list[File], request: ReadRequest) -> _FileRows:
    """Open `files`. With `split=`, labels count the classes of all splits that overlap with it."""
    _, options, _, listed, _ = request
    if options.split is None:
        return _FileRows(kind, request._replace(files=files), ())
    start = own_folder(options.split, files)
    above = start[: start.rfind("/", 0, -1) + 1]
    files = [replace(file, name=file.name[len(start) :]) for file in files]
    folders: dict[str, set[str]] = {}  # Each split's classes.
    for file in listed:
        parts = file.name.removeprefix(above).split("/")
        split, *below = parts if start else ["", *parts]
        if file.name.startswith(above) and below:
            classes = folders.setdefault(split, set())
            if len(below) > 1 and (kind == "bytes" or _has_image_suffix(file)):
                classes.add(below[0])
    # A folder such as train/ may lie beside bus/ and car/, and beside no other split.
    has_one_split = len(folders) > 2 and sum(bool(word_in(name)) for name in folders) == 1
    if has_one_split and not any("/" in file.name for file in files):
        raise ValueError(
            f"{start} lies among {', '.join(sorted(folders)[:5])}: classes, it seems, and not "
            f"splits. Leave split={options.split!r} out, or pass that folder itself."
        )
    ours = folders.get(start[len(above) : -1], set())
    classes = ours.union(*(theirs for theirs in folders.values() if theirs & ours))
    return _FileRows(kind, request._replace(files=files), classes)
