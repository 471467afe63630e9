"""From a loader's arguments to its `Order`, or to an error if they do not fit together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from samerun._dataset.dataset import Dataset, from_node
from samerun._dataset.mix import Blended, Mix
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.stream import Stream
from samerun._errors import show
from samerun._order.block_shuffle import Blocks
from samerun._order.epoch_order import EpochOrder, Shuffle
from samerun._order.mixture import MixSource, Mixture
from samerun._order.schedule import ENDLESS, Kind, LastBatch, Order
from samerun._order.skips import Skips


class LoaderData(NamedTuple):
    """What a loader was given."""

    kind: Kind
    rows: Dataset
    """What reads the ids that the order gives."""
    sources: Mapping[str, Node]
    """Those of a `Mix`."""
    weights: Mapping[str, float]
    stream: Stream | None


def data_of(data: Any) -> LoaderData:
    if isinstance(data, Mix):
        return LoaderData("mix", from_node(Blended(data._nodes)), data._nodes, data._weights, None)
    if isinstance(data, Stream):
        return LoaderData("stream", from_node(data._node()), {}, {}, data)
    return LoaderData("dataset", Dataset(data), {}, {}, None)


def order_of(
    data: LoaderData,
    *,
    size: int,
    micro_batch_size: int | None,
    shuffle: Shuffle,
    seed: int,
    last_batch: LastBatch,
    skip_steps: Any,
) -> Order:
    """Return the order of a run that has had no change."""
    _check_sizes(len(data.rows), size, micro_batch_size, last_batch)
    if data.kind == "stream" and shuffle:
        raise ValueError(
            f"shuffle={shuffle!r} needs samples that can be read in any order, and a Stream has "
            "only its own. Call its .cache() first, which gives a Dataset; or pass shuffle=False."
        )
    mixture = None
    if data.kind == "dataset":
        course = _course(data.rows._node, shuffle, size, micro_batch_size)
    else:
        steps = max(1, ENDLESS // 2 // max(1, len(data.sources)) // size)
        course = EpochOrder(length=steps * size, fingerprint=data.kind)
    if data.kind == "mix":
        # Which slots a source fills varies from step to step, so its blocks make one lane.
        strands = (
            MixSource(
                name=name, weight=data.weights[name], epoch_order=_course(node, shuffle, 1, None)
            )
            for name, node in data.sources.items()
        )
        mixture = Mixture(sources=tuple(strands))
    return Order(
        kind=data.kind,
        epoch_order=course,
        global_batch_size=size,
        shuffle=shuffle,
        seed=seed,
        last_batch=last_batch,
        mixture=mixture,
        skips=_checked_skips(skip_steps),
    )


def _course(node: Node, shuffle: Shuffle, size: int, micro_batch_size: int | None) -> EpochOrder:
    blocks = Blocks(node.cuts(), size, micro_batch_size) if shuffle == "blocks" else None
    return EpochOrder(length=node.length, fingerprint=node.fingerprint, blocks=blocks)


def _check_sizes(length: int, size: int, micro_batch_size: int | None, last: LastBatch) -> None:
    if length == 0:
        raise ValueError("The data set is empty: it has 0 samples. Pass one with at least one.")
    if size >= 2**63:
        raise ValueError(f"global_batch_size={size} is too large. Pass a number below 2**63.")
    if last == "drop" and length < size:
        raise ValueError(
            f"last_batch='drop' leaves no step: the data set has {length:,} samples, fewer "
            f"than global_batch_size={size}. Lower it, or pass 'keep' or 'pad'."
        )
    if micro_batch_size is not None and micro_batch_size > size:
        raise ValueError(
            f"micro_batch_size={micro_batch_size} is larger than global_batch_size={size}. A "
            "micro-batch is a part of the global batch: lower it."
        )


def _checked_skips(given: Any) -> Skips:
    ranges = list(given) if isinstance(given, Iterable) and type(given) is not range else [given]
    way_out = "Pass range(first, stop), or a list of such ranges."
    if not all(isinstance(each, range) for each in ranges):
        raise TypeError(f"skip_steps={show(given)} is not a range of steps. {way_out}")
    for each in ranges:
        if each.step != 1 or not 0 <= each.start <= each.stop < ENDLESS:
            raise ValueError(f"skip_steps has {each}, which is not a stretch of steps. {way_out}")
    return Skips.of(ranges)
