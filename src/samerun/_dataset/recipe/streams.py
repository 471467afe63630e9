"""`Stream`: samples that can only be read in turn, and how their raw items are read.

Every rank reads all raw items, in the training process, so the iterable never sees a worker and
has nothing to shard by. Only the transforms are shared out.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from samerun._dataset.checks.restarts import FIRST_ITEMS, Starts
from samerun._dataset.recipe.nodes import Functions, Handed, Leaf, Mapped
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, show
from samerun._order.seeds import derived_seed
from samerun._samples.global_rng import Guard, loaded_generators, turn
from samerun._samples.values import snapshot

_ITEMS_AT_A_TIME = 256
_started: weakref.WeakSet[Any] = weakref.WeakSet()  # generators, which cannot start again


@dataclass(frozen=True, eq=False)
class StreamRecipe:
    factory: Any
    starts: Starts
    functions: Functions = ()

    def transforms(self) -> Recipe:
        return Recipe(functools.reduce(Mapped, self.functions, Leaf(Handed())))  # type: ignore[arg-type]


class RawItems:
    """One epoch of a stream. To the iterable, the global generators seem to be its own."""

    def __init__(
        self, stream: StreamRecipe, seed: int, epoch: int, *, is_shared: bool = False
    ) -> None:
        """`is_shared` says that other ranks read the same items."""
        stream = getattr(stream, "_recipe", stream)  # TRANSITION
        self._is_shared = is_shared
        self._factory, self._seed, self._epoch = stream.factory, seed, epoch
        self._stream, self._starts = stream, stream.starts
        self._start_number = 0  # which of the factory's starts `_items` came from
        self._items: Iterator[Any] | None = None
        self._states: dict[Any, Any] = {}
        self.count = 0
        """The items read so far."""

    def take(self, count: int) -> list[Any]:
        """Return the next items, which are fewer only at the end."""
        if self.count:
            return self._take(count)
        self._starts.try_a_copy(self._first_items_of, is_shared=self._is_shared)
        with self._starts.first_start():
            items = self._take(count)
        self._starts.check(self._seed, self._epoch, items, self._first_items_again)
        return items

    def _first_items_of(self, factory: Any) -> list[Any]:
        return RawItems(StreamRecipe(factory, Starts(factory)), self._seed, self._epoch)._take(
            FIRST_ITEMS
        )

    def _first_items_again(self) -> list[Any]:
        items = RawItems(self._stream, self._seed, self._epoch)._take(FIRST_ITEMS)
        self._items, self._states = None, {}  # That start may have moved what this one reads.
        return items

    def _take(self, count: int) -> list[Any]:
        if self._starts.shares_a_file and self._start_number != self._starts.count:
            self._items, self._states = None, {}  # A later start has rewound it, so replay.
        with turn(), Guard() as guard:
            while True:
                self._lend_generators()
                items = self._read(count)
                if not guard.adopt():
                    break
                # The iterable has imported torch, and may have drawn from it unseeded.
                self._items, self._states = None, {}
            self._states = {generator: generator.get_state() for generator in loaded_generators()}
        self.count += len(items)
        return items

    def _lend_generators(self) -> None:
        for generator in loaded_generators():
            if generator in self._states:
                generator.set_state(self._states[generator])
            else:
                seed = derived_seed("stream", self._seed, self._epoch, generator.stream)
                generator.seed(seed & 0xFFFF_FFFF)

    def _read(self, count: int) -> list[Any]:
        if self._items is None:
            self._starts.before_start()
            self._start_number = self._starts.count
            self._items = islice(_opened(self._factory, self._epoch), self.count, None)
        items: list[Any] = []
        try:
            # A generator may fill the same array or dict again for its next item.
            items.extend(map(snapshot, islice(self._items, count)))
        except Exception as error:
            place = self.count + len(items)
            raise SampleError(
                f"The stream failed at item {place:,} of epoch {self._epoch}: "
                f"{type(error).__name__}: {error}",
                [place],
            ) from error
        return items


def _opened(factory: Any, epoch: int) -> Iterator[Any]:
    is_factory = isinstance(factory, type) or not isinstance(factory, Iterable)
    items = factory() if is_factory else factory
    hugging_face = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if isinstance(items, hugging_face) and getattr(items, "_distributed", None):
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
    iterator: Iterator[Any] = iter(items)
    if isinstance(iterator, types.GeneratorType):
        if iterator in _started:
            raise ValueError(
                "The stream's factory returned a generator that has been read before, so its first "
                "items are used up. Make a new one in each call: Stream(generate), uncalled."
            )
        _started.add(iterator)
    return iterator


def all_items(stream: StreamRecipe) -> Iterator[Any]:
    raw = RawItems(stream, seed=0, epoch=0)
    while items := raw.take(_ITEMS_AT_A_TIME):
        yield from items
