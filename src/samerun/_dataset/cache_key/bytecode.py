"""What a function's code refers to, and which code belongs to an installed library."""

from __future__ import annotations

import dis
import functools
import importlib.util
import os
import sys
import types
from typing import Any

from samerun._workers.user_code import is_user_file, is_user_module

ImportStatement = tuple[str, tuple[str, ...]]  # a module, with dots if relative, and its members


def references(code: types.CodeType) -> tuple[list[str], list[ImportStatement]]:
    """Return the globals that this code and its nested functions read, and their imports."""
    names, imports = [], []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, each in enumerate(instructions):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.append(each.argval)
        elif each.opname == "IMPORT_NAME":
            level, members = instructions[at - 2].argval, instructions[at - 1].argval
            imports.append(("." * level + each.argval, members or ()))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_names, inner_imports = references(constant)
            names += inner_names
            imports += inner_imports
    return sorted(set(names)), imports


def behaviour(code: types.CodeType) -> tuple[object, ...]:
    """Return the code's fields, except its constants and source location."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_exceptiontable, counts, names


def is_library(name: object) -> bool:
    """Return whether a loaded module is a library's, so that its version stands for its code."""
    module = sys.modules.get(name) if isinstance(name, str) and name != "__main__" else None
    if module is None or is_user_module(module):
        return False
    return str(name).partition(".")[0] in sys.stdlib_module_names or is_installed(str(name))


def is_installed(name: str) -> bool:
    """`is_library`, for a module that may not have been imported."""
    top = name.partition(".")[0]
    return top != "__main__" and not is_user_file(_origin(top) or "/.py")


def is_in_library(value: Any) -> bool:
    """Return whether a function or class can be looked up by its name in a library's module."""
    if not is_library(value.__module__):
        return False
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value


@functools.cache
def version(name: str) -> tuple[object, ...]:
    """Return file stats that change when a library is reinstalled. It need not be imported."""
    top = name.partition(".")[0]
    origin = _origin(top) or ""
    if top in sys.stdlib_module_names or not os.path.exists(origin):
        return ()
    # A namespace package is a folder shared by several libraries, so every entry counts.
    paths = [entry.path for entry in os.scandir(origin)] if os.path.isdir(origin) else [origin]
    statuses = [os.stat(path) for path in sorted(paths) if not path.endswith("__pycache__")]
    return origin, *((status.st_size, status.st_mtime_ns) for status in statuses)


def _origin(top: str) -> str | None:
    """Return the file that a top-level module comes from, or the folder of a namespace package."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return getattr(sys.modules.get(top), "__file__", None)
    if spec is None:
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)
