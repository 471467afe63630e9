"""Trial runs of the user's code, and the files and connections that it opens on first use.

Once a data set has opened such a handle it cannot be pickled, and any fork would inherit it. So a
trial run removes those that it opens. A handle that the user opened, say by looking at `data[0]`,
is hidden while workers start, if a trial shows that the code then opens another.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from samerun._dataset.checks.holders import ABSENT, Holder, assign, holders_in
from samerun._dataset.checks.own_generators import owned_generators, restoring
from samerun._workers.object_graph import MEMOISED, ObjectGraph

_MOST_NAMESPACES = 8


@dataclass
class Trace:
    """What a trial run found, and a way to ask for more of it to be undone."""

    may_leak: bool = False
    """Whether a bare file descriptor was removed, which then stays open."""
    namespaces: list[dict[Any, Any]] = field(default_factory=list)
    """The attributes of the user's nearest objects."""
    must_be_undone: bool = False
    """Set it to have the variables restored even if no handle was opened."""


@contextlib.contextmanager
def leaving_no_handles(*code: object) -> Iterator[Trace]:
    """Restore the code's own generators, and all its variables if it opens a handle meanwhile.

    Any variable may record that the handle is open. Without a handle, a cache that it fills stays.
    """
    graph, trace = ObjectGraph(*code), Trace()
    before = [(holder, holder.contents()) for holder in holders_in(graph)]
    named = [holder.owner for holder, _ in before if holder.names is None and not holder.is_data]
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
                for holder, contents in before:
                    holder.restore(contents)
                for function in uncalled:  # It may have filled a variable that is empty again.
                    function.cache_clear()
            if any(kind.__module__ == "sqlite3" for kind in kinds):
                gc.collect()  # A connection refers to itself, and would keep its locks until then.
        trace.may_leak = int in kinds


def _new_handle_types(before: list[tuple[Holder, Any]], opened: set[int]) -> set[type]:
    """Return the types of the new handles, where that of a bare file descriptor is `int`.

    There are none if they replace an older handle, since that may be closed by now.
    """
    from samerun._workers.pickling import first_unpicklable  # It is slow to import.

    def is_handle(value: object) -> bool:
        if type(value) is int:
            return value in opened
        return isinstance(value, io.IOBase) or first_unpicklable(value) is not None

    filled, replaced = [], []
    for holder, contents in before:
        old, now = holder.variables_in(contents), holder.variables()
        new = [key for key in now if now[key] is not old.get(key, ABSENT)]
        filled += [now[key] for key in new if _is_unset(old.get(key))]
        replaced += [old[key] for key in old if old[key] is not now.get(key, ABSENT)]
    kinds = set(map(type, filter(is_handle, filled)))
    if kinds and any(type(value) is not int and is_handle(value) for value in replaced):
        return set()
    return kinds


def _is_unset(value: object) -> bool:
    return value is None or value is False or (type(value) in (int, str) and value in (-1, ""))


def _descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # The listing's own is closed again.
    return {number for number in listed if os.path.lexists(f"/dev/fd/{number}")}


@contextlib.contextmanager
def hiding_lazy_handles(code: object, trial: Callable[[], bool]) -> Iterator[None]:
    """Hide the code's open handles if `trial` then reopens them. It returns whether it worked."""
    from samerun._workers.pickling import first_unpicklable  # It is slow to import.

    holders = list(holders_in(ObjectGraph(code)))
    for empty in (None, ABSENT):  # The code tests either `is None` or `hasattr`.
        with contextlib.ExitStack() as hidden:
            variables: list[tuple[object, object, type]] = []
            while (handle := first_unpicklable(code)) is not None:
                if not (found := _variables_holding(holders, handle)):
                    break
                for owner, key in found:
                    hidden.callback(assign, owner, key, handle)
                    assign(owner, key, empty if isinstance(owner, dict) else None)
                    variables.append((owner, key, type(handle)))
            if handle is None and _are_reopened(variables, code, trial):
                yield
                return
    yield


def _variables_holding(holders: list[Holder], value: object) -> list[tuple[object, object]]:
    found = {
        (id(holder.owner), key): (holder.owner, key)
        for holder in holders
        for key, each in holder.variables().items()
        if each is value
    }
    return list(found.values())


def _are_reopened(
    variables: list[tuple[object, object, type]], code: object, trial: Callable[[], bool]
) -> bool:
    """One new handle in each holder is enough: a few rows need not open all of its files."""
    with leaving_no_handles(code):
        has_worked = trial()
        filled = {
            id(owner)
            for owner, _, kind in variables
            if kind in map(type, Holder(owner).variables().values())
        }
    return has_worked and filled == {id(owner) for owner, _, _ in variables}
