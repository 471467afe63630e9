"""Environment variables, for a process that runs several jobs at once.

Each job has its own variables, but torch's agent and Ray only read `os.environ`. So we replace
`os.environ` while they start, under a lock that keeps one job from seeing another's variables.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

_LOCK = threading.Lock()


def snapshot() -> dict[str, str]:
    with _LOCK:
        return dict(os.environ)


@contextlib.contextmanager
def replaced(variables: Mapping[str, str]) -> Iterator[None]:
    """Make these the only variables of this process during the block."""
    with _LOCK:
        saved = dict(os.environ)
        _set_exactly(variables)
        try:
            yield
        finally:
            _set_exactly(saved)


def thread_count(variables: Mapping[str, str]) -> dict[str, str]:
    """Return OMP_NUM_THREADS for a rank: the user's value, or 1.

    Unlike torchrun, we set it for a single rank too, because the thread count changes the bits.
    """
    return {"OMP_NUM_THREADS": variables.get("OMP_NUM_THREADS") or "1"}


def _set_exactly(variables: Mapping[str, str]) -> None:
    # Only what differs is touched: other threads may be reading the rest.
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())
