"""Inferring splits (train, validation, test) from the names of files and folders.

The patterns are those of Hugging Face, TFDS and TFX. Names are relative to the folder that the user
gave, so a folder above it that happens to be called "test" has no effect. Each name gives at most
one `_SplitHint`. A *plain* hint, such as train.csv, wins over a split's word in a longer name.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from samerun._storage.listing import common_folder

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "validate"),
    "test": ("test", "testing", "eval", "evals", "evaluation", "holdout", "heldout"),
}
_WORDS = "|".join(chain(*_SPELLINGS.values(), ["trainval", "devtest", "testa", "testb"]))
_WORD = re.compile(rf"(?<![a-z])(?:{_WORDS})(?=(?:set|data)?(?![a-z]))")
# The word boundaries in mnistTrain.csv and trainA/
_HUMP = re.compile(r"(?<=[a-z])(?=Train|Val|Test|Dev|Eval)|(?:(?<=train)|(?<=test))(?=[A-Z])")
_FOLDER = re.compile(rf"(?:split[-_])?({_WORDS})|split=(.+)")
_FILE = re.compile(rf"(?:{_WORDS})(?:[-_.]?\d+)*(?:\..*)?")
# train_sft-00000-of-00003.parquet, and mnist-train.tfrecord-00000-of-00001
_SHARD = re.compile(r"(?:(\w+(?:\.\w+)*)|\w+-([^.]+)\.tfrecord)-\d{5}-of-\d{5}")
_UNNAMED = "(unnamed)"


class _SplitHint(NamedTuple):
    split: str
    is_plain: bool
    """True for "train.csv", or "a_train" beside "a_val". False for "the_train_robbery.txt"."""


def splits_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """Return each split, and the indices of its files in `names`.

    >>> splits_by_name(["en/train-0.csv", "en/dev.csv", "notes.csv", "val2017/a.csv"])
    {'train': [0], 'dev': [1], 'val': [3]}
    """
    splits: dict[str, list[int]] = {}
    for i, hint in enumerate(_hints(names)):
        if hint:
            splits.setdefault(hint.split, []).append(i)
    return splits


def mixed_splits(names: Sequence[str], *, are_samples: bool = False) -> list[str]:
    """Return the splits if the names clearly show several, and else nothing.

    With `are_samples`, each file is a sample, such as an image, and a class or a photo may well be
    called "train". Nearly all files must then name a split.

    >>> mixed_splits(["test.csv", "train.csv"]), mixed_splits(["en_train.csv", "de_train.csv"])
    (['test', 'train'], [])
    >>> mixed_splits(["data.csv", "test.csv"])
    ['test', '(unnamed)']
    """
    if not _WORD.search(_lower("\n".join(names))):
        return []  # This spares most folders the slow work below.
    by_name = _hints(names)
    hints = [hint for hint in by_name if hint]
    splits = sorted({hint.split for hint in hints})
    if not are_samples and _are_held_out_of_the_rest(dict(zip(names, by_name, strict=True))):
        return [*splits, _UNNAMED]
    if are_samples:
        is_clear = len(hints) >= 0.9 * len(names)
    else:
        plain = _plain_splits(hints)
        is_clear = 2 * len(hints) > len(names) or len(plain) > 1 or bool(plain - {"train"})
    is_mixed = len({word_in(split) or split for split in splits}) > 1 and any(map(word_in, splits))
    return splits if is_clear and is_mixed else []


def split_to_suggest(splits: list[str]) -> str | None:
    """Return a split to suggest in a message: the training split if any, and never "(unnamed)"."""
    other = None if _UNNAMED in splits else splits[0]
    return next((split for split in splits if "train" in split), other)


def _are_held_out_of_the_rest(hints: dict[str, _SplitHint | None]) -> bool:
    """Return whether files without a split are the training data, and the others are held out.

    That is so for data/ beside val/, or corpus.txt beside corpus_test.txt, but not for repo/test/.
    """
    skip = len(_common_folder(list(hints)))
    rest = {_lower(name) for name, hint in hints.items() if not hint}
    if not rest or any(hint and "train" in hint.split for hint in hints.values()):
        return False
    return any(
        hint.is_plain or re.sub(rf"[-_.]{hint.split}|{hint.split}[-_.]", "", _lower(name)) in rest
        for name, hint in hints.items()
        if hint and word_in(name[skip:].partition("/")[0]) == hint.split
    )


def spelled_otherwise(split: str, names: Sequence[str]) -> str | None:
    """Return a file that `split` misses because its folder uses a synonym, as "dev" for "val".

    >>> spelled_otherwise("val", ["a/val.csv", "a/dev.csv", "b/dev.csv", "dev/c.csv"])
    'b/dev.csv'
    """
    splits = splits_by_name(names)
    start = len(_common_folder(names))
    folders = [_WORD.split(_lower(name[start:]))[0].rpartition("/")[0] for name in names]
    have_it = {"", *(folders[i] for i in splits.get(split, ()))}
    words = next((words for words in _SPELLINGS.values() if split in words), ())
    indices = (i for word in words for i in splits.get(word, ()))
    return next((names[i] for i in indices if folders[i] not in have_it), None)


def held_out_among(names: Sequence[str]) -> str | None:
    """Return a folder whose name says that it is held out, beside one for training.

    >>> held_out_among(["sft_train/a.csv", "my_eval/gsm8k/train.csv"])
    'my_eval/'
    """
    common = _common_folder(names)
    skip = len(common)
    if "train" in word_in(common):
        return None  # Folders inside a training folder are classes or topics.
    folders = {name[skip:].partition("/")[0] for name in names if "/" in name[skip:]}
    words = {folder: word for folder in sorted(folders) if (word := word_in(folder))}
    held_out = [folder for folder, word in words.items() if "train" not in word]
    return f"{held_out[0]}/" if 0 < len(held_out) < len(words) else None


def meant_by(asked: str, splits: Collection[str]) -> str | None:
    """Return the split that `asked` names, exactly or by a synonym, or None if none or several do.

    >>> meant_by("validation", ["train", "dev"]), meant_by("train", ["train_a", "train_b"])
    ('dev', None)
    """
    for wanted in asked, asked.lower():
        if wanted in splits:
            return wanted
    alike = [split for split in splits if word_in(split) in _SPELLINGS.get(asked, (asked,))]
    return alike[0] if len(alike) == 1 else None


def word_in(name: str) -> str:
    """Return the split word in a name, or "". Several words are joined, as in "train_val"."""
    return "_".join(dict.fromkeys(_WORD.findall(_lower(name))))


def _lower(name: str) -> str:
    return _HUMP.sub("_", name).lower()


def _common_folder(names: Sequence[str]) -> str:
    return common_folder([name.rpartition("/")[0] for name in names]).lstrip("/")


def _hints(names: Sequence[str]) -> list[_SplitHint | None]:
    skip = len(_common_folder(names))
    hints = _hint_each([name[skip:] for name in names])
    # A folder that holds all files names their split, unless plain hints below it show several.
    if skip and len(_plain_splits(hints)) < 2:
        hints = _hint_each(names)
    return _with_train_shards(_without_shared_words(hints), [name[skip:] for name in names])


def _without_shared_words(hints: list[_SplitHint | None]) -> list[_SplitHint | None]:
    """Drop words that all splits share, as "eval" in sem_eval_train.csv and sem_eval_test.csv."""
    splits = {hint.split for hint in hints if hint}
    words = {split: set(word.split("_")) for split in splits if "_" in (word := word_in(split))}
    shared = set.intersection(*words.values()) if len(words) > 1 else set()
    own = {split: "_".join(words[split] - shared) for split in words}
    if not shared or not all(word and "_" not in word for word in own.values()):
        return hints
    return [hint and hint._replace(split=own.get(hint.split, hint.split)) for hint in hints]


def _with_train_shards(hints: list[_SplitHint | None], names: list[str]) -> list[_SplitHint | None]:
    """Treat numbered files as the training split if all other files are plainly held out."""
    rest = [name for name, hint in zip(names, hints, strict=True) if not hint]
    is_series = len(rest) > 1 and len({re.sub(r"\d+", "0", name) for name in rest}) == 1
    splits = {hint for hint in hints if hint}
    are_held_out = splits and all(hint.is_plain and "train" not in hint.split for hint in splits)
    if is_series and are_held_out and "/" not in rest[0]:
        return [hint or _SplitHint("train", True) for hint in hints]
    return hints


def _plain_splits(hints: Iterable[_SplitHint | None]) -> set[str]:
    return {hint.split for hint in hints if hint and hint.is_plain}


def _hint_each(names: Sequence[str]) -> list[_SplitHint | None]:
    """Return each name's hint: that of its folder, or that of the file's own name."""
    folders: dict[str, dict[int, str]] = {}
    for i, name in enumerate(names):
        folder, _, base = _lower(name).rpartition("/")
        folders.setdefault(folder, {})[i] = base
    by_siblings = _sibling_hints(folders)
    hints: list[_SplitHint | None] = [None] * len(names)
    for folder, bases in folders.items():
        above = by_siblings.get(folder) or _folder_hint(folder)
        own = _file_hints(bases.values())
        folder_wins = above and (above.is_plain or folder in by_siblings)
        # But train.jsonl beside val.jsonl wins over the folder, unless that is plainly held out.
        plain = [hint for hint in own if hint and hint.is_plain]
        holds_several = len(_plain_splits(plain)) > 1
        if above and above.is_plain:
            holds_several &= "train" in above.split and 2 * len(plain) > len(own)
        for i, hint in zip(bases, own, strict=True):
            file_wins = hint and (not folder_wins or (holds_several and hint.is_plain))
            hints[i] = hint if file_wins else above
    return hints


def _file_hints(bases: Collection[str]) -> list[_SplitHint | None]:
    """Return the hints that the files of one folder give by their own names."""
    matches = [_SHARD.match(base) if "-of-" in base else None for base in bases]
    shards, twins = [match and (match[1] or match[2]) for match in matches], _twins(bases)
    has_several_series = len(set(filter(None, shards))) > 1
    hints: list[_SplitHint | None] = []
    for base, shard in zip(bases, shards, strict=True):
        if shard and (has_several_series or word_in(shard)):
            hints.append(_SplitHint(shard, True))
        elif word := word_in(base):
            hints.append(_SplitHint(word, base in twins or bool(_FILE.fullmatch(base))))
        else:
            hints.append(None)
    return hints


def _sibling_hints(folders: Iterable[str]) -> dict[str, _SplitHint]:
    """Give each folder the split of its outermost ancestor that has a sibling of another split.

    Words further down, as in cifar_test/train/ or val2017/steam_train.png, are then ignored. But
    plain names go first: in unit_test/train/ beside web_dev/, the inner one counts.
    """
    steps = {}  # for each folder, the (parent, name) of each folder on the way to it
    for folder in folders:
        parts = folder.split("/")
        steps[folder] = [("/".join(parts[:at]), part) for at, part in enumerate(parts)]
    children: dict[str, dict[str, _SplitHint]] = {}
    for parent, part in {step for own in steps.values() for step in own}:
        if hint := _folder_hint(part):
            children.setdefault(parent, {})[part] = hint
    beside_others: dict[tuple[str, str], _SplitHint] = {}
    for parent, siblings in children.items():
        if len({hint.split for hint in siblings.values()}) > 1:
            twins, is_in_split = _twins(siblings), bool(_plain_splits([_folder_hint(parent)]))
            for part, hint in siblings.items():
                is_plain = hint.is_plain or part in twins
                if is_plain or not is_in_split:
                    beside_others[parent, part] = _SplitHint(hint.split, is_plain)
    return {
        folder: max(above, key=lambda hint: hint.is_plain)
        for folder, own in steps.items()
        if (above := [beside_others[step] for step in own if step in beside_others])
    }


def _twins(names: Iterable[str]) -> set[str]:
    """Return the names that differ from another name only in the split word and in numbers.

    >>> sorted(_twins(["a_train1", "a_val2", "test_tube"]))
    ['a_train1', 'a_val2']
    """
    patterns: dict[str, dict[str, str]] = {}
    for name in names:
        for word in _WORD.finditer(name):
            pattern = re.sub(r"\d+", "0", f"{name[: word.start()]}/{name[word.end() :]}")
            patterns.setdefault(pattern, {})[name] = word[0]
    return {name for alike in patterns.values() if len(set(alike.values())) > 1 for name in alike}


@functools.lru_cache(maxsize=64)
def _folder_hint(folder: str) -> _SplitHint | None:
    parts = folder.split("/")
    for part in parts:
        if match := _FOLDER.fullmatch(part):
            return _SplitHint(match[1] or match[2], True)
    return next((_SplitHint(word, False) for word in map(word_in, parts) if word), None)
