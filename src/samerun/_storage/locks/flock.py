"""The kernel's locks on files, which die with their holder. Other hosts may not see them."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterator

from samerun._notices import Wait
from samerun._storage.network_fs import is_at, is_gone, revalidate

FIRST_NOTICE_S = 120.0
_MOST_OPENINGS = 8


@contextlib.contextmanager
def locked(path: str, what: str, *, remove_after: bool = False) -> Iterator[int]:
    """Create and lock a file, and yield its descriptor. A long wait's notice names `what`."""
    is_ours = False
    while not is_ours:
        fd = _open_or_create(path)
        try:
            wait_for_turn(functools.partial(try_lock, fd), what)
            # The last holder has renamed or removed the file, unless it was killed.
            if is_ours := is_at(fd, path):
                yield fd
        finally:
            if is_ours and remove_after:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            release(fd)


def _open_or_create(path: str) -> int:
    # Other hosts may remove the file just after this one has looked it up, time after time.
    for _ in range(_MOST_OPENINGS):
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            if not is_gone(error):
                raise
            revalidate(path)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def wait_for_turn(try_to_acquire: Callable[[], bool], what: str) -> None:
    wait = Wait(FIRST_NOTICE_S)
    while not try_to_acquire():
        wait.remind("This process", f"another process to finish {what}")
        wait.sleep()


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


def remove_if_unlocked(path: str) -> bool:
    """Remove a file that no process has locked, and say whether it is gone."""
    with contextlib.suppress(FileNotFoundError):
        fd = os.open(path, os.O_RDWR)
        try:
            if not (try_lock(fd) and is_at(fd, path)):
                return False
            os.unlink(path)
        finally:
            release(fd)
    return True
