"""A loader as a `tf.data.Dataset`, its distributed form, and its position in a checkpoint."""

from samerun._compat import TENSORFLOW

TENSORFLOW.load("samerun.tensorflow", "tensorflow:train.experimental.PythonState")

from samerun.tensorflow._dataset import Position, dataset  # noqa: E402
from samerun.tensorflow._distribute import distribute  # noqa: E402

__all__ = ["Position", "dataset", "distribute"]
