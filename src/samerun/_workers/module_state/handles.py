"""Recognising file descriptors and pids among a worker's variables.

They are plain numbers that belong to one process, so the training process's must not replace them.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterator

_FIRST_DESCRIPTOR = 331  # a number that no setting is likely to equal
_STORES_A_HANDLE = re.compile(
    rb"(\w+)(?:\[.*\])?(?: *:[^=\n]+)? *= *"
    rb"(?:os\.(?:open|dup|memfd_create|getpid)\(|[\w.]+\.fileno\(\))"
)
_descriptors: set[int] = set()


@contextlib.contextmanager
def noting_descriptors() -> Iterator[None]:
    """Make the descriptors that are opened in the block known to `is_own`.

    `SCALE = 3` must not pass for a descriptor, so the low numbers are kept occupied meanwhile.
    """
    with contextlib.ExitStack() as occupied:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY or limit >= 2 * _FIRST_DESCRIPTOR:
            fd = 0
            while fd < _FIRST_DESCRIPTOR - 1:
                fd = os.open(os.devnull, os.O_RDONLY)
                occupied.callback(os.close, fd)
        before = _open_descriptors()
        yield
        _descriptors.update(fd for fd in _open_descriptors() - before if fd >= _FIRST_DESCRIPTOR)


def is_own(mine: object, parents: object) -> bool:
    """Say whether a worker's number or text differs from its parent's only by being a handle."""
    if type(mine) is int and mine in _descriptors:
        return True
    return str(mine).replace(str(os.getpid()), str(os.getppid())) == str(parents)


def handle_names(source: bytes) -> set[str]:
    """Return the names under which this code keeps a descriptor or a pid, perhaps on first use."""
    return {name.decode() for name in _STORES_A_HANDLE.findall(source)}


def _open_descriptors() -> set[int]:
    # The listing includes its own descriptor, which is closed by now.
    return {int(fd) for fd in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{fd}")}
