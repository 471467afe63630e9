"""Repositories on the Hugging Face Hub, whose API allows only a few hundred calls in minutes.

So the listings of one `samerun.read` share a cache, and a read makes no API call: it downloads a
range, and the answer's headers say which version that was.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from samerun._errors import import_extra
from samerun._storage.remote import retries
from samerun._storage.remote.generic import FsspecStore, failure_of
from samerun._storage.remote.retries import ChangedError
from samerun._storage.remote.store import RemoteFile, start_and_size
from samerun._storage.remote.urls import Url
from samerun._storage.remote.web import check_status


class HubStore(FsspecStore):
    def __init__(self, urls: list[Url]) -> None:
        super().__init__(urls)
        self._downloads: dict[str, str] = {}  # URLs, by location
        self._tags: set[tuple[str, str]] = set()
        """Pairs of a listed version and an ETag that stands for it."""
        self._lister: Any = None
        self._listing = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_lister": None, "_listing": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _listing=threading.Lock())

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        if file.location not in self._downloads:
            return super().read(file, start, stop)
        utils = import_extra("huggingface_hub.utils", "s3", "Reading hf:// URLs")
        with retries.translated(lambda error: failure_of(error, self._first)):
            headers = utils.build_hf_headers(token=self._new_system().token)
            headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            url, timeout = self._downloads[file.location], retries.READ_TIMEOUT_S
            answer = utils.get_session().get(url, headers=headers, timeout=timeout)
        check_status(answer.status_code, answer.headers)
        data: bytes = answer.content
        first, size = start_and_size(answer.headers.get("Content-Range")) or (0, len(data))
        # An LFS file's own ETag is on the redirect to its storage.
        etags = [each.headers.get("X-Linked-Etag") for each in (*answer.history, answer)]
        etags.append(answer.headers.get("ETag"))
        tags = {(file.version, etag.removeprefix("W/").strip('"')) for etag in etags if etag}
        if size != file.size:
            raise ChangedError
        if not tags & self._tags:  # It has changed, or a mirror has ETags of its own.
            self.require_unchanged(file)
            self._tags |= tags
        return data[start - first : stop - first]

    def require_unchanged(self, file: RemoteFile) -> None:
        with self._listing:
            self._lister = None
        super().require_unchanged(file)

    def _file(self, system: Any, location: str, details: dict[str, Any]) -> RemoteFile:
        file = super()._file(system, location, details)
        if details.get("blob_id"):  # A bucket's files have none, and are read as any others are.
            hub = import_extra("huggingface_hub", "s3", "Reading hf:// URLs")
            path = system.resolve_path(details["name"])
            where = {"repo_type": path.repo_type, "revision": path.revision}
            self._downloads[location] = hub.hf_hub_url(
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
        fsspec = import_extra("fsspec", "s3", "Reading hf:// URLs")
        return fsspec.filesystem("hf", skip_instance_cache=True)
