"""A folder of whole files that one program keeps, on a disk or behind a URL.

Names are relative, with slashes. A failure is an `OSError` that quotes no credentials.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from samerun._storage.atomic import replacing, sync
from samerun._storage.paths import PathLike, local_path, url_in
from samerun._storage.remote.access import store_of
from samerun._storage.remote.retries import MissingError, RequestError, TransientError
from samerun._storage.remote.store import WEB_SCHEMES, Store, Url

T = TypeVar("T")


class Folder(Protocol):
    location: str
    """The path or the URL, without credentials."""
    patience_s: float = 0.0
    """How long a request is repeated while the server fails."""

    def sizes(self, prefix: str, *, deep: bool) -> dict[str, int]:
        """Return the size of each file in the subfolder `prefix`, which is empty or ends in "/"."""

    def get(self, name: str) -> bytes | None: ...

    def put(self, name: str, data: bytes) -> None: ...

    def delete(self, name: str) -> None: ...


def open_folder(location: PathLike, what: str, subfolder: str = "") -> Folder:
    """Return a folder, or one in it, without touching it. `what` names the argument in errors."""
    if location == "":
        raise ValueError(f"{what} is an empty string. Pass a path or a URL.")
    text = url_in(location) if isinstance(location, str | os.PathLike) else None
    if text is None or text.startswith("file://"):
        return _LocalFolder(local_path(location, what).expanduser().absolute() / subfolder)
    url = Url.parse(text)
    if url.scheme in WEB_SCHEMES:
        raise ValueError(
            f"{what} is {url.location}, but a web server cannot list files. Pass a path, or a URL "
            "like 's3://bucket/run' with the server's address in AWS_ENDPOINT_URL."
        )
    return _UrlFolder(
        dataclasses.replace(url, path=f"{url.path.rstrip('/')}/{subfolder}".rstrip("/"))
    )


class _LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def sizes(self, prefix: str, *, deep: bool) -> dict[str, int]:
        found = {}
        # Not `glob` or `os.walk`, which take a folder that cannot be read for an empty one.
        with contextlib.suppress(FileNotFoundError), os.scandir(self._path / prefix) as entries:
            for entry in entries:
                if entry.is_file():
                    with contextlib.suppress(FileNotFoundError):
                        found[prefix + entry.name] = entry.stat().st_size
                elif deep and entry.is_dir(follow_symlinks=False):
                    found |= self.sizes(f"{prefix}{entry.name}/", deep=True)
        return found

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._path / name).read_bytes()
        return None

    def put(self, name: str, data: bytes) -> None:
        path = self._path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(data)
        sync(path.parent)

    def delete(self, name: str) -> None:
        path = self._path / name
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()  # Only if it is empty.


class _UrlFolder(Folder):
    def __init__(self, url: Url) -> None:
        self._url, self.location = url, url.location

    @functools.cached_property
    def _store(self) -> Store:
        return store_of([self._url])

    def sizes(self, prefix: str, *, deep: bool) -> dict[str, int]:
        pages, start = self._store.pages(f"{self.location}/{prefix}", deep=deep), len(self.location)
        return {file.location[start + 1 :]: file.size for files, _ in pages for file in files}

    def get(self, name: str) -> bytes | None:
        def get_if_there() -> bytes | None:
            with contextlib.suppress(MissingError):
                return self._store.get(f"{self.location}/{name}")
            return None

        return self._request(get_if_there, "read")

    def put(self, name: str, data: bytes) -> None:
        self._request(lambda: self._store.put(f"{self.location}/{name}", data), "write to")

    def delete(self, name: str) -> None:
        self._request(lambda: self._store.delete(f"{self.location}/{name}"), "delete from")

    def _request(self, request: Callable[[], T], verb: str) -> T:
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return request()
            except RequestError as error:  # Not chained: it hides a library's, with secrets in it.
                cause, may_pass = str(error).rstrip("."), isinstance(error, TransientError)
            if not may_pass or time.monotonic() >= deadline:
                raise OSError(f"Cannot {verb} {self.location}: {cause}.")
            time.sleep(0.5)
