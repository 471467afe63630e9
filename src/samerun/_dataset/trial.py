"""Running the user's code for a check, in a process where it would not otherwise have run.

A data set that opens a file on first use could no longer be pickled afterwards, and would hand the
open file to any fork. So what the code fills in on first use is taken out again.
"""

from __future__ import annotations

import contextlib
import threading
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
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


@dataclass
class Trace:
    may_leak: bool = False
    """Whether a number was taken out. It may be a file descriptor, which then stays open."""


@contextlib.contextmanager
def leaving_no_trace(*code: object) -> Iterator[Trace]:
    """Put back the code's own generators, and its variables if it has filled in an empty one."""
    reach, trace = Reach(*code), Trace()
    states = [(each, each.state()) for each in owned_generators(reach)]
    holders = [(owner, names, _variables(owner, names)) for owner, names in _holders(reach)]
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
    now, is_dict = _variables(owner, names), isinstance(owner, dict)
    for key in now.keys() - before.keys():
        owner.pop(key) if is_dict else delattr(owner, key)
    for key, value in before.items():
        if now.get(key, _ABSENT) is not value:
            owner.update({key: value}) if is_dict else setattr(owner, key, value)
