"""From a loader's arguments to its `Order`, or to an error if they do not fit together."""

from __future__ import annotations

from collections.abc import Iterable

from samerun._dataset.dataset import recipe_of
from samerun._dataset.mix import Mix, blend_of
from samerun._dataset.recipe.blend import Blended
from samerun._dataset.recipe.nodes import Node
from samerun._dataset.recipe.recipe import Recipe
from samerun._dataset.recipe.streams import StreamRecipe
from samerun._dataset.stream import Stream, stream_recipe_of
from samerun._errors import show
from samerun._order.block_shuffle import Blocks
from samerun._order.epoch_order import EpochOrder, Shuffle
from samerun._order.mixture import MixSource, Mixture
from samerun._order.schedule import ENDLESS, Kind, LastBatch, Order
from samerun._order.skips import Skips


def recipe_and_stream(data: object) -> tuple[Recipe, StreamRecipe | None]:
    """Return what reads the ids that the order gives, and for a `Stream` what gives its items."""
    if isinstance(data, Stream):
        stream = stream_recipe_of(data)
        return stream.transforms(), stream
    return Recipe(blend_of(data)) if isinstance(data, Mix) else recipe_of(data), None


def order_of(
    node: Node,
    *,
    is_stream: bool,
    size: int,
    micro_batch_size: int | None,
    shuffle: Shuffle,
    seed: int,
    last_batch: LastBatch,
    skip_steps: object,
) -> Order:
    """Return the order of a run from step 0, whose data and options never change."""
    _check_sizes(node.length, size, micro_batch_size, last_batch)
    if is_stream and shuffle:
        raise ValueError(
            f"shuffle={shuffle!r} needs samples that can be read in any order, and a Stream has "
            "only its own. Call its .cache() first, which gives a Dataset; or pass shuffle=False."
        )
    kind: Kind = "stream" if is_stream else "dataset"
    sources = []
    if isinstance(node, Blended):
        kind = "mix"
        # Which slots a source fills varies from step to step, so its blocks are shuffled as for a
        # batch of one slot.
        for name, child in node.children.items():
            own_order = _epoch_order(child, shuffle, 1, None)
            sources.append(MixSource(name, node.weights[name], own_order))
    if kind == "dataset":
        epoch_order = _epoch_order(node, shuffle, size, micro_batch_size)
    else:  # One epoch, as long as it can be with the codes of a Mix still in 64 bits.
        steps = max(1, ENDLESS // 2 // max(1, len(sources)) // size)
        epoch_order = EpochOrder(length=steps * size, fingerprint=kind)
    return Order(
        kind=kind,
        epoch_order=epoch_order,
        global_batch_size=size,
        shuffle=shuffle,
        seed=seed,
        last_batch=last_batch,
        mixture=Mixture(sources=tuple(sources)) if sources else None,
        skips=_checked_skips(skip_steps),
    )


def _epoch_order(
    node: Node, shuffle: Shuffle, size: int, micro_batch_size: int | None
) -> EpochOrder:
    blocks = Blocks(node.boundaries(), size, micro_batch_size) if shuffle == "blocks" else None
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


def _checked_skips(given: object) -> Skips:
    items = list(given) if isinstance(given, Iterable) and type(given) is not range else [given]
    ranges = [each for each in items if isinstance(each, range)]
    way_out = "Pass range(first, stop), or a list of such ranges."
    if len(ranges) < len(items):
        raise TypeError(f"skip_steps={show(given)} is not a range of steps. {way_out}")
    for each in ranges:
        if each.step != 1 or not 0 <= each.start <= each.stop < ENDLESS:
            raise ValueError(f"skip_steps has {each}, which is not a stretch of steps. {way_out}")
    return Skips.of(ranges)
