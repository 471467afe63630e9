"""`distribute`: a worker's batches, cut into one piece of a fixed size for each of its replicas.

The size is fixed because a `tf.function` that only some workers trace again, as for a short last
batch, gives its collectives other keys than its peers', and hangs. TensorFlow's own distributed
iterators are not used: they always read ahead, on another thread.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from samerun._compat import TENSORFLOW
from samerun._errors import show
from samerun._loader.loader import Loader, check_loader, check_one_size, core_of
from samerun._loader.step import Step
from samerun._world import World
from samerun.tensorflow._elements import Elements


def distribute(loader: Loader, strategy: tf.distribute.Strategy) -> Any:
    """Return an iterable of `(batch, mask)` for `strategy.run`, like `for batch in loader`.

    Every replica gets the same number of rows at every step. `mask` is false on the padding that
    this takes. The result has `len()`, and an `element_spec` for `input_signature`.
    """
    method = "tensorflow:distribute.Strategy.experimental_distribute_values_from_function"
    TENSORFLOW.check("samerun.tensorflow.distribute", method)
    check_one_size(check_loader(loader), "samerun.tensorflow.distribute")
    if not isinstance(strategy, tf.distribute.Strategy):
        raise TypeError(
            f"strategy={show(strategy)} is not a tf.distribute.Strategy. Pass the one that runs "
            "the training step."
        )
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ValueError(
            "Under ParameterServerStrategy, workers take steps at their own pace, so there is no "
            "global batch. Use MultiWorkerMirroredStrategy."
        )
    return _Distributed(loader, strategy)


class _Distributed:
    def __init__(self, loader: Loader, strategy: tf.distribute.Strategy) -> None:
        self._loader, self._core, self._strategy = loader, core_of(loader), strategy
        self._replicas = len(strategy.extended.worker_devices)
        self.element_spec = strategy.distribute_datasets_from_function(self._start).element_spec

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        if tf.inside_function():
            raise TypeError(
                "The result of distribute() is read in Python. Loop over it outside tf.function, "
                "and pass each element to the function."
            )
        return self._pass()

    def _start(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Serve this worker's rank, and return an empty data set with one replica's spec."""
        core = self._core
        core.serve(World(context.input_pipeline_id, context.num_input_pipelines))
        self._elements = Elements(core)
        micro = core.micro_batch_size or 1
        micro_batches = -(-core.order.global_batch_size // micro)
        most_rows = -(-micro_batches // core.world.world_size) * micro
        self._rows = -(-most_rows // self._replicas)
        spec = self._elements.spec, tf.TensorSpec([None], tf.bool)
        return tf.data.Dataset.from_generator(tuple, output_signature=spec)

    def _pass(self) -> Iterator[object]:
        cursor = self._core.cursor
        jumps = cursor.jumps
        for step in cursor.epoch_pass_ahead(self._core.read_ahead(allow_empty=True)):
            element = self._element(step)
            cursor.check_unmoved(jumps)
            cursor.deliver(step.number)
            yield element

    def _element(self, step: Step) -> object:
        batch, rows = (step.batch, len(step.ids)) if len(step.ids) else self._elements.example
        tensors = self._elements.of(batch, rows)
        for tensor in tf.nest.flatten(tensors):
            if tensor.shape[:1] != [rows]:
                raise ValueError(
                    f"A batch of {rows} rows holds a tensor of shape {tensor.shape}, which cannot "
                    "be cut between replicas. Give every column one entry per row."
                )
        positions = np.arange(self._replicas * self._rows).reshape(self._replicas, -1)
        mask = np.pad(step.mask, (0, positions.size - len(step.mask)))

        def piece(context: tf.distribute.experimental.ValueContext) -> object:
            mine = positions[context.replica_id_in_sync_group % self._replicas]
            columns = tf.nest.map_structure(lambda t: tf.gather(t, mine % rows), tensors)
            return columns, tf.constant(mask[mine])

        return self._strategy.experimental_distribute_values_from_function(piece)
