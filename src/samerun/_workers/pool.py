"""Worker processes, seen from the training process.

Jobs go round the workers in turn and results are taken in the same turn, so timing cannot reorder
them. Jobs and results lie in shared slots and only a byte or two crosses a socket, so neither side
can block the other. A job is a pure function, so a dead worker's jobs are simply sent again.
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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from samerun._errors import SampleError, name_samples
from samerun._storage.limits import open_files_advice
from samerun._workers import batch_pickling, pickling, user_warnings
from samerun._workers.shared_memory import SharedBuffer, copy_out
from samerun._workers.worker import REQUEST, Failure, Job, Noted, Work

_JOBS_PER_WORKER = 3
# Arrays this large stay in their slot until the user lets go of them, while there are slots to
# spare. Otherwise they are copied out, so a user can keep any number of batches.
_LENT_FROM_BYTES = 1 << 20
_SPARE_SLOTS = 3
_MOST_DEATHS = 3
_LONG_WAIT_S = 120.0

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from samerun._workers.worker import main; main(*map(int, sys.argv[2:]))"
)


@dataclass(eq=False)
class _Task:
    job: Job
    worker: _Worker
    slot: int
    deaths: int = 0
    outcome: Any = None  # a result, which is never None, or an exception


class Pool:
    def __init__(self, work: Work, size: int) -> None:
        self._owner = os.getpid()
        self._workers: list[_Worker] = []
        self._turn = 0
        self.close = weakref.finalize(self, _stop_all, self._workers, self._owner)
        self._warnings: set[str] = set()
        try:
            payload = pickling.ship(work)
            for _ in range(size):
                self._workers.append(_Worker(payload))
        except BaseException as error:
            self.close()
            _raise_if_out_of_descriptors(error)
            raise

    @property
    def has_warned(self) -> bool:
        """Whether a worker has found fault with the user's code."""
        return bool(self._warnings)

    @property
    def is_open(self) -> bool:
        return self.close.alive and os.getpid() == self._owner

    def run(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """Yield each job's result, in order, working ahead. It can be abandoned at any point."""
        failures: list[Exception] = []
        jobs = _until_failure(jobs, failures)
        tasks: deque[_Task] = deque()
        while True:
            if not self.is_open:
                raise RuntimeError(
                    "The loader's workers were closed in the middle of this loop. Start a new loop."
                )
            try:
                self._submit(jobs, tasks)
                if not tasks:
                    break
                task = tasks.popleft()
                while task.outcome is None:
                    task.worker.collect()
                self._submit(jobs, tasks)
            except BaseException as error:
                # An interrupt can come between the halves of an exchange. Start clean next time.
                self.close()
                _raise_if_out_of_descriptors(error)
                raise
            if isinstance(task.outcome, Exception):
                raise task.outcome
            yield self._warn_of(task.outcome) if type(task.outcome) is Noted else task.outcome
        if failures:
            raise failures.pop()

    def _warn_of(self, noted: Noted) -> Any:
        for message in noted.warnings:
            if message not in self._warnings:
                self._warnings.add(message)
                user_warnings.warn(message)
        return noted.result

    def _submit(self, jobs: Iterator[Job], tasks: deque[_Task]) -> None:
        while (
            len(tasks) < _JOBS_PER_WORKER * len(self._workers)
            and (job := next(jobs, None)) is not None
        ):
            tasks.append(self._workers[self._turn].submit(job))
            self._turn = (self._turn + 1) % len(self._workers)


def _raise_if_out_of_descriptors(error: BaseException) -> None:
    if advice := open_files_advice(error):
        # The file that the error names was only the next in line.
        message = f"Too many open files: each worker takes about 14 file descriptors.{advice}"
        raise OSError(errno.EMFILE, message) from None


def _until_failure(jobs: Iterable[Job], failures: list[Exception]) -> Iterator[Job]:
    """Hold back an error in making a job, so that it comes in its turn, as without workers."""
    try:
        yield from jobs
    except Exception as error:
        failures.append(error)


def _stop_all(workers: list[_Worker], owner: int) -> None:
    if os.getpid() == owner:
        while workers:
            workers.pop().stop()


class _Worker:
    """One process, and its replacements."""

    def __init__(self, payload: SharedBuffer) -> None:
        self._payload = payload
        self._slots = [SharedBuffer() for _ in range(_JOBS_PER_WORKER + _SPARE_SLOTS)]
        self._free = list(range(len(self._slots)))
        self._tasks: deque[_Task] = deque()
        self._start()

    def submit(self, job: Job) -> _Task:
        while len(self._tasks) >= _JOBS_PER_WORKER:
            self.collect()  # left by another loop, which may or may not come back for it
        task = _Task(job, self, self._free.pop())
        self._tasks.append(task)
        self._send(task)
        return task

    def collect(self) -> None:
        """Wait until the oldest task has an outcome, or the process has been replaced."""
        if not self._wait():
            self._replace()
            return
        task = self._tasks.popleft()
        owner, views = self._slots[task.slot].read()
        lend = len(self._free) + len(self._tasks) >= _JOBS_PER_WORKER
        arrays = [v if lend and len(v) >= _LENT_FROM_BYTES else copy_out(v) for v in views[1:]]
        result = batch_pickling.loads([views[0], *arrays])
        task.outcome = result.error() if isinstance(result, Failure) else result
        if any(isinstance(array, memoryview) for array in arrays):
            weakref.finalize(owner, self._free.append, task.slot).atexit = False
        else:
            self._free.append(task.slot)

    def stop(self) -> int:
        self._process.kill()
        code = self._process.wait()
        self._channel.close()
        self._lifeline.close()
        self._tasks.clear()
        return code

    def _start(self) -> None:
        self._channel, channel = socket.socketpair()
        lifeline, ours = os.pipe()
        self._lifeline = io.FileIO(ours, "w")  # safe to close twice, as after a failed restart
        fds = [lifeline, channel.fileno(), self._payload.fd, *(slot.fd for slot in self._slots)]
        path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
        channel.setblocking(True)  # whatever socket.setdefaulttimeout() says
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-uPc", _PROGRAM, path, *map(str, [os.getpid(), *fds])],
                stdin=subprocess.DEVNULL,
                env=_environment(),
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

    def _send(self, task: _Task) -> None:
        self._slots[task.slot].write([pickle.dumps(task.job)])
        with contextlib.suppress(ConnectionError):  # `collect` will find it dead
            self._channel.send(REQUEST.pack(task.slot, task.deaths > 0))

    def _wait(self) -> bool:
        """Return True once the oldest task is done, or False if the process has died."""
        since, warned = time.monotonic(), False
        while not self._poll.poll(500):
            if self._process.poll() is not None:
                return False
            if not warned and time.monotonic() - since > _LONG_WAIT_S:
                warned = True
                warnings.warn(
                    f"Still waiting after {_LONG_WAIT_S:.0f} s for the loader worker with pid "
                    f"{self._process.pid} to read {name_samples(self._tasks[0].job.ids.tolist())}. "
                    "If it is stuck, killing it makes a new worker try again.",
                    stacklevel=2,
                )
        try:
            return bool(self._channel.recv(1))
        except ConnectionError:
            return False

    def _replace(self) -> None:
        task, *others = self._tasks
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)  # it may be on its way out, with an exit code worth reporting
        pid, cause = self._process.pid, _describe_exit(self.stop())
        task.deaths += 1
        ids = task.job.ids.tolist()
        if task.deaths == _MOST_DEATHS:
            noted = self._slots[task.slot].noted_sample()
            last = f", last at sample {noted}" if noted in ids else ""
            task.outcome = SampleError(
                f"A loader worker died {task.deaths} times on {name_samples(ids)}{last} ({cause}). "
                "Look for a crash in native code or a lack of memory there; with workers=0 the "
                "same code runs in this process, under your debugger.",
                [i for i in ids if i == noted][:1] or ids,
            )
            self._free.append(task.slot)
        self._start()
        self._tasks.extend(others if task.outcome is not None else [task, *others])
        for unfinished in self._tasks:
            self._send(unfinished)
        if task.outcome is None:
            warnings.warn(
                f"The loader worker with pid {pid} died ({cause}). A new worker is redoing its "
                f"work, from {name_samples(ids)}; the batches stay the same.",
                stacklevel=2,
            )


def _environment() -> dict[str, str]:
    # The order of a set of text must not depend on which worker, of which rank, reads a sample.
    seed = os.environ.get("PYTHONHASHSEED", "")
    return {**os.environ, "PYTHONHASHSEED": "0" if seed in ("", "random") else seed}


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    names = {int(known): known.name for known in signal.Signals}
    hint = ", which the kernel also sends when memory runs out" if code == -signal.SIGKILL else ""
    return f"killed by {names.get(-code, f'signal {-code}')}{hint}"
