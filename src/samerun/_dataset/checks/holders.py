"""The places where the user's code keeps variables, and putting back what they held.

A library's own are left alone. So is what lies deep inside containers, or in a very large one.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from samerun._samples.collate import is_tensor
from samerun._samples.values import differ, places
from samerun._workers.reach import (
    MOST_ITEMS,
    Reach,
    attributes,
    is_the_users_class,
    is_the_users_function,
)

ABSENT = object()
MOST_COPIED_ITEMS = 2**20

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, list, deque, set
_LEVELS = 2


class Holder(NamedTuple):
    """A namespace, a class, a closure's cell, a container or an array. Of globals, some `names`."""

    owner: Any
    names: set[str] | None = None
    is_data: bool = False
    """Whether it is a container or an array."""

    def contents(self) -> Any:
        """Return a shallow copy."""
        owner = self.owner
        if is_tensor(owner):
            return owner.clone()
        if self.is_data or isinstance(owner, list | deque):
            return owner.copy()
        if isinstance(owner, types.CellType):
            with contextlib.suppress(ValueError):  # an empty cell
                return {"cell_contents": owner.cell_contents}
            return {}
        if isinstance(owner, type):
            return {key: value for key, value in vars(owner).items() if not key.startswith("__")}
        return dict(owner) if self.names is None else {n: owner[n] for n in self.names & {*owner}}

    def variables(self) -> dict[Any, Any]:
        return self.variables_in(self.owner if self.is_data else self.contents())

    def variables_in(self, contents: Any) -> dict[Any, Any]:
        """Return values by their key or place. An array or a long container has none."""
        is_long = self.is_data and _size(contents) > MOST_ITEMS
        if is_long or not isinstance(contents, dict | list | deque):
            return {}
        return dict(contents) if isinstance(contents, dict) else dict(enumerate(contents.copy()))

    def put_back(self, contents: Any) -> None:
        owner = self.owner
        if isinstance(owner, np.ndarray) or is_tensor(owner):
            if owner.shape == contents.shape and differ(owner, contents):
                owner[...] = contents
        elif self.is_data:
            if not _has_same_items(owner, contents):  # A loop may be going through it.
                owner.clear()
                (owner.update if isinstance(owner, dict | set) else owner.extend)(contents)
        else:
            now = self.contents()
            for key in now.keys() | contents.keys():
                if now.get(key, ABSENT) is not (value := contents.get(key, ABSENT)):
                    assign(owner, key, value)


def _has_same_items(a: Any, b: Any) -> bool:
    if isinstance(a, set):
        return bool(a == b)
    is_same = len(a) == len(b) and all(map(operator.is_, a, b))
    return is_same and (not isinstance(a, dict) or all(map(operator.is_, a.values(), b.values())))


def holders_in(reach: Reach) -> Iterator[Holder]:
    holders = [Holder(space, names) for space, names in reach.globals]
    for _, value in reach.found:
        kind = type(value)
        if kind is types.FunctionType:
            cells = value.__closure__ if is_the_users_function(value) else None
            holders += map(Holder, cells or ())
        elif issubclass(kind, type):
            holders += [Holder(cls) for cls in value.__mro__ if is_the_users_class(cls)]
        elif is_the_users_class(kind) or _is_data_set(kind):
            holders.append(Holder(attributes(value)))
    yield from holders
    room, seen = 4.0 * MOST_COPIED_ITEMS, set()
    for _ in range(_LEVELS):
        values = [value for holder in holders for value in holder.variables().values()]
        holders = []
        for value in values:
            if type(value) in (threading.local, types.SimpleNamespace):
                holders.append(Holder(attributes(value)))
            elif id(value) not in seen and (size := _size(value)) <= min(room, MOST_COPIED_ITEMS):
                seen.add(id(value))
                room -= size
                holders.append(Holder(value, is_data=True))
        yield from holders


def _size(value: Any) -> float:
    """Return the items in a container or an array that can be put back, or else infinity."""
    if type(value) is np.ndarray and value.flags.owndata and value.flags.writeable:
        return value.size
    if is_tensor(value) and value.is_cpu and any(places(value)):
        is_fixed = value.requires_grad or value.is_inference() or value.is_shared()
        return np.inf if is_fixed or not value.is_contiguous() else int(value.numel())
    return len(value) if type(value) in _CONTAINERS else np.inf


def _is_data_set(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "keys")


def assign(owner: Any, key: Any, value: object) -> None:
    has_items = isinstance(owner, dict | list | deque)
    if has_items and value is ABSENT:
        del owner[key]
    elif has_items:
        owner[key] = value
    elif value is ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
