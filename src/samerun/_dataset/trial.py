"""Trial runs of the user's code, and the files and connections that it opens on first use.

Once a data set has opened such a handle it cannot be pickled, and any fork would inherit it. So a
trial run takes out again what it has filled in. A handle that the user's own look has opened is
hidden while workers start, if a trial shows that the code then opens another.
"""

from __future__ import annotations

import contextlib
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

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


@dataclass
class Trace:
    may_leak: bool = False
    """Whether a number was taken out. It may be a file descriptor, which then stays open."""
    namespaces: list[dict[Any, Any]] = field(default_factory=list)
    """The attributes of the user's nearest objects."""


@contextlib.contextmanager
def leaving_no_trace(*code: object) -> Iterator[Trace]:
    """Put back the code's own generators, and its variables if it has filled in an empty one."""
    reach, trace = Reach(*code), Trace()
    states = [(each, each.state()) for each in owned_generators(reach)]
    holders = [(owner, names, _variables(owner, names)) for owner, names in _holders(reach)]
    namespaces = [owner for owner, names, _ in holders if names is None and type(owner) is dict]
    trace.namespaces = namespaces[:_MOST_NAMESPACES]
    try:
        yield trace
    finally:
        for each, state in states:
            each.restore(state)
        filled = [
            type(value)
            for owner, names, before in holders
            for key, value in _variables(owner, names).items()
            if value is not None and before.get(key) is None
        ]
        if filled:
            trace.may_leak = int in filled
            with warnings.catch_warnings(action="ignore", category=ResourceWarning):
                for owner, names, before in holders:
                    _put_back(owner, names, before)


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


def _spots(holders: list[tuple[Any, set[str] | None]], value: object) -> list[tuple[Any, Any]]:
    found = {
        (id(owner), key): (owner, key)
        for owner, names in holders
        for key, each in _variables(owner, names).items()
        if each is value
    }
    return list(found.values())


def _are_filled_again(
    spots: list[tuple[Any, Any, type]], code: object, trial: Callable[[], bool]
) -> bool:
    """Of several handles in one place, as for the files of a folder, a few rows need only one."""
    with leaving_no_trace(code):
        has_worked = trial()
        filled = {
            id(owner)
            for owner, _, kind in spots
            if kind in map(type, _variables(owner, None).values())
        }
    return has_worked and filled == {id(owner) for owner, _, _ in spots}


def _holders(reach: Reach) -> Iterator[tuple[Any, set[str] | None]]:
    """Yield the places where the user's code keeps variables. A library's own are left alone."""
    owners: list[tuple[Any, set[str] | None]] = list(reach.globals)
    for _, value in reach.found:
        kind = type(value)
        if kind is types.FunctionType:
            cells = value.__closure__ if is_the_users_function(value) else None
            owners += [(cell, None) for cell in cells or ()]
        elif issubclass(kind, type):
            owners += [(cls, None) for cls in value.__mro__ if is_the_users_class(cls)]
        elif is_the_users_class(kind) or _is_data_set(kind):
            owners.append((attributes(value), None))
    yield from owners
    for owner, names in owners:
        for value in _variables(owner, names).values():
            if type(value) in (threading.local, types.SimpleNamespace):
                yield attributes(value), None
            elif type(value) in (dict, list) and len(value) <= MOST_ITEMS:
                yield value, None


def _is_data_set(kind: type) -> bool:
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not hasattr(kind, "keys")


def _variables(owner: Any, names: set[str] | None) -> dict[Any, Any]:
    if isinstance(owner, types.CellType):
        with contextlib.suppress(ValueError):  # an empty cell
            return {"cell_contents": owner.cell_contents}
        return {}
    if isinstance(owner, list):
        return dict(enumerate(owner))
    if isinstance(owner, type):
        return {key: value for key, value in vars(owner).items() if not key.startswith("__")}
    return dict(owner) if names is None else {name: owner[name] for name in names if name in owner}


def _put_back(owner: Any, names: set[str] | None, before: dict[Any, Any]) -> None:
    if isinstance(owner, list):
        owner[:] = before.values()
        return
    now = _variables(owner, names)
    for key in now.keys() | before.keys():
        if now.get(key, _ABSENT) is not before.get(key, _ABSENT):
            _assign(owner, key, before.get(key, _ABSENT))


def _assign(owner: Any, key: Any, value: object) -> None:
    has_items = isinstance(owner, dict | list)
    if has_items and value is _ABSENT:
        del owner[key]
    elif has_items:
        owner[key] = value
    elif value is _ABSENT:
        delattr(owner, key)
    else:
        setattr(owner, key, value)
