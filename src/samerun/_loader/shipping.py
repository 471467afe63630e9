"""Sending a data set, with the user's functions, to a fresh interpreter.

Workers are not forked: a fork inherits locks, threads and connections, and its private memory grows
as it touches Python objects. Nor do they import the main script. What is defined there, or in
any module that a worker could not import, travels by value. Arrays travel once, in memory that all
workers share, and memory maps by their file name.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.machinery
import io
import marshal
import mmap
import operator
import os
import pathlib
import pickle
import site
import sys
import sysconfig
import threading
import types
from typing import Any

import cloudpickle
import numpy as np

from samerun._dataset.reader import Reader
from samerun._loader import wire
from samerun._loader.slot import Slot

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED_FUNCTION: type[Any] = type(functools.cache(len))
_PLAIN = (bool, int, float, str, bytes, type(None), pathlib.PosixPath)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_GLOBAL_GENERATORS = {
    "random": operator.attrgetter("getstate.__self__"),
    "numpy.random": operator.attrgetter("get_state.__self__"),
    "torch": operator.attrgetter("default_generator"),
}


def ship(reader: Reader) -> Slot:
    """Return a slot from which `receive` rebuilds `reader` in any number of workers."""
    with contextlib.ExitStack() as cleanup:
        pickler = _DataPickler(cleanup)
        pickler.dump(sys.argv)  # first, for modules that parse it when they are imported
        try:
            pickler.dump(reader)
        except Exception as error:
            raise TypeError(
                f"The data set cannot be sent to worker processes ({type(error).__name__}: "
                f"{error}). Open connections and handles on first use rather than in __init__, "
                "and keep them out of __getstate__; or pass workers=0."
            ) from error
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()) if torch else "torch.float32"
        pickler.dump((dict(pickler.classes), _settings(pickler.modules), dtype))
    slot = Slot()
    slot.write(pickler.buffers())
    return slot


def receive(slot: Slot) -> Reader:
    _, buffers = slot.read(private=True)
    unpickler = pickle.Unpickler(io.BytesIO(buffers[0]), buffers=buffers[1:])
    sys.argv = unpickler.load()
    reader: Reader = unpickler.load()
    classes, settings, dtype = unpickler.load()
    wire.received_classes.update(classes)
    for name, values in settings.items():
        variables = vars(sys.modules[name]) if name in sys.modules else {}
        for key, value in values.items():
            if not _is_plain(variables.get(key)) or repr(variables.get(key, ...)) != repr(value):
                variables[key] = value
    if dtype != "torch.float32":
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, dtype.removeprefix("torch.")))
    return reader


class _DataPickler(wire.Pickler):
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        super().__init__()
        self._cleanup = cleanup
        libraries = [name for name in _GLOBAL_GENERATORS if name in sys.modules]
        self._generators = {id(_global_generator(name)): name for name in libraries}
        self.classes: dict[type, int] = {}
        self.modules: dict[str, types.ModuleType] = {}  # the user's own, which workers import

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._generators:
            # `from random import choice` is a method of one. A copy would never be seeded.
            return _global_generator, (self._generators[id(value)],)
        if isinstance(value, type):
            self.classes[value] = id(value)
            wire.sent_classes[id(value)] = value
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            self._meet(_module_of(value))
        elif type(value) in (np.ndarray, np.memmap) and (mapped := _reduce_memory_map(value)):
            return mapped
        elif type(value) is types.CodeType:
            # cloudpickle drops the file name, and with it the lines of the user's traceback.
            return marshal.loads, (marshal.dumps(value),)
        elif type(value) is _CACHED_FUNCTION and self._travels_by_value(value):
            return _cache_again, (value.__wrapped__, value.cache_parameters())
        elif type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        elif type(value) is io.BufferedReader and isinstance(value.name, str) and not value.closed:
            return _reopen, (os.path.abspath(value.name), value.tell())
        return super().reducer_override(value)

    def _travels_by_value(self, function: Any) -> bool:
        self._meet(_module_of(function))
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        return function.__module__ in by_value or "<" in getattr(function, "__qualname__", "<")

    def _meet(self, module: types.ModuleType | None) -> None:
        if module is None or module.__name__ in self.modules or not _is_the_users(module):
            return
        if module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if _is_importable(module):
            self.modules[module.__name__] = module
            for value in list(vars(module).values()):
                if isinstance(value, type | types.FunctionType | types.ModuleType):
                    self._meet(_module_of(value))
        else:
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def _global_generator(library: str) -> object:
    return _GLOBAL_GENERATORS[library](importlib.import_module(library))


def _module_of(value: Any) -> types.ModuleType | None:
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module if getattr(module, "__name__", None) == name else None


def _is_the_users(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    if module.__name__ == "__main__" or not isinstance(file, str) or not os.path.isabs(file):
        return False
    return file.endswith(".py") and not file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    ours = os.path.dirname(os.path.dirname(__file__))
    folders = [ours, sysconfig.get_path("stdlib"), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in folders + site.getsitepackages())


def _is_importable(module: types.ModuleType) -> bool:
    """Tell whether importing the module's name afresh would find the same file."""
    top, *rest = module.__name__.split(".")
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    for name in rest:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations))
    return spec is not None and spec.origin == module.__file__


def _settings(modules: dict[str, types.ModuleType]) -> dict[str, dict[str, object]]:
    """Return the plain variables of the user's modules.

    A script that sets `config.SIZE = 224` expects its transforms to see that, as they do with no
    workers. A fresh import would quietly give them the default.
    """
    return {
        name: {k: v for k, v in vars(module).items() if not k.startswith("__") and _is_plain(v)}
        for name, module in modules.items()
    }


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in _NAMESPACES:
        value = vars(value)
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set, frozenset):
        return depth < 8 and all(_is_plain(item, depth + 1) for item in value)
    return type(value) in _PLAIN


def _reduce_memory_map(array: np.ndarray[Any, Any]) -> Any:
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or not array.size:
        return None
    if root.mode == "c" or root.filename is None or not os.path.isfile(root.filename):
        return None  # the file does not hold what the array does
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _map_again, (root.filename, offset, array.shape, array.strides, array.dtype)


def _map_again(path: str, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(shape, dtype, memory, offset, strides)


def _cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reopen(path: str, position: int) -> io.BufferedReader:
    file = open(path, "rb")  # noqa: SIM115 - the data set owns it
    file.seek(position)
    return file
