"""What the training process and its workers send each other.

1. Once, in memory that all workers share: the `Work`, and the global state that it may read.
2. For each task: the pickled `Task` in one of the worker's buffers, and a `REQUEST` on its socket.
3. In that same buffer: the result, `Warned` or a `Failure`. One byte on the socket announces it.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import pickle
import struct
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from samerun._errors import SampleError
from samerun._order.seeds import Ids
from samerun._storage.limits import open_files_advice
from samerun._workers import batch_pickling, pickling
from samerun._workers.module_state import transfer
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
"""Does a task. If it is given a function too, it calls that with each id before working on it."""


class Warned(NamedTuple):
    """A result, with warnings for the training process to give."""

    result: object
    warnings: list[str]


class Failure(NamedTuple):
    """An exception on its way from a worker to the training process."""

    message: str
    ids: tuple[int, ...]
    traceback: str
    cause: list[bytes]
    """The user's exception. It is pickled on its own, since it may not survive that."""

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
    """Return a buffer from which `load_work` rebuilds `work` in any number of workers."""
    with contextlib.ExitStack() as cleanup:
        pickler = pickling.WorkPickler(cleanup)
        pickler.dump(sys.argv)  # First, for modules that parse it when they are imported.
        pickler.dump_or_explain(work)
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else "float32"
        module_state = transfer.pack(pickler)
        pickler.dump((dict(pickler.classes), module_state, dtype))
    buffer = SharedBuffer()
    buffer.write(pickler.buffers())
    return buffer


def load_work(buffer: SharedBuffer) -> Work[Task, object]:
    _, (stream, *arrays) = buffer.read(private=True)
    unpickler = pickle.Unpickler(io.BytesIO(stream), buffers=arrays)
    sys.argv = unpickler.load()
    with transfer.unpickling():
        work: Work[Task, object] = unpickler.load()
        classes, module_state, dtype = unpickler.load()
    batch_pickling.received_classes.update(classes)
    if dtype != "float32":
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, dtype))
    transfer.restore(module_state)
    return work
