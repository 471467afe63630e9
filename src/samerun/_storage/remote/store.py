"""`Url`, the `Store` interface to a server, and the `RemoteFile` that is read through a store."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeVar
from urllib.parse import unquote

from samerun._storage.file import File
from samerun._storage.remote.retries import ChangedError, TransientError, with_retries

T = TypeVar("T")

Page = tuple[list["RemoteFile"], list[str]]
"""Files, and folders with their last slash."""

WEB_SCHEMES = ("http", "https")


@dataclass(frozen=True, slots=True)
class Url:
    """A URL, split into the part that may be shown and the parts that may be credentials."""

    scheme: str
    host: str
    path: str
    """Empty, or with its first slash."""
    user: str = field(repr=False)
    """`user:password@`, or empty."""
    query: str = field(repr=False)
    """With its question mark, or empty."""

    @classmethod
    def parse(cls, text: str) -> Url:
        """Split a URL. No error quotes it, since it may hold a secret.

        >>> Url.parse("https://me:secret@host:8443/a/b.csv?signature=secret#top").location
        'https://host:8443/a/b.csv'
        >>> Url.parse("s3://bucket/day=1/part-?.csv").location
        's3://bucket/day=1/part-?.csv'
        """
        scheme, _, rest = text.partition("://")
        scheme, query = scheme.lower(), ""
        if scheme in WEB_SCHEMES:
            rest, mark, query = rest.partition("#")[0].partition("?")
            query = mark + query
        elif re.search(r"::[A-Za-z][A-Za-z0-9+.-]*://", rest):
            raise ValueError("Chained URLs (a://::b://) cannot be read. Pass the files' own URL.")
        elif match := re.search(r"\?(?=[\w.%-]+=)", rest):  # A `?` with no parameter is a wildcard.
            rest, query = rest[: match.start()], rest[match.start() :]
        authority, slash, path = rest.partition("/")
        user, at, host = authority.rpartition("@")
        if "@" in text and not re.fullmatch(r"(\[[^\]]*\]|[^:]*)(:\d*)?", host):
            raise ValueError(
                f"A {scheme}:// URL seems to hold a password with '/', '?' or '#' in it. "
                "Percent-encode it, or give the credentials outside the URL."
            )
        if scheme in ("abfs", "abfss") and ":" not in user:  # container@account
            return cls(scheme, authority, slash + path, "", query)
        return cls(scheme, host, slash + path, user + at, query)

    @property
    def server(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def location(self) -> str:
        return self.server + self.path

    def with_credentials(self) -> str:
        return f"{self.scheme}://{self.user}{self.host}{self.path}{self.query}"

    def scrub(self, text: str) -> str:
        """Return a library's error message without this URL's credentials.

        >>> Url.parse("ftp://ann:p%40ss@host/a").scrub("530 p@ss is wrong")
        '530 *** is wrong'
        """
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        secrets = {*self.user[:-1].split(":", 1), *values}
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


class Store(Protocol):
    """A server, shared by the files of a listing. It is pickled with them, so it holds no client.

    Objects are named by location. A method makes one attempt, and fails with a `RequestError`.
    """

    server: str
    """The server's address, without credentials."""
    has_folders: ClassVar[bool] = True
    lists_by_prefix: bool = False
    """Whether listings come in order, and can start anywhere."""

    def stat(self, location: str) -> RemoteFile | None: ...

    def pages(self, prefix: str, *, deep: bool, after: str = "") -> Iterator[Page]:
        """Yield at least the names that start with `prefix`, from any depth if `deep`.

        Names up to `after` may be left out. This method retries each page by itself, so that a
        long listing does not start over.
        """
        yield from ()

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        """Return a range of the listed version, or raise `ChangedError`."""

    def get(self, location: str) -> bytes: ...

    def put(self, location: str, data: bytes) -> None: ...

    def delete(self, location: str) -> None:
        """Delete an object, if it is there. Web servers are only read."""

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
            return with_retries(request, f"read {self.location}", self.store.server, is_listed=True)
        raise self.changed_error()


def start_and_size(content_range: str | None) -> tuple[int, int] | None:
    """Return where an answer starts and the whole object's size, if the header says.

    >>> start_and_size("bytes 10-19/500"), start_and_size(None)
    ((10, 500), None)
    """
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", content_range or "")
    return (int(match[1]), int(match[2])) if match else None
