"""A loader as the input of Keras 3's `fit`, `evaluate` and `predict`, and mid-epoch resume."""

from samerun._compat import KERAS

KERAS.load(
    "samerun.keras",
    "keras.src.trainers.data_adapters.data_adapter:DataAdapter.on_epoch_begin",
    "keras.src.trainers.data_adapters.data_adapter_utils:get_jax_iterator",
    "keras.src.trainers.data_adapters.data_adapter_utils:super_batch_iterator",
)

from samerun.keras._backup import Backup  # noqa: E402
from samerun.keras._batches import Batches  # noqa: E402

__all__ = ["Backup", "Batches"]
