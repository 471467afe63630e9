"""Half-written cache entries. Each is its own lock, which the kernel frees when a builder dies.

Other hosts may not see these locks. `claims` has one that they do.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import sys
import time
from collections.abc import Iterator

from samerun._storage.network_fs import revalidate

_LONG_WAIT_S = 120.0
_MOST_OPENINGS = 8


@contextlib.contextmanager
def locked_part(part: str, what: str) -> Iterator[int]:
    while True:
        fd = _open_or_make(part)
        try:
            for _ in pauses(what):
                if try_lock(fd):
                    break
            # Whoever held it before has renamed or removed it, unless they were killed.
            if is_at(fd, part):
                yield fd
                return
        finally:
            release(fd)


def _open_or_make(path: str) -> int:
    # Other hosts may remove the file just after this one has looked it up, time after time.
    for _ in range(_MOST_OPENINGS):
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            if not is_gone(error):
                raise
            revalidate(path)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def pauses(what: str) -> Iterator[None]:
    """Pace a loop that waits for another process, and say now and then what it waits for."""
    start, notice_s = time.monotonic(), _LONG_WAIT_S
    while True:
        yield
        waited_s = time.monotonic() - start
        if waited_s > notice_s:
            notice_s *= 4
            waiting = f"waited {waited_s:.0f} s for another process to finish {what}"
            print(f"samerun: {waiting}.", file=sys.stderr, flush=True)
        time.sleep(min(0.05 if waited_s < 10 else 0.25, 0.001 + waited_s / 20))


def try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def release(fd: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough while a forked child has a copy.
    os.close(fd)


def is_gone(error: OSError) -> bool:
    """Say whether a file is absent, or was removed by another host while this one had it."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError as error:
        if not is_gone(error):
            raise
        return False


def remove_if_abandoned(part: str) -> bool:
    try:
        fd = os.open(part, os.O_RDWR)
    except FileNotFoundError:
        return True
    try:
        if is_abandoned := try_lock(fd) and is_at(fd, part):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(part)
        return is_abandoned
    finally:
        release(fd)
