"""The tree that says where a data set's samples come from. It reads nothing itself.

It resolves ids into *parts*: which source holds them, under which ids, and which functions they
then pass through. So all of a sample's transforms run as one call under one seed, and its random
numbers do not depend on how the calls to `map`, `select` and `concat` were arranged.
"""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from samerun._errors import UndecodableError
from samerun._order.seeds import Ids
from samerun._samples.types import BatchTransform, Transform
from samerun._sources.base import BatchSource, Source, fingerprint_of

T = TypeVar("T")
Chain = tuple[Transform, ...]  # functions to call in turn
BatchChain = tuple[BatchTransform, ...]


class MixedRows(NamedTuple):
    """The source, epoch and ids of some rows of a `Mix`, from which their seeds are derived."""

    source_name: str
    epoch: int
    ids: Ids


class Part(NamedTuple):
    """A group of the requested samples that share a source and transforms."""

    rows: Ids  # their positions among the requested ids
    source: Source | Unbatched
    source_ids: Ids
    functions: Chain = ()
    mixed: MixedRows | None = None

    def read(self, read: Callable[[Ids], T], ids: Ids) -> T:
        """Return `read(source_ids)`. An error for a damaged row names it by its entry in `ids`."""
        try:
            return read(self.source_ids)
        except UndecodableError as error:
            raise error.renamed(self.source_ids.tolist(), ids.tolist()) from None


class Node(ABC):
    length: int
    fingerprint: str
    is_direct = False  # whether samples are raw rows of one `BatchSource` (per source of a mix)

    def __init__(self, *inputs: Node) -> None:
        self.inputs = inputs
        self.stage: int = max((node.stage for node in inputs), default=0)
        """How many `Unbatched` nodes lie below. Each stage has random seeds of its own."""
        self.is_untransformed: bool = all(node.is_untransformed for node in inputs)
        """Whether no transform lies between the sources and this node."""

    def resolve(self, ids: Ids) -> list[Part]:
        return self.parts(np.arange(len(ids)), ids)

    @abstractmethod
    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        """Group `ids` by source and transforms. `rows` are their positions in the request."""

    def boundaries(self) -> Ids:
        """Return the first id of each run of samples from one storage block, then the length."""
        raise NotImplementedError

    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for node in self.inputs for source in node.sources()))

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        """Yield what this node may have been, with `low` to `high` samples, before data was added.

        Each candidate holds a prefix of this node's samples, or all of them. A resume compares
        the candidates' fingerprints, boundaries and column types. They cannot be read.
        """
        raise NotImplementedError

    def own_ids(self, ids: Ids) -> Ids:
        """Return the ids by which users know these samples. Only those of a `Mix` differ."""
        return ids

    def source_names(self, ids: Ids) -> list[str] | None:
        """For a `Mix`, return the name of each sample's source."""
        return None


class Leaf(Node):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.length, self.fingerprint = source.length, source.fingerprint
        self.is_direct = isinstance(source, BatchSource)

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return [Part(rows, self.source, ids)]

    def boundaries(self) -> Ids:
        return self.source.boundaries()

    def sources(self) -> list[Source]:
        return [self.source]

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        if low <= self.length <= high:
            yield self
        yield from map(Leaf, self.source.earlier(low, high))


class _Transformed(Node):
    """A node that transforms its child's samples. It keeps the child's ids and fingerprint."""

    def __init__(self, child: Node) -> None:
        super().__init__(child)
        self.child, self.is_untransformed = child, False
        self.length, self.fingerprint = child.length, child.fingerprint

    def boundaries(self) -> Ids:
        return self.child.boundaries()

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        return self.child.earlier(low, high)


class Mapped(_Transformed):
    def __init__(self, child: Node, function: Transform) -> None:
        super().__init__(child)
        self._function = function

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return [
            part._replace(functions=(*part.functions, self._function))
            for part in self.child.parts(rows, ids)
        ]


class Unbatched(_Transformed):
    """The rows of transformed batches, so that `map` and `concat` can follow `map_batches`.

    The node acts as the `source` of its parts, since the child's samples must be collated first.
    """

    def __init__(self, child: Node, functions: BatchChain) -> None:
        super().__init__(child)
        self.functions, self.stage = functions, child.stage + 1

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return [Part(rows, self, ids)]


class Selected(Node):
    """Some of the child's samples. A range stays a range, so it can be of any size."""

    def __init__(self, child: Node, ids: Ids | range, *, is_filter: bool = False) -> None:
        """`is_filter` promises ascending ids, each chosen regardless of any later samples."""
        super().__init__(child)
        ids = _canonical(ids)
        self.child, self._ids, self._is_filter = child, ids, is_filter
        self.length, self.is_direct = len(ids), child.is_direct
        if isinstance(ids, range):
            self._which = f"{ids.start}+{ids.step}"
        else:
            self._which = hashlib.sha256(ids.astype("<i8", copy=False).data).hexdigest()
        self.fingerprint = fingerprint_of("select", child.fingerprint, self.length, self._which)

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return self.child.parts(rows, self.child_ids(ids))

    def child_ids(self, ids: Ids) -> Ids:
        if isinstance(self._ids, range):
            return ids * self._ids.step + self._ids.start
        return self._ids[ids]

    def boundaries(self) -> Ids:
        ids, below = self._ids, self.child.boundaries()
        if not isinstance(ids, range) and self._is_filter:
            starts = ids.searchsorted(below)
        elif not isinstance(ids, range):
            starts = np.flatnonzero(np.diff(below.searchsorted(ids, side="right"))) + 1
        elif ids.step > 0:
            starts = -((ids.start - below) // ids.step)
        else:
            starts = (ids.start - below) // -ids.step + 1
        return np.unique(np.append(np.clip(starts, 0, self.length), [0, self.length]))

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        ids, high = self._ids, min(high, self.length)
        # There may be a candidate for every length of the child, so each prefix is hashed once.
        prefix = functools.lru_cache(1)(lambda count: Selected(self.child, ids[:count]))
        if self._is_filter and max(low, 0) <= high:
            least = int(ids[low - 1]) + 1 if low > 0 else 0
            most = int(ids[high]) if high < self.length else self.child.length
            for child in self.child.earlier(least, most):
                yield prefix(bisect.bisect_left(ids, child.length)).with_child(child)
            return
        if low <= 0 and high == self.length == 0:
            yield self
        for count in range(max(low, 1), high + 1):
            some = ids[:count]
            largest = max(some[0], some[-1]) if isinstance(some, range) else int(some.max())
            for child in self.child.earlier(largest + 1, self.child.length):
                yield prefix(count).with_child(child)

    def with_child(self, child: Node) -> Node:
        other = copy.copy(self)
        other.child, other.inputs = child, (child,)
        other.fingerprint = fingerprint_of("select", child.fingerprint, self.length, self._which)
        return other


class Fingerprinted(Selected):
    """All of the child's samples, under a `fingerprint=` of the user's."""

    def __init__(self, child: Node, name: str) -> None:
        super().__init__(child, range(child.length))
        self._name, self.fingerprint = name, fingerprint_of("named", child.fingerprint, name)

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        return (Fingerprinted(child, self._name) for child in self.child.earlier(low, high))


class Concatenated(Node):
    def __init__(self, children: Sequence[Node]) -> None:
        super().__init__(*children)
        self._starts = np.cumsum([0] + [child.length for child in children], dtype=np.int64)
        self.length = int(self._starts[-1])
        self.fingerprint = fingerprint_of("concat", *(child.fingerprint for child in children))

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        numbers = self._starts.searchsorted(ids, side="right") - 1
        parts = []
        for number in sorted(set(numbers.tolist())):
            mask = numbers == number
            parts += self.inputs[number].parts(rows[mask], ids[mask] - self._starts[number])
        return parts

    def boundaries(self) -> Ids:
        pairs = zip(self.inputs, self._starts, strict=False)
        return np.unique(np.concatenate([child.boundaries() + start for child, start in pairs]))

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        for count, (child, start) in enumerate(zip(self.inputs, self._starts, strict=False)):
            for last in child.earlier(low - int(start), high - int(start)):
                yield Concatenated([*self.inputs[:count], last])
                if not count:
                    yield last


def _canonical(ids: Ids | range) -> Ids | range:
    """Return evenly spaced ids as a range, so that equal selections have one fingerprint."""
    if not len(ids):
        return range(0)
    first = int(ids[0])
    step = int(ids[1] - ids[0]) if len(ids) > 1 else 1
    ends_fit = step and ids[-1] == first + step * (len(ids) - 1)
    if isinstance(ids, range) or (ends_fit and (np.diff(ids) == step).all()):
        return range(first, first + step * len(ids), step)
    return ids


def locate(node: Node, ids: Ids) -> Iterator[tuple[Source, Ids, Ids]]:
    """Yield each source that stores some of these samples, their positions, and their ids there."""
    for rows, source, source_ids, *_ in node.resolve(ids):
        if isinstance(source, Unbatched):
            for inner, inner_rows, inner_ids in locate(source.child, source_ids):
                yield inner, rows[inner_rows], inner_ids
        else:
            yield source, rows, source_ids
