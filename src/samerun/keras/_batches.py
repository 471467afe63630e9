"""`Batches`: a loader as one of Keras's data adapters.

Keras takes an adapter as it is. It would shuffle, shard and prefetch a `PyDataset`, and keep the
length of a resumed epoch for all later ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from samerun._compat import KERAS
from samerun._errors import check_int
from samerun._loader.ahead import check_loader, consume, read_ahead
from samerun._loader.loader import Loader, _moved_error
from samerun._loader.step import Step
from samerun.keras import _shares as shares
from samerun._compat.keras import Call, check_arguments, current_call


class Batches(DataAdapter):  # type: ignore[misc]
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
        # By that method's name a peek is told from an epoch.
        KERAS.check("samerun.keras.Batches", "keras:Model._symbolic_build")
        check_loader(loader)
        if steps_per_epoch is not None:
            steps_per_epoch = check_int("steps_per_epoch", steps_per_epoch, minimum=1)
        elif loader._order.kind == "mix":
            raise ValueError("A Mix is endless, so Keras needs an epoch. Pass steps_per_epoch=.")
        self._loader, self._steps_per_epoch = loader, steps_per_epoch
        self._method: str | None = None  # that the next pass is for; None for a peek
        self._positions: list[int] = []  # after each step that fit's epoch has been handed

    # What Keras calls.

    @property
    def num_batches(self) -> int | None:
        """Of a whole epoch. Keras asks at the start of each call, and copes with a shorter one."""
        self._method = None
        shares.take_place(self._loader)
        if (call := current_call()) is not None:
            self._check(call)
        if self._steps_per_epoch is None and self._loader._order.kind == "dataset":
            return len(self._loader)
        return self._steps_per_epoch

    batch_size = has_partial_batch = partial_batch_size = None

    def on_epoch_begin(self) -> None:
        call = current_call()
        self._method = None if call is None or call.is_peek else call.method

    def get_numpy_iterator(self) -> Iterator[Any]:
        return (batch for batch, _ in self._pass())

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = data_adapter_utils.get_jax_iterator(self.get_numpy_iterator())
        if super_batch:
            return data_adapter_utils.super_batch_iterator(batches, super_batch)
        return batches

    def get_torch_dataloader(self) -> Iterator[Any]:
        # Keras only iterates over it. A DataLoader would draw from torch's generator.
        for batch in self.get_numpy_iterator():
            yield keras.tree.map_structure(
                lambda v: v if v is None else keras.ops.convert_to_tensor(v), batch
            )

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        from samerun.tensorflow._dataset import as_it_comes
        from samerun.tensorflow._elements import Elements

        call = current_call()
        method = call.method if call else None
        elements = Elements(self._loader, batch_of=lambda step: self._share(step, method))
        source = tf.data.Dataset.from_generator(
            lambda: (elements.of(*share) for share in self._pass()), output_signature=elements.spec
        )
        return as_it_comes(source)

    # The passes.

    def _check(self, call: Call) -> None:
        loader, order = self._loader, self._loader._order
        if call.arguments.get("x") is self and not call.arguments.get("use_cached_eval_dataset"):
            check_arguments(call)
        loader._check_no_rank_is_empty(order.real_rows(order.steps_per_epoch - 1))
        for index in (0, order.steps_per_epoch - 1):
            shares.check_equal_shares(loader, order.real_rows(index))
        if call.method != "predict" and shares.keeps_filler(loader):
            shares.check_metrics(call.model)

    def _pass(self) -> Iterator[tuple[Any, int]]:
        """Yield batches and their rows. Keras makes spare iterators, so nothing is done early."""
        loader, method, jumps = self._loader, self._method, self._loader._jumps
        start = loader._committed
        if method == "fit":
            self._positions = []
        elif method is not None:
            start = max(start - loader._schedule.place(start)[1], loader._order.earliest_step)
        size = self._steps_per_epoch
        until = size and start + size - (start % size if method == "fit" else 0)
        for step in read_ahead(loader, start=start, until=until):
            shares.check_equal_shares(loader, step.size)
            share = self._share(step, method)
            if method == "fit":
                if loader._jumps != jumps:
                    raise _moved_error()
                consume(loader)
                self._positions.append(loader._committed)
            yield share
        if method == "fit":  # The epoch's last steps may be skipped ones.
            stop = until or loader._schedule.known_epoch_stop(start)
            loader._committed = loader._delivered = max(stop, loader._committed)

    def _share(self, step: Step, method: str | None) -> tuple[Any, int]:
        loader = self._loader
        if not shares.keeps_filler(loader):
            return shares.without_filler(step), int(step.mask.sum())
        has_targets = keras.utils.unpack_x_y_sample_weight(step.batch)[1] is not None
        if method in ("fit", "evaluate") or (method is None and has_targets):
            return shares.weighted(loader, step), len(step.ids)
        if keras.distribution.distribution() is None:
            return shares.without_filler(step), int(step.mask.sum())
        return step.batch, len(step.ids)  # The devices need their equal shares.
