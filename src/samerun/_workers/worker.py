"""The program that a worker process runs: take a job from a slot, leave its batches there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from samerun._errors import SampleError, name_samples
from samerun._order.seeds import Ids
from samerun._storage.limits import open_files_advice
from samerun._workers import batch_pickling, pickling, process, user_warnings
from samerun._workers.shared_memory import SharedBuffer

# A slot's number, and whether to note each sample before working on it. The reply is one byte.
REQUEST = struct.Struct("<B?")


class Job(Protocol):
    """Anything that pickles, and names the samples that it is about."""

    @property
    def ids(self) -> Ids: ...


# Does a job. If it is given a function too, it tells that each id before working on it.
Work = Callable[[Any, Callable[[int], None] | None], Any]


class Failure(NamedTuple):
    """An exception on its way from a worker to the training process."""

    message: str
    ids: tuple[int, ...]
    traceback: str
    cause: list[bytes]  # the user's exception, pickled on its own since it may not survive that

    def error(self) -> SampleError:
        error = SampleError(f"{self.message}\n\nIn the worker process:\n{self.traceback}", self.ids)
        with contextlib.suppress(Exception):
            error.__cause__ = batch_pickling.loads(self.cause)
        return error


class Noted(NamedTuple):
    """A result, with warnings for the training process to give."""

    result: Any
    warnings: list[str]


def main(parent: int, lifeline: int, channel: int, payload: int, *slot_fds: int) -> None:
    process.is_worker = True
    for fd in (lifeline, channel, payload, *slot_fds):
        os.set_inheritable(fd, False)
    _die_with(parent, lifeline)
    slots = [SharedBuffer(fd) for fd in slot_fds]
    for slot in slots:
        slot.map()
    work: Work | Failure
    try:
        work = pickling.receive(SharedBuffer(payload))
    except Exception as error:
        message = (
            f"A worker process could not rebuild the data set ({type(error).__name__}: {error}). "
            "Its classes and functions must be importable or picklable; or pass workers=0."
        )
        work = _failure(message, (), error)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
    with contextlib.suppress(ConnectionError):
        while request := os.read(channel, REQUEST.size):
            number, traced = REQUEST.unpack(request)
            slot = slots[number]
            slot.write(
                batch_pickling.dumps(work) if isinstance(work, Failure) else _do(work, slot, traced)
            )
            os.write(channel, b"\0")


def _do(work: Work, slot: SharedBuffer, traced: bool) -> list[Any]:
    job: Job = pickle.loads(slot.read()[1][0])
    ids = tuple(job.ids.tolist())
    try:
        batches = work(job, slot.note_sample if traced else None)
    except SampleError as error:
        return batch_pickling.dumps(_failure(str(error), error.ids, error.__cause__ or error))
    except Exception as error:
        message = f"Reading {name_samples(ids)} failed: {type(error).__name__}: {error}"
        return batch_pickling.dumps(_failure(message, ids, error))
    try:
        messages = user_warnings.take()
        return batch_pickling.dumps(Noted(batches, messages) if messages else batches)
    except Exception as error:
        message = (
            f"The batch of {name_samples(ids)} cannot be sent back from its worker process "
            f"({type(error).__name__}: {error}). Return values that pickle, or pass workers=0."
        )
        return batch_pickling.dumps(_failure(message, ids, error))


def _failure(message: str, ids: tuple[int, ...], error: BaseException) -> Failure:
    cause = []
    if "ulimit -n" not in message:
        message += open_files_advice(error)
    with contextlib.suppress(Exception):
        cause = (
            [] if isinstance(error, SampleError) else list(map(bytes, batch_pickling.dumps(error)))
        )
    return Failure(message, ids, "".join(traceback.format_exception(error)).rstrip(), cause)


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
