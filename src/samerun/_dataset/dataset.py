"""`Dataset`, and the functions that make one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from samerun._dataset.recipe.nodes import (
    Concatenated,
    Functions,
    Leaf,
    Mapped,
    Named,
    Node,
    Selected,
    Unbatched,
)
from samerun._dataset.recipe.reader import rows_of
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_callable, show
from samerun._order.seeds import Ids, SampleSeeds
from samerun._samples.batches import own_copy
from samerun._samples.collate import collate
from samerun._samples.global_rng import Guard, loaded_generators
from samerun._samples.sample_rng import Scope, inside_transform
from samerun._samples.values import snapshot
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource, wrap
from samerun._sources.tokens import TokenSource
from samerun._storage.paths import PathLike, Paths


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

    def __init__(self, source: Any, *, fingerprint: str | None = None) -> None:
        if not isinstance(fingerprint, str | None):
            raise TypeError(f"fingerprint={show(fingerprint)} is not text. Pass a str, like 'v2'.")
        self._recipe: Recipe = recipe_of(source, fingerprint)

    @property
    def _node(self) -> Node:  # TRANSITION
        return self._recipe.node

    @property
    def _batch_functions(self) -> Functions:  # TRANSITION
        return self._recipe.batch_functions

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
                    return snapshot(sample)  # A transform may fill the same buffer again.

    def map(self, fn: Callable[[Any], Any]) -> Dataset:
        """Return a data set of `fn(sample)`, computed when a sample is read.

        `fn` may draw from `samerun.rng()`, `random`, `numpy.random` and torch's CPU generator. A
        generator that it owns is not seeded, and gets a warning. It gets its own copy of the
        sample's containers and arrays, may be called more than once for a sample, and should have
        no other effect.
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

    # These import their modules when called, to keep `import samerun` quick.

    def filter(self, predicate: Any, *, workers: int | None = None) -> Dataset:
        """Return the samples that `predicate` accepts. It runs now, and an index is kept.

        Args:
            predicate: A function of a sample, or a `pyarrow.compute` expression, which reads only
                the columns that it names. Draws are those of `data[i]`, so the answer is fixed.
            workers: Processes to use; by default the cores, for long work. Changes speed only.
        """
        from samerun._dataset.operations.subsets.filtering import filtered

        return filtered(self, predicate, workers)

    def split(
        self, fractions: Mapping[str, float], *, seed: int = 0, key: str | None = None
    ) -> dict[str, Dataset]:
        """Return disjoint data sets that together hold every sample, each in its old order.

        Args:
            fractions: Each side's name and share. The shares add up to 1.
            seed: Picks the sides.
            key: A column whose value alone decides a row's side. Rows that share it stay together,
                and none changes side when the data grows, but the sizes only approach the shares.
        """
        from samerun._dataset.operations.subsets.splitting import sides

        return sides(self, fractions, seed, key)

    def pack(
        self,
        *,
        length: int,
        column: str | None = None,
        split_documents: bool = True,
        workers: int | None = None,
    ) -> Dataset:
        """Return rows of `length` slots that hold every token of these documents once.

        A row has `tokens`, `positions`, and `segments`, which count its documents from 1 and are 0
        on padding.

        Args:
            length: Slots in a row.
            column: Where a sample has its tokens, unless it is nothing else.
            split_documents: True lets documents run on across rows. False keeps each whole and
                places it by best fit; one that is longer than a row is cut into pieces.
            workers: Processes to use; by default the cores, for long work. Changes speed only.
        """
        from samerun._dataset.operations.packing.pack import packed

        return packed(self, length, column, split_documents, workers)

    def cache(self, *, key: str | None = None, workers: int | None = None) -> Dataset:
        """Compute the samples now, once for this host, and return a data set that reads them.

        They are computed again when a function, a value that it uses or an input has changed. A
        transform that draws random numbers is refused, since every epoch would repeat its draws.

        Args:
            key: Names the version of whatever else the samples depend on, such as a database.
                Another key computes them again. It adds to what is detected, and replaces nothing.
            workers: Processes to use; by default the cores, for long work. Changes speed only.
        """
        from samerun._dataset.operations.caching.cache import cached

        return cached(self, key, workers)

    def save(
        self,
        directory: PathLike,
        *,
        format: Literal["parquet", "arrow", "tfrecord", "webdataset"] = "parquet",
        overwrite: bool = False,
        workers: int | None = None,
    ) -> None:
        """Write shards that `samerun.read(directory)` returns in the same order.

        The folder appears when it is complete, and a killed call continues when it is repeated.
        Draws are those of `data[i]`.

        Args:
            directory: A local folder, which is new or empty.
            format: Of the shards.
            overwrite: Allows replacing what an earlier `save` wrote there.
            workers: Processes to use; by default the cores, for long work. Changes speed only.
        """
        from samerun._dataset.operations.saving.save import save

        save(self, directory, format, overwrite, workers)

    def _by_sample(self) -> Node:
        return self._recipe.by_sample()


def recipe_of(data: object, fingerprint: str | None = None) -> Recipe:
    """Return the recipe of a `Dataset`, or of anything that one wraps."""
    if isinstance(data, Recipe):
        return data
    if not isinstance(data, Dataset):
        return Recipe(Leaf(wrap(data, fingerprint)))
    recipe = data._recipe  # noqa: SLF001
    if fingerprint is None:
        return recipe
    return Recipe(Named(recipe.node, fingerprint), recipe.batch_functions)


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


def tokens(
    paths: Paths, *, length: int, dtype: DTypeLike = "uint16", header_bytes: int | None = None
) -> Dataset:
    """Return the consecutive windows of flat token files, memory-mapped. A sample is an array.

    Args:
        paths: A file, folder or glob, or a list of them. Files are taken in the order of their
            names, however they are listed. They hold raw tokens, or are `.npy` files.
        length: Tokens per window. Windows neither overlap nor cross files, so up to `length - 1`
            tokens at the end of each file belong to no window.
        dtype: The integer type that the tokens were written with.
        header_bytes: The bytes before the tokens of each file. By default, a header that llm.c's
            or litgpt's magic number announces. With 0, only a `.npy` file's header is skipped.
    """
    return from_node(Leaf(TokenSource(paths, length, dtype, header_bytes)))


def from_node(node: Node, batch_functions: Functions = ()) -> Dataset:  # TRANSITION
    return Dataset(Recipe(node, batch_functions))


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
    checked: Ids | range = ids
    return checked
