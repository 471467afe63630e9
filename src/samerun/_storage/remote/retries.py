"""How a request can fail, and how long it is repeated.

Libraries put signed URLs and keys in their exceptions. So stores turn those into a `RequestError`
in our own words, and the `ReadError` made of it has no exception chained to it.
"""

from __future__ import annotations

import os
import socket
import ssl
import time
from collections.abc import Callable
from typing import TypeVar

from samerun._storage.file import ReadError
from samerun._storage.threads import is_exiting

T = TypeVar("T")

CONNECT_TIMEOUT_S = 5.0
READ_TIMEOUT_S = 15.0
"""The longest silence within an answer."""
PATIENCE_S = 60.0
FIRST_CONTACT_S = 2.0
"""The patience with a server that has never answered, whose address is probably wrong."""
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 4.0

_have_answered: set[str] = set()


class RequestError(Exception):
    """Repeating the request would not help. The text gives the cause and the way out.

    It is no OSError, which the cache would take for a fault of its own disk.
    """


class MissingError(RequestError):
    """There is no such object."""


class DeniedError(RequestError):
    """The credentials, or the lack of them, were refused."""


class ChangedError(RequestError):
    """The object is not the version that was listed."""


class BusyError(RequestError):
    """The server answered badly, and may do better. The text gives only the cause."""


class NoAnswerError(BusyError):
    """The connection failed."""


def with_retries(request: Callable[[], T], what: str, server: str, *, is_known: bool = False) -> T:
    """Return the request's result, or raise `ReadError`. A `ChangedError` passes through.

    `what` follows "Cannot". `is_known` says that the server has answered, if only another process.
    """
    first_failure, pause_s = None, _FIRST_PAUSE_S
    while True:
        try:
            result = request()
        except ChangedError:
            raise
        except RequestError as error:
            kind, cause = type(error), str(error)
        else:
            _have_answered.add(server)
            return result
        if not issubclass(kind, BusyError):
            raise ReadError(f"Cannot {what}: {cause}")
        is_known = is_known or kind is not NoAnswerError or server in _have_answered
        first_failure = first_failure or time.monotonic()
        waited_s = time.monotonic() - first_failure
        left_s = (PATIENCE_S if is_known else FIRST_CONTACT_S) - waited_s
        if left_s <= 0 or is_exiting():
            raise ReadError(
                f"Cannot {what}: {cause}. Gave up on {server} after {waited_s:.0f} s of retries. "
                "Check the address, the network and the server, then run again."
            )
        # Ranks must not all return at once. The jitter leaves the user's generators alone.
        time.sleep(min(left_s, pause_s * (0.5 + os.urandom(1)[0] / 512)))
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def is_passing(status: int) -> bool:
    """Say whether an HTTP status may be another next time."""
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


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


def check_length(data: bytes, expected: int) -> bytes:
    if len(data) != expected:
        raise BusyError(f"the server sent {len(data):,} bytes instead of {expected:,}")
    return data
