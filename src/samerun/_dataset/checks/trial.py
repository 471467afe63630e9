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
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from samerun._dataset.checks.holders import ABSENT, Holder, assign, holders_in
from samerun._dataset.checks.own_generators import owned_generators
from samerun._workers.reach import MEMOISED, Reach

_MOST_NAMESPACES = 8


@dataclass
class Trace:
    may_leak: bool = False
    """Whether a bare file descriptor was taken out, which then stays open."""
    namespaces: list[dict[Any, Any]] = field(default_factory=list)
    """The attributes of the user's nearest objects."""
    must_be_undone: bool = False
    """Set it to have the variables put back even if no handle was opened."""


@contextlib.contextmanager
def leaving_no_handles(*code: object) -> Iterator[Trace]:
    """Put back the code's own generators, and all its variables if it opens a handle meanwhile.

    Any of them may say that the handle is open. Without a handle, a cache that it fills stays.
    """
    reach, trace = Reach(*code), Trace()
    states = [(each, each.state()) for each in owned_generators(reach)]
    before = [(holder, holder.contents()) for holder in holders_in(reach)]
    named = [holder.owner for holder, _ in before if holder.names is None and not holder.is_data]
    trace.namespaces = [owner for owner in named if type(owner) is dict][:_MOST_NAMESPACES]
    uncalled = [each for _, each in reach.of_type(MEMOISED) if not each.cache_info().currsize]
    descriptors = _descriptors()
    try:
        yield trace
    finally:
        for each, state in states:
            each.restore(state)
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            kinds = _first_handles(before, _descriptors() - descriptors)
            if kinds or trace.must_be_undone:
                for holder, contents in before:
                    holder.put_back(contents)
                for function in uncalled:  # It may have filled a variable that is empty again.
                    function.cache_clear()
            if any(kind.__module__ == "sqlite3" for kind in kinds):
                gc.collect()  # A connection refers to itself, and would keep its locks until then.
        trace.may_leak = int in kinds


def _first_handles(before: list[tuple[Holder, Any]], opened: set[int]) -> set[type]:
    """Return the types of the new handles, where that of a bare file descriptor is `int`.

    There are none if an older handle has made way for them, since it may be closed by now.
    """
    from samerun._workers.pickling import obstacle  # It is slow to import.

    def is_handle(value: Any) -> bool:
        if type(value) is int:
            return value in opened
        return isinstance(value, io.IOBase) or obstacle(value) is not None

    filled, replaced = [], []
    for holder, contents in before:
        old, now = holder.variables_in(contents), holder.variables()
        new = [key for key in now if now[key] is not old.get(key, ABSENT)]
        filled += [now[key] for key in new if _is_unset(old.get(key))]
        replaced += [old[key] for key in old if old[key] is not now.get(key, ABSENT)]
    kinds = set(map(type, filter(is_handle, filled)))
    older = (value for value in replaced if type(value) is not int and is_handle(value))
    return kinds if kinds and next(older, ABSENT) is ABSENT else set()


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (type(value) in (int, str) and value in (-1, ""))


def _descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # The listing's own is closed again.
    return {number for number in listed if os.path.lexists(f"/dev/fd/{number}")}


@contextlib.contextmanager
def hiding_lazy_handles(code: object, trial: Callable[[], bool]) -> Iterator[None]:
    """Hide the handles that `trial`, which says if it succeeded, opens again. Or else none."""
    from samerun._workers.pickling import obstacle  # It is slow to import.

    holders = list(holders_in(Reach(code)))
    for empty in (None, ABSENT):  # The code tests either `is None` or `hasattr`.
        with contextlib.ExitStack() as hidden:
            spots: list[tuple[Any, Any, type]] = []
            while (handle := obstacle(code)) is not None and (found := _spots(holders, handle)):
                for owner, key in found:
                    hidden.callback(assign, owner, key, handle)
                    assign(owner, key, empty if isinstance(owner, dict) else None)
                    spots.append((owner, key, type(handle)))
            if handle is None and _are_filled_again(spots, code, trial):
                yield
                return
    yield


def _spots(holders: list[Holder], value: object) -> list[tuple[Any, Any]]:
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
            if kind in map(type, Holder(owner).variables().values())
        }
    return has_worked and filled == {id(owner) for owner, _, _ in spots}
