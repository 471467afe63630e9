"""The objects that a data set and its transforms hold, each under a name that its author knows.

The search runs none of the user's code and is bounded, so it takes milliseconds at most and may
miss what lies deep in a large object. It serves checks and messages, never results.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from samerun._sources.base import BatchSource
from samerun._workers.user_code import is_user_class, is_user_function, is_user_module

MEMOISED: type[Any] = type(functools.cache(len))
MOST_ITEMS = 256
"""A container with more holds data, and only its first items are looked at."""

_MOST_OBJECTS, _FIRST_ITEMS = 5000, 4
_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_DEAD_ENDS = (np.ndarray, BatchSource, logging.Logger, threading.Thread, types.FrameType)
_DEAD_ENDS += (types.CodeType,)  # type: ignore[assignment]


class ObjectGraph:
    """Everything that some values lead to, the nearest first."""

    def __init__(self, *roots: object, enters_libraries: bool = True) -> None:
        self._enters_libraries = enters_libraries
        self.objects: list[tuple[str, Any]] = []
        self.used_names: set[str] = set()
        """The globals and attributes that the user's code names."""
        self.namespaces: list[tuple[dict[str, Any], set[str]]] = []
        """Each namespace of the user's code, and the names that it uses there."""
        self.found, self.words = self.objects, self.used_names  # TRANSITION
        self.globals = self.namespaces  # TRANSITION
        self._queue = deque(("the data set", root) for root in roots)
        self._seen: set[int] = set()
        self._modules: dict[str, types.ModuleType] = {}
        while self._queue:
            self._search()
            self._queue.extend(self._in_modules())

    def of_type(self, *kinds: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.objects if issubclass(type(value), kinds)]

    def _search(self) -> None:
        while self._queue:
            name, value = self._queue.popleft()
            if self._is_new(value):
                self._seen.add(id(value))
                self.objects.append((name, value))
                self._queue.extend(self._parts(name, value))

    def _is_new(self, value: Any) -> bool:
        is_known = type(value) in _ATOMS or id(value) in self._seen
        return not is_known and len(self.objects) < _MOST_OBJECTS

    def _in_modules(self) -> Iterator[tuple[str, Any]]:
        imported = [sys.modules.get(word) for word in sorted(self.used_names)]  # inside a function
        for module in imported:
            if issubclass(type(module), types.ModuleType) and self._is_new(module):
                yield "", module
        for name, module in self._modules.items():
            for word in sorted(self.used_names & vars(module).keys()):
                if not word.startswith("__") and self._is_new(value := vars(module)[word]):
                    yield f"{name}.{word}", value

    def _parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, _DEAD_ENDS):
            return
        if issubclass(kind, types.ModuleType):
            if is_user_module(value):
                self._modules[value.__name__] = value
        elif kind is types.FunctionType:
            yield from self._in_function(value)
        elif issubclass(kind, type):
            for cls in filter(is_user_class, value.__mro__):
                yield from (
                    (f"{cls.__name__}.{key}", each) for key, each in vars(cls).copy().items()
                )
        elif self._enters_libraries or not attributes(value) or is_user_class(kind):
            yield from _in_object(name, value)

    def _in_function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, where = function.__code__, f"in {function.__name__}()"
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield f"{name} {where}", cell.cell_contents
        yield from ((f"a default argument {where}", each) for each in function.__defaults__ or ())
        for name, value in ((function.__kwdefaults__ or {}) | vars(function)).items():
            yield f"{name} {where}", value
        if is_user_function(function):
            names, space = set(_names_in(code)), function.__globals__
            self.used_names |= names
            self.namespaces.append((space, names))
            yield from ((f"{name} {where}", space[name]) for name in sorted(names & space.keys()))


def _in_object(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    own = attributes(value)
    yield from ((f"{kind.__name__}.{key}", each) for key, each in own.copy().items())
    yield name, kind
    base: Any = next((base for base in (dict, *_SEQUENCES) if issubclass(kind, base)), None)
    if base is not None:
        count = _FIRST_ITEMS if base.__len__(value) > MOST_ITEMS else MOST_ITEMS
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, each in list(islice(items, count)):
            yield f"{name}[{key!r}]" if type(key) in _ATOMS else name, each
    else:
        for cls in kind.__mro__:
            slots = vars(cls).items() if "__slots__" in vars(cls) else ()
            for key, slot in slots:
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield f"{kind.__name__}.{key}", slot.__get__(value)
        # What a method, a partial or a property wraps, or a memoised function holds.
        yield from (
            (name, each) for each in gc.get_referents(value)[:MOST_ITEMS] if each is not own
        )


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's own `__dict__`, without asking its `__getattr__`."""
    try:
        found = vars(value) if type(value) is threading.local else _get(value, "__dict__")
    except Exception:
        return {}
    return found if isinstance(found, dict) else {}


_get = object.__getattribute__


def cached_values(function: Any) -> list[Any]:
    """Return the values that a function under `functools.cache` holds, beside its own code."""
    held = gc.get_referents(function) if function.cache_info().currsize else []
    own = {id(function.__wrapped__), id(vars(function))}
    return [each for each in held if id(each) not in own and not isinstance(each, type)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
