"""`Batches`: a loader as one of Keras's data adapters.

Keras takes an adapter as it is. It would shuffle, shard and prefetch a `PyDataset`, and keep the
length of a resumed epoch for all later ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from samerun._compat import keras as compat
from samerun._errors import check_int
from samerun._loader.core import LoaderCore
from samerun._loader.loader import Loader, check_loader, check_one_size
from samerun._loader.output import converter
from samerun._loader.step import Step, details_of
from samerun._samples.batches import zip_columns
from samerun._world import World

_to_numpy: Any = converter("numpy")
_IN_THE_BATCH = "Return (inputs, targets, weights) from the data set's map()"
# Arguments that Keras would silently ignore, or apply to the wrong steps.
_WAYS_OUT = {
    "y": "Return (inputs, targets) from the data set's map()",
    "sample_weight": _IN_THE_BATCH,
    "class_weight": _IN_THE_BATCH,
    "batch_size": "Pass the Loader global_batch_size=",
    "steps_per_epoch": "Pass it to samerun.keras.Batches, which keeps epochs aligned on a resume",
}


@dataclass
class FitState:
    """What `Batches` shares with `Backup`."""

    loader: Loader
    steps_per_epoch: int | None
    positions: list[int] = field(default_factory=list)
    """The loader's position after each step that `fit` has been handed in this epoch."""


class Batches(compat.DataAdapter):  # type: ignore[misc]
    """The `x` of `fit`, `evaluate` and `predict`, or `validation_data`, on any back end.

    `fit` goes on from the loader's position and moves it at each step. `evaluate` and `predict`
    read the current epoch from its start, and move nothing.

    Args:
        loader: Its batches are `inputs`, `(inputs, targets)` or `(inputs, targets, weights)`.
        steps_per_epoch: Ends Keras's epochs at multiples of this step number, and not with the
            loader's own. A `Mix` needs it. It leaves the order alone.
    """

    __module__ = "samerun.keras"

    def __init__(self, loader: Loader, *, steps_per_epoch: int | None = None) -> None:
        compat.check_current_call()
        self._core = check_loader(loader)
        check_one_size(self._core, "samerun.keras.Batches")
        if steps_per_epoch is not None:
            steps_per_epoch = check_int("steps_per_epoch", steps_per_epoch, minimum=1)
        elif self._core.order.kind == "mix":
            raise ValueError("A Mix is endless, so Keras needs an epoch. Pass steps_per_epoch=.")
        self._fit = FitState(loader, steps_per_epoch)
        self._method: str | None = None  # the method that the next pass is for; None for a peek

    # What Keras calls.

    @property
    def num_batches(self) -> int | None:
        """The steps of a whole epoch. Keras asks before each call, and accepts a shorter epoch."""
        self._method = None
        distribution = keras.distribution.distribution()
        if hasattr(distribution, "num_data_shards"):
            self._core.serve(World(distribution.data_shard_id, distribution.num_data_shards))
        else:
            self._core.serve(World.detect())
        if (call := compat.current_call()) is not None:
            self._check(call)
        if self._fit.steps_per_epoch is None and self._core.order.kind == "dataset":
            return len(self._fit.loader)
        return self._fit.steps_per_epoch

    batch_size = has_partial_batch = partial_batch_size = None

    def on_epoch_begin(self) -> None:
        call = compat.current_call()
        self._method = None if call is None or call.is_peek else call.method

    def get_numpy_iterator(self) -> Iterator[object]:
        return (batch for batch, _ in self._pass())

    def get_jax_iterator(self, super_batch: int | None = None) -> object:
        return compat.jax_iterator(self.get_numpy_iterator(), super_batch)

    def get_torch_dataloader(self) -> Iterator[object]:
        # Keras only iterates over it. A DataLoader would advance torch's random generator.
        for batch in self.get_numpy_iterator():
            yield keras.tree.map_structure(
                lambda v: v if v is None else keras.ops.convert_to_tensor(v), batch
            )

    def get_tf_dataset(self) -> object:
        import tensorflow as tf

        from samerun.tensorflow._dataset import without_optimizations
        from samerun.tensorflow._elements import Elements

        call = compat.current_call()
        method = call.method if call else None
        elements = Elements(self._core, batch_of=lambda step: self._share(step, method))
        source = tf.data.Dataset.from_generator(
            lambda: (elements.of(*share) for share in self._pass()), output_signature=elements.spec
        )
        return without_optimizations(source)

    # The passes.

    def _check(self, call: compat.Call) -> None:
        core, order = self._core, self._core.order
        if call.arguments.get("x") is self and not call.arguments.get("use_cached_eval_dataset"):
            for name, way_out in _WAYS_OUT.items():
                if call.arguments.get(name) is not None:
                    raise ValueError(
                        f"{call.method}({name}=) cannot be used with a loader. {way_out}."
                    )
        if call.method != "fit":
            core.check_reads_each_sample(f"{call.method}()")
        if call.method == "predict" and order.lengths is not None:
            raise ValueError(
                "predict() would give its rows sorted by length within each batch, and not in the "
                "data's order. Pass it a Loader without lengths=."
            )
        core.check_no_rank_is_empty()
        for rows in (order.real_rows(0), order.last_rows):
            _check_equal_shares(core, rows)
        is_weighted = call.method != "predict" and _keeps_padding(core)
        if is_weighted and call.model.compiled and call.model.get_compile_config().get("metrics"):
            raise ValueError(
                "The loader pads its last batch, and Keras would count the padding in compile("
                "metrics=...), which ignores weights. Pass them as weighted_metrics= instead."
            )

    def _pass(self) -> Iterator[tuple[object, int]]:
        """Yield batches and their rows. Keras makes spare iterators, so nothing is done early."""
        core, cursor, method = self._core, self._core.cursor, self._method
        start, jumps = cursor.committed, cursor.jumps
        if method == "fit":
            self._fit.positions = []
        elif method is not None:  # `evaluate` and `predict` read the epoch from its start.
            start = max(start - core.schedule.locate(start)[1], core.order.earliest_step)
        until = None
        if size := self._fit.steps_per_epoch:
            until = start + size - (start % size if method == "fit" else 0)
        for step in core.read_ahead(start=start, until=until):
            _check_equal_shares(core, step.size)
            share = self._share(step, method)
            if method == "fit":
                cursor.check_unmoved(jumps)
                cursor.consume()
                self._fit.positions.append(cursor.committed)
            yield share
        if method == "fit":
            cursor.advance_to(until or core.schedule.known_epoch_stop(start))

    def _share(self, step: Step, method: str | None) -> tuple[object, int]:
        """Return the batch and its rows: without padding, or with weights that cancel it."""
        if _keeps_padding(self._core):
            has_targets = keras.utils.unpack_x_y_sample_weight(step.batch)[1] is not None
            if method in ("fit", "evaluate") or (method is None and has_targets):
                return _weighted(self._core, step), len(step.ids)
            if keras.distribution.distribution() is not None:
                return step.batch, len(step.ids)  # The devices need their equal shares.
        return _without_padding(step), int(step.mask.sum())

    def __samerun__(self) -> FitState:
        return self._fit


def _keeps_padding(core: LoaderCore) -> bool:
    """Return whether Keras gets padding rows, which it needs if ranks or devices share a batch."""
    order = core.order
    is_shared = core.world.world_size > 1 or keras.distribution.distribution() is not None
    has_padding = core.reader.skips_bad_rows or order.can_be_short
    return is_shared and order.last_batch == "pad" and has_padding


def _check_equal_shares(core: LoaderCore, size: int) -> None:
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


def _without_padding(step: Step) -> object:
    batch = _to_numpy(step.batch)
    if step.mask.all():
        return batch
    kept = np.flatnonzero(step.mask)

    def pick(columns: list[Any]) -> object:
        return [columns[0][i] for i in kept] if isinstance(columns[0], list) else columns[0][kept]

    return zip_columns(pick, [batch], [len(step.ids)], details_of(step).maker)


def _weighted(core: LoaderCore, step: Step) -> tuple[object, object, object]:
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
