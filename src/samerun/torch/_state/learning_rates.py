"""How to change a learning rate by hand, and whether its scheduler will keep the change."""

from __future__ import annotations

import contextlib
import copy
import math
import warnings
from types import SimpleNamespace

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

_MAX_SIMULATED_STEPS = 20_000

_ADVICE = (
    "To change the learning rate to `new`, do this after Run(...). For each group: "
    '`factor = new / group["initial_lr"]`, `group["lr"] *= factor`, `group["initial_lr"] = new`. '
    "Then set `scheduler.base_lrs = [new] * len(optimizer.param_groups)`"
)
_FURTHER_ADVICE = {
    lr_scheduler.OneCycleLR: ', and multiply each group\'s "max_lr" and "min_lr" by factor',
    lr_scheduler.CyclicLR: ", and multiply each of scheduler.max_lrs by factor",
    lr_scheduler.SequentialLR: ", on each of the schedulers inside the SequentialLR",
    lr_scheduler.ChainedScheduler: ", on each of the schedulers inside the ChainedScheduler",
}


def advice(scheduler: LRScheduler | None) -> str:
    """Say how to change the learning rate so that this scheduler keeps the change."""
    if scheduler is None or isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return 'To change the learning rate, set each group["lr"] after Run(...).'
    further = (text for kind, text in _FURTHER_ADVICE.items() if isinstance(scheduler, kind))
    return f"{_ADVICE}{next(further, '')}."


def detached_copy(scheduler: LRScheduler) -> LRScheduler | None:
    """Return a copy whose steps do not touch the optimizer, or None if it cannot be copied."""
    with contextlib.suppress(Exception):
        settings = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
        stand_in = SimpleNamespace(param_groups=list(map(copy.deepcopy, settings)), step=None)
        return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in})
    return None


def check_change_lasts(name: str, scheduler: LRScheduler, before: LRScheduler, steps: int) -> None:
    """Warn if a rate was set by hand, but the scheduler will return to the old schedule.

    `before` is a `detached_copy` from before the change. Both are simulated for up to `steps`.
    """
    wanted, old = _rates(scheduler), _rates(before)
    if len(wanted) != len(old) or wanted == old:
        return
    steps = min(max(steps, 1), _MAX_SIMULATED_STEPS)
    with_change, without = _simulate(detached_copy(scheduler), steps), _simulate(before, steps)
    if not without or len(with_change) != len(without):
        return
    for group in (group for group, rate in enumerate(wanted) if rate != old[group]):
        # Only the next step and the peak, since any two schedules may end on one floor.
        old_schedule = [rates[group] for rates in without]
        for step in 0, old_schedule.index(max(old_schedule)):
            rate = with_change[step][group]
            if math.isclose(rate, old_schedule[step]) and rate != wanted[group]:
                when = f"{step + 1:,} steps from now it" if step else "its next step"
                warnings.warn(
                    f"The learning rate (lr) was set to {wanted[group]:g} after Run(...), but the "
                    f"{type(scheduler).__name__} in extras[{name!r}] ignores that: {when} sets "
                    f"{rate:g}. {advice(scheduler)}",
                    stacklevel=1,
                )
                return


def _simulate(scheduler: LRScheduler | None, steps: int) -> list[list[float]]:
    """Return the rates after each step that it can take. One that needs a metric takes none."""
    if scheduler is None:
        return []
    rates = []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        for _ in range(steps):
            scheduler.step()
            rates.append(_rates(scheduler))
    return rates


def _rates(scheduler: LRScheduler) -> list[float]:
    return [float(group["lr"]) for group in scheduler.optimizer.param_groups]
