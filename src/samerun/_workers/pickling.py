"""Sending a data set, with the user's functions, to a fresh interpreter.

Workers are not forked: a fork inherits locks, threads and connections, and its private memory grows
as it touches Python objects. Nor do they import the main script. What is defined there, or in
any module that a worker could not import, travels by value. Arrays travel once, in memory that all
workers share, and memory maps by their file name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import operator
import os
import pickle
import sys
import threading
import types
import warnings
from typing import Any

import cloudpickle
import numpy as np

from samerun._samples.collate import is_tensor
from samerun._workers import batch_pickling, mapped_arrays, object_graph, process, user_code
from samerun._workers.module_state import modules, variables
from samerun._workers.shared_memory import SharedBuffer

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_HANDLES: tuple[type, ...] = (*_LOCKS, io.IOBase, type(os.environ))
_GLOBAL_GENERATORS = {
    "random": operator.attrgetter("getstate.__self__"),
    "numpy.random": operator.attrgetter("get_state.__self__"),
    "torch": operator.attrgetter("default_generator"),
}


def ship(work: object) -> SharedBuffer:
    """Return a slot from which `receive` rebuilds `work` in any number of workers."""
    with contextlib.ExitStack() as cleanup:
        pickler = _DataPickler(cleanup)
        pickler.dump(sys.argv)  # first, for modules that parse it when they are imported
        try:
            pickler.dump(work)
        except mapped_arrays.ReplacedFileError:
            raise
        except Exception as error:
            raise TypeError(
                f"The data set cannot be sent to worker processes ({type(error).__name__}: "
                f"{error}). {_advice(work, pickler.last)}"
            ) from error
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()) if torch else "torch.float32"
        packed, arrays = _pack_variables(pickler, cleanup)
        pickler.dump((dict(pickler.classes), packed, arrays, dtype))
    slot = SharedBuffer()
    slot.write(pickler.buffers())
    return slot


def first_unpicklable(work: object) -> object:
    """Return the first value that keeps `work` from being shipped, or None."""
    with contextlib.ExitStack() as cleanup:
        pickler = _DataPickler(cleanup)
        try:
            pickler.dump(work)
        except Exception:
            return pickler.last
    return None


def _advice(work: object, culprit: object) -> str:
    names = [name for name, value in object_graph.ObjectGraph(work).objects if value is culprit]
    what = f"{names[0]} ({type(culprit).__name__})" if names else "Something in it"
    return (
        f"{what} cannot be pickled. If that is opened on first use, a look at a sample has "
        "opened it here: set it back to None before the loop. If it is opened in __init__, "
        "open it on first use instead. A __getstate__ that sets it to None in a copy of __dict__ "
        "makes any look harmless. Or pass workers=0."
    )


def receive(slot: SharedBuffer) -> Any:
    _, buffers = slot.read(private=True)
    unpickler = pickle.Unpickler(io.BytesIO(buffers[0]), buffers=buffers[1:])
    sys.argv = unpickler.load()
    with process.noting_descriptors():
        work = unpickler.load()
        classes, packed, arrays, dtype = unpickler.load()
    batch_pickling.received_classes.update(classes)
    if dtype != "torch.float32":
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, dtype.removeprefix("torch.")))
    update = variables.Unpacker(arrays).update_module
    modules.AfterImport({name: functools.partial(update, parts) for name, parts in packed.items()})
    return work


def _pack_variables(
    data: _DataPickler, cleanup: contextlib.ExitStack
) -> tuple[dict[str, variables.Parts], list[Any]]:
    """Return the variables of the modules that a worker may import, and the arrays in them."""
    arrays: list[Any] = []

    def dumps(value: Any) -> list[Any]:
        pickler = _VariablePickler(cleanup, data, arrays)
        pickler.dump(value)
        # Classes of the main script must come back as themselves. Others are found by name.
        data.classes |= {c: n for c, n in pickler.classes.items() if c.__module__ == "__main__"}
        stream, *buffers = pickler.buffers()
        return [stream, *map(pickle.PickleBuffer, buffers)]

    for module in modules.named_in(data.buffers()[0]):
        if modules.is_importable(module):
            data.meet(module)
    packer = variables.Packer(dumps)
    packed: dict[str, variables.Parts] = {}
    with warnings.catch_warnings(action="ignore"):  # nobody asked for these values to be pickled
        while names := [name for name in data.modules if name not in packed]:
            packed |= {name: packer.parts(data.modules[name], name) for name in names}
    return packed, arrays


class _DataPickler(batch_pickling.Pickler):
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self._cleanup = cleanup
        libraries = [name for name in _GLOBAL_GENERATORS if name in sys.modules]
        self._generators = {id(_global_generator(name)): name for name in libraries}
        self.last: object = None  # the value that pickling has got to
        self.classes: dict[type, int] = {}
        self.modules: dict[str, types.ModuleType] = {}  # the user's own, which workers import

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        if id(value) in self._generators:
            # `from random import choice` is a method of one. A copy would never be seeded.
            return _global_generator, (self._generators[id(value)],)
        if isinstance(value, type):
            self.classes[value] = id(value)
            batch_pickling.sent_classes[id(value)] = value
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            self.meet(user_code.module_of(value))
        elif type(value) in (np.ndarray, np.memmap) and (mapped := mapped_arrays.reduce(value)):
            return mapped
        elif type(value) is types.CodeType:
            # cloudpickle drops the file name, and with it the lines of the user's traceback.
            return marshal.loads, (marshal.dumps(value),)
        elif type(value) is object_graph.MEMOISED and self._travels_by_value(value):
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        elif type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        elif type(value) is io.BufferedReader and isinstance(value.name, str) and not value.closed:
            return _reopen, (os.path.abspath(value.name), value.tell())
        return super().reducer_override(value)

    def _travels_by_value(self, function: Any) -> bool:
        self.meet(user_code.module_of(function))
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return function.__module__ in by_value or "<" in getattr(function, "__qualname__", "<")

    def meet(self, module: types.ModuleType | None) -> None:
        if (
            module is None
            or module.__name__ in self.modules
            or not user_code.is_user_module(module)
        ):
            return
        if module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if modules.is_importable(module):
            self.modules[module.__name__] = module
            for value in list(vars(module).values()):
                if isinstance(value, type | types.FunctionType | types.ModuleType):
                    self.meet(user_code.module_of(value))
        else:
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


class _VariablePickler(_DataPickler):
    """Refuses handles, and leaves arrays to the data set's pickle, which may hold them already."""

    def __init__(
        self, cleanup: contextlib.ExitStack, data: _DataPickler, arrays: list[Any]
    ) -> None:
        super().__init__(cleanup)
        self.modules = data.modules
        self._arrays = arrays
        self._first = len(arrays)

    def dump(self, value: Any) -> None:
        try:
            super().dump(value)
        except Exception:
            del self._arrays[self._first :]
            raise

    def persistent_id(self, value: Any) -> int | None:
        is_array = type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject
        if not is_array and not (is_tensor(value) and batch_pickling.is_plain_tensor(value)):
            return None
        self._arrays.append(value)
        return len(self._arrays) - 1

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _HANDLES) or (is_tensor(value) and not value.is_cpu):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to one process")
        return super().reducer_override(value)


def _global_generator(library: str) -> object:
    return _GLOBAL_GENERATORS[library](importlib.import_module(library))


def _cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reopen(path: str, position: int) -> io.BufferedReader:
    file = open(path, "rb")  # noqa: SIM115 - the data set owns it
    file.seek(position)
    return file


obstacle = first_unpicklable  # TRANSITION
