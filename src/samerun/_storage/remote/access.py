"""Listing, reading and writing URLs. Folders and globs follow the rules of local paths."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import islice

from samerun._storage.file import File, ReadError
from samerun._storage.paths import WILDCARD, is_hidden, split_glob
from samerun._storage.remote.generic import FsspecStore, HubStore
from samerun._storage.remote.retries import DeniedError, MissingError, with_retries
from samerun._storage.remote.s3 import S3Store
from samerun._storage.remote.store import RemoteFile, Store, Url
from samerun._storage.remote.web import HttpStore
from samerun._storage.threads import map_in_threads, thread_count

# A page of a listing costs about as much as asking for this many objects one by one.
_NAMES_WORTH_A_PAGE = 32
_STORES: dict[str, Callable[[list[Url]], Store]] = {
    "s3": S3Store,
    "s3a": S3Store,
    "http": HttpStore,
    "https": HttpStore,
    "hf": HubStore,
}


def list_urls(urls: list[str]) -> list[tuple[str, list[File]]]:
    """Return for each URL what it names (a file, a folder, or a glob's fixed folder), and files."""
    parsed = list(map(Url.parse, urls))
    by_server: dict[str, list[Url]] = {}
    for url in parsed:
        by_server.setdefault(url.server, []).append(url)
    found: dict[Url, tuple[str, list[File]]] = {}
    for group in by_server.values():
        store = store_of(group)
        known = _list_neighbours(store, group) if store.lists_by_prefix else {}
        find, threads = functools.partial(_listing, store, known), thread_count(is_local=False)
        found.update(zip(group, map_in_threads(find, group, threads), strict=True))
    return [found[url] for url in parsed]


def read_url(url: str) -> bytes | None:
    """Return a whole object, or None if there is none."""
    parsed = Url.parse(url)
    store = store_of([parsed])

    def get() -> bytes | None:
        try:
            return store.get(parsed.location)
        except (MissingError, DeniedError):  # S3 says 403 for 404 unless one may list.
            return None

    return store.retry(get, parsed.location)


def write_url(url: str, data: memoryview) -> None:
    parsed = Url.parse(url)
    store = store_of([parsed])
    # The message names the folder, so that the warnings about its files count as one.
    what = f"write to {parsed.location.rpartition('/')[0]}"
    with_retries(lambda: store.put(parsed.location, bytes(data)), what, store.server)


def store_of(urls: list[Url]) -> Store:
    return _STORES.get(urls[0].scheme, FsspecStore)(urls)


def _listing(store: Store, known: dict[str, RemoteFile], url: Url) -> tuple[str, list[File]]:
    if url.location in known:
        return url.location, [known[url.location]]
    root, files = _find(store, url)
    if files:
        return root, list(files)
    advice = "Pass the URL of a file, a folder with files in it, or a glob."
    if not store.has_folders:
        advice = "Pass the URL of a file, or a brace pattern of files."
    if "[" in url.path:
        advice += " In a glob, brackets are a wildcard: write a name's own [ as [[]."
    raise FileNotFoundError(f"No file matches {url.location!r} on {store.server}. {advice}")


def _list_neighbours(store: Store, urls: list[Url]) -> dict[str, RemoteFile]:
    """Find the many files of a brace pattern by listing their range of names in the folder."""
    folders: dict[str, list[str]] = {}
    for url in urls:
        if url.path and not WILDCARD.search(url.path):
            folders.setdefault(url.location.rpartition("/")[0], []).append(url.location)
    known = {}
    for locations in folders.values():
        prefix, last = os.path.commonprefix(locations), max(locations)  # noqa: RUF071
        pages = store.pages(prefix, deep=False, after=min(locations)[:-1])
        # A user may be allowed to read but not to list. Other faults recur with the first file.
        with contextlib.suppress(ReadError):
            for files, _ in islice(pages, len(locations) // _NAMES_WORTH_A_PAGE):
                known.update({file.location: file for file in files if file.size})
                if files and files[-1].location >= last:
                    break
    return known


def _find(store: Store, url: Url) -> tuple[str, list[RemoteFile]]:
    """Try a URL as a file, then as a folder, then as a glob."""
    location, file = url.location, None
    if not store.has_folders or (url.path and not location.endswith("/")):
        file = store.retry(lambda: store.stat(location), location)
    if file and file.size:  # An empty object may only mark a folder of its name.
        return location, [file]
    root, below = location.removesuffix("/"), []
    try:
        below = _everything(store, f"{root}/")
    except ReadError:
        if file is None:
            raise
    if files := _without_markers(f for f in below if not is_hidden(f.location[len(root) + 1 :])):
        return root, files
    if file or not WILDCARD.search(url.path):
        if not file and store.lists_by_prefix:
            # A file that may be listed but not read must fail as "denied", and not as missing.
            with contextlib.suppress(ReadError):
                files, _ = next(store.pages(location, deep=False))
                return location, _without_markers(f for f in files if f.location == location)
        return location, [file] if file else []
    pattern = split_glob(url.path)[1]
    root, parts = location.removesuffix(f"/{pattern}"), pattern.rstrip("/").split("/")
    files = _without_markers(_candidates(store, f"{root}/", parts))
    start = len(root) + 1
    return root, [f for f in files if _matches(f.location[start:].split("/"), parts, pattern)]


def _everything(store: Store, folder: str) -> list[RemoteFile]:
    return [file for files, _ in store.pages(folder, deep=True) for file in files]


def _without_markers(found: Iterable[RemoteFile]) -> list[RemoteFile]:
    """Drop the marker objects that web consoles and Hadoop create for folders."""
    files = [file for file in found if not file.location.endswith(("/", "_$folder$"))]
    if all(file.size for file in files):
        return files
    parents = {file.location.rpartition("/")[0] for file in files}
    folders = parents | {p[: slash.start()] for p in parents for slash in re.finditer("/", p)}
    return [file for file in files if file.size or file.location not in folders]


def _candidates(store: Store, folder: str, parts: list[str]) -> list[RemoteFile]:
    """Return the files that a glob could match, without listing the folders that it rules out."""
    if not parts or parts[0] == "**":
        return _everything(store, folder)
    first, *rest = parts
    if rest and not WILDCARD.search(first):
        return _candidates(store, f"{folder}{first}/", rest)
    found, inner = [], []
    for files, folders in store.pages(folder + WILDCARD.split(first)[0], deep=False):
        if not rest:
            found += files
        inner += [name for name in folders if fnmatchcase(name[len(folder) : -1], first)]
    # Only the last level that fans out uses threads, or they would multiply.
    threads = 1 if any(map(WILDCARD.search, rest[:-1])) else thread_count(is_local=False)
    below = map_in_threads(lambda name: _candidates(store, name, rest), inner, threads)
    return found + [file for files in below for file in files]


def _matches(names: list[str], parts: list[str], pattern: str) -> bool:
    """Say whether the parts of a glob `pattern` match a file's path, or a folder that holds it."""
    if not parts:  # A last slash asks for folders only.
        return not is_hidden("/".join(names)) if names else not pattern.endswith("/")
    if parts[0] == "**" and _matches(names, parts[1:], pattern):
        return True
    if not names or not fnmatchcase(names[0], parts[0]) or is_hidden(names[0], pattern):
        return False
    return _matches(names[1:], parts if parts[0] == "**" else parts[1:], pattern)
