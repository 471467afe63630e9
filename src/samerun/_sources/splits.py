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
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_WORDS = "|".join(word for words in _SPELLINGS.values() for word in words)
_WORD = re.compile(rf"(?<![a-z])(?:{_WORDS})(?=(?:set|data)?(?![a-z]))")
_HUMP = re.compile(r"(?<=[a-z])(?=Train|Val|Test|Dev|Eval)")  # mnistTrain.csv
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
    if not _WORD.search(_lower("\n".join(names))):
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
    return "_".join(dict.fromkeys(_WORD.findall(_lower(name))))


def _lower(name: str) -> str:
    return _HUMP.sub("_", name).lower()


def _tell(names: Sequence[str]) -> list[_Told | None]:
    skip = len(common_folder([name.rpartition("/")[0] for name in names]).lstrip("/"))
    told = _tell_each([name[skip:] for name in names])
    # A folder that holds them all is their split only if nothing below it tells several.
    if skip and len({each.split for each in told if each}) < 2:
        told = _tell_each(names)
    return _with_bare_shards(_without_shared_words(told), [name[skip:] for name in names])


def _without_shared_words(told: list[_Told | None]) -> list[_Told | None]:
    """In sem_eval_train.csv beside sem_eval_test.csv, "eval" tells nothing."""
    words = {each.split: each.split.split("_") for each in told if each}
    shared = set.intersection(*map(set, words.values())) if len(words) > 1 else set()
    own = {split: word_in(" ".join(set(words[split]) - shared)) for split in words}
    if not shared or not all(word and "_" not in word for word in own.values()):
        return told
    return [each and each._replace(split=own[each.split]) for each in told]


def _with_bare_shards(told: list[_Told | None], names: list[str]) -> list[_Told | None]:
    """Numbered files beside nothing but val.jsonl or test/ are the training split."""
    rest = [name for name, each in zip(names, told, strict=True) if not each]
    is_series = len(rest) > 1 and len({re.sub(r"\d+", "0", name) for name in rest}) == 1
    splits = {each for each in told if each}
    if is_series and splits and all(t.is_plain and "train" not in t.split for t in splits):
        return [each or _Told("train", True) for each in told] if "/" not in rest[0] else told
    return told


def _tell_each(names: Sequence[str]) -> list[_Told | None]:
    paths = [_lower(name).rpartition("/") for name in names]
    outermost = _tell_by_siblings({folder for folder, _, _ in paths})
    shards = [_shard_split(base) for _, _, base in paths]
    series: dict[str, set[str]] = {}
    for (folder, _, _), shard in zip(paths, shards, strict=True):
        if shard:
            series.setdefault(folder, set()).add(shard)
    told: list[_Told | None] = []
    for (folder, _, base), shard in zip(paths, shards, strict=True):
        above = outermost.get(folder) or _tell_folder(folder)
        if above and (above.is_plain or folder in outermost):
            told.append(above)
        elif shard and (word_in(shard) or len(series[folder]) > 1):
            told.append(_Told(shard, True))
        elif word := word_in(base):
            told.append(_Told(word, bool(_FILE.fullmatch(base))))
        else:
            told.append(above)
    return told


def _tell_by_siblings(folders: set[str]) -> dict[str, _Told]:
    """Give each folder the split of the outermost one above it that lies beside another split.

    Words further down, as in cifar_test/train/ or val2017/steam_train.png, then tell nothing.
    """
    steps = {
        folder: [("/".join(parts[:at]), part) for at, part in enumerate(parts)]
        for folder in folders
        for parts in [folder.split("/")]
    }
    splits: dict[str, set[str]] = {}
    for parent, part in {step for own in steps.values() for step in own}:
        if told := _tell_folder(part):
            splits.setdefault(parent, set()).add(told.split)
    found: dict[str, _Told] = {}
    for folder, own in steps.items():
        for parent, part in own:
            if len(splits.get(parent, ())) > 1 and (told := _tell_folder(part)):
                found.setdefault(folder, told)
    return found


def _shard_split(base: str) -> str | None:
    match = _SHARD.match(base) if "-of-" in base else None
    return match and (match[1] or match[2])


@functools.lru_cache(maxsize=64)
def _tell_folder(folder: str) -> _Told | None:
    parts = folder.split("/")
    for match in filter(None, map(_FOLDER.fullmatch, parts)):
        return _Told(match[1] or match[2], True)
    return next((_Told(word, False) for word in map(word_in, parts) if word), None)
