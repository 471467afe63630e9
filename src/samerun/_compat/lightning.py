"""What a bare `Loader` must know of Lightning's insides. This module never imports Lightning.

It works on whichever of `lightning` and `pytorch_lightning` the program has loaded, and refuses a
release that lacks one of the private names that it uses.
"""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

from samerun._compat import LIGHTNING, PYTORCH_LIGHTNING

_FEATURE = "A Loader under Lightning's Trainer"
_EPOCH_START = "_FitLoop.on_advance_start"


def starts_the_ranks() -> bool:
    """Tell whether Lightning's own launcher is at work, which sets every variable but RANK."""
    is_loaded = "lightning.fabric" in sys.modules or "lightning_fabric" in sys.modules
    has_rank = "LOCAL_RANK" in os.environ or "NODE_RANK" in os.environ
    return is_loaded and has_rank and "RANK" not in os.environ


def restore_loader_states(loop: Any) -> bool:
    """Load a checkpoint's loader states if Lightning has not. Tell whether there were any."""
    states = loop._combined_loader_states_to_load
    if states:
        loop._combined_loader._load_state_dicts(states)
        loop._combined_loader_states_to_load = []
    return bool(states)


def calling_fit_loop() -> Any:
    """Find the loop that is starting a training epoch, on the stack. No public way leads to it."""
    frame = inspect.currentframe()
    while frame is not None:
        for library in (LIGHTNING, PYTORCH_LIGHTNING):
            if frame.f_globals.get("__name__", "").startswith(f"{library.module}.loops."):
                # If the method had been renamed, training would be mistaken for an evaluation.
                library.require(_FEATURE, f"{library.module}.loops.fit_loop:{_EPOCH_START}")
                if frame.f_code.co_qualname == _EPOCH_START:
                    loop = frame.f_locals["self"]
                    names = "_combined_loader_states_to_load", "_combined_loader._load_state_dicts"
                    library.require_of(loop, _FEATURE, *names)
                    return loop
        frame = frame.f_back
    return None
