"""The names of Accelerate that samerun relies on, and the one private attribute that it uses."""

from __future__ import annotations

from typing import Any

from samerun._compat import ACCELERATE

_FEATURE = "samerun.accelerate"
_MIXIN = "accelerate.data_loader:DataLoaderStateMixin"


def load() -> None:
    ACCELERATE.load(_FEATURE, f"{_MIXIN}.begin", f"{_MIXIN}.end")


def check_accelerator(accelerator: Any) -> None:
    names = "_schedulers", "step", "gradient_state", "parallelism_config", "non_blocking"
    ACCELERATE.check(_FEATURE)
    ACCELERATE.require_of(accelerator, _FEATURE, *names)


def step_schedulers_once(accelerator: Any) -> None:
    """Make prepared schedulers take one step for each of the optimizer's.

    By default they take one for each process, since a sharded torch loader is that much shorter.
    """
    for scheduler in accelerator._schedulers:
        ACCELERATE.require_of(scheduler, _FEATURE, "split_batches")
        scheduler.split_batches = True
