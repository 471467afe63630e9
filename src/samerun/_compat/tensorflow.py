"""Base classes that hide the private methods which TensorFlow makes a subclass define."""

from __future__ import annotations

import tensorflow as tf

from samerun._compat import TENSORFLOW


class WrappedDataset(tf.data.Dataset):  # type: ignore[misc]
    """A data set that yields what another does, and whose methods a subclass can override."""

    def __init__(self, inner: tf.data.Dataset) -> None:
        self._inner = inner
        super().__init__(tf.data.experimental.to_variant(inner))

    @staticmethod
    def check_release(feature: str) -> None:
        names = "tensorflow:data.Dataset._inputs", "tensorflow:data.experimental.to_variant"
        TENSORFLOW.check(feature, *names)

    @property
    def element_spec(self) -> object:
        return self._inner.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._inner]


class EagerPythonState(tf.train.experimental.PythonState):  # type: ignore[misc]
    """A checkpoint entry that refuses to be saved inside a `tf.function`."""

    def __init__(self, feature: str) -> None:
        TENSORFLOW.check(feature, "tensorflow:train.experimental.PythonState._serialize_to_tensors")

    def _serialize_to_tensors(self) -> object:
        if tf.inside_function():
            raise RuntimeError(
                "A tf.function would save the position at which it was traced, every time. Save "
                "the checkpoint outside it."
            )
        return super()._serialize_to_tensors()
