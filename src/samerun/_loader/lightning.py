"""What a bare `Loader` needs in order to be right under Lightning, which this never imports.

Lightning starts the other ranks from inside `fit`, when each script has already made its loaders.
And it saves a loader's state but does not always restore it: not at an epoch's end, and not if the
model has read `estimated_stepping_batches`. Its one call to a loader in those cases is
`batch_sampler.sampler.set_epoch`, so that call hands over the state. This costs a look at the
caller and at its private names, which `samerun.lightning.DataModule` does without.
"""

from __future__ import annotations

import inspect
import os
import sys
from typing import TYPE_CHECKING, Any

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING, Library
from samerun._world import World

if TYPE_CHECKING:
    from samerun._loader.loader import Loader

_FEATURE = "A Loader under Lightning's Trainer"


def starts_the_ranks() -> bool:
    """Tell whether Lightning's own launcher is at work, which sets every variable but RANK."""
    is_loaded = "lightning.fabric" in sys.modules or "lightning_fabric" in sys.modules
    is_placed = "LOCAL_RANK" in os.environ or "NODE_RANK" in os.environ
    return is_loaded and is_placed and "RANK" not in os.environ


def detect_world() -> World:
    """Return `World.detect()`. Until Lightning joins its processes, each one is alone."""
    try:
        return World.detect()
    except ValueError:
        if starts_the_ranks():
            return World(rank=0, world_size=1)
        raise


class EpochHook:
    """Makes each of Lightning's epochs go on from the last batch that was trained on."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def sampler(self) -> EpochHook:
        return self

    def set_epoch(self, epoch: int) -> None:
        loader, loop = self._loader, _calling_fit_loop()
        is_sized = loader._order.kind == "dataset"
        if loop is None:  # An evaluation, whose draws are to follow the trainer's epoch.
            if is_sized:
                loader.set_epoch(epoch)
        elif not is_sized:
            raise TypeError(
                "Lightning reads ahead of a loader that has no len(), so with a Mix or a Stream "
                "each resume would lose a batch. Pass fit() a samerun.lightning.DataModule(loader)."
            )
        elif states := loop._combined_loader_states_to_load:
            loop._combined_loader._load_state_dicts(states)
            loop._combined_loader_states_to_load = []
        elif not (loader._jumps or loader._delivered):  # New, as when loaders are reloaded.
            loader.set_epoch(epoch)
        elif epoch and not loop.trainer.overfit_batches:  # Lightning may have left the pass early.
            loader._jump(loader._delivered)


def _calling_fit_loop() -> Any:
    """Return the loop that is starting a training epoch. A loader is given no other way to it."""
    frame, library = inspect.currentframe(), None
    while frame is not None:
        if library is None and (library := _library_of(frame.f_globals.get("__name__", ""))):
            # Under another name, the training loop would be taken for an evaluation's.
            library.require(_FEATURE, f"{library.module}.loops.fit_loop:_FitLoop.on_advance_start")
        if library and frame.f_code.co_qualname == "_FitLoop.on_advance_start":
            loop = frame.f_locals["self"]
            names = "_combined_loader_states_to_load", "_combined_loader._load_state_dicts"
            library.require_of(loop, _FEATURE, *names)
            return loop
        frame = frame.f_back
    return None


def _library_of(module: str) -> Library | None:
    copies = LIGHTNING, PYTORCH_LIGHTNING
    return next((each for each in copies if module.startswith(f"{each.module}.loops.")), None)
