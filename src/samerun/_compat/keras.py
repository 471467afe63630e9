"""Which call of Keras is asking for data.

Keras tells a data adapter nothing: it drops `class_weight=` and the like without a word, and a peek
looks the same as an epoch. So the adapter looks up the stack, at the public method's arguments.
"""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import keras


class Call(NamedTuple):
    method: str
    model: Any
    arguments: dict[str, Any]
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


_IN_THE_BATCH = "Return (inputs, targets, weights) from the data set's map()"
_WAYS_OUT = {
    "y": "Return (inputs, targets) from the data set's map()",
    "sample_weight": _IN_THE_BATCH,
    "class_weight": _IN_THE_BATCH,
    "batch_size": "Pass the Loader global_batch_size=",
    "steps_per_epoch": "Pass it to samerun.keras.Batches, which keeps epochs aligned on a resume",
}


def check_arguments(call: Call) -> None:
    """Refuse what Keras would silently ignore, or apply to the wrong steps."""
    for name, way_out in _WAYS_OUT.items():
        if call.arguments.get(name) is not None:
            raise ValueError(f"{call.method}({name}=) cannot be used with a loader. {way_out}.")
