"""Resuming a bare `Loader` under Lightning's Trainer.

Lightning saves a loader's state but does not always restore it: not at an epoch's end, and not if
the model has read `estimated_stepping_batches`. Its one call to a loader in those cases is
`batch_sampler.sampler.set_epoch`, so that call restores the state. This relies on Lightning's
private names, which `samerun.lightning.DataModule` does without.
"""

from __future__ import annotations

from collections.abc import Callable

from samerun._compat.lightning import calling_fit_loop
from samerun._loader.cursor import Cursor


class EpochHook:
    """Makes each of Lightning's epochs go on from the last batch that was trained on."""

    def __init__(self, cursor: Cursor, set_epoch: Callable[[int], None]) -> None:
        self._cursor, self._set_epoch = cursor, set_epoch

    @property
    def sampler(self) -> EpochHook:
        return self

    def set_epoch(self, epoch: int) -> None:
        cursor, loop = self._cursor, calling_fit_loop()
        has_length = cursor.schedule.order.kind == "dataset"
        if loop is None:  # An evaluation, whose random numbers are to follow the trainer's epoch.
            if has_length:
                self._set_epoch(epoch)
            return
        if not has_length:
            raise TypeError(
                "Lightning reads ahead of a loader that has no len(), so with a Mix or a Stream "
                "each resume would lose a batch. Pass fit() a samerun.lightning.DataModule(loader)."
            )
        if loop.restore_loader_states():
            return
        if not (cursor.jumps or cursor.delivered):  # A new loader, as when loaders are reloaded.
            self._set_epoch(epoch)
        elif epoch and not loop.overfits_batches:  # Lightning may have left the last pass early.
            cursor.jump(cursor.delivered)
