"""Single files over HTTP, through aiohttp.

A file's version is `MODE DIGEST VALIDATOR`. The validator is the ETag or else Last-Modified, and
every response must match it. The mode says how the file is read:

    ranges  by range requests
    whole   through a copy in the cache, because the server ignores ranges
    hashed  like whole, but the server gives no validator or size, so the digest covers every byte
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote, urljoin

from samerun._errors import import_extra
from samerun._storage.cache.store import Cache, Write, key_of
from samerun._storage.remote import event_loop, retries
from samerun._storage.remote.retries import ChangedError, RequestError, TransientError
from samerun._storage.remote.store import WEB_SCHEMES, RemoteFile, Store, Url, start_and_size

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession

_PROBE_BYTES = 4096
_CHUNK_BYTES = 4 << 20
_REDIRECTS, _MOST_REDIRECTS = (301, 302, 303, 307, 308), 10
# Parameters that sign a URL. The others may choose the file, so a hash of them is in its version.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(sig|token|secret|passw|auth|credential|key|expires|policy|accessid).*"
    r"|s(e|t|p|v|r|i|s|pr|ip|rt|k\w+)",
    re.IGNORECASE,
)


class HttpStore(Store):
    has_folders = False

    def __init__(self, urls: list[Url]) -> None:
        self.server = urls[0].server
        self._urls: dict[str, Url] = {}
        for url in urls:
            if self._urls.setdefault(url.location, url).query != url.query:
                raise ValueError(
                    f"Several URLs of {url.location} differ only after the '?', which is no part "
                    "of a file's name. Read each by itself, and join them with samerun.concat."
                )

    def stat(self, location: str) -> RemoteFile | None:
        pairs = self._urls[location].query[1:].split("&")
        unsigned = [pair for pair in pairs if not _SIGNING.fullmatch(pair.partition("=")[0])]
        digest = hashlib.sha256("&".join(unsigned).encode(errors="replace"))
        try:
            # Not HEAD: a presigned URL is valid for one method.
            with self._answer(location, f"0-{_PROBE_BYTES - 1}") as answer:
                part = start_and_size(answer.headers.get("Content-Range"))
                size, validator = part[1] if part else answer.content_length, _validator(answer)
                if validator and size is not None and (part or answer.status == 200):
                    # Last-Modified counts whole seconds, so the first bytes are hashed too.
                    head = answer.content.readexactly(min(size, _PROBE_BYTES))
                    digest.update(event_loop.run(head, _failure))
                    version = f"{'ranges' if part else 'whole'} {digest.hexdigest()} {validator}"
                    return RemoteFile(location, size, version, store=self)
        except retries.MissingError:
            return None
        except ChangedError:  # Status 416: the file is empty.
            pass
        with self._answer(location) as answer:
            size, hashed = _copy(answer, lambda data: None)
        return RemoteFile(location, size, f"hashed {hashed} ", store=self)

    def read(self, file: RemoteFile, start: int, stop: int) -> bytes:
        mode, digest, validator = file.version.split(" ", 2)
        if mode == "ranges":
            with self._answer(file.location, f"{start}-{stop - 1}") as answer:
                part = start_and_size(answer.headers.get("Content-Range"))
                first, size = part or (0, answer.content_length or file.size)
                if _validator(answer) != validator or size != file.size:
                    raise ChangedError
                if first == start and (part or stop == size):  # Some proxies drop a range at times.
                    return event_loop.run(answer.read(), _failure)

        def download(write: Write) -> None:
            with self._answer(file.location) as answer:
                if mode != "hashed" and _validator(answer) != validator:
                    raise ChangedError
                size, hashed = _copy(answer, write)
            if size != file.size or (mode == "hashed" and hashed != digest):
                raise ChangedError

        key = key_of("block", "download", file.key)
        return Cache.from_environment().get(key, download, file.location).data[start:stop].tobytes()

    def get(self, location: str) -> bytes:
        with self._answer(location) as answer:
            return event_loop.run(answer.read(), _failure)

    def put(self, location: str, data: bytes) -> None:
        raise RequestError("HTTP is read-only. Write to a folder or a bucket, and serve that.")

    @contextlib.contextmanager
    def _answer(self, location: str, span: str = "") -> Iterator[ClientResponse]:
        import_extra("aiohttp", "s3", "Reading over HTTP")
        answer = event_loop.run(_send(self._urls[location], span), _failure)
        try:
            retries.check_status(answer.status, answer.headers)
            yield answer
        finally:
            event_loop.own_loop().call_soon_threadsafe(answer.release)


async def _send(url: Url, span: str) -> ClientResponse:
    """GET a URL and follow its redirects. A password goes only to the host it was given for."""
    import aiohttp
    import yarl

    async def open_session() -> ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Its queue would use the global `random`.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
            trust_env=True,
        )

    session = await event_loop.client("http", open_session)
    headers = {"Range": f"bytes={span}"} if span else {}
    timeout = aiohttp.ClientTimeout(
        connect=2 * retries.CONNECT_TIMEOUT_S,
        sock_connect=retries.CONNECT_TIMEOUT_S,
        sock_read=retries.READ_TIMEOUT_S,
    )
    # A signature covers the URL as it is written, so only what cannot be sent is encoded. aiohttp
    # would encode a redirect's URL anew, or else not at all.
    for _ in range(_MOST_REDIRECTS):
        text = quote(url.with_credentials(), "%/:=&?~+!$,;'@()*[]", errors="surrogateescape")
        answer = await session.get(
            yarl.URL(text, encoded=True), headers=headers, timeout=timeout, allow_redirects=False
        )
        if answer.status not in _REDIRECTS or "Location" not in answer.headers:
            return answer
        answer.release()
        before, url = url, Url.parse(urljoin(url.location, answer.headers["Location"]))
        if url.scheme not in WEB_SCHEMES:
            break
        if url.server == before.server and not url.user:
            url = dataclasses.replace(url, user=before.user)
    raise RequestError("its redirects lead nowhere. Check the URL.")


def _failure(error: Exception) -> RequestError:
    kind = type(error).__name__
    if kind in ("ClientPayloadError", "IncompleteReadError"):
        return TransientError("the server's answer was cut off")
    if isinstance(error, ValueError) and not isinstance(error, OSError):
        return RequestError(f"the URL leads nowhere ({kind}). Check it.")
    return retries.connection_failure(error)


def _copy(answer: ClientResponse, write: Write) -> tuple[int, str]:
    size, digest = 0, hashlib.sha256()
    while data := event_loop.run(answer.content.read(_CHUNK_BYTES), _failure):
        write(data)
        digest.update(data)
        size += len(data)
    return size, digest.hexdigest()


def _validator(answer: ClientResponse) -> str:
    validator = answer.headers.get("ETag") or answer.headers.get("Last-Modified") or ""
    return validator.removeprefix("W/")
