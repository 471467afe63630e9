"""A rank's share of a step as Keras takes it: without padding, or with weights that cancel it."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from samerun._loader.core import LoaderCore
from samerun._loader.output import converter
from samerun._loader.step import Step, details_of
from samerun._samples.batches import zip_columns
from samerun._world import World

_to_numpy: Any = converter("numpy")


def serve_data_shard(core: LoaderCore) -> None:
    """Make a loader serve the share of the data that Keras trains on in this process."""
    distribution = keras.distribution.distribution()
    if distribution is not None and hasattr(distribution, "num_data_shards"):
        core.serve(World(distribution.data_shard_id, distribution.num_data_shards))
    else:
        core.serve(World.detect())


def keeps_padding(core: LoaderCore) -> bool:
    """Return whether Keras gets padding rows, which it needs if ranks or devices share a batch."""
    order = core.order
    is_shared = core.world.world_size > 1 or keras.distribution.distribution() is not None
    is_even = order.kind != "stream" and not order.epoch_order.length % order.global_batch_size
    return is_shared and order.last_batch == "pad" and (core.reader.skips_bad_rows or not is_even)


def check_metrics(model: keras.Model) -> None:
    if model.compiled and model.get_compile_config().get("metrics"):
        raise ValueError(
            "The loader pads its last batch, and Keras would count the padding in "
            "compile(metrics=...), which ignores weights. Pass them as weighted_metrics= instead."
        )


def check_equal_shares(core: LoaderCore, size: int) -> None:
    """JAX joins the processes' rows into one array, and hangs if they disagree on its shape."""
    ranks, micro = core.world.world_size, core.micro_batch_size or 1
    if keras.backend.backend() != "jax" or keras.distribution.distribution() is None or ranks == 1:
        return
    rows, order = core.order.slot_count(size), core.order
    if rows % (ranks * micro) or (core.reader.skips_bad_rows and order.last_batch != "pad"):
        raise ValueError(
            f"A step of {rows} rows may give the {ranks} processes unequal shares, which JAX "
            f"cannot join. Pass last_batch='pad' and a global_batch_size that {ranks * micro} "
            "divides."
        )


def without_padding(step: Step) -> object:
    batch = _to_numpy(step.batch)
    if step.mask.all():
        return batch
    kept = np.flatnonzero(step.mask)

    def pick(columns: list[Any]) -> object:
        return [columns[0][i] for i in kept] if isinstance(columns[0], list) else columns[0][kept]

    return zip_columns(pick, [batch], [len(step.ids)], details_of(step).maker)


def weighted(core: LoaderCore, step: Step) -> tuple[object, object, object]:
    """Return `(inputs, targets, weights)`, with a weight of 0 on padding."""
    inputs, targets, weights = keras.utils.unpack_x_y_sample_weight(_to_numpy(step.batch))
    if targets is None:
        raise ValueError(
            "The loader pads its last batch, and only (inputs, targets) can take the weights that "
            "cancel the padding. Return such a tuple from map(), or pass last_batch='drop'."
        )
    order, scale = core.order, 1.0
    if order.kind == "dataset":
        # Keras divides an epoch's loss by all its rows, padding included.
        scale = order.steps_per_epoch * order.global_batch_size / order.epoch_order.length
    mask = (step.mask * scale).astype(keras.config.floatx())
    if weights is None:
        return inputs, targets, mask
    weights = keras.tree.map_structure(lambda w: (w.T * mask).T.astype(mask.dtype), weights)
    return inputs, targets, weights
