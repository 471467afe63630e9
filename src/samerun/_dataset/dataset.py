"""`Dataset`, and the functions that make one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from samerun._dataset.batches import own_copy
from samerun._dataset.collate import collate
from samerun._dataset.draws import Scope, inside_transform
from samerun._dataset.generators import Guard, loaded_generators
from samerun._dataset.nodes import Concatenated, Functions, Leaf, Mapped, Node, Selected, Unbatched
from samerun._dataset.reader import rows_of
from samerun._errors import check_callable, show
from samerun._order.seeds import Ids, SampleSeeds
from samerun._sources.base import BatchSource, fingerprint_of
from samerun._sources.objects import ObjectSource, wrap
from samerun._sources.tokens import TokenSource
from samerun._storage.paths import Paths


class Dataset:
    """An immutable, indexable collection of samples. It says what they are, not in which order.

    Args:
        source: Anything with `__len__` and `__getitem__`: a list, range, array, memory map, or a
            PyTorch or Hugging Face data set. It must not change afterwards.
        fingerprint: Names this version of the data. A saved state knows a wrapped object only by
            its length and this text, so set it to make a resume on other data fail.

    >>> squares = Dataset(range(10)).map(lambda x: x * x).select([2, 3])
    >>> len(squares), squares[1]
    (2, 9)
    """

    __module__ = "samerun"

    _node: Node
    _batch_functions: Functions

    def __init__(self, source: Any, *, fingerprint: str | None = None) -> None:
        if not isinstance(fingerprint, str | None):
            raise TypeError(f"fingerprint={show(fingerprint)} is not text. Pass a str, like 'v2'.")
        if not isinstance(source, Dataset):
            self._node, self._batch_functions = Leaf(wrap(source, fingerprint)), ()
            return
        self._node, self._batch_functions = source._node, source._batch_functions
        if fingerprint is not None:
            self._node = Selected(source._node, range(len(source)))
            self._node.fingerprint = fingerprint_of("named", source._node.fingerprint, fingerprint)

    def __len__(self) -> int:
        return self._node.length

    def __repr__(self) -> str:
        return f"<samerun.Dataset of {len(self):,} samples>"

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """Return one sample, with the draws that it gets in epoch 0 of a loader with seed 0.

        Called from inside a transform, it goes on with the draws of the sample being read instead.
        Only a `Loader` gives new draws each epoch. Draws in and after `map_batches` are not a
        loader's, whose batch functions see other rows.
        """
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A data set is indexed by one integer, not {show(index)}. "
                "For several samples use select()."
            ) from None
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index:,} in a data set of {len(self):,}.")
        ids = np.array([index % len(self)], np.int64)
        if inside_transform():
            return _sample(self._by_sample(), ids)
        seeds = SampleSeeds("sample", 0, 0, 0)
        with Guard() as guard:
            while True:
                values = seeds.narrow(ids)
                for generator in loaded_generators():
                    generator.seed(values[generator.stream][0])
                with Scope([], ids, seeds):
                    sample = _sample(self._by_sample(), ids)
                if not guard.adopt():
                    return sample

    def map(self, fn: Callable[[Any], Any]) -> Dataset:
        """Return a data set of `fn(sample)`, computed when a sample is read.

        `fn` may draw from `samerun.rng()`, `random`, `numpy.random` and torch's CPU generator. A
        generator that it owns is not seeded. It gets its own copy of the sample's containers and
        arrays, may be called more than once for a sample, and should have no other effect.
        """
        check_callable("The argument of map()", fn)
        return from_node(Mapped(self._by_sample(), fn))

    def map_batches(self, fn: Callable[[Any], Any]) -> Dataset:
        """Return a data set whose collated batches pass through `fn`.

        With a `micro_batch_size`, `fn` sees one micro-batch at a time and may draw random numbers.
        Without one it sees the rank's share, which depends on the rank count: it must treat each
        row on its own, and drawing is an error.
        """
        check_callable("The argument of map_batches()", fn)
        return from_node(self._node, (*self._batch_functions, fn))

    def select(self, ids: Iterable[int]) -> Dataset:
        """Return the samples with these ids, in this order. An id may come more than once."""
        return from_node(Selected(self._node, _checked_ids(ids, len(self))), self._batch_functions)

    def _by_sample(self) -> Node:
        """Return a node whose samples have passed through the batch functions too."""
        if not self._batch_functions:
            return self._node
        return Leaf(Unbatched(self._node, self._batch_functions))


def concat(datasets: Iterable[Any]) -> Dataset:
    """Return the samples of several data sets, one after the other.

    >>> list(concat([range(2), ["a"]]))
    [0, 1, 'a']
    """
    if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable):
        raise TypeError(f"concat takes a list of data sets, not {show(datasets)}: concat([a, b]).")
    nodes = [Dataset(data)._by_sample() for data in datasets]
    if not nodes:
        raise ValueError("concat was given an empty list. Pass at least one data set.")
    total = sum(node.length for node in nodes)
    if total >= 2**63:
        raise ValueError(f"The data sets hold {total:,} samples together. Keep it below 2**63.")
    return from_node(Concatenated(nodes))


def tokens(paths: Paths, *, length: int, dtype: DTypeLike = "uint16") -> Dataset:
    """Return the consecutive windows of flat token files, memory-mapped. A sample is an array.

    Args:
        paths: A file, folder or glob, or a list of them. Files are taken in the order of their
            names, however they are listed. They hold raw tokens, or are `.npy` files.
        length: Tokens per window. Windows neither overlap nor cross files, so up to `length - 1`
            tokens at the end of each file belong to no window.
        dtype: The integer type that the tokens were written with.
    """
    return from_node(Leaf(TokenSource(paths, length, dtype)))


def from_node(node: Node, batch_functions: Functions = ()) -> Dataset:
    data = Dataset.__new__(Dataset)
    data._node, data._batch_functions = node, batch_functions
    return data


def _sample(node: Node, ids: Ids) -> Any:
    """Compute one sample under whatever seeds are in force. Errors pass through as they are."""
    [part] = node.parts(ids, ids)
    if isinstance(part.source, BatchSource):
        [sample] = part.source.samples(part.source_ids)
    elif isinstance(part.source, Unbatched):
        batch = collate([_sample(part.source.node, part.source_ids)], ids)
        for function in part.source.functions:
            batch = function(batch)
        [sample] = rows_of(batch, ids)
    else:
        assert isinstance(part.source, ObjectSource)
        sample = own_copy(part.source.data[int(part.source_ids[0])])
    for function in part.functions:
        sample = function(sample)
    return sample


def _checked_ids(ids: Any, length: int) -> Ids | range:
    """Return the ids as a range if they are evenly spaced, so that spelling does not matter."""
    if isinstance(ids, range):
        ends = [ids[0], ids[-1]] if ids else []
    else:
        if isinstance(ids, Iterable) and not hasattr(ids, "__len__"):
            ids = list(ids)
        try:
            array = np.asarray(ids)
        except ValueError:
            array = np.array(None)  # ragged, and refused below
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(
                f"select() takes a flat sequence of integer ids, not {show(ids)}. "
                "For a mask, pass numpy.flatnonzero(mask)."
            )
        ends = [int(array.min()), int(array.max())] if array.size else []
        ids = array.astype(np.int64)
    for end in ends:
        if not 0 <= end < length:
            raise IndexError(
                f"select() was given the id {end}, but the data set has {length:,} samples. "
                f"Pass ids in range({length})."
            )
    first = int(ids[0]) if len(ids) else 0
    step = int(ids[1] - ids[0]) if len(ids) > 1 else 1
    if isinstance(ids, range) or (step and (np.diff(ids) == step).all()):
        return range(first, first + step * len(ids), step)
    selected: Ids = ids
    return selected
