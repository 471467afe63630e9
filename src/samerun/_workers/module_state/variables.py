"""Giving a worker's modules the values that they have in the training process.

A script that sets `config.SIZE = 224` expects its transforms to see that, as they do with no
workers. A fresh import would quietly give them the default. So each variable and class attribute is
pickled on its own, and replaces the worker's if it differs. What holds a handle goes part by part,
and the worker keeps its own handle. The cost is one copy of those values, for all workers together.
"""

from __future__ import annotations

import copy
import enum
import io
import pickle
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun._workers import process, user_code
from samerun._workers.module_state import modules
from samerun._workers.module_state.compare import bindings, is_same

_ABSENT = object()


@dataclass(eq=False)
class Whole:
    """A pickled value."""

    buffers: list[Any]
    has_identity: bool  # whether all that name it must get one and the same object


@dataclass(eq=False)
class Parts:
    """What can be carried of a module, class, function, container or object that stays."""

    kind: str
    parts: dict[Any, Whole | Parts] = field(default_factory=dict)


class Packer:
    """The training process's side. `dumps` raises for a value that cannot travel."""

    def __init__(self, dumps: Callable[[Any], list[Any]]) -> None:
        self._dumps = dumps
        self._packed: dict[int, tuple[object, Whole | Parts]] = {}

    def parts(self, owner: Any, home: str) -> Parts:
        packed = Parts(_kind(owner))
        self._packed[id(owner)] = owner, packed
        for key, value in list(_members(owner).items()):
            if isinstance(owner, type) and isinstance(value, property | classmethod):
                continue
            if _is_defined_in(value, home, owner, key):
                packed.parts[key] = self._known(value, Parts) or self.parts(value, home)
            elif type(key) in (str, int) and not _is_pythons(owner, key, value):
                packed.parts[key] = self._pack(value, home)
        return packed

    def _known(self, value: Any, kinds: Any) -> Any:
        _, packed = self._packed.get(id(value), (None, None))
        return packed if isinstance(packed, kinds) else None

    def _pack(self, value: Any, home: str) -> Whole | Parts:
        is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
        known: Whole | Parts | None = self._known(value, Whole if is_code else Whole | Parts)
        if known is not None:
            return known
        try:
            whole = Whole(self._dumps(value), not isinstance(value, int | str))
        except Exception:
            return self.parts(value, home) if _has_parts(value) else Parts("")
        self._packed[id(value)] = value, whole
        return whole


class Unpacker:
    """A worker's side. `arrays` are those that the pickles refer to by position."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        self._handles: set[str] = set()
        self._values: dict[Whole | Parts, Any] = {}
        self._updated: dict[int, tuple[object, Parts]] = {}

    def update_module(self, packed: Parts, module: types.ModuleType) -> None:
        self._handles |= process.handle_names(modules.source_of(module))
        self._update(module, packed, module.__name__)

    def _update(self, owner: Any, packed: Parts, name: str) -> None:
        self._updated[id(owner)] = owner, packed
        members = _members(owner)
        for key, part in packed.parts.items():
            mine = members.get(key, _ABSENT)
            try:
                value = self._value(mine, part, f"{name}.{key}")
                if value is not mine and not self._is_handle(key, value):
                    _assign(owner, key, value)
            except Exception as error:
                warnings.warn(
                    f"A loader worker could not take over {name}.{key} ({type(error).__name__}: "
                    f"{error}). If the data depends on it, make it picklable or pass workers=0.",
                    stacklevel=1,
                )

    def _value(self, mine: Any, packed: Whole | Parts, name: str) -> Any:
        if isinstance(packed, Parts):
            if mine is _ABSENT or _kind(mine) != packed.kind:
                return mine
            if id(mine) in self._updated:
                if self._updated[id(mine)][1] is packed:
                    return mine
                mine = copy.copy(mine)  # one object here, but two in the training process
            self._update(mine, packed, name)
            return mine
        if not packed.has_identity or packed not in self._values:
            unpickler = _Unpickler(io.BytesIO(packed.buffers[0]), buffers=packed.buffers[1:])
            unpickler.arrays = self._arrays
            self._values[packed] = self._merge(mine, unpickler.load(), set())
        return self._values[packed]

    def _merge(self, mine: Any, parents: Any, seen: set[int]) -> Any:
        """Return the training process's value, with the worker's own pieces where they will do."""
        if is_same(mine, parents):
            return mine
        if type(mine) is type(parents) is tuple and len(mine) == len(parents):
            return tuple(self._merge(a, b, seen) for a, b in zip(mine, parents, strict=True))
        is_code = isinstance(parents, type | types.FunctionType | types.ModuleType | enum.Enum)
        if type(mine) is type(parents) and not is_code and id(parents) not in seen:
            seen.add(id(parents))
            own = _members(mine)
            for key, value in list(_members(parents).items()):
                if key in own:
                    is_handle = self._is_handle(key, value)
                    kept = own[key] if is_handle else self._merge(own[key], value, seen)
                    if kept is not value:
                        _assign(parents, key, kept)
        return parents

    def _is_handle(self, key: Any, value: Any) -> bool:
        numbers = _members(value).values() if isinstance(value, dict | list) else [value]
        return key in self._handles and all(type(number) is int for number in numbers)


class _Unpickler(pickle.Unpickler):
    arrays: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.arrays[index]


def _kind(value: Any) -> str:
    if isinstance(value, types.FunctionType):
        return f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    return value.__qualname__ if isinstance(value, type) else type(value).__qualname__


def _is_defined_in(value: Any, home: str, owner: Any, key: Any) -> bool:
    """Tell a class or function that importing `home` puts in this very place."""
    if not isinstance(value, type | types.FunctionType) or isinstance(value, enum.EnumType):
        return False
    if isinstance(owner, types.FunctionType):  # what a decorator wraps
        return vars(owner).get("__wrapped__") is value
    prefix = f"{owner.__qualname__}." if isinstance(owner, type) else ""
    is_scope = isinstance(owner, type | types.ModuleType)
    return is_scope and (value.__module__, value.__qualname__) == (home, f"{prefix}{key}")


def _is_pythons(owner: Any, key: Any, value: Any) -> bool:
    """Tell what Python itself puts in a module or a class: `__file__`, slots and their kin."""
    if not isinstance(owner, type | types.ModuleType):
        return False
    if isinstance(value, types.FunctionType):
        return key.startswith("__") and value.__module__ != "__main__"
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return key.startswith("__") or (is_descriptor and isinstance(owner, type))


def _has_parts(value: Any) -> bool:
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        return False
    if isinstance(value, dict | list) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return True
    module = user_code.module_of(type(value))
    return module is not None and user_code.is_user_module(module)


def _members(owner: Any) -> Any:
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, types.FunctionType):
        return bindings(owner)
    return getattr(owner, "__dict__", {})


def _assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, list):
        owner[key : key + 1] = [value]
    elif isinstance(owner, types.FunctionType) and isinstance(key, int):
        assert owner.__closure__ is not None
        owner.__closure__[key].cell_contents = value
    elif isinstance(owner, type | types.FunctionType):
        setattr(owner, key, value)
    else:
        _members(owner)[key] = value
