"""Listing, reading and writing URLs, through the store for their scheme."""

from __future__ import annotations

from collections.abc import Callable

from samerun._storage.file import File
from samerun._storage.remote.generic import FsspecStore
from samerun._storage.remote.globs import find_all
from samerun._storage.remote.hub import HubStore
from samerun._storage.remote.retries import DeniedError, MissingError, with_retries
from samerun._storage.remote.s3 import S3Store
from samerun._storage.remote.store import Store
from samerun._storage.remote.urls import Url
from samerun._storage.remote.web import HttpStore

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
    by_server: dict[tuple[str, str], list[Url]] = {}
    for url in parsed:
        by_server.setdefault((url.scheme, url.host), []).append(url)
    found: dict[Url, tuple[str, list[File]]] = {}
    for group in by_server.values():
        found.update(zip(group, find_all(_store_of(group), group), strict=True))
    return [found[url] for url in parsed]


def read_url(url: str) -> bytes | None:
    """Return a whole object, or None if there is none."""
    parsed = Url.parse(url)
    store = _store_of([parsed])

    def get() -> bytes | None:
        try:
            return store.get(parsed.location)
        except (MissingError, DeniedError):  # S3 says 403 for 404 unless one may list.
            return None

    return store.retry(get, parsed.location)


def write_url(url: str, data: memoryview) -> None:
    parsed = Url.parse(url)
    store = _store_of([parsed])
    # The message names the folder, so that the warnings about its files count as one.
    what = f"write to {parsed.location.rpartition('/')[0]}"
    with_retries(lambda: store.put(parsed.location, bytes(data)), what, store.server)


def _store_of(urls: list[Url]) -> Store:
    return _STORES.get(urls[0].scheme, FsspecStore)(urls)
