"""Noticing a stream that does not start afresh, because its factory reads on from one open file.

A factory may hold a file and rewind it, or shuffle by the epoch, so neither a shared iterator nor
other first items prove a fault. Two starts of one epoch that give other first items do.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

from samerun._dataset.own_generators import Owned, owned_generators
from samerun._samples.values import differ, snapshot
from samerun._workers import notices
from samerun._workers.reach import Reach

FIRST_ITEMS = 8
_RESEEDING = {"seed", "manual_seed", "set_state", "setstate", "state"}


class Starts:
    """How one factory's iterables have begun. All streams and loaders over it share this."""

    def __init__(self, factory: object) -> None:
        self._factory = factory
        self._last: tuple[object, list[Any]] | None = None
        self._iterator: str | None = None  # the name of one that the factory holds
        self._is_searched = self._has_warned = self._is_proved = False
        self.count = 0
        self.shares_a_file = False
        """Whether each start may move the file that an earlier one is still reading."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Starts, (self._factory,)

    def before_start(self) -> None:
        if self.count and not self._is_searched:  # by now, what is opened on first use is open
            self._is_searched = True
            held = [(name, each) for name, each in Reach(self._factory).found if _is_input(each)]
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
                self._warn(
                    "The stream began with other items when its epoch was started again, so ranks "
                    "and resumes would not agree on it. Its factory must give all the items each "
                    "time, in one order for each epoch: use up no queue or list, and shuffle with "
                    "random or numpy.random, which are seeded."
                )
        elif is_repeat or not items or not self._agrees(start_again):
            self._last = last
            problem = "has lost its first items" if items else "is empty"
            raise ValueError(
                f"The stream {problem} in epoch {epoch}: its factory reads on from "
                f"{self._iterator}, whose items a peek or an earlier epoch has used up. Open the "
                "file, or make the iterator, inside the factory: Stream(lambda: open(path))."
            )

    def _agrees(self, start_again: Callable[[], list[Any]]) -> bool:
        assert self._last is not None
        self._is_proved = not _differ(self._last[1], start_again())
        return self._is_proved

    def own_generators(self) -> list[tuple[Owned, Any]]:
        """Return the generators that the factory holds and never seeds, with their states."""
        if self.count:
            return []
        # A stream cannot be read twice to see if draws matter, and a library's often do not.
        reach = Reach(self._factory, enters_libraries=False)
        owned = [] if reach.words & _RESEEDING else owned_generators(reach)
        return [(each, each.state()) for each in owned]

    def check_generators(self, before: list[tuple[Owned, Any]]) -> None:
        if moving := [str(each) for each, state in before if each.has_left(state)]:
            self._warn(
                f"The stream draws from a random generator of its own: {moving[0]}. samerun cannot "
                "seed it, so ranks, or a resume, may get other items. Draw from random or "
                "numpy.random, which are seeded for each epoch, or from samerun.rng() in map()."
            )

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            notices.warn(message)


def _is_input(value: Any) -> bool:
    if issubclass(type(value), io.IOBase):
        return not value.closed and bool(value.readable())
    return issubclass(type(value), Iterator)


def _differ(a: list[Any], b: list[Any]) -> bool:
    """Compare as many items as both have."""
    count = min(len(a), len(b))
    return bool(a) != bool(b) or differ(a[:count], b[:count])
