"""`Mix`. It checks its arguments, and holds the `Blended` node that a loader reads."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from samerun._dataset.dataset import recipe_of
from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.stream import Stream
from samerun._errors import check_choice, show
from samerun._order.mixture import FINEST


class Mix:
    """An endless blend of data sets, for a `Loader`. Each runs through its own epochs.

    With k sources, any stretch of the stream follows the weights to within ceil(log2 k) samples. A
    source's order and random numbers depend on its name, not on the other sources or the weights.

    Args:
        sources: By name, each a `Dataset` or anything that `Dataset` wraps.
        weights: By name, each source's share of the samples. Only the proportions matter. A
            source with weight 0 is not read, and keeps its position.
        shuffle_within_step: Puts the rows of each global batch in a new random order, so that a
            micro-batch does not keep getting the same few sources. Every global batch keeps its
            samples and their random numbers. Changes results.

    >>> from samerun import Loader
    >>> mix = Mix({"web": range(5), "code": [-1]}, weights={"web": 3, "code": 1})
    >>> step = Loader(mix, global_batch_size=4).step(1)
    >>> step.batch.tolist(), step.sources
    ([3, -1, 4, 0], ['web', 'code', 'web', 'web'])
    """

    __module__ = "samerun"

    def __init__(
        self,
        sources: Mapping[str, Any],
        *,
        weights: Mapping[str, float],
        shuffle_within_step: bool = False,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError(
                f"Mix takes data sets by name, not {show(sources)}. Pass a dict whose keys are "
                "text, like {'web': a, 'code': b}."
            )
        if not sources:
            raise ValueError("Mix was given no sources. Pass at least one.")
        weights = _checked_weights(weights, sources)
        check_choice("shuffle_within_step", shuffle_within_step, (True, False))
        nodes = {name: _node_of(name, sources[name]) for name in weights}
        self._blend = Blended(nodes, weights, shuffle_within_step)

    def __repr__(self) -> str:
        return f"<samerun.Mix of {show(self._blend.weights)}>"

    def __samerun__(self) -> Blended:
        return self._blend


def blend_of(mix: Mix) -> Blended:
    """Return the node that reads a mix, which also has its sources and their weights."""
    return mix.__samerun__()


def _node_of(name: str, data: object) -> Node:
    if isinstance(data, Mix | Stream):
        way_out = "List its sources here" if isinstance(data, Mix) else "Call its .cache() first"
        raise TypeError(
            f"The source {name!r} is a {type(data).__name__}, not a data set. {way_out}."
        )
    try:
        node = recipe_of(data).by_sample()
    except TypeError as error:
        raise TypeError(f"The source {name!r} cannot be mixed. {error}") from None
    if not node.length:
        raise ValueError(f"The source {name!r} is empty. Leave it out, or give it the weight 0.")
    return node


def _checked_weights(weights: object, sources: Mapping[str, object]) -> dict[str, float]:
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
    least = min(used, key=used.__getitem__)
    if used[least] < sum(weight / FINEST for weight in used.values()):
        raise ValueError(
            f"The weight of {least!r}, {used[least]}, is under one in {FINEST:,} of the total, so "
            "it would never be drawn. Raise it, or pass 0."
        )
    return used
