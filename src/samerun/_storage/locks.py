"""Half-written cache entries. Each is its own lock, which the kernel frees when a builder dies."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterator

_LONG_WAIT_S = 120.0


@contextlib.contextmanager
def locked_part(part: str, what: str) -> Iterator[int]:
    while True:
        fd = os.open(part, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            _wait_for_lock(fd, what)
            # Whoever held it before has renamed or removed it, unless they were killed.
            if _is_at(fd, part):
                yield fd
                return
        finally:
            release(fd)


def _wait_for_lock(fd: int, what: str) -> None:
    start, notice_s = time.monotonic(), _LONG_WAIT_S
    while not _try_lock(fd):
        waited_s = time.monotonic() - start
        if waited_s > notice_s:
            notice_s *= 4
            waiting = f"waited {waited_s:.0f} s for another process to finish {what}"
            print(f"samerun: {waiting}.", file=sys.stderr, flush=True)
        time.sleep(min(0.05, 0.001 + waited_s / 20))


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def release(fd: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough while a forked child has a copy.
    os.close(fd)


def _is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def remove_if_abandoned(part: str) -> bool:
    try:
        fd = os.open(part, os.O_RDWR)
    except FileNotFoundError:
        return True
    try:
        if is_abandoned := _try_lock(fd) and _is_at(fd, part):
            os.unlink(part)
        return is_abandoned
    finally:
        release(fd)
