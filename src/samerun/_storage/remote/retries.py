"""How a request can fail, and how long it is repeated.

Libraries put signed URLs and keys in their exceptions. So stores replace each with a `RequestError`
that quotes no secret, and the resulting `ReadError` has no exception chained to it.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from samerun._notices import notify
from samerun._storage.file import ReadError
from samerun._storage.threads import is_exiting

T = TypeVar("T")

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 15.0
"""The longest pause allowed within a response."""
PATIENCE_S = 60.0
"""How long a failing request is retried."""
FIRST_CONTACT_S = 2.0
"""How long to retry with a server that has never answered, whose address is probably wrong."""
MOST_ASKED_WAIT_S = 3600.0
"""The total time that one request waits on a server's `Retry-After` or rate-limit headers."""
FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 4.0

_have_answered: set[str] = set()
_quiet_until: dict[str, float] = {}


class RequestError(Exception):  # The cache would take an `OSError` for a fault of its own disk.
    """A request failed. The text gives the cause and the way out."""

    wait_s = 0.0
    """How long the server asks clients to wait before retrying."""


class MissingError(RequestError):
    def __init__(self, text: str = "") -> None:
        super().__init__(text or "it does not exist. Restore it, or call samerun.read again.")


class DeniedError(RequestError):
    """The credentials, or the lack of them, were refused."""


class ChangedError(RequestError):
    """The object is not the version that was listed."""


class TransientError(RequestError):
    """The only kind of error that is retried. Its text gives the cause, with no advice."""

    def __init__(self, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.wait_s = asked_wait_s(headers or {})


class NoAnswerError(TransientError):
    """The connection failed."""


def with_retries(request: Callable[[], T], what: str, server: str, *, is_listed: bool = False) -> T:
    """Return the request's result, or raise `ReadError`. A `ChangedError` passes through.

    `what` completes "Cannot ...". `is_listed` means that the server has listed the file, so retries
    last `PATIENCE_S` even if this process has never reached the server.
    """
    first_failure, pause_s, asked_s, has_answered = None, FIRST_PAUSE_S, 0.0, is_listed
    while True:
        try:
            result = request()
        except ChangedError:
            raise
        except RequestError as error:
            # Handled outside this block, so that the `ReadError` has nothing chained to it.
            kind, cause, wait_s = type(error), str(error), error.wait_s
        else:
            _have_answered.add(server)
            return result
        if not issubclass(kind, TransientError):
            raise ReadError(f"Cannot {what}: {cause}")
        has_answered = has_answered or kind is not NoAnswerError or server in _have_answered
        if wait_s >= 1 and not is_exiting():
            asked_s += wait_s
            if asked_s > MOST_ASKED_WAIT_S:
                raise ReadError(
                    f"Cannot {what}: {cause}, and {server} asks for {asked_s:.0f} s of waiting. "
                    "Run again later, or sign in for a higher limit."
                )
            _wait_as_asked(wait_s, server)
            first_failure = None
            continue
        first_failure = first_failure or time.monotonic()
        waited_s = time.monotonic() - first_failure
        left_s = (PATIENCE_S if has_answered else FIRST_CONTACT_S) - waited_s
        if left_s <= 0 or is_exiting():
            raise ReadError(
                f"Cannot {what}: {cause}. Gave up on {server} after {waited_s:.0f} s of retries. "
                "Check the address, the network and the server, then run again."
            )
        time.sleep(min(left_s, pause_s * (0.5 + _jitter())))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def _jitter() -> float:
    """Return 0 to 0.5, so that ranks do not retry at once. The user's generators are left alone."""
    return os.urandom(1)[0] / 512


def asked_wait_s(headers: Mapping[str, str]) -> float:
    """Return how many seconds a response's headers ask the client to wait, or 0.

    >>> asked_wait_s({"Retry-After": "7"}), asked_wait_s({"RateLimit": '"api";r=0;t=55'})
    (7.0, 55.0)
    >>> now, then = "Sun, 06 Nov 1994 08:49:37 GMT", "Sun, 06 Nov 1994 08:50:00 GMT"
    >>> asked_wait_s({"date": now, "retry-after": then}), asked_wait_s({"Retry-After": "soon"})
    (23.0, 0.0)
    """
    named = {name.lower(): value.strip() for name, value in headers.items()}
    after = named.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", after):
        return float(after)
    with contextlib.suppress(ValueError, OverflowError):
        if then := parsedate_tz(after):
            now = parsedate_tz(named.get("date", ""))  # The server's clock may not be ours.
            return max(0.0, float(mktime_tz(then) - (mktime_tz(now) if now else time.time())))
    used_up = re.findall(r";\s*r=0\s*;\s*t=(\d+)", named.get("ratelimit", ""))
    return max(map(float, used_up), default=0.0)


def _wait_as_asked(wait_s: float, server: str) -> None:
    now = time.monotonic()
    if now >= _quiet_until.get(server, now):  # Only the first thread to wait gives a notice.
        _quiet_until[server] = now + wait_s
        notify(f"{server} is limiting requests. Waiting {wait_s:.0f} s, as it asks.")
    until = now + wait_s + _jitter()
    while (left_s := until - time.monotonic()) > 0 and not is_exiting():
        time.sleep(min(left_s, 0.5))


def is_transient(status: int) -> bool:
    """Say whether a request that got this HTTP status is worth repeating."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def check_status(status: int, headers: Mapping[str, str]) -> None:
    """Raise the `RequestError` that an HTTP status stands for, unless it is a success."""
    if status in (200, 206):
        return
    if status == 416:
        raise ChangedError
    if is_transient(status):
        raise TransientError(f"the server answered {status}", headers)
    if status in (404, 410):
        raise MissingError
    if status in (401, 403):
        raise DeniedError(
            f"the server denied access ({status}). Check the URL's credentials, and whether its "
            "signature has expired."
        )
    raise RequestError(f"the server answered {status}. Check the URL.")


def connection_failure(error: BaseException) -> RequestError:
    """Describe a failed connection without quoting the exception."""
    cause: BaseException | None = error
    for _ in range(16):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return RequestError(
                "the server's certificate is not trusted. Check the address, or name your "
                "authority's certificate in SSL_CERT_FILE (for S3, AWS_CA_BUNDLE)."
            )
        if isinstance(cause, TimeoutError):
            return NoAnswerError("the server did not answer in time")
        if isinstance(cause, socket.gaierror):
            return NoAnswerError("the server's name was not found")
        if isinstance(cause, ConnectionError) and cause.errno:
            return NoAnswerError(os.strerror(cause.errno).lower())
        cause = cause and (cause.__cause__ or cause.__context__)
    return NoAnswerError(f"the connection failed ({type(error).__name__})")
