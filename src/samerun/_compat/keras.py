"""What samerun knows of Keras's insides: its data adapters, and which call is asking for data.

Keras tells a data adapter nothing: it drops `class_weight=` and the like without a word, and a peek
looks the same as an epoch. So `current_call` looks up the stack, at the public method's arguments.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from samerun._compat import KERAS

_ADAPTERS = "keras.src.trainers.data_adapters"
KERAS.load(
    "samerun.keras",
    f"{_ADAPTERS}.data_adapter:DataAdapter.on_epoch_begin",
    f"{_ADAPTERS}.data_adapter_utils:get_jax_iterator",
    f"{_ADAPTERS}.data_adapter_utils:super_batch_iterator",
)

import keras  # noqa: E402
from keras.src.trainers.data_adapters import data_adapter_utils  # noqa: E402
from keras.src.trainers.data_adapters.data_adapter import DataAdapter as DataAdapter  # noqa: E402


def jax_iterator(batches: Iterator[object], super_batch: int | None) -> object:
    """Wrap NumPy batches as Keras's own adapters do for JAX."""
    converted = data_adapter_utils.get_jax_iterator(batches)
    if super_batch:
        return data_adapter_utils.super_batch_iterator(converted, super_batch)
    return converted


def check_initial_epoch(model: keras.Model) -> None:
    KERAS.require_of(model, "samerun.keras.Backup", "_initial_epoch")


def set_initial_epoch(model: keras.Model, epoch: int | None) -> None:
    """Tell a running `fit` where to start, as `BackupAndRestore` does. There is no public way."""
    model._initial_epoch = epoch


def check_current_call() -> None:
    """Refuse a release in which `current_call` would mistake a peek for an epoch."""
    KERAS.check("samerun.keras.Batches", "keras:Model._symbolic_build")


class Call(NamedTuple):
    method: str
    model: keras.Model
    arguments: dict[str, object]
    is_peek: bool
    """Keras is only looking at a batch, to build the model."""


def current_call() -> Call | None:
    """Return the innermost `fit`, `evaluate` or `predict` of this thread."""
    frame, is_peek = inspect.currentframe(), False
    while frame is not None:
        name = frame.f_code.co_name
        is_peek |= name.endswith("_symbolic_build")
        is_keras = frame.f_globals.get("__name__", "").startswith("keras.")
        if is_keras and name in ("fit", "evaluate", "predict"):
            arguments = dict(frame.f_locals)
            if isinstance(model := arguments.get("self"), keras.Model):
                return Call(name, model, arguments, is_peek)
        frame = frame.f_back
    return None
