"""`Source`, the interface through which the rest of samerun reads samples by id."""

from __future__ import annotations

import functools
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samerun._order.seeds import Ids
from samerun._samples.types import Batch, Sample

_BLOCKS_IN_MEMORY = 256

ArraySpec = tuple[np.dtype[Any], tuple[int, ...]]
"""The dtype of an array column, and the shape of one row."""
ColumnSpec = ArraySpec | dict[str, "ColumnSpec"] | None
"""What a batch holds for a column: an array, a dict of columns, or (None) a list."""
ColumnTypes = dict[str, str] | None
fingerprint_hash = functools.partial(hashlib.blake2b, digest_size=16)


def fingerprint_of(*parts: str | int | None) -> str:
    """Hash the parts into a fingerprint. States store these, so the recipe is frozen."""
    return fingerprint_hash(json.dumps(parts).encode()).hexdigest()


def describe_array(dtype: object, shape: Iterable[int]) -> str:
    """Name the type of an array's or a tensor's rows.

    >>> describe_array(np.dtype("f4"), (28, 28)), describe_array(np.dtype("U3"), ())
    ('float32[28, 28]', 'text')
    """
    name = {"U": "text", "S": "bytes"}.get(getattr(dtype, "kind", ""), str(dtype))
    sizes = list(shape)
    return f"{name}{sizes}" if sizes else name


class CachePlan(NamedTuple):
    """The pieces in which a source's rows are copied into the cache, for prefetching."""

    boundaries: Ids
    """Each piece's first id, and then the source's length."""
    sizes: Ids
    """About how many bytes each piece takes in the cache; 0 if it is read in place."""
    fetch: Callable[[int], int]
    """Puts a piece in the cache and returns its size there. Any thread may call it."""
    limit: int
    """The cache's size in bytes."""
    is_local: bool


class Origin(NamedTuple):
    """Where a sample is stored."""

    file: str | None
    """The absolute path, or the URL without credentials. None for an object in memory."""
    row: int
    """The sample's number in that file or object, from 0."""


class Source:
    """A fixed number of samples, and a fingerprint by which a saved state recognises them."""

    length: int
    fingerprint: str
    former_reading: str | None = None
    """If an earlier release read these files differently, a sentence on how to read them so."""

    def boundaries(self) -> Ids:
        """Return each block's first id, and then the length. `shuffle="blocks"` depends on them."""
        count = min(self.length, _BLOCKS_IN_MEMORY)
        return np.array([self.length * i // max(count, 1) for i in range(count + 1)], np.int64)

    def origins(self, row: int) -> list[Origin]:
        """Return where a row is stored: one place, or one for each document of a packed row."""
        return [Origin(None, row)]

    def cache_plan(self) -> CachePlan | None:
        """Return None if reading needs no cache."""
        return None

    def column_specs(self) -> dict[str, ColumnSpec] | None:
        """Return what a batch holds for each column, if that is known."""
        return None

    def float_columns(self) -> dict[str, np.dtype[Any]]:
        """Return the columns of scalar floats, in which a null is NaN even after a transform."""
        return {
            name: spec[0]
            for name, spec in (self.column_specs() or {}).items()
            if isinstance(spec, tuple) and spec[0].kind == "f" and not spec[1]
        }

    def column_types(self) -> ColumnTypes:
        """Describe each column's type, if known. Equal descriptions mean equally typed batches.

        Samples that are bare arrays have one column, named "". States depend on the wording.
        """
        return None

    def version(self) -> object:
        """Return a value whose `repr` changes whenever the samples may have, in any process.

        For files it covers the reading options and each file's path, size and times or ETag. It is
        None for an object in memory, which can only be identified by its contents.
        """
        return None

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        """Yield the versions of `low` to `high` rows that this source may have had before appends.

        Shorter candidates come first. The present source is not among them, but a candidate may be
        as long, since the appended data may have held no row. A candidate's boundaries and types
        can be costly to compute, so ask for them only once its fingerprint matches.
        """
        return iter(())


def former_reading(sources: Iterable[Source]) -> str | None:
    return next((source.former_reading for source in sources if source.former_reading), None)


class Outline(Source):
    """A source's length, fingerprint, blocks and types, to compare with a state. It has no rows."""

    def __init__(
        self,
        length: int,
        fingerprint: str,
        boundaries: Callable[[], Ids] | None = None,
        column_types: ColumnTypes | Callable[[], ColumnTypes] = None,
    ) -> None:
        self.length, self.fingerprint = length, fingerprint
        self._boundaries, self._column_types = boundaries, column_types

    def boundaries(self) -> Ids:
        return super().boundaries() if self._boundaries is None else self._boundaries()

    def origins(self, row: int) -> list[Origin]:
        raise ValueError(
            "A pickled or deep copy of a cached data set does not know its files. Call origin() "
            "on the data set that cache() returned, in the process that made it."
        )

    def column_types(self) -> ColumnTypes:
        return self._column_types() if callable(self._column_types) else self._column_types


class BatchSource(Source, ABC):
    """A source that reads whole batches. It runs no user code, so it uses no random numbers."""

    rows_at_once = 0
    """Reading several batches in one call and splitting them is faster, up to this many rows."""
    decodes_images = False
    """Image decoding mostly runs outside the GIL, so reads can overlap the user's transforms."""

    @abstractmethod
    def batch(self, ids: Ids) -> Any:
        """Return these samples, collated, in memory that the caller owns."""

    def samples(self, ids: Ids) -> list[Sample]:
        """Return these samples one by one, in memory that the caller owns."""
        return list(self.batch(ids))

    def joins(self, other: Source) -> bool:
        """Return whether `joint_batch` can take rows of `other` too."""
        return False

    def joint_batch(self, parts: list[tuple[Any, Ids, Ids]]) -> Batch:
        """Gather one batch directly from several (source, ids, positions in the batch)."""
        raise NotImplementedError

    def row_arrays(self) -> list[NDArray[Any]] | None:
        """Return contiguous, non-empty arrays whose rows are the samples in order, or None."""
        return None

    def check_files(self) -> None:
        """Raise OSError if a file behind `row_arrays` has changed. Call it before each batch."""
