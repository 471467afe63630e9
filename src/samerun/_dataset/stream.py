"""`Stream`: samples that can only be read sequentially. A `StreamRecipe` does the work."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe.streams import RestartCheck, StreamRecipe
from samerun._errors import check_callable, show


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
        self._recipe = StreamRecipe(factory, RestartCheck(factory))

    def __repr__(self) -> str:
        return f"<samerun.Stream of {show(self._recipe.factory)}>"

    def map(self, fn: Callable[[Any], Any]) -> Stream:
        """Return a stream of `fn(item)`, which each rank computes for its own share alone.

        It may use random numbers as in `Dataset.map`. An item's id is its position in the epoch.
        """
        check_callable("The argument of map()", fn)
        mapped: Stream = copy.copy(self)
        mapped._recipe = dataclasses.replace(self._recipe, functions=(*self._recipe.functions, fn))
        return mapped

    def cache(self, *, key: str | None = None, workers: int | None = None) -> Dataset:
        """Read the stream to its end, and return a `Dataset` that can be shuffled and resumed.

        The items are those of epoch 0 under seed 0. Transforms may not use random numbers.

        Args:
            key: As in `Dataset.cache`.
            workers: Processes to use; by default one per core, for long work. Changes speed only.
        """
        from samerun._dataset.operations.caching.cache import cached_stream

        return Dataset(cached_stream(self._recipe, key, workers))

    def __samerun__(self) -> StreamRecipe:
        return self._recipe


def stream_recipe_of(stream: Stream) -> StreamRecipe:
    return stream.__samerun__()
