"""A loader as the input of Keras 3's `fit`, `evaluate` and `predict`, and mid-epoch resume."""

from samerun._errors import import_extra

import_extra("keras", "keras", "samerun.keras")

from samerun.keras._backup import Backup  # noqa: E402
from samerun.keras._batches import Batches  # noqa: E402

__all__ = ["Backup", "Batches"]
