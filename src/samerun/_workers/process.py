"""What belongs to one process alone: whether it is a worker, its pid and its file descriptors."""

from __future__ import annotations

import contextlib
import os
import re
import resource
from collections.abc import Iterator

# A worker imports the user's modules, which runs their top-level code once more. That code must
# neither start workers of its own nor take a rank's place in the job.
is_worker = False

_FIRST_DESCRIPTOR = 331  # a number that no setting is likely to equal
_STORES_A_HANDLE = re.compile(
    rb"(\w+)(?:\[.*\])?(?: *:[^=\n]+)? *= *"
    rb"(?:os\.(?:open|dup|memfd_create|getpid)\(|[\w.]+\.fileno\(\))"
)
_descriptors: set[int] = set()


@contextlib.contextmanager
def noting_descriptors() -> Iterator[None]:
    """Make the descriptors that are opened in the block known to `is_own`.

    A descriptor is a plain `int`, and `SCALE = 3` must not pass for one. So the low numbers are
    kept busy meanwhile.
    """
    with contextlib.ExitStack() as fillers:
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] not in range(2 * _FIRST_DESCRIPTOR):
            filler = 0
            while filler < _FIRST_DESCRIPTOR - 1:
                filler = os.open(os.devnull, os.O_RDONLY)
                fillers.callback(os.close, filler)
        before = _open_descriptors()
        yield
        _descriptors.update(fd for fd in _open_descriptors() - before if fd >= _FIRST_DESCRIPTOR)


def is_own(mine: object, parents: object) -> bool:
    """Tell whether two numbers or texts differ only by the process that they were made in."""
    if type(mine) is int and mine in _descriptors:
        return True
    return str(mine).replace(str(os.getpid()), str(os.getppid())) == str(parents)


def handle_names(source: bytes) -> set[str]:
    """Return the names under which this code keeps a descriptor or a pid, perhaps on first use."""
    return {name.decode() for name in _STORES_A_HANDLE.findall(source)}


def _open_descriptors() -> set[int]:
    # The listing includes its own descriptor, which is closed by now.
    return {int(fd) for fd in os.listdir("/dev/fd") if os.path.lexists(f"/dev/fd/{fd}")}
