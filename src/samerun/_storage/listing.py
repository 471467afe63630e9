"""From files, folders, globs, brace patterns and URLs to a sorted list of files."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
import warnings
from collections.abc import Iterator
from itertools import islice, pairwise

import braceexpand

from samerun._storage.file import File, LocalFile
from samerun._storage.paths import Paths, absolute, as_texts, is_hidden, is_url, split_glob

_MOST_EXPANSIONS = 10_000_000

Listing = tuple[str, list[File]]
"""What one path names (a file, a folder, or a glob's fixed folder), and its files."""


def list_files(paths: Paths) -> tuple[list[File], set[str]]:
    """Return the files, by path, and the locations of those that were named one by one."""
    return merged(list_each(paths))


def list_each(paths: Paths) -> list[Listing]:
    """Return a listing, with at least one file, for each path and each expansion of braces."""
    texts = [expanded for text in as_texts(paths) for expanded in _expand_braces(text)]
    urls = [text for text in texts if is_url(text)]
    if urls and len(urls) < len(texts):
        raise ValueError(
            "The paths mix local files and URLs. Read each kind by itself, and join the data sets "
            "with samerun.concat."
        )
    if not urls:
        return list(map(list_local, texts))
    from samerun._storage.remote import list_urls  # Local data needs no asyncio or ssl.

    return list_urls(urls)


def merged(listings: list[Listing]) -> tuple[list[File], set[str]]:
    """Join listings into what `list_files` returns, and set each file's `name`."""
    # Sorted, so that the order in which a rank happened to list them does not matter.
    files = sorted((f for _, found in listings for f in found), key=lambda f: f.location.split("/"))
    for before, after in pairwise(files):
        if before.location == after.location:
            raise ValueError(
                f"{after.location} is listed twice. List it once, or repeat it with samerun.concat."
            )
    named = {root for root, found in listings if root == found[0].location}
    folders = [root.rpartition("/")[0] if root in named else root for root, _ in listings]
    top = common_folder(folders)
    for file in files:
        file.name = file.location[len(top) :]
    return files, named


def common_folder(folders: list[str]) -> str:
    """Return the deepest folder that holds all of these, with its last slash.

    >>> common_folder(["s3://b/train/a", "s3://b/train/ab/"])
    's3://b/train/'
    """
    shared = os.path.commonprefix([folder.rstrip("/") + "/" for folder in folders])  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _expand_braces(text: str) -> list[str]:
    if "{" not in text or os.path.lexists(text):
        return [text]
    try:
        texts = list(islice(braceexpand.braceexpand(text, escape=False), _MOST_EXPANSIONS + 1))
    except ValueError:  # The braces do not pair up, so they are part of a name.
        return [text]
    if len(texts) > _MOST_EXPANSIONS:
        raise ValueError(
            f"A brace pattern names more than {_MOST_EXPANSIONS:,} files. Check its range."
        )
    return texts


def _match_glob(text: str) -> tuple[str, list[str]]:
    """Return a local glob's fixed folder and its matches, as absolute paths."""
    fixed = existing = split_glob(text)[0]
    for slash in re.finditer("/", text):
        if slash.end() > len(existing) and os.path.isdir(text[: slash.end()]):
            existing = text[: slash.end()]  # A folder with wildcard characters in its name.
    escaped, rest = glob.escape(existing), text[len(existing) :]
    matches = glob.glob(text, recursive=True)
    if "[" in existing and matches and not matches[0].startswith(existing):
        warnings.warn(
            f"{text!r} matches {matches[0]} and nothing in the folder {existing}, because brackets "
            f"in a glob stand for one of their characters. For that folder, write {escaped}.",
            stacklevel=2,
        )
    if "[" in text and not matches:  # The brackets may be part of a name, as in "set [1]/*.csv".
        fixed, matches = existing, glob.glob(escaped + rest, recursive=True)
        matches = matches or glob.glob(escaped + rest.replace("[", "[[]"), recursive=True)
    return absolute(fixed), list(map(absolute, matches))


def list_local(text: str, *, for_tokens: bool = False) -> Listing:
    """List a local file, folder or glob, in no order. Braces are not expanded.

    `samerun.tokens` has simpler rules than `samerun.read`: a folder hides every name that starts
    with `.` or `_`, a glob hides no match, and whatever is not a folder counts as a file.
    """
    text = os.path.expanduser(text)
    if os.path.lexists(text):
        root, matches = absolute(text), [absolute(text)]
    else:
        root, matches = _match_glob(text)
        if not for_tokens:
            matches = [each for each in matches if not is_hidden(os.path.relpath(each, root), text)]
    # `**` matches a folder and also the files in it.
    unique = {file.location: file for match in matches for file in _walk(match, for_tokens, ())}
    if not unique:
        raise FileNotFoundError(
            f"No file matches {text!r} (the working directory is {os.getcwd()}). Pass a local "
            f"file, a folder with files in it, {'or a glob' if for_tokens else 'a glob or a URL'}."
        )
    return root, list(unique.values())


def _walk(path: str, for_tokens: bool, parents: tuple[tuple[int, int], ...]) -> Iterator[File]:
    """Yield the files at or below a path. `parents` has the inodes of the folders above it."""
    status = os.lstat(path) if for_tokens and not os.path.exists(path) else os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        if not stat.S_ISREG(status.st_mode) and not for_tokens:
            raise ValueError(
                f"{path} is a pipe, socket or device, which cannot be read by row number. "
                "Save its contents to a file first."
            )
        yield LocalFile.at(path, status)
        return
    inode = status.st_dev, status.st_ino
    if inode in parents:
        raise OSError(errno.ELOOP, "This link leads to a folder that holds it. Remove it", path)
    names = os.listdir(path)
    if "_delta_log" in names and not for_tokens:
        raise ValueError(
            f"{path} is a Delta table, whose folder can keep rows that were deleted. "
            "Pass the list of its current files, as DeltaTable.file_uris() gives it."
        )
    for name in names:
        is_skipped = name.startswith((".", "_")) if for_tokens else is_hidden(name)
        if not is_skipped:
            yield from _walk(os.path.join(path, name), for_tokens, (*parents, inode))
