"""Noticing a stream that does not give the same items each time that it starts.

A factory may hold a file and rewind it, or shuffle by the epoch, so neither a shared iterator nor
other first items prove a fault. Two starts of one epoch that give other first items do. Where ranks
must agree, or the factory has a generator of its own, a copy of it is started twice to find out.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from samerun._dataset.checks.holders import MOST_COPIED_ITEMS
from samerun._dataset.checks.own_generators import FRESH, owned_generators
from samerun._dataset.checks.trial import leaving_no_handles
from samerun._samples.values import differ, snapshot
from samerun._workers import notices
from samerun._workers.reach import Reach

FIRST_ITEMS = 8
_COUNTERS = itertools.count, itertools.cycle  # They give a factory seeds more often than items.
_INSIDE = "Open the file, or make the iterator, inside the factory: Stream(lambda: open(path))."


class Starts:
    """How one factory's iterables have begun. All streams and loaders over it share this."""

    def __init__(self, factory: object) -> None:
        self._factory = factory
        self._last: tuple[object, list[Any]] | None = None
        self._iterator: str | None = None  # the name of one that the factory holds
        self._is_searched = self._has_warned = self._is_proved = False
        self._was_tried = False
        self.count = 0
        self.shares_a_file = False
        """Whether each start may move the file that an earlier one is still reading."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Starts, (self._factory,)

    def before_start(self) -> None:
        if self.count and not self._is_searched:  # by now, what is opened on first use is open
            self._is_searched = True
            held = self._inputs()
            self._iterator = held[0][0] if held else None
            self.shares_a_file = any(isinstance(each, io.IOBase) for _, each in held)
        self.count += 1

    def check(
        self, seed: int, epoch: int, items: list[Any], start_again: Callable[[], list[Any]]
    ) -> None:
        """Judge the first items of an epoch."""
        is_repeat = self._last is not None and self._last[0] == (seed, epoch)
        if self._last and items and not is_repeat and (self._is_proved or not self._iterator):
            return  # Another epoch may begin otherwise, and nothing speaks of a fault.
        last, self._last = self._last, ((seed, epoch), snapshot(items[:FIRST_ITEMS]))
        if last is None or not _differ(last[1], self._last[1]):
            return
        if self._iterator is None:
            if is_repeat:
                self._warn_of_other_items()
        elif is_repeat or not items or not self._agrees(start_again):
            self._last = last
            problem = "has lost its first items" if items else "is empty"
            raise ValueError(
                f"The stream {problem} in epoch {epoch}: its factory reads on from "
                f"{self._iterator}, whose items a peek or an earlier epoch has used up. {_INSIDE}"
            )

    def _agrees(self, start_again: Callable[[], list[Any]]) -> bool:
        assert self._last is not None
        self._is_proved = not _differ(self._last[1], start_again())
        return self._is_proved

    def try_a_copy(self, first_items: Callable[[Any], list[Any]], *, is_shared: bool) -> None:
        """Start a copy of the factory twice, since a start may change the user's own."""
        if self._was_tried:
            return
        self._was_tried, reach = True, Reach(self._factory, enters_libraries=False)
        owned = owned_generators(reach)
        is_doubtful = is_shared or owned or reach.words & (FRESH - {"seed"})
        used = [space[name] for space, names in reach.globals for name in names & space.keys()]
        if is_doubtful and self._can_be_tried(reach, used):
            from samerun._workers import batch_pickling

            are_unequal = False
            # The real start will tell of a failure.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                twin, _ = batch_pickling.twin(
                    (self._factory, used)
                )  # fails for a connection or a queue
                # It shares modules and classes. What it sets up there once must stay, as after a
                # peek, but not what makes one start differ from the last.
                with leaving_no_handles(twin) as trace:
                    trace.must_be_undone = True
                    are_unequal = _differ(first_items(twin), first_items(twin))
                    trace.must_be_undone = are_unequal
            if are_unequal:
                self._warn_of_other_items(f" It draws from {owned[0]}." if owned else "")

    def _can_be_tried(self, reach: Reach, used: list[Any]) -> bool:
        """Say no if a copy would be large, or if its start would use up what cannot be put back."""
        items = sum(len(each) for _, each in reach.found if type(each) in (list, tuple, dict, set))
        items += sum(each.size for each in used if type(each) is np.ndarray)
        uses_up = "stdin" in reach.words or reach.of_type(*_COUNTERS) or self._inputs()
        return items <= MOST_COPIED_ITEMS and not uses_up

    @contextlib.contextmanager
    def first_start(self) -> Iterator[None]:
        """Warn if the very first start reads on from a file that the user has read from."""
        reach = None if self.count else Reach(self._factory, enters_libraries=False)
        found = reach.of_type(io.IOBase) if reach and "seek" not in reach.words else []
        files = [(name, file, _position(file)) for name, file in found if _is_input(file)]
        yield
        for name, file, before in files:
            if before is None or (before and _position(file) != before):
                self._warn(
                    f"The stream reads on from {name}, which has been read from before. If that "
                    f"was a peek, the stream has lost its first items. {_INSIDE}"
                )

    def _inputs(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in Reach(self._factory).found if _is_input(each)]

    def _warn_of_other_items(self, cause: str = "") -> None:
        self._warn(
            "The stream began with other items when its epoch was started again, so ranks and "
            f"resumes would not agree on it.{cause} Its factory must give all the items each time, "
            "in one order for each epoch: use up no queue or list, and shuffle with random or "
            "numpy.random, which are seeded, or with a seed that you pass."
        )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            notices.warn(message)


def _is_input(value: Any) -> bool:
    if issubclass(type(value), io.IOBase):
        return not value.closed and value.readable() and "a" not in str(getattr(value, "mode", ""))
    return issubclass(type(value), Iterator) and not issubclass(type(value), _COUNTERS)


def _position(file: Any) -> int | None:
    """Return None for a text file that a loop has been left in, which cannot tell."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell()) if file.seekable() else 0
    return None


def _differ(a: list[Any], b: list[Any]) -> bool:
    """Compare as many items as both have."""
    count = min(len(a), len(b))
    return bool(a) != bool(b) or differ(a[:count], b[:count])
