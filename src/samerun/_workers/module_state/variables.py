"""Packing a module's variables one by one, and merging them into the worker's own module.

A value that pickles goes whole. One that does not, as when it holds a file or a lock, goes member
by member, and the worker keeps its own for the rest. The module's classes and functions go member
by member too, since pickling would only name them.
"""

from __future__ import annotations

import copy
import enum
import io
import pickle
import re
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun._workers import user_code
from samerun._workers.module_state.compare import bindings, is_same
from samerun._workers.user_code import Definition

_ABSENT = object()
# Code that keeps a descriptor or a pid under a name, perhaps only on first use.
_STORES_A_HANDLE = re.compile(
    rb"(\w+)(?:\[.*\])?(?: *:[^=\n]+)? *= *"
    rb"(?:os\.(?:open|dup|memfd_create|getpid)\(|[\w.]+\.fileno\(\))"
)


@dataclass(eq=False)
class Pickled:
    stream: bytes
    buffers: list[pickle.PickleBuffer]
    has_identity: bool
    """Whether all variables that refer to it must get one and the same object."""


@dataclass(eq=False)
class ByMember:
    """The members of a module, class, function, container or object that is not itself sent."""

    kind: str
    """What the worker's object must be, to be updated."""
    members: dict[str | int, Pickled | ByMember] = field(default_factory=dict)


class Packer:
    """The training process's side. `dumps` raises for a value that cannot be sent."""

    def __init__(self, dumps: Callable[[object], Pickled]) -> None:
        self._dumps = dumps
        self._packed: dict[int, tuple[object, Pickled | ByMember]] = {}

    def by_member(self, owner: object, module: str) -> ByMember:
        packed = ByMember(_kind(owner))
        self._packed[id(owner)] = owner, packed
        for key, value in list(_members(owner).items()):
            if isinstance(owner, type) and isinstance(value, property | classmethod):
                continue
            if _is_defined_in(value, module, owner, key):
                _, known = self._packed.get(id(value), (None, None))
                if not isinstance(known, ByMember):
                    known = self.by_member(value, module)
                packed.members[key] = known
            elif type(key) in (str, int) and not _is_set_by_python(owner, key, value):
                packed.members[key] = self._pack(value, module)
        return packed

    def _pack(self, value: object, module: str) -> Pickled | ByMember:
        _, known = self._packed.get(id(value), (None, None))
        # A class or function goes by member only where it is defined, and by name elsewhere.
        if isinstance(known, Pickled) or (known and not isinstance(value, Definition)):
            return known
        try:
            pickled = self._dumps(value)
        except Exception:
            return self.by_member(value, module) if _has_members(value) else ByMember("")
        self._packed[id(value)] = value, pickled
        return pickled


class Unpacker:
    """A worker's side. `mine` is its own value, and `parents` is the training process's."""

    def __init__(self, arrays: list[object]) -> None:
        self._arrays = arrays
        self._handles: set[str] = set()
        self._values: dict[Pickled | ByMember, object] = {}
        self._updated: dict[int, tuple[object, ByMember]] = {}

    def update_module(self, packed: ByMember, module: types.ModuleType) -> None:
        source = user_code.source_of(module)
        self._handles |= {name.decode() for name in _STORES_A_HANDLE.findall(source)}
        self._update(module, packed, module.__name__)

    def _update(self, owner: object, packed: ByMember, name: str) -> None:
        self._updated[id(owner)] = owner, packed
        members = _members(owner)
        for key, member in packed.members.items():
            mine = members.get(key, _ABSENT)
            try:
                value = self._value(mine, member, f"{name}.{key}")
                if value is not mine and not self._is_handle(key, value):
                    _assign(owner, key, value)
            except Exception as error:
                warnings.warn(
                    f"A loader worker could not take over {name}.{key} ({type(error).__name__}: "
                    f"{error}). If the data depends on it, make it picklable or pass workers=0.",
                    stacklevel=1,
                )

    def _value(self, mine: object, packed: Pickled | ByMember, name: str) -> object:
        """Return what a variable should hold, which may be `mine` with its members updated."""
        if isinstance(packed, ByMember):
            if mine is _ABSENT or _kind(mine) != packed.kind:
                return mine
            if id(mine) in self._updated:
                if self._updated[id(mine)][1] is packed:
                    return mine
                mine = copy.copy(mine)  # one object here, but two in the training process
            self._update(mine, packed, name)
            return mine
        if not packed.has_identity or packed not in self._values:
            unpickler = _VariableUnpickler(io.BytesIO(packed.stream), buffers=packed.buffers)
            unpickler.arrays = self._arrays
            self._values[packed] = self._merge(mine, unpickler.load(), set())
        return self._values[packed]

    def _merge(self, mine: Any, parents: Any, seen: set[int]) -> object:
        """Return the training process's value, keeping the worker's equal parts and handles."""
        if is_same(mine, parents):
            return mine
        if type(mine) is type(parents) is tuple and len(mine) == len(parents):
            return tuple(self._merge(a, b, seen) for a, b in zip(mine, parents, strict=True))
        is_named = isinstance(parents, Definition | enum.Enum)
        if type(mine) is not type(parents) or is_named or id(parents) in seen:
            return parents
        seen.add(id(parents))
        own = _members(mine)
        for key, value in list(_members(parents).items()):
            if key in own:
                is_handle = self._is_handle(key, value)
                kept = own[key] if is_handle else self._merge(own[key], value, seen)
                if kept is not value:
                    _assign(parents, key, kept)
        return parents

    def _is_handle(self, key: object, value: object) -> bool:
        numbers = _members(value).values() if isinstance(value, dict | list) else [value]
        return key in self._handles and all(type(number) is int for number in numbers)


class _VariableUnpickler(pickle.Unpickler):
    arrays: list[object]

    def persistent_load(self, index: int) -> object:
        return self.arrays[index]


def _kind(value: object) -> str:
    if isinstance(value, types.FunctionType):
        return f"{value.__code__.co_qualname}:{value.__code__.co_firstlineno}"
    return value.__qualname__ if isinstance(value, type) else type(value).__qualname__


def _is_defined_in(value: object, module: str, owner: object, key: object) -> bool:
    """Say whether a value is a class or function that importing `module` puts at `owner.key`."""
    if not isinstance(value, type | types.FunctionType) or isinstance(value, enum.EnumType):
        return False
    if isinstance(owner, types.FunctionType):  # what a decorator wraps
        return vars(owner).get("__wrapped__") is value
    prefix = f"{owner.__qualname__}." if isinstance(owner, type) else ""
    is_scope = isinstance(owner, type | types.ModuleType)
    return is_scope and (value.__module__, value.__qualname__) == (module, f"{prefix}{key}")


def _is_set_by_python(owner: object, key: str, value: object) -> bool:
    """Say whether Python itself put a member in a module or class, as `__file__` or a slot."""
    if not isinstance(owner, type | types.ModuleType):
        return False
    if isinstance(value, types.FunctionType):
        return key.startswith("__") and value.__module__ != "__main__"
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, staticmethod)
    return key.startswith("__") or (is_descriptor and isinstance(owner, type))


def _has_members(value: object) -> bool:
    if isinstance(value, Definition):
        return False
    if isinstance(value, dict | list) or type(value).__name__ in ("Namespace", "SimpleNamespace"):
        return True
    module = user_code.module_of(type(value))
    return module is not None and user_code.is_user_module(module)


def _members(owner: object) -> dict[Any, object]:
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, types.FunctionType):
        return bindings(owner)
    return getattr(owner, "__dict__", {})


def _assign(owner: object, key: Any, value: object) -> None:
    if isinstance(owner, list):
        owner[key : key + 1] = [value]
    elif isinstance(owner, types.FunctionType) and isinstance(key, int):
        assert owner.__closure__ is not None
        owner.__closure__[key].cell_contents = value
    elif isinstance(owner, type | types.FunctionType):
        setattr(owner, key, value)
    else:
        _members(owner)[key] = value
