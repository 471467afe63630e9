"""Which Arrow files in a folder of Hugging Face `datasets` hold the data.

`map`, `filter` and `shuffle` leave their results beside it, and saving again with another number of
shards leaves the old ones.
"""

from __future__ import annotations

import json
import re

from samerun._storage.content import Content
from samerun._storage.file import File
from samerun._storage.listing import list_files

_SAVED = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_STATE_BYTES = 16 << 20


def without_stale_files(files: list[File], named: set[str]) -> list[File]:
    """Return the data. A stale file is kept if the user named it, or if it is all there is."""
    paths = [file.location.rpartition("/") for file in files]
    folders: dict[str, set[str]] = {}
    for folder, _, name in paths:
        folders.setdefault(folder, set()).add(name)
    data = {folder: _data_among(names, folder) for folder, names in folders.items()}
    return [
        file
        for file, (folder, _, name) in zip(files, paths, strict=True)
        if name in data[folder] or file.location in named
    ]


def _data_among(names: set[str], folder: str) -> set[str]:
    names = {name for name in names if not _CACHED.fullmatch(name)} or names
    series = {re.sub(r"^data-\d+-", "", name) for name in names}
    if len(series) > 1 and any(map(_SAVED.fullmatch, names)):
        return names & _listed(folder) or names
    return names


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
