"""Files behind URLs. S3, HTTP and the Hub have stores of their own. fsspec serves the rest."""

from __future__ import annotations

from samerun._storage.file import File
from samerun._storage.remote.globs import find_all
from samerun._storage.remote.hub import HubStore
from samerun._storage.remote.generic import OtherStore
from samerun._storage.remote.retries import DeniedError, MissingError, with_retries
from samerun._storage.remote.s3 import S3Store
from samerun._storage.remote.store import RemoteFile, Store
from samerun._storage.remote.urls import Url
from samerun._storage.remote.web import WebStore

__all__ = ["RemoteFile", "list_urls", "read_url", "write_url"]


def list_urls(urls: list[str]) -> list[tuple[str, list[File]]]:
    """Return for each URL what it names (a file, a folder, or a glob's fixed folder), and files."""
    parsed = list(map(Url.parse, urls))
    groups: dict[tuple[str, str], list[Url]] = {}
    for url in parsed:
        groups.setdefault((url.scheme, url.host), []).append(url)
    found: dict[Url, tuple[str, list[File]]] = {}
    for group in groups.values():
        found.update(zip(group, find_all(_store_of(group), group), strict=True))
    return [found[url] for url in parsed]


def read_url(url: str) -> bytes | None:
    """Return a whole object, or None if there is none."""
    store = _store_of([parsed := Url.parse(url)])

    def get() -> bytes | None:
        try:
            return store.get(parsed.location)
        except (MissingError, DeniedError):  # S3 denies, to those who may not list, what it lacks.
            return None

    return with_retries(get, f"read {parsed.location}", store.server())


def write_url(url: str, data: memoryview) -> None:
    store = _store_of([parsed := Url.parse(url)])
    # The message names the folder, so that the warnings about its files count as one.
    what = f"write to {parsed.location.rpartition('/')[0]}"
    with_retries(lambda: store.put(parsed.location, bytes(data)), what, store.server())


def _store_of(urls: list[Url]) -> Store:
    if urls[0].scheme in ("s3", "s3a"):
        return S3Store(urls)
    if urls[0].scheme == "hf":
        return HubStore(urls)
    return WebStore(urls) if urls[0].is_web else OtherStore(urls)
