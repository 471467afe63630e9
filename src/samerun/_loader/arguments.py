"""Checking those arguments of a `Loader` that are more than a number or a choice."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._errors import check_int, show
from samerun._order.lengths import Lengths
from samerun._order.order import LastBatch, Order, Skips
from samerun._order.schedule import ENDLESS
from samerun._order.weights import Weights
from samerun._samples.collate import is_tensor


def check_share(share: object) -> None:
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
        raise ValueError(f"max_skipped_share={show(share)} is not a share. Pass one from 0 to 1.")


def checked_skips(given: object) -> Skips:
    items = list(given) if isinstance(given, Iterable) and type(given) is not range else [given]
    ranges = [each for each in items if isinstance(each, range)]
    way_out = "Pass range(first, stop), or a list of such ranges."
    if len(ranges) < len(items):
        raise TypeError(f"skip_steps={show(given)} is not a range of steps. {way_out}")
    for each in ranges:
        if each.step != 1 or not 0 <= each.start <= each.stop < ENDLESS:
            raise ValueError(f"skip_steps has {each}, which is not a stretch of steps. {way_out}")
    return Skips.of(ranges)


def checked_sizes(
    given: object, length: int, micro_batch_size: int | None, last: LastBatch
) -> list[tuple[int, int]]:
    """Return `global_batch_size` as (first step, size) pairs, each with a new size."""
    pairs = _size_pairs(given)
    least, most = min(size for _, size in pairs), max(size for _, size in pairs)
    if length == 0:
        raise ValueError("The data set is empty: it has 0 samples. Pass one with at least one.")
    if most >= 2**63:
        raise ValueError(f"global_batch_size={most} is too large. Pass a number below 2**63.")
    if last == "drop" and length < most:
        raise ValueError(
            f"last_batch='drop' leaves no step: the data set has {length:,} samples, fewer "
            f"than global_batch_size={most}. Lower it, or pass 'keep' or 'pad'."
        )
    if micro_batch_size is not None and micro_batch_size > least:
        raise ValueError(
            f"micro_batch_size={micro_batch_size} is larger than global_batch_size={least}. A "
            "micro-batch is a part of the global batch: lower it."
        )
    return pairs[:1] + [
        (step, size) for (_, before), (step, size) in pairwise(pairs) if size != before
    ]


def _size_pairs(given: object) -> list[tuple[int, int]]:
    if not isinstance(given, Mapping):
        return [(0, check_int("global_batch_size", given, minimum=1))]
    pairs = sorted(
        (
            check_int("global_batch_size's step", step, minimum=0),
            check_int(f"global_batch_size[{step}]", size, minimum=1),
        )
        for step, size in given.items()
    )
    if not pairs or pairs[0][0]:
        raise ValueError(
            f"global_batch_size={show(given)} has no size for step 0. Pass each size by the step "
            "at which it begins, as in {0: 256, 1000: 512}."
        )
    return pairs


def checked_weights(given: object, order: Order) -> Weights:
    if order.kind == "mix":
        raise ValueError(
            "The Loader's weights= are for the samples of one data set, and a Mix has its own. "
            "Weigh its sources with Mix(weights=...), or concat() them and weigh the samples."
        )
    _check_any_order("weights", order)
    values = _number_for_each("weights", given, order.epoch_order.length)
    if not values.any():
        raise ValueError("All the weights are 0. Give at least one sample a weight above 0.")
    return Weights(values)


def checked_lengths(given: object, order: Order, node: Node) -> Lengths:
    _check_any_order("lengths", order)
    if not isinstance(node, Blended):
        return Lengths([_number_for_each("lengths", given, node.length)])
    if not isinstance(given, Mapping) or not given.keys() >= node.children.keys():
        raise ValueError(
            f"lengths={show(given)} does not fit a Mix. Pass a dict with an array for each of "
            f"{show(list(node.children))}."
        )
    sources = node.children.items()
    return Lengths([_number_for_each(f"lengths[{n!r}]", given[n], s.length) for n, s in sources])


def _check_any_order(name: str, order: Order) -> None:
    """Refuse data whose samples cannot go to whichever slot the option `name` chooses."""
    if order.kind == "stream":
        raise ValueError(
            f"{name}= needs samples that can be read in any order, and a Stream has only its own. "
            f"Call its .cache() first, which gives a Dataset; or leave out {name}=."
        )
    if order.shuffle == "blocks":
        raise ValueError(
            f"{name}= would have each rank read from all blocks, which shuffle='blocks' is there "
            f"to avoid. Pass shuffle=True, or leave out {name}=."
        )


def _number_for_each(name: str, given: Any, count: int) -> NDArray[np.float64]:
    """Return a copy of `given`, which must hold a finite number, 0 or more, for each sample."""
    way_out = f"Pass an array of {count:,} numbers, one for each sample, in the data's order."
    if is_tensor(given):  # NumPy has no bfloat16.
        given = (given.cpu().double() if given.is_floating_point() else given).numpy(force=True)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf" or not array.ndim:
        raise TypeError(f"{name}={show(given)} is not an array of numbers. {way_out}")
    if array.shape != (count,):
        found = f"{len(array):,} numbers" if array.ndim == 1 else f"the shape {array.shape}"
        raise ValueError(
            f"{name} has {found}, but there are {count:,} samples. {way_out} Compute them after "
            "any filter(), split(), select() or pack()."
        )
    values = array.astype(np.float64)
    if not 0 <= values.min() <= values.max() < np.inf:
        first = np.flatnonzero((values < 0) | ~np.isfinite(values))[0]
        raise ValueError(
            f"{name}[{first}] is {array[first]}. Pass finite numbers, none negative or missing."
        )
    return values
