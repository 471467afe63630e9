"""Recognising the files that data tools write or leave beside the data, mostly by their names."""

from __future__ import annotations

import json
import re

from samerun._storage.content import Content
from samerun._storage.file import File
from samerun._storage.listing import list_files

_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?|thumbs\.db|desktop\.ini|~\$.*"
    r"|(dataset_infos?|dataset_dict|state|features)\.json"
)
BOOK_KEEPING = re.compile(r".*\.(md|crc|idx|md5|sha256|lock)")
# These could be the data, so they are companions only beside data of another format.
_LIKELY = re.compile(
    r".*\.(py|pyc|ipynb|sh|ya?ml|toml|cfg|dvc|bib|pdf|pbtxt|sha1|labels\.txt|image\.json)"
    r"|(meta|metadata|dataset-metadata|croissant|datapackage|manifest|index|shardindex|sizes|stats"
    r"|info|config|schema)\.json|checksums\.(tsv|txt)|(md5|sha\d+)sums?(\.txt)?|requirements\.txt"
    r"|changelog(\.txt)?|copying|makefile"
)
_MOST_LIKELY = 32  # More of them are a corpus of such files.
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_IMG2DATASET = re.compile(r"(.*\d)(?:\.tar|\.tfrecord|(\.parquet)|(_stats\.json))")
_SAVED = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")
_CACHED = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
_MOST_STATE_BYTES = 16 << 20


def base_name(file: File) -> str:
    return file.location.rpartition("/")[2].lower()


def is_documentation(file: File) -> bool:
    """Return whether a file is about a data set, whatever the data's format."""
    return bool(_DOCUMENTATION.fullmatch(base_name(file)))


def is_metadata(file: File) -> bool:
    return base_name(file) in _METADATA


def likely_companions(files: list[File]) -> list[File]:
    """Return loading scripts, descriptions, and what img2dataset writes beside each shard."""
    likely = [file for file in files if _LIKELY.fullmatch(base_name(file))]
    if len(likely) > _MOST_LIKELY:
        likely = []
    shards = (f for f in files if f.location.endswith((".tar", ".tfrecord", ".parquet", ".json")))
    found = [(f, m[1], m[2], m[3]) for f in shards if (m := _IMG2DATASET.fullmatch(f.location))]
    archives = {stem for _, stem, is_table, is_stats in found if not (is_table or is_stats)}
    tables = {stem for _, stem, is_table, _ in found if is_table}
    for file, stem, is_table, is_stats in found:
        if ((is_table or is_stats) and stem in archives) or (is_stats and stem in tables):
            likely.append(file)
    return likely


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
