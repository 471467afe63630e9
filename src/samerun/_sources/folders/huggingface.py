"""What Hugging Face's own files say about a folder: its card, and `save_to_disk`'s state.json."""

from __future__ import annotations

import fnmatch
import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from samerun._sources.files.encodings import head_text
from samerun._storage.content import Content
from samerun._storage.file import File
from samerun._storage.listing import list_files

_SAVED = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_STATE_BYTES = 16 << 20
_MOST_BYTES = 4 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)


class DatasetCard:
    """A repository's README, whose YAML can name the splits."""

    def __init__(self, file: File) -> None:
        self.location = file.location
        text = head_text(Content(file).read(0, _MOST_BYTES)) or ""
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
            split: [i for i, path in enumerate(paths) if any(_starts_with(path, g) for g in globs)]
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


def _starts_with(path: list[str], parts: list[str]) -> bool:
    """Return whether a glob matches a file, or a folder that holds it."""
    if not parts:
        return True
    if parts[0] == "**":
        return any(_starts_with(path[skip:], parts[1:]) for skip in range(len(path)))
    is_first = bool(path) and fnmatch.fnmatchcase(path[0], parts[0])
    return is_first and _starts_with(path[1:], parts[1:])


def without_stale_files(files: list[File], named: set[str]) -> list[File]:
    """Return the Arrow files that are data. One is kept if the user named it, or has no other.

    `map` and `filter` leave their results beside the data, and saving again leaves the old shards.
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
            names = names & _listed(folder) or names
        kept.update(f"{folder}/{name}" for name in names)
    return [file for file in files if file.location in kept]


def _listed(folder: str) -> set[str]:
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
