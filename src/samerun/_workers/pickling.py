"""Pickling a data set, with the user's functions, for a fresh interpreter.

Workers are not forked: a fork inherits locks, threads and connections, and its private memory grows
as it touches Python objects. Nor do they import the main script. What is defined there, or in
any module that a worker could not import, is pickled by value. Arrays go out of band, into memory
that all workers share, and memory maps go by their file's name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import operator
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from samerun._workers import batch_pickling, mapped_arrays, user_code
from samerun._workers.object_graph import MEMOISED, ObjectGraph

LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_GLOBAL_GENERATORS = {
    "random": operator.attrgetter("getstate.__self__"),
    "numpy.random": operator.attrgetter("get_state.__self__"),
    "torch": operator.attrgetter("default_generator"),
}


class WorkPickler(batch_pickling.BatchPickler):
    """Pickles the user's code and data. `cleanup` undoes what it registers with cloudpickle."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self.cleanup = cleanup
        libraries = [name for name in _GLOBAL_GENERATORS if name in sys.modules]
        self._generators = {id(_global_generator(name)): name for name in libraries}
        self.last: object = None  # the value pickled last, which is the culprit on failure
        self.classes: dict[type, int] = {}
        self.modules: dict[str, types.ModuleType] = {}  # the user's own, which workers import

    def dump_or_explain(self, work: object) -> None:
        try:
            self.dump(work)
        except mapped_arrays.ReplacedFileError:
            raise
        except Exception as error:
            names = [name for name, value in ObjectGraph(work).objects if value is self.last]
            what = f"{names[0]} ({type(self.last).__name__})" if names else "Something in it"
            raise TypeError(
                f"The data set cannot be sent to worker processes ({type(error).__name__}: "
                f"{error}). {what} cannot be pickled. If that is opened on first use, a look at a "
                "sample has opened it here: set it back to None before the loop. If it is opened "
                "in __init__, open it on first use instead. A __getstate__ that sets it to None in "
                "a copy of __dict__ makes any look harmless. Or pass workers=0."
            ) from error

    def reducer_override(self, value: Any) -> object:
        self.last = value
        if id(value) in self._generators:
            # `random.choice` is a method of a global generator, whose copy would never be seeded.
            return _global_generator, (self._generators[id(value)],)
        if isinstance(value, type):
            self.classes[value] = id(value)
            batch_pickling.sent_classes[id(value)] = value
        if isinstance(value, user_code.Definition):
            self.add_module(user_code.module_of(value))
        elif type(value) in (np.ndarray, np.memmap) and (mapped := mapped_arrays.reduce(value)):
            return mapped
        elif type(value) is types.CodeType:
            # cloudpickle drops the file name, and with it the lines of the user's traceback.
            return marshal.loads, (marshal.dumps(value),)
        elif type(value) is MEMOISED:
            self.add_module(user_code.module_of(value))
            is_local = "<" in getattr(value, "__qualname__", "<")  # `<locals>` or `<lambda>`
            by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
            if is_local or value.__module__ in by_value:
                return _memoise, (value.__wrapped__, value.cache_parameters())
        elif type(value) in LOCKS:
            return LOCKS[type(value)], ()
        elif type(value) is io.BufferedReader and isinstance(value.name, str) and not value.closed:
            return _reopen, (os.path.abspath(value.name), value.tell())
        return super().reducer_override(value)

    def add_module(self, module: types.ModuleType | None) -> None:
        """Put a user's module in `modules` if workers can import it, or else pickle it by value."""
        if module is None or module.__name__ in self.modules:
            return
        is_by_value = module.__name__ in cloudpickle.list_registry_pickle_by_value()
        if is_by_value or not user_code.is_user_module(module):
            return
        if user_code.is_importable(module):
            self.modules[module.__name__] = module
            for value in list(vars(module).values()):
                if isinstance(value, user_code.Definition):
                    self.add_module(user_code.module_of(value))
        else:
            cloudpickle.register_pickle_by_value(module)
            self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def first_unpicklable(work: object) -> object:
    """Return the first value that keeps `work` from going to a worker, or None."""
    with contextlib.ExitStack() as cleanup:
        pickler = WorkPickler(cleanup)
        try:
            pickler.dump(work)
        except Exception:
            return pickler.last
    return None


def _global_generator(library: str) -> object:
    return _GLOBAL_GENERATORS[library](importlib.import_module(library))


def _memoise(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reopen(path: str, position: int) -> io.BufferedReader:
    file = open(path, "rb")  # noqa: SIM115 - the data set owns it
    file.seek(position)
    return file
