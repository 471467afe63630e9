"""What the ranks of a launch are told to do, and how they find the user's function."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import cloudpickle

from samerun._errors import show


@dataclass(frozen=True)
class Target:
    """A function in a file, or a pickled one that has no name there."""

    name: str
    key: str | None
    file: Path | None = None
    pickled: bytes = b""
    search_path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.file.name}:{self.name}" if self.file else self.name

    def load(self, workers: int) -> tuple[Callable[[], object], ModuleType | None]:
        """In a rank, return the call that makes the loader, and the module that it is from."""
        sys.path += [entry for entry in self.search_path if entry not in sys.path]
        if self.file is None:
            return _with_workers(pickle.loads(self.pickled), workers), None
        sys.argv[:] = [str(self.file)]
        module = _imported(self.file)
        function: object = module
        for name in self.name.split("."):
            function = getattr(function, name, None)
        if not callable(function):
            raise LookupError(f"{self.file} has no function named {self.name!r}.")
        return _with_workers(function, workers), module


@dataclass(frozen=True)
class AuditPlan:
    targets: tuple[Target, ...]
    """Recorded one after another, in the same processes."""
    ranks: int
    workers: int
    max_steps: int | None
    timeout_s: float


def target_of(function: object, key: str | None) -> Target:
    if isinstance(function, str):
        file, _, name = function.rpartition(":")
        if not file or not name:
            raise ValueError(f"{function!r} names no function. Write it as FILE.py:FUNCTION.")
        if not os.path.isfile(file):
            problem = "is not a file" if os.path.exists(file) else "does not exist"
            raise ValueError(f"{file!r} {problem}. Name the function as FILE.py:FUNCTION.")
        return Target(name, key, Path(file).absolute())
    if not callable(function):
        raise TypeError(
            f"function={show(function)} is neither a function nor 'FILE.py:FUNCTION'. Pass the "
            "function that makes the loader, not the loader."
        )
    name, path = getattr(function, "__name__", type(function).__name__), tuple(sys.path)
    module = inspect.getmodule(function)
    if module is None or module.__name__ == "__main__" or not getattr(module, "__file__", None):
        return Target(name, key, None, cloudpickle.dumps(function), path)
    # Importing the file again gives each launch its own module, with no generator state in common.
    if getattr(module, name, None) is function:
        return Target(name, key, Path(str(module.__file__)).absolute(), search_path=path)
    return Target(name, key, None, _pickled_with(function), path)


def _pickled_with(function: object) -> bytes:
    """Pickle a closure with what it uses of its module, which a rank may not find by name."""
    module = inspect.getmodule(getattr(function, "func", function))
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return bytes(cloudpickle.dumps(function))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _imported(file: Path) -> ModuleType:
    """Import a file under its own name, so that workers can import it too."""
    root, names = file.parent, [file.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    sys.path[:0] = dict.fromkeys(map(str, (file.parent, root)))
    name = ".".join(names)
    if len(names) > 1:
        return importlib.import_module(name.removesuffix(".__init__"))
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
        name = f"audited_{name}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _with_workers(function: Callable[..., object], workers: int) -> Callable[[], object]:
    signature = inspect.signature(function)
    for call in functools.partial(function, workers=workers), functools.partial(function, workers):
        with contextlib.suppress(TypeError):
            signature.bind(*call.args, **call.keywords)
            return call
    raise TypeError(
        f"The function takes {signature}, but the audit calls it with the number of loader "
        "workers alone. Give it one argument, `workers`."
    )
