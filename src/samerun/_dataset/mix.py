"""`Mix`, and the node that reads its rows by their codes (see `samerun._order.mixture`)."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from samerun._dataset.dataset import Dataset
from samerun._dataset.recipe import column_types
from samerun._dataset.recipe.nodes import Node, Origin, Part
from samerun._dataset.stream import Stream
from samerun._errors import UndecodableError, show
from samerun._order.mixture import FINEST
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Source


class Mix:
    """An endless blend of data sets, for a `Loader`. Each runs through its own epochs.

    With k sources, any stretch of the stream follows the weights to within k samples. A source's
    order and draws depend on its name, and not on the other sources or the weights.

    Args:
        sources: By name, each a `Dataset` or anything that `Dataset` wraps.
        weights: By name, each source's share of the samples. Only the proportions matter, and a
            source of weight 0 rests.

    >>> from samerun import Loader
    >>> mix = Mix({"web": range(5), "code": [-1]}, weights={"web": 3, "code": 1})
    >>> step = Loader(mix, global_batch_size=4).step(1)
    >>> step.batch.tolist(), step.sources
    ([3, -1, 4, 0], ['web', 'code', 'web', 'web'])
    """

    __module__ = "samerun"

    def __init__(self, sources: Mapping[str, Any], *, weights: Mapping[str, float]) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError(
                f"Mix takes data sets by name, not {show(sources)}. Pass a dict whose keys are "
                "text, like {'web': a, 'code': b}."
            )
        if not sources:
            raise ValueError("Mix was given no sources. Pass at least one.")
        self._weights = _checked_weights(weights, sources)
        self._nodes = {name: _node_of(name, sources[name]) for name in self._weights}

    def __repr__(self) -> str:
        return f"<samerun.Mix of {show(self._weights)}>"


class Blended(Node):
    """The rows of a `Mix`. Every number is the code of one."""

    length, fingerprint = 2**62, "mix"

    def __init__(self, children: Mapping[str, Node]) -> None:
        self._names, self._children = list(children), list(children.values())
        self._lengths = np.array([child.length for child in self._children], np.int64)
        self.stage = max(child.stage for child in self._children)
        self.is_untransformed = all(child.is_untransformed for child in self._children)
        # With nothing that could draw, a row's epoch does not matter.
        self._is_plain = all(child.direct() for child in self._children)

    def check_rows_stack(self) -> None:
        """Refuse arrays that would fail in the first batch that they share."""
        known = {
            types[""]: name
            for name, child in zip(self._names, self._children, strict=True)
            for source in (child.sources() if child.is_untransformed else ())
            if (types := source.column_types()) and "[" in types.get("", "")
        }
        if len(known) > 1:
            found = " and ".join(f"{form} in {name!r}" for form, name in list(known.items())[:2])
            raise ValueError(
                f"The rows of this Mix cannot share a batch: they are {found}. Give them one "
                "type and shape, with map() if need be, or pass collate=."
            )

    def cuts(self) -> Ids:
        raise AssertionError("each source of a Mix is cut on its own")

    def earlier(self, low: int, high: int) -> Iterator[Node]:
        raise AssertionError("each source of a Mix grows on its own")

    def sources(self) -> list[Source]:
        return list(dict.fromkeys(source for child in self._children for source in child.sources()))

    def own_ids(self, ids: Ids) -> Ids:
        return self._decode(ids)[2]

    def source_names(self, ids: Ids) -> list[str]:
        return [self._names[owner] for owner in (ids % len(self._names)).tolist()]

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        if self._is_plain:
            return [
                part
                for child, mine, own in self._by_source(ids)
                for part in child.parts(rows.take(mine), own)
            ]
        owners, epochs, own = self._decode(ids)
        groups, parts = epochs * len(self._names) + owners, []
        for group in np.unique(groups).tolist():
            epoch, owner = divmod(group, len(self._names))
            mine = np.flatnonzero(groups == group)
            for part in self._children[owner].parts(mine, own[mine]):
                origin = Origin(self._names[owner], epoch, own[part.rows])
                parts.append(part._replace(rows=rows[part.rows], origin=origin))
        return parts

    def direct(self) -> Callable[[Ids], Any] | None:
        sources = self.sources()
        first, known = sources[0], [source.column_forms() for source in sources]
        if not self._is_plain or known[0] is None or any(form != known[0] for form in known):
            return None
        if isinstance(first, BatchSource) and all(map(first.joins, sources)):
            return functools.partial(self._read_jointly, first)
        return functools.partial(self._read, {child: child.direct() for child in self._children})

    def _read_jointly(self, first: BatchSource, codes: Ids) -> Any:
        parts = self.parts(np.arange(len(codes)), codes)
        return first.joint_batch([(part.source, part.source_ids, part.rows) for part in parts])

    def _read(self, reads: dict[Node, Any], codes: Ids) -> Any:
        pieces, places = [], []
        for child, mine, own in self._by_source(codes):
            try:
                pieces.append(reads[child](own))
            except UndecodableError as error:
                raise error.renamed(own.tolist(), codes[mine].tolist()) from None
            places.append(mine)
        return column_types.merge(pieces, places)

    def _by_source(self, codes: Ids) -> Iterator[tuple[Node, Ids, Ids]]:
        """Yield each source that has rows here, their places, and its own ids for them."""
        turns = codes // len(self._children)
        owners = codes - turns * len(self._children)
        for owner, child in enumerate(self._children):
            if len(mine := np.flatnonzero(owners == owner)):
                own = turns.take(mine)
                own -= own // child.length * child.length
                yield child, mine, own

    def _decode(self, codes: Ids) -> tuple[Ids, Ids, Ids]:
        turns, owners = np.divmod(codes, len(self._names))
        epochs, ids = np.divmod(turns, self._lengths.take(owners))
        return owners, epochs, ids


def _node_of(name: str, data: Any) -> Node:
    if isinstance(data, Mix | Stream):
        way_out = "List its sources here" if isinstance(data, Mix) else "Call its .cache() first"
        raise TypeError(
            f"The source {name!r} is a {type(data).__name__}, not a data set. {way_out}."
        )
    try:
        node = Dataset(data)._by_sample()
    except TypeError as error:
        raise TypeError(f"The source {name!r} cannot be mixed. {error}") from None
    if not node.length:
        raise ValueError(f"The source {name!r} is empty. Leave it out, or give it the weight 0.")
    return node


def _checked_weights(weights: Any, sources: Mapping[str, Any]) -> dict[str, float]:
    """Return the weights above 0, sorted by name."""
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights={show(weights)} is not a dict. Pass a number for each of "
            f"{show(list(sources))}, by name."
        )
    if weights.keys() != sources.keys():
        odd = next(name for name in (*sources, *weights) if (name in sources) != (name in weights))
        problem = "has no weight" if odd in sources else "has a weight but is not a source"
        raise ValueError(
            f"{show(odd)} {problem}. Pass one weight for each of {show(list(sources))}."
        )
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
            raise TypeError(f"The weight of {name!r} is {show(weight)}. Pass a number.")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"The weight of {name!r} is {weight}. Pass a finite one, 0 or more.")
    used = {name: float(weights[name]) for name in sorted(weights) if weights[name]}
    if not used:
        raise ValueError("All the weights are 0. Give at least one source a weight above 0.")
    if used[least := min(used, key=used.__getitem__)] < sum(w / FINEST for w in used.values()):
        raise ValueError(
            f"The weight of {least!r}, {used[least]}, is under one in {FINEST:,} of the total, so "
            "it would never be drawn. Raise it, or pass 0."
        )
    return used
