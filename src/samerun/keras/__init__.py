"""A loader as the input of Keras 3's `fit`, `evaluate` and `predict`, and mid-epoch resume."""

import samerun._compat.keras  # noqa: F401  First, since it names the extra if Keras is missing.
from samerun.keras._backup import Backup
from samerun.keras._batches import Batches

__all__ = ["Backup", "Batches"]
