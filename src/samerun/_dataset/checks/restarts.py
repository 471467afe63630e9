"""Noticing a stream that does not give the same items each time that it starts.

A factory may hold a file and rewind it, or shuffle by the epoch, so neither a shared iterator nor
other first items prove a fault. Two starts of one epoch with other first items do. Where ranks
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

from samerun._dataset.checks.own_generators import ENTROPY, owned_generators
from samerun._dataset.checks.trial import MOST_COPIED_ITEMS, leaving_no_handles
from samerun._samples.types import Sample
from samerun._samples.values import differ, snapshot
from samerun._workers import user_warnings
from samerun._workers.object_graph import ObjectGraph

FIRST_ITEMS = 8
_COUNTERS = itertools.count, itertools.cycle  # A factory mostly takes seeds from these, not items.
_ADVICE = "Open the file, or make the iterator, inside the factory: Stream(lambda: open(path))."


class RestartCheck:
    """Compares the starts of one factory. All streams and loaders over it share one of these."""

    def __init__(self, factory: object) -> None:
        self._factory = factory
        self._last: tuple[tuple[int, int], list[Sample]] | None = None
        """The seed and epoch of the last start, and its first items."""
        self._iterator_name: str | None = None  # of an iterator that the factory holds
        self._is_searched = self._has_warned = self._starts_alike = self._was_tried = False
        self.count = 0  # of the starts so far
        self.shares_a_file = False
        """Whether each start may move the file that an earlier one is still reading."""

    def __reduce__(self) -> tuple[object, ...]:
        return RestartCheck, (self._factory,)

    def before_start(self) -> None:
        if self.count and not self._is_searched:  # What is opened lazily is open by now.
            self._is_searched = True
            held = self._held_iterators()
            self._iterator_name = held[0][0] if held else None
            self.shares_a_file = any(isinstance(each, io.IOBase) for _, each in held)
        self.count += 1

    def check(
        self, seed: int, epoch: int, items: list[Sample], start_again: Callable[[], list[Sample]]
    ) -> None:
        """Warn or raise if the first items of an epoch show that the stream has lost some."""
        is_repeat = self._last is not None and self._last[0] == (seed, epoch)
        seems_sound = items and (self._starts_alike or not self._iterator_name)
        if self._last and not is_repeat and seems_sound:
            return  # Another epoch may begin with other items.
        last, self._last = self._last, ((seed, epoch), snapshot(items[:FIRST_ITEMS]))
        if last is None or not _differ(last[1], self._last[1]):
            return
        if self._iterator_name is None:
            if is_repeat:
                self._warn_of_other_items()
            return
        if items and not is_repeat:
            self._starts_alike = not _differ(self._last[1], start_again())
        if is_repeat or not items or not self._starts_alike:
            self._last = last
            problem = "has lost its first items" if items else "is empty"
            raise ValueError(
                f"The stream {problem} in epoch {epoch}: its factory reads on from "
                f"{self._iterator_name}, whose items a peek or an earlier epoch has used up. "
                f"{_ADVICE}"
            )

    def try_a_copy(self, first_items: Callable[[Any], list[Sample]], *, is_shared: bool) -> None:
        """Start a copy of the factory twice, since a start may change the user's own."""
        if self._was_tried:
            return
        self._was_tried = True
        graph = ObjectGraph(self._factory, enters_libraries=False)
        owned = owned_generators(graph)
        is_doubtful = is_shared or owned or graph.used_names & (ENTROPY - {"seed"})
        used = [space[name] for space, names in graph.namespaces for name in names & space.keys()]
        if not is_doubtful or not self._can_be_tried(graph, used):
            return
        from samerun._workers import batch_pickling

        are_unequal = False
        # A connection or a queue cannot be copied. The real start reports any other failure.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            copy, _ = batch_pickling.local_copy((self._factory, used))
            # The copy shares modules and classes. What it sets up there once must stay, as after
            # a peek, but not what makes one start differ from the last.
            with leaving_no_handles(copy) as trace:
                trace.must_be_undone = True
                are_unequal = _differ(first_items(copy), first_items(copy))
                trace.must_be_undone = are_unequal
        if are_unequal:
            self._warn_of_other_items(f" It draws from {owned[0]}." if owned else "")

    def _can_be_tried(self, graph: ObjectGraph, used: list[object]) -> bool:
        """Return False if a copy would be large, or starting it would consume an iterator."""
        containers = (each for _, each in graph.objects if type(each) in (list, tuple, dict, set))
        items = sum(map(len, containers))
        items += sum(each.size for each in used if type(each) is np.ndarray)
        uses_up = "stdin" in graph.used_names or graph.of_type(*_COUNTERS) or self._held_iterators()
        return items <= MOST_COPIED_ITEMS and not uses_up

    @contextlib.contextmanager
    def first_start(self) -> Iterator[None]:
        """Warn if the very first start reads on from a file that the user has read from."""
        found = []
        if not self.count:
            graph = ObjectGraph(self._factory, enters_libraries=False)
            found = [] if "seek" in graph.used_names else graph.of_type(io.IOBase)
        files = [(name, file, _file_position(file)) for name, file in found if _is_consumable(file)]
        yield
        for name, file, before in files:
            if before is None or (before and _file_position(file) != before):
                self._warn(
                    f"The stream reads on from {name}, which has been read from before. If that "
                    f"was a peek, the stream has lost its first items. {_ADVICE}"
                )

    def _held_iterators(self) -> list[tuple[str, object]]:
        objects = ObjectGraph(self._factory).objects
        return [(name, each) for name, each in objects if _is_consumable(each)]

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
            user_warnings.warn(message)


def _is_consumable(value: Any) -> bool:
    """Return whether this is an iterator, or a file that is open for reading."""
    if issubclass(type(value), io.IOBase):
        return not value.closed and value.readable() and "a" not in str(getattr(value, "mode", ""))
    return issubclass(type(value), Iterator) and not issubclass(type(value), _COUNTERS)


def _file_position(file: io.IOBase) -> int | None:
    """Return None for a text file in the middle of a loop, whose `tell` fails."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell()) if file.seekable() else 0
    return None


def _differ(a: list[Sample], b: list[Sample]) -> bool:
    """Compare as many items as both have."""
    count = min(len(a), len(b))
    return bool(a) != bool(b) or differ(a[:count], b[:count])
