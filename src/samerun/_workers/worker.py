"""The program that a worker process runs, and the messages that it exchanges with its `Pool`.

1. Once, in memory that all workers share: the `Work`, and the global state that it may read.
2. For each task: the pickled `Task` in one of the worker's buffers, and a `REQUEST` on its socket.
3. In that buffer: the result with its warnings, or a `Failure`. A byte on the socket announces it.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import io
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from samerun._errors import SampleError, name_samples
from samerun._order.seeds import Ids
from samerun._storage.limits import open_files_advice
from samerun._workers import batch_pickling, module_state, pickling, process, user_warnings
from samerun._workers.batch_pickling import Buffers
from samerun._workers.shared_memory import SharedBuffer

REQUEST = struct.Struct("<B?")
"""A buffer's number, and whether to record each sample's id in it before working on that sample."""


class Task(Protocol):
    """Anything that pickles, and names the samples that it is about."""

    @property
    def ids(self) -> Ids: ...


T = TypeVar("T", bound=Task)
R = TypeVar("R")
Work = Callable[[T, Callable[[int], None] | None], R]
"""Runs a task. The optional callback must be called with each sample's id before that sample."""


class Failure(NamedTuple):
    """An exception on its way from a worker to the training process."""

    message: str
    ids: tuple[int, ...]
    traceback: str
    cause: list[bytes]
    """The user's exception. It is pickled separately, since pickling or loading may fail."""

    @classmethod
    def of(cls, error: BaseException, message: str, ids: tuple[int, ...]) -> Failure:
        if "ulimit -n" not in message:
            message += open_files_advice(error)
        cause = []
        if not isinstance(error, SampleError):
            with contextlib.suppress(Exception):
                cause = list(map(bytes, batch_pickling.dumps(error)))
        return cls(message, ids, "".join(traceback.format_exception(error)).rstrip(), cause)

    def error(self) -> SampleError:
        error = SampleError(f"{self.message}\n\nIn the worker process:\n{self.traceback}", self.ids)
        with contextlib.suppress(Exception):
            error.__cause__ = batch_pickling.loads(self.cause)
        return error


def dump_work(work: Work[T, R]) -> SharedBuffer:
    """Return a buffer from which `_load_work` rebuilds `work` in any number of workers."""
    with contextlib.ExitStack() as cleanup:
        pickler = pickling.WorkPickler(cleanup)
        pickler.dump(sys.argv)  # First, for modules that parse it when they are imported.
        pickler.dump_or_explain(work)
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else "float32"
        variables = module_state.Packer(pickler)
        pickler.dump((dict(pickler.classes), variables.modules, variables.arrays, dtype))
    buffer = SharedBuffer()
    buffer.write(pickler.buffers())
    return buffer


def _load_work(buffer: SharedBuffer) -> Work[Task, object]:
    _, (stream, *buffers) = buffer.read(private=True)
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
    sys.argv = unpickler.load()
    with module_state.noting_descriptors():
        work: Work[Task, object] = unpickler.load()
        classes, modules, arrays, dtype = unpickler.load()
    batch_pickling.received_classes.update(classes)
    if dtype != "float32":
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, dtype))
    module_state.ImportHook(modules, arrays)
    return work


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
        work = _load_work(SharedBuffer(payload))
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
            buffers[number].write(_reply(work, buffers[number], is_traced))
            os.write(channel, b"\0")


def _reply(work: Work[Task, object] | Failure, buffer: SharedBuffer, is_traced: bool) -> Buffers:
    if isinstance(work, Failure):
        return batch_pickling.dumps(work)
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
        return batch_pickling.dumps((result, user_warnings.take()))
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
