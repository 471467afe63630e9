"""The program that a worker process runs: take a task from a buffer, leave its result there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import signal
import sys
import threading
import time

from samerun._errors import SampleError, name_samples
from samerun._workers import batch_pickling, process, user_warnings
from samerun._workers.batch_pickling import Buffers
from samerun._workers.messages import REQUEST, Failure, Task, Warned, Work, load_work
from samerun._workers.shared_memory import SharedBuffer


def main(parent: int, lifeline: int, channel: int, payload: int, *buffer_fds: int) -> None:
    """Serve requests until the channel closes. `parent` is a pid, and the rest are descriptors."""
    process.is_worker = True
    for fd in (lifeline, channel, payload, *buffer_fds):
        os.set_inheritable(fd, False)
    _die_with(parent, lifeline)
    buffers = [SharedBuffer(fd) for fd in buffer_fds]
    for buffer in buffers:
        buffer.map()
    work: Work[Task, object] | Failure
    try:
        work = load_work(SharedBuffer(payload))
    except Exception as error:
        message = (
            f"A worker process could not rebuild the data set ({type(error).__name__}: {error}). "
            "Its classes and functions must be importable or picklable; or pass workers=0."
        )
        work = Failure.of(error, message, ())
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    with contextlib.suppress(ConnectionError):
        while request := os.read(channel, REQUEST.size):
            number, is_traced = REQUEST.unpack(request)
            buffer = buffers[number]
            if isinstance(work, Failure):
                buffer.write(batch_pickling.dumps(work))
            else:
                buffer.write(_reply(work, buffer, is_traced))
            os.write(channel, b"\0")


def _reply(work: Work[Task, object], buffer: SharedBuffer, is_traced: bool) -> Buffers:
    """Do the task that is in the buffer, and return the pickled reply."""
    _, [pickled] = buffer.read()
    task: Task = pickle.loads(pickled)
    ids = tuple(task.ids.tolist())
    try:
        result = work(task, buffer.note_sample if is_traced else None)
    except SampleError as error:
        return batch_pickling.dumps(Failure.of(error.__cause__ or error, str(error), error.ids))
    except Exception as error:
        message = f"Reading {name_samples(ids)} failed: {type(error).__name__}: {error}"
        return batch_pickling.dumps(Failure.of(error, message, ids))
    try:
        warnings = user_warnings.take()
        return batch_pickling.dumps(Warned(result, warnings) if warnings else result)
    except Exception as error:
        message = (
            f"The batch of {name_samples(ids)} cannot be sent back from its worker process "
            f"({type(error).__name__}: {error}). Return values that pickle, or pass workers=0."
        )
        return batch_pickling.dumps(Failure.of(error, message, ids))


def _die_with(parent: int, lifeline: int) -> None:
    """End this process when the training process ends, however it does."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel kills us when the pipe closes, even in C code that holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    # The pipe stays open while a fork of the parent lives, so watch the parent itself as well.
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, name="samerun-watch-parent", daemon=True).start()
