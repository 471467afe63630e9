"""A `Stream`'s recipe, the reader of its raw items, and a check that restarts repeat them.

Every rank reads all raw items, in the training process, so the iterable never sees a worker and
has nothing to shard by. Only the transforms are divided among ranks and workers.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from samerun._compat.hugging_face import is_split_by_node
from samerun._dataset.checks.own_generators import ENTROPY, owned_generators
from samerun._dataset.checks.trial import MOST_COPIED_ITEMS, leaving_no_handles
from samerun._dataset.recipe.nodes import Chain, Leaf
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, show
from samerun._order.seeds import derived_seed
from samerun._samples.global_rng import (
    GeneratorGuard,
    GlobalGenerator,
    generator_lock,
    loaded_generators,
)
from samerun._samples.snapshots import differ, snapshot
from samerun._samples.types import Sample
from samerun._sources.base import Outline
from samerun._workers import user_warnings
from samerun._workers.object_graph import ObjectGraph

Factory = Callable[[], Iterable[Sample]] | Iterable[Sample]

_FIRST_ITEMS = 8  # compared between two starts
_COUNTERS = itertools.count, itertools.cycle  # A factory mostly takes seeds from these, not items.
_ADVICE = "Open the file, or make the iterator, inside the factory: Stream(lambda: open(path))."
_ITEMS_AT_A_TIME = 256
_started_generators: weakref.WeakSet[Iterator[Sample]] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class StreamRecipe:
    factory: Factory
    restarts: RestartCheck
    functions: Chain = ()

    def transforms(self) -> Recipe:
        """Return the recipe that turns raw items into samples."""
        items = Outline(2**62, "stream")  # The loader passes the items along with each read.
        return Recipe(Leaf(items)).map(*self.functions)

    def all_items(self) -> Iterator[Sample]:
        """Yield the raw items of epoch 0 under seed 0."""
        raw = RawItems(self, seed=0, epoch=0)
        while items := raw.take(_ITEMS_AT_A_TIME):
            yield from items


class RawItems:
    """One epoch of a stream. The iterable has its own seeded states of the global generators."""

    def __init__(
        self, stream: StreamRecipe, seed: int, epoch: int, *, is_shared: bool = False
    ) -> None:
        """`is_shared` says that other ranks read the same items."""
        self._stream, self._restarts = stream, stream.restarts
        self._seed, self._epoch, self._is_shared = seed, epoch, is_shared
        self._items: Iterator[Sample] | None = None
        self._start_number = 0  # which of the factory's starts `_items` came from
        self._states: dict[GlobalGenerator, object] = {}
        self.count = 0  # of the items read so far

    def take(self, count: int) -> list[Sample]:
        """Return the next `count` items, or fewer at the end of the epoch."""
        if self.count:
            return self.take_unchecked(count)
        self._restarts.try_a_copy(self._seed, self._epoch, is_shared=self._is_shared)
        with self._restarts.first_start():
            items = self.take_unchecked(count)
        self._restarts.check(self._seed, self._epoch, items, self._first_items_again)
        return items

    def take_unchecked(self, count: int) -> list[Sample]:
        """Return the next items, without checking that the stream starts alike each time."""
        if self._restarts.shares_a_file and self._start_number != self._restarts.count:
            self._start_over()  # A later iterator has moved the shared file's position.
        with generator_lock(), GeneratorGuard() as guard:
            while True:
                for generator in loaded_generators():
                    if generator in self._states:
                        generator.set_state(self._states[generator])
                    else:
                        seed = derived_seed("stream", self._seed, self._epoch, generator.stream)
                        generator.seeder()(seed & 0xFFFF_FFFF)
                items = self._read(count)
                if not guard.adopt():
                    break
                self._start_over()  # The iterable imported torch, and may have used it unseeded.
            self._states = {generator: generator.get_state() for generator in loaded_generators()}
        self.count += len(items)
        return items

    def _start_over(self) -> None:
        """Have the next read call the factory again, and skip the items read so far."""
        self._items, self._states = None, {}

    def _first_items_again(self) -> list[Sample]:
        items = _first_items(self._stream, self._seed, self._epoch)
        self._start_over()  # The extra iterator may have advanced a source that both share.
        return items

    def _read(self, count: int) -> list[Sample]:
        if self._items is None:
            self._restarts.before_start()
            self._start_number = self._restarts.count
            self._items = islice(_start(self._stream.factory, self._epoch), self.count, None)
        items: list[Sample] = []
        try:
            # A generator may fill the same array or dict again for its next item.
            items.extend(map(snapshot, islice(self._items, count)))
        except Exception as error:
            position = self.count + len(items)
            raise SampleError(
                f"The stream failed at item {position:,} of epoch {self._epoch}: "
                f"{type(error).__name__}: {error}",
                [position],
            ) from error
        return items


def _first_items(stream: StreamRecipe, seed: int, epoch: int) -> list[Sample]:
    return RawItems(stream, seed, epoch).take_unchecked(_FIRST_ITEMS)


def _start(factory: Factory, epoch: int) -> Iterator[Sample]:
    is_callable = isinstance(factory, type) or not isinstance(factory, Iterable)
    items: Any = factory() if is_callable and callable(factory) else factory
    hugging_face = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if isinstance(items, hugging_face) and is_split_by_node(items):
        raise ValueError(
            "This Hugging Face stream has been through split_dataset_by_node, so it would be "
            "sharded twice. Remove that call: the loader gives each rank its share."
        )
    if callable(getattr(items, "set_epoch", None)):
        items.set_epoch(epoch)
    if callable(getattr(items, "as_numpy_iterator", None)):  # tf.data
        items = items.as_numpy_iterator()
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise TypeError(
            f"The stream's factory returned {show(items)}, which is not iterable. Return an "
            "iterable, or yield the items."
        )
    iterator: Iterator[Sample] = iter(items)
    if isinstance(iterator, types.GeneratorType):
        if iterator in _started_generators:
            raise ValueError(
                "The stream's factory returned a generator that has been read before, so its first "
                "items are used up. Make a new one in each call: Stream(generate), uncalled."
            )
        _started_generators.add(iterator)
    return iterator


class RestartCheck:
    """Checks that each *start* (a new iterator from one factory) repeats the same items.

    All streams and loaders over a factory share one check. A factory may rewind a file or shuffle
    by epoch, so only different first items in two starts of the same epoch prove a bug. If ranks
    must agree, or the factory owns a random generator, a copy is started twice as a test.
    """

    def __init__(self, factory: object) -> None:
        self._factory = factory
        self._last: tuple[tuple[int, int], list[Sample]] | None = None
        """The seed and epoch of the last start, and its first items."""
        self._iterator_name: str | None = None  # of an iterator that the factory holds
        self._is_searched = self._has_warned = self._starts_alike = self._was_tried = False
        self.count = 0  # of the starts so far
        self.shares_a_file = False
        """Whether a new iterator may move the position of a file that an older one still reads."""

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
        last, self._last = self._last, ((seed, epoch), snapshot(items[:_FIRST_ITEMS]))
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

    def try_a_copy(self, seed: int, epoch: int, *, is_shared: bool) -> None:
        """Compare two starts of a copy of the factory. Starting the original could change it."""
        if self._was_tried:
            return
        self._was_tried = True
        graph = ObjectGraph(self._factory, enters_libraries=False)
        owned = owned_generators(graph)
        is_doubtful = is_shared or owned or graph.used_names & (ENTROPY - {"seed"})
        used = [space[name] for space, names in graph.namespaces for name in names & space.keys()]
        containers = (each for _, each in graph.objects if type(each) in (list, tuple, dict, set))
        size = sum(map(len, containers)) + sum(a.size for a in used if type(a) is np.ndarray)
        if not is_doubtful or size > MOST_COPIED_ITEMS:
            return
        if "stdin" in graph.used_names or graph.of_type(*_COUNTERS) or self._held_iterators():
            return  # Starting the copy would consume an iterator.
        from samerun._workers import batch_pickling

        are_unequal = False
        # A connection or a queue cannot be copied. The real start reports any other failure.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            copy, _ = batch_pickling.local_copy((self._factory, used))
            # The copy shares modules and classes. What it sets up there once must stay, as after
            # a peek, but not what makes one start differ from the last.
            with leaving_no_handles(copy) as trace:
                trace.must_be_undone = True
                streams = [StreamRecipe(copy, RestartCheck(copy)) for _ in range(2)]
                are_unequal = _differ(*(_first_items(stream, seed, epoch) for stream in streams))
                trace.must_be_undone = are_unequal
        if are_unequal:
            self._warn_of_other_items(f" It draws from {owned[0]}." if owned else "")

    @contextlib.contextmanager
    def first_start(self) -> Iterator[None]:
        """Warn if the first start continues in a file that the user has already read from."""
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
    """Return whether this is an iterator or a readable file."""
    if issubclass(type(value), io.IOBase):
        return not value.closed and value.readable() and "a" not in str(getattr(value, "mode", ""))
    return issubclass(type(value), Iterator) and not issubclass(type(value), _COUNTERS)


def _file_position(file: io.IOBase) -> int | None:
    """Return None for a text file in the middle of a loop, whose `tell` fails."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell()) if file.seekable() else 0
    return None


def _differ(a: list[Sample], b: list[Sample]) -> bool:
    """Compare the common prefix. An empty list differs from any list that has items."""
    count = min(len(a), len(b))
    return bool(a) != bool(b) or differ(a[:count], b[:count])
