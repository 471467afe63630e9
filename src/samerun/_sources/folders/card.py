"""A data set's card: the README of a Hugging Face repository, whose YAML can name the splits."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from samerun._sources.files.encodings import head_text
from samerun._storage.content import Content
from samerun._storage.file import File

_MOST_BYTES = 4 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_WAY_OUT = "Mend it, or pass a glob that matches the files that you want."


class DatasetCard:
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
                f"data_files as Hugging Face does ({cause}). {_WAY_OUT}"
            ) from None
        return {
            split: [i for i, name in enumerate(names) if _is_matched(name, globs)]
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


def _is_matched(name: str, globs: list[list[str]]) -> bool:
    return any(_starts_with(name.split("/"), parts) for parts in globs)


def _starts_with(path: list[str], parts: list[str]) -> bool:
    """Return whether a glob matches a file, or a folder that holds it."""
    if not parts:
        return True
    if parts[0] == "**":
        return any(_starts_with(path[skip:], parts[1:]) for skip in range(len(path)))
    is_first = bool(path) and fnmatch.fnmatchcase(path[0], parts[0])
    return is_first and _starts_with(path[1:], parts[1:])
