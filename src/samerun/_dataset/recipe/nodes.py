"""A data set's recipe, as a tree.

Asked for some ids, the tree answers with *parts*: which source holds them, under which ids, and
which functions they then pass through. So a sample's whole chain runs as one call under one seed,
and its draws do not depend on how the chain was spelled.
"""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from samerun._errors import UndecodableError
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Source, fingerprint_of

Functions = tuple[Callable[[Any], Any], ...]


class Part(NamedTuple):
    rows: Ids  # places in the ids that were asked for
    source: Source
    source_ids: Ids
    functions: Functions
    origin: Origin | None = None


class Origin(NamedTuple):
    """What rows of a `Mix` are to the source that they come from. Their draws are keyed by it."""

    name: str
    epoch: int
    ids: Ids


class Node(ABC):
    length: int
    fingerprint: str
    # How many `map_batches` stages lie below. Draws after one must not repeat those before it.
    stage = 0
    # Whether samples come out as their sources have them.
    is_untransformed = True

    @abstractmethod
    def parts(self, rows: Ids, ids: Ids) -> list[Part]: ...

    @abstractmethod
    def cuts(self) -> Ids:
        """Return where runs of samples from one block of one source start, and then the length."""

    @abstractmethod
    def sources(self) -> list[Source]:
        """Return the sources at the very bottom."""

    @abstractmethod
    def earlier(self, low: int, high: int) -> Iterator[Node]:
        """Yield the recipes of `low` to `high` samples that this one may have grown from.

        Each one's samples are the first of this one's, which may itself be among them. They serve
        for their fingerprints, cuts and column types, and cannot be read.
        """

    def boundaries(self) -> Ids:  # TRANSITION
        return self.cuts()

    def direct(self) -> Callable[[Ids], Any] | None:
        """Return a function from ids to their batch, if that runs none of the user's code."""
        return None

    def own_ids(self, ids: Ids) -> Ids:
        """Return the ids by which users know these samples."""
        return ids

    def source_names(self, ids: Ids) -> list[str] | None:
        """Return the source of a `Mix` that each sample comes from."""
        return None


class Unbatched(Source):
    """The rows of transformed batches, so that `map` and `concat` can follow `map_batches`."""

    def __init__(self, node: Node, functions: Functions) -> None:
        self.node, self.functions = node, functions
        self.length, self.fingerprint = node.length, node.fingerprint


class Handed(Source):
    """The raw items of a stream, which come with each job."""

    length, fingerprint = 2**62, "stream"


class Leaf(Node):
    def __init__(self, source: Source) -> None:
        self.source = source
        self.length, self.fingerprint = source.length, source.fingerprint
        self.stage = source.node.stage + 1 if isinstance(source, Unbatched) else 0
        self.is_untransformed = not self.stage

    def cuts(self) -> Ids:
        return (self.source.node if isinstance(self.source, Unbatched) else self.source).cuts()

    def sources(self) -> list[Source]:
        return self.source.node.sources() if isinstance(self.source, Unbatched) else [self.source]

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return [Part(rows, self.source, ids, ())]

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        if isinstance(self.source, Unbatched):
            yield from self.source.node.earlier(low, high)
            return
        if low <= self.length <= high:
            yield self
        yield from map(Leaf, self.source.earlier(low, high))

    def direct(self) -> Callable[[Ids], Any] | None:
        return self.source.batch if isinstance(self.source, BatchSource) else None


class Mapped(Node):
    is_untransformed = False

    def __init__(self, child: Node, function: Callable[[Any], Any]) -> None:
        self._child, self._function = child, function
        self.length, self.fingerprint, self.stage = child.length, child.fingerprint, child.stage

    def cuts(self) -> Ids:
        return self._child.cuts()

    def sources(self) -> list[Source]:
        return self._child.sources()

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return [
            part._replace(functions=(*part.functions, self._function))
            for part in self._child.parts(rows, ids)
        ]

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        return self._child.earlier(low, high)


class Selected(Node):
    """Some of the child's samples. A range stays a range, so it can be of any size."""

    def __init__(self, child: Node, ids: Ids | range, *, is_sieve: bool = False) -> None:
        """A sieve's ids rise, and whether it keeps a sample does not depend on the later ones."""
        ids = _canonical(ids)
        self._child, self._ids, self._is_sieve = child, ids, is_sieve
        self.length, self.stage = len(ids), child.stage
        self.is_untransformed = child.is_untransformed
        if isinstance(ids, range):
            self._which = f"{ids.start}+{ids.step}"
        else:
            self._which = hashlib.sha256(ids.astype("<i8", copy=False).data).hexdigest()
        self.fingerprint = fingerprint_of("select", child.fingerprint, self.length, self._which)

    def cuts(self) -> Ids:
        ids, below = self._ids, self._child.cuts()
        if not isinstance(ids, range) and self._is_sieve:
            starts = ids.searchsorted(below)
        elif not isinstance(ids, range):
            starts = np.flatnonzero(np.diff(below.searchsorted(ids, side="right"))) + 1
        elif ids.step > 0:
            starts = -((ids.start - below) // ids.step)
        else:
            starts = (ids.start - below) // -ids.step + 1
        return np.unique(np.append(np.clip(starts, 0, self.length), [0, self.length]))

    def sources(self) -> list[Source]:
        return self._child.sources()

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        return self._child.parts(rows, self._below(ids))

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        ids, high = self._ids, min(high, self.length)
        # There may be a candidate for every length of the child, so ids are hashed once for all.
        first = functools.lru_cache(1)(lambda count: Selected(self._child, ids[:count]))
        if self._is_sieve and max(low, 0) <= high:
            least = int(ids[low - 1]) + 1 if low > 0 else 0
            most = int(ids[high]) if high < self.length else self._child.length
            for child in self._child.earlier(least, most):
                yield first(bisect.bisect_left(ids, child.length))._over(child)
            return
        if low <= 0 == high == self.length:
            yield self
        for count in range(max(low, 1), high + 1):
            some = ids[:count]
            largest = max(some[0], some[-1]) if isinstance(some, range) else int(some.max())
            for child in self._child.earlier(largest + 1, self._child.length):
                yield first(count)._over(child)

    def _over(self, child: Node) -> Node:
        other = copy.copy(self)
        other._child = child
        other.fingerprint = fingerprint_of("select", child.fingerprint, self.length, self._which)
        return other

    def direct(self) -> Callable[[Ids], Any] | None:
        read = self._child.direct()
        return read and functools.partial(self._read, read)

    def _read(self, read: Callable[[Ids], Any], ids: Ids) -> Any:
        below = self._below(ids)
        try:
            return read(below)
        except UndecodableError as error:
            raise error.renamed(below.tolist(), ids.tolist()) from None

    def _below(self, ids: Ids) -> Ids:
        if isinstance(self._ids, range):
            return ids * self._ids.step + self._ids.start
        return self._ids[ids]


class Named(Selected):
    """All of the child's samples, under a `fingerprint=` of the user's."""

    def __init__(self, child: Node, name: str) -> None:
        super().__init__(child, range(child.length))
        self._name, self.fingerprint = name, fingerprint_of("named", child.fingerprint, name)

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        return (Named(child, self._name) for child in self._child.earlier(low, high))


class Concatenated(Node):
    def __init__(self, children: Sequence[Node]) -> None:
        self._children = tuple(children)
        self._starts = np.cumsum([0] + [child.length for child in children], dtype=np.int64)
        self.length = int(self._starts[-1])
        self.stage = max(child.stage for child in children)
        self.fingerprint = fingerprint_of("concat", *(child.fingerprint for child in children))
        self.is_untransformed = all(child.is_untransformed for child in children)

    def cuts(self) -> Ids:
        pairs = zip(self._children, self._starts, strict=False)
        return np.unique(np.concatenate([child.cuts() + start for child, start in pairs]))

    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for child in self._children for source in child.sources()))

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        owners = self._starts.searchsorted(ids, side="right") - 1
        parts = []
        for owner in sorted(set(owners.tolist())):
            mine = owners == owner
            parts += self._children[owner].parts(rows[mine], ids[mine] - self._starts[owner])
        return parts

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        for count, (child, start) in enumerate(zip(self._children, self._starts, strict=False)):
            for last in child.earlier(low - int(start), high - int(start)):
                yield Concatenated([*self._children[:count], last])
                if not count:
                    yield last


def _canonical(ids: Ids | range) -> Ids | range:
    """Return the ids as a range if they are evenly spaced, so that spelling does not matter."""
    first = int(ids[0]) if len(ids) else 0
    step = int(ids[1] - ids[0]) if len(ids) > 1 else 1
    could_be = step and len(ids) and ids[-1] == first + step * (len(ids) - 1)
    if isinstance(ids, range) or not len(ids) or (could_be and (np.diff(ids) == step).all()):
        return range(first, first + step * len(ids), step)
    return ids


def locate(node: Node, ids: Ids) -> Iterator[tuple[Source, Ids, Ids]]:
    """Yield each source at the very bottom, with places in `ids` and its own ids for them."""
    for rows, source, source_ids, *_ in node.parts(np.arange(len(ids)), ids):
        if isinstance(source, Unbatched):
            yield from ((s, rows[r], i) for s, r, i in locate(source.node, source_ids))
        else:
            yield source, rows, source_ids
