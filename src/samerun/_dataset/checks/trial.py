"""Trial runs of the user's code, and the files and connections that it opens on first use.

Once a data set has opened such a handle it cannot be pickled, and any fork would inherit it. So a
trial run removes the handles it opens. A handle that the user opened, say by looking at `data[0]`,
is hidden while workers start, if a trial shows that the code then opens another.
"""

from __future__ import annotations

import contextlib
import gc
import io
import operator
import os
import threading
import types
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from samerun._dataset.checks.own_generators import owned_generators, restoring
from samerun._samples.collate import is_tensor
from samerun._samples.snapshots import addresses, differ
from samerun._workers.object_graph import MEMOISED, MOST_ITEMS, ObjectGraph, attributes
from samerun._workers.user_code import is_user_class, is_user_function

_MOST_NAMESPACES = 8
_ABSENT = object()  # the value of a variable that does not exist
MOST_COPIED_ITEMS = 2**20
_CONTAINERS = dict, OrderedDict, defaultdict, Counter, list, deque, set
_LEVELS = 2  # of containers within containers that are restored


@dataclass
class Trace:
    """The findings of a trial run, and a flag with which the caller can have the run undone."""

    may_leak: bool = False  # whether a bare file descriptor was removed, which then stays open
    namespaces: list[dict[Any, Any]] = field(default_factory=list)
    """The `__dict__` of each of the first few user objects that the code refers to."""
    must_be_undone: bool = False
    """Whether to restore the variables even if no handle was opened."""


@contextlib.contextmanager
def leaving_no_handles(*code: object) -> Iterator[Trace]:
    """Restore the code's own generators, and all its variables if it opens a handle meanwhile.

    Any variable may record that the handle is open. If none is opened, filled caches are kept.
    """
    graph, trace = ObjectGraph(*code), Trace()
    before = [(store, store.contents()) for store in _stores_in(graph)]
    named = [store.owner for store, _ in before if store.names is None and not store.is_data]
    trace.namespaces = [owner for owner in named if type(owner) is dict][:_MOST_NAMESPACES]
    uncalled = [each for _, each in graph.of_type(MEMOISED) if not each.cache_info().currsize]
    descriptors = _descriptors()
    try:
        with restoring(owned_generators(graph)):
            yield trace
    finally:
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            kinds = _new_handle_types(before, _descriptors() - descriptors)
            if kinds or trace.must_be_undone:
                for store, contents in before:
                    store.restore(contents)
                for function in uncalled:  # A variable that it set has just been reset.
                    function.cache_clear()
            if any(kind.__module__ == "sqlite3" for kind in kinds):
                gc.collect()  # A connection refers to itself, and would keep its locks until then.
        trace.may_leak = int in kinds


def _new_handle_types(before: list[tuple[_VariableStore, Any]], opened: set[int]) -> set[type]:
    """Return the types of the newly opened handles. A bare file descriptor counts as `int`.

    Return none if an older handle was replaced: it may be closed, so must not be restored.
    """
    from samerun._workers.pickling import first_unpicklable  # It is slow to import.

    def is_handle(value: object) -> bool:
        if type(value) is int:
            return value in opened
        return isinstance(value, io.IOBase) or first_unpicklable(value) is not None

    def is_unset(value: object) -> bool:
        return value is None or value is False or (type(value) in (int, str) and value in (-1, ""))

    filled, replaced = [], []
    for store, contents in before:
        old, now = store.variables_in(contents), store.variables()
        new = [key for key in now if now[key] is not old.get(key, _ABSENT)]
        filled += [now[key] for key in new if is_unset(old.get(key))]
        replaced += [old[key] for key in old if old[key] is not now.get(key, _ABSENT)]
    kinds = set(map(type, filter(is_handle, filled)))
    if kinds and any(type(value) is not int and is_handle(value) for value in replaced):
        return set()
    return kinds


def _descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # includes listdir's own, closed by now
    return {number for number in listed if os.path.lexists(f"/dev/fd/{number}")}


@contextlib.contextmanager
def hiding_lazy_handles(code: object, trial: Callable[[], bool]) -> Iterator[None]:
    """Hide the code's open handles if `trial`, which returns True on success, reopens them."""
    from samerun._workers.pickling import first_unpicklable  # It is slow to import.

    stores = list(_stores_in(ObjectGraph(code)))
    for empty in (None, _ABSENT):  # The code tests either `is None` or `hasattr`.
        with contextlib.ExitStack() as hidden:
            emptied: list[tuple[object, type]] = []  # each owner, and the type of its handle
            while (handle := first_unpicklable(code)) is not None:
                count = len(emptied)
                for store in stores:
                    owner = store.owner
                    for key in [key for key, each in store.variables().items() if each is handle]:
                        hidden.callback(_assign, owner, key, handle)
                        _assign(owner, key, empty if isinstance(owner, dict) else None)
                        emptied.append((owner, type(handle)))
                if len(emptied) == count:
                    break
            if handle is None and _are_reopened(emptied, code, trial):
                yield
                return
    yield


def _are_reopened(
    emptied: list[tuple[object, type]], code: object, trial: Callable[[], bool]
) -> bool:
    """Return whether `trial` puts a new handle in each owner. It need not reopen every file."""
    with leaving_no_handles(code):
        has_worked = trial()
        unfilled = {id(owner) for owner, _ in emptied}
        for owner, kind in emptied:
            if kind in map(type, _VariableStore(owner).variables().values()):
                unfilled.discard(id(owner))
    return has_worked and not unfilled


class _VariableStore(NamedTuple):
    """State to save and restore: a namespace, class, closure cell, container or array."""

    owner: Any
    names: set[str] | None = None  # of a module's globals, those that the code uses
    is_data: bool = False  # whether it is a container or an array

    def contents(self) -> Any:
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
                value = contents.get(key, _ABSENT)
                if now.get(key, _ABSENT) is not value:
                    _assign(owner, key, value)


def _has_same_items(a: Any, b: Any) -> bool:
    if isinstance(a, set):
        return bool(a == b)
    is_same = len(a) == len(b) and all(map(operator.is_, a, b))
    return is_same and (not isinstance(a, dict) or all(map(operator.is_, a.values(), b.values())))


def _stores_in(graph: ObjectGraph) -> Iterator[_VariableStore]:
    """Yield the user's namespaces in the graph, and then the containers and arrays in them.

    Libraries' variables are left out. So is what lies deep inside containers, or in a large one.
    """
    stores = [_VariableStore(space, names) for space, names in graph.namespaces]
    for _, value in graph.objects:
        kind = type(value)
        if kind is types.FunctionType:
            if is_user_function(value):
                stores += map(_VariableStore, value.__closure__ or ())
        elif issubclass(kind, type):
            stores += [_VariableStore(cls) for cls in value.__mro__ if is_user_class(cls)]
        elif is_user_class(kind) or _is_data_set(kind):
            stores.append(_VariableStore(attributes(value)))
    yield from stores
    room, seen = 4.0 * MOST_COPIED_ITEMS, set()
    for _ in range(_LEVELS):
        values = [value for store in stores for value in store.variables().values()]
        stores = []
        for value in values:
            if type(value) in (threading.local, types.SimpleNamespace):
                stores.append(_VariableStore(attributes(value)))
            elif id(value) not in seen and (size := _size(value)) <= min(room, MOST_COPIED_ITEMS):
                seen.add(id(value))
                room -= size
                stores.append(_VariableStore(value, is_data=True))
        yield from stores


def _size(value: Any) -> float:
    """Return the item count of a container or array, or infinity if it cannot be restored."""
    if type(value) is np.ndarray and value.flags.owndata and value.flags.writeable:
        return value.size
    if is_tensor(value) and value.is_cpu and any(addresses(value)):
        is_fixed = value.requires_grad or value.is_inference() or value.is_shared()
        return np.inf if is_fixed or not value.is_contiguous() else int(value.numel())
    return len(value) if type(value) in _CONTAINERS else np.inf


def _is_data_set(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "keys")


def _assign(owner: Any, key: Any, value: object) -> None:
    has_items = isinstance(owner, dict | list | deque)
    if has_items and value is _ABSENT:
        del owner[key]
    elif has_items:
        owner[key] = value
    elif value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
