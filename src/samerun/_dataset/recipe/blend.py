"""The node that reads the rows of a `Mix` by their codes (see `samerun._order.mixture`)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from samerun._dataset.recipe import column_types
from samerun._dataset.recipe.nodes import Node, Origin, Part
from samerun._errors import UndecodableError
from samerun._order.seeds import Ids
from samerun._sources.base import BatchSource, Source


class Blended(Node):
    """The rows of a `Mix`. Every number is the code of one."""

    length, fingerprint = 2**62, "mix"

    def __init__(self, children: Mapping[str, Node], weights: Mapping[str, float] = {}) -> None:
        self.children, self.weights = children, weights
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
