"""Finding the objects that hold the variables of the user's code, to save and restore them.

Those of libraries are left alone. So is what lies deep inside containers, or in a very large one.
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
from samerun._workers.object_graph import MOST_ITEMS, ObjectGraph, attributes
from samerun._workers.user_code import is_user_class, is_user_function

ABSENT = object()
"""Stands for the value of a variable that does not exist."""
MOST_COPIED_ITEMS = 2**20

_CONTAINERS = dict, OrderedDict, defaultdict, Counter, list, deque, set
_LEVELS = 2


class Holder(NamedTuple):
    """A namespace, a class, a closure's cell, a container or an array."""

    owner: Any
    names: set[str] | None = None
    """For a module's globals, those that the code uses."""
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
        if self.names is None:
            return dict(owner)
        return {name: owner[name] for name in self.names if name in owner}

    def variables(self) -> dict[object, object]:
        return self.variables_in(self.owner if self.is_data else self.contents())

    def variables_in(self, contents: object) -> dict[object, object]:
        """Return values by their key or index. An array or a long container has none."""
        is_long = self.is_data and _size(contents) > MOST_ITEMS
        if is_long or not isinstance(contents, dict | list | deque):
            return {}
        return dict(contents) if isinstance(contents, dict) else dict(enumerate(contents.copy()))

    def restore(self, contents: Any) -> None:
        owner = self.owner
        if isinstance(owner, np.ndarray) or is_tensor(owner):
            if owner.shape == contents.shape and differ(owner, contents):
                owner[...] = contents
        elif self.is_data:
            if not _has_same_items(owner, contents):  # Needless edits could break a loop over it.
                refill = owner.update if isinstance(owner, dict | set) else owner.extend
                owner.clear()
                refill(contents)
        else:
            now = self.contents()
            for key in now.keys() | contents.keys():
                value = contents.get(key, ABSENT)
                if now.get(key, ABSENT) is not value:
                    assign(owner, key, value)


def _has_same_items(a: Any, b: Any) -> bool:
    if isinstance(a, set):
        return bool(a == b)
    is_same = len(a) == len(b) and all(map(operator.is_, a, b))
    return is_same and (not isinstance(a, dict) or all(map(operator.is_, a.values(), b.values())))


def holders_in(graph: ObjectGraph) -> Iterator[Holder]:
    """Yield the namespaces in the graph, and then the small containers and arrays in them."""
    holders = [Holder(space, names) for space, names in graph.namespaces]
    for _, value in graph.objects:
        kind = type(value)
        if kind is types.FunctionType:
            if is_user_function(value):
                holders += map(Holder, value.__closure__ or ())
        elif issubclass(kind, type):
            holders += [Holder(cls) for cls in value.__mro__ if is_user_class(cls)]
        elif is_user_class(kind) or _is_data_set(kind):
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
    """Return the items in a container or an array that can be restored, or else infinity."""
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
