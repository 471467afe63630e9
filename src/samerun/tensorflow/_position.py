"""`Position`: a loader's state as one entry of a `tf.train.Checkpoint`."""

from __future__ import annotations

import json
from typing import Any

import tensorflow as tf

from samerun._compat import TENSORFLOW
from samerun._errors import check_choice
from samerun._loader.ahead import check_loader
from samerun._loader.loader import Loader
from samerun._loader.resuming import ON_CHANGE, OnChange


class Position(tf.train.experimental.PythonState):  # type: ignore[misc]
    """Saves and restores `loader.state_dict()` with the variables of a `tf.train.Checkpoint`.

    Args:
        loader: The loader that `dataset` or `distribute` reads.
        on_change: As for `Loader.load_state_dict`.
    """

    __module__ = "samerun.tensorflow"

    def __init__(self, loader: Loader, *, on_change: OnChange = "raise") -> None:
        hook = "tensorflow:train.experimental.PythonState._serialize_to_tensors"
        TENSORFLOW.check("samerun.tensorflow.Position", hook)
        check_loader(loader)
        check_choice("on_change", on_change, ON_CHANGE)
        self._loader, self._on_change = loader, on_change

    def _serialize_to_tensors(self) -> Any:
        if tf.inside_function():
            raise RuntimeError(
                "A tf.function would save the position at which it was traced, every time. Save "
                "the checkpoint outside it."
            )
        return super()._serialize_to_tensors()

    def serialize(self) -> str:
        return json.dumps(self._loader.state_dict())

    def deserialize(self, string_value: str | bytes) -> None:
        self._loader.load_state_dict(json.loads(string_value), on_change=self._on_change)
