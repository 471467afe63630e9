"""Any scheme that fsspec knows, such as `hf://`. Its settings, connections and timeouts apply.

fsspec has no conditional read. So after each read we fetch the file's version: if it still equals
the listed version, the bytes were that version's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from samerun._errors import MissingExtraError, import_extra
from samerun._storage.remote import retries
from samerun._storage.remote.retries import ChangedError, MissingError, RequestError, TransientError
from samerun._storage.remote.store import Page, RemoteFile, Store, Url, start_and_size

# What file systems call a version, best first. Only one is used, since listings give fewer details.
_VERSIONS = (
    *("generation", "etag", "ETag", "blob_id", "sha", "hex", "md5Hash"),
    *("mtime", "modify", "last_modified", "LastModified", "modificationTime", "updated", "created"),
)


class FsspecStore(Store):
    def __init__(self, urls: list[Url]) -> None:
        self._urls = {url.location: url for url in urls}
        self._first, self.server = urls[0], urls[0].server
        fsspec, scheme = self._import("fsspec"), urls[0].scheme
        try:
            fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            raise MissingExtraError(f"Reading {scheme}:// URLs needs a package. {error}") from None
        except ValueError:
            raise ValueError(
                f"fsspec knows no {scheme}:// URLs. Check the spelling, or install the package "
                "that adds them."
            ) from None

    def _import(self, module: str) -> Any:
        return import_extra(module, "s3", f"Reading {self._first.scheme}:// URLs")

    def stat(self, location: str) -> RemoteFile | None:
        with contextlib.suppress(MissingError), self._listing_system(location) as (system, path):
            details = system.info(path)
            return self._file(system, location, details) if details["type"] == "file" else None
        return None

    def pages(self, prefix: str, *, deep: bool, after: str = "") -> Iterator[Page]:
        yield self.retry(lambda: self._list(prefix.rpartition("/")[0] + "/", deep), prefix)

    def _list(self, folder: str, deep: bool) -> Page:
        files, folders = [], []
        with contextlib.suppress(MissingError), self._listing_system(folder) as (system, path):
            found = system.find(path, maxdepth=None if deep else 1, withdirs=True, detail=True)
            above = f"{path.strip('/')}/".lstrip("/")
            for name, details in found.items():
                name = name.strip("/")
                if not name or not name.startswith(above):  # The folder itself.
                    continue
                location = folder + name.removeprefix(above)
                if details["type"] == "directory":
                    folders.append(f"{location}/")
                else:
                    files.append(self._file(system, location, details))
        return files, folders

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        with self._system(file.location) as (system, path):
            data: bytes = system.cat_file(path, start=start, end=stop)
        self._require_unchanged(file)
        return data

    def _require_unchanged(self, file: RemoteFile) -> None:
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

    def delete(self, location: str) -> None:
        with contextlib.suppress(MissingError), self._system(location) as (system, path):
            system.rm_file(path)

    def _file(self, system: Any, location: str, details: dict[str, Any]) -> RemoteFile:
        version = next((details[name] for name in _VERSIONS if details.get(name)), None)
        if version is None or details.get("size") is None:
            raise RequestError(
                "its file system gives no size, or no version or date by which to notice a change. "
                "Copy the files to a local disk."
            )
        # `find` and `info` format the same time or ETag differently.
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
        """Yield this thread's file system and a path in it, and translate the block's errors."""
        fsspec = self._import("fsspec")
        path = location[len(self.server) :]
        url = self._urls.get(location) or dataclasses.replace(self._first, path=path)
        system = None
        try:
            system, path = fsspec.url_to_fs(url.with_credentials())
            yield system, path
        except (RequestError, MemoryError):
            raise
        except Exception as error:
            failure = _failure(error, url)
            if system is not None and isinstance(failure, TransientError):
                system.clear_instance_cache()  # Not every file system reconnects by itself.
            raise failure from None


class HubStore(FsspecStore):
    """The Hugging Face Hub, whose API allows only a few hundred calls in minutes.

    So the listings of one `samerun.read` share a cache, and a read makes no API call: it downloads
    a range, and the response's headers give the version.
    """

    def __init__(self, urls: list[Url]) -> None:
        super().__init__(urls)
        self._downloads: dict[str, str] = {}  # URLs, by location
        self._tags: set[tuple[str, str]] = set()  # listed versions, each with an ETag for it
        self._lister: Any = None
        self._listing = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_lister": None, "_listing": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _listing=threading.Lock())

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        if file.location not in self._downloads:
            return super().read(file, start, stop)
        utils = self._import("huggingface_hub.utils")
        with self._system(file.location):  # only to translate errors
            headers = utils.build_hf_headers(token=self._new_system().token)
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            url, timeout = self._downloads[file.location], retries.READ_TIMEOUT_S
            answer = utils.get_session().get(url, headers=headers, timeout=timeout)
        retries.check_status(answer.status_code, answer.headers)
        data: bytes = answer.content
        first, size = start_and_size(answer.headers.get("Content-Range")) or (0, len(data))
        # An LFS file's own ETag is on the redirect to its storage.
        etags = [each.headers.get("X-Linked-Etag") for each in (*answer.history, answer)]
        etags.append(answer.headers.get("ETag"))
        tags = {(file.version, etag.removeprefix("W/").strip('"')) for etag in etags if etag}
        if size != file.size:
            raise ChangedError
        if not tags & self._tags:  # The file has changed, or a mirror has ETags of its own.
            self._require_unchanged(file)
            self._tags |= tags
        return data[start - first : stop - first]

    def _require_unchanged(self, file: RemoteFile) -> None:
        with self._listing:
            self._lister = None
        super()._require_unchanged(file)

    def _file(self, system: Any, location: str, details: dict[str, Any]) -> RemoteFile:
        file = super()._file(system, location, details)
        if details.get("blob_id"):  # Files in Hub buckets have none, and are read through fsspec.
            path = system.resolve_path(details["name"])
            where = {"repo_type": path.repo_type, "revision": path.revision}
            self._downloads[location] = self._import("huggingface_hub").hf_hub_url(
                path.repo_id, path.path_in_repo, endpoint=system.endpoint, **where
            )
            lfs = details.get("lfs")
            self._tags.add((file.version, lfs.sha256 if lfs else file.version))
        return file

    @contextlib.contextmanager
    def _listing_system(self, location: str) -> Iterator[tuple[Any, str]]:
        with self._listing, self._system(location) as (_, path):
            self._lister = self._lister or self._new_system()
            yield self._lister, path

    def _new_system(self) -> Any:
        """Return a file system that has the user's settings for fsspec, and an empty cache."""
        return self._import("fsspec").filesystem("hf", skip_instance_cache=True)


def _failure(error: Exception, url: Url) -> RequestError:
    cause = url.scrub(f"{type(error).__name__}: {error}").rstrip(".")
    # Libraries keep the HTTP status in a response or in the error itself, under several names.
    answer = getattr(error, "response", None)
    if not hasattr(answer, "status_code"):
        answer = error
    statuses = (getattr(answer, name, None) for name in ("status", "status_code", "code"))
    status = next(filter(None, statuses), None)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MissingError()
    if isinstance(error, PermissionError):
        return retries.DeniedError(f"access is denied ({cause}). Check the credentials.")
    if isinstance(status, int) and retries.is_transient(status):
        return TransientError(cause, getattr(answer, "headers", None))
    is_network = isinstance(error, ConnectionError | TimeoutError | EOFError)
    is_network |= any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # httpx
    if is_network or type(error).__module__.startswith(("aiohttp", "socket")):
        return retries.connection_failure(error)
    return RequestError(f"{cause}. Check the URL, and fsspec's settings for {url.scheme}://.")
