"""From the paths and options of `samerun.read` to a source: list, pick a split, choose, open."""

from __future__ import annotations

import dataclasses
import warnings

from samerun._errors import check_choice
from samerun._sources.choosing import Choice, choose, common_format
from samerun._sources.files.format import ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.files.source import FileSource
from samerun._sources.folders.folder import DataFolder, refuse_saved_splits, take_split
from samerun._sources.folders.splits import split_to_suggest
from samerun._sources.formats import FORMATS
from samerun._sources.formats.images.columns import WithImages
from samerun._sources.formats.images.metadata import table_options
from samerun._storage.cache.store import Cache
from samerun._storage.file import File
from samerun._storage.listing import list_each, merged
from samerun._storage.paths import Paths

# The options that a format must list in `takes` to accept them.
_SPECIFIC = ("images", "encoding", "delimiter", "decimal", "header", "skip_lines", "text_columns")


def open_files(paths: Paths, format: str | None, options: Options) -> FileSource:
    check_choice("format", format, (*FORMATS, None))
    listings = list_each(paths)
    listed, named = merged(listings)
    folders = [DataFolder(root, files) for root, files in listings if root not in named]
    if options.split is None:
        refuse_saved_splits(listed, named)
        files = listed
    else:
        files = take_split(options.split, folders, listed, named)
    choice = choose(files, named, folders, format, options.columns)
    # A user who asks for `path` sees each file's split, and so means to read all of them.
    are_samples = choice.format in ("images", "bytes")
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
    format = FORMATS[choice.format].load()
    table_format = FORMATS[common_format(choice.tables)].load() if choice.tables else None
    takes = {*format.takes, *(table_format.takes if table_format else ())}
    _check_options(choice, options, takes | {"images"} if options.image_columns else takes)
    cache, table = Cache.from_environment(), None
    if table_format:
        table = table_format.open(ReadRequest(choice.tables, table_options(options), cache))
    if not options.image_columns:
        return format.open(ReadRequest(choice.files, options, cache, listed, table))
    unfilled = dataclasses.replace(options, fill={})  # Nulls are filled after decoding.
    source = format.open(ReadRequest(choice.files, unfilled, cache, listed, table))
    return WithImages(source, options)


def _check_options(choice: Choice, options: Options, takes: set[str]) -> None:
    for option in _SPECIFIC:
        if option not in takes and getattr(options, option) != getattr(Options, option):
            way_out = "name the image_columns=" if option == "images" else "pass another format="
            raise ValueError(
                f"{option}= does not apply to {choice.format} files, such as "
                f"{choice.files[0].location}. Leave it out, or {way_out}."
            )
