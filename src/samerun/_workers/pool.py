"""Worker processes, seen from the training process.

Tasks go to the workers round-robin and results are taken in the same order, so timing cannot
reorder them. Tasks and results lie in shared memory and only a byte or two crosses a socket, so
neither side can block the other. A task is a pure function, so a dead worker's tasks are simply
sent again.
"""

from __future__ import annotations

import contextlib
import errno
import io
import json
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from samerun._errors import SampleError, name_samples
from samerun._storage.limits import open_files_advice
from samerun._workers import batch_pickling, user_warnings
from samerun._workers.shared_memory import SharedBuffer, copy_out
from samerun._workers.worker import REQUEST, Failure, R, T, Task, Work, dump_work

_TASKS_PER_WORKER = 3
# Arrays this large stay in shared memory until the user lets go of them, while there are buffers to
# spare. Otherwise they are copied out, so a user can keep any number of batches.
_ZERO_COPY_BYTES = 1 << 20
_SPARE_BUFFERS = 3
_MOST_DEATHS = 3
LONG_WAIT_S = 120.0

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from samerun._workers.worker import main; main(*map(int, sys.argv[2:]))"
)


@dataclass(eq=False)
class _Submission:
    task: Task
    worker: _Worker
    buffer: int
    deaths: int = 0
    outcome: Any = None  # the result or an exception, once the task is done
    warnings: Sequence[str] = ()


class Pool(Generic[T, R]):
    """`size` processes that each call `work`, whose results must not be None."""

    def __init__(self, work: Work[T, R], size: int) -> None:
        self._pid = os.getpid()
        self._workers: deque[_Worker] = deque()  # The first is next in turn.
        self.close = weakref.finalize(self, _stop_all, self._workers, self._pid)
        self._warnings: set[str] = set()
        try:
            payload = dump_work(work)
            for _ in range(size):
                self._workers.append(_Worker(payload))
        except BaseException as error:
            self._close_after(error)
            raise

    @property
    def has_warned(self) -> bool:
        return bool(self._warnings)

    @property
    def is_open(self) -> bool:
        """False after `close`, and in a forked child."""
        return self.close.alive and os.getpid() == self._pid

    def run(self, tasks: Iterable[T]) -> Iterator[R]:
        """Yield each task's result, in order, working ahead. It can be abandoned at any point."""
        failures: list[Exception] = []
        tasks = _until_failure(tasks, failures)
        submitted: deque[_Submission] = deque()
        while True:
            if not self.is_open:
                raise RuntimeError(
                    "The loader's workers were closed in the middle of this loop. Start a new loop."
                )
            try:
                self._submit(tasks, submitted)
                if not submitted:
                    break
                oldest = submitted.popleft()
                while oldest.outcome is None:
                    oldest.worker.collect()
                self._submit(tasks, submitted)
            except BaseException as error:
                # An interrupt can come between a request and its reply. Start clean next time.
                self._close_after(error)
                raise
            if isinstance(oldest.outcome, Exception):
                raise oldest.outcome
            for message in oldest.warnings:
                if message not in self._warnings:
                    self._warnings.add(message)
                    user_warnings.warn(message)
            yield oldest.outcome
        if failures:
            raise failures.pop()

    def _submit(self, tasks: Iterator[T], submitted: deque[_Submission]) -> None:
        while len(submitted) < _TASKS_PER_WORKER * len(self._workers):
            if (task := next(tasks, None)) is None:
                return
            submitted.append(self._workers[0].submit(task))
            self._workers.rotate(-1)

    def _close_after(self, error: BaseException) -> None:
        self.close()
        if advice := open_files_advice(error):
            # The error is not chained, since the file that it names is not to blame.
            message = f"Too many open files: each worker takes about 14 file descriptors.{advice}"
            raise OSError(errno.EMFILE, message) from None


def _until_failure(tasks: Iterable[T], failures: list[Exception]) -> Iterator[T]:
    """Defer an error from `tasks` until earlier results are yielded, as happens without workers."""
    try:
        yield from tasks
    except Exception as error:
        failures.append(error)


def _stop_all(workers: deque[_Worker], pid: int) -> None:
    if os.getpid() == pid:  # A forked child must leave its parent's workers alone.
        while workers:
            workers.pop().stop()


class _Worker:
    """One worker process, which is restarted if it dies."""

    def __init__(self, payload: SharedBuffer) -> None:
        self._payload = payload
        self._buffers = [SharedBuffer() for _ in range(_TASKS_PER_WORKER + _SPARE_BUFFERS)]
        self._free = list(range(len(self._buffers)))
        self._queue: deque[_Submission] = deque()
        self._start()

    def submit(self, task: Task) -> _Submission:
        while len(self._queue) >= _TASKS_PER_WORKER:
            self.collect()  # These tasks belong to another loop, which may have been abandoned.
        submission = _Submission(task, self, self._free.pop())
        self._queue.append(submission)
        self._send(submission)
        return submission

    def collect(self) -> None:
        """Wait until the oldest task has an outcome, or the process has been replaced."""
        if not self._wait():
            self._replace()
            return
        oldest = self._queue.popleft()
        memory, (stream, *views) = self._buffers[oldest.buffer].read()
        has_spare = len(self._free) + len(self._queue) >= _TASKS_PER_WORKER
        arrays = [v if has_spare and len(v) >= _ZERO_COPY_BYTES else copy_out(v) for v in views]
        reply = batch_pickling.loads([stream, *arrays])
        oldest.outcome, oldest.warnings = (reply.error(), ()) if type(reply) is Failure else reply
        if any(isinstance(array, memoryview) for array in arrays):
            weakref.finalize(memory, self._free.append, oldest.buffer).atexit = False
        else:
            self._free.append(oldest.buffer)

    def stop(self) -> int:
        """Return the killed process's exit code."""
        self._process.kill()
        code = self._process.wait()
        self._channel.close()
        self._lifeline.close()
        self._queue.clear()
        return code

    def _start(self) -> None:
        self._channel, channel = socket.socketpair()
        lifeline, ours = os.pipe()  # The worker dies when our end closes.
        self._lifeline = io.FileIO(ours, "w")  # safe to close twice, as after a failed restart
        fds = [lifeline, channel.fileno(), self._payload.fd, *(each.fd for each in self._buffers)]
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        # The order of a set of text must not depend on which worker, of which rank, reads a sample.
        seed = os.environ.get("PYTHONHASHSEED", "")
        channel.setblocking(True)  # whatever socket.setdefaulttimeout() says
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-uPc", _PROGRAM, path, *map(str, [os.getpid(), *fds])],
                stdin=subprocess.DEVNULL,
                env={**os.environ, "PYTHONHASHSEED": "0" if seed in ("", "random") else seed},
                pass_fds=fds,
                # Ctrl-C and a launcher's SIGTERM go to the group, and are the parent's to act on.
                process_group=0,
            )
        except BaseException:
            self._channel.close()
            self._lifeline.close()
            raise
        finally:
            channel.close()
            os.close(lifeline)
        self._poll = select.poll()
        self._poll.register(self._channel, select.POLLIN)

    def _send(self, submission: _Submission) -> None:
        self._buffers[submission.buffer].write([pickle.dumps(submission.task)])
        with contextlib.suppress(ConnectionError):  # `collect` will find the worker dead.
            self._channel.send(REQUEST.pack(submission.buffer, submission.deaths > 0))

    def _wait(self) -> bool:
        """Return True once the oldest task is done, or False if the process has died."""
        since, warned = time.monotonic(), False
        while not self._poll.poll(500):
            if self._process.poll() is not None:
                return False
            if not warned and time.monotonic() - since > LONG_WAIT_S:
                warned, ids = True, self._queue[0].task.ids.tolist()
                warnings.warn(
                    f"Still waiting after {LONG_WAIT_S:.0f} s for the loader worker with pid "
                    f"{self._process.pid} to read {name_samples(ids)}. "
                    "If it is stuck, killing it makes a new worker try again.",
                    stacklevel=2,
                )
        try:
            return bool(self._channel.recv(1))
        except ConnectionError:
            return False

    def _replace(self) -> None:
        """Restart the process and resend its tasks. A task that keeps killing workers fails."""
        oldest, *others = self._queue
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # The process may be exiting, with an exit code worth reporting.
        pid, cause = self._process.pid, _describe_exit(self.stop())
        oldest.deaths += 1
        ids = oldest.task.ids.tolist()
        if oldest.deaths == _MOST_DEATHS:
            noted = self._buffers[oldest.buffer].noted_sample()
            is_known = noted >= 0 and noted in ids
            last = f", last at sample {noted}" if is_known else ""
            oldest.outcome = SampleError(
                f"A loader worker died {_MOST_DEATHS} times on {name_samples(ids)}{last} "
                f"({cause}). Look for a crash in native code or a lack of memory there; with "
                "workers=0 the same code runs in this process, under your debugger.",
                [noted] if is_known else ids,
            )
            self._free.append(oldest.buffer)
        self._start()
        self._queue.extend([oldest, *others] if oldest.outcome is None else others)
        for unfinished in self._queue:
            self._send(unfinished)
        if oldest.outcome is None:
            warnings.warn(
                f"The loader worker with pid {pid} died ({cause}). A new worker is redoing its "
                f"work, from {name_samples(ids)}; the batches stay the same.",
                stacklevel=2,
            )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    names = {int(known): known.name for known in signal.Signals}
    hint = ", which the kernel also sends when memory runs out" if code == -signal.SIGKILL else ""
    return f"killed by {names.get(-code, f'signal {-code}')}{hint}"
