"""The interface of a kind of server, and the `File` that is read through it."""

from __future__ import annotations

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from samerun._storage.file import File
from samerun._storage.remote.retries import ChangedError, TransientError, with_retries

T = TypeVar("T")

Page = tuple[list["RemoteFile"], list[str]]
"""Files, and folders with their last slash."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Store(ABC):
    """A server, shared by the files of a listing. It is pickled with them, so it holds no client.

    Objects are named by location. A method makes one attempt, and fails with a `RequestError`.
    """

    server: str
    """Its address, without credentials."""
    has_folders: ClassVar[bool] = True
    lists_by_prefix: bool = False
    """Whether listings come in order, and can start anywhere."""

    @abstractmethod
    def stat(self, location: str) -> RemoteFile | None: ...

    def pages(self, prefix: str, *, deep: bool, after: str = "") -> Iterator[Page]:
        """Yield at least the names that start with `prefix`, from any depth if `deep`.

        Names up to `after` may be left out. This method retries each page by itself, so that a
        long listing does not start over.
        """
        raise NotImplementedError

    @abstractmethod
    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        """Return a range of the listed version, or raise `ChangedError`."""

    @abstractmethod
    def get(self, location: str) -> bytes: ...

    @abstractmethod
    def put(self, location: str, data: bytes) -> None: ...

    def key_suffix(self, file: RemoteFile) -> str:
        """Return what a file's cache key needs besides its location, size and version."""
        return ""

    def retry(self, request: Callable[[], T], location: str) -> T:
        return with_retries(request, f"read {location}", self.server)


@dataclass(slots=True)
class RemoteFile(File):
    store: Store = field(kw_only=True, repr=False, compare=False)

    is_local: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"{self.location}:{self.size}:{self.version}:{self.store.key_suffix(self)}"

    def read(self, start: int, stop: int) -> bytes:
        stop = min(stop, self.size)
        if start >= stop:
            return b""

        def request() -> bytes:
            data, size = self.store.read(self, start, stop), stop - start
            if len(data) != size:
                raise TransientError(f"the server sent {len(data):,} bytes instead of {size:,}")
            return data

        with contextlib.suppress(ChangedError):
            return with_retries(request, f"read {self.location}", self.store.server, is_known=True)
        raise self.changed_error()


def start_and_size(content_range: str | None) -> tuple[int, int] | None:
    """Return where an answer starts and the whole object's size, if the header says.

    >>> start_and_size("bytes 10-19/500"), start_and_size(None)
    ((10, 500), None)
    """
    match = _CONTENT_RANGE.fullmatch(content_range or "")
    return (int(match[1]), int(match[2])) if match else None
