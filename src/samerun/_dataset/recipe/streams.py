"""What a `Stream` holds, and how its raw items are read.

Every rank reads all raw items, in the training process, so the iterable never sees a worker and
has nothing to shard by. Only the transforms are divided among ranks and workers.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from samerun._compat.hugging_face import is_split_by_node
from samerun._dataset.checks.restarts import FIRST_ITEMS, RestartCheck
from samerun._dataset.recipe.nodes import Chain, Leaf, StreamSource
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import SampleError, show
from samerun._order.seeds import derived_seed
from samerun._samples.global_rng import GlobalGenerator, Guard, loaded_generators, turn
from samerun._samples.types import Sample
from samerun._samples.values import snapshot

Factory = Callable[[], Iterable[Sample]] | Iterable[Sample]

_started_generators: weakref.WeakSet[Iterator[Sample]] = weakref.WeakSet()


@dataclass(frozen=True, eq=False)
class StreamRecipe:
    factory: Factory
    restarts: RestartCheck
    functions: Chain = ()

    def transforms(self) -> Recipe:
        """Return the recipe that turns raw items into samples."""
        return Recipe(Leaf(StreamSource())).map(*self.functions)


class RawItems:
    """One epoch of a stream. The iterable gets states of the global generators to itself."""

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
        """Return the next items, which are fewer only at the end."""
        if self.count:
            return self.take_unchecked(count)
        self._restarts.try_a_copy(self._first_items_of, is_shared=self._is_shared)
        with self._restarts.first_start():
            items = self.take_unchecked(count)
        self._restarts.check(self._seed, self._epoch, items, self._first_items_again)
        return items

    def take_unchecked(self, count: int) -> list[Sample]:
        """Return the next items, without checking that the stream starts alike each time."""
        if self._restarts.shares_a_file and self._start_number != self._restarts.count:
            self._start_over()  # A later start has moved the file.
        with turn(), Guard() as guard:
            while True:
                for generator in loaded_generators():
                    if generator in self._states:
                        generator.set_state(self._states[generator])
                    else:
                        seed = derived_seed("stream", self._seed, self._epoch, generator.stream)
                        generator.seed(seed & 0xFFFF_FFFF)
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

    def _first_items_of(self, factory: Factory) -> list[Sample]:
        stream = StreamRecipe(factory, RestartCheck(factory))
        return RawItems(stream, self._seed, self._epoch).take_unchecked(FIRST_ITEMS)

    def _first_items_again(self) -> list[Sample]:
        items = RawItems(self._stream, self._seed, self._epoch).take_unchecked(FIRST_ITEMS)
        self._start_over()  # That start may have moved what this one reads from.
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
