"""The objects that a data set and its transforms refer to, each with a name to show the user.

The search runs none of the user's code and is bounded, so it takes milliseconds at most and may
miss what lies deep in a large object. It is for checks and messages, never results.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from samerun._sources.base import BatchSource
from samerun._workers.user_code import is_user_class, is_user_function, is_user_module

MEMOISED: type[Any] = type(functools.cache(len))
"""The type of a function under `functools.cache` or `lru_cache`."""
MOST_ITEMS = 256
"""A container with more items than this counts as data, and only its first few are searched."""

_MOST_OBJECTS, _FIRST_ITEMS = 5000, 4
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_LEAVES = (np.ndarray, BatchSource, logging.Logger, threading.Thread, FrameType, CodeType)

_Named = tuple[str, object]


class ObjectGraph:
    """Everything that can be reached from some values, breadth first.

    Without `enters_libraries`, it leaves out the attributes of objects of libraries' classes.
    """

    def __init__(self, *roots: object, enters_libraries: bool = True) -> None:
        self._enters_libraries = enters_libraries
        self.objects: list[tuple[str, Any]] = []
        self.used_names: set[str] = set()
        """The names of the globals and attributes that the user's code uses."""
        self.namespaces: list[tuple[dict[str, Any], set[str]]] = []
        """For each of the user's functions, its globals and the names that it uses."""
        self._queue = deque(("the data set", root) for root in roots)
        self._seen: set[int] = set()
        self._modules: dict[str, ModuleType] = {}
        while self._queue:
            name, value = self._queue.popleft()
            if self._is_new(value):
                self._seen.add(id(value))
                self.objects.append((name, value))
                self._queue.extend(self._children(name, value))
            if not self._queue:
                self._queue.extend(self._in_modules())

    def of_type(self, *kinds: type) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in self.objects if issubclass(type(value), kinds)]

    def _is_new(self, value: object) -> bool:
        is_known = type(value) in _SCALARS or id(value) in self._seen
        return not is_known and len(self.objects) < _MOST_OBJECTS

    def _in_modules(self) -> Iterator[_Named]:
        """Yield the modules that functions may import, and the variables that they use there."""
        for module in [sys.modules.get(word) for word in sorted(self.used_names)]:
            if issubclass(type(module), ModuleType) and self._is_new(module):
                yield "", module
        for name, module in self._modules.items():
            for word in sorted(self.used_names & vars(module).keys()):
                if not word.startswith("__") and self._is_new(vars(module)[word]):
                    yield f"{name}.{word}", vars(module)[word]

    def _children(self, name: str, value: Any) -> Iterator[_Named]:
        kind = type(value)
        if issubclass(kind, _LEAVES):
            return
        if issubclass(kind, ModuleType):
            if is_user_module(value):
                self._modules[value.__name__] = value
        elif kind is FunctionType:
            yield from self._in_function(value)
        elif issubclass(kind, type):
            for cls in filter(is_user_class, value.__mro__):
                for key, each in vars(cls).copy().items():
                    yield f"{cls.__name__}.{key}", each
        elif self._enters_libraries or not attributes(value) or is_user_class(kind):
            yield from _in_object(name, value)

    def _in_function(self, function: FunctionType) -> Iterator[_Named]:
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


def _in_object(name: str, value: Any) -> Iterator[_Named]:
    kind, own = type(value), attributes(value)
    yield from ((f"{kind.__name__}.{key}", each) for key, each in own.copy().items())
    yield name, kind
    base: Any = next((base for base in (dict, *_SEQUENCES) if issubclass(kind, base)), None)
    if base is not None:  # Through the base class, since a subclass's methods are user code.
        count = _FIRST_ITEMS if base.__len__(value) > MOST_ITEMS else MOST_ITEMS
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        for key, each in list(islice(items, count)):
            yield f"{name}[{key!r}]" if type(key) in _SCALARS else name, each
        return
    for cls in kind.__mro__:
        if "__slots__" in vars(cls):
            for key, member in vars(cls).items():
                if type(member) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield f"{kind.__name__}.{key}", member.__get__(value)
    # What a method, a partial or a property wraps, or a memoised function holds.
    yield from ((name, each) for each in gc.get_referents(value)[:MOST_ITEMS] if each is not own)


def attributes(value: object) -> dict[str, Any]:
    """Return an object's own `__dict__`, without asking its `__getattr__`."""
    try:
        is_local = type(value) is threading.local
        found = vars(value) if is_local else object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return found if isinstance(found, dict) else {}


def cached_values(function: Any) -> list[object]:
    """Return the objects that a function's `functools.cache` holds."""
    held = gc.get_referents(function) if function.cache_info().currsize else []
    own = {id(function.__wrapped__), id(vars(function))}
    return [each for each in held if id(each) not in own and not isinstance(each, type)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
