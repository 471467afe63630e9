"""The thread on which a rank sends and adds changes, while it goes on with its next turn.

It has a process group of its own, and does its tasks in order. After a failure it does no more, and
each later task fails alike. So an error is raised where a round's outcome is needed, which is the
same place on all ranks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from samerun import _heartbeat
from samerun.torch._comm.communicator import Communicator

T = TypeVar("T")

_QUEUED_BYTES, _LEAST_QUEUED = 32 << 20, 2


def wait_for(task: futures.Future[T]) -> futures.Future[T]:
    """Wait, and tell the launcher so, which would otherwise take this rank for hung."""
    try:
        while not futures.wait([task], timeout=1).done:
            _heartbeat.wait_in("Replicas.train")
    finally:
        _heartbeat.wait_in(None)
    return task


class Exchange:
    """The constructor is a collective."""

    def __init__(self) -> None:
        self.comm = Communicator.of_all_ranks(own_group=True)
        self.failure: Exception | None = None
        self._thread = futures.ThreadPoolExecutor(1, "samerun-replicas")
        self._holding: deque[futures.Future[None]] = deque()  # the tasks that hold a change

    def submit(self, task: Callable[[], T]) -> futures.Future[T]:
        done = futures.Future[T]()

        def run() -> None:
            try:
                if self.failure is None:
                    done.set_result(task())
            except Exception as error:
                self.failure = error
            if self.failure is not None:
                done.set_exception(self.failure)

        if self.comm.size > 1:
            self._thread.submit(run)
        else:
            run()
        return done

    def submit_change(self, task: Callable[[], None], change_bytes: int) -> None:
        """Submit a task that holds a change, and wait if too many do."""
        self._holding.append(self.submit(task))
        if len(self._holding) > max(_LEAST_QUEUED, _QUEUED_BYTES // change_bytes):
            wait_for(self._holding.popleft())
        while self._holding and self._holding[0].done():
            self._holding.popleft()
