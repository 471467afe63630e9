"""Any scheme that fsspec knows. Its settings, connections and timeouts are its own.

fsspec has no conditional read. So each read is followed by a look at the version: if that is still
the listed one, so were the bytes.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from samerun._errors import MissingExtraError, import_extra
from samerun._storage.remote import retries
from samerun._storage.remote.retries import ChangedError, RequestError, TransientError
from samerun._storage.remote.store import Page, RemoteFile, Store
from samerun._storage.remote.urls import Url

# What file systems call a version, best first. Only one is used, since listings give fewer details.
_VERSIONS = (
    *("generation", "etag", "ETag", "blob_id", "sha", "hex", "md5Hash"),
    *("mtime", "modify", "last_modified", "LastModified", "modificationTime", "updated", "created"),
)


class FsspecStore(Store):
    def __init__(self, urls: list[Url]) -> None:
        self._urls = {url.location: url for url in urls}
        self.server = f"{urls[0].scheme}://{urls[0].host}"
        self._first = urls[0]
        scheme = urls[0].scheme
        fsspec = import_extra("fsspec", "s3", f"Reading {scheme}:// URLs")
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise MissingExtraError(f"Reading {scheme}:// URLs needs a package. {error}") from None
        except ValueError:
            raise ValueError(
                f"fsspec knows no {scheme}:// URLs. Check the spelling, or install the package "
                "that adds them."
            ) from None

    def stat(self, location: str) -> RemoteFile | None:
        with (
            contextlib.suppress(retries.MissingError),
            self._listing_system(location) as (system, path),
        ):
            details = system.info(path)
            return self._file(system, location, details) if details["type"] == "file" else None
        return None

    def pages(self, prefix: str, *, deep: bool, after: str = "") -> Iterator[Page]:
        folder = prefix.rpartition("/")[0]

        def request() -> Page:
            files, folders = [], []
            listing = self._listing_system(f"{folder}/")
            with contextlib.suppress(retries.MissingError), listing as (system, path):
                found = system.find(path, maxdepth=None if deep else 1, withdirs=True, detail=True)
                above = f"{path.strip('/')}/".lstrip("/")
                for name, details in found.items():
                    name = name.strip("/")
                    if not name or not name.startswith(above):  # The folder itself.
                        continue
                    location = f"{folder}/{name.removeprefix(above)}"
                    if details["type"] == "directory":
                        folders.append(f"{location}/")
                    else:
                        files.append(self._file(system, location, details))
            return files, folders

        yield self.retry(request, prefix)

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        with self._system(file.location) as (system, path):
            data: bytes = system.cat_file(path, start=start, end=stop)
        self.require_unchanged(file)
        return data

    def require_unchanged(self, file: RemoteFile) -> None:
        now = self.stat(file.location)
        if now is None or (now.size, now.version) != (file.size, file.version):
            raise ChangedError

    def get(self, location: str) -> bytes:
        with self._system(location) as (system, path):
            return bytes(system.cat_file(path))

    def put(self, location: str, data: bytes) -> None:
        with self._system(location) as (system, path):
            with contextlib.suppress(OSError, NotImplementedError):
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.pipe_file(path, data)

    def _file(self, system: Any, location: str, details: dict[str, Any]) -> RemoteFile:
        version = next((details[name] for name in _VERSIONS if details.get(name)), None)
        if version is None or details.get("size") is None:
            raise RequestError(
                "its file system gives no size, or no version or date by which to notice a change. "
                "Copy the files to a local disk."
            )
        # Listings and single answers differ in how they write the same time or ETag.
        version = version.timestamp() if hasattr(version, "timestamp") else version
        return RemoteFile(location, int(details["size"]), str(version).strip('"'), store=self)

    @contextlib.contextmanager
    def _listing_system(self, location: str) -> Iterator[tuple[Any, str]]:
        """Yield a file system that remembers no earlier listing, and a path in it."""
        with self._system(location) as (system, path):
            system.invalidate_cache()
            yield system, path

    @contextlib.contextmanager
    def _system(self, location: str) -> Iterator[tuple[Any, str]]:
        """Yield a file system and a path in it. fsspec keeps one for each process and thread."""
        fsspec = import_extra("fsspec", "s3", f"Reading {self.server}")
        path = location[len(self.server) :]
        url = self._urls.get(location) or dataclasses.replace(self._first, path=path)
        system = None
        try:
            system, path = fsspec.url_to_fs(url.with_credentials())
            yield system, path
        except (RequestError, MemoryError):
            raise
        except Exception as error:
            failure = failure_of(error, url)
            if system is not None and isinstance(failure, TransientError):
                system.clear_instance_cache()  # Not every file system reconnects by itself.
            raise failure from None


def failure_of(error: Exception, url: Url) -> RequestError:
    cause = url.scrub(f"{type(error).__name__}: {error}").rstrip(".")
    # Libraries keep the HTTP status in a response or in the error itself, under several names.
    answer = getattr(error, "response", None)
    if not hasattr(answer, "status_code"):
        answer = error
    statuses = (getattr(answer, name, None) for name in ("status", "status_code", "code"))
    status = next(filter(None, statuses), None)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return retries.MissingError()
    if isinstance(error, PermissionError):
        return retries.DeniedError(f"access is denied ({cause}). Check the credentials.")
    if isinstance(status, int) and retries.is_transient(status):
        return TransientError(cause, getattr(answer, "headers", None))
    is_network = isinstance(error, ConnectionError | TimeoutError | EOFError)
    is_network |= any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # httpx
    if is_network or type(error).__module__.startswith(("aiohttp", "socket")):
        return retries.connection_failure(error)
    return RequestError(f"{cause}. Check the URL, and fsspec's settings for {url.scheme}://.")
