"""The splits (train, validation, test) that the names of files and folders tell.

The patterns are those of Hugging Face, TFDS and TFX. Names are relative to the folder that the user
gave, so a folder above it that happens to be called "test" tells nothing.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from samerun._storage.listing import common_folder

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_WORDS = "|".join(word for words in _SPELLINGS.values() for word in words)
_WORD = re.compile(rf"(?<![a-z])(?:{_WORDS})(?=(?:set|data)?(?![a-z]))")
_FOLDER = re.compile(rf"(?:split[-_])?({_WORDS})|split=(.+)")
_FILE = re.compile(rf"(?:{_WORDS})(?:[-_.]?\d+)*(?:\..*)?")
# train_sft-00000-of-00003.parquet, and mnist-train.tfrecord-00000-of-00001
_SHARD = re.compile(r"(?:(\w+(?:\.\w+)*)|\w+-([^.]+)\.tfrecord)-\d{5}-of-\d{5}")


class _Told(NamedTuple):
    split: str
    is_plain: bool
    """Whether the name is nothing but the split's, unlike "the_great_train_robbery.txt"."""


def splits_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """Return each split, and the places of its files in `names`.

    >>> splits_by_name(["en/train-0.csv", "en/dev.csv", "notes.csv", "val2017/a.csv"])
    {'train': [0], 'dev': [1], 'val': [3]}
    """
    splits: dict[str, list[int]] = {}
    for place, told in enumerate(_tell(names)):
        if told:
            splits.setdefault(told.split, []).append(place)
    return splits


def mixed_splits(names: Sequence[str], *, are_samples: bool = False) -> list[str]:
    """Return the splits if the names clearly tell several, and else nothing.

    Where the files `are_samples`, as images are, a class or a photo may well be called "train". So
    nearly all of them must tell a split.

    >>> mixed_splits(["test.csv", "train.csv"]), mixed_splits(["en_train.csv", "de_train.csv"])
    (['test', 'train'], [])
    """
    if not _WORD.search("\n".join(names).lower()):
        return []  # Most folders, and at a fraction of the cost.
    told = [each for each in _tell(names) if each]
    if are_samples:
        is_clear = len(told) >= 0.9 * len(names)
    else:
        is_clear = 2 * len(told) > len(names) or len({t.split for t in told if t.is_plain}) > 1
    splits = sorted({each.split for each in told})
    is_mixed = len({word_in(split) or split for split in splits}) > 1 and any(map(word_in, splits))
    return splits if is_clear and is_mixed else []


def meant_by(asked: str, splits: Collection[str]) -> str | None:
    """Return the one split that the user can mean.

    >>> meant_by("validation", ["train", "dev"]), meant_by("train", ["train_a", "train_b"])
    ('dev', None)
    """
    for wanted in asked, asked.lower():
        if wanted in splits:
            return wanted
    alike = [split for split in splits if word_in(split) in _SPELLINGS.get(asked, (asked,))]
    return alike[0] if len(alike) == 1 else None


def word_in(name: str) -> str:
    """Return the word for a split in a name. Several are joined, as in "train_val"."""
    return "_".join(dict.fromkeys(_WORD.findall(name.lower())))


def _tell(names: Sequence[str]) -> list[_Told | None]:
    skip = len(common_folder([name.rpartition("/")[0] for name in names]).lstrip("/"))
    told = _tell_each([name[skip:] for name in names])
    # A folder that holds them all is their split only if nothing below it tells several.
    if skip and len({each.split for each in told if each}) < 2:
        return _tell_each(names)
    return told


def _tell_each(names: Sequence[str]) -> list[_Told | None]:
    paths = [name.lower().rpartition("/") for name in names]
    shards = [_shard_split(base) for _, _, base in paths]
    series: dict[str, set[str]] = {}
    for (folder, _, _), shard in zip(paths, shards, strict=True):
        if shard:
            series.setdefault(folder, set()).add(shard)
    told: list[_Told | None] = []
    for (folder, _, base), shard in zip(paths, shards, strict=True):
        above = _tell_folder(folder)
        if above and above.is_plain:
            told.append(above)
        elif shard and (word_in(shard) or len(series[folder]) > 1):
            told.append(_Told(shard, True))
        elif word := word_in(base):
            told.append(_Told(word, bool(_FILE.fullmatch(base))))
        else:
            told.append(above)
    return told


def _shard_split(base: str) -> str | None:
    match = _SHARD.match(base) if "-of-" in base else None
    return match and (match[1] or match[2])


@functools.lru_cache(maxsize=64)
def _tell_folder(folder: str) -> _Told | None:
    parts = folder.split("/")
    for match in filter(None, map(_FOLDER.fullmatch, parts)):
        return _Told(match[1] or match[2], True)
    return next((_Told(word, False) for word in map(word_in, parts) if word), None)
