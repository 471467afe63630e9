"""`Stream`: samples that can only be read in turn, and how their raw items are read.

Every rank reads all raw items, in the training process, so the iterable never sees a worker and
has nothing to shard by. Only the transforms are shared out.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from samerun._dataset.checks.restarts import FIRST_ITEMS, Starts
from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.nodes import Functions, Handed, Leaf, Mapped, Node
from samerun._errors import SampleError, check_callable, show
from samerun._order.seeds import derived_seed
from samerun._samples.global_rng import Guard, loaded_generators, turn
from samerun._samples.values import snapshot

_ITEMS_AT_A_TIME = 256
_started: weakref.WeakSet[Any] = weakref.WeakSet()  # generators, which cannot start again


class Stream:
    """An iterable of unknown length, for a `Loader`: a generator, an `IterableDataset`, a tf.data
    pipeline or a Hugging Face stream.

    Args:
        factory: Returns a new iterable for each epoch. It must yield the same items on every rank,
            all of them: the loader does the sharding. It may draw from `random`, `numpy.random`
            and torch's CPU generator, which are seeded for each epoch. An object that can be
            iterated again and again may be passed as it is.

    >>> from samerun import Loader
    >>> squares = Stream(lambda: iter(range(5))).map(lambda x: x * x)
    >>> [batch.tolist() for batch in Loader(squares, global_batch_size=3)]
    [[0, 1, 4], [9, 16]]
    """

    __module__ = "samerun"

    def __init__(self, factory: Callable[[], Iterable[Any]] | Iterable[Any]) -> None:
        is_iterable = isinstance(factory, Iterable) and not isinstance(factory, str | bytes)
        if isinstance(factory, Iterator) or not (callable(factory) or is_iterable):
            raise TypeError(
                f"Stream cannot start {show(factory)} again for another epoch or a resume. Pass a "
                "function that returns the iterable, uncalled: Stream(generate)."
            )
        self._factory, self._starts = factory, Starts(factory)
        self._functions: Functions = ()

    def __repr__(self) -> str:
        return f"<samerun.Stream of {show(self._factory)}>"

    def map(self, fn: Callable[[Any], Any]) -> Stream:
        """Return a stream of `fn(item)`, which each rank computes for its own share alone.

        It may draw as in `Dataset.map`. An item's id is its place in the epoch.
        """
        check_callable("The argument of map()", fn)
        mapped = copy.copy(self)
        mapped._functions = (*self._functions, fn)
        return mapped

    def cache(self, *, key: str | None = None, workers: int | None = None) -> Dataset:
        """Read the stream to its end, and return a `Dataset` that can be shuffled and resumed.

        The items are those of epoch 0 under seed 0. A transform that draws is refused.

        Args:
            key: As in `Dataset.cache`.
            workers: Processes to use; by default the cores, for long work. Changes speed only.
        """
        from samerun._dataset.operations.caching import cached_stream

        items = functools.partial(_all_items, self)
        parts = self._factory, self._functions
        return cached_stream(parts, items, self._functions, workers, key)

    def _node(self) -> Node:
        return functools.reduce(Mapped, self._functions, Leaf(Handed()))  # type: ignore[arg-type]


class RawItems:
    """One epoch of a stream. To the iterable, the global generators seem to be its own."""

    def __init__(self, stream: Stream, seed: int, epoch: int, *, is_shared: bool = False) -> None:
        """`is_shared` says that other ranks read the same items."""
        self._is_shared = is_shared
        self._factory, self._seed, self._epoch = stream._factory, seed, epoch
        self._stream, self._starts = stream, stream._starts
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
        return RawItems(Stream(factory), self._seed, self._epoch)._take(FIRST_ITEMS)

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


def _all_items(stream: Stream) -> Iterator[Any]:
    raw = RawItems(stream, seed=0, epoch=0)
    while items := raw.take(_ITEMS_AT_A_TIME):
        yield from items
