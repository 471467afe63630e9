"""Private names of Ray. Importing this module does not load Ray."""

from __future__ import annotations

import sys
from typing import Any


def train_context() -> Any:
    """Return Ray Train's `TrainContext` inside one of its workers, and None anywhere else.

    Outside a worker, `ray.train.get_context()` may import Ray Tune, warn, or answer "0 of 1".
    """
    module = sys.modules.get("ray.train.v2._internal.execution.train_fn_utils")
    if module is None:
        return None
    try:
        return module.get_train_fn_utils().get_context()
    except RuntimeError:
        return None
