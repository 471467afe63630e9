"""Trial runs of the user's code, and the files and connections that it opens on first use.

Once a data set has opened such a handle it cannot be pickled, and any fork would inherit it. So a
trial run takes out again those that it opens. A handle that the user's own look has opened is
hidden while workers start, if a trial shows that the code then opens another.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import threading
import types
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samerun._dataset.own_generators import owned_generators
from samerun._workers.reach import (
    MOST_ITEMS,
    Reach,
    attributes,
    is_the_users_class,
    is_the_users_function,
)

_ABSENT = object()
_MOST_NAMESPACES = 8
_CONTAINERS = dict, OrderedDict, defaultdict, list, deque


class _Holder(NamedTuple):
    """A namespace, a class, a closure's cell or a container. Of globals, only some `names`."""

    owner: Any
    names: set[str] | None = None
    is_container: bool = False

    def variables(self) -> dict[Any, Any]:
        owner = self.owner
        if isinstance(owner, types.CellType):
            with contextlib.suppress(ValueError):  # an empty cell
                return {"cell_contents": owner.cell_contents}
            return {}
        if isinstance(owner, list | deque):
            return dict(enumerate(owner.copy()))
        if isinstance(owner, type):
            return {key: value for key, value in vars(owner).items() if not key.startswith("__")}
        return dict(owner) if self.names is None else {n: owner[n] for n in self.names & {*owner}}


@dataclass
class Trace:
    may_leak: bool = False
    """Whether a bare file descriptor was taken out, which then stays open."""
    namespaces: list[dict[Any, Any]] = field(default_factory=list)
    """The attributes of the user's nearest objects."""


@contextlib.contextmanager
def leaving_no_handles(*code: object) -> Iterator[Trace]:
    """Put back the code's own generators, and take out the handles that it opens meanwhile.

    All else that it does stays, such as filling a cache: half of that undone would be worse.
    """
    reach, trace = Reach(*code), Trace()
    states = [(each, each.state()) for each in owned_generators(reach)]
    holders = [(holder, holder.variables()) for holder in _holders(reach)]
    namespaces = [h.owner for h, _ in holders if h.names is None and type(h.owner) is dict]
    trace.namespaces = namespaces[:_MOST_NAMESPACES]
    descriptors = _descriptors()
    try:
        yield trace
    finally:
        for each, state in states:
            each.restore(state)
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            kinds = _take_out_handles(holders, _descriptors() - descriptors)
            if any(kind.__module__ == "sqlite3" for kind in kinds):
                gc.collect()  # A connection refers to itself, and would keep its locks until then.
        trace.may_leak = int in kinds


def _take_out_handles(holders: list[tuple[_Holder, dict[Any, Any]]], opened: set[int]) -> set[type]:
    """Return their types. That of a bare file descriptor is `int`."""
    from samerun._workers.shipping import obstacle  # It is slow to import.

    def is_handle(value: Any) -> bool:
        if type(value) is int:
            return value in opened
        return isinstance(value, io.IOBase) or obstacle(value) is not None

    taken: list[tuple[Any, Any]] = []
    to_undo = []
    for holder, before in holders:
        now = holder.variables()
        new = {key: now[key] for key in now if now[key] is not before.get(key, _ABSENT)}
        filled = [key for key in new if _is_unset(before.get(key)) or _is_our_pid(new[key])]
        handles = [key for key in filled if is_handle(new[key])]
        taken += [(key, new[key]) for key in handles]
        # What was set along with a handle, such as a flag or a pid, would say that it is open.
        keys = handles if holder.is_container else filled
        to_undo += [(holder.owner, key, before.get(key, _ABSENT)) for key in reversed(keys)]
    # Two holders can be one namespace, and a variable can be deleted only once.
    for owner, key, value in {(id(o), k): (o, k, v) for o, k, v in to_undo if taken}.values():
        _assign(owner, key, value)
    names = {key for key, _ in taken if not isinstance(key, int)}
    for holder, before in holders:  # Likewise a queue of the names that are open.
        if names and isinstance(queue := holder.owner, list | deque):
            for name in names:
                if _holds(queue, name) and not _holds(before.values(), name):
                    queue.remove(name)
    return {type(value) for _, value in taken}


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (type(value) in (int, str) and value in (-1, ""))


def _is_our_pid(value: Any) -> bool:
    return type(value) is int and value == os.getpid()


def _holds(values: Iterable[Any], name: Any) -> bool:
    return any(type(each) is type(name) and each == name for each in values)


def _descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # The listing's own is closed again.
    return {number for number in listed if os.path.lexists(f"/dev/fd/{number}")}


@contextlib.contextmanager
def hiding_lazy_handles(code: object, trial: Callable[[], bool]) -> Iterator[None]:
    """Hide the handles that `trial`, which says if it succeeded, opens again. Or else none."""
    from samerun._workers.shipping import obstacle  # It is slow to import.

    holders = list(_holders(Reach(code)))
    for empty in (None, _ABSENT):  # The code tests either `is None` or `hasattr`.
        with contextlib.ExitStack() as hidden:
            spots: list[tuple[Any, Any, type]] = []
            while (handle := obstacle(code)) is not None and (found := _spots(holders, handle)):
                for owner, key in found:
                    hidden.callback(_assign, owner, key, handle)
                    _assign(owner, key, empty if isinstance(owner, dict) else None)
                    spots.append((owner, key, type(handle)))
            if handle is None and _are_filled_again(spots, code, trial):
                yield
                return
    yield


def _spots(holders: list[_Holder], value: object) -> list[tuple[Any, Any]]:
    found = {
        (id(holder.owner), key): (holder.owner, key)
        for holder in holders
        for key, each in holder.variables().items()
        if each is value
    }
    return list(found.values())


def _are_filled_again(
    spots: list[tuple[Any, Any, type]], code: object, trial: Callable[[], bool]
) -> bool:
    """Of several handles in one place, as for the files of a folder, a few rows need only one."""
    with leaving_no_handles(code):
        has_worked = trial()
        filled = {
            id(owner)
            for owner, _, kind in spots
            if kind in map(type, _Holder(owner).variables().values())
        }
    return has_worked and filled == {id(owner) for owner, _, _ in spots}


def _holders(reach: Reach) -> Iterator[_Holder]:
    """Yield the places where the user's code keeps variables. A library's own are left alone."""
    holders = [_Holder(space, names) for space, names in reach.globals]
    for _, value in reach.found:
        kind = type(value)
        if kind is types.FunctionType:
            cells = value.__closure__ if is_the_users_function(value) else None
            holders += map(_Holder, cells or ())
        elif issubclass(kind, type):
            holders += [_Holder(cls) for cls in value.__mro__ if is_the_users_class(cls)]
        elif is_the_users_class(kind) or _is_data_set(kind):
            holders.append(_Holder(attributes(value)))
    yield from holders
    for holder in holders:
        for value in holder.variables().values():
            if type(value) in (threading.local, types.SimpleNamespace):
                yield _Holder(attributes(value))
            elif type(value) in _CONTAINERS and len(value) <= MOST_ITEMS:
                yield _Holder(value, is_container=True)


def _is_data_set(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "keys")


def _assign(owner: Any, key: Any, value: object) -> None:
    has_items = isinstance(owner, _CONTAINERS)
    if has_items and value is _ABSENT:
        del owner[key]
    elif has_items:
        owner[key] = value
    elif value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
