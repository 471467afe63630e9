"""Recognising, by their names, the files that data tools write beside the data."""

from __future__ import annotations

import re

from samerun._storage.file import File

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
NUMBERED_SHARD = re.compile(r"-\d{5}-of-\d{5}")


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
