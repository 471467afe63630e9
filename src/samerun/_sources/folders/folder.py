"""A folder or glob that the user gave: its data set card, its splits, and its non-data files."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import posixpath
import re
import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from samerun._errors import show
from samerun._sources.files.encodings import head_text
from samerun._sources.folders import splits as naming
from samerun._sources.folders.splits import meant_by, mixed_splits, splits_by_name, word_in
from samerun._storage.content import Content
from samerun._storage.file import File
from samerun._storage.listing import common_folder, list_files

_MOST_CARD_BYTES = 4 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|thumbs\.db|desktop\.ini|~\$.*"
    r"|(dataset_infos?|dataset_dict|state|features)\.json"
)
_BOOK_KEEPING = re.compile(r".*\.(md|crc|idx|md5|sha256|lock)")
# Files with these names could be data, so they are left out only beside data of another format.
_LIKELY_COMPANION = re.compile(
    r".*\.(py|pyc|ipynb|sh|ya?ml|toml|cfg|dvc|bib|pdf|pbtxt|sha1|labels\.txt|image\.json)"
    r"|(meta|metadata|dataset-metadata|croissant|datapackage|manifest|index|shardindex|sizes|stats"
    r"|info|config|schema)\.json|checksums\.(tsv|txt)|(md5|sha\d+)sums?(\.txt)?|requirements\.txt"
    r"|changelog(\.txt)?|copying|makefile"
)
_MOST_COMPANIONS = 32  # A folder with more such files is a corpus of them, so they are data.
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_IMG2DATASET = re.compile(r"(.*\d)(?:\.parquet|_stats\.json)")
_SAVED = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_STATE_BYTES = 16 << 20


class DataFolder:
    def __init__(self, root: str, files: list[File]) -> None:
        self.root, self.files = root.rstrip("/") + "/", files

    @functools.cached_property
    def card(self) -> DatasetCard | None:
        cards = (f for f in self.files if f.location[len(self.root) :].lower() == "readme.md")
        return next(map(DatasetCard, cards), None)

    def declared(self, files: list[File]) -> dict[str, list[File]]:
        """Group `files` by the splits that the data set card or a saved `DatasetDict` declares."""
        names = self._names(files)
        positions = self.card.splits(names) if self.card else {}
        if not positions and any(f.location == f"{self.root}dataset_dict.json" for f in self.files):
            for i, name in enumerate(names):
                if "/" in name:
                    positions.setdefault(name.partition("/")[0], []).append(i)
        return {split: [files[i] for i in own] for split, own in positions.items()}

    def mixed_splits(self, locations: set[str], *, are_samples: bool) -> list[str]:
        """Return the splits of the files at these locations, if there are several."""
        files = [file for file in self.files if file.location in locations]
        with contextlib.suppress(ValueError, OSError):  # With a bad card, the names still count.
            if len(splits := [split for split, own in self.declared(files).items() if own]) > 1:
                return sorted(splits)
        return mixed_splits(self._names(files), are_samples=are_samples)

    def files_of(self, split: str) -> list[File]:
        """Return a split's files, and any metadata table (metadata.csv) in a folder above them."""
        files = [file for file in self.files if not is_documentation(file, "bytes")] or self.files
        splits = self.declared(files)
        if len(splits) < 2:  # A card may declare one split while the file names show several.
            within = next(iter(splits.values()), files)
            by_name = splits_by_name(self._names(within))
            if len(by_name) > 1 or not splits:
                splits = {name: [within[i] for i in own] for name, own in by_name.items()}
                if meant := meant_by(split, splits):
                    self._warn_of_doubts(split, meant, splits[meant], within)
        if (name := meant_by(split, splits)) is not None:
            found = splits[name]
        elif splits:  # Once there are splits, any top-level name is one: unlabeled/, extra.csv.
            pairs = zip(files, self._names(files), strict=True)
            found = [file for file, own in pairs if own.partition("/")[0].split(".")[0] == split]
        else:
            raise ValueError(
                f"split={show(split)} was passed, but no name in {self.root} tells a split, as "
                "train-00000.parquet or test/ would. Leave split= out."
            )
        if not found:
            lack = "has no file of" if name else "has no"
            raise ValueError(
                f"{self.root} {lack} split={show(split)}. Its splits are "
                f"{', '.join(map(repr, sorted(splits)))}."
            )
        own, above = set(map(id, found)), common_folder([_parent(file) for file in found])
        tables = (f for f in files if is_metadata(f) and above.startswith(f"{_parent(f)}/"))
        return found + [table for table in tables if id(table) not in own]

    def _warn_of_doubts(self, split: str, meant: str, own: list[File], files: list[File]) -> None:
        if "train" in word_in(split) and (folder := naming.held_out_among(self._names(own))):
            warnings.warn(
                f"split={show(split)} takes the training files in {self.root}{folder} too, though "
                "that folder's name says that it is held out. To settle it, pass a list of the "
                "folders that you mean.",
                stacklevel=1,
            )
        if name := naming.spelled_otherwise(meant, self._names(files)):
            warnings.warn(
                f"The split {show(meant)} leaves out {self.root}{name}, whose folder has another "
                "word for it. To settle it, pass a list of the folders or files that you mean.",
                stacklevel=1,
            )

    def _names(self, files: list[File]) -> list[str]:
        return [file.location[len(self.root) :] for file in files]


def take_split(
    split: str, folders: list[DataFolder], files: list[File], named: set[str]
) -> list[File]:
    """Return the files of one split. Files that the user named one by one count as one folder."""
    if alone := [file for file in files if file.location in named]:
        folders = [*folders, DataFolder(common_folder(list(map(_parent, alone))), alone)]
    kept = {id(file) for folder in folders for file in folder.files_of(split)}
    return [file for file in files if id(file) in kept]


def own_folder(split: str, files: list[File]) -> str:
    """Return the prefix of the files' names that is the split's folder, above its class folders."""
    parts = common_folder([file.name.rpartition("/")[0] for file in files]).split("/")[:-1]
    pairs = list(zip(parts, accumulate(f"{part}/" for part in parts), strict=True))
    for part, path in pairs:
        if part and part.lower() in (split.lower(), word_in(part)):
            return path
    return next((path for part, path in pairs if word_in(part)), "")


def refuse_saved_splits(files: list[File], named: set[str]) -> None:
    """Refuse the folder of a Hugging Face `DatasetDict` with several splits."""
    for file in files:
        if file.location.endswith("/dataset_dict.json") and file.location not in named:
            folder = f"{_parent(file)}/"
            below = (f.location[len(folder) :] for f in files if f.location.startswith(folder))
            splits = sorted({name.partition("/")[0] for name in below if "/" in name})
            if len(splits) > 1:
                raise ValueError(
                    f"{folder[:-1]} holds the splits {', '.join(splits)}, which must not be read "
                    f"as one. Pass split={splits[-1]!r}, or the folder of one."
                )


def _parent(file: File) -> str:
    return file.location.rpartition("/")[0]


class DatasetCard:
    """A Hugging Face repository's README, whose YAML can name the splits."""

    def __init__(self, file: File) -> None:
        self.location = file.location
        text = head_text(Content(file).read(0, _MOST_CARD_BYTES)) or ""
        self.text = re.sub(r"\r\n?", "\n", text)

    def splits(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return each split that the card declares, and the indices of its files in `names`."""
        front = _FRONT_MATTER.match(self.text)
        if not front or "data_files" not in front[1]:
            return {}
        import yaml

        try:
            # BaseLoader makes only lists, dicts and strings, so a split may be called "no".
            config = self._default_config(yaml.load(front[1], yaml.BaseLoader).get("configs"))
            patterns = _patterns(config)
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, RecursionError) as error:
            cause = " ".join(str(error).split())
            raise ValueError(
                f"The YAML at the top of {self.location} does not list configs and their "
                f"data_files as Hugging Face does ({cause}). Mend it, or pass a glob that matches "
                "the files that you want."
            ) from None
        paths = [name.split("/") for name in names]
        return {
            split: [i for i, path in enumerate(paths) if any(_glob_matches(path, g) for g in globs)]
            for split, globs in patterns.items()
        }

    def _default_config(self, configs: Any) -> Any:
        if not configs or len(configs) == 1:
            return configs[0] if configs else {}
        for config in configs:
            if config.get("default", "").lower() == "true" or config["config_name"] == "default":
                return config
        names = ", ".join(config["config_name"] for config in configs[:20])
        raise ValueError(
            f"{self.location} declares several configs ({names}), and none is the default. Pass "
            "the folder of one, or a glob that matches its files."
        )


def _patterns(config: Any) -> dict[str, list[list[str]]]:
    """Return the globs of each split, cut at their slashes."""
    entries, folder = config.get("data_files", []), config.get("data_dir", "")
    if isinstance(entries, dict):
        entries = [{"split": split, "path": path} for split, path in entries.items()]
    patterns: dict[str, list[list[str]]] = {}
    for entry in _as_list(entries):
        if isinstance(entry, str):  # Files that are given without a split are for training.
            entry = {"split": "train", "path": entry}
        globs = patterns.setdefault(entry["split"], [])
        for path in _as_list(entry["path"]):
            globs.append(posixpath.normpath(posixpath.join(folder, path)).split("/"))
    return patterns


def _as_list(value: str | list[Any]) -> list[Any]:
    return [value] if isinstance(value, str) else value


def _glob_matches(path: list[str], parts: list[str]) -> bool:
    """Return whether a glob matches a file, or a folder that holds it."""
    if not parts:
        return True
    if parts[0] == "**":
        return any(_glob_matches(path[skip:], parts[1:]) for skip in range(len(path)))
    is_first = bool(path) and fnmatch.fnmatchcase(path[0], parts[0])
    return is_first and _glob_matches(path[1:], parts[1:])


def base_name(file: File) -> str:
    return file.location.rpartition("/")[2].lower()


def is_documentation(file: File, format: str | None) -> bool:
    """Return whether a file is a README or the like. With "bytes", notes and checksums are data."""
    name = base_name(file)
    is_book_keeping = format != "bytes" and _BOOK_KEEPING.fullmatch(name)
    return bool(is_book_keeping or _DOCUMENTATION.fullmatch(name))


def is_metadata(file: File) -> bool:
    return base_name(file) in _METADATA


def likely_companions(files: list[File]) -> list[File]:
    """Return loading scripts, descriptions, and what img2dataset writes beside each shard."""
    likely = [file for file in files if _LIKELY_COMPANION.fullmatch(base_name(file))]
    if len(likely) > _MOST_COMPANIONS:
        likely = []
    locations = {file.location for file in files}
    for file in files:
        name = file.location
        if name.endswith((".parquet", ".json")) and (match := _IMG2DATASET.fullmatch(name)):
            shards = {match[1] + suffix for suffix in (".tar", ".tfrecord", ".parquet")} - {name}
            if shards & locations:
                likely.append(file)
    return likely


def without_stale_files(files: list[File], named: set[str]) -> list[File]:
    """Return the Arrow files that are data. A file that the user named always is.

    Hugging Face's `map` and `filter` leave their results beside the data, and saving again leaves
    the old shards. Such files are dropped, unless their folder holds nothing else.
    """
    folders: dict[str, set[str]] = {}
    for file in files:
        folder, _, name = file.location.rpartition("/")
        folders.setdefault(folder, set()).add(name)
    kept = set(named)
    for folder, names in folders.items():
        names = {name for name in names if not _CACHED.fullmatch(name)} or names
        series = {re.sub(r"^data-\d+-", "", name) for name in names}
        if len(series) > 1 and any(map(_SAVED.fullmatch, names)):
            names = names & _saved_names(folder) or names
        kept.update(f"{folder}/{name}" for name in names)
    return [file for file in files if file.location in kept]


def _saved_names(folder: str) -> set[str]:
    """Return the files that `save_to_disk` wrote last."""
    try:
        file = list_files(f"{folder}/state.json")[0][0]
    except FileNotFoundError:
        return set()
    text = Content(file).read(0, _MOST_STATE_BYTES)
    try:
        state = json.loads(text)
        listed = {entry["filename"] for entry in state["_data_files"]}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(
            f"{file.location} does not list the data set's files, as Hugging Face's does. Copy it "
            "again, or remove it to read every Arrow file in the folder."
        ) from None
    if state.get("_indices_data_files"):
        raise ValueError(
            f"{folder} was saved by an early version of `datasets`, which kept the choice and "
            "order of its rows apart. Load it, call flatten_indices(), and save it again."
        )
    return listed
