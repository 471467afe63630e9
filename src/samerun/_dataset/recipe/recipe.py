"""`Recipe`: all that a `Dataset` holds. Operations take and return recipes, and readers run them."""

from __future__ import annotations

from dataclasses import dataclass

from samerun._dataset.recipe.nodes import Functions, Leaf, Node, Unbatched


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to compute the samples, and what then happens to a batch of them."""

    node: Node
    batch_functions: Functions = ()
    """The functions given to `map_batches` that no `map` or `concat` has followed."""

    @property
    def length(self) -> int:
        return self.node.length

    def by_sample(self) -> Node:
        """Return a node whose samples have passed through the batch functions too."""
        if not self.batch_functions:
            return self.node
        return Leaf(Unbatched(self.node, self.batch_functions))
