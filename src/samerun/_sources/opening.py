"""Opening a source for `samerun.read`: list the files, pick a split, drop non-data, find a format.

The format follows from the extension, or else from the first bytes. A file that the user `named`
by itself is always data. Saved states depend on which files are chosen, so these rules must stay.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable

from samerun._errors import check_choice
from samerun._sources.files.format import HEAD_BYTES, ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource
from samerun._sources.folders import folder as folders
from samerun._sources.folders.folder import DataFolder, base_name, is_documentation, is_metadata
from samerun._sources.folders.splits import split_to_suggest
from samerun._sources.formats import FORMATS, PATH_COLUMNS
from samerun._sources.formats.images.tables import WithImages, table_options
from samerun._storage.cache.store import Cache
from samerun._storage.content import DAMAGE, Content, decompressing
from samerun._storage.file import File, ReadError
from samerun._storage.listing import list_each, merged
from samerun._storage.paths import Paths

# The options that a format must list in `takes` to accept them.
_SPECIFIC = ("images", "encoding", "delimiter", "decimal", "header", "skip_lines", "text_columns")
_BY_SUFFIX = {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes.split()}
_SUFFIX = re.compile(r"\.([a-z_]+)(?:[-_.]\d+(?:-of-\d+)?)?(?:\.(?:gz|gzip|zst|zstd))?$")
_UNREADABLE = re.compile(r"\.(bz2|xz|lz4|zip|7z|rar|(?P<sheet>xls[xmb]?|ods))$")


def open_files(paths: Paths, format: str | None, options: Options) -> FileSource:
    check_choice("format", format, (*FORMATS, None))
    chosen = _ChosenFiles(paths, format, options)
    mixed = chosen.mixed_splits()
    try:
        source = chosen.open()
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
    if chosen.passed_over and chosen.format in ("json", "jsonl", "text"):
        source.former_reading = (
            f"If the state was saved while {chosen.passed_over[0].location} was read as data, pass "
            "samerun.read a list of the files, with that one, to go on in that way."
        )
    return source


class _ChosenFiles:
    """Narrows the `listed` files down to the `files` that are data, and finds their `format`."""

    def __init__(self, paths: Paths, format: str | None, options: Options) -> None:
        listings, self.options = list_each(paths), options
        self.listed, self.named = merged(listings)
        self.files = self.listed
        self.folders = [DataFolder(root, own) for root, own in listings if root not in self.named]
        if options.split is None:
            folders.refuse_saved_splits(self.listed, self.named)
        else:
            self.files = folders.take_split(options.split, self.folders, self.listed, self.named)
        self.files = self._named_or(lambda file: not is_documentation(file, format)) or self.files
        self.tables = self._tables_to_join(format)
        self.passed_over = [] if self.tables else self._companions(format)
        if left_out := set(map(id, self.tables + self.passed_over)):
            self.files = [file for file in self.files if id(file) not in left_out]
        self.format = (format or "images") if self.tables else self._keep_one_format(format)
        if self.format == "arrow":
            self.files = folders.without_stale_files(self.files, self.named)

    def _named_or(self, is_data: Callable[[File], bool]) -> list[File]:
        return [file for file in self.files if file.location in self.named or is_data(file)]

    def _tables_to_join(self, format: str | None) -> list[File]:
        """Return the tables such as metadata.csv, if they label the images or files beside them."""
        tables = list(filter(is_metadata, self.files))
        if not tables or len(tables) == len(self.files):
            return []
        if format is None:
            return tables if "images" in map(_by_extension, self.files) else []
        # format="images" ignores the tables, unless `columns=` asks for more than the images give.
        wants_more = set(self.options.columns or ()) - {"image", *PATH_COLUMNS}
        return tables if format == "bytes" or (format == "images" and wants_more) else []

    def _companions(self, format: str | None) -> list[File]:
        """Return the scripts, configs and the like that lie beside data of another format."""
        files = [file for file in self.files if file.location not in self.named]
        if format in ("text", "bytes") or not (likely := folders.likely_companions(files)):
            return []
        ids = set(map(id, likely))
        kinds = {_by_extension(file) for file in files if id(file) not in ids}
        if format is not None:  # `_keep_one_format` drops the files with other extensions.
            return [file for file in likely if format in kinds and not _by_extension(file)]
        if kinds <= {"text", None}:  # Beside text, a script is text too, except in a repository.
            scripts = [file for file in likely if base_name(file).endswith(".py")]
            is_repository = kinds == {"text"} and any(folder.card for folder in self.folders)
            return scripts if is_repository and len(scripts) == 1 else []
        # An empty file of no known kind stays: it has no rows, and saved fingerprints include it.
        likely = [file for file in likely if file.size or _by_extension(file)]
        return [file for file in likely if (_by_extension(file) or "other") not in kinds]

    def _keep_one_format(self, format: str | None) -> str:
        """Return the data's format, and drop the files of other formats if they are not data."""
        if format is not None:
            if any(_by_extension(f) == format for f in self.files if f.location not in self.named):
                self.files = self._named_or(lambda file: _by_extension(file) in (format, None))
            return format
        try:
            return _common_format(self.files)
        except ValueError:
            declared = {file.location for each in self.folders for file in self._declared(each)}
            self.files = self._named_or(lambda file: file.location in declared)
            if not self.files:
                raise
            return _common_format(self.files)

    def _declared(self, folder: DataFolder) -> list[File]:
        """Return the files that a folder's data set card or `dataset_info.json` marks as data."""
        present = {file.location for file in folder.files}
        own, found = [file for file in self.files if file.location in present], []
        with contextlib.suppress(ValueError):
            found = [file for split in folder.declared(own).values() for file in split]
        if not found and any(base_name(file) == "dataset_info.json" for file in folder.files):
            found = [file for file in own if re.search(r"-\d{5}-of-\d{5}", base_name(file))]
        if not found and (card := folder.card):  # The pictures that a card shows are not data.
            found = [f for f in own if not (_by_extension(f) == "images" and f.name in card.text)]
        return found or own

    def mixed_splits(self) -> tuple[str, str] | None:
        """If a folder holds several splits, return a sentence saying so and how to pick one."""
        # A user who asks for `path` sees each file's split, and so means to read all of them.
        are_samples, columns = self.format in ("images", "bytes"), self.options.columns or ()
        if self.options.split is not None or (are_samples and "path" in columns):
            return None
        locations = {file.location for file in self.files}
        for folder in self.folders:
            if splits := folder.mixed_splits(locations, are_samples=are_samples):
                example = split_to_suggest(splits)
                option = f"split={example!r}" if example else "a narrower glob"
                return f"{folder.root} holds the splits {', '.join(splits)}.", option
        return None

    def open(self) -> FileSource:
        format, options = FORMATS[self.format].load(), self.options
        table_format = FORMATS[_common_format(self.tables)].load() if self.tables else None
        takes = {*format.takes, *(table_format.takes if table_format else ())}
        if options.image_columns:
            takes.add("images")
        for option in _SPECIFIC:
            if option not in takes and getattr(options, option) != getattr(Options, option):
                fix = "name the image_columns=" if option == "images" else "pass another format="
                raise ValueError(
                    f"{option}= does not apply to {self.format} files, such as "
                    f"{self.files[0].location}. Leave it out, or {fix}."
                )
        cache, table = Cache.from_environment(), None
        if table_format:
            table = table_format.open(ReadRequest(self.tables, table_options(options), cache))
        # With image columns, nulls are filled after decoding.
        stored = dataclasses.replace(options, fill={}) if options.image_columns else options
        source = format.open(ReadRequest(self.files, stored, cache, self.listed, table))
        return WithImages(source, options) if options.image_columns else source


def _common_format(files: list[File]) -> str:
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
        return "json"  # That format reads JSON Lines too.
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
