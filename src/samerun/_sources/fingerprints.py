"""Finding a data set's files, and telling them from others without reading them whole."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from samerun._sources.base import fingerprint_of
from samerun._sources.folders.splits import mixed_splits, split_to_suggest
from samerun._storage.listing import match_glob
from samerun._storage.paths import Paths, absolute, as_texts

_SAMPLE_BYTES = 4096
_SAMPLES_PER_FILE = 8


def find_files(paths: Paths) -> list[Path]:
    """Expand files, folders and globs into absolute paths.

    They are sorted, so that the order in which a rank happened to list them does not matter.
    """
    given = as_texts(paths)
    files = sorted((file for path in given for file in _expand(path)), key=lambda file: file.parts)
    for before, after in zip(files, files[1:], strict=False):  # noqa: RUF007
        if before == after:
            raise ValueError(
                f"{after} is listed twice. List it once, or repeat it with samerun.concat."
            )
    return files


def _expand(path: str) -> list[Path]:
    text = os.path.expanduser(path)
    root, matches = (absolute(text), [absolute(text)]) if os.path.exists(text) else match_glob(text)
    files = {file for match in matches for file in _files_under(Path(match))}
    if not files:
        raise FileNotFoundError(
            f"No file matches {text!r} (the working directory is {os.getcwd()}). "
            "Pass a local file, a folder with files in it, or a glob."
        )
    from samerun._sources.tokens.headers import is_companion

    files = {file for file in files if not is_companion(file)} or files
    _check_one_suffix(text, files)
    if splits := mixed_splits([os.path.relpath(file, root) for file in files]):
        example = f", such as '*{split}*'" if (split := split_to_suggest(splits)) else ""
        warnings.warn(
            f"{text} holds the splits {', '.join(splits)}, which are read as one data set. Pass a "
            f"glob that matches one split{example}, or a list with one for each.",
            stacklevel=2,
        )
    return list(files)


def _check_one_suffix(pattern: str, files: set[Path]) -> None:
    """Refuse a folder or glob that sweeps up an index or a meta.json along with the data."""
    # A shard's number, as in train.001 or train.bin-00001, does not make it another kind of file.
    kinds = {re.sub(r"\b\d+\b", "0", file.suffix.lower()): file for file in sorted(files)}
    if len(kinds) > 1:
        examples = ", ".join(map(str, list(kinds.values())[:4]))
        raise ValueError(
            f"{pattern!r} holds files with several suffixes, such as {examples}. Pass a glob that "
            "matches only the data, like 'folder/*.bin', or a list of the files."
        )


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Names like .DS_Store and _SUCCESS are other tools' book-keeping.
    visible = (child for child in path.iterdir() if not child.name.startswith((".", "_")))
    return [file for child in visible for file in _files_under(child)]


def fingerprint_files(files: list[Path]) -> str:
    """Hash relative names, sizes and evenly spread bytes: it survives a copy to another place."""
    root = os.path.commonpath([file.parent for file in files])
    parts: list[str | int] = []
    for file in files:
        with open(file, "rb", buffering=0) as handle:
            size = os.fstat(handle.fileno()).st_size
            parts += [file.relative_to(root).as_posix(), size, sampled_digest(handle, size)]
    return fingerprint_of("files", *parts)


def sampled_digest(handle: BinaryIO, size: int) -> str:
    """Hash evenly spread bytes of an open file, without moving its position."""
    return digest_of_samples(lambda a, b: os.pread(handle.fileno(), b - a, a), size)


def digest_of_samples(read: Callable[[int, int], bytes], size: int) -> str:
    """Hash evenly spread bytes, the first and the last among them."""
    last = max(0, size - _SAMPLE_BYTES)
    starts = sorted({last * i // (_SAMPLES_PER_FILE - 1) for i in range(_SAMPLES_PER_FILE)})
    if 0 < size <= _SAMPLE_BYTES * _SAMPLES_PER_FILE:
        whole = read(0, size)  # The samples overlap, so one read serves them all.
        samples = [whole[start : start + _SAMPLE_BYTES] for start in starts]
    else:
        samples = [read(start, start + _SAMPLE_BYTES) for start in starts if size]
    return hashlib.sha256(b"".join(samples)).hexdigest()
