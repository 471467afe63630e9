"""`Recipe`: a `Dataset`'s whole state. Operations take and return recipes; readers run them."""

from __future__ import annotations

from dataclasses import dataclass

from samerun._dataset.recipe.nodes import BatchChain, Mapped, Node, Selected, Unbatched
from samerun._order.seeds import Ids
from samerun._samples.types import BatchTransform, Transform


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute the samples, and what then happens to a batch of them."""

    node: Node
    batch_functions: BatchChain = ()
    """The functions given to `map_batches` that no `map` or `concat` has followed."""

    @property
    def length(self) -> int:
        return self.node.length

    def by_sample(self) -> Node:
        """Return a node whose samples have passed through the batch functions too."""
        return Unbatched(self.node, self.batch_functions) if self.batch_functions else self.node

    def map(self, *functions: Transform) -> Recipe:
        node = self.by_sample()
        for function in functions:
            node = Mapped(node, function)
        return Recipe(node)

    def map_batches(self, function: BatchTransform) -> Recipe:
        return Recipe(self.node, (*self.batch_functions, function))

    def select(self, ids: Ids | range, *, is_filter: bool = False) -> Recipe:
        return Recipe(Selected(self.node, ids, is_filter=is_filter), self.batch_functions)
