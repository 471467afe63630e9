"""What every source offers."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from samerun._order.seeds import Ids

_BLOCKS_IN_MEMORY = 256

ArraySpec = tuple[np.dtype[Any], tuple[int, ...]]
ColumnSpec = ArraySpec | dict[str, "ColumnSpec"] | None
ColumnTypes = dict[str, str] | None


def fingerprint_of(*parts: str | int | None) -> str:
    """Hash the parts into a fingerprint. States store these, so the recipe is frozen."""
    return fingerprint_hash(json.dumps(parts).encode()).hexdigest()


def fingerprint_hash(start: bytes = b"") -> hashlib.blake2b:
    return hashlib.blake2b(start, digest_size=16)


def describe_array(dtype: object, shape: Iterable[int]) -> str:
    """Name the type of an array's or a tensor's rows.

    >>> describe_array(np.dtype("f4"), (28, 28)), describe_array(np.dtype("U3"), ())
    ('float32[28, 28]', 'text')
    """
    name = {"U": "text", "S": "bytes"}.get(getattr(dtype, "kind", ""), str(dtype))
    return name + str(list(shape) or "")


describe_form = describe_array  # TRANSITION


class CachePlan(NamedTuple):
    """The pieces in which a source's rows go through the cache."""

    boundaries: Ids
    """Each piece's first id, and then the source's length."""
    sizes: Ids
    """About how many bytes each piece takes there; 0 if it is read in place."""
    fetch: Callable[[int], int]
    """Puts a piece in the cache, and returns its size or else 0. Any thread may call it."""
    limit: int
    is_local: bool

    @property  # TRANSITION
    def cuts(self) -> Ids:  # TRANSITION
        return self.boundaries  # TRANSITION


class Source:
    """A fixed number of samples, and a fingerprint that tells them from others."""

    length: int
    fingerprint: str
    former_reading: str | None = None
    """If an earlier release read other rows from these files, a sentence on how to get those."""

    def boundaries(self) -> Ids:
        """Return each block's first id, and then the length. `shuffle="blocks"` depends on them."""
        count = min(self.length, _BLOCKS_IN_MEMORY)
        return np.array([self.length * i // max(count, 1) for i in range(count + 1)], np.int64)

    def __init_subclass__(cls) -> None:  # TRANSITION
        for names in ("cuts", "boundaries"), ("column_forms", "column_specs"):  # TRANSITION
            for a, b in names, names[::-1]:  # TRANSITION
                if a in vars(cls) and b not in vars(cls):  # TRANSITION
                    setattr(cls, b, vars(cls)[a])  # TRANSITION

    cuts = boundaries  # TRANSITION

    def cache_plan(self) -> CachePlan | None:
        """Return None if reading needs no cache."""
        return None

    def column_specs(self) -> dict[str, Any] | None:
        """Return each column's dtype and row shape in a batch (None for a list), if known."""
        return None

    column_forms = column_specs  # TRANSITION

    def float_columns(self) -> dict[str, np.dtype[Any]]:
        """Return the columns of single floats, in which a null is NaN even after a transform."""
        return {
            name: spec[0]
            for name, spec in (self.column_specs() or {}).items()
            if isinstance(spec, tuple) and spec[0].kind == "f" and not spec[1]
        }

    def column_types(self) -> dict[str, str] | None:
        """Describe each column's type, if known. Equal texts mean that batches look alike.

        Samples that are bare arrays have one column, named "". States depend on the wording.
        """
        return None

    def version(self) -> object:
        """Return a value whose `repr` changes whenever the samples may have, in any process.

        For files it covers the reading options and each file's place, size and times or ETag. It is
        None for an object in memory, which can only be known by its contents.
        """
        return None

    def earlier(self, low: int, high: int) -> Iterator[Outline]:
        """Yield what this source was before rows were appended, if it then had `low` to `high`.

        The shortest comes first. This one is not among them, but one as long may be: what was
        appended need not have held a row. Ask for cuts and types only once the fingerprint matches.
        """
        return iter(())


def former_reading(sources: Iterable[Source]) -> str | None:
    return next((source.former_reading for source in sources if source.former_reading), None)


class Outline(Source):
    """All that a saved state knows of a source. It has no rows to read."""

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

    def column_types(self) -> dict[str, str] | None:
        return self._column_types() if callable(self._column_types) else self._column_types


class BatchSource(Source, ABC):
    """A source that runs none of the user's code, so it draws nothing and reads whole batches."""

    rows_at_once = 0
    """Batches of up to this many rows together are read faster as one, and then cut apart."""
    decodes_images = False
    """If so, reading mostly runs outside the GIL, and can overlap the user's transforms."""

    @abstractmethod
    def batch(self, ids: Ids) -> Any:
        """Return these samples, collated, in memory that the caller owns."""

    def joins(self, other: Source) -> bool:
        """Return whether `joint_batch` can take rows of `other` too."""
        return False

    def joint_batch(self, parts: list[tuple[Any, Ids, Ids]]) -> Any:
        """Return one batch of several (source, ids, places), faster than by joining their own."""
        raise NotImplementedError

    def row_arrays(self) -> list[Any] | None:
        """Return contiguous arrays, none empty, whose rows are the samples in order, if it has."""
        return None

    def check_files(self) -> None:
        """Raise OSError if a file behind `row_arrays` has changed. Call it before each batch."""

    def samples(self, ids: Ids) -> list[Any]:
        """Return these samples one by one, in memory that the caller owns."""
        return list(self.batch(ids))
