"""Files behind URLs."""

from __future__ import annotations

from samerun._storage.file import File


def list_urls(urls: list[str]) -> list[tuple[str, list[File]]]:
    """Return for each URL what it names (a file, a folder, or a glob's fixed folder), and files."""
    raise NotImplementedError


def read_url(url: str) -> bytes | None:
    """Return a whole object, or None if there is none."""
    raise NotImplementedError


def write_url(url: str, data: memoryview) -> None:
    raise NotImplementedError
