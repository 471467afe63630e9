"""`Dataset`, and the functions that make one. They check arguments; a `Recipe` does the rest."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from samerun._dataset.recipe.nodes import Concatenated, Fingerprinted, Leaf
from samerun._dataset.recipe.origins import origin
from samerun._dataset.recipe.reader import read_sample
from samerun._dataset.recipe.recipe import Recipe
from samerun._errors import check_callable, show
from samerun._order.seeds import Ids
from samerun._sources.base import Origin
from samerun._sources.objects import wrap
from samerun._sources.tokens.source import TokenSource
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

    def __len__(self) -> int:
        return self._recipe.length

    def __repr__(self) -> str:
        return f"<samerun.Dataset of {len(self):,} samples>"

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """Return one sample, with the random numbers of epoch 0 of a loader with seed 0.

        Called inside a transform, it continues the random numbers of the sample being read instead.
        Only a `Loader` gives new ones each epoch. Those in and after `map_batches` differ from a
        loader's, whose batch functions see other rows.
        """
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(
                f"A data set is indexed by one integer, not {show(index)}. "
                "For several samples use select()."
            ) from None
        length = len(self)
        if not -length <= index < length:
            raise IndexError(f"There is no sample {index:,} in a data set of {length:,}.")
        return read_sample(self._recipe, index % length)

    def origin(self, id: int, *, segment: int | None = None) -> Origin:
        """Return the `(file, row)` that a sample came from, without reading it.

        `file` is an absolute path or a URL without credentials, and `row` counts that file's
        samples from 0. For data in memory, `file` is None and `row` indexes the wrapped object.

        Args:
            id: The sample's id in this data set, as in `step.ids`.
            segment: Which document of a packed row, from 1 as in its `segments`. A row that holds
                several needs it.

        >>> Dataset(range(10)).select([7, 2]).origin(0)
        Origin(file=None, row=7)
        """
        return origin(self._recipe.node, id, segment)

    def map(self, fn: Callable[[Any], Any]) -> Dataset:
        """Return a data set of `fn(sample)`, computed when a sample is read.

        `fn` may draw from `samerun.rng()`, `random`, `numpy.random` and torch's CPU generator. A
        generator that it owns is not seeded, and gets a warning. It gets its own copy of the
        sample's containers and arrays, may be called more than once for a sample, and should have
        no other effect.
        """
        check_callable("The argument of map()", fn)
        return Dataset(self._recipe.map(fn))

    def map_batches(self, fn: Callable[[Any], Any]) -> Dataset:
        """Return a data set whose collated batches pass through `fn`.

        With a `micro_batch_size`, `fn` sees one micro-batch at a time and may draw random numbers.
        Without one it sees the rank's share, which depends on the rank count: it must treat each
        row on its own, and using random numbers is an error.
        """
        check_callable("The argument of map_batches()", fn)
        return Dataset(self._recipe.map_batches(fn))

    def select(self, ids: Iterable[int]) -> Dataset:
        """Return the samples with these ids, in this order. An id may come more than once."""
        return Dataset(self._recipe.select(_checked_ids(ids, len(self))))

    # The methods below import their modules when called, to keep `import samerun` quick.

    def filter(self, predicate: Any, *, workers: int | None = None) -> Dataset:
        """Return the samples that `predicate` accepts. It runs now, and the host caches the ids.

        Args:
            predicate: A function of a sample, or a `pyarrow.compute` expression, which reads only
                the columns that it names. Random numbers are those of `data[i]`, so the answer is
                fixed.
            workers: Processes to use; by default one per core, for long work. Changes speed only.
        """
        from samerun._dataset.operations.subsets.filtering import kept_ids

        def mapped(fn: Callable[[Any], Any]) -> Recipe:
            return recipe_of(self.map(fn))  # A subclass may override `map`, or `__len__`.

        ids = kept_ids(self._recipe, len(self), mapped, predicate, workers)
        return Dataset(self._recipe.select(ids, is_filter=True))

    def split(
        self, fractions: Mapping[str, float], *, seed: int = 0, key: str | None = None
    ) -> dict[str, Dataset]:
        """Return disjoint data sets that together hold every sample, each in the present order.

        Args:
            fractions: Each split's name and share. The shares add up to 1.
            seed: Decides which split each sample goes to.
            key: A column whose value alone decides a row's split. Rows that share it stay together,
                and none moves when the data grows, but the sizes only approach the shares.
        """
        from samerun._dataset.operations.subsets.splitting import split

        sides = split(self._recipe, len(self), fractions, seed, key)
        return {name: Dataset(recipe) for name, recipe in sides.items()}

    def pack(
        self,
        *,
        length: int,
        column: str | None = None,
        carry: Mapping[str, float] | None = None,
        split_documents: bool = True,
        workers: int | None = None,
    ) -> Dataset:
        """Return rows of `length` tokens that hold every token of these documents once.

        A row has `tokens`, `positions`, and `segments`, which count its documents from 1 and are 0
        on padding.

        Args:
            length: Tokens in a row, padding included.
            column: The key of a sample's tokens. Not needed if all other columns are carried.
            carry: Columns with a number for each token, to pack beside the tokens, and the value
                that pads each, as in `{"labels": -100}`. They keep their names, and their
                dtypes unless integers need int64 for that value.
            split_documents: True lets documents run on across rows. False keeps each whole and
                places it by best fit; one that is longer than a row is cut into pieces.
            workers: Processes to use; by default one per core, for long work. Changes speed only.
        """
        from samerun._dataset.operations.packing.pack import packed

        return Dataset(packed(self._recipe, length, column, carry, split_documents, workers))

    def cache(self, *, key: str | None = None, workers: int | None = None) -> Dataset:
        """Compute the samples now, once for this host, and return a data set that reads them.

        They are computed again when a function, a value that it uses or an input has changed. A
        transform that draws random numbers is refused, since every epoch would repeat them.

        Args:
            key: Names the version of whatever else the samples depend on, such as a database.
                Another key computes them again. It adds to what is detected, and replaces nothing.
            workers: Processes to use; by default one per core, for long work. Changes speed only.
        """
        from samerun._dataset.operations.caching.cache import cached

        return Dataset(cached(self._recipe, key, workers))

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
        Random numbers are those of `data[i]`.

        Args:
            directory: A local folder, which is new or empty.
            format: The file format of the shards.
            overwrite: Allows replacing what an earlier `save` wrote there.
            workers: Processes to use; by default one per core, for long work. Changes speed only.
        """
        from samerun._dataset.operations.saving.save import save

        recipe = self._recipe
        if len(self) != recipe.length:  # A subclass has overridden `__len__`.
            recipe = recipe.select(range(len(self)))
        save(recipe, directory, format, overwrite, workers)

    def __samerun__(self) -> Recipe:
        return self._recipe


def recipe_of(data: object, fingerprint: str | None = None) -> Recipe:
    """Return the recipe of a `Dataset` or of a raw source. `Dataset(recipe)` is the inverse."""
    if isinstance(data, Recipe):
        return data
    if not isinstance(data, Dataset):
        return Recipe(Leaf(wrap(data, fingerprint)))
    recipe = data.__samerun__()
    if fingerprint is None:
        return recipe
    return Recipe(Fingerprinted(recipe.node, fingerprint), recipe.batch_functions)


def concat(datasets: Iterable[Any]) -> Dataset:
    """Return the samples of several data sets, one after the other.

    >>> list(concat([range(2), ["a"]]))
    [0, 1, 'a']
    """
    if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable):
        raise TypeError(f"concat takes a list of data sets, not {show(datasets)}: concat([a, b]).")
    nodes = [recipe_of(data).by_sample() for data in datasets]
    if not nodes:
        raise ValueError("concat was given an empty list. Pass at least one data set.")
    total = sum(node.length for node in nodes)
    if total >= 2**63:
        raise ValueError(f"The data sets hold {total:,} samples together. Keep it below 2**63.")
    return Dataset(Recipe(Concatenated(nodes)))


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
    return Dataset(Recipe(Leaf(TokenSource(paths, length, dtype, header_bytes))))


def _checked_ids(ids: Iterable[int], length: int) -> Ids | range:
    checked: Ids | range
    if isinstance(ids, range):
        checked, ends = ids, [ids[0], ids[-1]] if ids else []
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
        checked = array.astype(np.int64)
        ends = [int(array.min()), int(array.max())] if array.size else []
    for end in ends:
        if not 0 <= end < length:
            raise IndexError(
                f"select() was given the id {end}, but the data set has {length:,} samples. "
                f"Pass ids in range({length})."
            )
    return checked
