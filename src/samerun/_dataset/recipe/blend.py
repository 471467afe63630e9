"""The node of a `Mix`, which is always the root of its tree, so its `rows` count up from 0.

Its ids are *codes*, from `samerun._order.mixture`. With k sources, the code of a sample is
`(epoch * source_length + id) * k + source_number`. Each source is shuffled and grows on its own,
so the mix has neither `boundaries` nor `earlier`.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from samerun._dataset.recipe.nodes import MixedRows, Node, Part
from samerun._order.seeds import Ids


class Blended(Node):
    length, fingerprint = 2**62, "mix"

    def __init__(
        self,
        children: Mapping[str, Node],
        weights: Mapping[str, float],
        shuffle_within_step: bool = False,
    ) -> None:
        super().__init__(*children.values())
        self.shuffle_within_step = shuffle_within_step
        self.children, self.weights, self._names = children, weights, list(children)
        self._lengths = np.array([node.length for node in self.inputs], np.int64)
        self.is_direct = all(node.is_direct for node in self.inputs)

    def check_rows_stack(self) -> None:
        """Refuse sources of bare arrays that would fail in the first batch that they share."""
        names_by_type = {}
        for name, node in self.children.items():
            if not node.is_untransformed:
                continue
            for source in node.sources():
                row_type = (source.column_types() or {}).get("", "")
                if "[" in row_type:  # It has a shape, as in "uint16[1024]".
                    names_by_type[row_type] = name
        if len(names_by_type) > 1:
            found = [f"{row_type} in {name!r}" for row_type, name in names_by_type.items()]
            raise ValueError(
                f"The rows of this Mix cannot share a batch: they are {found[0]} and {found[1]}. "
                "Give them one type and shape, with map() if need be, or pass collate=."
            )

    def parts(self, rows: Ids, ids: Ids) -> list[Part]:
        parts: list[Part] = []
        if self.is_direct:  # No transform can use random numbers, so the epochs do not matter.
            positions = ids // len(self.inputs)
            numbers = ids - positions * len(self.inputs)
            for number, node in enumerate(self.inputs):
                rows = np.flatnonzero(numbers == number)
                if len(rows):
                    own_ids = positions.take(rows)
                    own_ids -= own_ids // node.length * node.length  # faster than %
                    parts += node.parts(rows, own_ids)
            return parts
        numbers, epochs, own_ids = self._decode(ids)
        groups = epochs * len(self.inputs) + numbers
        for group in np.unique(groups).tolist():
            epoch, number = divmod(group, len(self.inputs))
            rows = np.flatnonzero(groups == group)
            for part in self.inputs[number].parts(rows, own_ids[rows]):
                mixed = MixedRows(self._names[number], epoch, own_ids[part.rows])
                parts.append(part._replace(mixed=mixed))
        return parts

    def own_ids(self, ids: Ids) -> Ids:
        return self._decode(ids)[2]

    def source_names(self, ids: Ids) -> list[str]:
        return [self._names[number] for number in (ids % len(self._names)).tolist()]

    def _decode(self, codes: Ids) -> tuple[Ids, Ids, Ids]:
        """Return each sample's source number, epoch and id."""
        positions, numbers = np.divmod(codes, len(self._names))
        epochs, ids = np.divmod(positions, self._lengths.take(numbers))
        return numbers, epochs, ids
