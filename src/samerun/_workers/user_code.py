"""Telling the user's own modules, classes and functions from those of installed libraries."""

from __future__ import annotations

import contextlib
import importlib.machinery
import os
import sys
import types
from pathlib import Path

from samerun._storage import libraries

Definition = type | types.FunctionType | types.ModuleType


def module_of(value: object) -> types.ModuleType | None:
    """Return the loaded module that defines a class or a function. A module defines itself."""
    name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    module = sys.modules.get(name) if isinstance(name, str) else None
    return module if getattr(module, "__name__", None) == name else None


def is_user_module(module: types.ModuleType) -> bool:
    """Say whether a module comes from a source file of the user's, other than the main script."""
    # Any ordinary access would load a module that `LazyLoader` has deferred.
    file = object.__getattribute__(module, "__dict__").get("__file__")
    if not isinstance(file, str) or not os.path.isabs(file) or not file.endswith(".py"):
        return False
    return is_user_file(file) and module.__name__ != "__main__"


def is_importable(module: types.ModuleType) -> bool:
    """Say whether importing the module's name afresh would find the same file."""
    top, *rest = module.__name__.split(".")
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    for name in rest:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(name, list(spec.submodule_search_locations))
    return spec is not None and spec.origin == module.__file__


def source_of(module: types.ModuleType) -> bytes:
    with contextlib.suppress(OSError):
        return Path(module.__file__ or "").read_bytes()
    return b""


def is_user_file(path: str) -> bool:
    """Say whether a path is a source file, or a folder of them, outside any installed library."""
    is_source = path.endswith(".py") or os.path.isdir(path)
    return is_source and not libraries.is_installed(path)


def is_user_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__) if isinstance(cls.__module__, str) else None
    return module is None or cls.__module__ == "__main__" or is_user_module(module)


def is_user_function(function: types.FunctionType) -> bool:
    path = function.__code__.co_filename
    return not path.startswith("<frozen") and not libraries.is_installed(path)
