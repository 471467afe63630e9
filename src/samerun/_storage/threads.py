"""Reading and decoding on several threads."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_REQUESTS_AT_ONCE = 8
_MOST_DECODERS = 4
_EXIT_WAIT_S = 3.0
_NAME = "samerun-read"

_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_exiting = threading.Event()
is_exiting = _exiting.is_set


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. Unlike with an executor, Ctrl-C then does not wait for a server."""
    thread = threading.Thread(target=work, name=_NAME, daemon=True)
    thread.start()
    _started.add(thread)
    return thread


@atexit.register
def _let_threads_finish() -> None:
    # A thread that comes back from Arrow's C++ after Python has shut down aborts the process.
    _exiting.set()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in list(_started):
        thread.join(max(0.0, deadline - time.monotonic()))


def lock_of_process() -> Callable[[], AbstractContextManager[object]]:
    """Return a getter of a reentrant lock. A forked child gets a new one, which nobody holds."""
    lock = threading.RLock()

    def renew() -> None:
        nonlocal lock
        lock = threading.RLock()

    os.register_at_fork(after_in_child=renew)
    return lambda: lock


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def thread_count(is_local: bool) -> int:
    return min(core_count(), _MOST_DECODERS) if is_local else _REQUESTS_AT_ONCE


def has_spare_core() -> bool:
    """Return whether there are more cores than threads from `start_thread`."""
    return sum(thread.name == _NAME for thread in threading.enumerate()) < core_count()


@functools.cache
def decoding_semaphore(threads: int) -> threading.Semaphore:
    """Return the semaphore that limits how many blocks this process decodes at once."""
    return threading.Semaphore(threads)


os.register_at_fork(after_in_child=decoding_semaphore.cache_clear)


def map_in_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return the results in order, or raise the error of the first item that failed."""
    if threads < 2 or len(items) < 2 or is_exiting():
        return list(map(function, items))
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                if is_exiting():
                    raise InterruptedError("Python is exiting.")
                results[number] = function(items[number])
            except BaseException as error:
                errors[number] = error

    try:
        for thread in [start_thread(work) for _ in range(min(threads, len(items)))]:
            thread.join()
    except BaseException as interrupt:
        errors[-1] = interrupt  # The threads take no more items.
        raise
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]
