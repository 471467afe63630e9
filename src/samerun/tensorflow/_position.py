"""`Position`: a loader's state as one entry of a `tf.train.Checkpoint`."""

from __future__ import annotations

import json

from samerun._compat.tensorflow import EagerPythonState
from samerun._errors import check_choice
from samerun._loader.loader import Loader, check_loader
from samerun._loader.resuming import ON_CHANGE, OnChange


class Position(EagerPythonState):
    """Saves and restores `loader.state_dict()` with the variables of a `tf.train.Checkpoint`.

    Args:
        loader: The loader that `dataset` or `distribute` reads.
        on_change: As for `Loader.load_state_dict`.
    """

    __module__ = "samerun.tensorflow"

    def __init__(self, loader: Loader, *, on_change: OnChange = "raise") -> None:
        super().__init__("samerun.tensorflow.Position")
        check_loader(loader)
        check_choice("on_change", on_change, ON_CHANGE)
        self._loader, self._on_change = loader, on_change

    def serialize(self) -> str:
        return json.dumps(self._loader.state_dict())

    def deserialize(self, string_value: str | bytes) -> None:
        self._loader.load_state_dict(json.loads(string_value), on_change=self._on_change)
