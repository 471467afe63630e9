"""Executing a recipe: reading its sources, applying its transforms and collating batches.

This is the only code that runs a recipe's functions. The base class seeds no random generator and
lets errors pass unchanged. The subclass in `seeding` overrides its steps to add seeds and checks.

Everywhere, `ids` are the samples' ids at the root of the tree, which seeds and messages use.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from samerun._dataset.recipe.nodes import BatchChain, Chain, Node, Part, Unbatched
from samerun._errors import SampleError
from samerun._order.seeds import Ids
from samerun._samples.batches import NotByRowError, copy_sample, split_rows
from samerun._samples.collate import collate
from samerun._samples.types import Batch, Sample
from samerun._sources.base import BatchSource
from samerun._sources.objects import ObjectSource


class Interpreter:
    def samples(self, parts: list[Part], ids: Ids) -> list[Sample]:
        """Return the samples of the parts that `Node.resolve` gave, in the order of `ids`."""
        if len(parts) == 1:
            return self._part_samples(parts[0], ids)
        samples: list[Sample] = [None] * len(ids)
        for part in parts:
            found = self._part_samples(part, ids[part.rows])
            for row, sample in zip(part.rows.tolist(), found, strict=True):
                samples[row] = sample
        return samples

    def batch(self, node: Node, functions: BatchChain, node_ids: Ids, ids: Ids) -> Batch:
        """Collate the samples `node_ids` of `node`, and pass the batch through `functions`."""
        batch = self._collate(node, node.resolve(node_ids), ids, may_be_edited=bool(functions))
        return self._transform_batch(node, functions, batch, ids) if functions else batch

    def _part_samples(self, part: Part, ids: Ids) -> list[Sample]:
        if isinstance(source := part.source, Unbatched):
            batch = self.batch(source.child, source.functions, part.source_ids, ids)
            items, functions = _rows_of(batch, ids), part.functions
        else:
            items, functions = self._read(part, ids)
        return self._transform(functions, items, part, ids) if functions else items

    def _read(self, part: Part, ids: Ids) -> tuple[list[Sample], Chain]:
        """Return a part's items from its source, and the functions that make samples of them."""
        if isinstance(part.source, BatchSource):
            return part.source.samples(part.source_ids), part.functions
        assert isinstance(part.source, ObjectSource), "only a loader has a stream's items"
        return [copy_sample(part.source.data[i]) for i in part.source_ids.tolist()], part.functions

    def _transform(
        self, functions: Chain, items: list[Sample], part: Part, ids: Ids
    ) -> list[Sample]:
        function = composed(functions)
        return [function(item) for item in items]

    def _collate(self, node: Node, parts: list[Part], ids: Ids, *, may_be_edited: bool) -> Batch:
        return collate(self.samples(parts, ids), ids)

    def _transform_batch(self, node: Node, functions: BatchChain, batch: Batch, ids: Ids) -> Batch:
        for function in functions:
            batch = function(batch)
        return batch


def composed(functions: Chain) -> Callable[[Any], Any]:
    if len(functions) == 1:
        return functions[0]

    def call_in_turn(value: object) -> object:
        for function in functions:
            value = function(value)
        return value

    return call_in_turn


def _rows_of(batch: Batch, ids: Ids) -> list[Sample]:
    try:
        return split_rows(batch, len(ids))
    except NotByRowError as error:
        raise SampleError(
            f"The result of map_batches cannot be split into samples again: {error}. Keep one "
            "entry per row in every column, or make map_batches the last step.",
            ids.tolist(),
        ) from None
